"""Penalties that users write down, and their sums over a block's parameters."""

import math

import pytest
import sympy
import torch
from problems import fit
from scipy import stats
from torch import distributions

import priorwise as pw
from priorwise.errors import FormulaError, ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.penalties import Form

Y = torch.tensor([0.4, 1.1, 1.5, 1.8])
STANDARD = distributions.Normal(0.0, 1.0)


def fit_mean(penalty, epochs=300):
    model, data = pw.Model(lambda x, mean: mean, mean=0.0), (torch.zeros(len(Y), 1), Y)
    return fit(model, data, loss=pw.losses.Gaussian(noise=1.0), penalty=penalty, epochs=epochs)


def test_a_sympy_formula_trains_whatever_its_symbols_assume():
    mu, sigma, a = sympy.symbols("mu sigma a")
    formula = a * (mu**2 + sigma**2) / 2 - sympy.log(sigma)
    posterior = fit_mean(pw.Penalty(formula, constants={"a": 12}))
    assert float(posterior.mean["mean"]) == pytest.approx(float(Y.sum()) / 16, abs=0.01)
    assert float(posterior.std["mean"]) == pytest.approx(1 / 4, rel=0.05)


def test_a_sympy_formula_in_theta_is_no_penalty():
    with pytest.raises(FormulaError, match="not theta"):
        pw.Penalty(sympy.Symbol("theta") ** 2)


def test_a_form_with_a_lookalike_of_mu_is_refused():
    class Lookalike(pw.Penalty):
        def form(self, family, site):
            return Form(sympy.Symbol("mu") ** 2)

    with pytest.raises(ObjectiveError, match=r"calculus\.MU"):
        fit_mean(Lookalike())


def test_an_unknown_constant_does_not_take_the_value_of_a_priors():
    mu, scale = sympy.symbols("mu scale")
    with pytest.raises(ObjectiveError, match="'scale' has no value"):
        fit_mean(pw.KL(STANDARD) + pw.Penalty(scale * mu**2))


@pytest.mark.parametrize(
    ("penalty", "message"), [(pw.KL, "is not a penalty"), (lambda mu, sigma: 0.0, "no gradient")]
)
def test_what_only_looks_like_a_function_of_mu_and_sigma_is_refused(penalty, message):
    with pytest.raises(ObjectiveError, match=message):
        fit_mean(penalty)


def test_a_kl_of_weight_one_still_bounds_the_evidence():
    evidence = stats.multivariate_normal(cov=torch.eye(4) + 1).logpdf(Y)
    assert fit_mean(1 * pw.KL(STANDARD)).elbo == pytest.approx(evidence, abs=0.05)
    assert fit_mean(2 * pw.KL(STANDARD), epochs=1).elbo is None


SITES = (
    Site("a", (2, 3), spread=0.5),
    Site("scale", (2,), positive=True),
    Site("b", (3,), centre=1.0),
    Site("c", (1,), spread=2.0),
)


@pytest.mark.parametrize(
    "penalty",
    [
        pw.KL(pw.FanIn()),
        pw.KL(distributions.StudentT(4.0)),
        pw.KL(distributions.Normal(torch.zeros(1), 2.0)),
        pw.Renyi("-abs(theta)", 0.5),
        pw.Beta(pw.FanIn(), 1.5),
    ],
    ids=repr,
)
@pytest.mark.parametrize("sites", [SITES, SITES[::2]], ids=["mixed", "alike"])
def test_a_block_costs_the_sum_of_its_parameters(penalty, sites):
    size, draw = sum(site.size for site in sites), torch.Generator().manual_seed(0)
    mu, sigma = (torch.rand(size, generator=draw).double() + 0.1 for _ in range(2))
    q = Block(pw.families.Gaussian(), sites, mu, sigma)
    torch.testing.assert_close(penalty.value(q), sum(map(penalty.value, q.marginals())))


@pytest.mark.parametrize("name", ["Beta", "Renyi"])
def test_quadrature_gives_no_number_where_there_is_none(name):
    divergence = getattr(pw, name)("-abs(theta)", 1.5)
    assert divergence(math.nan, 1.0).isnan()
    with pytest.raises(ObjectiveError, match="sigma above 0"):
        divergence(1.0, 0.0)


def fit_by_keyword(**options):
    model = pw.Model(lambda x, mean: mean, mean=0.0)
    return fit(model, ({"x": Y}, Y), **{"loss": pw.losses.Gaussian(noise=1.0)} | options)


def test_a_functions_option_is_not_given_sigma():
    def decay(weight, strength=2.0):
        return strength * weight.square().sum()

    posterior = fit_by_keyword(penalty=decay, family="dirac", epochs=200)
    assert float(posterior.mean["mean"]) == pytest.approx(float(Y.sum()) / (4 + 2 * 2), rel=0.01)


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda mu, logvar: mu, "scale itself"), (lambda sigma, mu: mu, "first argument")],
    ids=["logvar", "swapped"],
)
def test_fit_and_explain_refuse_a_function_of_other_arguments(function, words):
    for use in (pw.explain, lambda penalty: fit_by_keyword(penalty=penalty)):
        with pytest.raises(ObjectiveError, match=words):
            use(function)


def test_near_misses_for_a_penalty_say_what_to_write():
    class Unsummed(pw.Penalty):
        def value(self, q):
            return q.mu**2

    with pytest.raises(ObjectiveError, match="Return its sum"):
        fit(torch.nn.Linear(1, 1), (Y[:, None], Y), penalty=Unsummed())
    with pytest.raises(ObjectiveError, match="its `repair`"):
        fit_by_keyword(penalty=pw.explain("mu**2"))
    with pytest.raises(ObjectiveError, match="as_prior"):
        pw.KL(fit_by_keyword(epochs=0))
