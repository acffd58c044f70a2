"""A formula with kinks and jumps, as smooth formulas on intervals.

A kink is a call such as abs, max or where. It takes one branch or another by the sign of its
switch: u for abs(u), and a - b for max(a, b). `pieces` cuts the line wherever a switch changes
sign, and `join_pieces` puts the pieces together again.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.signs import Sign, sign
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.deadline import Undecided

STEPS = (sympy.sign, sympy.Heaviside, sympy.Piecewise)
KINKS = (*STEPS, sympy.Abs, sympy.Min, sympy.Max)
_ZERO_AT_ZERO = (sympy.Abs, sympy.sign, sympy.sinh, sympy.tanh, sympy.asinh, sympy.atan, sympy.erf)


class Piece(NamedTuple):
    """A smooth formula, and the open interval on which it holds."""

    low: sympy.Expr
    high: sympy.Expr
    formula: sympy.Expr


def has_kinks(expression: sympy.Expr, x: sympy.Symbol) -> bool:
    return any(kink.has(x) for kink in expression.atoms(*KINKS))


def switches(expression: sympy.Basic) -> list[sympy.Expr]:
    """The expressions whose signs choose between the branches of its kinks."""
    found = {relation.lhs - relation.rhs for relation in expression.atoms(sympy.Rel)}
    found |= {kink.args[0] for kink in expression.atoms(sympy.Abs, sympy.sign, sympy.Heaviside)}
    for kink in expression.atoms(sympy.Min, sympy.Max):
        found |= {a - b for a, b in itertools.combinations(kink.args, 2)}
    return list(sympy.ordered(found))


def pieces(expression: sympy.Expr, x: sympy.Symbol) -> list[Piece]:
    """The smooth pieces of the expression along x, from left to right."""
    return by_interval(lambda decide: without_kinks(expression, decide, x), x)


def jump(left: Piece, right: Piece, x: sympy.Symbol, order: int) -> sympy.Expr:
    """By how much the derivative of this order jumps between two neighbouring pieces."""
    return (right.formula - left.formula).diff(x, order).xreplace({x: right.low})


def without_removable_kinks(expression: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """One smooth formula if its kinks cancel or are never reached, as in abs(x**2 + x + 1)."""
    if has_kinks(expression, x):
        with contextlib.suppress(Undecided):
            first, *others = (piece.formula for piece in pieces(expression, x))
            if all(sympy.expand(_with_logs_split(other - first)) == 0 for other in others):
                return first
    return expression


def _with_logs_split(expression: sympy.Expr) -> sympy.Expr:
    """Rewrites logarithms so that log(1 + exp(-x)) can cancel against log(1 + exp(x)) - x."""
    return expression.replace(sympy.log, lambda u: sympy.log(sympy.together(u)))


def without_kinks(node: sympy.Basic, decide: Sign, *variables: sympy.Symbol) -> sympy.Basic:
    """The branch of every kink in these variables that is taken when signs are as `decide` says."""
    if node.is_Atom or not node.has(*variables):
        return node
    if node.func is sympy.Piecewise:
        cases = []
        for value, condition in node.args:
            holds = without_kinks(condition, decide, *variables)
            if holds is not sympy.false:
                cases.append((without_kinks(value, decide, *variables), holds))
            if holds is sympy.true:
                break
        return sympy.Piecewise(*cases)
    parts = [without_kinks(argument, decide, *variables) for argument in node.args]
    if node.is_Relational:
        return node.func(decide(parts[0] - parts[1]), 0)
    if node.func is sympy.Abs:
        return decide(parts[0]) * parts[0]
    if node.func in (sympy.sign, sympy.Heaviside):
        return node.func(decide(parts[0]))
    if node.func in (sympy.Min, sympy.Max):
        wanted = 1 if node.func is sympy.Max else -1
        return functools.reduce(lambda a, b: a if decide(a - b) == wanted else b, parts)
    return node if parts == list(node.args) else node.func(*parts)


class _Cut(Exception):
    """Raised when a switch changes sign inside the interval, at `points`."""

    def __init__(self, points: list[sympy.Expr]) -> None:
        self.points = points


def by_interval(compute: Callable[[Sign], sympy.Expr], x: sympy.Symbol) -> list[Piece]:
    """Runs `compute` on each interval of x over which the signs that it asks for stay the same."""
    low = sympy.S.Zero if x.is_positive else -sympy.oo
    merged: list[Piece] = []
    for piece in _on_interval(compute, x, low, sympy.oo):
        if merged and merged[-1].formula == piece.formula:
            piece = piece._replace(low=merged.pop().low)
        merged.append(piece)
    return merged


def _on_interval(
    compute: Callable[[Sign], sympy.Expr], x: sympy.Symbol, low: sympy.Expr, high: sympy.Expr
) -> list[Piece]:
    """Tries the interval whole, and starts again on its parts if a switch changes sign in it."""

    def decide(switch: sympy.Expr) -> int:
        cuts = [c for c in zeros_and_poles(switch, x) if _is_before(low, c) and _is_before(c, high)]
        if cuts:
            raise _Cut(cuts)
        return sign(switch.xreplace({x: interior_point(low, high)}))

    try:
        return [Piece(low, high, compute(decide))]
    except _Cut as cut:
        ends = itertools.pairwise([low, *in_order(cut.points), high])
        return [piece for a, b in ends for piece in _on_interval(compute, x, a, b)]


def interior_point(low: sympy.Expr, high: sympy.Expr) -> sympy.Expr:
    """A point strictly between two ends, which may be infinite."""
    if low.is_infinite:
        return sympy.Rational(3, 7) if high.is_infinite else high - 1
    return low + 1 if high.is_infinite else (low + high) / 2


def _is_before(a: sympy.Expr, b: sympy.Expr) -> bool:
    return a == -sympy.oo or b == sympy.oo or sign(b - a) > 0


def in_order(points: Iterable[sympy.Expr]) -> list[sympy.Expr]:
    """Distinct points, from left to right."""

    def compare(a: sympy.Expr, b: sympy.Expr) -> int:
        return sign(a - b)

    ordered = sorted(sympy.ordered(set(points)), key=functools.cmp_to_key(compare))
    return [p for i, p in enumerate(ordered) if i == 0 or sign(p - ordered[i - 1])]


def zeros_and_poles(expression: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    """Finitely many real points, among them every zero, pole and change of sign."""
    if not expression.has(x) or expression.is_positive or expression.is_negative:
        return []
    if expression.is_Mul:
        return [point for factor in expression.args for point in zeros_and_poles(factor, x)]
    if expression.is_Pow or expression.func in _ZERO_AT_ZERO:
        return zeros_and_poles(expression.args[0], x)
    if expression.func is sympy.expint:
        return zeros_and_poles(expression.args[1], x)
    if expression.func is sympy.log:
        return zeros_and_poles(expression.args[0], x) + zeros_and_poles(expression.args[0] - 1, x)
    if expression.is_polynomial(x):
        return _real_roots(sympy.Poly(expression, x))
    if has_kinks(expression, x):
        parts = pieces(expression, x)
        cuts = [part.low for part in parts[1:]]
        return cuts + [point for part in parts for point in zeros_and_poles(part.formula, x)]
    if expression.is_rational_function(x):
        return [c for part in expression.as_numer_denom() for c in zeros_and_poles(part, x)]
    if sign_of_range(expression, x):
        return []
    return _by_inverse(expression, x)


def _by_inverse(expression: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    """The zeros of a + b*f(u), for an exponential, a logarithm or a power f."""
    offset, varying = expression.as_independent(x, as_Add=True)
    factor, call = varying.as_independent(x, as_Add=False)
    level = -offset / factor
    if call.func is sympy.exp:
        return zeros_and_poles(call.args[0] - sympy.log(level), x) if sign(level) > 0 else []
    if call.func is sympy.log:
        u = call.args[0]
        return zeros_and_poles(u, x) + zeros_and_poles(u - sympy.exp(level), x)
    if call.is_Pow and not call.exp.has(x) and level != 0:
        root = abs(level) ** (1 / call.exp)
        return [c for shift in (-root, 0, root) for c in zeros_and_poles(call.base - shift, x)]
    raise Undecided(f"the zeros of {expression} are unknown")


def _real_roots(polynomial: sympy.Poly) -> list[sympy.Expr]:
    match polynomial.all_coeffs():
        case [_]:
            return []
        case [a, b]:
            return [algebra.cancel(-b / a)]
        case [a, b, c]:
            discriminant = sympy.factor_terms(sympy.expand((b**2 - 4 * a * c) / (4 * a**2)))
            if sign(discriminant) < 0:
                return []
            return [-b / (2 * a) + s * sympy.sqrt(discriminant) for s in (-1, 1)]
    if polynomial.domain.is_ZZ or polynomial.domain.is_QQ:
        return list(polynomial.real_roots())
    raise Undecided(f"the roots of {polynomial.as_expr()} are unknown")


def sign_of_range(expression: sympy.Expr, x: sympy.Symbol) -> int:
    """The sign that the expression keeps however its sines and cosines in x swing, or 0."""
    sinusoids = [call for call in expression.atoms(sympy.sin, sympy.cos) if call.has(x)]
    if not sinusoids or expression.free_symbols != {x}:
        return 0
    bounds = expression.xreplace(dict.fromkeys(sinusoids, sympy.AccumBounds(-1, 1)))
    if not isinstance(bounds, sympy.AccumBounds) or bounds.has(x, sympy.oo, -sympy.oo):
        return 0
    if bounds.min.is_positive:
        return 1
    return -1 if bounds.max.is_negative else 0


def join_pieces(parts: list[Piece], x: sympy.Symbol) -> sympy.Expr:
    """One formula for all the pieces, with `abs` where a single kink allows it."""
    if len(parts) == 1:
        return parts[0].formula
    summands = [sympy.Add.make_args(sympy.expand_mul(part.formula)) for part in parts]
    if shared := {term for term in summands[0] if term != 0}.intersection(*summands):
        unshared = [
            p._replace(formula=sympy.Add(*set(s) - shared))
            for p, s in zip(parts, summands, strict=True)
        ]
        return sympy.Add(*shared) + join_pieces(unshared, x)
    if all(part.formula.is_polynomial(x) for part in parts):
        # The mean of the outer pieces, plus sign(x - a) times half the change at each cut a.
        total = sympy.expand((parts[0].formula + parts[-1].formula) / 2)
        for left, right in itertools.pairwise(parts):
            y = sympy.Dummy(real=True)
            half_jump = ((right.formula - left.formula) / 2).xreplace({x: y + right.low})
            for (k,), c in sympy.Poly(half_jump, y).terms():
                shifted = x - right.low
                total += c * (shifted ** (k - 1) * abs(shifted) if k else sympy.sign(shifted))
        if len(total.atoms(*KINKS)) <= 1 or sympy.degree(half_jump, y) <= 1:
            return total
    if len(parts) == 2:  # perhaps mirror images of each other
        centre = parts[0].high
        if sympy.expand(parts[0].formula - parts[1].formula.xreplace({x: 2 * centre - x})) == 0:
            return parts[1].formula.xreplace({x: centre + abs(x - centre)})
    cases = [(part.formula, x < part.high) for part in parts[:-1]]
    return sympy.Piecewise(*cases, (parts[-1].formula, True))
