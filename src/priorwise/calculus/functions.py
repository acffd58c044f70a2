"""The functions that a formula may call."""

from collections.abc import Callable
from dataclasses import dataclass

import sympy
from sympy.logic.boolalg import Boolean

from priorwise.calculus import limits
from priorwise.calculus.symbols import euclidean

_MANY = 64
_LARGEST_GAMMA = 160
_LARGEST_EXPANDED = 30  # SymPy expands special functions at whole numbers, into many digits


@dataclass(frozen=True)
class Function:
    """How to build a call, and how many arguments it takes. `build` may raise ValueError."""

    build: Callable[..., sympy.Expr]
    fewest: int = 1
    most: int = 1
    takes_conditions: bool = False


def _piecewise(*arguments: sympy.Basic) -> sympy.Expr:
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
    return sympy.loggamma(x, evaluate=not _is_large(x))


def polygamma(order: sympy.Expr | int, x: sympy.Expr) -> sympy.Expr:
    if order not in range(_LARGEST_EXPANDED + 1):
        raise ValueError(f"the order must be a whole number up to {_LARGEST_EXPANDED}")
    return sympy.polygamma(order, x, evaluate=not _is_large(x))


def _zeta(x: sympy.Expr) -> sympy.Expr:
    if not x.is_number or abs(complex(x)) > _LARGEST_GAMMA:
        raise ValueError(f"the argument must be a number up to {_LARGEST_GAMMA}")
    return sympy.zeta(x)


def _exp(x: sympy.Expr) -> sympy.Expr:
    limits.check_exponential(x)
    return sympy.exp(x)


_PLAIN = (
    *(sympy.exp, sympy.log, sympy.sin, sympy.cos, sympy.tan, sympy.sinh, sympy.cosh, sympy.tanh),
    *(sympy.asinh, sympy.atan, sympy.sign, sympy.erf, sympy.erfc, sympy.Abs),
)

FUNCTIONS: dict[str, Function] = {
    **{function.__name__.lower(): Function(function) for function in _PLAIN},
    "exp": Function(_exp),
    "sqrt": Function(sympy.sqrt),
    "ln": Function(sympy.log),
    "log1p": Function(lambda x: sympy.log(1 + x)),
    "expm1": Function(lambda x: _exp(x) - 1),
    "sigmoid": Function(lambda x: 1 / (1 + _exp(-x))),
    "softplus": Function(lambda x: sympy.log(1 + _exp(x))),
    "relu": Function(lambda x: sympy.Max(x, 0)),
    "heaviside": Function(sympy.Heaviside),
    "min": Function(sympy.Min, 2, 8),
    "max": Function(sympy.Max, 2, 8),
    "where": Function(_piecewise, 3, 3, takes_conditions=True),
    "piecewise": Function(_piecewise, 3, _MANY + 1, takes_conditions=True),
    "gamma": Function(_gamma),
    "loggamma": Function(loggamma),
    "polygamma": Function(polygamma, 2, 2),
    "zeta": Function(_zeta),
    "E1": Function(lambda x: sympy.expint(1, x)),
    "norm": Function(lambda *entries: euclidean(entries), 1, _MANY),
}
# SymPy's own spellings, so that its printed formulas can be pasted.
FUNCTIONS |= {name: FUNCTIONS[name.lower()] for name in ("Abs", "Min", "Max", "Heaviside")}
# NumPy's and torch's. Unless it is called, each of these is an ordinary name.
SPELLINGS: dict[str, Function] = {
    "maximum": FUNCTIONS["max"],
    "minimum": FUNCTIONS["min"],
    "arctan": FUNCTIONS["atan"],
    "arcsinh": FUNCTIONS["asinh"],
    "lgamma": FUNCTIONS["loggamma"],
    "digamma": Function(lambda x: polygamma(0, x)),
    "pow": Function(limits.power, 2, 2),
    "square": Function(lambda x: limits.power(x, sympy.Integer(2))),
    "log2": Function(lambda x: sympy.log(x, 2)),
    "log10": Function(lambda x: sympy.log(x, 10)),
    "logaddexp": Function(lambda a, b: sympy.log(_exp(a) + _exp(b)), 2, 2),
    **dict.fromkeys(
        ("clip", "clamp"), Function(lambda x, low, high: sympy.Min(sympy.Max(x, low), high), 3, 3)
    ),
}

NUMBERS: dict[str, sympy.Expr] = {"pi": sympy.pi, "EulerGamma": sympy.EulerGamma}

_WRITABLE = {
    *_PLAIN,
    *(sympy.Piecewise, sympy.Heaviside, sympy.gamma, sympy.loggamma, sympy.polygamma),
    *(sympy.zeta, sympy.expint),
}
GAMMAS = (sympy.gamma, sympy.loggamma, sympy.polygamma)
NOT_REAL = (sympy.I, sympy.nan, sympy.zoo, sympy.oo, -sympy.oo)


def is_writable(expression: sympy.Expr) -> bool:
    """Whether the expression is real and uses only what a formula may."""
    return not expression.has(*NOT_REAL, sympy.CRootOf, sympy.Derivative) and all(
        call.func in _WRITABLE for call in expression.atoms(sympy.Function)
    )


def is_complex(formula: sympy.Expr) -> bool:
    """Whether it holds i, or a root of a negative number, which SymPy leaves as it is."""
    roots = (power for power in formula.atoms(sympy.Pow) if power.exp.is_integer is False)
    return formula.has(sympy.I) or any(root.base.is_negative for root in roots)
