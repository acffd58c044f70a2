import numpy as np
import pytest
import torch

from priorwise.tabular import Regressor
from priorwise.tabular.noise import fit_noise


@pytest.mark.parametrize("share", [0.006, 0.08])
def test_rare_large_targets_set_the_mean_and_sd(share):
    random = np.random.default_rng(0)
    x = random.normal(size=(1200, 2))
    y = (random.random(1200) < share) * random.lognormal(7, 1, 1200)
    mean, sd = Regressor(hidden=(), random_state=0).fit(x, y).predict(x, return_std=True)
    assert mean.mean() == pytest.approx(y.mean(), rel=0.1)
    assert 0.5 < np.sqrt(np.mean(sd**2)) / y.std() < 2


def test_rare_errors_need_not_grow_with_the_usual_ones():
    random = np.random.default_rng(0)
    log_sd, is_rare = random.uniform(-1.5, 1.5, 2000), random.random(2000) < 0.1
    errors = torch.tensor(random.normal(0, np.where(is_rare, 30, np.exp(log_sd))))
    found = fit_noise(errors, torch.tensor(log_sd)[:, None], torch.ones_like(errors), skewed=True)
    log_scales = errors.new_tensor([[-1.5], [1.5]]) * found.slopes[0]
    grown = found.noise.stretched(-found.steadiness * log_scales)[1]
    assert found.slopes[0] == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose((found.level + log_scales).exp() * grown, [[9.5], [10.4]], rtol=0.25)


def test_a_sharp_peak_among_rare_wild_targets_holds_at_every_level():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (2000, 2))
    y = (x**2).sum(1) + random.normal(0, 0.02, 2000)
    y += (random.random(2000) < 0.1) * random.uniform(1, 3, 2000)
    model = Regressor(hidden=(16,), members=4, epochs=100, random_state=0).fit(x[:800], y[:800])
    for level in (0.5, 0.8):
        scores = model.predict_distribution(x[800:]).metrics(y[800:], level=level)
        assert scores["coverage"] == pytest.approx(level, abs=0.1)
    assert scores["nll"] < -1.4  # the truth's is -1.85


def test_samples_agree_with_the_moments_and_the_interval():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 2))
    model = Regressor(hidden=(), random_state=0).fit(x, x[:, 0] + random.exponential(size=200))
    prediction = model.predict_distribution(x[:3])
    torch.manual_seed(0)
    samples, (low, high) = prediction.sample(20_000), prediction.interval(0.9)
    np.testing.assert_allclose(samples.mean(0), prediction.mean, atol=0.04)
    np.testing.assert_allclose(samples.std(0), prediction.std, rtol=0.05)
    np.testing.assert_allclose(
        ((low < samples) & (samples < high)).double().mean(0), 0.9, atol=0.01
    )
