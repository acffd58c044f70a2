"""exp(x) * E_n(x), which the horseshoe's density needs where exp(x) alone would overflow."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SWITCH = 3.0
_SERIES = [(-1) ** (k + 1) / (k * math.factorial(k)) for k in range(1, 27)]
_ON_TENSORS = SimpleNamespace(
    minimum=torch.clamp_max,
    maximum=torch.clamp_min,
    log=torch.log,
    exp=torch.exp,
    where=torch.where,
)


def scaled_expint(order: int, x: Tensor) -> Tensor:
    """For x >= 0, to 1e-13 in float64, and differentiable any number of times."""
    return _ScaledExpint.apply(order, x)


class _ScaledExpint(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(order: int, x: Tensor) -> Tensor:
        return scaled_expint_on(_ON_TENSORS, order, x, x.dtype == torch.float64)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[int, Tensor], output: Tensor) -> None:
        ctx.order = inputs[0]
        ctx.save_for_backward(inputs[1], output)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        x, value = ctx.saved_tensors
        if ctx.order == 1:  # value - 1/x would cancel far out
            return None, -upstream[0] * scaled_expint(2, x) / x
        return None, upstream[0] * (value - scaled_expint(ctx.order - 1, x))


def scaled_expint_on(ops: Any, order: int, x: Any, double: bool) -> Any:
    """On any operations: a series near 0, and a continued fraction beyond."""
    terms, depth = (len(_SERIES), 28) if double else (15, 7)
    near, far = ops.minimum(x, _SWITCH), ops.maximum(x, _SWITCH)
    total: Any = 0.0
    for coefficient in reversed(_SERIES[:terms]):
        total = (total + coefficient) * near
    value = (total - np.euler_gamma - ops.log(near)) * ops.exp(near)
    for n in range(1, order):
        value = (1 - ops.where(near == 0, 0.0, near * value)) / n
    tail: Any = 0.0
    for i in range(depth, 0, -1):
        tail = -i * (order - 1 + i) / (far + (order + 2 * i) + tail)
    return ops.where(x < _SWITCH, value, 1 / (far + order + tail))
