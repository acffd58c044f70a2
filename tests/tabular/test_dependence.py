"""Rows that come in groups, or in time."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from priorwise.errors import DataError
from priorwise.tables import Schema
from priorwise.tabular import Classifier, Regressor, load
from priorwise.tabular.dependence import Dependence

LINEAR = {"hidden": (), "members": 4, "random_state": 0}


def visits(count, seed=0):
    random, patient = np.random.default_rng(seed), np.arange(count).repeat(6)
    x = random.normal(size=(count, 3))[patient] + random.normal(0, 0.01, (len(patient), 3))
    y = x[:, 0] + random.normal(size=count)[patient] + random.normal(0, 0.2, len(patient))
    return pd.DataFrame(x, columns=list("abc")).assign(patient_id=patient), y


def found(x, groups=None, time=None):
    schema = Schema.learn(x)
    return Dependence.find(x, schema, schema.encode(x), np.arange(len(x)), groups, time)


def covered(model, x, y):
    low, high = model.predict_interval(x)
    return ((low <= y) & (y <= high)).mean()


def test_near_copies_and_ids_are_found_but_coarse_columns_are_no_groups():
    x, random = visits(40)[0], np.random.default_rng(0)
    group = found(x.drop(columns="patient_id")).group
    assert (pd.crosstab(group, x["patient_id"]) > 0).sum().max() == 1
    assert len(set(group)) >= 35
    assert found(x).group_column == "patient_id"
    assert found(x, groups=False).group is None
    for independent in (random.normal(size=(300, 2)), random.integers(0, 4, (300, 3))):
        assert found(independent).group is None


def test_a_new_group_gets_the_variance_between_groups_and_a_seen_one_does_not(tmp_path):
    x, y = visits(500)
    is_new, is_later = (x["patient_id"] >= 150).to_numpy(), np.arange(len(x)) % 6 == 0
    model = Regressor(**LINEAR).fit(x[~is_new & ~is_later], y[~is_new & ~is_later])
    for rows in (is_new, is_later & ~is_new):
        assert 0.83 < covered(model, x[rows], y[rows]) < 0.97
    sd, (low, _) = model.predict(x, return_std=True)[1], model.predict_interval(x)
    assert sd[~is_new].mean() < 0.3 < 0.85 < sd[is_new].mean()
    model.save(tmp_path / "model")
    for opened in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for rows in (is_new, ~is_new):  # alone, each kind of row is predicted as in the mixture
            np.testing.assert_allclose(opened.predict_interval(x[rows])[0], low[rows], atol=1e-4)


def test_near_copies_tell_a_seen_group_from_a_new_one(tmp_path):
    x, y = visits(300)
    is_new, is_later = (x.pop("patient_id") >= 60).to_numpy(), np.arange(len(x)) % 6 == 0
    model = Regressor(members=4, epochs=60, random_state=0)
    model.fit(x[~is_new & ~is_later], y[~is_new & ~is_later]).save(tmp_path / "model")
    sd = load(tmp_path / "model").predict(x, return_std=True)[1]
    assert np.median(sd[is_later & ~is_new]) < 0.5 < 0.85 < np.quantile(sd[is_new], 0.1)
    for rows in (is_new, is_later & ~is_new):
        assert 0.83 < covered(model, x[rows], y[rows]) < 0.98


def test_gaps_and_new_combinations_widen():
    random = np.random.default_rng(0)
    x = random.choice([-2, 2], (400, 1)) + random.uniform(-1, 1, (400, 2))
    y = np.sin(2 * x).sum(1) + random.normal(0, 0.1, 400)
    model = Regressor(hidden=(32,), members=4, epochs=60, random_state=0).fit(x, y)
    usual, gap, combination = model.predict([[2, 2], [0, 0], [-2, 2]], return_std=True)[1]
    assert usual < 0.2 and min(gap, combination) > 0.6


def test_many_rows_leave_constant_noise_constant():
    random = np.random.default_rng(0)
    x = random.uniform(-2, 2, (4000, 2))
    y = np.sin(2 * x).sum(1) + random.normal(0, 0.5, 4000)
    model = Regressor(hidden=(16,), members=2, epochs=15, random_state=0).fit(x, y)
    low, high = np.quantile(model.predict(x, return_std=True)[1], [0.05, 0.95])
    assert 0.45 < low < high < 1.2 * low


def test_a_classifier_is_less_sure_of_a_new_group():
    x, y = visits(80)
    is_new = x["patient_id"] >= 50
    sure = Classifier(**LINEAR).fit(x[~is_new], y[~is_new] > 0).predict_proba(x).max(1)
    assert sure[is_new].mean() < sure[~is_new].mean() - 0.05


@pytest.mark.parametrize("drifts", [False, True])
def test_intervals_widen_with_the_horizon_only_if_the_past_drifted(drifts, tmp_path):
    random = np.random.default_rng(0)
    x = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=460), "a": random.random(460)})
    y = x["a"] + random.normal(0, 0.3, 460) + drifts * 3 * (np.arange(460) / 400) ** 4
    Regressor(**LINEAR).fit(x[:400], y[:400]).save(tmp_path / "model")
    sd = load(tmp_path / "model").predict(x, return_std=True)[1]
    plain = Regressor(**LINEAR).fit(x[:400], y[:400], time=False).predict(x, return_std=True)[1]
    widening = sd / plain
    np.testing.assert_allclose(widening[:400], 1, atol=0.15)
    assert widening[-1] > widening[400] > 1.2 if drifts else widening[-1] < 1.2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": "patient"}, "no column 'patient' to group by"),
        ({"groups": [1, 2]}, "a value for each of the 60 rows"),
        ({"groups": ["a"] * 60}, "all in one group"),
        ({"time": ["soon"] * 60}, "dates or numbers"),
        ({"time": [2024] * 60}, "all have one time"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(DataError, match=words):
        Regressor().fit(*visits(10), **options)


def test_a_series_is_matched_by_its_labels_and_threads_repeat_a_fit():
    x, y = visits(10)
    x, y = x[["a"]], pd.Series(y)

    def predicted(target):
        return Regressor(hidden=(4,), members=2, epochs=8, random_state=0).fit(x, target).predict(x)

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal([*pool.map(predicted, [y, y[::-1]])], [predicted(y)] * 2)
