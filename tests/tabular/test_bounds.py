"""Targets that end somewhere, such as at 0."""

import numpy as np
import pytest

from priorwise.tabular import Regressor, load
from priorwise.tabular.regression import target_bounds

NORMAL = np.random.default_rng(0).normal(size=300)
TARGETS = {
    "free": (NORMAL, [None, None]),
    "prices": (np.exp(NORMAL), [0, None]),
    "debts": (-np.exp(NORMAL), [None, 0]),
    "shares": (1 / (1 + np.exp(2 * NORMAL)), [0, 1]),
    "percentages": (100 / (1 + np.exp(2 * NORMAL)), [0, 100]),
    "ratings": ((3 + NORMAL).round().clip(1, 5), [1, 5]),
    "capped": (NORMAL.clip(max=1.25), [None, 1.25]),
    "rounded": (NORMAL.round(1), [None, None]),
    "few": (np.exp(NORMAL[:10]), [None, None]),
    "constant": (np.ones(50), [None, None]),
}


@pytest.mark.parametrize("name", TARGETS)
def test_only_target_bounds_are_found(name):
    target, bounds = TARGETS[name]
    assert target_bounds(target) == bounds


def clipped(rows, seed):
    generator = np.random.default_rng(seed)
    x = generator.uniform(-1, 1, (rows, 1))
    return x, (2 + 2.5 * x[:, 0] + generator.normal(size=rows)).clip(0, 4)


@pytest.fixture(scope="module")
def model():
    return Regressor(hidden=(), random_state=0).fit(*clipped(400, seed=0))


def test_means_and_quantiles_keep_within_the_bounds(model, tmp_path):
    x, y = clipped(1000, seed=1)
    model.save(tmp_path / "model")
    prediction = load(tmp_path / "model").predict_distribution(x)
    low, high = model.predict_interval(x)
    for values in (low, high, prediction.quantile(0.01), prediction.mean):
        assert 0 <= values.min() <= values.max() <= 4
    assert (low.min(), high.max()) == (0, 4)
    scores = prediction.metrics(y)
    assert scores["coverage"] == pytest.approx(np.mean((low <= y) & (y <= high)))
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((model.predict(x) - y) ** 2)))
    assert 0.88 < scores["coverage"] < 0.97
    assert np.isfinite(prediction.metrics(y - 1)["nll"])
    assert "at least 0 and at most 4" in model.summary()


def test_a_trend_may_leave_the_bounds_beyond_the_data(model):
    low, high = model.predict_interval([[20.0], [-4.0]], 0.999)
    assert low[0] == 0 and high[0] > model.predict([[20.0]])[0] > 4
    assert low[1] < model.predict([[-4.0]])[0] < 0
