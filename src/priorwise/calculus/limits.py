"""Limits on a formula's size, checked before SymPy is asked to build anything large."""

import math

import sympy

MAX_DEPTH = 40
MAX_EXPONENT = 100
MAX_DIGITS = 300
MAX_INDEX = 9_999
MAX_SECONDS = 10.0
_LARGEST_LOG = MAX_DIGITS * math.log(10)
_EXPONENTIALS = (sympy.exp, sympy.sinh, sympy.cosh)
_TOO_LONG = f"a number may have at most {MAX_DIGITS} digits"


def power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    """Raises ValueError if it is past a limit."""
    _check_power(base, exponent)
    return base**exponent


def check_exponential(argument: sympy.Expr) -> None:
    """SymPy turns exp(n*log(x)) into x**n, which must not slip past the limits."""
    for term in sympy.Add.make_args(argument):
        for factor in sympy.Mul.make_args(term):
            if factor.func is sympy.log:
                _check_power(factor.args[0], term / factor)


def check_numbers(expression: sympy.Basic) -> None:
    """Raises ValueError if the newest node of an expression made a number too large."""
    for part in (expression, *expression.args):
        if part.is_Rational and _digits(part) > MAX_DIGITS:
            raise ValueError(_TOO_LONG)
        exponential = part.func in _EXPONENTIALS and part.is_number
        if exponential and abs(complex(part.args[0])) > _LARGEST_LOG:
            raise ValueError(_TOO_LONG)


def _check_power(base: sympy.Expr, exponent: sympy.Expr) -> None:
    number = exponent if exponent.is_number else exponent.as_coeff_Add()[0]
    size = abs(complex(number))
    if base.free_symbols and size * _degree(base) > MAX_EXPONENT:
        raise ValueError(f"an exponent may be at most {MAX_EXPONENT}, with nested ones multiplied")
    factor = base.as_independent(*base.free_symbols, as_Add=False)[0]
    if size * max(map(_digits, factor.atoms(sympy.Rational)), default=0.5) > MAX_DIGITS:
        raise ValueError(_TOO_LONG)


def _digits(number: sympy.Rational) -> float:
    return math.log10(max(abs(number.p), number.q))


def _degree(expression: sympy.Expr) -> float:
    if expression.is_Pow and expression.exp.is_number:
        return abs(complex(expression.exp)) * _degree(expression.base)
    if expression.is_Add or expression.is_Mul:
        return max(map(_degree, expression.args))
    return 1 if expression.free_symbols else 0
