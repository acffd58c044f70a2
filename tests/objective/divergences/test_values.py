"""Values and gradients of every divergence, one weight at a time."""

import math

import pytest
import torch
from objective.divergences.twins import CATALOGUE, FAMILIES, PRIORS, mmd, wide
from scipy import stats
from torch import distributions
from torch.testing import assert_close

import priorwise as pw
from priorwise.objective.block import Block, Site
from priorwise.objective.divergences.target import Target
from priorwise.objective.families import as_family

every = pytest.mark.parametrize("name", CATALOGUE)

# A prior, and a family whose support and tails make every divergence finite.
LIKE_PAIRS = [
    ("normal", "gaussian"),
    ("normal formula", "gaussian"),
    ("laplace", "gaussian"),
    ("laplace", "logistic"),
    ("student-t", "laplace"),
    ("student-t", "student-t"),
    ("lognormal", "lognormal"),
    ("gamma", "gamma"),
]
# Supports or tails differ, so only some are finite.
FORGIVING = ("renyi 0.3", "alpha 0.5", "beta 1.5", "gamma 2", "mmd")
UNLIKE = [
    *((name, "cauchy", "uniform") for name in FORGIVING),
    *((name, "uniform", "gumbel") for name in (*FORGIVING, "reverse", "wasserstein")),
    *((name, "normal", "lognormal") for name in (*FORGIVING, "fisher", "wasserstein")),
    *((name, "weibull", "gaussian") for name in (*FORGIVING, "reverse", "wasserstein")),
    *((name, "gamma", "lognormal") for name in ("reverse", "jeffreys", "fisher")),
    *((name, "normal", "laplace") for name in ("reverse", "fisher", "wasserstein", "mmd")),
    ("renyi 2", "uniform", "uniform"),
]
CASES = [(name, *pair) for name in CATALOGUE for pair in LIKE_PAIRS] + UNLIKE


@pytest.mark.parametrize(("name", "prior", "family"), CASES)
def test_value_is_the_definition_and_gradient_is_its_slope(name, prior, family):
    (make, definition), (given, twin) = CATALOGUE[name], PRIORS[prior]
    divergence = make(given)
    mu, sigma = (x.requires_grad_() for x in wide(0.8, 0.4))
    expected = definition(FAMILIES[family](0.8, 0.4), twin)
    assert divergence(mu, sigma, family).item() == pytest.approx(expected, rel=1e-6, abs=2e-7)
    assert torch.autograd.gradcheck(
        lambda mu, sigma: divergence(mu, sigma, family), (mu, sigma), eps=1e-5, fast_mode=True
    )


@every
@pytest.mark.parametrize(
    ("prior", "family", "mu", "sigma"),
    [
        ("normal", "gaussian", 0.3, 1.2),
        ("laplace", "laplace", 0.2, 0.9),
        ("lognormal", "lognormal", math.exp(0.2), 0.7),
        ("gamma", "gamma", 1.5, 3**-0.5),
    ],
)
def test_it_is_zero_and_stationary_at_the_prior(name, prior, family, mu, sigma):
    point = [x.requires_grad_() for x in wide(mu, sigma)]
    value = CATALOGUE[name][0](PRIORS[prior][0])(*point, family)
    assert value.item() == pytest.approx(0, abs=1e-8)
    assert torch.stack(torch.autograd.grad(value, point)).abs().max() < 1e-6


@pytest.mark.parametrize("kind", [pw.Renyi, pw.Alpha, pw.Beta, pw.Gamma])
@pytest.mark.parametrize("order", [1 - 1e-5, 1 + 1e-5])
@pytest.mark.parametrize("prior", ["normal", "laplace"])
def test_order_one_is_the_kl(kind, order, prior):
    given = PRIORS[prior][0]
    assert_close(kind(given, order)(0.8, 0.4), pw.KL(given)(0.8, 0.4), rtol=1e-4, atol=0)


@pytest.mark.parametrize("kind", [pw.Renyi, pw.Alpha])
def test_order_zero_is_the_reverse_kl(kind):
    given = PRIORS["normal"][0]
    assert_close(kind(given, 1e-6)(0.8, 0.4), pw.ReverseKL(given)(0.8, 0.4), rtol=1e-4, atol=0)


@every
def test_quadrature_meets_the_closed_form_at_extreme_means_and_scales(name):
    make = CATALOGUE[name][0]
    closed = make(distributions.Normal(*wide(0.0, 0.05)))
    unrecognised = make(pw.priors.LogDensity(lambda theta: -200 * theta**2))
    grid = torch.cartesian_prod(*wide([0.0, 0.01, -0.4, 2.0], [5e-8, 1e-4, 0.06, 5.0]))

    def value_and_gradients(divergence):
        mu, log_sigma = grid[:, 0].clone().requires_grad_(), grid[:, 1].log().requires_grad_()
        value = divergence(mu, log_sigma.exp())
        return torch.stack([value, *torch.autograd.grad(value.sum(), (mu, log_sigma))], 1).detach()

    found, expected = value_and_gradients(unrecognised), value_and_gradients(closed)
    finite = expected[:, 0] < 1e100
    assert (found[~finite, 0] >= 1e100).all()
    size = 1 + expected[finite].abs().amax(1, keepdim=True)
    assert ((found - expected)[finite].abs() / size).max() < 1e-6


@pytest.mark.parametrize("name", ["renyi 0.3", "beta 1.5", "reverse", "wasserstein", "fisher"])
def test_a_narrow_spike_in_the_prior_is_not_missed(name):
    spike, slab = stats.Normal(mu=0, sigma=1e-3), stats.Normal(mu=0, sigma=1)
    mixture = stats.Mixture([spike, slab], weights=[0.1, 0.9])
    mixture.ppf, mixture.isf = mixture.icdf, mixture.iccdf
    make, definition = CATALOGUE[name]
    found = make(pw.priors.SpikeAndSlab(0.9, 1e-3, 1.0))(0.3, 0.5)
    assert float(found) == pytest.approx(definition(stats.norm(0.3, 0.5), mixture), rel=1e-4)


@every
@pytest.mark.parametrize("kind", [distributions.Normal, distributions.Laplace])
def test_each_weight_can_have_its_own_prior(name, kind):
    make = CATALOGUE[name][0]
    loc, scale, mu = wide([0.0, 3.0], [1.0, 0.5], [[0.1, 2.0], [0.5, 3.5]])
    found = make(kind(loc, scale))(mu, 0.3)
    for k in range(2):
        assert_close(found[:, k], make(kind(loc[k], scale[k]))(mu[:, k], 0.3))


@pytest.mark.parametrize("prior", ["normal", "student-t", "gamma"])
def test_a_point_has_a_wasserstein_distance_and_an_mmd(prior):
    given, twin = PRIORS[prior]
    distance = pw.Wasserstein(given)(0.8, family="dirac")
    assert float(distance) == pytest.approx((0.8 - twin.mean()) ** 2 + twin.var())
    near_point = stats.uniform(0.8 - 1e-5, 2e-5)
    assert float(pw.MMD(given, 0.8)(0.8, family="dirac")) == pytest.approx(mmd(near_point, twin))


@pytest.mark.parametrize("name", FORGIVING)
def test_a_formula_is_a_density_only_where_it_is_real(name):
    make, definition = CATALOGUE[name]
    expected = definition(stats.norm(0.8, 0.4), stats.beta(2, 2, -1, 2))
    assert float(make("log(1 - theta**2)")(0.8, 0.4)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "divergence",
    [pw.Renyi(pw.priors.GeneralisedNormal(0.7), 0.5), pw.Fisher(pw.priors.SpikeAndSlab(0.5, 0.02))],
    ids=repr,
)
@pytest.mark.parametrize("mu", [0.0, 0.3])
def test_gradients_across_a_cusp_or_a_spike(divergence, mu):
    assert torch.autograd.gradcheck(
        divergence, [x.requires_grad_() for x in wide(mu, 0.5)], eps=1e-5
    )


@pytest.mark.parametrize("name", ["renyi 2", "beta 1.5", "fisher", "wasserstein"])
def test_a_family_defined_by_its_density(name):
    family, twin = pw.families.FromDensity("max(1 - z**2, 0)**3"), stats.beta(4, 4, 0.4, 0.8)
    (make, definition), (given, prior) = CATALOGUE[name], PRIORS["normal"]
    assert float(make(given)(0.8, 0.4, family)) == pytest.approx(definition(twin, prior), rel=1e-5)


def test_fisher_takes_an_improper_prior():
    assert float(pw.Fisher("2*theta")(0.3, 0.5)) == pytest.approx(1 / 0.5**2 + 2**2)


def test_default_bandwidth_follows_each_layer_of_the_fan_in_prior():
    sites = Site("wide", (1,), spread=2.0), Site("narrow", (1,), spread=0.01)
    spreads, family = wide([2.0, 0.01])[0], as_family("gaussian")
    found = pw.MMD(pw.FanIn()).value(Block(family, sites, 1.5 * spreads, 0.5 * spreads))
    assert_close(found, 2 * pw.MMD("-theta**2/2", bandwidth=1)(1.5, 0.5))


@pytest.mark.parametrize("prior", ["laplace", "cauchy"])
def test_default_bandwidth_is_the_sd_or_else_the_central_half_width(prior):
    given, twin = PRIORS[prior]
    width = twin.std() if prior == "laplace" else twin.ppf(stats.norm.cdf(1)) - twin.median()
    assert_close(pw.MMD(given)(0.8, 0.4), pw.MMD(given, width)(0.8, 0.4), rtol=5e-3, atol=0)


def test_divergences_add_and_scale():
    p = PRIORS["normal"][0]
    kl, discrepancy, renyi = pw.KL(p), pw.MMD(p), pw.Renyi("-abs(theta)", 2)
    closed = 0.5 * kl + discrepancy
    expected = 0.5 * kl(0.8, 0.4) + discrepancy(0.8, 0.4)
    family = as_family("gaussian")
    assert_close(closed.form(family, None)(*wide(0.8, 0.4), family), expected)
    assert_close((closed + renyi / 4)(0.8, 0.4), expected + renyi(0.8, 0.4) / 4)


@every
def test_any_way_of_writing_a_gaussian_gets_the_closed_form(name):
    family, site = as_family("gaussian"), Site("weight", (3,))
    for prior in ("-(theta - 1)**2", distributions.Normal(torch.zeros(3), 1.0), pw.FanIn()):
        form = CATALOGUE[name][0](prior).form(family, site)
        assert form.remainder == 0


def test_a_formula_for_a_log_normal_is_recognised():
    prior = pw.KL("-(log(theta) - 1)**2/8 - log(theta)").prior.for_positive_weights(None)
    assert Target(prior).normal(logarithmic=True) == pytest.approx((1, 2))


@every
def test_explain_says_that_it_is_not_bayesian(name):
    assert pw.explain(CATALOGUE[name][0]("-theta**2/2")).verdict == "not-bayesian"


def test_explain_finds_the_prior_that_renyi_amounts_to_at_a_fixed_scale():
    found = pw.explain(pw.Renyi("-theta**2/2", alpha=2), sigma=0.5)
    assert found.verdict == "bayesian"
    assert float(found.prior.variance) == pytest.approx(2 - 0.5**2)
