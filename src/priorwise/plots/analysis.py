"""The figure of a penalty, its repair and its prior."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import sympy
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA, Z
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.formula import blocks, symbols
from priorwise.calculus.formula.evaluation import real_function
from priorwise.errors import ObjectiveError
from priorwise.plots.canvas import BLUE, ORANGE, canvas

Curve = Callable[..., np.ndarray]  # of arrays that broadcast: (mu, sigma), or theta

_LINES = {"penalty": ("-", BLUE), "repair": ("--", ORANGE)}


def plot_analysis(
    analysis: calculus.Analysis,
    *,
    penalty: Curve | None = None,
    repair: Curve | None = None,
    log_prior: Curve | None = None,
) -> Figure:
    """Draws the penalty and its repair against `mu` and against `sigma`, and then the prior.

    Each curve is drawn less its minimum, since constants mean nothing. A block is cut along its
    first weight. The keywords give a curve for which the analysis has no formula.

    >>> figure = plot_analysis(calculus.analyse("mu**2/2"))
    >>> [ax.get_title() for ax in figure.axes][-1]
    "the repair's prior"
    """
    family, block = analysis.family, analysis.block
    written = calculus.Divergence(analysis.penalty, analysis.remainder)
    curves = {"penalty": penalty or _penalty_curve(written, family, block)}
    if repair is not None:
        curves["repair"] = repair
    elif analysis.repair:
        curves["repair"] = _penalty_curve(analysis.repair, family, block)
    features: list[float] = []  # where the prior may have a peak or a kink
    formula = analysis.repair_log_prior if analysis.log_prior is None else analysis.log_prior
    if log_prior is None and formula is not None:
        formula = _along_first_weight(formula, family, block)
        log_prior, features = _vectorised(formula, THETA), landmarks(formula, THETA)

    sigma_is_free = family.has_scale and analysis.sigma is None
    columns = sum([True, sigma_is_free, log_prior is not None])
    figure = Figure(figsize=(4 * columns, 3.6), layout="constrained")
    panels = [canvas(ax)[1] for ax in figure.subplots(1, columns, squeeze=False)[0]]
    reason = f" ({analysis.reason})" if analysis.reason else ""
    figure.suptitle(f"{analysis.verdict}{reason}, {family} family")
    with np.errstate(all="ignore"):
        low, high = _weight_range(log_prior, features, family.multiplicative)
        width = 0.6 if family.multiplicative else (high - low) / 8
        mu = np.linspace(low, high, 241)
        sigma = float(f"{width / 2:.1g}" if analysis.sigma is None else analysis.sigma)
        _draw_curves(panels[0], mu, {name: curve(mu, sigma) for name, curve in curves.items()})
        title = rf"at $\sigma = {sigma:g}$" if family.has_scale else ""
        panels[0].set(xlabel=r"$\mu$", title=title)
        if sigma_is_free:
            middle = (low + high) / 2
            centre = float(f"{middle:.2g}") if abs(middle) > (high - low) / 50 else 0.0
            scales = width * np.geomspace(0.01, 2.5, 81)
            along_sigma = {name: curve(centre, scales) for name, curve in curves.items()}
            _draw_curves(panels[1], scales, along_sigma)
            panels[1].set(xlabel=r"$\sigma$", title=rf"at $\mu = {centre:g}$", xscale="log")
        if log_prior is not None:
            theta = _refined_grid(low, high, features)
            _draw_prior(panels[-1], theta, log_prior(theta), of_repair="repair" in curves)
    return figure


def _draw_curves(ax: Axes, x: np.ndarray, curves: dict[str, np.ndarray]) -> None:
    for label, y in curves.items():
        style, colour = _LINES[label]
        least = y[np.isfinite(y)].min(initial=np.inf)
        ax.plot(x, y - least, style, color=colour, label=label)
    ax.set(ylabel="value above its minimum")
    ax.legend(frameon=False)


def _draw_prior(ax: Axes, theta: np.ndarray, log_density: np.ndarray, of_repair: bool) -> None:
    density = np.exp(log_density - log_density[np.isfinite(log_density)].max(initial=-np.inf))
    title, colour = ("the repair's prior", ORANGE) if of_repair else ("prior", BLUE)
    ax.plot(theta, density, color=colour)
    ax.fill_between(theta, density, color=colour, alpha=0.15)
    ax.set(xlabel=r"$\theta$", ylabel="density, relative to its peak", title=title, ylim=(0, 1.05))


def _refined_grid(low: float, high: float, features: list[float]) -> np.ndarray:
    """An even grid, with more points near each feature so that a narrow peak is not missed."""
    offsets = (high - low) * np.geomspace(1e-4, 1e-2, 30)
    near = [feature + side * offsets for feature in features for side in (1, -1)]
    return np.unique(np.concatenate([np.linspace(low, high, 800), *near]).clip(low, high))


def _weight_range(
    log_prior: Curve | None, features: list[float], positive: bool
) -> tuple[float, float]:
    """The range of weights to draw: around most of the prior's mass, or else a few units."""
    default = (0.02, 4.0) if positive else (-4.0, 4.0)
    if log_prior is None:
        return default
    offsets = np.geomspace(1e-7, 1e7, 700)
    theta = np.unique([at + side * offsets for at in (0.0, *features[:4]) for side in (1, -1)])
    if positive:
        theta = theta[theta > 0]
    log_density = np.nan_to_num(log_prior(theta), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
    mass = np.cumsum(np.exp(log_density - log_density.max()) * np.gradient(theta))
    low, high = np.interp([0.04, 0.96], mass / mass[-1], theta)
    if not (low < high and max(-low, high) < 1e5):
        return default
    margin = (high - low) / 2
    return max(low - margin, high / 200 if positive else -np.inf), high + margin


def _along_first_weight(
    formula: sympy.Expr, family: calculus.Family, block: Sequence[int]
) -> sympy.Expr:
    """A block's formula as one in its first weight, with the others at 0 (or 1, if multipliers)."""
    if unknown := symbols.constants_of(formula):
        raise ObjectiveError(f"The constant {unknown[0]} has no value to plot. Give it one.")
    if not block:
        return formula
    neutral = sympy.S.One if family.multiplicative else sympy.S.Zero
    others = {symbols.indexed(x, i): neutral for i in block[1:] for x in (MU, THETA)}
    others |= {symbols.indexed(SIGMA, i): SIGMA for i in block[1:]}
    mean_field = blocks.diagonal(blocks.in_coordinates(formula, list(block)), list(block))
    return symbols.as_scalar(mean_field.xreplace(others), block[0])


def _vectorised(formula: sympy.Expr, *variables: sympy.Symbol) -> Curve:
    return np.vectorize(real_function(formula, *variables), otypes=[float])


def _penalty_curve(
    penalty: calculus.Divergence, family: calculus.Family, block: Sequence[int]
) -> Curve:
    """The penalty on arrays of mu and sigma. A term with no closed form is integrated."""
    closed = _vectorised(_along_first_weight(penalty.closed, family, block), MU, SIGMA)
    if penalty.remainder == 0:
        return closed
    remainder = _along_first_weight(penalty.remainder, family, block)
    if family.log_density is None:
        return lambda mu, sigma: closed(mu, sigma) * math.nan
    integrand = _vectorised(remainder, THETA)
    log_density = _vectorised(family.log_density, Z, SIGMA)
    weight = _vectorised(family.weight, MU, SIGMA, Z)

    def curve(mu: np.ndarray, sigma: np.ndarray) -> np.ndarray:
        means, scales = np.broadcast_arrays(mu, sigma)
        z = np.array([_noise_nodes(family, scale) for scale in scales])
        masses = np.exp(log_density(z, scales[:, None])) * np.gradient(z, axis=1)
        kept = masses > 1e-9
        theta = weight(means[:, None], scales[:, None], z)[kept]
        # Special functions such as E1 are slow, so the integrand is interpolated.
        knots = np.unique(np.quantile(theta, np.linspace(0, 1, 1500)))
        values = np.zeros_like(z)
        values[kept] = np.interp(theta, knots, integrand(knots))
        return closed(mu, sigma) + np.average(values, axis=1, weights=np.where(kept, masses, 0))

    return curve


def _noise_nodes(family: calculus.Family, sigma: float) -> np.ndarray:
    """The nodes of a midpoint rule over the family's noise, which is accurate enough for a plot."""
    unit = np.linspace(-1, 1, 321)[1::2] + 1e-4
    low, high = map(float, family.support)
    if math.isfinite(high - low):
        return (low + high + (high - low) * unit) / 2
    z = np.sinh(4.5 * unit)
    if family.weight == MU * Z:
        return np.exp(z * math.sqrt(family.variance.subs(SIGMA, sigma)))
    return z[(low < z) & (z < high)]
