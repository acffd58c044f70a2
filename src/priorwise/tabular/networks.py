"""The three kinds of model that an estimator tries."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.models.runners.dense import DenseStack, Fronted
from priorwise.tabular.features import Features

GATE_UNIT = 5.0  # gates are stored in this unit, so that they move faster than the weights
_SOFT_LIMIT = 3.0  # standard deviations, beyond which a network sees a number's logarithm
_NARROWEST_RAMP = 1e-6
_FIRST = "layers.0.weight"
_RELU, _SILU = nn.ReLU(), nn.SiLU()


@dataclass(frozen=True)
class Design:
    """A "linear" model has no hidden layer, and a "smooth" one has SiLU units. A "detailed" one
    has ReLU units, and also sees each number as ramps between its quantiles, to follow steps.

    If `gated`, each input has a learned multiplier. Under a prior, those of no use go to 0.
    """

    kind: str
    hidden: tuple[int, ...]
    outputs: int
    gated: bool

    def __str__(self) -> str:
        return f"{self.kind} {'x'.join(map(str, self.hidden))} network" if self.hidden else "linear"


class Expansion(nn.Module):
    """Widens one batch at a time, since one-hot codes and ramps would not fit in memory for all."""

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
        self.plain = len(features.numbers) + features.flags or int(not features.categories)
        ramps = [
            (place, low, 1 / max(high - low, _NARROWEST_RAMP), 1 - (i + 0.5) / (len(n.knots) - 1))
            for place, n in enumerate(features.numbers)
            for i, (low, high) in enumerate(itertools.pairwise(n.knots))
            if kind == "detailed" and len(n.knots) > 2
        ]
        levels = [
            (place, code, share)
            for place, category in enumerate(features.categories, self.plain)
            for code, share in zip(category.codes, category.shares, strict=True)
        ]
        self._keep(ramps, "places", "starts", "slopes", "means")
        self._keep(levels, "code_places", "codes", "shares")
        self.width = self.plain + len(ramps) + len(levels)
        # A category sets one input, however many it adds to the fan-in.
        active = self.width - len(levels) + len(features.categories)
        self.gain = math.sqrt(self.width / active)

    def _keep(self, records: list, *names: str) -> None:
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


class Network(Fronted):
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
        """Not a submodule, since a saved posterior lists those."""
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

    def dense_layers(self) -> list[tuple[str, nn.Module]]:
        pairs = [
            ((f"layers.{i}.", own), ("", self.activation)) for i, own in enumerate(self.layers)
        ]
        return [*itertools.chain(*pairs)][:-1]

    def stack(
        self, kind: type[DenseStack], weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor]
    ) -> "_ByHand":
        return _ByHand(self, kind, weights, gradients)


class _ByHand:
    """A network without autograd: a plain stack, whose first weights are the gated ones."""

    def __init__(
        self,
        network: Network,
        kind: type[DenseStack],
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
    ) -> None:
        self._network, self._weights, self._gradients = network, weights, gradients
        self._gated, self._pull = weights[_FIRST].new_zeros(2, *weights[_FIRST].shape)
        self._stack = kind(
            network.dense_layers(),
            {**weights, _FIRST: self._gated},
            {**gradients, _FIRST: self._pull},
        )

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        self._scale = self._network.scale(self._weights.get("gates"))
        torch.mul(self._weights[_FIRST], self._scale, out=self._gated)
        return self._stack.forward(self._network.expansion.forward(x))

    def backward(self, slope: Tensor, values: list[Tensor]) -> None:
        self._pull.zero_()
        self._stack.backward(slope, values)
        if "gates" in self._weights:
            along_scale = torch.linalg.vecdot(self._pull, self._weights[_FIRST], dim=-2)
            self._gradients["gates"].add_(along_scale, alpha=self._network.gain * GATE_UNIT)
        self._gradients[_FIRST].add_(self._pull.mul_(self._scale))
