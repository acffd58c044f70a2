"""Conformal intervals and sets: exact ranks, the Beta law, groups, and what is saved."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from problems import blobs, fit, mlp
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError
from priorwise.posterior.conformal import CalibratedRows, Calibration
from priorwise.posterior.prediction import prediction
from priorwise.tabular import Classifier, Regressor, load


def curve(rows):
    """The second input is a group, and group 1 is five times as noisy."""
    x = torch.stack([torch.randn(rows), (torch.rand(rows) < 0.3).float()], 1)
    return x, x[:, 0] ** 2 + (1 + 4 * x[:, 1]) * torch.randn(rows)


@pytest.fixture(scope="module")
def line():
    """A wrong model that is also far too sure, so that its cdf rounds to 0 or 1."""
    torch.manual_seed(0)
    return fit(
        nn.Linear(2, 1), curve(50), loss=pw.losses.Gaussian(0.01), family="gaussian", epochs=20
    )


@pytest.fixture(scope="module")
def classifier():
    return fit(mlp(4, 3), blobs(), family="gaussian", epochs=3)


def inside(p, y, level):
    low, high = p.interval(level)
    return (low <= y) & (y <= high)


def in_set(p, labels, level):
    return p.sets(level).gather(-1, labels[..., None])[..., 0]


def rank(rows, level):
    return math.ceil((rows + 1) * level - 1e-9)


@pytest.mark.parametrize("level", [0.1, 0.5, 0.9, 0.99])
def test_exactly_the_right_number_of_held_out_rows_is_covered(line, classifier, level):
    (x, y), (features, labels) = curve(99), blobs(99, seed=1)
    assert inside(line.calibrate((x, y)).predict(x), y, level).sum() == rank(99, level)
    sets = classifier.calibrate((features, labels)).predict(features)
    assert in_set(sets, labels, level).sum() == rank(99, level)
    assert sets.sets(level).shape == sets.probs.shape
    assert line.contents.calibration is None


def test_coverage_follows_the_beta_law():
    found, at_0 = [], prediction(torch.zeros(1, 29), pw.losses.Laplace(0.1), {}, 1)
    for _ in range(500):
        calibration = Calibration.of([at_0.held_out(1 + torch.randn(29))])
        low, high = at_0.with_calibration(CalibratedRows(calibration)).interval(0.8)
        found.append(stats.norm.cdf(float(high[0]), 1) - stats.norm.cdf(float(low[0]), 1))
    assert stats.kstest(found, stats.beta(24, 6).cdf).pvalue > 0.01


def test_intervals_keep_the_predictions_spread_and_skew():
    loss = pw.losses.FromDistribution(lambda output: torch.distributions.LogNormal(output, 0.7))
    outputs = torch.randn(1, 4000)
    p = prediction(outputs, loss, {}, 1)
    own, y = torch.stack(p.interval(0.9)), (outputs[0] + 0.7 * torch.randn(4000)).exp()
    p.with_calibration(CalibratedRows(Calibration.of([p.held_out(y)])))
    torch.testing.assert_close(torch.stack(p.interval(0.9)), own, rtol=0.08, atol=0)
    assert p.interval(0.999)[0].min() == 0  # the edge of the support


@pytest.mark.parametrize("form", ["column", "function", "array", "name"])
def test_each_group_is_covered(line, form, tmp_path):
    x, y = curve(200)
    names = np.where(x[:, 1] > 0, "loud", "quiet")
    by = {"column": 1, "function": lambda x: x[:, 1] > 0, "array": names, "name": "b"}[form]
    data, inputs, posterior = DataLoader(TensorDataset(x, y), 32, shuffle=True), x, line
    if form == "name":
        inputs = pd.DataFrame(x.numpy(), columns=["a", "b"])
        data, posterior = (
            (inputs, y),
            fit(nn.Linear(2, 1), (inputs, 0 * y + torch.randn(200)), epochs=5),
        )
    calibrated, again = posterior.calibrate(data, by), {"by": names} if form == "array" else {}
    covered = inside(calibrated.predict(inputs, **again), y, 0.8)
    for group in (x[:, 1] == 0, x[:, 1] == 1):
        assert covered[group].sum() == rank(int(group.sum()), 0.8)
    scored = calibrated.evaluate(data, level=0.8, batch_size=64, **again)
    assert scored["coverage"] == pytest.approx(float(covered.float().mean()), abs=0.011)
    parts = calibrated.predict_batches(inputs, batch_size=64, **again)
    expected = calibrated.predict(inputs, **again).interval(0.8)[1]
    torch.testing.assert_close(torch.cat([part.interval(0.8)[1] for part in parts]), expected)

    calibrated.save(tmp_path / "saved")
    loaded = pw.load(tmp_path / "saved", nn.Linear(2, 1))
    again = {"by": by} if form in ("function", "array") else {}
    assert torch.equal(loaded.predict(inputs, **again).interval(0.8)[1], expected)
    if again:
        with pytest.warns(UserWarning, match="widest threshold"):
            assert (loaded.predict(x).interval(0.8)[1] >= expected).all()


@pytest.mark.parametrize("as_array", [False, True])
def test_each_class_is_covered(classifier, as_array):
    x, labels = blobs(120, seed=1)
    calibrated = classifier.calibrate((x, labels), by=labels if as_array else "class")
    p = pickle.loads(pickle.dumps(calibrated)).predict(x)
    assert labels[in_set(p, labels, 0.9)].bincount().tolist() == [rank(40, 0.9)] * 3
    assert p.metrics(labels)["set_size"] == pytest.approx(float(p.sets().sum()) / 120)
    assert "within each of 3 classes" in str(calibrated)


def test_several_targets_are_covered_each_or_at_once():
    x = torch.randn(99, 2)
    y = torch.randn(99, 3) * torch.tensor([1, 10, 100])
    posterior = fit(nn.Linear(2, 3), (x, y), loss=pw.losses.Gaussian(1.0), epochs=5)
    assert inside(posterior.calibrate((x, y)).predict(x), y, 0.8).sum(0).tolist() == [80] * 3
    assert inside(posterior.calibrate((x, y), joint=True).predict(x), y, 0.8).all(1).sum() == 80


def test_padding_counts_nowhere_and_binary_labels_have_two_classes():
    labels = torch.randint(4, (59, 3))
    labels[:20, 2] = -1
    p = prediction(torch.randn(2, 59, 3, 4), pw.losses.Categorical(ignore_index=-1), {}, 2)
    p.with_calibration(CalibratedRows(Calibration.of([p.held_out(labels)])))
    assert (in_set(p, labels.clamp(min=0), 0.5) & (labels >= 0)).sum(0).tolist() == [30, 30, 20]

    p, labels = prediction(torch.randn(2, 59, 1), pw.losses.Bernoulli(), {}, 1), labels[:, 0] % 2
    p.with_calibration(CalibratedRows(Calibration.of([p.held_out(labels)])))
    assert p.sets(0.5).shape == (59, 2)
    assert in_set(p, labels, 0.5).sum() == 30


def test_counts_get_whole_ends_and_any_loss_an_interval():
    y, outputs = torch.poisson(3 * torch.rand(199) ** 2), torch.randn(4, 199) - 2
    for loss in (pw.losses.as_loss(nn.L1Loss(reduction="none")), pw.losses.Poisson()):
        p = prediction(outputs, loss, {}, 1)
        p.with_calibration(CalibratedRows(Calibration.of([p.held_out(y)])))
        assert 180 <= inside(p, y, 0.9).sum() < 195
    ends = torch.stack(p.interval(0.9))
    assert torch.equal(ends, ends.round().abs())


def test_too_few_rows_rule_nothing_out_and_say_so(line, classifier):
    x, y = curve(9)
    p = line.calibrate((x, y)).predict(x)
    assert p.interval(0.9)[1].isfinite().all()
    with pytest.warns(UserWarning, match="0.95 needs at least 19 .* has 9"):
        assert torch.stack(p.interval(0.95)).isinf().all()
    with pytest.warns(UserWarning, match="a new group has 0"):
        assert (
            line.calibrate((x, y), ["a"] * 9).predict(x[:1], by=["b"]).interval(0.5)[1] == math.inf
        )
    x, labels = blobs()
    with pytest.warns(UserWarning, match="class 2 has 0"):
        sets = classifier.calibrate((x[labels < 2], labels[labels < 2]), "class").predict(x).sets()
    assert sets[:, 2].all()


def test_the_guarantee_is_for_the_calibrations_own_draws(line):
    x, y = curve(20)
    calibrated = line.calibrate((x, y), samples=4)
    assert len(calibrated.predict(x).outputs) == 4
    with pytest.warns(UserWarning, match="for 4 draws at seed 0"):
        calibrated.predict(x, seed=1).interval()
    assert calibrated.folded().contents.calibration is None


def test_refusals(line):
    x, y = curve(20)
    for by, message in [([1, 2], "2 values for 20 rows"), ("age", "no column"), (5, "no column 5")]:
        with pytest.raises(DataError, match=message):
            line.calibrate((x, y), by)
    with pytest.raises(ObjectiveError, match="needs a prediction of labels"):
        line.calibrate((x, y), "class")
    with pytest.raises(ObjectiveError, match="`by` is for"):
        line.predict(x, by=y)


def test_uncalibrated_sets_add_up_to_the_level():
    p = prediction(torch.tensor([[[0.1, 0.6, 0.3]]]).log(), pw.losses.Categorical(), {}, 1)
    found = [p.sets(level)[0].tolist() for level in (0.5, 0.8, 0.95)]
    assert found == [[False, True, False], [False, True, True], [True] * 3]


def test_the_estimators_calibrate_and_keep_it(tmp_path):
    x, y = curve(400)
    table = pd.DataFrame({"a": x[:, 0], "b": np.where(x[:, 1] > 0, "loud", "quiet")})
    y, seen, held = y.clamp(min=0).double().numpy(), table[:200], table[200:]
    labels = np.where(y > 1, "high", "low")
    options = {"hidden": (), "members": 2, "random_state": 0}
    regressor = Regressor(**options).fit(seen, y[:200]).calibrate(held, y[200:], by="b")
    sorter = Classifier(**options).fit(seen, labels[:200]).calibrate(held, labels[200:], by="class")

    def copies(estimator):
        estimator.save(tmp_path / "saved")
        return estimator, load(tmp_path / "saved"), pickle.loads(pickle.dumps(estimator))

    for each in copies(regressor):
        low, high = each.predict_interval(held, 0.8)
        covered = pd.Series((low <= y[200:]) & (y[200:] <= high)).groupby(held.b.to_numpy())
        assert covered.sum().tolist() == [rank(rows, 0.8) for rows in covered.size()]
        assert low.min() == 0
    for each in copies(sorter):
        covered = each.predict_set(held, 0.8)[each.classes_ == labels[200:, None]]
        covered = pd.Series(covered).groupby(labels[200:])
        assert covered.sum().tolist() == [rank(rows, 0.8) for rows in covered.size()]
    with pytest.raises(DataError, match="never saw"):
        sorter.calibrate(held, ["other"] * 200)
    assert regressor.fit(seen, y[:200]).calibration_ is None
