"""The three kinds of model that an estimator tries."""

import itertools
import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise.tabular.features import Features

GATE_UNIT = 5.0  # gates are stored in this unit, so that they move faster than the weights
_SOFT_LIMIT = 3.0  # standard deviations, beyond which a network sees a number's logarithm
_NARROWEST_RAMP = 1e-6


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
            ramps = (x.index_select(1, self.places) - self.starts) * self.slopes
            parts.append(ramps.clamp(0, 1) - self.means)
        if len(self.codes):
            parts.append((x.index_select(1, self.code_places) == self.codes).to(x) - self.shares)
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Network(nn.Module):
    def __init__(self, features: Features, design: Design) -> None:
        super().__init__()
        self.expansion = Expansion(features, design.kind)
        widths = [self.expansion.width, *design.hidden, design.outputs]
        self.layers = nn.ModuleList(
            nn.Linear(*pair, dtype=torch.float32) for pair in itertools.pairwise(widths)
        )
        self.activation = functional.relu if design.kind == "detailed" else functional.silu
        self.gain = self.expansion.gain if design.hidden else 1.0
        start = torch.full([widths[0]], 1 / GATE_UNIT, dtype=torch.float32)
        self.gates = nn.Parameter(start) if design.gated else None

    def forward(self, x: Tensor) -> Tensor:
        first, *others = cast(list[nn.Linear], list(self.layers))
        scale = self.gain if self.gates is None else self.gates * (self.gain * GATE_UNIT)
        hidden = functional.linear(self.expansion(x), first.weight * scale, first.bias)
        for layer in others:
            hidden = layer(self.activation(hidden))
        return hidden
