import math
import pickle

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.priors import LogDensity, as_prior


def t(*values):
    return torch.tensor(values, dtype=torch.float64)


CATALOGUE = [
    td.Normal(t(0, 1), t(0.1, 2)),
    td.Laplace(t(-1), t(0.3)),
    td.StudentT(t(3, 0.5), t(1), t(2)),
    td.Cauchy(t(1), t(0.2)),
    td.Gumbel(t(1), t(0.7)),
    td.Gamma(t(0.5, 3), t(2)),
    td.Chi2(t(3)),
    td.Exponential(t(2)),
    td.LogNormal(t(0.3), t(0.5)),
    td.HalfNormal(t(2)),
    td.HalfCauchy(t(5)),
    td.InverseGamma(t(2), t(3)),
    td.MixtureSameFamily(td.Categorical(t(0.2, 0.8, 0)), td.Normal(t(0, 1, 2), t(1e-3, 1, 0.5))),
    td.MixtureSameFamily(td.Categorical(t(0.2, 0.8)), td.Gamma(t(2, 9), t(1, 2))),
    td.MixtureSameFamily(td.Categorical(t(0.2, 0.8)), td.LogNormal(t(0, 1), t(0.01, 0.1))),
]


@pytest.mark.parametrize("distribution", CATALOGUE, ids=lambda d: type(d).__name__)
def test_a_torch_distribution_keeps_its_log_density(distribution):
    density = as_prior(distribution).at(None)
    theta = t(1e-3, 0.4, 3, 900)[:, None].expand(-1, 2)
    found = evaluate(density.log_density, {**density.values, "theta": theta}, theta)
    assert density.function is None
    torch.testing.assert_close(found, distribution.log_prob(theta))


@pytest.mark.parametrize(
    ("distribution", "twin"),
    [
        (LogDensity("-theta**2/2"), stats.norm()),
        (LogDensity("-(theta - 1000)**2/2e-6"), stats.norm(1000, 1e-3)),
        (LogDensity("-theta**2/2e18"), stats.norm(0, 1e9)),
        (LogDensity("-abs(theta)*1e9"), stats.laplace(0, 1e-9)),
        (LogDensity("-0.75*log(0.5 + theta**2)"), stats.t(0.5)),
        (LogDensity("-1.25*log(1.5 + theta**2)"), stats.t(1.5)),
        (LogDensity("-2*log(3 + theta**2)"), stats.t(3)),
        (LogDensity("-theta - exp(-theta)"), stats.gumbel_r()),
        (LogDensity("-0.8*log(theta) - theta", positive=True), stats.gamma(0.2)),
        (LogDensity("log(theta) + 2*log(1 - theta)"), stats.beta(2, 3)),
        (LogDensity(lambda x: -((x - 37.7) / 0.01).abs()), stats.laplace(37.7, 0.01)),
        (pw.priors.GeneralisedNormal(0.5, 2), stats.gennorm(0.5, scale=2)),
    ],
    ids=lambda value: repr(value).partition(" object at")[0],
)
def test_a_log_density_matches_its_scipy_twin(distribution, twin):
    levels = t(1e-4, 0.03, 0.3, 0.62, 0.999)
    theta = torch.tensor(twin.ppf(levels))
    np.testing.assert_allclose(distribution.log_prob(theta), twin.logpdf(theta), atol=1e-8)
    np.testing.assert_allclose(distribution.cdf(theta), levels, rtol=1e-7)
    np.testing.assert_allclose(twin.cdf(distribution.icdf(levels)), levels, rtol=1e-7)
    assert float(distribution.entropy()) == pytest.approx(twin.entropy(), abs=1e-7)
    if twin.dist.name != "t" or twin.args[0] > 1:
        spread = twin.ppf(0.9) - twin.ppf(0.1)
        assert float(distribution.mean) == pytest.approx(twin.mean(), abs=1e-7 * spread)
        assert float(distribution.variance) == pytest.approx(twin.var(), rel=1e-7)
    else:
        assert distribution.mean.isnan()


def test_distant_narrow_modes_keep_their_shares():
    prior = LogDensity("log(exp(-(theta + 50)**2/2e-4) + 3*exp(-(theta - 300)**2/2e-4))")
    assert float(prior.cdf(0.0)) == pytest.approx(0.25)
    assert float(prior.mean) == pytest.approx(212.5)


def test_hundreds_of_modes():
    prior = pw.priors.Periodic(step=0.02, strength=30)
    theta = np.linspace(-8, 8, 2_000_001)
    density = np.exp(30 * np.cos(2 * np.pi * theta / 0.02) - theta**2 / 2)
    assert prior.log_normaliser == pytest.approx(np.log(integrate.trapezoid(density, theta)))
    assert float(prior.variance) == pytest.approx(1, abs=1e-6)


def test_samples_follow_the_definition_of_the_horseshoe():
    torch.manual_seed(0)
    draws = pw.priors.Horseshoe(0.5).sample((50, 80))
    direct = 0.5 * torch.randn(4000) * td.HalfCauchy(1.0).sample((4000,))
    assert draws.shape == (50, 80)
    assert stats.ks_2samp(draws.flatten(), direct).pvalue > 0.01


def test_mixtures_match_torch_far_into_the_tails():
    twin = td.MixtureSameFamily(td.Categorical(t(0.75, 0.25)), td.Normal(t(0, 0), t(1e-3, 2)))
    theta = t(0, 2e-3, 1, 1e3)
    for prior in (pw.priors.SpikeAndSlab(0.25, 1e-3, 2), pw.priors.ScaleMixture([1e-3, 2], [3, 1])):
        torch.testing.assert_close(prior.log_prob(theta), twin.log_prob(theta))
        torch.testing.assert_close(prior.variance, twin.variance)


def test_dtypes_gradients_ends_and_pickling():
    prior = pickle.loads(pickle.dumps(LogDensity("-theta", positive=True)))
    theta = torch.tensor([0.5, 2.0], requires_grad=True)
    assert prior.log_prob(theta).dtype == torch.float32
    torch.testing.assert_close(
        torch.autograd.grad(prior.cdf(theta).sum(), theta)[0], (-theta).exp()
    )
    assert prior.log_prob(-1.0) == -math.inf
    assert prior.icdf(t(0, 1)).tolist() == [0, math.inf]
    assert prior.sample().shape == ()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LogDensity("theta**2").sample(), "no finite integral"),
        (lambda: pw.priors.Horseshoe(0), "scale must be"),
        (lambda: pw.priors.SpikeAndSlab(1.5), "inclusion must be"),
        (lambda: pw.priors.ScaleMixture([1, 2], [1]), "a weight for each"),
        (lambda: pw.priors.ScaleMixture(1.0), "list of scales"),
        (lambda: as_prior(td.Poisson(2.0)), "discrete"),
        (lambda: as_prior(td.Dirichlet(torch.ones(3))), "couples several"),
        (lambda: as_prior(3), "not a prior"),
    ],
)
def test_bad_priors_are_refused(make, message):
    with pytest.raises(ObjectiveError, match=message):
        make()


@pytest.mark.parametrize(
    ("formula", "support"),
    [
        ("log(theta) - theta", (0, np.inf)),
        ("log(1 - theta**2)", (-1, 1)),
        ("-sqrt(2 - theta)", (-np.inf, 2)),
        ("-log(1 + theta**2)", (-np.inf, np.inf)),
    ],
)
def test_a_formula_has_mass_only_where_it_is_real(formula, support):
    assert as_prior(formula).at(None).support == support
    prior, theta = pw.priors.LogDensity(formula), torch.tensor([-3.0, 0.5, 3.0])
    assert prior.support.check(theta).equal(prior.log_prob(theta).isfinite())
    assert pw.KL(formula)(theta, family="dirac").isposinf().equal(~prior.support.check(theta))


def test_a_grouped_kl_that_diverges_is_refused():
    with pytest.raises(ObjectiveError, match="diverges"):
        pw.Grouped(pw.KL("-exp(norm(theta)**2)"), 2)(torch.ones(2), 1.0)
    assert pw.Grouped(pw.KL("-1/norm(theta)**2"), 3)(torch.ones(3), 1.0).isfinite().all()


@pytest.mark.parametrize(
    "function", [torch.zeros_like, torch.abs, torch.neg, lambda theta: -theta.abs().log1p()]
)
def test_a_function_with_no_integral_is_no_distribution(function):
    with pytest.raises(ObjectiveError, match="no finite integral"):
        pw.priors.LogDensity(function).log_prob(0.0)
