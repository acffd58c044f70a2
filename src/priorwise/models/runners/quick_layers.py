"""Quicker forward and backward passes for two of torch's layers, inside any model on a CPU."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.models.runners import kernels

_FEWEST_NUMBERS = 2**13  # in a weight or an image batch, to make up for a call through Python


class QuickForward:
    """Takes the place of one layer's `forward`. A copy of the layer has its class's again."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, input: Tensor) -> Tensor:
        layer = self.layer
        # Under torch.func a custom Function refuses to start. Any other error comes again below.
        with contextlib.suppress(RuntimeError):
            if self._pays(input):
                if type(layer) is not nn.Linear:
                    return _Halved.apply(input)
                if input.ndim == 2:
                    return _Linear.apply(input, layer.weight, layer.bias)
                # Reshaped out here, since a view made inside a Function cannot be written to.
                rows = _Linear.apply(input.flatten(0, -2), layer.weight, layer.bias)
                return rows.unflatten(0, input.shape[:-1])
        return type(layer).forward(layer, input)

    def _pays(self, x: Tensor) -> bool:
        if (
            torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
            or not kernels.is_plain(x)
        ):
            return False
        if type(self.layer) is nn.Linear:
            rows, work = x.numel() // self.layer.in_features, x.numel() * self.layer.out_features
            return kernels.is_wide(x, rows, work)
        even = x.ndim == 4 and x.shape[2] % 2 == x.shape[3] % 2 == 0
        return even and x.is_contiguous() and x.numel() >= _FEWEST_NUMBERS


def use_fast_layers(model: nn.Module) -> None:
    for layer in model.modules():
        if "forward" not in vars(layer) and _suits(layer):
            layer.forward = QuickForward(layer)


def _suits(layer: nn.Module) -> bool:
    if type(layer) is nn.MaxPool2d:
        settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        return kernels.halves(*settings, layer.ceil_mode, layer.return_indices)
    return (
        type(layer) is nn.Linear
        and kernels.is_plain(layer.weight)
        and layer.weight.numel() >= _FEWEST_NUMBERS
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return kernels.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # A model that differentiates itself needs a backward pass that has one in turn.
        product = torch.mm if torch.is_grad_enabled() else kernels.product
        needs = ctx.needs_input_grad
        return (
            product(slope, weight) if needs[0] else None,
            product(slope.T, x) if needs[1] else None,
            slope.sum(0) if needs[2] else None,
        )


class _Halved(torch.autograd.Function):
    """The largest of each 2 by 2 square. Among equals, one takes the whole slope."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        upper, lower = x[..., ::2, :], x[..., 1::2, :]
        rows = torch.maximum(upper, lower)
        left, right = rows[..., ::2], rows[..., 1::2]
        # As floats, since torch's comparisons into booleans are not vectorised.
        ctx.save_for_backward((rows - upper).sign_(), (right - left).sign_().relu_())
        return torch.maximum(left, right)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> Tensor:
        is_lower, is_right = ctx.saved_tensors
        right = slope * is_right
        rows = torch.stack([slope - right, right], -1).flatten(-2)
        lower = rows * is_lower
        return torch.stack([rows - lower, lower], -2).flatten(-3, -2)
