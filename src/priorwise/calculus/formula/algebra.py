"""Exact algebra on formulas: decimals as fractions, sums as terms, and safe simplification.

Every decimal becomes a fraction, so that 0.1 and 1/10 are one formula. SymPy's polynomial algebra
would then read exp(0.1234567*x) as a power of degree 1234567, so the calculus calls the `factor`,
`cancel` and `simplify` of this module in place of SymPy's.
"""

import collections
from collections.abc import Callable, Iterator
from fractions import Fraction

import sympy

_FULL_PRECISION = 10**14  # a decimal this long is a rounded float, not something a person typed
_SIMPLE_DENOMINATOR = 10**4
_LONG = 10**9
_HIGHEST_DEGREE = 40


def rational(decimal: str | float) -> sympy.Rational:
    """The decimal as a fraction. A float's rendering of a simple one, like 1/3, is that one."""
    value = Fraction(decimal if isinstance(decimal, str) else repr(float(decimal)))
    if value.denominator > _FULL_PRECISION and abs(value) < _FULL_PRECISION:
        simple = value.limit_denominator(_SIMPLE_DENOMINATOR)
        if simple and float(simple) == float(value):
            value = simple
    return sympy.Rational(value.numerator, value.denominator)


def without_floats(expression: sympy.Expr) -> sympy.Expr:
    """The expression with each float replaced by its `rational`."""
    return expression.xreplace({f: rational(float(f)) for f in expression.atoms(sympy.Float)})


def looks_rounded(expression: sympy.Expr) -> bool:
    """Whether it holds a number with so many digits that it stands for some other number."""
    return any(min(abs(r.p), r.q) > _LONG for r in expression.atoms(sympy.Rational))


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


def collect_terms(expression: sympy.Expr, *variables: sympy.Symbol) -> dict[sympy.Expr, sympy.Expr]:
    """Each distinct function of the variables, with its total coefficient."""
    coefficients = collections.defaultdict(list)
    for coefficient, term in terms(expression, *variables):
        coefficients[term].append(coefficient)
    return {term: sympy.Add(*summands) for term, summands in coefficients.items()}


def linear_parts(function: sympy.Expr, x: sympy.Symbol) -> list[sympy.Expr]:
    """The sums a + b*x within the function."""
    sums = sympy.ordered(function.atoms(sympy.Add))
    return [s for s in sums if s.has(x) and s.is_polynomial(x) and not s.diff(x).has(x)]


def is_natural_power(node: sympy.Expr) -> bool:
    """Whether it is u**n for n = 1, 2, ..., the only powers that are smooth wherever u is."""
    return bool(node.is_Pow and node.exp.is_Integer and node.exp > 0)


def as_sides(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """(left, right) with expression = left - right, and its negative terms on the right."""
    summands = sympy.Add.make_args(expression)
    left = sympy.Add(*(term for term in summands if not term.could_extract_minus_sign()))
    return left, left - expression


def factor(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.factor, expression)


def cancel(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.cancel, expression)


def simplify(expression: sympy.Expr) -> sympy.Expr:
    return _guarded(sympy.simplify, expression)


def _guarded(operation: Callable[[sympy.Expr], sympy.Expr], expression: sympy.Expr) -> sympy.Expr:
    """Applies the operation with the calls and powers that hold a long fraction masked."""
    masks = {
        node: sympy.Dummy(positive=node.is_positive, real=node.is_real)
        for node in expression.atoms(sympy.Function, sympy.Pow)
        if any(abs(number.p) > _HIGHEST_DEGREE for number in _exponents(node))
    }
    return operation(expression.xreplace(masks)).xreplace({v: k for k, v in masks.items()})


def _exponents(node: sympy.Expr) -> set[sympy.Rational]:
    """The numbers in a call or a power that SymPy might take for polynomial degrees."""
    if node.is_Pow:
        return set() if node.exp.is_Integer else node.exp.atoms(sympy.Rational)
    return set() if node.func is sympy.log else node.atoms(sympy.Rational)
