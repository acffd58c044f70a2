"""Scores along a fit's epochs, and along a sweep's factors."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from priorwise.errors import DataError
from priorwise.plots.canvas import BLUE, GREY, ORANGE, PALETTE, as_array, canvas, expect

if TYPE_CHECKING:
    from priorwise.posterior import BasePosterior

_MOST_MARKERS = 30
_WIDEST_LINEAR_RATIO = 8.0


def plot_history(posterior: "BasePosterior", *, ax: Axes | None = None) -> Figure:
    """The training loss and the validation score by epoch, with the returned epoch marked."""
    expect(posterior, "history", "the posterior")
    if not posterior.history:
        raise DataError("This posterior has no history to plot. Fit it for at least one epoch.")
    figure, ax = canvas(ax)
    epochs = [epoch.epoch for epoch in posterior.history]
    losses = as_array([epoch.loss for epoch in posterior.history])
    scores = as_array([epoch.validation for epoch in posterior.history])
    marker = "." if len(epochs) <= _MOST_MARKERS else ""
    ax.plot(epochs, losses, marker=marker, color=BLUE, label="training")
    if not np.isnan(scores).all():
        ax.plot(epochs, scores, marker=marker, color=ORANGE, label="validation")
        best = posterior.record.best_epoch
        ax.axvline(best, color=GREY, linestyle=":", label=f"returned: epoch {best}")
    _choose_scale(ax, np.concatenate([losses, scores]))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="epoch", ylabel="loss per example")
    ax.legend(frameon=False)
    return figure


def plot_sweep(
    curves: Mapping[Any, tuple[Any, Any]],
    heuristic: float | None = None,
    ylabel: str = "validation score",
    ax: Axes | None = None,
) -> Figure:
    """Scores against the factor, as in Figure 1 of Wolinski et al.

    `curves` maps a label to `(factors, scores)`. Each curve's lowest score is ringed, and a score
    that is not finite is a cross at the top. Lines mark factor 1 and the `heuristic`.
    """
    points = {label: _sorted_points(label, *curve) for label, curve in curves.items()}
    if not points:
        raise DataError("There is no curve to plot. Give {label: (factors, scores)}.")
    figure, ax = canvas(ax)
    top = ax.get_xaxis_transform()
    for index, (label, colour) in enumerate(zip(points, itertools.cycle(PALETTE))):
        factors, scores = points[label]
        failed = np.isnan(scores)
        ax.plot(factors, scores, marker=".", color=colour, label=str(label))
        if not failed.all():
            best = np.nanargmin(scores)
            ax.scatter(factors[best], scores[best], 110, facecolors="none", edgecolors=colour)
        if failed.any():
            heights = np.full(failed.sum(), 0.97 - 0.04 * (index % len(PALETTE)))
            ax.plot(factors[failed], heights, "x", color=colour, transform=top, label="_diverged")
    if any(np.isnan(scores).any() for _, scores in points.values()):
        ax.plot([], [], "x", color=GREY, label="diverged")
    ax.axvline(1.0, color=GREY, linestyle=":", label="factor 1")
    if heuristic is not None:
        ax.axvline(heuristic, color="black", linestyle="--", linewidth=1, label="heuristic")

    factors, scores = map(np.concatenate, zip(*points.values(), strict=True))
    if factors.all():
        ax.set_xscale("log")
    else:  # no penalty at all, which a log axis would drop
        least = factors[factors > 0].min(initial=1.0)
        ax.set_xscale("symlog", linthresh=least, linscale=0.5)
        ax.set_xlim(-least / 4, 1.5 * max(factors.max(), 1.0, heuristic or 0.0))
    _choose_scale(ax, scores)
    ax.margins(y=0.08)
    ax.set(xlabel="factor", ylabel=ylabel)
    ax.legend(frameon=False, fontsize="small")
    return figure


def _sorted_points(label: Any, factors: Any, scores: Any) -> tuple[np.ndarray, np.ndarray]:
    x, y = as_array(factors), as_array(scores)
    if x.ndim != 1 or x.shape != y.shape or not len(x) or not (np.isfinite(x) & (x >= 0)).all():
        raise DataError(
            f"The curve {label!r} has factors of shape {x.shape} and scores of shape {y.shape}. "
            "Give a list of factors, each 0 or more, and one score for each."
        )
    order = x.argsort()
    return x[order], np.where(np.isfinite(y), y, np.nan)[order]


def _choose_scale(ax: Axes, values: np.ndarray) -> None:
    """The lowest values are the ones to read, so a few large ones must not flatten them."""
    values = values[np.isfinite(values)]
    if len(values) and 0 < _WIDEST_LINEAR_RATIO * values.min() < values.max():
        ax.set_yscale("log")
