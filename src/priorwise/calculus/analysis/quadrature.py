"""Adaptive integration over the line, for integrands whose features have any width.

The line is cut at anchors, and each side of an anchor is integrated in the logarithm of the
distance from it. So a spike of width 1e-8 and a tail out to 1e300 both take a few panels. It works
on plain floats, which keeps SciPy and torch out of the calculus.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import sympy

from priorwise.calculus.formula.evaluation import mp_context

_ORDER = 10
_MOST_SPLITS = 1500
# Panel ends, as logarithms of the distance from an anchor.
_LOG_DISTANCES = (-200, -80, -40, -24, -16, -12, -8, -5, -2, 0, 2, 4, 7, 12, 20, 40, 100, 300, 690)


@functools.cache
def _gauss_legendre() -> list[tuple[float, float]]:
    nodes, weights = mp_context(20).gauss_quadrature(_ORDER, "legendre")
    return list(zip(map(float, nodes), map(float, weights), strict=True))


class _Panel(NamedTuple):
    """The points anchor + side * exp(t), for t from `start` to `end`. The worst sorts first."""

    negative_error: float
    serial: int  # breaks ties
    anchor: float
    side: int
    start: float
    end: float
    first_half: float  # the integrals over its two halves
    second_half: float


def integrate(
    function: Callable[[float], float],
    anchors: Iterable[float],
    low: float = -math.inf,
    high: float = math.inf,
) -> tuple[float, float]:
    """The integral and an estimate of its error. Peaks and kinks should be among the `anchors`."""
    ends = sorted({low, high, *(a for a in (0.0, *anchors) if low < a < high)})
    serials = itertools.count()
    heap: list[_Panel] = []

    def rule(anchor: float, side: int, a: float, b: float) -> float:
        middle, half, total = (a + b) / 2, (b - a) / 2, 0.0
        for node, weight in _gauss_legendre():
            distance = math.exp(middle + half * node)
            if (x := anchor + side * distance) != anchor:
                total += weight * distance * function(x)
        return half * total

    def push(anchor: float, side: int, a: float, b: float, coarse: float) -> None:
        first, second = rule(anchor, side, a, (a + b) / 2), rule(anchor, side, (a + b) / 2, b)
        error = abs(first + second - coarse)
        heapq.heappush(heap, _Panel(-error, next(serials), anchor, side, a, b, first, second))

    def cover(anchor: float, side: int, length: float) -> None:
        cuts = [min(cut, math.log(length)) for cut in _LOG_DISTANCES]
        magnitude = 0.0
        for a, b in itertools.pairwise(dict.fromkeys(cuts)):
            coarse = rule(anchor, side, a, b)
            push(anchor, side, a, b, coarse)
            magnitude += abs(coarse)
            if a >= 4 and abs(coarse) <= 1e-18 * magnitude:  # the tail has died out
                break

    for left, right in itertools.pairwise(ends):
        for anchor, side in ((left, 1), (right, -1)):
            if math.isfinite(anchor):
                cover(anchor, side, (right - left) / 2)

    tolerance = 1e-13 * sum(abs(panel.first_half) + abs(panel.second_half) for panel in heap)
    for _ in range(_MOST_SPLITS):
        if not -heap[0].negative_error > tolerance:
            break
        worst = heapq.heappop(heap)
        middle = (worst.start + worst.end) / 2
        push(worst.anchor, worst.side, worst.start, middle, worst.first_half)
        push(worst.anchor, worst.side, middle, worst.end, worst.second_half)
    integral = sum(panel.first_half + panel.second_half for panel in heap)
    return integral, -sum(panel.negative_error for panel in heap)


def landmarks(expression: sympy.Expr, x: sympy.Symbol) -> list[float]:
    """The points at which the formula's linear parts vanish and its quadratic ones are centred.

    Its peaks and kinks are usually among them.
    """
    found = set()
    comparisons = {relation.lhs - relation.rhs for relation in expression.atoms(sympy.Rel)}
    for node in expression.atoms(sympy.Add) | comparisons:
        if node.free_symbols != {x}:
            continue
        for part in {node.replace(sympy.Abs, lambda u, s=s: s * u) for s in (1, -1)}:
            if part.is_polynomial(x) and 1 <= (polynomial := sympy.Poly(part, x)).degree() <= 2:
                a, b = polynomial.all_coeffs()[:2]
                found.add(complex(-b / (a * polynomial.degree())).real)
    return sorted(found)
