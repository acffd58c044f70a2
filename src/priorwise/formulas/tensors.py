"""A program's operations on torch tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise.formulas.expint import scaled_expint
from priorwise.formulas.program import program
from priorwise.formulas.stable import stabilise


def _lifted(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def method(self: "TensorOperations", *arguments: Tensor | float) -> Tensor:
        return function(*[self.lift(argument) for argument in arguments])

    return method


class TensorOperations:
    """Differentiable operations in one dtype, on one device."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def lift(self, value: Tensor | float) -> Tensor:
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
        return torch.special.log_ndtr(-math.sqrt(2) * x) + math.log(2)

    def guard(self, taken: Tensor, x: Any) -> Any:
        needed = isinstance(x, Tensor) and x.requires_grad
        return torch.where(taken, x, x.detach()) if needed else x


def evaluate(expression: sympy.Expr, values: Mapping[str, Tensor | float], like: Tensor) -> Tensor:
    """A formula's differentiable value, with at least the shape of `like` and in its dtype.

    It is computed in float64, so that terms which cancel or overflow in float32 do no harm.
    """
    ops = TensorOperations(widest_dtype(like), like.device)
    wide = {name: ops.lift(value).to(like.device, ops.dtype) for name, value in values.items()}
    (result,) = program(stabilise(expression))(ops, wide)
    result = ops.lift(result).to(like.dtype)
    return torch.broadcast_tensors(result, like)[0]


def widest_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.device.type == "mps" else torch.float64
