import json
import pickle

import numpy as np
import pytest
import sympy
import torch
from scipy import integrate, stats
from torch import distributions as td

import priorwise as pw
from priorwise import calculus
from priorwise.calculus.formula.evaluation import real_function
from priorwise.errors import FormulaError, ObjectiveError
from priorwise.objective.penalties import Form

STANDARD = "(mu**2 + sigma**2)/2 - log(sigma)"


def test_weight_decay_and_its_repair():
    e = pw.explain("mu**2/2")
    assert (e.verdict, e.reason, e.prior, e.exact) == (
        "not-bayesian",
        "depends-on-scale",
        None,
        True,
    )
    assert isinstance(e.repair, pw.KL)
    assert repr(e.repair) == "KL(Normal(0, 1))"
    assert e.repair.formula == STANDARD
    assert STANDARD in str(e.repair)
    again = pw.explain(e.repair)
    assert (again.verdict, again.repair, type(again.prior)) == ("bayesian", None, td.Normal)
    assert pw.explain(e.repair, "laplace").verdict == "bayesian"


def test_the_account_as_text_latex_and_json():
    e = pickle.loads(pickle.dumps(pw.explain("mu**2/2")))
    assert "not-bayesian (depends-on-scale)" in str(e)
    assert "KL(Normal(0, 1))" in str(e)
    assert r"\frac{\mu^{2}}{2}" in e._repr_latex_()
    fields = json.loads(pw.explain(e.repair).to_json())
    assert (fields["verdict"], fields["prior"]) == ("bayesian", "Normal(0, 1)")


@pytest.mark.parametrize(
    ("log_prior", "kind"),
    [
        ("-3*theta**2 + 2*theta", td.Normal),
        ("-abs(2*theta - 1)/3", td.Laplace),
        ("-log(theta**2 - 2*theta + 5)", td.Cauchy),
        ("-3*log(1 + theta**2/7)", td.StudentT),
        ("-2*theta - 3*exp(-2*theta)", td.Gumbel),
        ("2*theta - 3*exp(2*theta)", pw.priors.LogDensity),
        ("-2*theta - 3*exp(-theta)", pw.priors.LogDensity),
        ("-abs(theta) - theta**2", pw.priors.LogDensity),
        ("-theta**4 + 6*theta**2", pw.priors.LogDensity),
        ("-2*theta", td.Exponential),
        ("1.5*log(theta) - 2*theta", td.Gamma),
        ("-3*log(theta) - 2/theta", td.InverseGamma),
        ("-log(theta)**2 + log(theta)", td.LogNormal),
        ("-2*theta**2", td.HalfNormal),
        ("-log(4 + theta**2)", td.HalfCauchy),
    ],
)
def test_the_prior_is_a_torch_distribution_where_one_matches(log_prior, kind):
    positive = kind.support is not td.constraints.real and kind is not pw.priors.LogDensity
    prior = pw.explain(pw.KL(log_prior), "lognormal" if positive else "gaussian").prior
    assert type(prior) is kind
    formula = calculus.parse(log_prior, ("theta",))
    shape = real_function(sympy.exp(formula), calculus.THETA)
    ends = [0, 0.5, 5, np.inf] if positive else [-np.inf, -5, 0, 0.5, 5, np.inf]
    total = sum(
        integrate.quad(lambda x: np.nan_to_num(shape(x)), *ends[i : i + 2])[0]
        for i in range(len(ends) - 1)
    )
    for theta in (0.2, 1.3):
        density = prior.log_prob(torch.tensor(theta, dtype=torch.float64)).exp()
        assert float(density) == pytest.approx(shape(theta) / total, rel=1e-6)


@pytest.mark.parametrize(
    ("prior", "family"),
    [
        (td.Normal(0.0, 0.1), "gumbel"),
        (td.StudentT(3.0), "gaussian"),
        (pw.priors.Horseshoe(), "gaussian"),
        (pw.priors.SpikeAndSlab(), "logistic"),
        (td.Gamma(2.0, 3.0), "gamma"),
        (td.Weibull(1.0, 2.0), "lognormal"),
    ],
    ids=str,
)
def test_a_kl_gives_its_prior_back_and_a_multiple_is_tempered(prior, family):
    untempered, tempered = (pw.explain(weight * pw.KL(prior), family) for weight in (1, 0.1))
    assert (untempered.verdict, untempered.prior) == ("bayesian", prior)
    assert (tempered.verdict, tempered.prior) == ("tempered", prior)
    assert tempered.temperature == sympy.Rational(1, 10)


def test_sums_multiply_their_priors():
    e = pw.explain(pw.KL(td.Normal(0.0, 1.0)) / 2 + pw.KL(td.Normal(2.0, 1.0)) / 2)
    assert (e.verdict, float(e.prior.loc), float(e.prior.scale)) == ("bayesian", 1, 1)
    assert pw.explain(pw.KL("-abs(theta)") + "mu**2").verdict == "not-bayesian"
    assert pw.explain(pw.KL("-abs(theta)") + "mu**2 + sigma**2").verdict == "bayesian"
    opaque = pw.explain(
        pw.KL(td.Weibull(1.0, 1.0)) / 2 + pw.KL(td.Exponential(3.0)) / 2, "lognormal"
    )
    assert float(opaque.prior.mean) == pytest.approx(0.5)


def test_at_a_fixed_scale_a_multiple_rescales_the_prior():
    e = pw.explain(4 * pw.KL(td.Normal(0.0, 1.0)), pw.families.Gaussian(sigma=0.3))
    assert (e.verdict, float(e.prior.scale), float(e.sigma)) == ("bayesian", 0.5, 0.3)


def test_a_penalty_is_read_through_its_form():
    class Scaled(pw.Penalty):
        def form(self, family, site):
            size = sympy.Symbol("size", positive=True)
            closed, rest = -sympy.log(calculus.SIGMA), size * abs(calculus.THETA)
            return Form(closed, rest, {"size": torch.tensor(0.1)})

    e = pw.explain(Scaled())
    assert (e.verdict, e.exact, float(e.prior.scale)) == ("bayesian", True, 10)


def test_constants_may_stay_symbolic():
    e = pw.explain("lambda*mu**2", sigma=1)
    assert (e.verdict, e.prior) == ("bayesian", None)
    assert float(pw.explain("lambda*mu**2", sigma=1, constants={"lambda": 2}).prior.scale) == 0.5
    repair = pw.explain("lambda*mu**2").repair
    assert pw.explain(repair).verdict == "bayesian"
    with pytest.raises(ObjectiveError, match="'lambda' has no value"):
        repair(0.0, 1.0)


def test_a_quadratic_form_gives_a_multivariate_normal():
    prior = pw.explain("mu[0]**2 + mu[0]*mu[1] + mu[1]**2 - 3*mu[0]", "dirac").prior
    assert type(prior) is td.MultivariateNormal
    np.testing.assert_allclose(prior.precision_matrix, [[2, 1], [1, 2]])
    np.testing.assert_allclose(prior.loc, [2, -1])


def test_a_sum_over_groups_gives_a_product_of_priors():
    prior = pw.explain("norm(mu[0], mu[2]) + abs(mu[1])", "dirac").prior
    at = torch.tensor([3.0, -1.0, 4.0], dtype=torch.float64)
    assert float(prior.log_prob(at)) == pytest.approx(-6 - np.log(2 * np.pi) - np.log(2))
    np.testing.assert_allclose(prior.variance, [3, 2, 3])
    torch.manual_seed(0)
    draws = prior.sample((2000,))
    assert stats.kstest(draws[:, [0, 2]].norm(dim=1), stats.gamma(2).cdf).pvalue > 0.01
    assert stats.kstest(draws[:, 1], stats.laplace.cdf).pvalue > 0.01


def test_solve_and_the_prior_of_one_solution():
    solution = pw.solve("a(sigma) + b(sigma)*mu**2/2")
    assert (solution.verdict, solution.prior) == ("bayesian", None)
    assert json.loads(solution.to_json())["functions"]["b"] == "b0"
    assert float(solution.at(b0=4).prior.scale) == 0.5
    assert float(pw.solve("a(sigma) + 2*mu**2").prior.scale) == 0.5
    with pytest.raises(ObjectiveError, match="no constant 'c'"):
        solution.at(c=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "not a penalty"),
        ((td.Normal(0.0, 1.0),), r"pw\.KL\(prior\)"),
        (("mu**2", "gausian"), "Did you mean gaussian"),
        (("mu**2", "gaussian", -1.0), "sigma must be"),
        (("mu**2", "dirac", 1.0), "has no sigma"),
        (("mu**2", pw.families.Gaussian(sigma=0.1), 1.0), "already fixes"),
        ((pw.KL(td.Normal(torch.arange(2.0), 1.0)),), "differs from weight to weight"),
        (("mu**",), "cannot be read"),
    ],
)
def test_bad_questions_are_refused(arguments, message):
    with pytest.raises((ObjectiveError, FormulaError), match=message):
        pw.explain(*arguments)
