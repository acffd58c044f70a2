"""The kinds of network that an estimator tries: linear, sparse, smooth and detailed."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.models.runners.chain import MLP, Linear
from priorwise.tabular.expansion import Expansion
from priorwise.tabular.features import Features

GATE_UNIT = 5.0  # gates are stored in this unit, so that they move faster than the weights
_RELU, _SILU = nn.ReLU(), nn.SiLU()


@dataclass(frozen=True)
class Design:
    """The architecture of a `Network`.

    A "linear" or "sparse" model has no hidden layer, and a "smooth" one has SiLU units. A
    "detailed" one has ReLU units, and also sees each number as ramps between its quantiles.
    If `gated`, each input has a learned multiplier. Under a prior, those of no use go to 0.
    """

    kind: str
    hidden: tuple[int, ...]
    outputs: int
    gated: bool

    def __str__(self) -> str:
        if not self.hidden:
            return "sparse linear" if self.kind == "sparse" else "linear"
        return f"{self.kind} {'x'.join(map(str, self.hidden))} network"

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
        hidden = functional.linear(
            self.expansion(x), first.weight * self.scale(self.gates), first.bias
        )
        for layer in others:
            hidden = layer(self.activation(hidden))
        return hidden

    def scale(self, gates: Tensor | None) -> Tensor | float:
        """What multiplies the first layer's weights."""
        return self.gain if gates is None else gates.unsqueeze(-2) * (self.gain * GATE_UNIT)

    def prepare(self, x: Tensor) -> Tensor:
        return self.expansion.forward(x)

    def chain(self) -> list[Linear | nn.Module]:
        first, *others = (
            Linear(f"layers.{index}.weight", f"layers.{index}.bias")
            for index in range(len(self.layers))
        )
        if self.gates is None:
            first = first._replace(gain=self.gain)
        else:
            first = first._replace(gain=self.gain * GATE_UNIT, gates="gates")
        return [first, *(each for layer in others for each in (self.activation, layer))]
