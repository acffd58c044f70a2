"""Losses: what one example costs, given the model's output.

Read `loss` first: its `Loss` and `Likelihood` say how to add one.
"""

from typing import Any

from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.losses.censored import Censored
from priorwise.objective.losses.counts import NegativeBinomial, ZeroInflated
from priorwise.objective.losses.custom import FromDistribution, Unstated
from priorwise.objective.losses.custom import FunctionLoss as FunctionLoss
from priorwise.objective.losses.custom import as_loss as as_loss
from priorwise.objective.losses.discrete import (
    Bernoulli,
    Categorical,
    Poisson,
    Tokens,
    class_axes_of,
)
from priorwise.objective.losses.location_scale import Gaussian, Laplace, StudentT
from priorwise.objective.losses.loss import Likelihood, Loss, single_tensor
from priorwise.objective.losses.ordinal import Ordinal
from priorwise.objective.losses.predictive import Predictive
from priorwise.objective.losses.returned import Returned
from priorwise.objective.losses.robust import BetaRobust, GammaRobust

__all__ = [
    "Bernoulli",
    "BetaRobust",
    "Categorical",
    "Censored",
    "FromDistribution",
    "GammaRobust",
    "Gaussian",
    "Laplace",
    "Likelihood",
    "Loss",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "Predictive",
    "Returned",
    "StudentT",
    "Tokens",
    "Unstated",
    "ZeroInflated",
]


def default_loss(output: Any, target: Tensor) -> Loss:
    """Categorical for class numbers, Bernoulli for several 0/1 labels, and Gaussian for floats.

    It refuses to guess if in doubt.
    """
    output = single_tensor(output, "the default loss")
    width = output.shape[-1] if output.ndim > 1 else 1
    if not target.is_floating_point():
        axes = class_axes_of(output, target)
        if len(axes) == 1 and axes[0] != output.ndim - 1:
            return Categorical(dim=axes[0])
        if width == 1:
            doubt = "The targets are integers but the model has one output"
        elif target.shape[1:] == output.shape[1:]:
            is_one_hot = (target.sum(-1) == 1).all()
            if ((target == 0) | (target == 1)).all() and not is_one_hot:
                return Bernoulli()
            doubt = "The targets are integers, one for each of the model's outputs"
        else:
            return Categorical()
    elif ((target == 0) | (target == 1)).all():
        doubt = "The targets are floats that are all 0 or 1"
    elif width > 1 and target.numel() == len(target) and (target % 1 == 0).all():
        doubt = f"The targets are whole numbers stored as floats and the model has {width} outputs"
    else:
        return Gaussian()
    raise ObjectiveError(
        f"{doubt}, so they could be classes or quantities. Say which with `loss`: "
        "pw.losses.Categorical() for class numbers, with one output per class, "
        "pw.losses.Bernoulli() for yes-or-no labels, pw.losses.Poisson() for counts, "
        "or pw.losses.Gaussian()."
    )
