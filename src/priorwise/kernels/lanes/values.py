"""A vector of numbers whose Python operators emit LLVM instructions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

WIDTH = 16
# Neither flag lets LLVM assume that values are finite: divergence must stay visible.
_FLAGS = ("contract", "nsz")


def vector(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, WIDTH)


def _binary(on_floats: str | None, on_integers: str | None, flip: bool = False) -> Callable:
    def method(self: "Lanes", other: Any) -> "Lanes":
        left, right = self.value, self.like(other).value
        if flip:
            left, right = right, left
        if self.is_float:
            return self.wrap(getattr(self.builder, str(on_floats))(left, right, flags=_FLAGS))
        return self.wrap(getattr(self.builder, str(on_integers))(left, right))

    return method


def _comparison(symbol: str) -> Callable:
    def method(self: "Lanes", other: Any) -> "Lanes":
        if not self.is_float:
            compare = self.builder.icmp_signed
        else:  # as in Python, NaN is unequal to everything
            compare = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return self.wrap(compare(symbol, self.value, self.like(other).value))

    return method


class Lanes:
    """`WIDTH` floats, unsigned integers or truth values."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    @classmethod
    def splat(cls, builder: ir.IRBuilder, scalar: ir.Value) -> "Lanes":
        index = ir.IntType(32)
        empty = ir.Constant(vector(scalar.type), ir.Undefined)
        first = builder.insert_element(empty, scalar, index(0))
        return cls(builder, builder.shuffle_vector(first, empty, vector(index)(None)))

    @property
    def is_float(self) -> bool:
        return not isinstance(self.value.type.element, ir.IntType)

    def wrap(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: "Lanes | float") -> "Lanes":
        """`other` as lanes of this type."""
        if isinstance(other, Lanes):
            return other
        return Lanes.splat(self.builder, self.value.type.element(other))

    def cast(self, instruction: str, element: ir.Type) -> "Lanes":
        return self.wrap(getattr(self.builder, instruction)(self.value, vector(element)))

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", flip=True)
    __truediv__, __rtruediv__ = _binary("fdiv", None), _binary("fdiv", None, flip=True)
    __and__, __or__, __xor__ = _binary(None, "and_"), _binary(None, "or_"), _binary(None, "xor")
    __lshift__, __rshift__ = _binary(None, "shl"), _binary(None, "lshr")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Lanes":
        return self.wrap(self.builder.fneg(self.value))

    def __invert__(self) -> "Lanes":
        return self ^ -1
