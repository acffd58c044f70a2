"""What has no meaning is refused before training, and what is infinite is never a number."""

import math

import pytest
import torch
from objective.divergences.twins import CATALOGUE, PRIORS
from torch import distributions, nn

import priorwise as pw
from priorwise.errors import ObjectiveError

DATA = torch.linspace(0, 1, 8)[:, None], torch.linspace(1, 2, 8)


def start(penalty, family="gaussian", model=None):
    model = model or pw.Model(lambda x, mean: mean, mean=1.0)
    options = {"loss": pw.losses.Gaussian(noise=1.0), "epochs": 0, "progress": False}
    return pw.fit(model, DATA, penalty=penalty, family=family, **options)


@pytest.mark.parametrize("kind", [pw.Renyi, pw.Alpha, pw.Beta, pw.Gamma])
@pytest.mark.parametrize(
    ("order", "message"),
    [(1, r"pw\.KL"), (0, "above 0"), (-2, "above 0"), (math.nan, "finite"), ("2", "finite")],
)
def test_an_order_outside_its_range(kind, order, message):
    with pytest.raises(ObjectiveError, match=message):
        kind("-theta**2/2", order)


@pytest.mark.parametrize("bandwidth", [0, -1.0, math.inf])
def test_a_bandwidth_outside_its_range(bandwidth):
    with pytest.raises(ObjectiveError, match="bandwidth"):
        pw.MMD("-theta**2/2", bandwidth)


@pytest.mark.parametrize(
    ("name", "prior", "family", "remedy"),
    [
        ("reverse", "cauchy", "gaussian", "student-t"),
        ("reverse", "cauchy", "laplace", "student-t"),
        ("reverse", "normal", "uniform", "student-t"),
        ("reverse", "normal", "lognormal", "student-t"),
        ("reverse", "student-t", "gumbel", "student-t"),
        ("jeffreys", "cauchy", "gaussian", "like tails"),
        ("renyi 2", "normal", "laplace", "below 1"),
        ("renyi 2", "laplace", "student-t", "below 1"),
        ("renyi 2", "gamma", "gaussian", "below 1"),
        ("renyi 2", "gamma", "lognormal", "below 1"),
        ("alpha 1.5", "lognormal", "gamma", "below 1"),
        ("alpha 1.5", "uniform", "gaussian", "below 1"),
        ("beta 0.8", "normal", "logistic", "above 1"),
        ("gamma 0.8", "normal", "gumbel", "above 1"),
        ("fisher", "normal", "uniform", "no jump"),
        ("fisher", "gamma", "gaussian", "no jump"),
        ("wasserstein", "cauchy", "gaussian", "MMD"),
        ("wasserstein", "cauchy", "dirac", "MMD"),
    ],
)
def test_an_infinite_pair(name, prior, family, remedy):
    with pytest.raises(ObjectiveError, match=f"is infinite.*{remedy}"):
        start(CATALOGUE[name][0](PRIORS[prior][0]), family)


@pytest.mark.parametrize(
    "divergence",
    [
        pw.Fisher(pw.priors.Horseshoe()),
        pw.Fisher("-sqrt(abs(theta))"),
        pw.Renyi("log(theta**2) - theta**2", alpha=2),
        pw.Beta(distributions.Gamma(0.4, 1.0), beta=2),
        pw.Gamma(distributions.Cauchy(0.0, 1.0), gamma=0.5),
        pw.Wasserstein(distributions.StudentT(2.0)),
    ],
    ids=repr,
)
def test_a_pole_or_a_tail_that_is_only_just_too_heavy(divergence):
    with pytest.raises(ObjectiveError, match="is infinite"):
        start(divergence)


@pytest.mark.parametrize(
    ("divergence", "family", "limit"),
    [
        (pw.Renyi("-theta**2/2", alpha=2), "gaussian", 2**0.5),
        (pw.Alpha("-theta**2/2", alpha=3), "gaussian", 1.5**0.5),
        (pw.Beta("-theta**2/2", beta=0.75), "gaussian", 2.0),
        (pw.Renyi("-abs(theta)", alpha=2), "laplace", 2.0),
        (pw.Renyi(distributions.Uniform(-1.0, 2.0), alpha=2), "uniform", 1.0),
        (pw.Beta("-theta**2/2", beta=2), "gamma", 2**0.5),
    ],
    ids=repr,
)
def test_beyond_its_limit_in_sigma_it_is_infinite(divergence, family, limit):
    sigma = limit * torch.tensor([0.98, 1.02, 50.0], dtype=torch.float64)
    inside, *outside = divergence(1.0, sigma, family).tolist()
    assert 0 < inside < math.inf
    assert outside == [math.inf] * 2
    assert divergence.has_barrier


@pytest.mark.parametrize("name", [n for n in CATALOGUE if n not in ("wasserstein", "mmd")])
def test_a_point_has_no_density(name):
    with pytest.raises(ObjectiveError, match=r"compares densities.*Wasserstein"):
        start(CATALOGUE[name][0]("-theta**2/2"), "dirac")


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name != "fisher"])
def test_an_improper_prior(name):
    with pytest.raises(ObjectiveError, match="proper prior"):
        start(CATALOGUE[name][0]("cos(theta)"))


def test_a_prior_of_the_wrong_shape():
    with pytest.raises(ObjectiveError, match="does not fit"):
        start(pw.Renyi(distributions.Laplace(torch.zeros(5), 1.0), 0.5))


def test_a_correlated_prior():
    earlier = start(pw.KL("-theta**2/2"), "full", nn.Linear(1, 1))
    with pytest.raises(ObjectiveError, match="independent"):
        start(pw.Renyi(earlier.as_prior(), 0.5), "full", nn.Linear(1, 1))


def test_a_sum_over_single_weights_cannot_hold_correlations_alone():
    with pytest.raises(ObjectiveError, match="each weight alone"):
        start(pw.MMD("-theta**2/2"), "full", nn.Linear(1, 1))


def test_quadrature_over_a_large_layer_is_warned_of():
    model = pw.Model(lambda x, weight: weight.sum(), weight=torch.zeros(2_001))
    with pytest.warns(UserWarning, match="no closed form"):
        start(pw.Alpha("-abs(theta)", 0.5), model=model)
