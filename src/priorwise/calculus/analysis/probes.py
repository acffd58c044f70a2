"""The points at which a formula is tested by its values, and whether they are enough.

Values at fixed points miss a term that vanishes at round numbers, or that acts only in a far or a
narrow range. So `sample_points` are irrational, and follow the formula's own constants. That is
still a guess, so before values may vouch for a formula, `telling_points` must find, for each part
of it, a point at which that part matters. If it cannot, the question is undecided.
"""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from priorwise.calculus.analysis.piecewise import switches
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.analysis.signs import witness
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import FAILURES, Point, precise, real_function
from priorwise.calculus.formula.symbols import MU, SIGMA, constants_of, variables_of

DIGITS = 50
LEAST_SHARE = 1e-30  # of a sum, for a term to stand clear of its rounding error in so many digits
_UNROUND = 2 ** (1 / 61)
_MEANS = [_UNROUND * x for x in (0.37, -0.83, 1.61, -2.9, 0.043, -0.011, 7.3, -19, 230, -4100)]
_SCALES = [x / _UNROUND for x in (0.71, 0.23, 1.9, 0.017, 6.1, 47, 1.3e-4, 2300, 1.1e-8, 1.7e7)]
_HELD = _SCALES[0]  # the value of the other variables, while one is varied
# A float is a fraction. This factor moves it off every lattice, by less than its last digit.
_IRRATIONAL = (1 + sympy.sqrt(2) / 10**18).evalf(2 * DIGITS)
_MOST_LANDMARKS = 12
_MOST_SWITCHES = 12
_MOST_STEPS = 150
_REACH = 25.0  # the search runs over logarithms and inverse hyperbolic sines, up to this size


def sample_points(expression: sympy.Basic, positive: bool) -> Iterator[Point]:
    """Means and scales of every size, then those around the places that the formula singles out.

    With `positive`, all the means are positive.
    """
    values = {  # all different, or a - b would pass for 0
        constant: witness().get(constant, sympy.Rational(1009 + 331 * k * k, 1301 + 97 * k))
        for k, constant in enumerate(constants_of(expression))
    }
    variables = variables_of(expression)
    numeric = expression.xreplace(values)
    if set(variables) - {MU, SIGMA}:
        points = _block_points(numeric, variables, positive)
    else:
        points = _plane_points(numeric, positive)
    return (values | point for point in itertools.chain(points, branch_probes(numeric, positive)))


def telling_points(
    formula: sympy.Expr, positive: bool, share: float, among: sympy.Basic | None = None
) -> list[Point]:
    """Sample points at which, between them, every part of the formula shows.

    A part shows where doubling it changes the formula by more than this `share` of the size of its
    terms, and a kink must be seen from both sides. Raises Undecided if some part shows nowhere.
    The points are chosen from its own sample points, or from those of `among`.
    """
    points = list(sample_points(formula if among is None else among, positive))
    value, again = precise(formula, DIGITS, 1), precise(formula, DIGITS, 2)
    terms = [precise(term, DIGITS) for term in sympy.Add.make_args(formula)]

    @functools.cache
    def measured(k: int) -> tuple[Any, Any] | None:
        """The formula's real value at a point, and the least change that would count there."""
        with contextlib.suppress(*FAILURES):
            level = value(points[k])
            if level == level and not level.imag:
                rounding = abs(level - again(points[k]))
                return level, share * sum(abs(term(points[k])) for term in terms) + 1e10 * rounding
        return None

    def first(expression: sympy.Expr, shows: Callable[[Any, Any, Any], bool]) -> int:
        function, floor = precise(expression, DIGITS), None
        for k, point in enumerate(points):
            if found := measured(k):
                floor = floor or found[1]  # values are compared with the first, so its error counts
                with contextlib.suppress(*FAILURES):
                    if shows(function(point), found[0], found[1] + floor):
                        return k
        raise Undecided("part of the formula shows at none of the points that were tried")

    chosen = {
        first(altered, lambda new, old, least: abs(new - old) > least)
        for altered in _with_one_part_doubled(formula, is_whole=True)
    }
    positives = {v: sympy.Dummy(positive=True) for v in variables_of(formula) if positive}
    for switch in filter(variables_of, switches(formula)):
        for side in (switch, -switch):
            if not side.xreplace(positives).is_nonpositive:
                chosen.add(first(side, lambda height, *_: height > 0))
    return [points[k] for k in sorted(chosen)]


def _with_one_part_doubled(node: sympy.Expr, is_whole: bool = False) -> Iterator[sympy.Expr]:
    """Copies of the node, in each of which one term, argument or branch has another value."""

    def doubled(part: sympy.Expr) -> sympy.Expr:
        return sympy.Mul(2, part, evaluate=False)

    if node.is_Atom or not variables_of(node) or node.func in (sympy.sign, sympy.Heaviside):
        return
    if is_whole and not node.is_Add:
        yield doubled(node)
    for k, part in enumerate(node.args):
        if node.is_Piecewise:
            values = [part.expr + 1, *_with_one_part_doubled(part.expr)]
            versions = [(value, part.cond) for value in values]
        else:
            versions = list(_with_one_part_doubled(part))
            # A factor shows where its product does, and the constant of the whole never matters.
            if not node.is_Mul and (variables_of(part) or (node.is_Add and not is_whole)):
                versions.append(doubled(part))
        for version in versions:
            yield node.func(*node.args[:k], version, *node.args[k + 1 :], evaluate=False)


def _irrational(value: float) -> sympy.Expr:
    return sympy.Float(value, 2 * DIGITS) * _IRRATIONAL


def _plane_points(expression: sympy.Basic, positive: bool) -> Iterator[dict[sympy.Symbol, Any]]:
    """Sample points (mu, sigma) for one weight."""
    for mean, scale in zip(_MEANS, _SCALES, strict=True):
        yield {MU: _irrational(abs(mean) if positive else mean), SIGMA: _irrational(scale)}
    means = _values_of(MU, expression, _MEANS, positive)
    scales = _values_of(SIGMA, expression, _SCALES, positive)
    yield from ({MU: mean, SIGMA: scale} for mean in means for scale in scales)


def _values_of(
    x: sympy.Symbol, expression: sympy.Basic, usual: list[float], positive: bool
) -> list[sympy.Expr]:
    """The usual values of x, and those at, between and beyond where the constants point."""
    if not expression.has(x):
        return [_irrational(_HELD)]
    others = dict.fromkeys(expression.free_symbols - {x}, sympy.Float(_HELD, 30))
    parts = (part.xreplace(others) for part in (expression, *switches(expression)))
    marks = sorted({mark for part in parts for mark in landmarks(part, x)})[:_MOST_LANDMARKS]
    between = [a + 0.47 * (b - a) for a, b in itertools.pairwise(marks)]
    beside = [mark + side * (0.013 + abs(mark) / 997) for mark in marks for side in (1, -1)]
    # A constant c may be a threshold, a rate or a curvature, which act at c, 1/c and its root.
    sizes = [abs(math.log(abs(r.p)) - math.log(r.q)) for r in expression.atoms(sympy.Rational) if r]
    reach = min(max(sizes, default=0), 300)
    powers = (1, -1, 0.5, -0.5) if reach > 3 else ()
    ends = [k * _UNROUND * math.exp(power * reach) for power in powers for k in (1.7, -1.7, 0.6)]
    found = [*usual, _HELD, *between, *beside, *marks, *ends]
    values = [_irrational(value) for value in dict.fromkeys(found) if math.isfinite(value)]
    if expression.has(sympy.Eq, sympy.Ne):
        values += [rational(mark) for mark in marks]
    if positive or x.is_positive:
        values = [abs(value) for value in values]
    return [value for value in values if not value.is_zero]


def _block_points(
    expression: sympy.Basic, variables: list[sympy.Symbol], positive: bool
) -> Iterator[dict[sympy.Symbol, Any]]:
    """Seeded random sample points for a block, and then points along each of its axes."""
    draw, correlations = random.Random(0), blocks.off_diagonal(expression)
    for spread in (0.5,) * 8 + (2, 4, 8) * 6:
        point = {v: 2 ** draw.uniform(-spread, spread) for v in variables}
        smallest = min(point.values())
        for variable in variables:
            if variable in correlations:  # small enough for Sigma to stay positive definite
                point[variable] = draw.uniform(-1, 1) * smallest**2 / len(variables)
            elif not (positive or variable.is_positive):
                point[variable] *= draw.choice((1, -1))
        yield {variable: _irrational(value) for variable, value in point.items()}
    held = {v: sympy.S.Zero if v in correlations else _irrational(_HELD) for v in variables}
    for x in (v for v in variables if v not in correlations):
        yield from (held | {x: value} for value in _values_of(x, expression, [], positive))


def branch_probes(
    expression: sympy.Basic, positive: bool
) -> Iterator[dict[sympy.Symbol, sympy.Expr]]:
    """Points on either side of each switch, or else at the nearest approach to its other side.

    They reach branches that are rarely taken. Free bits differs from a KL only close to the prior,
    where no fixed grid would look.
    """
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
        crossing = _pattern_search(lambda p, f=value, s=side: s * f(*place(p)), start)  # type: ignore[misc]
        for position in (start, crossing):
            yield dict(zip(variables, map(rational, place(position)), strict=True))


def _pattern_search(height: Callable[[list[float]], float], position: list[float]) -> list[float]:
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
