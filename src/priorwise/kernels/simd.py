"""SIMD vectors whose arithmetic emits LLVM instructions, and the functions that formulas call.

Running ordinary Python arithmetic on `SimdVector`s traces it into machine code. LLVM would turn a
vector exp or log into one C library call per element. Float64 takes those calls. Float32, where
speed counts, uses polynomials that are good to a few units in the last place.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from priorwise.formulas.tensors import scaled_expint_on
from priorwise.kernels.layout import WIDTH

INT32, INT64 = ir.IntType(32), ir.IntType(64)
# Neither flag lets LLVM assume that values are finite: divergence must stay visible.
_FLAGS = ("contract", "nsz")

_ROUNDER = 1.5 * 2**23  # added to a whole float32, it leaves that number in the low bits
_PI_HEAD = 3.140625  # like the next, exact in few bits, so that its multiples are exact too
_LOG_2_HEAD = 0.693359375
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


def float_type(dtype: torch.dtype) -> ir.Type:
    return ir.DoubleType() if dtype is torch.float64 else ir.FloatType()


def vector_type(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, WIDTH)


class _Constant(ir.Value):
    """A vector of one number, in the short spelling that llvmlite lacks."""

    def __init__(self, element: ir.Type, number: float) -> None:
        self.type, self._text = vector_type(element), f"splat ({element(number)})"

    def get_reference(self) -> str:
        return self._text


def _binary(on_floats: str | None, on_integers: str | None, flip: bool = False) -> Callable:
    """The operator that emits one of these instructions, by the type of its operands."""

    def method(self: "SimdVector", other: Any) -> "SimdVector":
        left, right = self.value, self.like(other).value
        if flip:
            left, right = right, left
        if self.is_float:
            return self.wrap(getattr(self.builder, str(on_floats))(left, right, flags=_FLAGS))
        return self.wrap(getattr(self.builder, str(on_integers))(left, right))

    return method


def _comparison(symbol: str) -> Callable:
    """The operator that emits this comparison."""

    def method(self: "SimdVector", other: Any) -> "SimdVector":
        if not self.is_float:
            compare = self.builder.icmp_signed
        else:  # as in Python, NaN is unequal to everything
            compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return method


class SimdVector:
    """A vector of `WIDTH` floats, unsigned integers or truth values, in code being emitted."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    @classmethod
    def splat(cls, builder: ir.IRBuilder, scalar: ir.Value) -> "SimdVector":
        """A vector with `scalar` in every element."""
        empty = ir.Constant(vector_type(scalar.type), ir.Undefined)
        first = builder.insert_element(empty, scalar, INT32(0))
        return cls(builder, builder.shuffle_vector(first, empty, vector_type(INT32)(None)))

    @classmethod
    def positions(cls, builder: ir.IRBuilder, first: int = 0) -> "SimdVector":
        """The integers from `first` on."""
        return cls(builder, vector_type(INT32)(list(range(first, first + WIDTH))))

    @property
    def is_float(self) -> bool:
        return not isinstance(self.value.type.element, ir.IntType)

    def wrap(self, value: ir.Value) -> "SimdVector":
        return SimdVector(self.builder, value)

    def like(self, other: "SimdVector | float") -> "SimdVector":
        """`other` as a vector of this one's type."""
        if isinstance(other, SimdVector):
            return other
        return self.wrap(_Constant(self.value.type.element, other))

    def cast(self, instruction: str, element: ir.Type) -> "SimdVector":
        return self.wrap(getattr(self.builder, instruction)(self.value, vector_type(element)))

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _binary("fdiv", None), _binary("fdiv", None, flip=True)
    __and__, __or__, __xor__ = _binary(None, "and_"), _binary(None, "or_"), _binary(None, "xor")
    __lshift__, __rshift__ = _binary(None, "shl"), _binary(None, "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "SimdVector":
        return self.wrap(self.builder.fneg(self.value))

    def __invert__(self) -> "SimdVector":
        return self ^ -1


Value = SimdVector | float


def _polynomial(x: SimdVector, coefficients: Sequence[float]) -> SimdVector:
    """By Horner's rule. The constant term comes first."""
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


class SimdOperations:
    """The functions that a `Program` calls, on `SimdVector`s of float32 or float64."""

    def __init__(self, builder: ir.IRBuilder, element: ir.Type) -> None:
        self._builder = builder
        self._element = element
        self._double = isinstance(element, ir.DoubleType)

    def lift(self, x: Value) -> SimdVector:
        """A number as a vector."""
        return (
            x
            if isinstance(x, SimdVector)
            else SimdVector(self._builder, _Constant(self._element, x))
        )

    def _declare(self, name: str, kind: ir.Type, arity: int) -> ir.Function:
        module = self._builder.module
        signature = ir.FunctionType(kind, [kind] * arity)
        return module.globals.get(name) or ir.Function(module, signature, name)

    def _intrinsic(self, name: str, *arguments: Value) -> SimdVector:
        full_name = f"llvm.{name}.v{WIDTH}{self._element.intrinsic_name}"
        function = self._declare(full_name, vector_type(self._element), len(arguments))
        values = [self.lift(argument).value for argument in arguments]
        return SimdVector(self._builder, self._builder.call(function, values))

    def _from_c_library(self, name: str, x: SimdVector) -> SimdVector:
        function, result = self._declare(name, self._element, 1), x.value
        for index in map(INT32, range(WIDTH)):
            value = self._builder.call(function, [self._builder.extract_element(x.value, index)])
            result = self._builder.insert_element(result, value, index)
        return x.wrap(result)

    def where(self, condition: SimdVector, a: Value, b: Value) -> SimdVector:
        chosen = self._builder.select(condition.value, self.lift(a).value, self.lift(b).value)
        return condition.wrap(chosen)

    def guard(self, taken: SimdVector, x: SimdVector) -> SimdVector:
        """Only autograd needs the inputs of an untaken branch guarded."""
        return x

    def minimum(self, a: Value, b: Value) -> SimdVector:
        """The smaller of the two, or NaN if `a` is NaN."""
        return self.where(self.lift(a) > b, b, a)

    def maximum(self, a: Value, b: Value) -> SimdVector:
        return self.where(self.lift(a) < b, b, a)

    def sqrt(self, x: SimdVector) -> SimdVector:
        return self._intrinsic("sqrt", x)

    def abs(self, x: SimdVector) -> SimdVector:
        return self._intrinsic("fabs", x)

    def sign(self, x: SimdVector) -> SimdVector:
        return self.where(x > 0, 1.0, self.where(x < 0, -1.0, x))

    def exp(self, x: SimdVector) -> SimdVector:
        if self._double:
            return self._intrinsic("exp", x)
        # exp(x) = 2**exponent * exp(rest), with a small rest.
        bounded = self.minimum(self.maximum(x, -87.0), 88.0)
        exponent = self._intrinsic("rint", bounded * math.log2(math.e))
        rest = x - exponent * _LOG_2_HEAD - exponent * (math.log(2) - _LOG_2_HEAD)
        power = ((exponent + _ROUNDER).cast("bitcast", INT32) + 127) << 23
        result = _polynomial(rest, _EXP_SERIES) * power.cast("bitcast", self._element)
        return self.where(x < -87.0, 0.0, self.where(x > 88.7, math.inf, result))

    def expm1(self, x: SimdVector) -> SimdVector:
        series = _EXPM1_SERIES if self._double else _EXPM1_SERIES[:6]
        near_zero = x * _polynomial(x, series)
        return self.where(self.abs(x) < 0.25, near_zero, self.exp(x) - 1)

    def log(self, x: Value) -> SimdVector:
        x = self.lift(x)
        if self._double:
            return self._intrinsic("log", x)
        # x = 2**exponent * m, with m between sqrt(1/2) and sqrt(2).
        bits = x.cast("bitcast", INT32) + (0x3F800000 - 0x3F3504F3)
        exponent = ((bits >> 23) - 127).cast("sitofp", self._element)
        m = ((bits & 0x007FFFFF) + 0x3F3504F3).cast("bitcast", self._element)
        ratio = (m - 1) / (m + 1)
        result = exponent * math.log(2) + 2 * ratio * _polynomial(ratio * ratio, _ATANH_SERIES)
        special = self.where(x == 0, -math.inf, self.where(x < 0, math.nan, x))
        return self.where((x > 0) & (x < math.inf), result, special)

    def log1p(self, x: SimdVector) -> SimdVector:
        rounded = 1 + x
        return self.log(rounded) + self.where(self.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0.0)

    def pow(self, base: Value, exponent: Value) -> SimdVector:
        if self._double:
            return self._intrinsic("pow", base, exponent)
        if isinstance(exponent, float) and exponent.is_integer():
            size = self.exp(exponent * self.log(self.abs(self.lift(base))))
            return size * self.sign(self.lift(base)) if exponent % 2 else size
        return self.exp(exponent * self.log(base))

    def _shifted_sine(self, x: SimdVector, offset: float) -> SimdVector:
        """sin(x + offset * pi), as a series around the nearest zero."""
        turns = self._intrinsic("rint", x * (1 / math.pi) + offset)
        zero = turns - offset
        rest = x - zero * _PI_HEAD - zero * (math.pi - _PI_HEAD)
        rest = self.maximum(self.minimum(rest, 2.0), -2.0)  # huge x has no accurate answer
        odd = (turns + _ROUNDER).cast("bitcast", INT32) << 31
        result = rest * _polynomial(rest * rest, _SIN_SERIES)
        return (result.cast("bitcast", INT32) ^ odd).cast("bitcast", self._element)

    def sin(self, x: SimdVector) -> SimdVector:
        return self._intrinsic("sin", x) if self._double else self._shifted_sine(x, 0.0)

    def cos(self, x: SimdVector) -> SimdVector:
        return self._intrinsic("cos", x) if self._double else self._shifted_sine(x, 0.5)

    def tan(self, x: SimdVector) -> SimdVector:
        return self.sin(x) / self.cos(x)

    def cosh(self, x: SimdVector) -> SimdVector:
        return (self.exp(x) + self.exp(-x)) * 0.5

    def sinh(self, x: SimdVector) -> SimdVector:
        near_zero = x * _polynomial(x * x, _SINH_SERIES)
        return self.where(self.abs(x) < 0.25, near_zero, (self.exp(x) - self.exp(-x)) * 0.5)

    def tanh(self, x: SimdVector) -> SimdVector:
        grown = self.expm1(2 * self.minimum(x, 20.0))
        return grown / (grown + 2)

    def asinh(self, x: SimdVector) -> SimdVector:
        size = self.abs(x)
        moderate = self.log1p(size + x * x / (1 + self.sqrt(1 + x * x)))
        return self.sign(x) * self.where(size > 1e9, self.log(size) + math.log(2), moderate)

    def atan(self, x: SimdVector) -> SimdVector:
        if self._double:
            return self._from_c_library("atan", x)
        size = self.abs(x)
        small = self.where(size > 1, 1 / size, size)
        half = small / (1 + self.sqrt(1 + small * small))  # the tangent of half the angle
        angle = 2 * half * _polynomial(half * half, _ATAN_SERIES)
        return self.sign(x) * self.where(size > 1, math.pi / 2 - angle, angle)

    def erfc(self, x: SimdVector) -> SimdVector:
        if self._double:
            return self._from_c_library("erfc", x)
        t = 2 / (2 + self.abs(x))
        tail = t * _polynomial(t - 0.5, _scaled_erfc_series()) * self.exp(-(x * x))
        return self.where(x < 0, 2 - tail, tail)

    def erf(self, x: SimdVector) -> SimdVector:
        if self._double:
            return self._from_c_library("erf", x)
        near_zero = x * _polynomial(x * x, _ERF_SERIES)
        return self.where(self.abs(x) < 0.5, near_zero, self.sign(x) * (1 - self.erfc(self.abs(x))))

    def log_erfc(self, x: SimdVector) -> SimdVector:
        series = _polynomial(1 / (2 * x * x), _ERFC_TAIL_SERIES)
        far = self.log(series / (x * math.sqrt(math.pi))) - x * x
        return self.where(x < 8, self.log(self.erfc(x)), far)

    def scaled_expint(self, order: float, x: Value) -> SimdVector:
        return scaled_expint_on(self, int(order), self.lift(x), self._double)

    def sigmoid(self, x: SimdVector) -> SimdVector:
        return 1 / (1 + self.exp(-x))

    def logaddexp(self, a: Value, b: Value) -> SimdVector:
        return self.maximum(a, b) + self.log1p(self.exp(-self.abs(self.lift(a) - b)))
