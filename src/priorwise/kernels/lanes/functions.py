"""A program's operations on lanes.

LLVM turns a vector exp or log into one C library call per lane. Float64 takes those; float32,
where speed counts, uses polynomials that are good to a few units in the last place.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from priorwise.formulas.tensors import scaled_expint_on
from priorwise.kernels.lanes.values import WIDTH, Lanes, vector

INT32 = ir.IntType(32)
Value = Lanes | float

_LOG_2_HEAD = 0.693359375  # exact in few bits, so that its multiples are exact too
_EXP_SERIES = [1 / math.factorial(k) for k in range(8)]
_EXPM1_SERIES = [1 / math.factorial(k) for k in range(1, 13)]
_SIN_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6)]
_SINH_SERIES = [abs(coefficient) for coefficient in _SIN_SERIES]
_ATANH_SERIES = [1 / (2 * k + 1) for k in range(5)]
_ATAN_SERIES = [(-1) ** k / (2 * k + 1) for k in range(9)]
_ERFC_TAIL_SERIES = [float(math.prod(range(-1, -2 * k, -2))) for k in range(10)]
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)
]


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


@functools.cache
def _scaled_erfc_series() -> list[float]:
    """erfc(x) * exp(x**2) / t as a polynomial in t - 1/2, with t = 2 / (2 + x), for x to 11."""

    def scaled(shifted: np.ndarray) -> np.ndarray:
        x = 2 / (shifted + 0.5) - 2
        return np.vectorize(math.erfc)(x) * np.exp(x * x) / (shifted + 0.5)

    fitted = np.polynomial.Chebyshev.interpolate(scaled, 10, domain=[-0.35, 0.5])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


class LaneOperations:
    """The functions that formulas use, in float32 or float64."""

    def __init__(self, builder: ir.IRBuilder, element: ir.Type) -> None:
        self._builder = builder
        self._element = element
        self._double = isinstance(element, ir.DoubleType)

    def lift(self, x: Value) -> Lanes:
        return x if isinstance(x, Lanes) else Lanes.splat(self._builder, self._element(x))

    def _declare(self, name: str, kind: ir.Type, arity: int) -> ir.Function:
        module = self._builder.module
        signature = ir.FunctionType(kind, [kind] * arity)
        return module.globals.get(name) or ir.Function(module, signature, name)

    def _intrinsic(self, name: str, *arguments: Value) -> Lanes:
        full_name = f"llvm.{name}.v{WIDTH}{self._element.intrinsic_name}"
        function = self._declare(full_name, vector(self._element), len(arguments))
        values = [self.lift(argument).value for argument in arguments]
        return Lanes(self._builder, self._builder.call(function, values))

    def _from_c_library(self, name: str, x: Lanes) -> Lanes:
        function, result = self._declare(name, self._element, 1), x.value
        for lane in map(INT32, range(WIDTH)):
            value = self._builder.call(function, [self._builder.extract_element(x.value, lane)])
            result = self._builder.insert_element(result, value, lane)
        return x.wrap(result)

    def where(self, condition: Lanes, a: Value, b: Value) -> Lanes:
        chosen = self._builder.select(condition.value, self.lift(a).value, self.lift(b).value)
        return condition.wrap(chosen)

    def guard(self, taken: Lanes, x: Lanes) -> Lanes:
        return x

    def minimum(self, a: Value, b: Value) -> Lanes:
        """NaN in `a` comes through."""
        return self.where(self.lift(a) > b, b, a)

    def maximum(self, a: Value, b: Value) -> Lanes:
        return self.where(self.lift(a) < b, b, a)

    def sqrt(self, x: Lanes) -> Lanes:
        return self._intrinsic("sqrt", x)

    def abs(self, x: Lanes) -> Lanes:
        return self._intrinsic("fabs", x)

    def sign(self, x: Lanes) -> Lanes:
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x))

    def exp(self, x: Lanes) -> Lanes:
        if self._double:
            return self._intrinsic("exp", x)
        twos = self._intrinsic(
            "rint", self.minimum(self.maximum(x, -87.0), 88.0) * math.log2(math.e)
        )
        rest = x - twos * _LOG_2_HEAD - twos * (math.log(2) - _LOG_2_HEAD)
        # Adding 1.5 * 2**23 leaves a whole number in the low bits.
        power = ((twos + 12582912.0).cast("bitcast", INT32) + 127) << 23
        result = _polynomial(rest, _EXP_SERIES) * power.cast("bitcast", self._element)
        return self.where(x < -87.0, 0.0, self.where(x > 88.7, math.inf, result))

    def expm1(self, x: Lanes) -> Lanes:
        near_zero = x * _polynomial(x, _EXPM1_SERIES[: None if self._double else 6])
        return self.where(self.abs(x) < 0.25, near_zero, self.exp(x) - 1)

    def log(self, x: Value) -> Lanes:
        x = self.lift(x)
        if self._double:
            return self._intrinsic("log", x)
        # x = 2**twos * m, with m between sqrt(1/2) and sqrt(2).
        bits = x.cast("bitcast", INT32) + (0x3F800000 - 0x3F3504F3)
        twos = ((bits >> 23) - 127).cast("sitofp", self._element)
        m = ((bits & 0x007FFFFF) + 0x3F3504F3).cast("bitcast", self._element)
        ratio = (m - 1) / (m + 1)
        result = twos * math.log(2) + 2 * ratio * _polynomial(ratio * ratio, _ATANH_SERIES)
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special)

    def log1p(self, x: Lanes) -> Lanes:
        rounded = 1 + x
        return self.log(rounded) + self.where(self.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0.0)

    def pow(self, base: Value, exponent: Value) -> Lanes:
        if self._double:
            return self._intrinsic("pow", base, exponent)
        if isinstance(exponent, float) and exponent.is_integer():
            size = self.exp(exponent * self.log(self.abs(self.lift(base))))
            return size * self.sign(self.lift(base)) if exponent % 2 else size
        return self.exp(exponent * self.log(base))

    def _sine_less(self, x: Lanes, offset: float) -> Lanes:
        """sin(x + offset * pi), from the nearest zero."""
        turns = self._intrinsic("rint", x * (1 / math.pi) + offset)
        zero = turns - offset
        rest = x - zero * 3.140625 - zero * (math.pi - 3.140625)
        rest = self.maximum(self.minimum(rest, 2.0), -2.0)  # huge x has no accurate answer
        odd = (turns + 12582912.0).cast("bitcast", INT32) << 31
        result = rest * _polynomial(rest * rest, _SIN_SERIES)
        return (result.cast("bitcast", INT32) ^ odd).cast("bitcast", self._element)

    def sin(self, x: Lanes) -> Lanes:
        return self._intrinsic("sin", x) if self._double else self._sine_less(x, 0.0)

    def cos(self, x: Lanes) -> Lanes:
        return self._intrinsic("cos", x) if self._double else self._sine_less(x, 0.5)

    def tan(self, x: Lanes) -> Lanes:
        return self.sin(x) / self.cos(x)

    def cosh(self, x: Lanes) -> Lanes:
        return (self.exp(x) + self.exp(-x)) * 0.5

    def sinh(self, x: Lanes) -> Lanes:
        near_zero = x * _polynomial(x * x, _SINH_SERIES)
        return self.where(self.abs(x) < 0.25, near_zero, (self.exp(x) - self.exp(-x)) * 0.5)

    def tanh(self, x: Lanes) -> Lanes:
        bounded = self.maximum(self.minimum(x, 20.0), -20.0)
        return self.sinh(bounded) / self.cosh(bounded)

    def asinh(self, x: Lanes) -> Lanes:
        size = self.abs(x)
        moderate = self.log1p(size + x * x / (1 + self.sqrt(1 + x * x)))
        return self.sign(x) * self.where(size > 1e9, self.log(size) + math.log(2), moderate)

    def atan(self, x: Lanes) -> Lanes:
        if self._double:
            return self._from_c_library("atan", x)
        size = self.abs(x)
        small = self.where(size > 1, 1 / size, size)
        half = small / (1 + self.sqrt(1 + small * small))  # the tangent of half the angle
        angle = 2 * half * _polynomial(half * half, _ATAN_SERIES)
        return self.sign(x) * self.where(size > 1, math.pi / 2 - angle, angle)

    def erfc(self, x: Lanes) -> Lanes:
        if self._double:
            return self._from_c_library("erfc", x)
        t = 2 / (2 + self.abs(x))
        tail = t * _polynomial(t - 0.5, _scaled_erfc_series()) * self.exp(-(x * x))
        return self.where(x < 0, 2 - tail, tail)

    def erf(self, x: Lanes) -> Lanes:
        if self._double:
            return self._from_c_library("erf", x)
        near_zero = x * _polynomial(x * x, _ERF_SERIES)
        return self.where(self.abs(x) < 0.5, near_zero, self.sign(x) * (1 - self.erfc(self.abs(x))))

    def log_erfc(self, x: Lanes) -> Lanes:
        series = _polynomial(1 / (2 * x * x), _ERFC_TAIL_SERIES)
        far = self.log(series / (x * math.sqrt(math.pi))) - x * x
        return self.where(x < 8, self.log(self.erfc(x)), far)

    def scaled_expint(self, order: float, x: Value) -> Lanes:
        return scaled_expint_on(self, int(order), self.lift(x), self._double)

    def sigmoid(self, x: Lanes) -> Lanes:
        return 1 / (1 + self.exp(-x))

    def logaddexp(self, a: Value, b: Value) -> Lanes:
        return self.maximum(a, b) + self.log1p(self.exp(-self.abs(self.lift(a) - b)))
