"""Numerical values of formulas: fast in floats, or in many digits with their error estimated.

A formula is compiled to nested closures, one for each node, so no code is generated or executed.
`real_function` serves quadrature and searches. `precise` and `significant` serve decisions, where a
value that is only rounding error must not pass for a real one.
"""

import functools
import math
import operator
import random
import threading
from collections.abc import Callable, Mapping
from typing import Any

import mpmath
import sympy

Point = Mapping[sympy.Symbol, Any]
# What evaluating a formula may raise where it has no value.
FAILURES = (ArithmeticError, ValueError, TypeError, mpmath.libmp.NoConvergence)
_Compiled = Callable[[Point], Any]
_HUGE = 2.0**300  # the exponential of anything larger would not fit in memory
_GUARD_DIGITS = 10
_SATURATING = {"log", "atan", "asinh"}  # safe at any size of argument
_TRIGONOMETRIC = ("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh")
# Operations that round nothing, and so serve floats and mpmath's numbers alike.
_EXACT: dict[Any, Callable[..., Any]] = {
    sympy.Abs: abs,
    sympy.Min: min,
    sympy.Max: max,
    sympy.sign: lambda x: signum(x),
    sympy.Heaviside: lambda x, half: half if x == 0 else int(x > 0),
    sympy.DiracDelta: lambda *_: 0,
    sympy.re: lambda x: x.real,
    sympy.im: lambda x: x.imag,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.And: lambda *parts: all(parts),
    sympy.Or: lambda *parts: any(parts),
    sympy.Not: operator.not_,
    sympy.ITE: lambda condition, this, that: this if condition else that,
}
_FLOAT: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("exp", "log", "erf", "erfc", *_TRIGONOMETRIC)},
    "Add": lambda *terms: _float_sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": math.pow,
    "loggamma": math.lgamma,
    "gamma": math.gamma,
}
_local = threading.local()


def mp_context(digits: int) -> Any:
    """This thread's mpmath at a given precision. The global one's is shared between threads."""
    if not hasattr(_local, "context"):
        _local.context = mpmath.MPContext()
    _local.context.dps = digits
    return _local.context


def _compile(
    node: sympy.Basic, number: Callable[[sympy.Expr], Any], function: Callable[[str], Any]
) -> _Compiled:
    """The node as a function of a point, given how to make a `number` and a named `function`."""
    if node.is_Symbol:
        return lambda point: point[node]
    if node.is_Atom or isinstance(node, sympy.CRootOf):
        value = number(node) if isinstance(node, sympy.Expr) else bool(node)
        return lambda _: value
    if node.func is sympy.Piecewise:
        cases = [[_compile(part, number, function) for part in case] for case in node.args]
        return lambda point: next((v(point) for v, holds in cases if holds(point)), math.nan)
    parts = [_compile(argument, number, function) for argument in node.args]
    apply = _EXACT.get(node.func) or function(node.func.__name__)
    return lambda point: apply(*[part(point) for part in parts])


def _many_digit_function(mp: Any, name: str) -> Callable[..., Any]:
    """The mpmath function of this name, which refuses arguments that would exhaust memory."""
    if name == "Add":
        return lambda *terms: mp.fsum(terms)
    if name == "Mul":
        return lambda *factors: mp.fprod(factors)
    apply = getattr(mp, "power" if name == "Pow" else name, None)

    def guarded(*arguments: Any) -> Any:
        if apply is None:
            raise ValueError(f"{name} has no numerical value")
        if name not in _SATURATING and abs(arguments[-1]) > _HUGE:
            if name == "exp" and mp.re(arguments[0]) < -_HUGE:
                return mp.zero
            raise OverflowError
        if name == "polygamma":
            return apply(int(arguments[0]), arguments[1])
        return apply(*(_balanced(mp, argument) for argument in arguments))

    return guarded


def _balanced(mp: Any, z: Any) -> Any:
    """The complex z with a negligible part enlarged, since mpmath may add its parts bit by bit."""
    if not (isinstance(z, mp.mpc) and z.real and z.imag):
        return z
    floor = mp.ldexp(1, max(mp.mag(z.real), mp.mag(z.imag)) - 3 * mp.prec)
    return mp.mpc(*(mp.sign(part) * max(abs(part), floor) for part in (z.real, z.imag)))


def _many_digit_number(mp: Any, number: Any) -> Any:
    if not isinstance(number, sympy.Basic):
        return mp.convert(number)
    if number.is_Rational:
        return mp.mpf(number.p) / number.q
    return mp.convert(number._to_mpmath(mp.prec))


def precise(expression: sympy.Expr, digits: int = 30, noise: int | None = None) -> _Compiled:
    """The expression as a many-digit function of a real or complex point.

    The function may raise any of FAILURES. With a seed for `noise`, every operation is perturbed in
    its last digits.
    """
    mp = mp_context(digits + _GUARD_DIGITS)
    jitter, unit = random.Random(noise), mp.mpf(10) ** -digits

    def function(name: str) -> Callable[..., Any]:
        apply = _many_digit_function(mp, name)
        if noise is None:
            return apply
        return lambda *arguments: apply(*arguments) * (1 + unit * jitter.uniform(-1, 1))

    compiled = _compile(expression, lambda n: _many_digit_number(mp, n), function)

    def evaluate(point: Point) -> Any:
        mp.dps = digits + _GUARD_DIGITS
        return mp.convert(compiled({s: _many_digit_number(mp, v) for s, v in point.items()}))

    return evaluate


def significant(expression: sympy.Expr, digits: int = 50) -> _Compiled:
    """Like `precise`, but 0 where the value is no larger than its own rounding error.

    Two perturbed evaluations agree only on digits that cancellation has left intact.
    """
    first, second = precise(expression, digits, 1), precise(expression, digits, 2)

    def evaluate(point: Point) -> Any:
        a, b = first(point), second(point)
        return a if abs(a - b) < 1e-9 * abs(a) else 0

    return evaluate


def signum(number: Any) -> int:
    """-1, 0 or 1 for a real number. A complex one raises TypeError."""
    if number > 0:
        return 1
    return -1 if number < 0 else 0


def real_function(expression: sympy.Expr, *variables: sympy.Symbol) -> Callable[..., float]:
    """The expression as a function of floats, which is NaN wherever it has no real value."""
    fast = _compile(expression, _float, lambda name: _FLOAT.get(name, _no_float_version))
    slow = functools.cache(lambda digits: precise(expression, digits))

    def evaluate(*values: float) -> float:
        point = dict(zip(variables, values, strict=True))
        try:
            if math.isfinite(value := fast(point)):
                return value
        except FAILURES:
            pass
        try:  # an intermediate value may have left the range of floats, or large ones cancelled
            magnitude = math.log10(1 + max(map(abs, values), default=0))
            return float(slow(20 + 20 * int(magnitude / 4))(point))
        except FAILURES:
            return math.nan

    return evaluate


def array_function(expression: sympy.Expr, x: sympy.Symbol) -> Callable[[Any], Any]:
    """Like `real_function`, over a NumPy array, for a formula without kinks."""
    import numpy as np

    table = {
        **{name: np.vectorize(getattr(math, name)) for name in ("erf", "erfc")},
        "Mul": _FLOAT["Mul"],
        "Add": lambda *terms: sum(terms),
        "Pow": np.power,
        "asinh": np.arcsinh,
        "atan": np.arctan,
    }
    fast = _compile(expression, _float, lambda n: table.get(n, getattr(np, n, lambda *_: np.nan)))
    one_by_one = real_function(expression, x)

    def evaluate(points: Any) -> Any:
        with np.errstate(all="ignore"):
            values = fast({x: points}) + np.zeros_like(points)
        overflowed = ~np.isfinite(values)
        values[overflowed] = [one_by_one(float(point)) for point in points[overflowed]]
        return values

    return evaluate


def _float_sum(terms: tuple[float, ...]) -> float:
    """The sum, or FloatingPointError if cancellation has cost it five digits."""
    total = sum(terms)
    if max(map(abs, terms)) > 1e5 * (1 + abs(total)):
        raise FloatingPointError
    return total


def _float(number: sympy.Expr) -> float:
    return float(number) if number.is_extended_real else math.nan


def _no_float_version(*_: float) -> float:
    raise ValueError
