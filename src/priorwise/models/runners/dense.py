"""A plain stack of dense layers, forward and backward by hand.

For small networks the overheads of autograd and vmap would be most of the step.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.models.runners import kernels

_NAMES = ("weight", "bias")
_aten = torch.ops.aten
# The slope in an activation's input, given the layer, the slope in its output, and both values.
ACTIVATIONS: dict[type, Callable[[Any, Tensor, Tensor, Tensor], Tensor]] = {
    nn.ReLU: lambda _, g, x, y: _aten.threshold_backward.default(g, y, 0),
    nn.Tanh: lambda _, g, x, y: _aten.tanh_backward.default(g, y),
    nn.Sigmoid: lambda _, g, x, y: _aten.sigmoid_backward.default(g, y),
    nn.SiLU: lambda _, g, x, y: _aten.silu_backward.default(g, x),
    nn.GELU: lambda m, g, x, y: _aten.gelu_backward.default(g, x, approximate=m.approximate),
    nn.ELU: lambda m, g, x, y: _aten.elu_backward.default(g, m.alpha, 1, 1, False, x),
    nn.LeakyReLU: lambda m, g, x, y: _aten.leaky_relu_backward(g, x, m.negative_slope, False),
    nn.Softplus: lambda m, g, x, y: _aten.softplus_backward.default(g, x, m.beta, m.threshold),
}


class Fronted(nn.Module, ABC):
    """A dense stack behind a front of its own, which it differentiates by hand."""

    @abstractmethod
    def dense_layers(self) -> list[tuple[str, nn.Module]]:
        """Each layer with its names' prefix."""

    @abstractmethod
    def stack(
        self,
        kind: "type[DenseStack]",
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
    ) -> Any:
        """The whole model, with the `forward` and `backward` of that kind of stack."""


class DenseStack:
    """The stack at one row of weights. Results are (row, feature)."""

    def __init__(
        self,
        layers: list[tuple[str, nn.Module]],
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
    ) -> None:
        self._layers: list[tuple[Any, ...]] = [
            (layer, *(own.get(prefix + name) for own in (weights, gradients) for name in _NAMES))
            if type(layer) is nn.Linear
            else (layer, None, None)
            for prefix, layer in layers
        ]
        self._first = min(i for i, (_, layer) in enumerate(layers) if type(layer) is nn.Linear)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `backward` needs. Neither changes `x`."""
        values = [self._turned(x if x.ndim == 2 else x.flatten(1))]
        for index, (layer, weight, bias, *_) in enumerate(self._layers):
            hidden = values[-1]
            if weight is not None:
                values.append(self._product(hidden, weight, bias))
            elif type(layer) is nn.ReLU:  # its slope needs only its output
                fresh = index and self._layers[index - 1][1] is not None
                values.append(hidden.relu_() if fresh else hidden.relu())
            else:
                values.append(
                    layer.forward(hidden.clone() if vars(layer).get("inplace") else hidden)
                )
        return self._turned(values[-1]), values

    def backward(self, slope: Tensor, values: list[Tensor]) -> None:
        """Adds to the gradients, given the slope in the output."""
        slope = self._turned(slope)
        for index in range(len(self._layers) - 1, self._first - 1, -1):
            layer, weight, _, *gradients = self._layers[index]
            if weight is None:
                slope = ACTIVATIONS[type(layer)](layer, slope, values[index], values[index + 1])
                continue
            self._add_gradients(slope, values[index], *gradients)
            if index > self._first:
                slope = self._back(slope, weight)

    def _turned(self, values: Tensor) -> Tensor:
        return values

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight, bias)

    def _back(self, slope: Tensor, weight: Tensor) -> Tensor:
        return kernels.product(slope, weight)

    def _add_gradients(self, slope: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        kernels.add_product(weight, slope.T, x)
        if bias is not None:
            bias.add_(slope.sum(0))


class DenseStacks(DenseStack):
    """The stack at several rows of weights at once. Results are (member, row, feature).

    Inside, the rows go last, as the weights are stored.
    """

    def _turned(self, values: Tensor) -> Tensor:
        return values.mT

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim == 2:  # the members share their input, so one product serves all
            hidden = kernels.product(weight.flatten(0, 1), x).view(*weight.shape[:2], -1)
        else:
            hidden = torch.bmm(weight, x)
        return hidden if bias is None else hidden.add_(bias.unsqueeze(2))

    def _back(self, slope: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(weight.mT, slope)

    def _add_gradients(self, slope: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if x.ndim == 2:
            weight.add_(kernels.product(slope.flatten(0, 1), x.T).view(weight.shape))
        else:
            weight.add_(torch.bmm(slope, x.mT))
        if bias is not None:
            bias.add_(slope.sum(2))
