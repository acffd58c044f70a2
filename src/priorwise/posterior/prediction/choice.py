"""From a loss to the kind of prediction that it supports."""

from collections.abc import Mapping

from torch import Tensor, distributions

from priorwise.errors import DataError
from priorwise.objective.losses import Loss
from priorwise.posterior.prediction.base import Prediction
from priorwise.posterior.prediction.classes import Binary, Classes
from priorwise.posterior.prediction.quantities import Quantities
from priorwise.posterior.prediction.tiles import Tiles


def prediction(
    outputs: Tensor | Tiles, loss: Loss, learned: Mapping[str, Tensor], target_axes: int
) -> Prediction:
    likelihood = loss.likelihood
    if likelihood is None:
        return Prediction(outputs, loss, learned, target_axes)
    example = outputs[0] if isinstance(outputs, Tensor) else outputs.example
    distribution = likelihood.distribution(example, **learned)
    if not distribution.batch_shape:
        raise DataError(
            f"The model's output has shape {tuple(example.shape)}, with no axis for the rows. "
            "Give a single example as x[None]."
        )
    if isinstance(distribution, distributions.Bernoulli):
        return Binary(outputs, loss, learned, target_axes)
    if likelihood.predicts_labels or isinstance(distribution, distributions.Categorical):
        return Classes(outputs, loss, learned, target_axes)
    return Quantities(outputs, loss, learned, target_axes)
