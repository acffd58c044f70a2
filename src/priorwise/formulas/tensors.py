"""The back end that runs a `Program` on torch tensors, with gradients."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor

from priorwise._util.devices import anywhere, widest_dtype
from priorwise.formulas.program import Operations, program
from priorwise.formulas.stable import stabilise

_EXPINT_SWITCH = 3.0  # from a series to a continued fraction
_EXPINT_SERIES = [(-1) ** (k + 1) / (k * math.factorial(k)) for k in range(1, 27)]
_EXPINT_OPERATIONS = SimpleNamespace(
    minimum=torch.clamp_max,
    maximum=torch.clamp_min,
    log=torch.log,
    exp=torch.exp,
    where=torch.where,
)


def _lifted(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A torch function as a method that also takes Python numbers."""

    def method(self: "TensorOperations", *arguments: Tensor | float) -> Tensor:
        return function(*[self.lift(argument) for argument in arguments])

    return method


class TensorOperations:
    """The operations that a `Program` calls, on tensors of one dtype and device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def lift(self, value: Tensor | float) -> Tensor:
        """A number as a scalar tensor. A tensor is left as it is."""
        if isinstance(value, Tensor):
            return value
        return torch.full((), value, dtype=self.dtype, device=self.device)

    exp = _lifted(torch.exp)
    log = _lifted(torch.log)
    log1p = _lifted(torch.log1p)
    expm1 = _lifted(torch.expm1)
    sqrt = _lifted(torch.sqrt)
    pow = _lifted(torch.pow)
    sin = _lifted(torch.sin)
    cos = _lifted(torch.cos)
    tan = _lifted(torch.tan)
    sinh = _lifted(torch.sinh)
    cosh = _lifted(torch.cosh)
    tanh = _lifted(torch.tanh)
    asinh = _lifted(torch.asinh)
    atan = _lifted(torch.atan)
    abs = _lifted(torch.abs)
    sign = _lifted(torch.sign)
    erf = _lifted(torch.erf)
    erfc = _lifted(torch.erfc)
    loggamma = _lifted(torch.lgamma)
    minimum = _lifted(torch.minimum)
    maximum = _lifted(torch.maximum)
    logaddexp = _lifted(torch.logaddexp)
    sigmoid = _lifted(torch.sigmoid)
    where = _lifted(torch.where)

    def gamma(self, x: Tensor) -> Tensor:
        negative = (x < 0) & (x.floor() % 2 == 1)
        return torch.where(negative, -1.0, 1.0) * x.lgamma().exp()

    def polygamma(self, order: float, x: Tensor) -> Tensor:
        return torch.polygamma(int(order), x)

    def scaled_expint(self, order: float, x: Tensor | float) -> Tensor:
        return scaled_expint(int(order), self.lift(x))

    def log_erfc(self, x: Tensor) -> Tensor:
        return anywhere(torch.special.log_ndtr, -math.sqrt(2) * x) + math.log(2)

    def guard(self, taken: Tensor, x: Any) -> Any:
        """`x`, with no gradient where a piecewise formula's branch is not `taken`."""
        if isinstance(x, Tensor) and x.requires_grad:
            return torch.where(taken, x, x.detach())
        return x


def evaluate(expression: sympy.Expr, values: Mapping[str, Tensor | float], like: Tensor) -> Tensor:
    """A formula's differentiable value, with at least the shape of `like` and in its dtype.

    It is computed in float64, so that terms which cancel or overflow in float32 do no harm.

    >>> evaluate(sympy.Symbol("x") ** 2 + 1, {"x": 3.0}, like=torch.zeros(2))
    tensor([10., 10.])
    """
    ops = TensorOperations(widest_dtype(like), like.device)
    wide = {name: ops.lift(value).to(like.device, ops.dtype) for name, value in values.items()}
    (result,) = program(stabilise(expression))(ops, wide)
    result = ops.lift(result).to(like.dtype)
    return torch.broadcast_tensors(result, like)[0]


def scaled_expint(order: int, x: Tensor) -> Tensor:
    """exp(x) * E_n(x) for x >= 0: the horseshoe's density needs it where exp(x) would overflow.

    It is right to 1e-13 in float64, and differentiable any number of times.
    """
    return _ExpintFunction.apply(order, x)


class _ExpintFunction(torch.autograd.Function):
    """`scaled_expint`, whose derivative is the same function at a neighbouring order."""

    generate_vmap_rule = True

    @staticmethod
    def forward(order: int, x: Tensor) -> Tensor:
        return scaled_expint_on(_EXPINT_OPERATIONS, order, x, x.dtype == torch.float64)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[int, Tensor], output: Tensor) -> None:
        ctx.order = inputs[0]
        ctx.save_for_backward(inputs[1], output)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[None, Tensor]:
        x, value = ctx.saved_tensors
        if ctx.order == 1:  # value - 1/x would cancel far out
            return None, -grad_outputs[0] * scaled_expint(2, x) / x
        return None, grad_outputs[0] * (value - scaled_expint(ctx.order - 1, x))


def scaled_expint_on(ops: Operations, order: int, x: Any, double: bool) -> Any:
    """exp(x) * E_n(x) on any back end, to the precision of float64 if `double`, else of float32."""
    terms, depth = (len(_EXPINT_SERIES), 28) if double else (15, 7)
    near, far = ops.minimum(x, _EXPINT_SWITCH), ops.maximum(x, _EXPINT_SWITCH)
    total: Any = 0.0
    for coefficient in reversed(_EXPINT_SERIES[:terms]):
        total = (total + coefficient) * near
    value = (total - np.euler_gamma - ops.log(near)) * ops.exp(near)
    for n in range(1, order):
        value = (1 - ops.where(near == 0, 0.0, near * value)) / n
    tail: Any = 0.0
    for i in range(depth, 0, -1):
        tail = -i * (order - 1 + i) / (far + (order + 2 * i) + tail)
    return ops.where(x < _EXPINT_SWITCH, value, 1 / (far + order + tail))
