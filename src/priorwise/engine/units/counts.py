"""The default prior and start of a last layer that gives the logarithms of counts' means.

Counts cannot be standardised, so the prior moves to them instead: the bias is centred on their
level, and the matrix is scaled to how much they vary.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.engine.units.probe import Probe
from priorwise.models.units import Units
from priorwise.objective.block import Site

_HALF_A_COUNT = 0.5  # as Jeffreys's prior adds, so that zeros alone have a level
_WILD = 6.0  # median deviations of the log-rates, and at least nats, above their median
_SAME = 0.05  # loose enough for 16 bits


class CountUnits(NamedTuple):
    """A last layer's parameters, each unit's log-mean count, and the sd of the log-rates."""

    matrix: str
    bias: str
    levels: list[float]
    scale: float

    def moved(self, site: Site) -> Site:
        """The site, with its prior in these units."""
        if site.name == self.matrix:
            return dataclasses.replace(site, spread=site.spread * self.scale)
        if site.name != self.bias:
            return site
        low, high = min(self.levels), max(self.levels)
        return dataclasses.replace(
            site, centre=(low + high) / 2, spread=max(site.spread, (high - low) / 2)
        )

    def started(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """New weights, with the last layer's in these units."""
        levels, matrix = weights[self.bias].new_tensor(self.levels), weights[self.matrix]
        return {**weights, self.bias: levels, self.matrix: matrix * self.scale}


@torch.no_grad()
def count_units(probe: Probe, units: Units) -> CountUnits | None:
    """Those of a fresh last layer whose result is the output, or is that but for an offset."""

    def converted(batch: Batch) -> Batch:
        return units.for_training(batch, probe.dtype).map(lambda t: t.to(probe.batch.target.device))

    flow = probe.flow({}, batch := converted(probe.batch))
    if len(flow.last) != 1 or not isinstance(flow.output, Tensor):
        return None
    layer = flow.layers[flow.last[0]]
    width = layer.result.shape[layer.axis]
    bias = probe.bias(layer, width)
    if not (bias and layer.matrices and probe.is_fresh(layer)):
        return None

    def output_at(value: Tensor | float, batch: Batch = batch) -> Tensor:
        return probe.output_at(flow.last, lambda _: value, batch).cpu().double()

    offsets = output_at(0.0)
    if not all(((output_at(at) - offsets) / at - 1).abs().max() < _SAME for at in (-4.0, 4.0)):
        return None
    # Each unit has its own level if it feeds one place on an axis of the output.
    ramp = torch.arange(width).to(layer.result).view(-1, *[1] * (-1 - layer.axis))
    places = output_at(ramp) - offsets
    is_on_axis = places.ndim >= -layer.axis and places.shape[layer.axis] == width > 1
    axis = layer.axis if is_on_axis and (places - ramp.cpu()).abs().max() <= 0.5 else None
    found = []
    for each, weight in zip(probe.sample, probe.row_weights, strict=True):
        shape = (each.rows, *offsets.shape[1:])
        offset = output_at(0.0, converted(each)) if offsets.any() else offsets.new_zeros(shape)
        if (rows := _by_column(each.target, offset, weight, axis)) is None:
            return None
        found.append(rows)
    columns = torch.cat(found, 2).unbind(1)
    if not all(
        each.isfinite().all() and (each[0] >= 0).all() and each[2].any() for each in columns
    ):
        return None  # the inspection says what is wrong with them
    levels, scales = zip(*(_level_and_scale(*each) for each in columns), strict=True)
    # Any further units give the logits of extra zeros.
    levels = levels * width if axis is None else (*levels, *[0.0] * (width - len(levels)))
    scale = math.sqrt(sum(each**2 for each in scales) / len(scales))
    return CountUnits(layer.matrices[0], bias, [round(n, 2) for n in levels], float(f"{scale:.2g}"))


def _by_column(
    target: Tensor, offsets: Tensor, by_row: Tensor | None, axis: int | None
) -> Tensor | None:
    """The counts, their offsets and their weights, as (3, column, entry), if their shapes agree."""
    counts = target.cpu().double()
    if axis == -1 and 2 * counts.numel() == offsets.numel():
        offsets = offsets.chunk(2, -1)[0]
    if counts.numel() != offsets.numel():
        return None
    weight = torch.ones_like(offsets)
    if by_row is not None:
        weight = weight * by_row.to(weight).view(-1, *[1] * (offsets.ndim - 1))
    whole = torch.stack([counts.view_as(offsets), offsets, weight])
    return whole.reshape(3, 1, -1) if axis is None else whole.movedim(axis, 1).flatten(2)


def _level_and_scale(counts: Tensor, offsets: Tensor, weight: Tensor) -> tuple[float, float]:
    """The log of the mean rate, and the sd of a log-normal that varies as much as the counts.

    That sd is at most 1: rare counts vary more by chance alone, and say little about their rates.
    """
    log_rates = counts.log() - offsets
    if len(seen := log_rates[counts > 0]):
        deviation = max(1.0, float((seen - seen.median()).abs().median()))
        weight = weight * (log_rates <= seen.median() + _WILD * deviation)
    total = weight @ counts + _HALF_A_COUNT
    level = total.log() - (offsets + weight.log()).logsumexp(0)
    means = (level + offsets).exp()
    # Pearson's statistic, which is taken to be at least what chance alone would give.
    dispersion = torch.maximum(weight @ (counts - means).square().div(means), weight.sum())
    return float(level), min(1.0, math.sqrt(math.log1p(dispersion / total)))
