"""Objectives whose minimum would mislead are refused before training."""

import pytest
import torch
from problems import blobs, fit, mlp
from torch.distributions import Normal

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError

U = torch.linspace(0, 4, 60)


def line():
    return pw.Model(lambda x, a, b: a + b * x, a=0.0, b=0.0)


def test_targets_beyond_default_priors_that_the_data_cannot_size():
    torch.manual_seed(0)
    y = 300 + 10 * torch.randn(60)
    redundant = pw.Model(lambda x, a, b: a + b, a=0.0, b=0.0)
    with pytest.raises(ObjectiveError, match="take them for noise"):
        fit(redundant, (U, y))
    mean = fit(redundant, (U, y), penalty=pw.KL(Normal(0.0, 500.0))).mean
    assert mean["a"] + mean["b"] == pytest.approx(300, rel=0.03)


def test_large_targets_within_reach_still_train():
    torch.manual_seed(0)
    posterior = fit(line(), (100 * U, 80 * U + torch.randn(60)), epochs=500)
    assert posterior.mean["b"] == pytest.approx(0.8, rel=0.01)


@pytest.mark.parametrize(
    ("function", "end", "bound"),
    [
        (lambda mu: mu**2 / 2, "go to 0", {"min_sigma": 0.01}),
        (lambda mu, sigma: mu**2 + sigma**2, "go to 0", {"sigma": 0.01}),
        (lambda mu, sigma: mu**2 - sigma.log(), "go to infinity", {"max_sigma": 1.0}),
    ],
    ids=["no sigma", "no entropy", "entropy alone"],
)
def test_a_function_must_hold_sigma_as_a_formula_must(function, end, bound):
    with pytest.raises(ObjectiveError, match=end):
        fit(mlp(4, 8, 3), blobs(), penalty=function)
    with pytest.raises(ObjectiveError, match=end):
        pw.Variational(mlp(4, 8, 3), penalty=function)
    family = pw.families.Gaussian(**bound)
    assert fit(mlp(4, 8, 3), blobs(), penalty=function, family=family, epochs=1).history
    with_kl = pw.KL(Normal(0.0, 1.0)) + function
    assert fit(mlp(4, 8, 3), blobs(), penalty=with_kl, epochs=1).history


def test_a_share_is_not_validation_data():
    with pytest.raises(DataError, match="split them yourself"):
        fit(mlp(4, 8, 3), blobs(), validation=0.2)
