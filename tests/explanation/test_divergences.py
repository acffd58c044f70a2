import threading

import pytest
import torch
import torch.distributions as td

import priorwise as pw

DIVERGENCES = {
    "ReverseKL": pw.ReverseKL,
    "Jeffreys": pw.Jeffreys,
    "Renyi 0.5": lambda prior: pw.Renyi(prior, 0.5),
    "Renyi 2": lambda prior: pw.Renyi(prior, 2),
    "Alpha 0.5": lambda prior: pw.Alpha(prior, 0.5),
    "Alpha 1.5": lambda prior: pw.Alpha(prior, 1.5),
    "Beta": lambda prior: pw.Beta(prior, 1.5),
    "Gamma": lambda prior: pw.Gamma(prior, 1.5),
    "Fisher": pw.Fisher,
    "Wasserstein": pw.Wasserstein,
    "MMD": pw.MMD,
}


@pytest.mark.parametrize("name", DIVERGENCES)
@pytest.mark.parametrize(
    ("prior", "family"),
    [
        (td.Normal(0.0, 1.0), "gaussian"),
        (pw.FanIn(), "gaussian"),
        ("-abs(theta)/0.01", "gaussian"),
        (td.Gamma(3.0, 2.0), "gamma"),
    ],
    ids=repr,
)
def test_no_divergence_is_bayesian(name, prior, family):
    found = pw.explain(DIVERGENCES[name](prior), family, time_limit=120)
    assert (found.verdict, found.reason) == ("not-bayesian", "depends-on-scale")


@pytest.mark.parametrize(
    ("penalty", "family"),
    [
        (pw.Renyi("-abs(theta)", 0.5), "gaussian"),
        (pw.Renyi(td.Gamma(3.0, 2.0), 0.5), "lognormal"),
        (pw.Gamma(td.Gamma(3.0, 2.0), 1.5) + 2 * pw.KL(td.Exponential(1.0)), "lognormal"),
    ],
    ids=repr,
)
def test_a_repair_agrees_with_the_divergence_at_small_scales(penalty, family):
    repair = pw.explain(penalty, family, time_limit=120).repair
    mu = torch.tensor([0.3, 1.0, 2.5], dtype=torch.float64)
    gap = penalty(mu, 1e-4, family=family) - repair(mu, 1e-4, family=family)
    assert gap.max() - gap.min() < 1e-5


def test_a_divergence_without_a_formula_is_undecided_at_a_fixed_scale():
    assert pw.explain(pw.Renyi("-abs(theta)", 0.5), sigma=0.5).verdict == "undecided"


def test_the_fan_in_prior_is_explained_for_a_stated_layer():
    found = pw.explain(pw.KL(pw.FanIn(gain=2)), constants={"fan_in": 16})
    assert (found.verdict, float(found.prior.scale)) == ("bayesian", 0.5)
    assert "fan-in 16" in str(found)
    assert pw.explain(0.1 * pw.KL(pw.FanIn())).verdict == "tempered"


def test_a_multivariate_normal_is_given_back():
    prior = td.MultivariateNormal(torch.tensor([1.0, -1.0]), torch.tensor([[2, 0.7], [0.7, 1]]))
    assert pw.explain(pw.KL(prior)).prior is prior
    squared = pw.explain(2 * pw.KL(prior), sigma=0.5).prior
    torch.testing.assert_close(squared.covariance_matrix.float(), prior.covariance_matrix / 2)
    torch.testing.assert_close(squared.loc.float(), prior.loc)


def test_a_function_that_never_returns_is_undecided():
    release = threading.Event()

    def stuck(mu, sigma):
        while not release.wait(0.01):
            pass
        return mu

    try:
        assert pw.explain(stuck, time_limit=0.1).verdict == "undecided"
    finally:
        release.set()
