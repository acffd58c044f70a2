"""Where the members of an ensemble start."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.data.batches import as_tensor
from priorwise.engine.fine_tuning import start_sigma
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site

_PLAIN_SPREAD = 0.5
_TRAINED_SPREAD = 0.1


def scattered(
    sites: Sequence[Site], weights: Mapping[str, Tensor], count: int, plain: bool, given: Any
) -> dict[str, Tensor]:
    """Each parameter's `count` starting locations: those `given` by name, or else chosen here.

    Weights that may have been trained are only nudged, never drawn anew.
    """
    given = _checked(given or {}, sites, weights, count)
    starts = {}
    for site in sites:
        weight = weights[site.name].detach()
        noise = torch.randn(count, *site.shape, dtype=weight.dtype, device=weight.device)
        if site.name in given:
            starts[site.name] = given[site.name].log() if site.positive else given[site.name]
        elif site.positive:
            starts[site.name] = weight.log() + _PLAIN_SPREAD * noise
        elif site.pretrained and not plain:
            starts[site.name] = weight + start_sigma(site, weight) * noise
        elif plain:
            spread = torch.where(weight == 0, site.spread, _PLAIN_SPREAD * weight.abs())
            starts[site.name] = weight + spread * noise
        elif _is_untrained(weight):
            # Its entries are independent and symmetric, so a shuffle is as good as a new draw.
            order = torch.rand(count, site.size, device=weight.device).argsort(1)
            starts[site.name] = weight.flatten()[order].view_as(noise) * noise.sign()
        else:
            starts[site.name] = (
                weight + _TRAINED_SPREAD * (weight - site.centre).abs().mean() * noise
            )
    return starts


def _is_untrained(weight: Tensor) -> bool:
    """Whether a matrix just fills one of the ranges that torch's layers start in. A few steps of
    training take some entry outside, long before `detect_pretrained` could tell."""
    if weight.ndim < 2:
        return False
    inputs, outputs = weight[0].numel(), weight[:, 0].numel()
    squared_bounds = [1 / inputs]
    if weight.numel() > 400:  # attention's and recurrent layers'; fewer entries could fit by chance
        squared_bounds += [6 / (inputs + outputs), *(gates / outputs for gates in (1, 3, 4))]
    shares = (float(weight.abs().max()) / math.sqrt(bound) for bound in squared_bounds)
    return any(1 - 8 / weight.numel() <= share <= 1 + 1e-6 for share in shares)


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
