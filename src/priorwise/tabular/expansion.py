"""The layer that turns a table's columns into a network's inputs."""

import itertools
import math

import torch
from torch import Tensor, nn

from priorwise.tabular.features import Features

_SOFT_LIMIT = 3.0  # standard deviations, beyond which a network sees a number's logarithm
_NARROWEST_RAMP = 1e-6


class Expansion(nn.Module):
    """The layer that turns a table's columns into a network's inputs, all centred.

    The `plain` first columns pass through, and the `skewed` ones come again with their warps.
    Ramp i rises from 0 to 1 in column `places[i]`, from `starts[i]` at rate `slopes[i]`.
    Indicator j is 1 where column `code_places[j]` is `codes[j]`.
    It works one batch at a time, since the inputs of all the rows might not fit in memory.
    """

    skewed: Tensor
    ends: Tensor
    widths: Tensor
    centres: Tensor
    scales: Tensor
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
        numbers = enumerate(features.numbers if self.softens else ())
        warps = [(place, *number.warp) for place, number in numbers if number.warp]
        self._register(warps, "skewed", "ends", "widths", "centres", "scales")
        self._register(ramps, "places", "starts", "slopes", "means")
        self._register(levels, "code_places", "codes", "shares")
        self.width = self.plain + len(warps) + len(ramps) + len(levels)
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
        if len(self.skewed):
            warped = x.index_select(1, self.skewed).sub_(self.ends).div_(self.widths).asinh_()
            plain = torch.cat([plain, warped.sub_(self.centres).div_(self.scales)], 1)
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
