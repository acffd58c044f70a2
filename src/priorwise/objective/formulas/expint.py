"""exp(x) * E_n(x), which the horseshoe's density needs where exp(x) alone would overflow."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SWITCH = 3.0
_SERIES = [(-1) ** (k + 1) / (k * math.factorial(k)) for k in range(1, 27)]
_DEPTH = 28


def scaled_expint(order: int, x: Tensor) -> Tensor:
    """For x >= 0, to 1e-13 in float64, and differentiable any number of times."""
    return _ScaledExpint.apply(order, x)


class _ScaledExpint(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(order: int, x: Tensor) -> Tensor:
        near = _by_series(order, x.clamp(max=_SWITCH))
        return torch.where(x < _SWITCH, near, _by_fraction(order, x.clamp(min=_SWITCH)))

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


def _by_series(order: int, x: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    for coefficient in reversed(_SERIES):
        total.add_(coefficient).mul_(x)
    value = (total - np.euler_gamma - x.log()) * x.exp()
    for n in range(1, order):
        value = (1 - torch.where(x == 0, 0.0, x * value)) / n
    return value


def _by_fraction(order: int, x: Tensor) -> Tensor:
    tail = torch.zeros_like(x)
    for i in range(_DEPTH, 0, -1):
        tail.add_(x).add_(order + 2 * i).reciprocal_().mul_(-i * (order - 1 + i))
    return 1 / (x + order + tail)
