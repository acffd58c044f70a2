"""What a formula may contain: the functions that it may call, and the limits on its size.

The limits are checked before SymPy is asked to build anything large, such as 9**9**9. A check
raises ValueError, which the parser turns into an error that points into the text.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import sympy
from sympy.logic.boolalg import Boolean

from priorwise.calculus.formula.symbols import euclidean

MAX_LENGTH = 20_000  # characters
MAX_DEPTH = 40
MAX_EXPONENT = 100
MAX_DIGITS = 300
MAX_INDEX = 9_999
MAX_SECONDS = 10.0
_LARGEST_LOG = MAX_DIGITS * math.log(10)
_EXPONENTIALS = (sympy.exp, sympy.sinh, sympy.cosh)
_TOO_LONG = f"a number may have at most {MAX_DIGITS} digits"
_MOST_ARGUMENTS = 64
_LARGEST_GAMMA = 160
_LARGEST_EXPANDED = 30  # SymPy expands special functions at whole numbers, into many digits


def checked_power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    """base**exponent, or ValueError if that is past a limit."""
    _check_power(base, exponent)
    return base**exponent


def check_exponential(argument: sympy.Expr) -> None:
    """Checks the powers in exp(argument), since SymPy turns exp(n*log(x)) into x**n."""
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
    """The highest power to which a symbol is raised, with nested exponents multiplied."""
    if expression.is_Pow and expression.exp.is_number:
        return abs(complex(expression.exp)) * _degree(expression.base)
    if expression.is_Add or expression.is_Mul:
        return max(map(_degree, expression.args))
    return 1 if expression.free_symbols else 0


@dataclass(frozen=True)
class AllowedFunction:
    """A function that a formula may call: how to `build` it, and how many arguments it takes.

    `build` may raise ValueError.
    """

    build: Callable[..., sympy.Expr]
    fewest: int = 1
    most: int = 1
    takes_conditions: bool = False


def _piecewise(*arguments: sympy.Basic) -> sympy.Expr:
    """Builds piecewise(condition, value, ..., otherwise)."""
    conditions, values = arguments[:-1:2], (*arguments[1::2], arguments[-1])
    if (
        len(arguments) % 2 == 0
        or any(isinstance(c, sympy.Expr) or not isinstance(c, Boolean) for c in conditions)
        or not all(isinstance(value, sympy.Expr) for value in values)
    ):
        raise ValueError("give a comparison and its value, any more such pairs, then a last value")
    return sympy.Piecewise(*zip(values, (*conditions, True), strict=True))


def _is_large(x: sympy.Expr) -> bool:
    return bool(x.is_Rational and abs(x) > _LARGEST_EXPANDED)


def _gamma(x: sympy.Expr) -> sympy.Expr:
    if x.is_number and abs(complex(x)) > _LARGEST_GAMMA:
        raise ValueError(f"above {_LARGEST_GAMMA}, use loggamma")
    return sympy.gamma(x)


def loggamma(x: sympy.Expr) -> sympy.Expr:
    """SymPy's `loggamma`, left unevaluated at a large number."""
    return sympy.loggamma(x, evaluate=not _is_large(x))


def polygamma(order: sympy.Expr | int, x: sympy.Expr) -> sympy.Expr:
    """SymPy's `polygamma` of a small whole order, left unevaluated at a large number."""
    if order not in range(_LARGEST_EXPANDED + 1):
        raise ValueError(f"the order must be a whole number up to {_LARGEST_EXPANDED}")
    return sympy.polygamma(order, x, evaluate=not _is_large(x))


def _zeta(x: sympy.Expr) -> sympy.Expr:
    if not x.is_number or abs(complex(x)) > _LARGEST_GAMMA:
        raise ValueError(f"the argument must be a number up to {_LARGEST_GAMMA}")
    return sympy.zeta(x)


def _exp(x: sympy.Expr) -> sympy.Expr:
    check_exponential(x)
    return sympy.exp(x)


_PLAIN = (
    *(sympy.exp, sympy.log, sympy.sin, sympy.cos, sympy.tan, sympy.sinh, sympy.cosh, sympy.tanh),
    *(sympy.asinh, sympy.atan, sympy.sign, sympy.erf, sympy.erfc, sympy.Abs),
)
FUNCTIONS: dict[str, AllowedFunction] = {
    **{function.__name__.lower(): AllowedFunction(function) for function in _PLAIN},
    "exp": AllowedFunction(_exp),
    "sqrt": AllowedFunction(sympy.sqrt),
    "ln": AllowedFunction(sympy.log),
    "log1p": AllowedFunction(lambda x: sympy.log(1 + x)),
    "expm1": AllowedFunction(lambda x: _exp(x) - 1),
    "sigmoid": AllowedFunction(lambda x: 1 / (1 + _exp(-x))),
    "softplus": AllowedFunction(lambda x: sympy.log(1 + _exp(x))),
    "relu": AllowedFunction(lambda x: sympy.Max(x, 0)),
    "heaviside": AllowedFunction(sympy.Heaviside),
    "min": AllowedFunction(sympy.Min, 2, 8),
    "max": AllowedFunction(sympy.Max, 2, 8),
    "where": AllowedFunction(_piecewise, 3, 3, takes_conditions=True),
    "piecewise": AllowedFunction(_piecewise, 3, _MOST_ARGUMENTS + 1, takes_conditions=True),
    "gamma": AllowedFunction(_gamma),
    "loggamma": AllowedFunction(loggamma),
    "polygamma": AllowedFunction(polygamma, 2, 2),
    "zeta": AllowedFunction(_zeta),
    "E1": AllowedFunction(lambda x: sympy.expint(1, x)),
    "norm": AllowedFunction(lambda *entries: euclidean(entries), 1, _MOST_ARGUMENTS),
}
# SymPy's own spellings, so that its printed formulas can be pasted.
FUNCTIONS |= {name: FUNCTIONS[name.lower()] for name in ("Abs", "Min", "Max", "Heaviside")}
# NumPy's and torch's. Unless it is called, each of these is an ordinary name.
SPELLINGS: dict[str, AllowedFunction] = {
    "maximum": FUNCTIONS["max"],
    "minimum": FUNCTIONS["min"],
    "arctan": FUNCTIONS["atan"],
    "arcsinh": FUNCTIONS["asinh"],
    "lgamma": FUNCTIONS["loggamma"],
    "digamma": AllowedFunction(lambda x: polygamma(0, x)),
    "pow": AllowedFunction(checked_power, 2, 2),
    "square": AllowedFunction(lambda x: checked_power(x, sympy.Integer(2))),
    "log2": AllowedFunction(lambda x: sympy.log(x, 2)),
    "log10": AllowedFunction(lambda x: sympy.log(x, 10)),
    "logaddexp": AllowedFunction(lambda a, b: sympy.log(_exp(a) + _exp(b)), 2, 2),
    **dict.fromkeys(
        ("clip", "clamp"),
        AllowedFunction(lambda x, low, high: sympy.Min(sympy.Max(x, low), high), 3, 3),
    ),
}
NUMBERS: dict[str, sympy.Expr] = {"pi": sympy.pi, "EulerGamma": sympy.EulerGamma}
_WRITABLE = {
    *_PLAIN,
    *(sympy.Piecewise, sympy.Heaviside, sympy.gamma, sympy.loggamma, sympy.polygamma),
    *(sympy.zeta, sympy.expint),
}
GAMMAS = (sympy.gamma, sympy.loggamma, sympy.polygamma)
NON_REAL_ATOMS = (sympy.I, sympy.nan, sympy.zoo, sympy.oo, -sympy.oo)


def is_writable(expression: sympy.Expr) -> bool:
    """Whether the expression is real and uses only what a formula may."""
    if expression.has(*NON_REAL_ATOMS, sympy.CRootOf, sympy.Derivative):
        return False
    return all(call.func in _WRITABLE for call in expression.atoms(sympy.Function))


def is_complex(formula: sympy.Expr) -> bool:
    """Whether it holds i, or a root of a negative number, which SymPy leaves as it is."""
    roots = (power for power in formula.atoms(sympy.Pow) if power.exp.is_integer is False)
    return formula.has(sympy.I) or any(root.base.is_negative for root in roots)
