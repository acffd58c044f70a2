"""Each parameter's posterior beside its prior."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from priorwise._util.patterns import assign, select
from priorwise.plots.canvas import BLUE, GREY, ORANGE, as_array, canvas, expect

if TYPE_CHECKING:
    from priorwise.objective.block import Site
    from priorwise.objective.priors import Prior
    from priorwise.posterior import BasePosterior

_MOST_PANELS, _COLUMNS = 24, 4
_VALUES_PER_PANEL, _MOST_DRAWN = 20_000, 2**24
_FEWEST_FOR_A_HISTOGRAM = 500
_PRIORS_AVERAGED = 256


def plot_layers(
    posterior: "BasePosterior", prior: Any = None, *, names: str | Sequence[str] = "*"
) -> Figure:
    """For each parameter, its weights' draws and means against the prior's density.

    `prior` is what `pw.KL` takes, a KL, or a dict of them by name pattern. A posterior records
    its penalty only as text, so any prior but the default must be given again to be drawn.
    `names` picks parameters by pattern. Of more than 24, an even selection is drawn.
    """
    from priorwise.models.replica import aliases

    expect(posterior, "blocks", "the posterior")
    every = {n: own for n, own in aliases(posterior.contents.model).items() if n in posterior.mean}
    matched = select("names", names, every)
    wanted = [name for name in every if name in matched]
    shown = [wanted[i] for i in np.unique(np.linspace(0, len(wanted) - 1, _MOST_PANELS, dtype=int))]
    sites = {site.name: site for q in posterior.blocks for site in q.sites}
    priors = _priors(posterior, prior, every, sites)

    needed = math.ceil(_VALUES_PER_PANEL / min(sites[name].size for name in shown))
    affordable = _MOST_DRAWN // sum(site.size for site in sites.values())
    draws = posterior.sample(max(1, min(needed, affordable)), seed=0)

    columns = min(len(shown), _COLUMNS)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(4.5, 3 * columns), 0.5 + 2.2 * rows), layout="constrained")
    entries: dict[str, Any] = {}
    for index, name in enumerate(shown):
        _, ax = canvas(figure.add_subplot(rows, columns, index + 1))
        _draw(ax, sites[name], draws[name], posterior.mean[name], priors.get(name))
        entries |= dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))
    handles = [*entries.values()]
    figure.legend(handles, [*entries], loc="outside lower center", ncols=4, frameon=False)
    if len(shown) < len(wanted):
        figure.suptitle(f"{len(shown)} of {len(wanted)} parameters; choose others with names=")
    return figure


def _priors(
    posterior: "BasePosterior", given: Any, every: Mapping[str, Any], sites: Mapping[str, "Site"]
) -> dict[str, "Prior"]:
    from torch.distributions import LogNormal

    from priorwise.objective.penalties import KL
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
    chosen |= assign(given if isinstance(given, Mapping) else {"*": given}, every)
    return {n: own.prior if isinstance(own, KL) else as_prior(own) for n, own in chosen.items()}


def _draw(ax: Axes, site: "Site", draws: Any, mean: Any, prior: "Prior | None") -> None:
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
        foot, level = ax.get_xaxis_transform(), np.full(len(means), 0.03)
        ax.plot(means, level, "|", color=GREY, transform=foot, label="each mean")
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
    """The mean of the weights' densities. An improper one is scaled to `height`."""
    import torch

    from priorwise.formulas import evaluate

    density = prior.for_positive_weights(site) if site.positive else prior.at(site)
    some = np.linspace(0, site.size - 1, min(site.size, _PRIORS_AVERAGED), dtype=int)
    values = {
        name: torch.as_tensor(value).cpu().double().expand(site.shape).flatten()[some]
        for name, value in density.values.items()
    }
    at = torch.from_numpy(theta)[:, None]
    logs = as_array(
        density.function(at, **values)
        if density.function
        else evaluate(density.log_density, values | {"theta": at}, at)
    )
    inside = (density.support[0] < theta) & (theta < density.support[1])
    logs = np.where(inside[:, None] & ~np.isnan(logs), logs, -np.inf)
    if not density.proper:
        logs = logs - logs.max() + math.log(height)
    return np.exp(logs).mean(1)
