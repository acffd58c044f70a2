"""Predictions of quantities, against the processes that made the data."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, stats
from sklearn.linear_model import LinearRegression

import priorwise as pw
from priorwise.tabular import Regressor
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.noise import fit_noise


def linear(rows, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, 3))
    return x, x @ [2.0, -1.0, 0.0] + 0.5 * generator.normal(size=rows)


def rmse(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


@pytest.fixture(scope="module")
def baseline():
    return Regressor(hidden=(), random_state=0).fit(*linear(300))


def test_a_curve_and_its_changing_noise_are_found():
    generator = np.random.default_rng(0)
    x = generator.uniform(-2, 2, (3000, 1))
    mean, sd = np.sin(2 * x[:, 0]), 0.15 * np.exp(x[:, 0] / 2)
    y = generator.normal(mean, sd)
    model = Regressor(hidden=(16,), members=4, epochs=50, random_state=0).fit(x[:800], y[:800])
    scores = model.predict_distribution(x[800:]).metrics(y[800:])
    assert scores["nll"] < -stats.norm.logpdf(y, mean, sd)[800:].mean() + 0.08
    assert 0.87 < scores["coverage"] < 0.94


def test_a_passing_setback_does_not_stop_a_network(monkeypatch):
    usual = Ensemble.outputs_of

    def jittery(ensemble, *rows):
        return usual(ensemble, *rows) + 3 * (6 < ensemble.epoch < 40)

    monkeypatch.setattr(Ensemble, "outputs_of", jittery)
    x = np.random.default_rng(0).uniform(-2, 2, (400, 1))
    model = Regressor(hidden=(16,), members=2, epochs=60, random_state=0).fit(
        x, np.sin(2 * x[:, 0])
    )
    assert model.model_.ensembles[0].epoch >= 40


def test_linear_data_get_a_linear_model():
    (x, y), (new_x, new_y) = linear(100), linear(1000, seed=1)
    model = Regressor(hidden=(8,), epochs=30, random_state=0).fit(x, y)
    least_squares = LinearRegression().fit(x, y).predict(new_x)
    assert rmse(model.predict(new_x), new_y) < 1.01 * rmse(least_squares, new_y)
    assert "100% linear" in model.summary()


def test_more_columns_than_rows_are_not_fitted_as_free_of_noise():
    errors, covered = [], []
    for seed in range(8):
        generator = np.random.default_rng(seed)
        x, y = generator.normal(size=(340, 100)), generator.normal(size=340)
        model = Regressor(hidden=(), members=4, random_state=0).fit(x[:40], y[:40])
        errors.append(rmse(model.predict(x[40:]), 0))
        covered.append(model.predict_distribution(x[40:]).metrics(y[40:])["coverage"])
    assert np.median(errors) < 0.3  # an exact fit's is about 0.6
    assert 0.87 < np.mean(covered) < 0.94


def test_a_sparse_signal_is_found_in_a_wide_short_table():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 300))
    y = x[:, :3] @ [2.0, -2.0, 1.5] + generator.normal(size=400)
    model = Regressor(members=4, epochs=2, random_state=0).fit(x[:80], y[:80])
    assert rmse(model.predict(x[80:]), y[80:]) < 1.25  # ridge regression's is near 3
    assert set(model.feature_importances_.argsort()[-3:]) == {0, 1, 2}


def test_moments_and_intervals_are_those_of_the_density(baseline):
    row = np.array([[0.5, 6.0, 0.0]])
    (mean,), (sd,) = baseline.predict(row, return_std=True)
    (low,), (high,) = baseline.predict_interval(row, 0.8)
    grid = np.linspace(mean - 15 * sd, mean + 15 * sd, 2001)
    density = baseline.predict_distribution(row.repeat(len(grid), 0)).log_prob(grid).exp().numpy()
    moments = [integrate.trapezoid(density * (grid - mean) ** k, grid) for k in range(3)]
    assert moments == pytest.approx([1, 0, sd**2], abs=1e-4)
    below = np.interp([low, high], grid, integrate.cumulative_trapezoid(density, grid, initial=0))
    assert below == pytest.approx([0.1, 0.9], abs=1e-3)


@pytest.mark.parametrize(("shift", "unit"), [(1e9, 1.0), (0.0, 1e-12)])
def test_the_units_do_not_matter(baseline, shift, unit):
    x, y = linear(300)
    model = Regressor(hidden=(), random_state=0).fit(shift + unit * x, shift + unit * y)
    mean, sd = model.predict(shift + unit * x, return_std=True)
    usual_mean, usual_sd = baseline.predict(x, return_std=True)
    assert (mean - shift) / unit == pytest.approx(usual_mean, abs=0.01)
    assert sd / unit == pytest.approx(usual_sd, rel=0.03)


def test_doubt_grows_far_away_even_along_a_useless_column(baseline):
    near, far = baseline.predict([[0, 0, 0], [0, 0, 10]], return_std=True)[1]
    assert near == pytest.approx(0.5, rel=0.15)
    assert far > 2 * linear(300)[1].std()


def test_a_new_gap_widens_as_much_as_its_column_matters(baseline):
    sd = baseline.predict([[np.nan, 0, 0], [0, 0, np.nan]], return_std=True)[1]
    assert sd == pytest.approx([np.hypot(2, 0.5), 0.5], rel=0.2)


def test_a_raw_table_is_matched_by_name_and_new_levels_widen():
    x, y = linear(300)
    city = np.resize(["Oslo", "Rome", "Lima"], 300)
    y = y + 10 * (city == "Rome")
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "city": city, "same": 1})
    model = Regressor(hidden=(), random_state=0).fit(table, pd.Series(y, name="price"))
    new = pd.DataFrame({"city": ["Rome", "Bern"], "extra": "x", "b": 0.0, "a": 0.0})
    mean, sd = model.predict(new, return_std=True)
    assert mean[0] == pytest.approx(10, abs=0.2)
    assert sd[0] < 0.7 < 4 < sd[1]
    assert (model.target_name_, list(model.feature_names_in_)) == ("price", list(table))


def test_one_wild_target_spoils_nothing():
    x, y = linear(300)
    model = Regressor(hidden=(), random_state=0).fit(x, [1e9, *y[1:]])
    assert (
        model.predict_distribution(x[1:]).metrics(y[1:])["nll"]
        < stats.norm(0, 0.5).entropy() + 0.15
    )


@pytest.mark.parametrize("column", [np.ones(60), np.arange(60.0)], ids=["constant", "varying"])
def test_a_constant_target_is_predicted(column):
    table = pd.DataFrame({"a": column})
    low, high = Regressor(hidden=(4,), epochs=1).fit(table, [7.0] * 60).predict_interval(table)
    assert ((low > 6.99) & (low < 7) & (high > 7) & (high < 7.01)).all()


def test_weights_shift_the_fit_and_the_noise():
    x, y = linear(400)
    second = np.arange(400) % 2
    model = Regressor(hidden=(), random_state=0).fit(x, y + second, sample_weight=1 + 3 * second)
    mean, sd = model.predict([[0, 0, 0]], return_std=True)
    assert (mean[0], sd[0]) == pytest.approx((0.8, np.hypot(0.5, 0.4)), abs=0.1)


@pytest.mark.parametrize(
    "choice",
    [
        {"loss": pw.losses.GammaRobust(pw.losses.Gaussian(noise=0.5), gamma=1.2)},
        {"loss": pw.losses.Laplace(noise="input")},
        {"loss": torch.nn.HuberLoss(reduction="none")},
        {"family": "gaussian"},
        {"family": pw.Particles(3)},
        {
            "family": {"layers.1": "gaussian", "*": "dirac"},
            "penalty": {"layers.1.bias": pw.KL(pw.FanIn())},
        },
    ],
    ids=["robust", "input noise", "function", "gaussian", "particles", "patterns"],
)
@pytest.mark.filterwarnings("ignore:The particles are not mixed")
def test_other_objectives_fit(choice):
    x, y = linear(200)
    model = Regressor(hidden=(4,), members=3, epochs=20, random_state=0, **choice).fit(x, y)
    scores = model.predict_distribution(x).metrics(y)
    assert scores["rmse"] < 0.6
    assert 0.85 < scores["coverage"] < 0.97


def test_a_penalty_is_obeyed():
    x, y = linear(200)
    model = Regressor(hidden=(), penalty="mu**2", factor=1e5, epochs=100, random_state=0).fit(x, y)
    assert model.posterior_.factor == 1e5
    assert model.predict(x).std() < 0.2 * y.std()


def test_the_noise_is_no_spike_on_the_commonest_rating():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(600, 1)), generator.choice([4, 5, 6], 600, p=[0.2, 0.6, 0.2])
    prediction = Regressor(hidden=(), random_state=0).fit(x, y).predict_distribution(x)
    assert prediction.log_prob(y).max() < 0  # so no rating is given more than all the mass
    assert prediction.std.numpy() == pytest.approx(y.std(), rel=0.15)


def test_counts_get_a_poisson():
    x = np.random.default_rng(0).normal(size=(400, 1))
    y = np.random.default_rng(1).poisson(np.exp(1 + x[:, 0] / 2))
    model = Regressor(loss=pw.losses.Poisson(), hidden=(), epochs=40, random_state=0).fit(x, y)
    assert model.predict([[0.0]])[0] == pytest.approx(np.e, rel=0.1)
    assert np.ravel(model.predict_interval([[0.0]], 0.8)) == pytest.approx(
        stats.poisson(np.e).interval(0.8)
    )


@pytest.mark.parametrize(
    "law", [stats.norm(), stats.t(3), stats.gamma(3)], ids=["norm", "t", "gamma"]
)
def test_the_noise_takes_the_shape_of_the_residuals(law):
    residuals, new = torch.from_numpy(law.rvs((2, 2000), random_state=0) - law.median())
    found = fit_noise(residuals, 0 * residuals[:, None], torch.ones_like(residuals), skewed=True)
    sd = np.exp(found.level)
    nll = found.noise(new.new_tensor([found.bias * sd, sd]).expand(2000, 2), new).mean()
    assert nll == pytest.approx(-law.logpdf(new + law.median()).mean(), abs=0.04)
    assert (repr(found.noise) == "Gaussian noise") == (law.dist.name == "norm")
