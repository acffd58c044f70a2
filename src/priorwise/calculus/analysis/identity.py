"""Whether an expression is constant: refuted by values in many digits, or proved by algebra.

Every comparison of a penalty with a KL ends here. A few values refute most differences. What
survives is brought to a normal form, and if that does not prove it constant, it is sampled at many
more points and reported with its residual.
"""

import collections
import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.expectation import without_overflow
from priorwise.calculus.analysis.piecewise import KINKS, pieces, switches
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.analysis.signs import require, witness
from priorwise.calculus.formula import algebra, blocks
from priorwise.calculus.formula.algebra import looks_rounded, rational
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.evaluation import FAILURES, Point, precise, real_function
from priorwise.calculus.formula.symbols import MU, SIGMA, constants_of, variables_of

_DIGITS = 50
_ROUNDING = 1e-9  # the relative mismatch that long decimals may account for
_PROOF_SECONDS = 1.0
_FIRST_LOOK = 6  # points, which refute most candidates before any algebra is spent on them
_MEANS = (0.37, -0.83, 1.61, -2.9, 0.043, -0.011, 7.3, -19.0, 230.0, -4100.0)
_SCALES = (0.71, 0.23, 1.9, 0.017, 6.1, 47.0, 1.3e-4, 2300.0, 1.1e-8, 1.7e7)
_MOST_SWITCHES = 12
_MOST_STEPS = 150
_REACH = 25.0  # the search runs over logarithms and inverse hyperbolic sines, up to this size


class ConstantValue(NamedTuple):
    """The value of an expression that is constant, and how well that is established."""

    value: sympy.Expr
    residual: float | None = None  # None when it is proved


def constant_value(
    expression: sympy.Expr, positive: bool = False, beside: sympy.Expr | None = None
) -> ConstantValue | None:
    """The expression's value if it is the same at every mean and scale, and otherwise None.

    With `positive`, only positive means count. A mismatch that is mere rounding next to the
    terms of `beside` is forgiven, if long decimals can account for it.
    """
    variables = variables_of(expression)
    if not variables:
        return ConstantValue(expression)
    value, rest = sympy.expand_mul(expression).as_independent(*variables, as_Add=True)
    if rest == 0:
        return ConstantValue(value)
    tolerance = _ROUNDING if beside is not None and looks_rounded(rest + beside) else 0
    if _sampled(rest, positive, beside, _FIRST_LOOK)[1] > tolerance:
        return None
    with contextlib.suppress(Undecided):
        reduced = within(_PROOF_SECONDS, lambda: _reduced(rest, variables, positive))
        offset, rest = reduced.as_independent(*variables, as_Add=True)
        value += offset
    if rest == 0:
        return ConstantValue(value)
    level, mismatch = _sampled(rest, positive, beside)
    if mismatch > tolerance:
        return None
    for constant in constants_of(rest):  # only positive values were tried
        require(constant > 0)
    return ConstantValue(value + level, mismatch or 10.0**-_DIGITS)


def _sampled(
    expression: sympy.Expr, positive: bool, beside: sympy.Expr | None, most: int | None = None
) -> tuple[sympy.Expr, float]:
    """The expression's first value, and its largest relative departure from that.

    It tries at `most` so many points, and measures departures against the terms of `beside`.
    """
    first, second = precise(expression, _DIGITS, 1), precise(expression, _DIGITS, 2)
    magnitudes = [precise(term, _DIGITS) for term in sympy.Add.make_args(beside or sympy.S.One)]
    start, worst, usable = None, 0.0, 0
    for point in itertools.islice(_points(sympy.Tuple(expression, beside or 0), positive), most):
        try:
            a, b = first(point), second(point)
            if a.imag or a != a:
                continue
            if start is None:
                start = (a, b)
            change, again = a - start[0], b - start[1]
            usable += 1
            if abs(change - again) < 1e-9 * abs(change):  # both agree, so it is no rounding error
                magnitude = sum(abs(term(point)) for term in magnitudes) + abs(change)
                worst = max(worst, float(abs(change) / magnitude), 1e-300)
        except FAILURES:
            continue
        if worst > _ROUNDING:
            break
    if start is None and most:
        return sympy.S.Zero, 0.0
    if start is None or (usable < 5 and not (worst or most)):
        raise Undecided("the formula has too few real values")
    return sympy.Float(float(start[0])) if abs(start[0]) > 1e-30 else sympy.S.Zero, worst


def _points(expression: sympy.Basic, positive: bool) -> Iterator[Point]:
    """Means and scales of every size, then those around the places that the formula singles out."""
    values = {  # all different, or a - b would pass for 0
        constant: witness().get(constant, sympy.Rational(1009 + 331 * k * k, 1301 + 97 * k))
        for k, constant in enumerate(constants_of(expression))
    }
    variables = variables_of(expression)
    numeric = expression.xreplace(values)
    if set(variables) - {MU, SIGMA}:
        points = _block_points(expression, variables, positive)
    else:
        points = _plane_points(numeric, positive)
    return (values | point for point in itertools.chain(points, branch_probes(numeric, positive)))


def _plane_points(
    expression: sympy.Basic, positive: bool
) -> Iterator[dict[sympy.Symbol, sympy.Expr]]:
    """Sample points (mu, sigma) for one weight."""

    def point(mean: float, scale: float) -> dict[sympy.Symbol, sympy.Expr]:
        return {MU: rational(abs(mean) if positive else mean), SIGMA: rational(scale)}

    yield from map(point, _MEANS, _SCALES)
    means = [*_MEANS, *filter(None, _around(expression, MU))] if expression.has(MU) else [1]
    scales = [*_SCALES, *_around(expression, SIGMA)] if expression.has(SIGMA) else [1]
    yield from (point(mean, scale) for mean in means for scale in scales if scale > 0)


def _around(expression: sympy.Basic, x: sympy.Symbol) -> list[float]:
    """Values of x between, beside and beyond the formula's landmarks and thresholds."""
    others = dict.fromkeys(expression.free_symbols - {x}, sympy.Rational(1, 64))
    parts = (expression, *switches(expression))
    marks = sorted({mark for part in parts for mark in landmarks(part.xreplace(others), x)})[:12]
    between = [a + 0.47 * (b - a) for a, b in itertools.pairwise(marks)]
    beyond = [mark + side * (0.013 + abs(mark) / 997) for mark in marks for side in (1, -1)]
    thresholds = {abs(r) for kink in expression.atoms(*KINKS) for r in kink.atoms(sympy.Rational)}
    far = [side * 1.7 * float(r) for r in sorted(thresholds)[-1:] for side in (1, -1)]
    tiny = [0.6 * mark for mark in marks if 0 < abs(mark) < 1e-8]
    return between + beyond + far + tiny + (marks if expression.has(sympy.Eq, sympy.Ne) else [])


def _block_points(
    expression: sympy.Basic, variables: list[sympy.Symbol], positive: bool
) -> Iterator[dict[sympy.Symbol, sympy.Expr]]:
    """Seeded random sample points for a block."""
    draw, correlations = random.Random(0), blocks.off_diagonal(expression)
    for spread in (0.5,) * 8 + (2, 4, 8) * 6:
        point = {v: 2 ** draw.uniform(-spread, spread) for v in variables}
        smallest = min(point.values())
        for variable in variables:
            if variable in correlations:  # small enough for Sigma to stay positive definite
                point[variable] = draw.uniform(-1, 1) * smallest**2 / len(variables)
            elif not (positive or variable.is_positive):
                point[variable] *= draw.choice((1, -1))
        yield {variable: rational(value) for variable, value in point.items()}


def _reduced(expression: sympy.Expr, variables: list[sympy.Symbol], positive: bool) -> sympy.Expr:
    """A normal form in which the usual identities have cancelled."""
    if positive and MU in variables:
        mu = sympy.Dummy(positive=True)
        return _reduced(expression.xreplace({MU: mu}), [mu, SIGMA], False).xreplace({mu: MU})
    expression = sympy.expand(without_overflow(expression))
    if expression.has(*KINKS) and variables in ([MU], [MU, SIGMA]):
        forms = {_normal_form(piece.formula, variables) for piece in pieces(expression, MU)}
        return forms.pop() if len(forms) == 1 else expression
    return _normal_form(expression, variables) if expression.has(*variables) else expression


def _normal_form(expression: sympy.Expr, variables: list[sympy.Symbol]) -> sympy.Expr:
    """Collects the terms by the calls in them, and writes trigonometry as exponentials."""
    if expression.has(sympy.Piecewise):  # SymPy's algebra would rewrite its conditions
        return expression
    coefficients = collections.defaultdict(list)
    for term in sympy.Add.make_args(
        sympy.expand(expression.replace(sympy.erfc, lambda u: 1 - sympy.erf(u)))
    ):
        for part in sympy.Add.make_args(_with_canonical_arguments(term)):
            calls = [f for f in sympy.Mul.make_args(part) if f.atoms(sympy.Function)]
            coefficients[sympy.Mul(*calls)].append(part / sympy.Mul(*calls))
    form = sympy.Add(*(algebra.cancel(sympy.Add(*s)) * calls for calls, s in coefficients.items()))
    if form.has(*variables):
        trigonometric = [sympy.sin, sympy.cos, sympy.tan, sympy.sinh, sympy.cosh, sympy.tanh]
        form = sympy.expand(form.rewrite(trigonometric, sympy.exp))
    if form.has(*variables):
        constant, rest = form.as_independent(*variables, as_Add=True)
        form = constant + algebra.cancel(rest)
    return expression if form.has(sympy.I) else form


def _with_canonical_arguments(term: sympy.Expr) -> sympy.Expr:
    """The term with the arguments of its calls factored, so that equal calls look alike."""
    term = sympy.powsimp(sympy.factor_terms(term), combine="exp")
    term = term.replace(
        lambda n: n.is_Pow and not n.exp.is_Integer, lambda n: algebra.factor(n.base) ** n.exp
    )
    for function in (sympy.log, sympy.exp, sympy.erf, sympy.sin, sympy.cos):
        term = term.replace(function, lambda u, f=function: f(algebra.factor(u)))
    return sympy.expand_log(term)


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
