"""The three kinds of model that an estimator tries: linear, smooth and detailed."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.models.runners.base import Weights
from priorwise.models.runners.dense import MLP, DenseStack, Layers, Stack
from priorwise.tabular.features import Features

GATE_UNIT = 5.0  # gates are stored in this unit, so that they move faster than the weights
_SOFT_LIMIT = 3.0  # standard deviations, beyond which a network sees a number's logarithm
_NARROWEST_RAMP = 1e-6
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


class Expansion(nn.Module):
    """The layer that turns a table's columns into a network's inputs, all centred.

    The `plain` first columns pass through. Ramp i rises from 0 to 1 in column `places[i]`, from
    `starts[i]` at rate `slopes[i]`. Indicator j is 1 where column `code_places[j]` is `codes[j]`.
    It works one batch at a time, since the inputs of all the rows might not fit in memory.
    """

    places: Tensor
    starts: Tensor
    slopes: Tensor
    means: Tensor
    code_places: Tensor
    codes: Tensor
    shares: Tensor

    def __init__(self, features: Features, kind: str) -> None:
        super().__init__()
        self.softens = kind != "linear"
        self.plain = len(features.numbers) + features.flags
        if not self.plain and not features.categories:
            self.plain = 1  # a table with no usable column has a constant one
        ramps = _ramps(features) if kind == "detailed" else []
        levels = [
            (place, code, share)
            for place, category in enumerate(features.categories, self.plain)
            for code, share in zip(category.codes, category.shares, strict=True)
        ]
        self._register(ramps, "places", "starts", "slopes", "means")
        self._register(levels, "code_places", "codes", "shares")
        self.width = self.plain + len(ramps) + len(levels)
        # A category sets one input, however many it adds to the fan-in.
        active = self.width - len(levels) + len(features.categories)
        self.gain = math.sqrt(self.width / active)

    def _register(self, records: list, *names: str) -> None:
        """Makes a buffer of each field of the records. The first is a column's index."""
        for index, name in enumerate(names):
            values = [record[index] for record in records]
            dtype = torch.float32 if index else torch.long
            self.register_buffer(name, torch.tensor(values, dtype=dtype), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        plain = x[:, : self.plain]
        parts = [(plain / _SOFT_LIMIT).asinh() * _SOFT_LIMIT if self.softens else plain]
        if len(self.places):
            ramps = x.index_select(1, self.places).sub_(self.starts).mul_(self.slopes)
            parts.append(ramps.clamp_(0, 1).sub_(self.means))
        if len(self.codes):
            parts.append((x.index_select(1, self.code_places) == self.codes).to(x) - self.shares)
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _ramps(features: Features) -> list[tuple[int, float, float, float]]:
    """The column, start, slope and mean of a ramp between each two neighbouring knots."""
    ramps = []
    for place, number in enumerate(features.numbers):
        intervals = len(number.knots) - 1
        if intervals < 2:
            continue
        for index, (low, high) in enumerate(itertools.pairwise(number.knots)):
            slope = 1 / max(high - low, _NARROWEST_RAMP)
            ramps.append((place, low, slope, 1 - (index + 0.5) / intervals))
    return ramps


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
