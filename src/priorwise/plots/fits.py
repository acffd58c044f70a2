"""Figures of a fit: its scores by epoch and by factor, and each parameter's posterior."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from priorwise._util.patterns import assign, select
from priorwise.errors import DataError
from priorwise.plots.canvas import BLUE, GREY, ORANGE, PALETTE, as_array, canvas, expect

if TYPE_CHECKING:
    from priorwise.objective.block import Site
    from priorwise.objective.priors import Prior
    from priorwise.posterior import BasePosterior

_MOST_MARKERS = 30
_WIDEST_LINEAR_RATIO = 8.0  # of the largest score to the smallest

_MOST_PANELS = 24
_COLUMNS = 4
_SAMPLES_PER_PANEL = 20_000
_MOST_SAMPLES = 2**24  # of single weights, over the whole model
_FEWEST_FOR_A_HISTOGRAM = 500
_PRIORS_AVERAGED = 256


def plot_history(posterior: "BasePosterior", *, ax: Axes | None = None) -> Figure:
    """Draws the training loss and the validation score by epoch, and marks the returned epoch."""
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
    """Draws scores against the penalty's factor, as in Figure 1 of Wolinski et al.

    `curves` maps a label to `(factors, scores)`. Each curve's lowest score is ringed, and a score
    that is not finite is a cross at the top. Lines mark factor 1 and the `heuristic`.

    >>> figure = plot_sweep({"weight decay": ([0.01, 0.1, 1.0], [0.9, 0.7, 0.8])})
    >>> figure.axes[0].get_xscale()
    'log'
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
    """One curve in order of factor, with NaN for each score that is not finite."""
    x, y = as_array(factors), as_array(scores)
    if x.ndim != 1 or x.shape != y.shape or not len(x) or not (np.isfinite(x) & (x >= 0)).all():
        raise DataError(
            f"The curve {label!r} has factors of shape {x.shape} and scores of shape {y.shape}. "
            "Give a list of factors, each 0 or more, and one score for each."
        )
    order = x.argsort()
    return x[order], np.where(np.isfinite(y), y, np.nan)[order]


def _choose_scale(ax: Axes, values: np.ndarray) -> None:
    """Makes the y axis logarithmic if large values would flatten the low ones, which matter."""
    values = values[np.isfinite(values)]
    if len(values) and 0 < _WIDEST_LINEAR_RATIO * values.min() < values.max():
        ax.set_yscale("log")


def plot_layers(
    posterior: "BasePosterior", prior: Any = None, *, names: str | Sequence[str] = "*"
) -> Figure:
    """Draws each parameter's sampled weights and their means, against the prior's density.

    `prior` is what `pw.KL` takes, a KL, or a dict of them by name pattern. A posterior records
    its penalty only as text, so any prior but the default must be given again to be drawn.
    `names` picks parameters by pattern. Of more than 24, an even selection is drawn.
    """
    from priorwise.models.replica import aliases

    expect(posterior, "blocks", "the posterior")
    if prior is None and posterior.units:  # the default prior is on the standardised weights
        posterior = posterior.standardised()
    all_names = aliases(posterior.contents.model)
    fitted = {name: all_names[name] for name in all_names if name in posterior.mean}
    matched = select("names", names, fitted)
    wanted = [name for name in fitted if name in matched]
    evenly_spaced = np.unique(np.linspace(0, len(wanted) - 1, _MOST_PANELS, dtype=int))
    shown = [wanted[index] for index in evenly_spaced]
    sites = {site.name: site for q in posterior.blocks for site in q.sites}
    priors = _priors(posterior, prior, fitted, sites)

    needed = math.ceil(_SAMPLES_PER_PANEL / min(sites[name].size for name in shown))
    affordable = _MOST_SAMPLES // sum(site.size for site in sites.values())
    draws = posterior.sample(max(1, min(needed, affordable)), seed=0)

    columns = min(len(shown), _COLUMNS)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(4.5, 3 * columns), 0.5 + 2.2 * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for index, name in enumerate(shown):
        _, ax = canvas(figure.add_subplot(rows, columns, index + 1))
        _draw_parameter(ax, sites[name], draws[name], posterior.mean[name], priors.get(name))
        handles, labels = ax.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend([*legend.values()], [*legend], loc="outside lower center", ncols=4, frameon=False)
    if len(shown) < len(wanted):
        figure.suptitle(f"{len(shown)} of {len(wanted)} parameters; choose others with names=")
    return figure


def _priors(
    posterior: "BasePosterior", given: Any, aliases: Mapping[str, Any], sites: Mapping[str, "Site"]
) -> dict[str, "Prior"]:
    """The prior to draw for each parameter whose prior is known."""
    from torch.distributions import LogNormal

    from priorwise.objective.priors import FanIn, as_prior

    if given is None:
        if not posterior.record.had_default_penalty:
            return {}
        given = {}
    # As in `fit`, a parameter that no pattern names has the default. A pretrained one's is
    # centred on weights that the posterior does not keep.
    chosen: dict[str, Any] = {
        name: LogNormal(0.0, 1.0) if site.positive else FanIn()
        for name, site in sites.items()
        if site.positive or not site.pretrained
    }
    chosen |= assign(given if isinstance(given, Mapping) else {"*": given}, aliases)
    return {
        name: getattr(each, "kl_prior", None) or as_prior(each) for name, each in chosen.items()
    }


def _draw_parameter(ax: Axes, site: "Site", draws: Any, mean: Any, prior: "Prior | None") -> None:
    """One panel: a histogram of the draws, the means as a histogram or a rug, and the prior."""
    values, means = as_array(draws).ravel(), as_array(mean).ravel()
    low, high = np.quantile(values, [0.002, 0.998])
    margin = 0.3 * (high - low) or 0.1 * abs(high) or 1.0
    low, high = max(low - margin, 0.0 if site.positive else -np.inf), high + margin
    edges = np.linspace(low, high, 81)

    def heights(numbers: np.ndarray) -> np.ndarray:
        return np.histogram(numbers, edges)[0] / (len(numbers) * (edges[1] - edges[0]))

    tallest = heights(values).max()
    ax.stairs(heights(values), edges, fill=True, color=BLUE, alpha=0.4, label="posterior")
    if len(means) >= _FEWEST_FOR_A_HISTOGRAM:
        ax.stairs(heights(means), edges, color=GREY, linewidth=0.8, label="means")
    else:
        rug = np.full(len(means), 0.03)
        ax.plot(means, rug, "|", color=GREY, transform=ax.get_xaxis_transform(), label="each mean")
    if prior is not None:
        theta = np.linspace(low, high, 801)[1::2]
        density = _prior_density(prior, site, theta, tallest)
        ax.plot(theta, density, color=ORANGE, label="prior")
        tallest = max(tallest, min(density.max(), 3 * tallest))
    # A spike of means at 0, or a prior's pole, would flatten everything else.
    ax.set(xlim=(low, high), ylim=(0, 1.25 * tallest), yticks=[])
    ax.set_title(site.name, fontsize="medium")
    ax.locator_params(axis="x", nbins=5)
    ax.spines["left"].set_visible(False)


def _prior_density(prior: "Prior", site: "Site", theta: np.ndarray, height: float) -> np.ndarray:
    """The prior density, averaged over a parameter's weights. If improper, it peaks at `height`."""
    import torch

    from priorwise.formulas import evaluate

    density = prior.for_positive_weights(site) if site.positive else prior.at(site)
    picked = np.linspace(0, site.size - 1, min(site.size, _PRIORS_AVERAGED), dtype=int)
    values = {
        name: torch.as_tensor(value).cpu().double().expand(site.shape).flatten()[picked]
        for name, value in density.values.items()
    }
    at = torch.from_numpy(theta)[:, None]
    if density.function:
        logs = as_array(density.function(at, **values))
    else:
        logs = as_array(evaluate(density.log_density, values | {"theta": at}, at))
    inside = (density.support[0] < theta) & (theta < density.support[1])
    logs = np.where(inside[:, None] & ~np.isnan(logs), logs, -np.inf)
    if not density.proper:
        logs = logs - logs.max() + math.log(height)
    return np.exp(logs).mean(1)
