"""A penalty, its repair and its prior."""

import math
from collections.abc import Callable

import numpy as np
import sympy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA, Z, blocks, symbols
from priorwise.calculus.numerics import real_function
from priorwise.calculus.quadrature import landmarks
from priorwise.errors import ObjectiveError
from priorwise.plots.canvas import BLUE, ORANGE

Curve = Callable[..., np.ndarray]  # of arrays that broadcast: (mu, sigma), or theta

_COLOURS = {"penalty": BLUE, "repair": ORANGE}


def plot_analysis(
    analysis: calculus.Analysis,
    *,
    penalty: Curve | None = None,
    repair: Curve | None = None,
    log_prior: Curve | None = None,
) -> Figure:
    """The penalty and its repair against `mu` and against `sigma`, and the prior.

    Each curve is drawn less its minimum, since constants mean nothing. A block is cut along its
    first weight. The keywords give a curve for which the analysis has no formula.
    """
    family, block = analysis.family, list(analysis.block)
    formula = analysis.repair_log_prior if analysis.log_prior is None else analysis.log_prior
    own = calculus.Divergence(analysis.penalty, analysis.remainder)
    curves = {"penalty": penalty or _penalty_curve(own, family, block)}
    if repair or analysis.repair:
        curves["repair"] = repair or _penalty_curve(analysis.repair or own, family, block)
    marks: list[float] = []
    if log_prior is None and formula is not None:
        formula = _along_first(formula, family, block)
        log_prior, marks = _curve(formula, THETA), landmarks(formula, THETA)
    free = family.has_scale and analysis.sigma is None

    figure = Figure(figsize=(4 * (1 + free + bool(log_prior)), 3.6), layout="constrained")
    panels = iter(figure.subplots(1, 1 + free + bool(log_prior), squeeze=False)[0])
    reason = f" ({analysis.reason})" if analysis.reason else ""
    figure.suptitle(f"{analysis.verdict}{reason}, {family} family")
    with np.errstate(all="ignore"):
        low, high = _view(log_prior, marks, family.multiplicative)
        width = 0.6 if family.multiplicative else (high - low) / 8
        mu = np.linspace(low, high, 241)
        sigma = float(f"{width / 2:.1g}" if analysis.sigma is None else analysis.sigma)
        along_mu = {name: curve(mu, sigma) for name, curve in curves.items()}
        _draw(next(panels), mu, along_mu, r"\mu", rf"\sigma = {sigma:g}" * family.has_scale)
        if free:
            middle = (low + high) / 2
            centre = float(f"{middle:.2g}") if abs(middle) > (high - low) / 50 else 0.0
            scales, axes = width * np.geomspace(0.01, 2.5, 81), next(panels)
            along_sigma = {name: curve(centre, scales) for name, curve in curves.items()}
            _draw(axes, scales, along_sigma, r"\sigma", rf"\mu = {centre:g}")
            axes.set_xscale("log")
        if log_prior:
            title = "the repair's prior" if "repair" in curves else "prior"
            _draw_prior(next(panels), log_prior, low, high, marks, title)
    return figure


def _draw(axes: Axes, x: np.ndarray, curves: dict[str, np.ndarray], name: str, held: str) -> None:
    for label, y in curves.items():
        style = "--" if label == "repair" else "-"
        least = y[np.isfinite(y)].min(initial=np.inf)
        axes.plot(x, y - least, style, color=_COLOURS[label], label=label)
    axes.set(xlabel=f"${name}$", ylabel="value above its minimum", title=held and f"at ${held}$")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def _draw_prior(
    axes: Axes, log_prior: Curve, low: float, high: float, marks: list[float], title: str
) -> None:
    near = [m + s * (high - low) * np.geomspace(1e-4, 1e-2, 30) for m in marks for s in (1, -1)]
    theta = np.unique(np.concatenate([np.linspace(low, high, 800), *near]).clip(low, high))
    heights = log_prior(theta)
    density = np.exp(heights - heights[np.isfinite(heights)].max(initial=-np.inf))
    colour = _COLOURS["penalty" if title == "prior" else "repair"]
    axes.plot(theta, density, color=colour)
    axes.fill_between(theta, density, color=colour, alpha=0.15)
    axes.set(
        xlabel=r"$\theta$", ylabel="density, relative to its peak", title=title, ylim=(0, 1.05)
    )
    axes.spines[["top", "right"]].set_visible(False)


def _view(log_prior: Curve | None, marks: list[float], positive: bool) -> tuple[float, float]:
    """Where most of the prior's mass is, or the unit range if that is nowhere."""
    default = (0.02, 4.0) if positive else (-4.0, 4.0)
    if log_prior is None:
        return default
    steps = np.geomspace(1e-7, 1e7, 700)
    theta = np.unique([m + s * steps for m in (0.0, *marks[:4]) for s in (1, -1)])
    theta = theta[theta > 0] if positive else theta
    heights = np.nan_to_num(log_prior(theta), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    mass = np.cumsum(np.exp(heights - heights.max()) * np.gradient(theta))
    low, high = np.interp([0.04, 0.96], mass / mass[-1], theta)
    if not (low < high and max(-low, high) < 1e5):
        return default
    margin = (high - low) / 2
    return max(low - margin, high / 200 if positive else -np.inf), high + margin


def _along_first(formula: sympy.Expr, family: calculus.Family, block: list[int]) -> sympy.Expr:
    """With every other weight of the block at rest."""
    if unknown := symbols.constants_of(formula):
        raise ObjectiveError(f"The constant {unknown[0]} has no value to plot. Give it one.")
    if not block:
        return formula
    rest = sympy.S(int(family.multiplicative))
    held = {symbols.indexed(x, i): rest for i in block[1:] for x in (MU, THETA)}
    held |= {symbols.indexed(SIGMA, i): SIGMA for i in block[1:]}
    written = blocks.diagonal(blocks.in_coordinates(formula, block), block)
    return symbols.as_scalar(written.xreplace(held), block[0])


def _curve(formula: sympy.Expr, *variables: sympy.Symbol) -> Curve:
    return np.vectorize(real_function(formula, *variables), otypes=[float])


def _penalty_curve(
    penalty: calculus.Divergence, family: calculus.Family, block: list[int]
) -> Curve:
    closed = _curve(_along_first(penalty.closed, family, block), MU, SIGMA)
    if penalty.remainder == 0:
        return closed
    rest = _along_first(penalty.remainder, family, block)
    if family.log_density is None:
        return lambda mu, sigma: closed(mu, sigma) * math.nan
    integrand, log_density = _curve(rest, THETA), _curve(family.log_density, Z, SIGMA)
    weight = _curve(family.weight, MU, SIGMA, Z)

    def curve(mu: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        means, scales = np.broadcast_arrays(mu, sigma)
        z = np.array([_nodes(family, scale) for scale in scales])
        masses = np.exp(log_density(z, scales[:, None])) * np.gradient(z, axis=1)
        kept = masses > 1e-9
        theta = weight(means[:, None], scales[:, None], z)[kept]
        known = np.unique(np.quantile(theta, np.linspace(0, 1, 1500)))  # E1 and the like are slow
        heights = np.zeros_like(z)
        heights[kept] = np.interp(theta, known, integrand(known))
        return closed(mu, sigma) + np.average(heights, 1, np.where(kept, masses, 0))

    return curve


def _nodes(family: calculus.Family, sigma: float) -> np.ndarray:
    """A midpoint rule in the noise, which is as accurate as the eye."""
    unit = np.linspace(-1, 1, 321)[1::2] + 1e-4
    low, high = map(float, family.support)
    if math.isfinite(high - low):
        return (low + high + (high - low) * unit) / 2
    z = np.sinh(4.5 * unit)
    if family.weight == MU * Z:
        return np.exp(z * math.sqrt(family.variance.subs(SIGMA, sigma)))
    return z[(low < z) & (z < high)]
