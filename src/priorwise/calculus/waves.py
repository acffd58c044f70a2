"""Exponential polynomials: the functions on which smoothing and its inverse act exactly."""

import collections
import functools
from collections.abc import Iterator
from typing import NamedTuple

import sympy

from priorwise.calculus import algebra
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import THETA, indices, variables_of

Y = sympy.Dummy("y", real=True)
_0, _1 = sympy.S.Zero, sympy.S.One
_MOST_WAVES = 400


class Wave(NamedTuple):
    """Y**power * exp(rate) * cos(phase) * edge.

    `rate` is at most quadratic in Y, `phase` is linear, and `edge` is 1, an erf or a sign.
    """

    power: int = 0
    rate: sympy.Expr = _0
    phase: sympy.Expr = _0
    edge: sympy.Expr = _1


Waves = dict[Wave, sympy.Expr]


def terms(expression: sympy.Expr, *variables: sympy.Symbol) -> Iterator[tuple[sympy.Expr, ...]]:
    """(coefficient, function) pairs that add up to the expression, without expanding powers."""
    for term in sympy.Add.make_args(expression) if expression != 0 else ():
        coefficient, function = term.as_independent(*variables, as_Add=False)
        if function.func is sympy.log:
            function = sympy.expand_log(function, deep=False)
        if function.is_Add or function.as_independent(*variables, as_Add=False)[0] != 1:
            yield from ((coefficient * c, f) for c, f in terms(function, *variables))
        else:
            yield coefficient, function


def gathered(expression: sympy.Expr, *variables: sympy.Symbol) -> dict[sympy.Expr, sympy.Expr]:
    """Each distinct function of the variables, with its total coefficient."""
    sizes = collections.defaultdict(list)
    for size, term in terms(expression, *variables):
        sizes[term].append(size)
    return {term: sympy.Add(*summands) for term, summands in sizes.items()}


def tidy(log_prior: sympy.Expr) -> sympy.Expr:
    """With like terms gathered, and the polynomial part expanded where that is shorter."""
    sizes: dict[sympy.Expr, list[sympy.Expr]] = {}
    for summand in sympy.Add.make_args(log_prior):
        for size, term in terms(summand, *(variables_of(summand) or [THETA])):
            sizes.setdefault(term, []).append(size)
    parts = [sympy.expand(sympy.Add(*summed)) * term for term, summed in sizes.items()]
    polynomial = sympy.Add(*(part for part in parts if part.is_polynomial()))
    others = sympy.Add(*(part for part in parts if not part.is_polynomial()))
    if len(polynomial.args) > 1 and not indices(polynomial):
        polynomial = min(polynomial, sympy.expand(polynomial), key=sympy.count_ops)
    return polynomial + others


def linear_parts(function: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    """The sums a + b*x within the function."""
    sums = sympy.ordered(function.atoms(sympy.Add))
    return [s for s in sums if s.has(x) and s.is_polynomial(x) and not s.diff(x).has(x)]


def centre(function: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """The c for which the function is best written in x - c, so that nothing cancels."""
    lines = linear_parts(function, x)
    if len(lines) != 1 or function.xreplace({lines[0]: Y}).has(x):
        return _0
    slope = lines[0].diff(x)
    # Dividing by another weight would turn a polynomial in it into a fraction.
    return _0 if indices(slope) else algebra.cancel(-lines[0].xreplace({x: 0}) / slope)


def coefficients(polynomial: sympy.Expr, degree: int) -> list[sympy.Expr]:
    """From the constant upwards, for a polynomial in Y of at most this degree."""
    if not polynomial.is_polynomial(Y):
        raise Undecided("not an exponential polynomial")
    found = []
    for k in range(degree + 1):
        found.append(polynomial.xreplace({Y: _0}))
        polynomial = polynomial.diff(Y) / (k + 1)
    if sympy.expand(polynomial) != 0:
        raise Undecided("not an exponential polynomial")
    return found


def decompose(node: sympy.Expr) -> Waves:
    """The expression as a sum of waves in Y, or Undecided."""
    if not node.has(Y):
        return {Wave(): node}
    if node == Y:
        return {Wave(power=1): _1}
    if node.is_Add:
        return _collected(pair for term in node.args for pair in decompose(term).items())
    if node.is_Mul:
        return functools.reduce(_product, map(decompose, node.args))
    if node.is_Pow and node.exp.is_Integer and node.exp > 0:
        return functools.reduce(_product, [decompose(node.base)] * int(node.exp))
    if node.is_Pow and node.base.is_positive and not node.base.has(Y):
        return _exponential(node.exp * sympy.log(node.base))
    argument = node.args[0]
    if node.func is sympy.exp:
        return _exponential(argument)
    if node.func in (sympy.sinh, sympy.cosh):
        odd = -1 if node.func is sympy.sinh else 1
        return decompose((sympy.exp(argument) + odd * sympy.exp(-argument)) / 2)
    if node.func in (sympy.sin, sympy.cos, sympy.erf, sympy.erfc):
        shift, slope = coefficients(argument, 1)
        line = slope * Y + shift
        if node.func is sympy.erf:
            return {Wave(edge=sympy.erf(line, evaluate=False)): _1}
        if node.func is sympy.erfc:
            return {Wave(): _1, Wave(edge=sympy.erf(line, evaluate=False)): -_1}
        return dict([_turned(Wave(), line - (sympy.pi / 2 if node.func is sympy.sin else 0), _1)])
    raise Undecided("not an exponential polynomial")


def _exponential(argument: sympy.Expr) -> Waves:
    c, b, a = coefficients(argument, 2)
    return {Wave(rate=a * Y**2 + b * Y + c): _1}


def _turned(wave: Wave, phase: sympy.Expr, size: sympy.Expr) -> tuple[Wave, sympy.Expr]:
    if not phase.has(Y):
        return wave, size * sympy.cos(phase)
    backwards = phase.diff(Y).could_extract_minus_sign()
    return wave._replace(phase=-phase if backwards else phase), size


def _product(left: Waves, right: Waves) -> Waves:
    pairs = []
    for a, p in left.items():
        for b, q in right.items():
            if a.edge != 1 and b.edge != 1:
                raise Undecided("a product of error functions")
            wave = Wave(a.power + b.power, a.rate + b.rate, edge=a.edge * b.edge)
            if a.phase == 0 or b.phase == 0:
                pairs.append((wave._replace(phase=a.phase + b.phase), p * q))
            else:
                pairs += [_turned(wave, a.phase + s * b.phase, p * q / 2) for s in (1, -1)]
    return _collected(iter(pairs))


def _collected(pairs: Iterator[tuple[Wave, sympy.Expr]]) -> Waves:
    sums = collections.defaultdict(list)
    for wave, size in pairs:
        sums[wave].append(size)
    if len(sums) > _MOST_WAVES:
        raise Undecided("too many terms")
    return {wave: total for wave, sizes in sums.items() if (total := sympy.Add(*sizes)) != 0}
