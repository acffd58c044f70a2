"""Where a function of theta has kinks, cusps, poles and narrow spikes."""

import functools
import math

import sympy
import torch
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.formulas import evaluate
from priorwise.quadrature.integrand import Integrand, Values, value_at
from priorwise.quadrature.rule import lobatto, unresolved

_MOST_SCANNED = 12
_EPSILON = 2.0**-52


def features(integrand: Integrand, values: Values) -> list[float]:
    """The places in theta where the integrand is sharp at some scale, in order.

    A formula's are read from its parts, and then any function is scanned for more.

    >>> features(abs(THETA - 2), {})
    [2.0]
    """
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if not isinstance(value, Tensor) or value.unique().numel() == 1:
            numbers[name] = float(torch.as_tensor(value, dtype=torch.float64).detach().flatten()[0])
    if len(numbers) == len(values):
        return [place for place, _ in _shared(integrand, tuple(numbers.items()))]
    like = torch.zeros((), dtype=torch.float64)
    places = (evaluate(centre, values, like) for centre in _centres(integrand))
    return sorted({x for place in places for x in place.unique().tolist() if math.isfinite(x)})


def sharp_places(integrand: Integrand, values: Values, mu: Tensor) -> tuple[Tensor, Tensor]:
    """Each weight's features, in a row, and the widths below which they are smooth."""
    tensors = [name for name, value in values.items() if isinstance(value, Tensor)]
    if not tensors:
        found = mu.new_tensor(_shared(integrand, tuple(values.items()))).reshape(-1, 2)
        return found[:, 0].expand(len(mu), -1), found[:, 1]
    places = [evaluate(centre, values, mu[:, None]) for centre in _centres(integrand)]
    return torch.cat([mu.new_empty(len(mu), 0), *places], 1), mu.new_zeros(len(places))


def _shared(integrand: Integrand, numbers: tuple) -> list[tuple[float, float]]:
    # A callable may have changed since the last call, unless it says otherwise.
    lasting = isinstance(integrand, sympy.Expr) or getattr(integrand, "never_changes", False)
    find = _measured if lasting else _measured.__wrapped__
    return find(integrand, numbers)


@functools.lru_cache(maxsize=256)
@torch.no_grad()
def _measured(integrand: Integrand, numbers: tuple) -> list[tuple[float, float]]:
    values, like = dict(numbers), torch.zeros((), dtype=torch.float64)
    places = {float(evaluate(centre, values, like)) + 0.0 for centre in _centres(integrand)}
    places = set(filter(math.isfinite, places))
    for place in _scan(integrand, values):
        if all(abs(place - known) > 1e-7 * (abs(known) + 1e-2) for known in places):
            places.add(place)
    return [(place, _width(integrand, values, place)) for place in sorted(places)]


def _centres(integrand: Integrand) -> tuple[sympy.Expr, ...]:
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
        terms = sympy.Poly(formula, THETA).all_coeffs()
        return (sympy.cancel(-terms[1] / (terms[0] * (len(terms) - 1))),) if terms[1:] else ()
    parts = list(formula.args)
    if formula.is_Relational or formula.func in (sympy.Min, sympy.Max):
        parts = [a - b for i, a in enumerate(parts) for b in parts[:i]]
    found = {centre for part in parts for centre in _formula_centres(part)}
    return tuple(sympy.ordered(found))


def _scan(integrand: Integrand, values: Values) -> list[float]:
    """Isolated peaks of the fourth difference on a geometric grid, each followed to its place."""

    def roughness(theta: Tensor) -> tuple[Tensor, Tensor]:
        heights = value_at(integrand, values, theta)
        return heights.diff(n=4).abs().nan_to_num(0, 1e300), heights[..., 2:-2].abs()

    grid = 1e-4 * torch.linspace(-19.0, 19.003, 6000, dtype=torch.float64).sinh()
    rough, size = roughness(grid)
    around = rough.unfold(0, 25, 1)
    beside = torch.maximum(around[:, :5].amax(1), around[:, -5:].amax(1))
    contrast = rough[12:-12] / (beside + 1e4 * _EPSILON * size[12:-12] + 1e-14)
    peaks = ((around.argmax(1) == 12) & (contrast > 30)).nonzero()[:, 0] + 14
    peaks = peaks[grid[peaks].abs().argsort()[:_MOST_SCANNED]]
    low, high = grid[peaks - 4], grid[peaks + 4]
    for _ in range(12 if len(peaks) else 0):
        cell = (high - low) / 80
        theta = low[:, None] + cell[:, None] * torch.arange(81)
        best = theta.gather(1, 2 + roughness(theta)[0].argmax(1, keepdim=True))[:, 0]
        low, high = best - 3 * cell, best + 3 * cell
    return ((low + high) / 2).tolist()


def _width(integrand: Integrand, values: Values, place: float) -> float:
    """The half-width of the widest interval about the place that one panel resolves."""
    half = (1e-10 * (abs(place) + 1e-2)) * 2.0 ** torch.arange(60, dtype=torch.float64)
    heights = value_at(integrand, values, lobatto(place - half, place + 1.01 * half)[0])
    spread = heights.amax(1) - heights.amin(1)
    rounding = 50 * _EPSILON * (1 + heights.abs().amax(1) + spread * abs(place) / half)
    smooth = int((unresolved(heights) < 1e-6 * spread + rounding).cumprod(0).sum())
    return float(half[smooth - 1]) if smooth else 0.0
