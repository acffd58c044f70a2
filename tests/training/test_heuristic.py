"""The paper's heuristic, against closed forms and SciPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import blobs, fit, flat, mlp
from scipy import integrate, optimize, special, stats
from torch import nn
from torch.distributions import Cauchy, Laplace, Normal

import priorwise as pw
from priorwise.errors import ObjectiveError


class Functional(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.last, self.activation = nn.Linear(4, 16), nn.Linear(16, 3), activation

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


def factor(model, factor="heuristic", **options):
    return fit(model, blobs(), factor=factor, epochs=0, **options).factor


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (nn.ReLU(inplace=True), 1 / 2),
        (torch.relu, 1 / 2),
        (nn.ReLU6(), 1 / 2),
        (lambda x: x.tanh(), 9 / 25),
        (nn.LeakyReLU(0.5), 1.25 / 2),
        (nn.PReLU(init=0.5), 1.25 / 2),
        (nn.Sigmoid(), 1),
        (lambda x: x.relu() * x.mean(1, keepdim=True).sigmoid(), 1 / 2),
    ],
    ids=["relu", "function", "relu6", "method", "leaky", "prelu", "sigmoid", "gated"],
)
def test_the_default_prior_gets_one_over_the_squared_gain(activation, expected):
    assert factor(Functional(activation)) == pytest.approx(expected, rel=1e-3)


def test_an_activation_with_no_known_gain_needs_one():
    with pytest.raises(ObjectiveError, match=r"gelu, has no known gain.*pw.Heuristic\(gain="):
        factor(Functional(nn.GELU()))
    with pytest.raises(ObjectiveError, match="saw no activation"):
        factor(Functional(torch.square))
    assert factor(Functional(nn.GELU()), pw.Heuristic(gain=2)) == 0.25
    assert factor(mlp(4, 3)) == 1


@pytest.mark.parametrize(
    ("name", "same"),
    [
        ("heuristic", {"penalty": pw.KL(pw.FanIn()), "factor": 0.5}),
        ("heuristic-rescaled", {"penalty": pw.KL(pw.FanIn(2**0.5)), "factor": 1}),
    ],
)
def test_the_two_readings(name, same):
    model = mlp(4, 8, 3).double()
    chosen, written = (
        fit(model, blobs(), penalty=pw.KL(pw.FanIn()), factor=name, epochs=40),
        fit(model, blobs(), epochs=40, **same),
    )
    torch.testing.assert_close(flat(chosen.mean), flat(written.mean))
    torch.testing.assert_close(flat(chosen.std), flat(written.std))
    assert chosen.elbo == pytest.approx(written.elbo)


def one_layer(penalty, gain, **options):
    """The factor for weights whose initialisation has the sd gain / 2."""
    return factor(nn.Linear(4, 3, bias=False), pw.Heuristic(gain), penalty=penalty, **options)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(gain=st.floats(0.05, 5), scale=st.floats(0.01, 10))
def test_a_laplace_prior_is_matched_in_variance(gain, scale):
    expected = math.sqrt(2) * scale / (gain / 2)
    assert one_layer(pw.KL(Laplace(0.0, scale)), gain) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("penalty", "family", "expected"),
    [
        ("(mu**2 + sigma**2)/2 - log(sigma)", "gaussian", 4),
        ("3*((mu**2 + sigma**2)/2 - log(sigma))", "gaussian", 4 / 3),
        (3 * pw.KL(Normal(1.0, 2.0)), "gaussian", 16 / 3),
        ("mu**2", "dirac", 2),
        ("abs(mu)", "dirac", 2 * math.sqrt(2)),
        (pw.KL("-theta**4"), "laplace", (4 * special.gamma(0.75) / special.gamma(0.25)) ** 2),
        (pw.KL(Normal(0.0, 1.0)) + "mu**2/2", "gaussian", 2),
    ],
    ids=["bayesian", "tempered", "weighted", "ridge", "lasso", "quartic", "not bayesian"],
)
def test_any_penalty_is_matched_through_its_prior(penalty, family, expected):
    assert one_layer(penalty, 1, family=family) == pytest.approx(expected, rel=2e-3)


def test_layers_of_one_fan_in_keep_their_own_weights():
    unit = pw.KL(Normal(0.0, 1.0))
    found = [
        factor(mlp(4, 4, 4), pw.Heuristic(1), penalty={first: unit, second: 0.01 * unit})
        for first, second in ("02", "20")
    ]
    assert found[0] == found[1] == pytest.approx(10 * 4**0.8, rel=1e-3)


def test_a_prior_with_no_variance_is_matched_in_quartiles():
    def quartile(power):  # a power of the Cauchy density is a Student-t's
        return stats.t.ppf(0.75, 2 * power - 1) / math.sqrt(2 * power - 1)

    expected = optimize.brentq(lambda p: quartile(p) - stats.norm.ppf(0.75, scale=0.5), 0.6, 50)
    assert one_layer(pw.KL(Cauchy(0.0, 1.0)), 1) == pytest.approx(expected, rel=1e-3)


def test_each_layer_is_matched_to_its_own_fan_in():
    class Ignored(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.narrow, self.wide = mlp(4, 8, 3), nn.Linear(100, 40), nn.Linear(4, 400)

        def forward(self, x):
            return self.used(x)

    options = {"penalty": pw.KL("-theta**4"), "epochs": 1500}
    posterior = fit(Ignored(), blobs(12), factor="heuristic-rescaled", **options)
    # Weights that the data ignore settle where the KL is least, at sigma**4 = 1 / (12 * power).
    mass, spread = (integrate.quad(lambda t, k=k: t**k * np.exp(-(t**4)), 0, 9)[0] for k in (0, 2))
    for name, inputs in (("narrow.weight", 100), ("wide.weight", 4)):
        power = (spread / mass / (2 / inputs)) ** 2
        assert posterior.std[name].median() == pytest.approx((12 * power) ** -0.25, rel=0.03)
    assert posterior.factor == 1
    assert "rescaled by the heuristic" in posterior.record.penalty


@pytest.mark.parametrize(
    ("penalty", "family", "message"),
    [
        (pw.KL("-(theta**2 - 9)**2"), "gaussian", "several modes"),
        ("-cos(mu)", "dirac", "improper"),
        (pw.KL(Normal(0.0, torch.arange(1.0, 5))), "gaussian", "from weight to weight"),
    ],
)
def test_a_penalty_that_cannot_be_matched_is_refused(penalty, family, message):
    with pytest.raises(ObjectiveError, match=f"{message}.*factor='auto'"):
        one_layer(penalty, 1, family=family)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(ObjectiveError, match="'auto', 'heuristic' or 'heuristic-rescaled'"):
        factor(mlp(4, 8, 3), "heuristics")
