"""Adaptive integration over the line, for integrands whose features have any width."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable

import sympy

from priorwise.calculus.formula.evaluation import context

_ORDER = 10
_MOST_SPLITS = 1500
# Panel ends, as logarithms of the distance from an anchor.
_LOG_DISTANCES = (-200, -80, -40, -24, -16, -12, -8, -5, -2, 0, 2, 4, 7, 12, 20, 40, 100, 300, 690)


@functools.cache
def _gauss_legendre() -> list[tuple[float, float]]:
    nodes, weights = context(20).gauss_quadrature(_ORDER, "legendre")
    return list(zip(map(float, nodes), map(float, weights), strict=True))


def integrate(
    function: Callable[[float], float],
    anchors: Iterable[float],
    low: float = -math.inf,
    high: float = math.inf,
) -> tuple[float, float]:
    """The integral and an estimate of its error. Peaks and kinks should be among the `anchors`."""
    ends = sorted({low, high, *(a for a in (0.0, *anchors) if low < a < high)})
    order = itertools.count()
    heap: list[tuple[float, int, float, int, float, float, float, float]] = []

    def panel(anchor: float, side: int, a: float, b: float) -> float:
        middle, half, total = (a + b) / 2, (b - a) / 2, 0.0
        for node, weight in _gauss_legendre():
            distance = math.exp(middle + half * node)
            if (x := anchor + side * distance) != anchor:
                total += weight * distance * function(x)
        return half * total

    def push(anchor: float, side: int, a: float, b: float, coarse: float) -> None:
        left, right = panel(anchor, side, a, (a + b) / 2), panel(anchor, side, (a + b) / 2, b)
        error = abs(left + right - coarse)
        heapq.heappush(heap, (-error, next(order), anchor, side, a, b, left, right))

    for left, right in itertools.pairwise(ends):
        for anchor, side in ((left, 1), (right, -1)):
            if math.isfinite(anchor):
                reach = math.log((right - left) / 2)
                cuts = [min(d, reach) for d in _LOG_DISTANCES]
                size = 0.0
                for a, b in itertools.pairwise(dict.fromkeys(cuts)):
                    coarse = panel(anchor, side, a, b)
                    push(anchor, side, a, b, coarse)
                    size += abs(coarse)
                    if a >= 4 and abs(coarse) <= 1e-18 * size:
                        break

    goal = 1e-13 * sum(abs(entry[6]) + abs(entry[7]) for entry in heap)
    for _ in range(_MOST_SPLITS):
        if not -heap[0][0] > goal:
            break
        _, _, anchor, side, a, b, left, right = heapq.heappop(heap)
        push(anchor, side, a, (a + b) / 2, left)
        push(anchor, side, (a + b) / 2, b, right)
    return sum(entry[6] + entry[7] for entry in heap), -sum(entry[0] for entry in heap)


def landmarks(expression: sympy.Expr, x: sympy.Symbol) -> list[float]:
    """Where the formula's linear and quadratic parts are centred or vanish."""
    found = set()
    for node in expression.atoms(sympy.Add) | {
        relation.lhs - relation.rhs for relation in expression.atoms(sympy.Rel)
    }:
        if node.free_symbols != {x}:
            continue
        for part in {node.replace(sympy.Abs, lambda u, s=s: s * u) for s in (1, -1)}:
            if part.is_polynomial(x) and 1 <= (polynomial := sympy.Poly(part, x)).degree() <= 2:
                a, b = polynomial.all_coeffs()[:2]
                found.add(complex(-b / (a * polynomial.degree())).real)
    return sorted(found)
