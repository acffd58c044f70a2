"""A function of theta, as a formula or a torch callable: its values, and where it is sharp.

A *feature* is a place where it has a kink, a cusp, a pole or a narrow spike. Quadrature that is
not told of a feature can step over it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

import sympy
import torch
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.formulas import evaluate
from priorwise.quadrature.lobatto import interpolation_error, lobatto

# A callable is elementwise, and gets the values of its constants by keyword: f(theta, **values).
Integrand: TypeAlias = sympy.Expr | Callable[..., Tensor]
Values = Mapping[str, float | Tensor]

EPSILON = 2.0**-52  # of float64
_MOST_SCANNED = 12  # features


def value_at(integrand: Integrand, values: Values, theta: Tensor) -> Tensor:
    """The integrand at `theta` and in its dtype, with `values` for the constants."""
    if isinstance(integrand, sympy.Expr):
        return evaluate(integrand, {**values, "theta": theta}, theta)
    return integrand(theta, **values).to(theta.dtype)


def rows_of(values: Values, index: Tensor | slice) -> dict[str, float | Tensor]:
    """The values for some weights. A tensor has one row per weight, and a number serves all."""
    return {name: v[index] if isinstance(v, Tensor) else v for name, v in values.items()}


def features(integrand: Integrand, values: Values) -> list[float]:
    """The places in theta where the integrand is sharp at some scale, in order.

    A formula's are read from its parts, and then any function is scanned for more.

    >>> features(abs(THETA - 2), {})
    [2.0]
    """
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.unique().numel() == 1:
            dtype = None if isinstance(value, Tensor) else torch.float64
            on_host = torch.as_tensor(value, dtype=dtype, device="cpu")
            numbers[name] = float(on_host.detach().flatten()[0])
    if len(numbers) == len(values):
        return [place for place, _ in _shared_features(integrand, tuple(numbers.items()))]
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    places = (evaluate(centre, values, like) for centre in _centres(integrand))
    return sorted({x for place in places for x in place.unique().tolist() if math.isfinite(x)})


def features_by_weight(integrand: Integrand, values: Values, mu: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's features, in a row, and for each feature the width below which it is smooth."""
    if not any(isinstance(value, Tensor) for value in values.values()):
        found = mu.new_tensor(_shared_features(integrand, tuple(values.items()))).reshape(-1, 2)
        return found[:, 0].expand(len(mu), -1), found[:, 1]
    places = [evaluate(centre, values, mu[:, None]) for centre in _centres(integrand)]
    return torch.cat([mu.new_empty(len(mu), 0), *places], 1), mu.new_zeros(len(places))


def _shared_features(integrand: Integrand, numbers: tuple) -> list[tuple[float, float]]:
    """Each feature's place and width, when every weight has the same (name, value) constants."""
    if isinstance(integrand, sympy.Expr) or getattr(integrand, "never_changes", False):
        return _cached_features(integrand, numbers)
    return _find_features(integrand, numbers)  # a callable may have changed since the last call


@torch.no_grad()
def _find_features(integrand: Integrand, numbers: tuple) -> list[tuple[float, float]]:
    values, like = dict(numbers), torch.zeros((), dtype=torch.float64, device="cpu")
    centres = [float(evaluate(centre, values, like)) for centre in _centres(integrand)]
    places = {centre + 0.0 for centre in centres if math.isfinite(centre)}  # -0.0 becomes 0.0
    for place in _scan(integrand, values):
        if all(abs(place - known) > 1e-7 * (abs(known) + 1e-2) for known in places):
            places.add(place)
    return [(place, _smooth_width(integrand, values, place)) for place in sorted(places)]


_cached_features = functools.lru_cache(maxsize=256)(_find_features)


def _centres(integrand: Integrand) -> tuple[sympy.Expr, ...]:
    """The features that are known without a scan. A callable is assumed to have one at 0."""
    return _formula_centres(integrand) if isinstance(integrand, sympy.Expr) else (sympy.S.Zero,)


@functools.lru_cache(maxsize=256)
def _formula_centres(formula: sympy.Expr) -> tuple[sympy.Expr, ...]:
    """Where the formula's polynomial parts are centred, as formulas in its constants."""
    if not formula.has(THETA) or formula.func in (sympy.sin, sympy.cos):
        return ()
    if isinstance(formula, sympy.Expr) and formula.is_polynomial(THETA):
        inner = formula.as_independent(THETA, as_Add=False)[1]
        if inner != formula or formula.is_Pow:
            return _formula_centres(inner.base if inner.is_Pow else inner)
        leading, *lower = sympy.Poly(formula, THETA).all_coeffs()
        if not lower:
            return ()
        return (sympy.cancel(-lower[0] / (leading * len(lower))),)  # the mean of its roots
    parts = list(formula.args)
    if formula.is_Relational or formula.func in (sympy.Min, sympy.Max):  # kinks at the ties
        parts = [a - b for i, a in enumerate(parts) for b in parts[:i]]
    found = {centre for part in parts for centre in _formula_centres(part)}
    return tuple(sympy.ordered(found))


def _scan(integrand: Integrand, values: Values) -> list[float]:
    """Features found by search: isolated peaks of the fourth difference on a geometric grid."""

    def roughness(theta: Tensor) -> tuple[Tensor, Tensor]:
        heights = value_at(integrand, values, theta)
        return heights.diff(n=4).abs().nan_to_num(0, 1e300), heights[..., 2:-2].abs()

    grid = 1e-4 * torch.linspace(-19.0, 19.003, 6000, dtype=torch.float64, device="cpu").sinh()
    rough, size = roughness(grid)
    # A peak is the middle of 25 points, and stands well above the outer ten and above rounding.
    around = rough.unfold(0, 25, 1)
    beside = torch.maximum(around[:, :5].amax(1), around[:, -5:].amax(1))
    contrast = rough[12:-12] / (beside + 1e4 * EPSILON * size[12:-12] + 1e-14)
    peaks = ((around.argmax(1) == 12) & (contrast > 30)).nonzero()[:, 0] + 14
    peaks = peaks[grid[peaks].abs().argsort()[:_MOST_SCANNED]]
    low, high = grid[peaks - 4], grid[peaks + 4]
    for _ in range(12 if len(peaks) else 0):  # zooms in on each
        cell = (high - low) / 80
        theta = low[:, None] + cell[:, None] * torch.arange(81, device="cpu")
        best = theta.gather(1, 2 + roughness(theta)[0].argmax(1, keepdim=True))[:, 0]
        low, high = best - 3 * cell, best + 3 * cell
    return ((low + high) / 2).tolist()


def _smooth_width(integrand: Integrand, values: Values, place: float) -> float:
    """The half-width of the widest interval about the place that one panel resolves."""
    half = (1e-10 * (abs(place) + 1e-2)) * 2.0 ** torch.arange(
        60, dtype=torch.float64, device="cpu"
    )
    heights = value_at(integrand, values, lobatto(place - half, place + 1.01 * half)[0])
    spread = heights.amax(1) - heights.amin(1)
    rounding = 50 * EPSILON * (1 + heights.abs().amax(1) + spread * abs(place) / half)
    smooth = int((interpolation_error(heights) < 1e-6 * spread + rounding).cumprod(0).sum())
    return float(half[smooth - 1]) if smooth else 0.0
