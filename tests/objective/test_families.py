"""Each family's draws against SciPy, and each covariance form against dense algebra."""

import numpy as np
import pytest
import torch
from scipy import stats

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.priors.per_parameter import FittedPrior

F = pw.families
MU, SIGMA = 1.5, 0.4
TWINS = {
    F.Gaussian(): stats.norm(MU, SIGMA),
    F.Laplace(): stats.laplace(MU, SIGMA),
    F.Logistic(): stats.logistic(MU, SIGMA),
    F.Uniform(): stats.uniform(MU - SIGMA, 2 * SIGMA),
    F.Gumbel(): stats.gumbel_r(MU - SIGMA * np.euler_gamma, SIGMA),
    F.StudentT(df=6): stats.t(6, MU, SIGMA),
    F.LogNormal(): stats.lognorm(SIGMA, scale=MU),
    F.Gamma(): stats.gamma(SIGMA**-2, scale=MU * SIGMA**2),
    F.FromDensity("max(1 - abs(z), 0)"): stats.triang(0.5, MU - SIGMA, 2 * SIGMA),
    F.FromDensity("1/cosh(z)"): stats.hypsecant(MU, SIGMA),
}


def one_weight(family):
    mu, sigma = (torch.tensor([x], dtype=torch.float64, requires_grad=True) for x in (MU, SIGMA))
    return Block(family, (Site("w", (1,), positive=family.marginal.multiplicative),), mu, sigma)


@pytest.mark.parametrize("family", TWINS, ids=repr)
def test_draws_and_moments_match_scipy(family):
    q, twin = one_weight(family), TWINS[family]
    draws = family.draw(q, family.noise(q, 40_000, torch.Generator().manual_seed(0), True))[:, 0]
    for half in (draws[::2], draws[1::2]):
        assert stats.kstest(half.detach(), twin.cdf).pvalue > 1e-3
    assert np.corrcoef(draws.detach().view(-1, 2).T)[0, 1] < -0.8
    assert family.mean(q).item() == pytest.approx(twin.mean())
    assert family.std(q).item() == pytest.approx(twin.std())
    exact = torch.autograd.grad(family.std(q) ** 2, q.sigma)[0]
    assert torch.autograd.grad(draws.var(), q.sigma)[0] == pytest.approx(exact, rel=0.06)


@pytest.mark.parametrize("family", TWINS, ids=repr)
def test_a_kl_matches_quadrature(family):
    twin = TWINS[family]
    exact = -twin.entropy() - twin.expect(stats.norm(0.5, 2).logpdf)
    assert pw.KL(
        "-(theta - 0.5)**2/8" if twin.support()[0] != 0 else torch.distributions.Normal(0.5, 2.0)
    )(MU, SIGMA, family).item() == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("family", [f for f in TWINS if TWINS[f].support()[1] == np.inf], ids=repr)
def test_a_posterior_is_at_no_distance_from_itself_as_a_prior(family):
    q = one_weight(family)
    q = Block(family, q.sites, q.mu.detach(), q.sigma.detach())
    assert pw.KL(FittedPrior([q])).value(q).item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("family", [F.Uniform(), F.Dirac()], ids=repr)
def test_a_posterior_that_rules_values_out_is_no_prior(family):
    q = one_weight(family)
    with pytest.raises(ObjectiveError, match="cannot be a prior"):
        pw.KL(FittedPrior([q])).value(q)


def correlated(family, seed):
    torch.manual_seed(seed)
    mu, sigma = torch.randn(5, dtype=torch.float64), torch.rand(5, dtype=torch.float64) + 0.2
    q = Block(family, (Site("a", (2,)), Site("b", (3,))), mu, sigma, family.start_extras(mu))
    return family.moved(q, 0 * sigma, {name: torch.randn_like(x) for name, x in q.extras.items()})


def as_torch(q):
    return torch.distributions.MultivariateNormal(q.mu, q.family.covariance(q).dense())


@pytest.mark.parametrize("family", [F.FullCovariance(), F.LowRank(2)], ids=repr)
def test_correlated_draws_have_the_stated_covariance(family):
    q = correlated(family, 0)
    exact = as_torch(q).covariance_matrix
    torch.testing.assert_close(exact.diagonal(), q.sigma**2)
    draws = family.draw(q, family.noise(q, 50_000, None, False))
    assert (draws.T.cov() - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("earlier", [F.FullCovariance(), F.LowRank(2), F.Gaussian()], ids=repr)
@pytest.mark.parametrize("family", [F.FullCovariance(), F.LowRank(2), F.Gaussian()], ids=repr)
def test_kls_between_gaussian_blocks_match_torch(family, earlier):
    q, prior = correlated(family, 0), correlated(earlier, 1)
    exact = torch.distributions.kl_divergence(as_torch(q), as_torch(prior))
    torch.testing.assert_close(pw.KL(FittedPrior([prior])).value(q), exact)


@pytest.mark.parametrize(
    "build",
    [
        lambda: F.Gaussian(sigma=0),
        lambda: F.Gaussian(sigma=1, max_sigma=2),
        lambda: F.Gaussian(min_sigma=2, max_sigma=1),
        lambda: F.Dirac(sigma=1),
        lambda: F.StudentT(df=2),
        lambda: F.LowRank(0),
        lambda: F.FullCovariance(sigma=1),
        lambda: F.FromDensity("1/(1 + z**2)"),
    ],
)
def test_meaningless_settings_are_refused(build):
    with pytest.raises(ObjectiveError):
        build()


def test_a_density_with_a_pole_has_the_right_quantiles():
    family, twin = F.FromDensity("exp(-abs(z))/sqrt(abs(z))"), stats.dgamma(0.5, MU, SIGMA)
    levels = torch.tensor([[1e-6], [0.01], [0.3], [0.9]], dtype=torch.float64)
    found = family.draw(one_weight(family), levels).detach()
    assert found.numpy() == pytest.approx(twin.ppf(levels), abs=1e-5)
