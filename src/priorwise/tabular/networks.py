"""The three kinds of model that an estimator tries: linear, smooth and detailed."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.models.runners.base import Weights
from priorwise.models.runners.dense import MLP, DenseStack, Layers, Stack
from priorwise.tabular.expansion import Expansion
from priorwise.tabular.features import Features

GATE_UNIT = 5.0  # gates are stored in this unit, so that they move faster than the weights
_FIRST = "layers.0.weight"
_RELU, _SILU = nn.ReLU(), nn.SiLU()


@dataclass(frozen=True)
class Design:
    """The architecture of a `Network`.

    A "linear" model has no hidden layer, and a "smooth" one has SiLU units. A "detailed" one has
    ReLU units, and also sees each number as ramps between its quantiles, to follow steps.
    If `gated`, each input has a learned multiplier. Under a prior, those of no use go to 0.
    """

    kind: str
    hidden: tuple[int, ...]
    outputs: int
    gated: bool

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.hidden))} network" if self.hidden else "linear"

    def to_state(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "hidden": list(self.hidden),
            "outputs": self.outputs,
            "gated": self.gated,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Design":
        return cls(state["kind"], tuple(state["hidden"]), state["outputs"], state["gated"])


class Network(nn.Module, MLP):
    """An MLP on the expanded features, whose first layer's weights the gates multiply."""

    def __init__(self, features: Features, design: Design) -> None:
        super().__init__()
        self.expansion = Expansion(features, design.kind)
        widths = [self.expansion.width, *design.hidden, design.outputs]
        self.layers = nn.ModuleList(
            nn.Linear(*pair, dtype=torch.float32) for pair in itertools.pairwise(widths)
        )
        self.design = design
        self.gain = self.expansion.gain if design.hidden else 1.0
        start = torch.full([widths[0]], 1 / GATE_UNIT, dtype=torch.float32)
        self.gates = nn.Parameter(start) if design.gated else None

    @property
    def activation(self) -> nn.Module:
        """The activation, which is no submodule since a saved posterior lists those."""
        return _RELU if self.design.kind == "detailed" else _SILU

    def forward(self, x: Tensor) -> Tensor:
        first, *others = cast(list[nn.Linear], list(self.layers))
        weight = first.weight * self.scale(self.gates)
        hidden = functional.linear(self.expansion(x), weight, first.bias)
        for layer in others:
            hidden = layer(self.activation(hidden))
        return hidden

    def scale(self, gates: Tensor | None) -> Tensor | float:
        """What multiplies the first layer's weights."""
        return self.gain if gates is None else gates.unsqueeze(-2) * (self.gain * GATE_UNIT)

    def stack(self, kind: type[DenseStack], weights: Weights, gradients: Weights) -> Stack:
        return _GatedStack(self, kind, weights, gradients)


class _GatedStack:
    """A `Network` without autograd: a dense stack whose first weights are the gated ones."""

    def __init__(
        self, network: Network, kind: type[DenseStack], weights: Weights, gradients: Weights
    ) -> None:
        self._network, self._weights, self._gradients = network, weights, gradients
        self._gated, self._gated_grad = weights[_FIRST].new_zeros(2, *weights[_FIRST].shape)
        layers: Layers = []
        for index, layer in enumerate(network.layers):
            layers += [(f"layers.{index}.", layer), ("", network.activation)]
        self._stack = kind(
            layers[:-1], {**weights, _FIRST: self._gated}, {**gradients, _FIRST: self._gated_grad}
        )

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        self._scale = self._network.scale(self._weights.get("gates"))
        torch.mul(self._weights[_FIRST], self._scale, out=self._gated)
        return self._stack.forward(self._network.expansion.forward(x))

    def backward(self, grad: Tensor, activations: list[Tensor]) -> None:
        self._gated_grad.zero_()
        self._stack.backward(grad, activations)
        if "gates" in self._weights:
            scale_grad = torch.linalg.vecdot(self._gated_grad, self._weights[_FIRST], dim=-2)
            self._gradients["gates"].add_(scale_grad, alpha=self._network.gain * GATE_UNIT)
        self._gradients[_FIRST].add_(self._gated_grad.mul_(self._scale))
