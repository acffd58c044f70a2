"""Whether exp(f) has a finite integral over one variable.

It can diverge only at infinity or at a singular point of f. A substitution moves each such place to
X = infinity, where the comparison test decides: the integral of exp(g(X)) converges if g(X) /
log(X) tends to less than -1, and diverges if it tends to more.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator

import sympy

from priorwise.calculus.analysis.asymptotics import LOGARITHM, Asymptotics, X, limit
from priorwise.calculus.analysis.piecewise import (
    in_order,
    interior_point,
    sign_of_range,
    zeros_and_poles,
)
from priorwise.calculus.analysis.signs import sign, witness
from priorwise.calculus.formula.algebra import is_natural_power, terms
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import FAILURES, precise, real_function
from priorwise.calculus.formula.grammar import GAMMAS

_BOUNDED = (sympy.sin, sympy.cos, sympy.tanh, sympy.erf, sympy.atan, sympy.sign)


def is_bounded(term: sympy.Expr, weights: list[sympy.Symbol]) -> bool:
    """Whether the term is evidently bounded as the weights range over all real values."""
    if term.is_Mul or term.is_Add or term.func is sympy.Abs:
        return all(is_bounded(part, weights) for part in term.args)
    if term.is_Pow and term.exp.is_positive and term.exp.is_number:
        return is_bounded(term.base, weights)
    decays = term.func is sympy.exp and term.args[0].is_nonpositive
    return bool(decays) or term.func in _BOUNDED or not term.has(*weights)


def singular_points(expression: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    """The real points at which the formula may be infinite or stop being real."""
    points = []
    for node in expression.atoms(sympy.Pow, sympy.Function):
        if not node.has(x):
            continue
        if node.is_Pow and not is_natural_power(node):
            if not (node.base.is_nonnegative and node.exp.is_positive):
                points += zeros_and_poles(node.base, x)
        elif node.func in (sympy.log, sympy.expint):
            points += zeros_and_poles(node.args[-1], x)
        elif node.func is sympy.tan or (node.func in GAMMAS and not node.args[-1].is_positive):
            raise Undecided(f"{node.func.__name__} has poles without end")
    return in_order(points)


def intervals(expression: sympy.Expr, x: sympy.Symbol) -> list[tuple[sympy.Expr, sympy.Expr, bool]]:
    """The intervals between singular points, each with whether the formula is real on it."""
    low = sympy.S.Zero if x.is_positive else -sympy.oo
    points = [p for p in singular_points(expression, x) if low != 0 or sign(p) > 0]
    ends = itertools.pairwise([low, *points, sympy.oo])
    return [(a, b, _is_real(expression.xreplace({x: interior_point(a, b)}))) for a, b in ends]


def _is_real(value: sympy.Expr) -> bool:
    point = {symbol: witness().get(symbol, 1) for symbol in value.free_symbols}
    try:
        return not precise(value)(point).imag
    except FAILURES:
        return True


def paths_to_ends(low: sympy.Expr, high: sympy.Expr) -> Iterator[tuple[sympy.Expr, sympy.Expr]]:
    """Substitutions x(X) that tend to each end of an interval, each with log |dx/dX|."""
    for end, inward in ((low, 1), (high, -1)):
        if end.is_infinite:
            yield -inward * X, sympy.S.Zero
        else:
            yield end + inward / X, -2 * sympy.log(X)


def is_integrable(log_density: sympy.Expr, x: sympy.Symbol) -> bool:
    """Whether exp(log_density) has a finite integral over the points where it is real."""
    try:
        parts = intervals(log_density, x)
    except Undecided:
        # A bounded factor of the density, such as 1 + cos(x), may vanish as often as it likes.
        summands = list(terms(log_density, x))
        rest = [c * f for c, f in summands if not (c.is_positive and _is_log_of_bounded(f, x))]
        if len(rest) < len(summands) and is_integrable(sympy.Add(*rest), x):
            return True
        if not x.is_positive and not all(converges(log_density.subs(x, s * X)) for s in (1, -1)):
            return False
        raise
    paths = [path for low, high, real in parts if real for path in paths_to_ends(low, high)]
    doubt = None
    for path, log_jacobian in paths:
        try:
            if not converges(log_density.xreplace({x: path}) + log_jacobian):
                return False
        except Undecided as error:
            doubt = error
    if doubt:
        raise doubt
    return bool(paths)


def _is_log_of_bounded(term: sympy.Expr, x: sympy.Symbol) -> bool:
    return term.func is sympy.log and is_bounded(term.args[0], [x])


def converges(exponent: sympy.Expr) -> bool:
    """Whether the integral of exp(exponent) converges as X tends to infinity."""
    asymptotics = Asymptotics()
    parts = terms(asymptotics.beyond_kinks(exponent), X)
    parts = (part for part in parts if not _tends_to_zero(part[1], asymptotics))
    exponent = sympy.Add(*(c * _simplified_log(term, asymptotics) for c, term in parts))
    try:
        lead = asymptotics.leading(exponent)
    except Undecided:
        return _converges_by_limits(exponent)
    order = asymptotics.compare(lead, LOGARITHM)
    if order < 0:
        return False
    margin = lead.coefficient + (1 if order == 0 else 0)
    if margin.has(X):
        return _stays_negative(margin)
    if side := sign(margin, prefer=-1):
        return side < 0
    return _converges_by_limits(exponent)


def _tends_to_zero(term: sympy.Expr, asymptotics: Asymptotics) -> bool:
    try:
        return asymptotics.compare(asymptotics.leading(term)) < 0
    except Undecided:
        return False


def _simplified_log(term: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """A logarithm up to a bounded error, so that it can cancel against the other terms."""
    if term.func is sympy.log:
        with contextlib.suppress(Undecided):
            lead = asymptotics.leading(term.args[0])
            if asymptotics.sign(lead) > 0 and not lead.powers[2]:
                a, b, _ = lead.powers
                return lead.rate + a * sympy.log(X) + b * sympy.log(sympy.log(X))
    return term


def _stays_negative(oscillation: sympy.Expr) -> bool:
    """Whether a bounded oscillation stays below 0, rather than coming back above it for ever."""
    coefficient, oscillation = oscillation.as_independent(X, as_Add=False)
    oscillation *= sign(coefficient, prefer=-1)
    if side := sign_of_range(oscillation, X):
        return side < 0
    sinusoids = oscillation.atoms(sympy.sin, sympy.cos)
    # Sinusoids of constant frequency come back to every value that they take.
    if oscillation.free_symbols == {X} and not any(s.args[0].diff(X).has(X) for s in sinusoids):
        value = real_function(oscillation, X)
        if any(value(math.exp(k / 20)) > 1e-9 for k in range(300)):
            return False
    raise Undecided("the tail oscillates")


def _converges_by_limits(exponent: sympy.Expr) -> bool:
    """The comparison test against 1/X, and then against 1/(X log X), by SymPy's limits."""
    if any(call.has(X) for call in exponent.atoms(sympy.sin, sympy.cos, sympy.tan)):
        raise Undecided("the tail oscillates")
    for reference in (sympy.log(X), sympy.log(sympy.log(X))):
        margin = limit(exponent / reference) + 1
        if side := sign(margin, prefer=-1):
            return side < 0
        exponent += reference
    if limit(exponent).is_finite:
        return False
    raise Undecided("the tail is on the edge of integrability")
