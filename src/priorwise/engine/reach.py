"""Whether the default priors of a few bare parameters can reach the targets at all.

If they cannot, the best fit leaves the parameters near 0 and takes the targets for noise. A last
layer's prior is widened instead, but nothing says which bare parameters carry the targets' units.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.inspection.sites import LARGEST_UNIT_SIZE, upper_quartile
from priorwise.models.replica import call, replicate, trainable
from priorwise.objective.block import Site

_DRAWS = 16
_ROWS_PER_SQUARED_GAP = 20  # with more, the data pay for moving that far out in the prior


@torch.no_grad()
def refuse_unreachable(model: nn.Module, sites: Sequence[Site], batch: Batch, rows: int) -> None:
    size = upper_quartile(batch.target.float().abs())
    if size <= LARGEST_UNIT_SIZE or any(site.gain > 1 for site in sites):
        return
    weights = {name: weight.detach().clone() for name, weight in trainable(model).items()}
    replica, reach = replicate(model, weights).eval(), 0.0
    with forked_rng(0, batch.target.device):
        for _ in range(_DRAWS):
            for site in sites:
                drawn = weights[site.name].normal_(site.centre, site.spread)
                drawn.copy_(drawn.exp() if site.positive else drawn)
            try:
                output = call(replica, batch.map(Tensor.clone))
            except DataError:  # not every draw need be valid
                return
            reach = max(reach, upper_quartile(output.abs().nan_to_num(torch.inf)))
    if size > reach * max(2.0, (rows / _ROWS_PER_SQUARED_GAP) ** 0.5):
        raise ObjectiveError(
            f"The targets reach {size:.3g}, but under the default priors the model's output only "
            f"reaches {reach:.3g}, so the fit would take them for noise. Standardise them, or give "
            f"priors in their units, such as {{{sites[0].name!r}: pw.KL(Normal(0, {size:.3g}))}}."
        )
