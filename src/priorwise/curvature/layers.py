"""Layers that multiply their input by a matrix, so that a row's gradient is an outer product.

    gradient in the matrix = sum over the positions of (gradient in the output) (input)'

A dense layer has one position, or one for each token. A convolution has one for each pixel, with
the patch around it as input. A layer that is called several times has each call's positions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.models.precision import at_least_float32
from priorwise.objective.block import Site
from priorwise.objective.spectral import LayerLayout

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class LayerGradients(NamedTuple):
    """A layer's `inputs` as (row, position, input), with a last input of 1 for the bias, and the
    gradients in its output as (direction, row, position, unit)."""

    inputs: Tensor
    grads: Tensor

    def matrices(self) -> Tensor:
        """The gradients in the layer's matrix, as (direction, row, unit, input)."""
        directions, rows, positions, units = self.grads.shape
        if positions == 1:
            return self.grads.mT * self.inputs
        grads = self.grads.permute(1, 0, 3, 2).reshape(rows, directions * units, positions)
        return (grads @ self.inputs).unflatten(1, (directions, units)).transpose(0, 1)


@dataclass(frozen=True)
class Layer:
    """A module that may be such a layer. Only a trial shows whether it is.

    `row_axis` is the axis of its input that runs over the rows, perhaps merged with later ones.
    """

    module: Any
    layout: LayerLayout
    row_axis: int = 0

    def gradients(self, calls: Sequence[tuple[Tensor, Tensor]], rows: int) -> LayerGradients:
        """From each call's input, and the gradients in its output along a first axis."""
        inputs, grads = [], []
        for x, grad in calls:
            if isinstance(self.module, _CONVOLUTIONS):
                x, grad = _patches(self.module, x), grad.movedim(2, -1)
            x, grad = x.movedim(self.row_axis, 0), grad.movedim(self.row_axis + 1, 1)
            inputs.append(at_least_float32(x.reshape(rows, -1, x.shape[-1])))
            grads.append(at_least_float32(grad.reshape(len(grad), rows, -1, grad.shape[-1])))
        x = inputs[0] if len(calls) == 1 else torch.cat(inputs, 1)
        if self.layout.bias is not None:
            x = functional.pad(x, (0, 1), value=1.0)
        return LayerGradients(x, grads[0] if len(calls) == 1 else torch.cat(grads, 2))


def candidate_layers(model: nn.Module, sites: Sequence[Site]) -> list[Layer]:
    """The dense and convolutional modules whose weights are among `sites`."""
    by_name = {site.name: site for site in sites if not site.positive}
    unclaimed = {id(p): by_name[name] for name, p in model.named_parameters() if name in by_name}
    layers = []
    for module in model.modules():
        transposed = type(module).__name__ == "Conv1D"  # GPT-2's dense layer
        is_convolution = isinstance(module, _CONVOLUTIONS) and module.groups == 1
        if transposed or is_convolution or isinstance(module, nn.Linear):
            own = dict(module.named_parameters(recurse=False))
            if weight := unclaimed.pop(id(own.get("weight")), None):
                bias = unclaimed.pop(id(own.get("bias")), None)
                layers.append(Layer(module, LayerLayout(weight, bias, transposed)))
    return layers


def _patches(layer: Any, x: Tensor) -> Tensor:
    """What a convolution sees at each pixel, as (image, *pixels, channel and tap)."""
    spans = [d * (k - 1) + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    if isinstance(layer.padding, str):
        totals = [span - 1 if layer.padding == "same" else 0 for span in spans]
    else:
        totals = [2 * amount for amount in layer.padding]
    ends = [end for total in reversed(totals) for end in (total // 2, total - total // 2)]
    x = functional.pad(x, ends, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    for axis, span in enumerate(spans):
        x = x.unfold(axis + 2, span, layer.stride[axis])[..., :: layer.dilation[axis]]
    x = x.movedim(1, len(spans) + 1)
    return x.reshape(*x.shape[: len(spans) + 1], math.prod(x.shape[len(spans) + 1 :]))
