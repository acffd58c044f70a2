"""Describes a model's parameters for the objective."""

import dataclasses
from collections.abc import Collection

from torch import Tensor, nn

from priorwise.models.inspection.fan_in import fan_in_priors
from priorwise.models.inspection.pretrained import Origin
from priorwise.models.replica import trainable
from priorwise.models.statistical import positive_parameters
from priorwise.objective.block import Site

LARGEST_UNIT_SIZE = 5.0
_SHORT_REACH = 2.0  # a fine-tuning's few steps cover less


def sites_of(
    model: nn.Module, used: Collection[str], targets: Tensor | None, origin: Origin | None = None
) -> list[Site]:
    """With `targets` that the output must match and that are far above 1, the last layer's
    prior and steps grow to their size. A prior for unit targets would overrule the data."""
    priors, positive = fan_in_priors(model), positive_parameters(model)
    origin = origin or Origin()
    pretrained = origin.pretrained - positive
    sites = [
        Site(name, tuple(weight.shape), *priors[name], name in positive, 1.0, name in pretrained)
        for name, weight in trainable(model).items()
    ]
    size = 0.0 if targets is None else upper_quartile(targets.float().abs())
    layers = [
        s.name for s in sites if s.name in used and len(s.shape) > 1 and s.name.endswith("weight")
    ]
    reach = _SHORT_REACH if origin.fine_tuning else LARGEST_UNIT_SIZE
    if targets is None or size <= reach or not layers:
        return sites
    spread = max(1.0, upper_quartile((targets - targets.float().median(0).values).abs()))
    gains = {layers[-1]: spread, layers[-1].removesuffix("weight") + "bias": size}
    return [
        dataclasses.replace(s, spread=s.spread * gains[s.name], gain=gains[s.name])
        if s.name in gains
        else s
        for s in sites
    ]


def upper_quartile(values: Tensor) -> float:
    """A size that outliers cannot set."""
    return float(values.flatten().kthvalue(1 + 3 * (values.numel() - 1) // 4).values)
