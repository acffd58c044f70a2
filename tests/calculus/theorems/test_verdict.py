import json

import numpy as np
import pytest
import sympy
from calculus import oracles

from priorwise.calculus import MU, SIGMA, THETA, analyse, analyse_kl, kl, parse, to_text
from priorwise.errors import FormulaError, ObjectiveError

KL = "((mu**2 + sigma**2)/2 - log(sigma) - 1/2)"
HUBER = "where(abs(mu) < 1, mu**2/2, abs(mu) - 1/2)"


def is_same(found, text):
    return sympy.simplify(found - parse(text, ("theta",), free_constants=True)) == 0


def assert_prior_gives_penalty(found, tolerance=1e-7):
    """The identity of Corollary 1, with K, by quadrature."""
    gaps = []
    for mu, sigma in [(0.3, 0.25), (1.7, 0.6), (0.9, 0.4)]:
        sigma = float(found.sigma or sigma)
        divergence = oracles.kl(found.log_prior, found.family.name, mu, sigma)
        divergence += float(found.log_normaliser or 0)
        gaps.append(float(found.temperature) * divergence - oracles.value(found.penalty, mu, sigma))
    assert np.ptp(gaps) < tolerance
    assert not found.proper or float(found.constant) == pytest.approx(gaps[0], abs=tolerance)


@pytest.mark.parametrize(
    ("penalty", "family", "sigma", "verdict"),
    [
        (KL, "gaussian", None, "bayesian"),
        (f"4*{KL}", "gaussian", None, "tempered"),
        ("mu**2 + sigma**2 - 3*log(sigma)", "gaussian", None, "tempered"),
        ("mu**3 + 3*mu*sigma**2 - log(sigma)", "gaussian", None, "improper"),
        ("cosh(mu)*exp(sigma**2/2) - log(sigma)", "gaussian", None, "bayesian"),
        ("-exp(-sigma**2/2)*sin(mu) - log(sigma)", "gaussian", None, "improper"),
        ("mu**6 - mu**3", "gaussian", 0.5, "bayesian"),
        ("mu**4 + mu**2*sin(mu)", "gaussian", 0.5, "bayesian"),
        ("mu**2*sin(mu)", "gaussian", 0.5, "improper"),
        ("mu**2 + mu*exp(-(mu - 1)**2)*cos(3*mu)", "gaussian", 0.5, "bayesian"),
        ("mu*erf(mu)", "gaussian", 0.5, "bayesian"),
        ("mu*erf(mu/sqrt(2)) + sqrt(2/pi)*exp(-mu**2/2)", "gaussian", 1, "bayesian"),
        ("abs(mu**2 + mu + 1)", "gaussian", 1, "bayesian"),
        (HUBER, "laplace", 0.5, "bayesian"),
        ("abs(mu)**3", "laplace", 1, "bayesian"),
        ("log(cosh(mu))", "laplace", 0.5, "bayesian"),
        ("cosh(mu)", "laplace", 0.25, "bayesian"),
        ("abs(mu) + sigma*exp(-abs(mu)/sigma) - log(sigma)", "laplace", None, "bayesian"),
        (
            "2*sigma*log(cosh(mu/(2*sigma))) + 2*sigma*log(2) - log(sigma)",
            "logistic",
            None,
            "bayesian",
        ),
        ("2*sigma*softplus(mu/sigma) - mu - log(sigma)", "logistic", 0.5, "bayesian"),
        (HUBER, "uniform", 1, "bayesian"),
        ("mu**2 + cos(pi*mu)", "uniform", 1, "bayesian"),
        (
            "(abs(mu + sigma)*(mu + sigma) - abs(mu - sigma)*(mu - sigma))/(4*sigma) - log(sigma)",
            "uniform",
            None,
            "bayesian",
        ),
        (
            "mu**2 + (sin(mu + sigma) - sin(mu - sigma))/sigma + sigma**2/3 - log(sigma)",
            "uniform",
            None,
            "bayesian",
        ),
        ("mu**4 + cos(mu)", "gumbel", 0.5, "bayesian"),
        (
            "mu + exp(-mu + EulerGamma*sigma)*gamma(1 + sigma) - log(sigma)",
            "gumbel",
            None,
            "bayesian",
        ),
        ("mu**2/2 + 7*sigma**2/10 - log(sigma)", "student-t(7)", None, "bayesian"),
        ("log(mu)**2/2 + sigma**2/2 - log(sigma)", "lognormal", None, "bayesian"),
        ("mu**2 + 1/mu", "lognormal", 0.5, "bayesian"),
        ("mu - 3*log(mu)", "gamma", 0.5, "bayesian"),
        ("where(mu == 0, 0, mu**2)", "gaussian", 0.5, "bayesian"),
    ],
)
def test_a_prior_that_is_found_gives_the_penalty_back(penalty, family, sigma, verdict):
    found = analyse(penalty, family, sigma, time_limit=60)
    assert found.verdict == verdict
    assert found.reason == (None if found.proper else "not-integrable")
    assert_prior_gives_penalty(found)


def test_a_closed_form_that_the_engine_lacks_is_recognised_numerically():
    antiderivative = "({0})*log(1 + ({0})**2) + 2*atan({0})"
    box = f"({antiderivative.format('mu + sigma')} - ({antiderivative.format('mu - sigma')}))"
    found = analyse(f"{box}/(2*sigma) - log(sigma)", "uniform", time_limit=60)
    assert (found.verdict, found.exact) == ("bayesian", False)
    assert_prior_gives_penalty(found)


def test_the_gamma_family_handles_fractional_powers():
    root = "sqrt(mu)*sigma*exp(loggamma(1/sigma**2 + 1/2) - loggamma(1/sigma**2))"
    found = analyse(kl("0", "gamma").closed + parse(root), "gamma", time_limit=60)
    assert (found.verdict, found.log_prior) == ("bayesian", -sympy.sqrt(THETA))


@pytest.mark.parametrize(
    ("penalty", "family", "sigma"),
    [
        ("mu**2 + sin(mu)/mu", "gaussian", 0.5),
        ("log(cosh(mu))", "logistic", 0.2),
        ("sqrt(1 + mu**2)", "gumbel", 0.2),
        ("abs(mu) + log1p(exp(-2*abs(mu)))", "logistic", 0.2),
        ("mu*(mu**3 - asinh(mu))", "gumbel", 0.25),
    ],
)
def test_numerical_deconvolution_reports_its_residual(penalty, family, sigma):
    found = analyse(penalty, family, sigma, time_limit=60)
    assert (found.verdict, found.exact) == ("bayesian", False)
    assert 0 < found.residual < 1e-5
    assert_prior_gives_penalty(found, 1e-5)


@pytest.mark.parametrize(
    ("penalty", "family", "sigma", "reason", "repair"),
    [
        ("mu**2", "gaussian", None, "depends-on-scale", "-theta**2"),
        (f"{KL} + 1e-30*sigma", "gaussian", None, "depends-on-scale", "-theta**2/2"),
        (f"{KL} + relu(sigma - 1000)", "gaussian", None, "depends-on-scale", "-theta**2/2"),
        (
            f"{KL} + where(abs(sigma - 5) < 1e-6, 1, 0)",
            "gaussian",
            None,
            "depends-on-scale",
            "-theta**2/2",
        ),
        (f"{KL} + where(sigma == 2, 0, 1)", "gaussian", None, "depends-on-scale", "-theta**2/2"),
        (f"{KL} + max(sigma, 1e-20) - sigma", "gaussian", None, "depends-on-scale", "-theta**2/2"),
        (f"-{KL}", "gaussian", None, "depends-on-scale", "theta**2/2"),
        ("mu**2*(1 + sigma) + 1/sigma", "gaussian", None, "depends-on-scale", "-theta**2"),
        ("mu**2/sigma**2 + log(sigma)", "gaussian", None, "depends-on-scale", None),
        (KL, "logistic", None, "depends-on-scale", "-theta**2/2"),
        ("log(cosh(mu)) - log(sigma)", "uniform", None, "depends-on-scale", "-log(cosh(theta))"),
        (HUBER, "laplace", None, "depends-on-scale", "-" + HUBER.replace("mu", "theta")),
        ("mu", "lognormal", None, "depends-on-scale", "-theta - log(theta)"),
        ("abs(mu) + mu**2", "gaussian", None, "too-rough", "-abs(theta) - theta**2"),
        ("abs(mu - 40)", "logistic", 1, "too-rough", "-abs(theta - 40)"),
        ("abs(mu)**9", "gaussian", 0.1, "too-rough", "-abs(theta)**9"),
        ("abs(sin(mu))", "laplace", 1, "too-rough", "-abs(sin(theta))"),
        ("sign(mu)", "uniform", 1, "too-rough", "-sign(theta)"),
        (HUBER, "gaussian", 0.01, "too-rough", "-" + HUBER.replace("mu", "theta")),
        ("log(cosh(mu))", "gaussian", 0.01, "too-rough", "-log(cosh(theta))"),
        ("log(cosh(mu))", "logistic", 1, "too-rough", "-log(cosh(theta))"),
        ("softplus(mu) - log(sigma)", "gaussian", None, "too-rough", "-softplus(theta)"),
        ("log(2 + cos(mu))", "gaussian", 0.1, "too-rough", "-log(2 + cos(theta))"),
        ("exp(cos(mu))", "gaussian", 0.1, "too-rough", "-exp(cos(theta))"),
        ("exp(-mu**2)", "gaussian", 1, "too-rough", "-exp(-theta**2)"),
        ("exp(-2*mu**2)", "gaussian", 0.5, "too-rough", "-exp(-2*theta**2)"),
        ("sqrt(mu**2 + sigma**2) - log(sigma)", "gaussian", None, "too-rough", "-abs(theta)"),
        (f"{KL} + exp(-mu**2/(2*sigma**2))/sigma", "gaussian", None, "too-rough", "-theta**2/2"),
        (f"max({KL}, 1/2)", "gaussian", None, "too-rough", "-theta**2/2"),
        (
            "max(((mu - 7)**2 + sigma**2)*50 - log(10*sigma) - 1/2, 1e-4)",
            "gaussian",
            None,
            "too-rough",
            "-50*(theta - 7)**2",
        ),
        ("log(mu)", "gaussian", 1, "too-rough", None),
        ("log(mu**2/sigma**2)/2 - sigma**2/mu**2", "gaussian", None, "too-rough", "-log(theta)"),
        ("exp(mu**2) - log(sigma)", "gaussian", None, "grows-too-fast", None),
        ("cosh(mu)", "laplace", 2, "grows-too-fast", None),
        ("mu**2 - log(sigma)", "student-t(2)", None, "grows-too-fast", None),
    ],
)
def test_refusals_name_their_reason_and_repair(penalty, family, sigma, reason, repair):
    found = analyse(penalty, family, sigma, time_limit=60)
    assert (found.verdict, found.reason, found.log_prior) == ("not-bayesian", reason, None)
    assert found.checks[-1].holds is False
    if repair is None:
        assert found.repair is None
    else:
        assert oracles.spread(found.repair_log_prior - parse(repair, ("theta",)), True) < 1e-7
        assert analyse(found.repair, time_limit=60).verdict in ("bayesian", "improper")


@pytest.mark.parametrize(
    ("penalty", "verdict"),
    [
        (HUBER, "bayesian"),
        ("softplus(mu) + softplus(-mu)", "bayesian"),
        ("softplus(mu)", "improper"),
        ("mu**2*(2 + cos(mu))", "bayesian"),
        ("mu**2 + abs(sin(mu))", "bayesian"),
        ("0.51*log(1 + mu**2)", "bayesian"),
        ("log(1 + abs(mu))", "improper"),
        ("log(1 + mu**2)/2 + log(log(2 + mu**2))", "improper"),
        ("log(1 + mu**2)/2 + 2*log(log(2 + mu**2))", "bayesian"),
        ("abs(mu) - mu", "improper"),
        ("sqrt(1 + mu**2) - abs(mu)", "improper"),
        ("mu - 2*log(mu)", "bayesian"),
        ("mu**2/2 - log(1 + cos(mu))", "bayesian"),
        ("mu**2*(1 + cos(mu))", "undecided"),
        ("mu**2 + log(2 + mu + exp(mu**2))", "bayesian"),
        ("mu**2 + log(abs(mu - 3 + exp(mu**2)))", "undecided"),  # a pole that has no formula
    ],
)
def test_a_point_posterior_takes_any_penalty(penalty, verdict):
    found = analyse(penalty, "dirac", time_limit=60)
    assert found.verdict == verdict
    assert oracles.spread(found.log_prior + parse(penalty).subs(MU, THETA), True) < 1e-9


@pytest.mark.parametrize(
    "penalty",
    [
        "0.5*mu^2 + 0.5*sigma^2 - log(sigma^2)/2",
        "((mu + sigma)**2 + (mu - sigma)**2)/4 + ln(1/sigma) + 7",
        "log(exp((mu**2 + sigma**2)/2)/sigma)",
        "(abs(mu)**2 + sigma**2)/2 - log(3*sigma)",
        f"{KL} + sin(mu)**2 + cos(mu)**2",
    ],
)
def test_rewriting_a_formula_changes_nothing(penalty):
    found = analyse(penalty)
    assert (found.verdict, found.exact) == ("bayesian", True)
    assert oracles.spread(found.log_prior + THETA**2 / 2) < 1e-12


def test_rounded_decimals_are_forgiven_but_not_called_exact():
    found = analyse("mu**2/2 + 1.6449340668482264*sigma**2 - log(sigma)", "logistic")
    assert (found.verdict, found.exact) == ("bayesian", False)
    assert found.residual < 1e-14


def test_only_the_uniform_family_at_a_fixed_scale_has_several_priors():
    assert analyse("mu**2", "uniform", 1).unique is False
    assert analyse("mu**2", "gaussian", 1).unique is True
    assert analyse(kl("-theta**2", "uniform")).unique is True


@pytest.mark.parametrize(
    ("penalty", "family", "sigma", "verdict", "conditions"),
    [
        ("lambda*mu**2", "gaussian", 0.5, "bayesian", {"lambda > 0"}),
        ("lambda*mu**2", "gaussian", None, "not-bayesian", set()),
        ("lambda*abs(mu)", "gaussian", None, "not-bayesian", {"lambda != 0"}),
        (f"beta*{KL}", "gaussian", None, "tempered", {"beta > 0", "beta != 1"}),
        (
            "((mu - m)**2 + sigma**2)/(2*s**2) + log(s/sigma)",
            "gaussian",
            None,
            "bayesian",
            {"s > 0"},
        ),
        ("a*mu**2 + b*sigma**2 - log(sigma)", "gaussian", None, "not-bayesian", {"a != b"}),
        ("nu*log(1 + mu**2)", "dirac", None, "bayesian", {"2*nu > 1"}),
        ("mu**2 - exp(-c*mu**2)", "gaussian", 1, "bayesian", {"c > 0", "2*c < 1"}),
    ],
)
def test_symbolic_constants_come_with_their_conditions(penalty, family, sigma, verdict, conditions):
    found = analyse(penalty, family, sigma)
    assert (found.verdict, set(map(to_text, found.conditions))) == (verdict, conditions)


@pytest.mark.parametrize(
    ("penalty", "sigma", "harmless"),
    [
        (f"{KL} + b/sigma", None, 0),
        (f"{KL} + b*exp(mu**2)", None, 0),
        ("mu**2 + sigma**2 - log(sigma + b)", None, 0),
        ("mu**2 + b*log(mu**2)", 0.5, 0),
        ("(1 + mu**2)**b", 0.5, 2),
        ("abs(mu)**b", 0.5, 2),
    ],
)
def test_a_refusal_excludes_the_constants_that_would_mend_it(penalty, sigma, harmless):
    assert analyse(penalty, sigma=sigma, constants={"b": harmless}).verdict == "bayesian"
    found, b = analyse(penalty, sigma=sigma), parse("b", free_constants=True)
    assert found.verdict == "not-bayesian"
    assert sympy.And(*found.conditions).subs(b, harmless) is sympy.false
    assert sympy.And(*found.conditions).subs(b, sympy.Rational(1, 2)) is sympy.true


@pytest.mark.parametrize(
    ("penalty", "family", "sigma"),
    [
        ("where(mu == 0, 0, 1)", "gaussian", 0.1),
        ("mu**2 + abs(sign(mu))", "uniform", 1),
        (f"{KL} + where(abs(mu) > 0, 1, 0)", "gaussian", None),
        (f"{KL} + where(mu != 0, 1, 0)", "gaussian", 0.5),
        ("where(mu[0] == mu[1], 0, 1)", "gaussian", 0.5),
    ],
)
def test_l0_is_no_constant(penalty, family, sigma):
    assert analyse(penalty, family, sigma).reason == "too-rough"


@pytest.mark.parametrize(
    ("penalty", "verdict"),
    [
        ("norm(mu[0:2]) + norm(mu[1:3])", "bayesian"),
        ("(abs(mu[0]) + abs(mu[1]))**2", "bayesian"),
        ("max(abs(mu[0]), abs(mu[1]), abs(mu[2]))", "bayesian"),
        ("abs(mu[0]) + abs(mu[1] - mu[0]) + abs(mu[2] - mu[1])", "bayesian"),
        ("mu[0]**2 + log(cosh(mu[0] - mu[1]))", "bayesian"),
        ("abs(mu[0] + mu[1])", "improper"),
        ("abs(mu[0] + mu[1]) + abs(mu[1] + mu[2]) + abs(mu[2] - mu[0])", "improper"),
        ("(abs(mu[0]) + abs(mu[1]))/norm(mu)", "improper"),
        ("mu[0]**2 + log(1 + abs(mu[0] - mu[1]))", "undecided"),  # improper, by a hair
    ],
)
def test_a_coupled_prior_is_proper_if_it_confines_every_direction(penalty, verdict):
    assert analyse(penalty, "dirac").verdict == verdict


def test_a_product_of_weights_has_a_polynomial_inverse():
    found = analyse("(mu[0]*mu[1] - 1)**2", sigma=1)
    hermite = "-(theta[0]**2 - 1)*(theta[1]**2 - 1) + 2*theta[0]*theta[1]"
    assert sympy.expand(found.log_prior - parse(hermite, ("theta",))).is_number


def test_a_name_beside_the_mean_may_be_the_priors_own():
    assert analyse("mu**2/(2*std**2) + log(std)").verdict == "not-bayesian"


def test_constants_can_be_given_values():
    found = analyse("lambda*mu**2", sigma=1, constants={"lambda": -1})
    assert (found.verdict, found.log_prior) == ("improper", THETA**2)


def test_a_kl_is_bayesian_by_construction_without_a_closed_form():
    cauchy = "-log(1 + theta**2)"
    found = analyse_kl(cauchy)
    assert (found.verdict, found.exact, found.normaliser) == ("bayesian", True, sympy.pi)
    assert is_same(found.log_prior, cauchy)
    assert analyse_kl(cauchy, "laplace", temperature=0.5).temperature == sympy.S.Half
    assert is_same(analyse_kl(cauchy, plus="mu**2").repair_log_prior, f"{cauchy} - theta**2")
    assert is_same(analyse_kl(cauchy, plus="mu**2 + sigma**2").log_prior, f"{cauchy} - theta**2")
    assert is_same(analyse_kl(cauchy, "dirac", temperature=2).log_prior, f"2*{cauchy}")


def test_a_sympy_expression_may_use_its_own_symbols():
    mu, sigma = sympy.symbols("mu sigma")
    assert analyse(0.5 * (mu**2 + sigma**2) - sympy.log(sigma)).log_prior == -(THETA**2) / 2


@pytest.mark.parametrize(
    ("penalty", "improper"),
    [
        ("log(1 + abs(mu))", True),  # 1/(1 + |theta|) has no integral, and its square has
        ("2*log(1 + abs(mu))", False),
        ("min(abs(mu), 1)", True),
        ("lambda*abs(mu)", False),
        ("abs(mu[0] - mu[1])", True),
        ("norm(mu)", False),
    ],
)
def test_the_account_says_when_a_repair_has_an_improper_prior(penalty, improper):
    found = analyse(penalty, time_limit=60)
    assert found.repair is not None
    assert ("add tails" in str(found)) == improper


def test_printing_a_result_leaves_its_dict_alone():
    found = analyse("mu**2/2")
    before = found.to_dict()
    str(found)
    assert found.to_dict() == before


def test_a_result_renders_as_text_latex_and_json():
    found = analyse("mu**2/2")
    assert "not-bayesian (depends-on-scale)" in str(found)
    assert r"\frac{\sigma^{2}}{2}" in found._repr_latex_()
    data = json.loads(json.dumps(found.to_dict()))
    assert parse(data["repair"]["closed"]).diff(SIGMA) == SIGMA - 1 / SIGMA
    assert [check["holds"] for check in data["checks"]] == [True, True, True, False]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("mu**2 + sigma", "dirac"), ObjectiveError, "has no sigma"),
        (("mu**2", "gaussian", 0), ObjectiveError, "positive number"),
        (("mu**2", "gaussian", float("nan")), ObjectiveError, "positive number"),
        (("mu/(sigma - 1)", "gaussian", 1), ObjectiveError, "no finite real value"),
        (("mu[0]**2 + sigma",), FormulaError, "needs an index"),
        (("Sigma[0, 0]", "laplace"), ObjectiveError, "Only the gaussian"),
        (("ridge",), FormulaError, "Only explain knows"),
        (("w**2/2",), FormulaError, "has no mu"),
        (("(mu**2 + exp(logvar) - logvar - 1)/2",), FormulaError, "has no sigma"),
        ((["mu"],), FormulaError, "not list"),
    ],
)
def test_a_question_with_no_meaning_is_an_error(arguments, error, words):
    with pytest.raises(error, match=words):
        analyse(*arguments)
