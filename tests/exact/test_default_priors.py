"""Parameters that have only a starting value get weak priors, whatever their units."""

import numpy as np
import pytest
import torch
from problems import fit
from scipy import optimize, stats
from torch.distributions import Normal

import priorwise as pw


def decay(t, top, life, floor):
    return top * torch.exp(-t / life) + floor


@pytest.mark.parametrize(("seconds", "volts"), [(100.0, 1e4), (1e-3, 1e-3)])
def test_a_curve_agrees_with_least_squares_in_any_units(seconds, volts):
    torch.manual_seed(0)
    t = seconds * torch.linspace(0, 20, 80)
    y = decay(t, 9 * volts, 6 * seconds, volts) + 0.1 * volts * torch.randn(80)
    model = pw.Model(decay, top=1.0, life=pw.Positive(2 * seconds), floor=0.0)
    posterior = fit(model, (t, y))

    def curve(t, top, life, floor):
        return top * np.exp(-t / life) + floor

    best, covariance = optimize.curve_fit(curve, t.numpy(), y.numpy(), [volts, seconds, 0])
    for name, value, sd in zip(posterior.mean, best, np.diag(covariance) ** 0.5, strict=True):
        assert float(posterior.mean[name]) == pytest.approx(value, abs=0.2 * sd)
        assert float(posterior.std[name]) == pytest.approx(sd, rel=0.12)


def test_an_effect_near_zero_keeps_its_standard_error():
    torch.manual_seed(0)
    y = 100 * torch.randn(100)
    y -= y.mean()
    posterior = fit(pw.Model(lambda x, mean: mean, mean=0.0), (torch.zeros(100), y))
    assert float(posterior.std["mean"]) == pytest.approx(stats.sem(y), rel=0.1)


def test_a_given_prior_stays_and_the_others_are_sized():
    torch.manual_seed(0)
    x = torch.linspace(-1, 1, 50)
    y = 400 + 3 * x + torch.randn(50)
    line = pw.Model(lambda x, a, b: a + b * x, a=0.0, b=0.0)
    posterior = fit(line, (x, y), penalty={"b": pw.KL(Normal(0.0, 1e-3))})
    assert float(posterior.mean["a"]) == pytest.approx(float(y.mean()), abs=0.1)
    assert abs(float(posterior.mean["b"])) < 1e-3


def test_labels_that_a_threshold_separates_keep_the_usual_prior():
    x = torch.linspace(-1, 1, 20)
    model = pw.Model(lambda x, slope: slope * x, slope=0.0)
    posterior = fit(model, (x, (x > 0).long()), loss=pw.losses.Bernoulli())
    assert 1 < float(posterior.mean["slope"]) < 4
