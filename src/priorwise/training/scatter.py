"""Where the members of an ensemble start."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.network.batches import as_tensor
from priorwise.objective.block import Site

_PLAIN_SPREAD = 0.5
_TRAINED_SPREAD = 0.1


def scattered(
    sites: Sequence[Site], weights: Mapping[str, Tensor], count: int, plain: bool, given: Any
) -> dict[str, Tensor]:
    """Each parameter's `count` starting locations: those `given` by name, or else chosen here.

    Weights that may be pretrained are only nudged, never drawn anew.
    """
    given = _checked(given or {}, sites, weights, count)
    matrices = [s for s in sites if len(s.shape) > 1 and s.spread < 1]
    untrained = bool(matrices) and all(_looks_uniform(weights[s.name]) for s in matrices)
    starts = {}
    for site in sites:
        weight = weights[site.name].detach()
        noise = torch.randn(count, *site.shape, dtype=weight.dtype, device=weight.device)
        if site.name in given:
            starts[site.name] = given[site.name].log() if site.positive else given[site.name]
        elif site.positive:
            starts[site.name] = weight.log() + _PLAIN_SPREAD * noise
        elif plain:
            spread = torch.where(weight == 0, site.spread, _PLAIN_SPREAD * weight.abs())
            starts[site.name] = weight + spread * noise
        elif untrained and site.centre == 0:
            # Its entries are independent and symmetric, so a shuffle is as good as a new draw.
            order = torch.rand(count, site.size, device=weight.device).argsort(1)
            starts[site.name] = weight.flatten()[order].view_as(noise) * noise.sign()
        else:
            starts[site.name] = (
                weight + _TRAINED_SPREAD * (weight - site.centre).abs().mean() * noise
            )
    return starts


def _looks_uniform(weight: Tensor) -> bool:
    """As torch's layers start. Training soon gives the entries tails."""
    largest, size = weight.detach().abs().max(), weight.detach().square().mean().sqrt()
    return bool(largest <= math.sqrt(3) * size * (1 + 2.5 / math.sqrt(weight.numel())))


def _checked(
    given: Any, sites: Sequence[Site], weights: Mapping[str, Tensor], count: int
) -> dict[str, Tensor]:
    by_name = {site.name: site for site in sites}
    if not isinstance(given, Mapping) or given.keys() - by_name.keys():
        raise ObjectiveError(
            f"start must be a dict whose keys are trainable parameters, such as {sites[0].name!r}."
        )
    checked = {}
    for name, values in given.items():
        start, site = as_tensor(values, weights[name].dtype).to(weights[name]), by_name[name]
        valid = (start.log() if site.positive else start).isfinite().all()
        if start.shape != (count, *site.shape) or not valid:
            raise ObjectiveError(
                f"start[{name!r}] must hold {'positive' if site.positive else 'finite'} values of "
                f"shape {(count, *site.shape)}, one row per member. It has {tuple(start.shape)}."
            )
        checked[name] = start
    return checked
