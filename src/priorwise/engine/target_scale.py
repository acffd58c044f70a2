"""Fits the default priors to targets that are far larger than 1.

A prior for unit targets would overrule the data: the best fit would leave the weights near 0 and
take the targets for noise.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise._util.randomness import forked_rng
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.replica import call, replicate, trainable
from priorwise.objective.block import Site

_LARGEST_UNIT_SIZE = 5.0
_LARGEST_FINE_TUNED_SIZE = 2.0  # a fine-tuning's few steps cover less
_PRIOR_DRAWS = 16
_ROWS_PER_SQUARED_GAP = 20  # with more, the data pay for moving that far out in the prior


def sites_for_targets(info: ModelInfo, targets: Tensor) -> Sequence[Site]:
    """The model's sites, with the last layer's prior and steps grown to the targets' size."""
    size = _upper_quartile(targets.float().abs())
    matrices = [s.name for s in info.used_sites if len(s.shape) > 1 and s.name.endswith("weight")]
    largest = _LARGEST_FINE_TUNED_SIZE if info.fine_tuning else _LARGEST_UNIT_SIZE
    if size <= largest or not matrices:
        return info.sites
    spread = max(1.0, _upper_quartile((targets - targets.float().median(0).values).abs()))
    gains = {matrices[-1]: spread, matrices[-1].removesuffix("weight") + "bias": size}
    return [
        dataclasses.replace(site, spread=site.spread * gains[site.name], gain=gains[site.name])
        if site.name in gains
        else site
        for site in info.sites
    ]


@torch.no_grad()
def check_prior_predictive(info: ModelInfo, sites: Sequence[Site], rows: int) -> None:
    """Refuses targets that the model's output cannot reach under draws from the default priors.

    This is for bare parameters, of which nothing says which carry the targets' units.
    """
    batch = info.batch
    size = _upper_quartile(batch.target.float().abs())
    if size <= _LARGEST_UNIT_SIZE or any(site.gain > 1 for site in sites):
        return
    weights = {name: weight.detach().clone() for name, weight in trainable(info.model).items()}
    replica, output_size = replicate(info.model, weights).eval(), 0.0
    with forked_rng(0, batch.target.device):
        for _ in range(_PRIOR_DRAWS):
            for site in sites:
                drawn = weights[site.name].normal_(site.centre, site.spread)
                if site.positive:
                    drawn.exp_()
            try:
                output = call(replica, batch.map(Tensor.clone))
            except DataError:  # not every draw need be valid
                return
            output_size = max(output_size, _upper_quartile(output.abs().nan_to_num(torch.inf)))
    if size > output_size * max(2.0, (rows / _ROWS_PER_SQUARED_GAP) ** 0.5):
        raise ObjectiveError(
            f"The targets reach {size:.3g}, but under the default priors the model's output only "
            f"reaches {output_size:.3g}, so the fit would take them for noise. Standardise them, "
            "or give priors in their units, such as "
            f"{{{sites[0].name!r}: pw.KL(Normal(0, {size:.3g}))}}."
        )


def _upper_quartile(values: Tensor) -> float:
    """A size that outliers cannot set."""
    return float(values.flatten().kthvalue(1 + 3 * (values.numel() - 1) // 4).values)
