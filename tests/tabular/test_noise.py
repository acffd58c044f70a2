import numpy as np
import pytest
import torch

from priorwise.tabular import Regressor


@pytest.mark.parametrize("share", [0.006, 0.08])
def test_rare_large_targets_set_the_mean_and_sd(share):
    random = np.random.default_rng(0)
    x = random.normal(size=(1200, 2))
    y = (random.random(1200) < share) * random.lognormal(7, 1, 1200)
    mean, sd = Regressor(hidden=(), random_state=0).fit(x, y).predict(x, return_std=True)
    assert mean.mean() == pytest.approx(y.mean(), rel=0.1)
    assert 0.5 < np.sqrt(np.mean(sd**2)) / y.std() < 2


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
