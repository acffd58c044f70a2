"""Decimals as exact numbers, so that 0.1 and 1/10 are one formula."""

import math
from fractions import Fraction

import sympy

from priorwise.errors import ObjectiveError

_FULL_PRECISION = 10**14  # a decimal this long is a rounded float, not something a person typed
_SIMPLE_DENOMINATOR = 10**4
_LONG = 10**9


def rational(decimal: str | float) -> sympy.Rational:
    """The decimal as a fraction. A float's rendering of a simple one, like 1/3, is that one."""
    value = Fraction(decimal if isinstance(decimal, str) else repr(float(decimal)))
    if value.denominator > _FULL_PRECISION and abs(value) < _FULL_PRECISION:
        simple = value.limit_denominator(_SIMPLE_DENOMINATOR)
        if simple and float(simple) == float(value):
            value = simple
    return sympy.Rational(value.numerator, value.denominator)


def without_floats(expression: sympy.Expr) -> sympy.Expr:
    return expression.xreplace({f: rational(float(f)) for f in expression.atoms(sympy.Float)})


def looks_rounded(expression: sympy.Expr) -> bool:
    """Whether it holds a number with so many digits that it stands for some other number."""
    return any(min(abs(r.p), r.q) > _LONG for r in expression.atoms(sympy.Rational))


def fixed_scale(sigma: float) -> sympy.Rational:
    try:
        usable = not isinstance(sigma, str | bytes) and 0 < float(sigma) < math.inf
    except (TypeError, ValueError):
        usable = False
    if not usable:
        raise ObjectiveError(
            f"A fixed sigma must be a positive number, not {sigma!r}. "
            "For no spread at all, use the dirac family."
        )
    return rational(sigma)
