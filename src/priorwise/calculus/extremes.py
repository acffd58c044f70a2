"""Points at which a formula's rarely taken branches are taken, if they ever are.

Free bits differs from a KL only close to the prior, where no fixed grid would look.
"""

import math
from collections.abc import Callable, Iterator

import sympy

from priorwise.calculus.numerics import real_function
from priorwise.calculus.pieces import switches
from priorwise.calculus.rationals import rational

_MOST_SWITCHES = 12
_MOST_STEPS = 150
_REACH = 25.0  # the search runs over logarithms and inverse hyperbolic sines, up to this size


def extremes(expression: sympy.Basic, positive: bool) -> Iterator[dict[sympy.Symbol, sympy.Expr]]:
    """For each switch, a point on either side of it, or else the nearest approach."""
    variables = sorted(expression.free_symbols, key=str)
    maps = [math.exp if positive or v.is_positive else math.sinh for v in variables]

    def place(position: list[float]) -> list[float]:
        return [stretch(p) for stretch, p in zip(maps, position, strict=True)]

    if any("Sigma" in variable.name for variable in variables):
        return
    for switch in switches(expression)[:_MOST_SWITCHES]:
        value = real_function(switch, *variables)
        start = [0.31 + 0.07 * k for k in range(len(variables))]
        side = math.copysign(1, value(*place(start)))
        crossing = _descend(lambda p, f=value, s=side: s * f(*place(p)), start)  # type: ignore[misc]
        for position in (start, crossing):
            yield dict(zip(variables, map(rational, place(position)), strict=True))


def _descend(height: Callable[[list[float]], float], position: list[float]) -> list[float]:
    """A pattern search that stops as soon as the height is negative."""
    step, lowest = 0.9, height(position)
    for _ in range(_MOST_STEPS):
        if not lowest >= 0 or step < 1e-9:
            break
        moves = (
            [*position[:k], x + direction * step, *position[k + 1 :]]
            for k, x in enumerate(position)
            for direction in (1, -1)
            if abs(x + direction * step) < _REACH
        )
        better = [(h, move) for move in moves if (h := height(move)) < lowest]
        if better:
            lowest, position = min(better)
        else:
            step /= 2
    return position
