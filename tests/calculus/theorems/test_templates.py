import json

import pytest
import sympy

from priorwise.calculus import SIGMA, analyse, get_family, parse, solve, to_text
from priorwise.errors import FormulaError, ObjectiveError


def formula(text, *variables):
    return parse(text, variables or ("mu", "sigma"), free_constants=True)


def differs_by_a_constant(found, text):
    gap = sympy.expand(found - formula(text))
    return not any("igma" in symbol.name for symbol in gap.free_symbols)


@pytest.mark.parametrize(
    "family", ["gaussian", "laplace", "logistic", "uniform", "gumbel", "student-t(5)"]
)
def test_weight_decay_forces_a_gaussian_prior_in_every_family(family):
    found = solve("a(sigma) + b(sigma)*mu**2/2", family)
    variance = to_text(get_family(family).variance)
    assert found.functions["b"] == formula("b0")
    assert differs_by_a_constant(found.functions["a"], f"b0*({variance})*sigma**2/2 - log(sigma)")
    assert found.log_prior == formula("-b0*theta**2/2", "theta")
    assert (found.verdict, found.conditions) == ("bayesian", (formula("b0") > 0,))


def test_a_cosine_must_be_damped():
    found = solve("a(sigma**2) - b(sigma**2)*cos(mu/tau)")
    assert found.functions["b"] == formula("b0*exp(-sigma**2/(2*tau**2))")
    assert found.functions["a"].diff(SIGMA) == -1 / SIGMA
    assert (found.verdict, found.log_prior) == ("improper", formula("b0*cos(theta/tau)", "theta"))


def test_a_sum_over_correlated_weights_gives_a_product_of_priors():
    found = solve("a(Sigma) + p(Sigma)*mu[0]**2/2 + q(Sigma)*mu[1]**2/2")
    assert differs_by_a_constant(
        found.functions["a"], "(p0*Sigma[0, 0] + q0*Sigma[1, 1] - logdet(Sigma))/2"
    )
    assert found.log_prior == formula("-p0*theta[0]**2/2 - q0*theta[1]**2/2", "theta")


def test_a_quadratic_form_must_be_constant_and_positive_definite():
    found = solve("a(Sigma) + (p(Sigma)*mu[0]**2 + 2*c(Sigma)*mu[0]*mu[1] + q(Sigma)*mu[1]**2)/2")
    trace = "p0*Sigma[0, 0] + 2*c0*Sigma[0, 1] + q0*Sigma[1, 1]"
    assert differs_by_a_constant(found.functions["a"], f"({trace} - logdet(Sigma))/2")
    assert set(map(to_text, found.conditions)) == {"p0 > 0", "c0**2 < p0*q0"}


@pytest.mark.parametrize(
    ("template", "family"),
    [
        ("a(sigma) + b(sigma)*mu**2 + c(sigma)*mu**4", "laplace"),
        ("a(sigma) + b(sigma)*mu*sin(mu) + c(sigma)*cos(mu) + mu**2", "gaussian"),
        ("a(sigma) + mu**2/(2*s(sigma)**2)", "gaussian"),
        ("a(sigma) + (mu - m(sigma))**2", "uniform"),
        ("a(sigma) + b(sigma)*mu - c(sigma)*log(mu)", "lognormal"),
    ],
)
def test_a_solution_is_bayesian_for_the_prior_that_it_names(template, family):
    found = solve(template, family)
    values = {constant: index + 2 for index, constant in enumerate(found.constants)}
    again = analyse(found.penalty.subs(values), family)
    assert found.verdict == again.verdict == "bayesian"
    assert sympy.expand(again.log_prior - found.log_prior.subs(values)).is_number
    assert json.loads(json.dumps(found.to_dict()))["functions"].keys() == found.functions.keys()


def test_terms_that_no_prior_can_give_must_vanish():
    assert solve("a(sigma) + b(sigma)*abs(mu) + mu**2").functions["b"] == 0
    assert solve("a(sigma) + b(sigma)*mu**4").functions["b"] == 0
    assert solve("a(sigma) + mu**4").reason == "depends-on-scale"
    assert solve("a(sigma) + abs(mu)").reason == "too-rough"
    assert solve("a(sigma) + cos(b(sigma)*mu)").verdict == "undecided"


@pytest.mark.parametrize(
    ("terms", "family"),
    [
        ("b(sigma)*abs(mu) + c(sigma)*abs(mu - 1)", "gaussian"),
        ("b(sigma)*abs(mu) + c(sigma)*log(cosh(mu))", "gaussian"),
        ("b(sigma)*log(1 + mu**2)", "laplace"),
        ("b(sigma)*abs(mu)", "uniform"),
        ("b(sigma)*mu**4", "student-t(3)"),
    ],
)
def test_a_fixed_shape_that_is_no_exponential_polynomial_vanishes(terms, family):
    found = solve(f"a(sigma) + mu**2 + {terms}", family)
    assert {value for name, value in found.functions.items() if name != "a"} == {0}
    assert analyse(found.penalty, family).log_prior == found.log_prior


def test_kinks_that_could_cancel_are_not_made_to_vanish():
    assert solve("a(sigma) + b(sigma)*abs(mu) + c(sigma)*relu(mu)").verdict == "undecided"
    assert solve("a(sigma) + b(sigma)*abs(mu) - 2*abs(mu)").functions["b"] == 2
    both = "a(sigma) + b(sigma)*abs(mu) + (b(sigma) - 1)*abs(mu - 1)"
    assert solve(both).verdict == "not-bayesian"


def test_two_constants_are_not_taken_to_be_equal():
    assert solve("b(sigma)*(mu**2 + sigma**2) - log(sigma) + (p - q)*sigma").verdict == "undecided"


def test_a_group_lasso_vanishes():
    assert solve("a(sigma) + b(sigma)*norm(mu) + norm(mu)**2").functions["b"] == 0


def test_a_template_may_force_a_temperature():
    found = solve("b(sigma)*(mu**2 + sigma**2) - 4*log(sigma)")
    again = analyse(found.penalty, constants={"b0": 2})
    assert (found.verdict, found.temperature) == (again.verdict, again.temperature)
    assert (found.temperature, found.log_prior) == (4, formula("-b0*theta**2/4", "theta"))
    assert solve("b(sigma)*(mu**2 + sigma**2) - beta*log(sigma)").temperature == formula("beta")
    assert solve("b(sigma)*(mu**2 + sigma**2) + log(sigma)").verdict == "not-bayesian"


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (("mu**2",), FormulaError),
        (("a(mu)",), FormulaError),
        (("a(sigma) + a(2*sigma)",), FormulaError),
        (("a(sigma)*mu", "dirac"), ObjectiveError),
    ],
)
def test_a_template_with_no_meaning_is_an_error(arguments, error):
    with pytest.raises(error):
        solve(*arguments)
