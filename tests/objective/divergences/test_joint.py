"""Divergences from a correlated Gaussian family."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from objective.divergences.twins import CATALOGUE, wide
from scipy import linalg
from torch.distributions import Laplace, LogNormal, MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site

JOINT = [name for name in CATALOGUE if name.split()[0] not in ("alpha", "beta", "mmd")]
LOC, SCALE = wide([0.1, -0.3, 0.0], [1.0, 1.5, 0.9])
PRIOR = MultivariateNormal(LOC, torch.diag(SCALE**2))
families = pytest.mark.parametrize(
    "family", [pw.families.FullCovariance(), pw.families.LowRank(2)], ids=repr
)


def block(family, spread=1.0, positive=False):
    mu, sigma = wide([0.5, 0.2, 0.7], [0.6, 0.8, 0.4])
    generator = torch.Generator().manual_seed(0)
    extras = {}
    for name, start in family.start_extras(mu).items():
        step = torch.randn(start.shape, generator=generator, dtype=torch.float64)
        extras[name] = start + spread * (step.tril(-1) if name == "cholesky" else step)
    return Block(family, (Site("weight", (3,), positive=positive),), mu, sigma, extras)


def log_overlap(q, a, b):
    """By completing the square in the precisions."""
    densities = ((a, q), (b, PRIOR))
    precision = sum(power * density.precision_matrix for power, density in densities)
    peak = precision.inverse() @ sum(
        k * density.precision_matrix @ density.mean for k, density in densities
    )
    height = sum(power * density.log_prob(peak) for power, density in densities)
    return height + 1.5 * math.log(2 * math.pi) - precision.logdet() / 2


def by_dense_algebra(name, q):
    kind, *order = name.split()
    k = float(order[0]) if order else None
    if kind == "renyi":
        return log_overlap(q, k, 1 - k) / (k * (k - 1))
    if kind == "gamma":
        of_q, of_prior, cross = (log_overlap(q, *ab) for ab in ((k, 0), (0, k), (1, k - 1)))
        return of_q / (k * (k - 1)) + of_prior / k - cross / (k - 1)
    gap, cov = q.mean - LOC, q.covariance_matrix
    if kind == "fisher":
        difference = q.precision_matrix - PRIOR.precision_matrix
        return (gap / SCALE**2).square().sum() + (difference @ cov @ difference).trace()
    if kind == "wasserstein":
        root = np.trace(linalg.sqrtm((SCALE[:, None] * cov * SCALE).numpy()))
        return gap @ gap + cov.trace() + SCALE @ SCALE - 2 * root
    return kl_divergence(PRIOR, q) + (kind == "jeffreys") * kl_divergence(q, PRIOR)


@families
@pytest.mark.parametrize("name", JOINT)
def test_joint_value_matches_dense_algebra(name, family):
    q = block(family)
    dense = MultivariateNormal(q.mu, family.covariance(q).dense())
    assert_close(CATALOGUE[name][0](Normal(LOC, SCALE)).value(q), by_dense_algebra(name, dense))


@families
@pytest.mark.parametrize("name", CATALOGUE)
def test_without_correlations_it_is_the_mean_field_value(name, family):
    divergence, q = CATALOGUE[name][0](Normal(LOC, SCALE)), block(family, spread=0.0)
    assert_close(divergence.value(q), divergence(q.mu, q.sigma).sum())
    assert divergence.sees_dependence == (name in JOINT)


@families
@pytest.mark.parametrize("name", JOINT)
@pytest.mark.parametrize("spread", [0.0, 1.0], ids=["equal eigenvalues", "correlated"])
def test_joint_gradients(name, family, spread):
    q = dataclasses.replace(block(family, spread), sigma=torch.full_like(LOC, 0.5))
    divergence, ((key, extra),) = CATALOGUE[name][0]("-theta**2/2"), q.extras.items()

    def value(mu, sigma, extra):
        extra = extra.tril() if key == "cholesky" else extra
        return divergence.value(Block(family, q.sites, mu, sigma, {key: extra}))

    point = [x.clone().requires_grad_() for x in (q.mu, q.sigma, extra)]
    assert torch.autograd.gradcheck(value, point, fast_mode=True)


@families
def test_renyi_is_infinite_where_only_the_joint_covariance_is_too_wide(family):
    q = dataclasses.replace(block(family, spread=3.0), sigma=torch.full_like(LOC, 1.3))
    renyi = pw.Renyi("-theta**2/2", alpha=2)
    assert renyi(q.mu, q.sigma).isfinite().all()
    assert renyi.value(q) == math.inf


@families
@pytest.mark.parametrize("name", ["reverse", "renyi 2"])
def test_positive_weights_count_through_their_logarithms(name, family):
    make, q = CATALOGUE[name][0], block(family, positive=True)
    logs = dataclasses.replace(block(family), mu=q.mu.log())
    assert_close(make(LogNormal(LOC, SCALE)).value(q), make(Normal(LOC, SCALE)).value(logs))


@pytest.mark.parametrize("positive", [False, True])
def test_reverse_kl_and_fisher_take_any_prior(positive):
    torch.manual_seed(0)
    q = block(pw.families.LowRank(2), positive=positive)
    q = dataclasses.replace(q, sigma=q.sigma / 2)
    prior = torch.distributions.Gamma(*wide(3, 2)) if positive else Laplace(LOC, SCALE)
    gaussian = MultivariateNormal(q.location, q.family.covariance(q).dense())

    def log_ratio(theta):
        x = theta.log() if positive else theta
        return gaussian.log_prob(x) - (prior.log_prob(theta) + positive * x).sum(1)

    reverse = -log_ratio(prior.expand((3,)).sample((200_000,))).mean()
    assert_close(pw.ReverseKL(prior).value(q), reverse, rtol=0.02, atol=0)
    theta = q.from_location(gaussian.sample((200_000,))).requires_grad_()
    (gradients,) = torch.autograd.grad(log_ratio(theta).sum(), theta)
    assert_close(pw.Fisher(prior).value(q), gradients.square().sum(1).mean(), rtol=0.02, atol=0)


@pytest.mark.parametrize("name", JOINT)
def test_a_low_rank_block_needs_no_dense_matrix(name):
    size, family = 100_000, pw.families.LowRank(1)  # whose square would take 80 GB
    mu, sigma = torch.zeros(size).double(), torch.full((size,), 0.5).double()
    loadings = torch.zeros(size, 1).double().index_fill(0, torch.arange(2), 1.0)

    def value(part):
        sites = (Site("weight", (len(mu[part]),)),)
        q = Block(family, sites, mu[part], sigma[part], {"loadings": loadings[part]})
        return divergence.value(q)

    divergence = CATALOGUE[name][0]("-theta**2/2")
    assert_close(value(slice(None)), value(slice(2)) + (size - 2) * divergence(0.0, 0.5))


@pytest.mark.parametrize("name", ["renyi 2", "gamma 2", "wasserstein"])
def test_a_joint_form_that_needs_a_gaussian_prior_says_so(name):
    with pytest.raises(ObjectiveError, match="mean-field family"):
        CATALOGUE[name][0]("-abs(theta)").value(block(pw.families.LowRank(2)))
