"""Refuses targets that a model of bare parameters cannot reach under its default priors.

Such a model is never standardised, and `exact/default_priors.py` may find no size for its
parameters. A prior for unit targets would then overrule the data: the best fit would leave the
weights near 0 and take the targets for noise.
"""

import torch
from torch import Tensor

from priorwise._util.randomness import forked_rng
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.replica import call, replicate, trainable

_LARGEST_UNIT_SIZE = 5.0
_PRIOR_DRAWS = 16
_ROWS_PER_SQUARED_GAP = 20  # with more, the data pay for moving that far out in the prior


@torch.no_grad()
def check_prior_predictive(info: ModelInfo, rows: int) -> None:
    """Refuses targets that the model's output cannot reach under draws from the default priors.

    This is for bare parameters, of which nothing says which carry the targets' units.
    """
    batch, sites = info.batch, info.sites
    size = _upper_quartile(batch.target.float().abs())
    if size <= _LARGEST_UNIT_SIZE:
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
