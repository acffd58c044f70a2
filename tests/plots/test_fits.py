import functools
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from problems import LinearProblem, blobs, fit, mlp
from scipy import stats
from torch import nn
from torch.distributions import Laplace, Normal

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError
from priorwise.plots import plot_bands, plot_history, plot_layers, plot_reliability, plot_sweep


def drawn(figure, panel=0):
    figure.savefig(io.BytesIO(), dpi=20)
    return {line.get_label(): line.get_xydata().T for line in figure.axes[panel].lines}


@functools.cache
def classifier():
    return fit(mlp(4, 8, 3), blobs(), validation=blobs(seed=1), epochs=12)


@functools.cache
def line():
    problem = LinearProblem(inputs=1)
    return problem, problem.fit(epochs=60)


def test_history_shows_both_curves_and_the_returned_epoch():
    posterior = classifier()
    lines = drawn(plot_history(posterior))
    assert lines["training"][1].tolist() == [epoch.loss for epoch in posterior.history]
    epochs, scores = lines["validation"]
    assert f"returned: epoch {epochs[scores.argmin()]:.0f}" in lines
    assert list(drawn(plot_history(line()[1]))) == ["training"]
    with pytest.raises(DataError, match="at least one epoch"):
        plot_history(fit(mlp(4, 3), blobs(), epochs=0))


def test_a_sweep_marks_its_landmarks_on_the_callers_axes():
    figure = Figure()
    ax = figure.subfigures(1, 2)[1].subplots()
    curves = {"a": ([10, 0.01, 0.1, 100], [math.inf, 0.3, 0.2, math.nan])}
    assert plot_sweep(curves, 0.5, "test NLL", ax) is figure
    lines = drawn(figure)
    np.testing.assert_equal(lines["a"], [[0.01, 0.1, 10, 100], [0.3, 0.2, np.nan, np.nan]])
    assert lines["_diverged"][0].tolist() == [10, 100]
    assert (lines["heuristic"][0][0], lines["factor 1"][0][0]) == (0.5, 1)
    assert ax.collections[0].get_offsets().tolist() == [[0.1, 0.2]]
    assert ax.get_xscale() == "log" and ax.get_xlim()[1] > 100


def test_a_sweep_keeps_a_factor_of_zero_in_view():
    low, high = plot_sweep({"a": ([0, 0.1], [-1.0, 2.0])}).axes[0].get_xlim()
    assert -0.1 < low < 0 and high > 1


@pytest.mark.parametrize("curves", [{}, {"a": ([], [])}, {"a": ([1, 2], [1])}, {"a": ([-1], [1])}])
def test_a_malformed_sweep_is_refused(curves):
    with pytest.raises(DataError, match="Give"):
        plot_sweep(curves)


def test_reliability_in_classification_is_the_accuracy_in_each_bin():
    x, y = blobs(400, seed=2)
    prediction = classifier().predict(x)
    confidence, labels = prediction.probs.max(1)
    expected = [
        stats.binned_statistic(confidence, each.double(), bins=5, range=(0, 1)).statistic
        for each in (confidence, labels == y)
    ]
    found = drawn(plot_reliability(prediction, y, bins=5))["observed"]
    np.testing.assert_allclose(found, [each[~np.isnan(each)] for each in expected], rtol=1e-5)
    error = prediction.metrics(y)["calibration_error"]
    assert plot_reliability(prediction, y).axes[0].get_title().endswith(f"{error:.3f}")


def test_reliability_in_regression_is_each_intervals_coverage():
    problem, posterior = line()
    prediction = posterior.predict(problem.x)
    figure = plot_reliability(prediction, problem.y)
    bars = figure.axes[0].collections[0].get_segments()
    for level, coverage, bar in zip(*drawn(figure)["observed"], bars, strict=True):
        low, high = prediction.interval(level)
        inside = int(((low <= problem.y) & (problem.y <= high)).sum())
        assert coverage == pytest.approx(inside / problem.rows)
        wilson = stats.binomtest(inside, problem.rows).proportion_ci(method="wilson")
        assert bar[:, 1] == pytest.approx(wilson, abs=1e-4)


def test_bands_follow_the_intervals_along_unsorted_inputs():
    problem, posterior = line()
    prediction, order = posterior.predict(problem.x), problem.x[:, 0].argsort()
    figure = plot_bands(prediction, problem.x, problem.y, points=([9.0], [7.0]), levels=[0.8])
    np.testing.assert_allclose(drawn(figure)["mean"][1], prediction.mean[order])
    band, dots = figure.axes[0].collections
    edge = set(band.get_paths()[0].vertices[:, 1])
    assert edge == set(torch.cat(prediction.interval(0.8)).tolist())
    assert dots.get_offsets()[-1].tolist() == [9, 7] and len(dots.get_offsets()) == problem.rows + 1
    assert (np.diff(drawn(plot_bands(prediction))["mean"][1]) >= 0).all()


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_bands_follow_dates(zone):
    problem, posterior = line()
    days = pd.Series(pd.date_range("1970-01-03", periods=problem.rows, tz=zone))
    figure = plot_bands(posterior.predict(problem.x), days, problem.y, points=(days[:1], [0.0]))
    assert drawn(figure)["mean"][0].tolist() == list(range(2, problem.rows + 2))
    assert "Feb" in [label.get_text() for label in figure.axes[0].get_xticklabels()]


def test_a_plot_of_the_wrong_thing_says_what_it_takes():
    problem, posterior = line()
    for plot in (plot_bands, plot_reliability):
        with pytest.raises(DataError, match=r"predict\(x\) first, not a Posterior"):
            plot(posterior, problem.y)
    for plot in (plot_history, plot_layers):
        with pytest.raises(DataError, match="the posterior first, not a Linear"):
            plot(posterior.mean_model())


def test_predictions_that_cannot_be_drawn_are_refused():
    problem, posterior = line()
    with pytest.raises(DataError, match="one feature"):
        plot_bands(posterior.predict(problem.x), torch.zeros(problem.rows, 2))
    with pytest.raises(DataError, match="no column 1"):
        plot_bands(posterior.predict(problem.x), column=1)
    bare = problem.fit(loss=lambda output, y: (output[:, 0] - y) ** 2, epochs=1).predict(problem.x)
    with pytest.raises(ObjectiveError, match="likelihood"):
        plot_reliability(bare, problem.y)
    assert "mean" in drawn(plot_bands(bare, problem.x, levels=()))


def test_layers_show_the_fan_in_prior_by_default():
    figure = plot_layers(classifier(), names="*.weight")
    assert [ax.get_title() for ax in figure.axes] == ["0.weight", "2.weight"]
    for panel, fan_in in enumerate([4, 8]):
        theta, density = drawn(figure, panel)["prior"]
        np.testing.assert_allclose(density, stats.norm.pdf(theta, scale=fan_in**-0.5), rtol=1e-5)


def test_one_weights_panel_is_its_marginal():
    _, posterior = line()
    heights, edges, _ = plot_layers(posterior, names="bias").axes[0].patches[0].get_data()
    exact = stats.norm(posterior.mean["bias"].item(), posterior.std["bias"].item())
    np.testing.assert_allclose(np.cumsum(heights * np.diff(edges)), exact.cdf(edges[1:]), atol=0.02)


def test_another_prior_is_drawn_only_when_given():
    _, posterior = line()
    assert "prior" not in drawn(plot_layers(posterior))
    figure = plot_layers(posterior, {"weight": pw.KL(Laplace(0.0, 2.0)), "bias": "-theta**2/8"})
    for panel, exact in enumerate([stats.laplace(0, 2), stats.norm(0, 2)]):
        theta, density = drawn(figure, panel)["prior"]
        np.testing.assert_allclose(density, exact.pdf(theta), rtol=1e-5)


def test_priors_that_differ_by_weight_are_averaged():
    centres = torch.tensor([-1.0, 0.0, 1.0])
    theta, density = drawn(plot_layers(classifier(), Normal(centres, 0.5), names="2.bias"))["prior"]
    expected = stats.norm.pdf(theta[:, None], centres, 0.5).mean(1)
    np.testing.assert_allclose(density, expected, rtol=1e-5)


def test_a_deep_model_of_points_shows_a_selection():
    model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(13)])
    figure = plot_layers(fit(model, blobs(), family="dirac", epochs=0))
    assert len(figure.axes) == 24 and figure.get_suptitle().startswith("24 of 26")


def test_a_positive_parameter_has_a_lognormal_default_prior():
    problem, _ = line()
    model = pw.Model(lambda x, gain, shift: gain * x + shift, gain=pw.Positive(1.0), shift=0.0)
    figure = fit(model, (problem.x, problem.y), epochs=0).plot(names="gain")
    theta, density = drawn(figure)["prior"]
    np.testing.assert_allclose(density, stats.lognorm.pdf(theta, 1), rtol=1e-5)


def test_pretrained_weights_are_not_shown_with_the_fan_in_prior():
    posterior = fit(mlp(4, 5, 3), blobs(), pretrained=["0"], epochs=0)
    for given in None, {"2": Normal(0.0, 1.0)}:
        figure = plot_layers(posterior, given, names="*.weight")
        assert ["prior" in drawn(figure, panel) for panel in (0, 1)] == [False, True]
