"""Figures of a prediction: its intervals, its calibration, and what its uncertainty is worth."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter, date2num
from matplotlib.figure import Figure

from priorwise._util.checks import count
from priorwise.errors import DataError, ObjectiveError
from priorwise.plots.canvas import BLUE, GREY, ORANGE, as_array, canvas, expect

if TYPE_CHECKING:
    from priorwise.posterior.prediction import Prediction

_LEVELS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
_Z = 1.96  # the normal quantile of a 95% interval
_PREDICTION = "the result of posterior.predict(x)"


def plot_reliability(
    prediction: "Prediction", y: Any, *, bins: int = 15, ax: Axes | None = None
) -> Figure:
    """Draws predicted probability against observed frequency. Calibration is the diagonal.

    In classification, it is the accuracy in each of `bins` equal bins of confidence. In regression,
    it is the coverage of the central intervals at each level. Bars are 95% Wilson intervals.
    """
    expect(prediction, "scores", _PREDICTION)
    bins = count("bins", bins)
    scores = prediction.scores(y, _LEVELS[0])
    if "correct" in scores:
        confidence, correct = as_array(scores["confidence"]), as_array(scores["correct"])
        bin_of = np.clip(np.ceil(confidence * bins) - 1, 0, None)
        _, bin_of, counts = np.unique(bin_of, return_inverse=True, return_counts=True)
        predicted = np.bincount(bin_of, confidence) / counts
        observed = np.bincount(bin_of, correct) / counts
        error = np.average(abs(predicted - observed), weights=counts)
        labels = {"xlabel": "confidence", "ylabel": "accuracy"}
        labels["title"] = f"calibration error {error:.3f}"
    elif "covered" in scores:
        predicted = np.array(_LEVELS)
        covered = [as_array(prediction.scores(y, level)["covered"]) for level in _LEVELS]
        observed = np.array([each.mean() for each in covered])
        counts = np.full(len(_LEVELS), len(scores["covered"]))
        labels = {"xlabel": "level of the interval", "ylabel": "coverage"}
    else:
        raise ObjectiveError(
            "This prediction has neither class probabilities nor intervals, so it makes no "
            "promise to check. Fit with a likelihood that has a cdf, such as pw.losses.Gaussian()."
        )
    figure, ax = canvas(ax, (4.4, 4.2))
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":", label="calibrated")
    ax.vlines(predicted, *_wilson_interval(observed, counts), color=BLUE, alpha=0.35)
    ax.plot(predicted, observed, marker="o", markersize=4, color=BLUE, label="observed")
    ax.set(xlim=(0, 1.02), ylim=(-0.02, 1.02), **labels)
    ax.legend(frameon=False, loc="upper left")
    return figure


def _wilson_interval(share: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% confidence interval of a proportion that was observed in `counts` trials."""
    shrinkage = _Z**2 / counts
    centre = share + shrinkage / 2
    half_width = np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4)
    return (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)


def plot_risk_coverage(prediction: "Prediction", y: Any, *, ax: Axes | None = None) -> Figure:
    """Draws the risk of the rows that are kept, as the least sure are set aside.

    The risk is the error rate of labels, or the mean squared error of quantities. The further it
    falls towards the left, the better the prediction knows where it is wrong.
    """
    expect(prediction, "risk_coverage", _PREDICTION)
    kept, risk = map(as_array, prediction.risk_coverage(y))
    figure, ax = canvas(ax, (4.8, 3.8))
    ax.axhline(risk[-1], color=GREY, linestyle=":", label="set aside at random")
    ax.plot(kept, risk, color=BLUE, label="least sure set aside")
    ax.set(xlim=(0, 1), xlabel="share kept", ylabel="risk", title=f"area {risk.mean():.3g}")
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False)
    return figure


def plot_roc(
    prediction: "Prediction",
    unfamiliar: "Prediction",
    *,
    by: str | None = None,
    ax: Axes | None = None,
) -> Figure:
    """Draws how well uncertainty tells `unfamiliar` rows from those of `prediction`.

    `by` names the uncertainty, as for `Prediction.roc_curve`. The diagonal is chance.
    """
    expect(prediction, "roc_curve", _PREDICTION)
    false, true = map(as_array, prediction.roc_curve(unfamiliar, by))
    figure, ax = canvas(ax, (4.4, 4.2))
    ax.plot([0, 1], [0, 1], color=GREY, linestyle=":")
    ax.plot(false, true, color=BLUE)
    ax.set(xlabel="familiar rows flagged", ylabel="unfamiliar rows flagged")
    ax.set(xlim=(-0.02, 1), ylim=(0, 1.02), title=f"AUROC {prediction.auroc(unfamiliar, by):.3f}")
    return figure


def plot_bands(
    prediction: "Prediction",
    x: Any = None,
    y: Any = None,
    *,
    points: tuple[Any, Any] | None = None,
    levels: Sequence[float] = (0.5, 0.9),
    column: int = 0,
    ax: Axes | None = None,
) -> Figure:
    """Draws the predictive mean and intervals along `x`, which has a number or date for each row.

    Without `x`, the rows are ranked by their mean. `y` adds those rows' targets, and `points`
    any other `(x, y)`, such as the training data. `column` picks one of several outputs. With
    `levels=()` it needs no likelihood, and shows only the model's uncertainty.
    """
    expect(prediction, "scores", _PREDICTION)
    column, rows = count("column", column, least=0), len(prediction.mean)

    def pick(values: Any) -> np.ndarray:
        array = as_array(values)
        array = array.reshape(len(array), -1)
        if column >= array.shape[1]:
            raise DataError(f"There is no column {column}. Give one below {array.shape[1]}.")
        return array[:, column]

    mean, two_sds = pick(prediction.mean), 2 * pick(prediction.model_std)
    bands = {level: [*map(pick, prediction.interval(level))] for level in levels}
    along = mean.argsort().argsort() if x is None else _positions(x, rows)
    dots = []
    if y is not None:
        dots.append((_positions(along, len(y)), pick(y)))
    if points is not None:
        dots.append((_positions(points[0], len(points[1])), pick(points[1])))
    order = along.argsort()
    at = along[order]

    figure, ax = canvas(ax)
    for rank, level in enumerate(sorted(bands, reverse=True)):
        low, high = bands[level]
        style: dict[str, Any] = {"color": BLUE, "alpha": min(0.14 + 0.08 * rank, 0.5), "lw": 0}
        ax.fill_between(at, low[order], high[order], label=f"{100 * level:g}% interval", **style)
    ax.plot(at, mean[order], color=BLUE, label="mean")
    for sign, label in ((1, "mean ± 2 model sd"), (-1, "_below")):
        ax.plot(at, (mean + sign * two_sds)[order], "--", color=BLUE, linewidth=0.8, label=label)
    if dots:
        dots_x, dots_y = np.concatenate(dots, axis=1)
        ax.scatter(dots_x, dots_y, s=9, color=ORANGE, linewidths=0, label="observed")
    if _holds_dates(x):
        ax.xaxis_date()
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.set(xlabel="rows, ranked by their mean" if x is None else "x", ylabel="y")
    ax.legend(frameon=False, fontsize="small")
    return figure


def _holds_dates(x: Any) -> bool:
    """Whether it has NumPy's or pandas's dates, which as floats would count nanoseconds."""
    return getattr(getattr(x, "dtype", None), "kind", None) == "M"


def _positions(x: Any, rows: int) -> np.ndarray:
    """The places on the x axis, one for each row."""
    array = date2num(x) if _holds_dates(x) else as_array(x)
    if array.size != rows:
        raise DataError(
            f"Bands need one x and one y for each row, but there are {array.size} numbers for "
            f"{rows} rows. Give one feature as x, or leave x out to rank the rows."
        )
    return array.ravel()
