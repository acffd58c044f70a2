import pytest
import torch
import torch.distributions as td

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.penalties import ByName
from priorwise.objective.priors.per_parameter import FittedPrior

DRAW = torch.Generator().manual_seed(0)
LOC, FACTOR, MU = (torch.randn(*s, generator=DRAW).double() for s in [(4,), (4, 2), (4,)])
SIGMA = torch.tensor([0.3, 1.0, 0.5, 2.0], dtype=torch.float64)
LOW_RANK = td.LowRankMultivariateNormal(LOC, FACTOR, SIGMA.flip(0))
DENSE = td.MultivariateNormal(LOC, LOW_RANK.covariance_matrix)
ONE, TWO = (Site("w", (2, 2)),), (Site("w", (1, 3)), Site("b", (1,)))


@pytest.mark.parametrize("prior", [DENSE, LOW_RANK], ids=["dense", "low-rank"])
@pytest.mark.parametrize("sites", [ONE, TWO], ids=["one", "two"])
def test_the_kl_is_torchs(prior, sites):
    kl = pw.KL(prior)
    lower = DENSE.scale_tril.T.flip(0, 1)
    for family, extras in [
        (pw.families.Gaussian(), {}),
        (pw.families.FullCovariance(), {"cholesky": lower}),
        (pw.families.LowRank(2), {"loadings": FACTOR.flip(0)}),
    ]:
        q = Block(family, sites, MU, SIGMA, extras)
        exact = td.kl_divergence(td.MultivariateNormal(MU, family.covariance(q).dense()), DENSE)
        torch.testing.assert_close(kl.value(q), exact)
    point = Block(pw.families.Dirac(), sites, MU, 0 * SIGMA)
    torch.testing.assert_close(kl.value(point), -DENSE.log_prob(MU))


def test_each_parameter_of_its_size_gets_a_copy():
    sites, family = (Site("a", (4,)), Site("b", (2, 2))), pw.families.Laplace()
    both = pw.KL(DENSE).value(Block(family, sites, MU.repeat(2), SIGMA.repeat(2)))
    spread = DENSE.precision_matrix.diagonal() @ SIGMA**2
    one = spread - DENSE.log_prob(MU) - td.Laplace(MU, SIGMA).entropy().sum()
    torch.testing.assert_close(both, 2 * one)


def test_a_fit_finds_the_conjugate_posterior():
    x = torch.randn(6, 3, generator=torch.Generator().manual_seed(1))
    y = x.sum(1, keepdim=True)
    prior = td.MultivariateNormal(LOC.float(), DENSE.covariance_matrix.float())
    posterior = pw.fit(
        torch.nn.Linear(3, 1),
        (x, y),
        loss=pw.losses.Gaussian(noise=1.0),
        penalty=pw.KL(prior),
        family="full",
        epochs=1000,
        seed=0,
        progress=False,
    )
    design = torch.column_stack([x, torch.ones(6)])
    covariance = (prior.precision_matrix + design.T @ design).inverse()
    mean = covariance @ (prior.precision_matrix @ prior.loc + design.T @ y[:, 0])
    found = torch.cat([posterior.mean["weight"][0], posterior.mean["bias"]])
    assert ((found - mean).abs() < 0.2 * covariance.diagonal().sqrt()).all()


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ((Site("w", (5,)),), "on 4 weights, and 'w' has 5"),
        ((Site("w", (2,)), Site("b", (1,))), "'w' has 2, 'b' has 1"),
        ((Site("w", (4,), positive=True),), "positive weights"),
    ],
)
def test_weights_that_it_does_not_fit_are_refused(sites, message):
    ones = torch.ones(sum(site.size for site in sites))
    with pytest.raises(ObjectiveError, match=message):
        pw.KL(DENSE).value(Block(pw.families.Dirac(), sites, ones, 0 * ones))


@pytest.mark.parametrize("family", [pw.families.FullCovariance(), pw.families.LowRank(2)], ids=repr)
@pytest.mark.parametrize("sites", [ONE, TWO], ids=["one", "two"])
@pytest.mark.parametrize("earlier", [False, True])
def test_it_sees_correlations_in_a_block_that_it_shares_with_another_prior(family, sites, earlier):
    torch.manual_seed(0)
    mu, sigma = torch.randn(6).double(), torch.rand(6).double() + 0.3
    q = Block(family, (Site("other", (2,)), *sites), mu, sigma, family.start_extras(mu))
    q = family.moved(q, 0 * sigma, {name: torch.randn_like(x) for name, x in q.extras.items()})
    fitted = Block(
        pw.families.FullCovariance(), sites, LOC, DENSE.stddev, {"cholesky": DENSE.scale_tril}
    )
    joint = 2 * pw.KL(FittedPrior([fitted]) if earlier else DENSE)
    penalties = {"other": 2 * pw.KL(td.Normal(0.0, 3.0))} | {site.name: joint for site in sites}
    whole = td.MultivariateNormal(
        torch.cat([torch.zeros(2), LOC]),
        torch.block_diag(9 * torch.eye(2), DENSE.covariance_matrix),
    )
    exact = td.kl_divergence(td.MultivariateNormal(q.mu, family.covariance(q).dense()), whole)
    torch.testing.assert_close(ByName(penalties).value(q), 2 * exact)


def test_a_grouped_kl_is_refused_in_a_correlated_block():
    penalties = {"weight": pw.Grouped(pw.KL("-norm(theta)")), "bias": pw.KL(pw.FanIn())}
    with pytest.raises(ObjectiveError, match="ungrouped KLs"):
        ByName(penalties)
