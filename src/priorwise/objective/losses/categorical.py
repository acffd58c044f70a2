"""One label among several classes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from priorwise.errors import DataError, ModelError
from priorwise.objective.losses.base import Likelihood, in_shape, per_row, single_tensor


@dataclass(frozen=True, repr=False)
class Categorical(Likelihood):
    """Cross-entropy: -log softmax(output)[y], for labels 0 to C - 1.

    `dim` is the output's axis of classes. Its other axes, such as time, are summed over.
    """

    dim: int = -1
    predicts_labels = True

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=output.movedim(self.dim, -1), validate_args=False)

    def observed(self, distribution: distributions.Distribution, target: Tensor) -> Tensor:
        return _labels(target, distribution.batch_shape)

    def __call__(self, output: Tensor, target: Tensor, /, **learned: Tensor) -> Tensor:
        logits = output if output.ndim == 2 else output.movedim(self.dim, 1)
        labels = _labels(target, logits.shape[:1] + logits.shape[2:])
        return per_row(functional.cross_entropy(logits, labels, reduction="none"))

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if output.ndim < 2 or output.shape[self.dim] < 2:
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but a categorical loss "
                "needs one logit for each of at least two classes. Widen the last layer."
            )
        is_probability = (output >= 0).all() and (output.sum(self.dim) - 1).abs().max() < 1e-5
        if is_probability:
            raise ModelError(
                "The model returns probabilities, but a categorical loss needs logits. "
                "Remove the final softmax."
            )
        return {}

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        classes = output.shape[self.dim]
        labels = target.to(torch.float64 if target.is_floating_point() else torch.long)
        wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is out of range: the model has {classes} "
                f"outputs, so labels must be whole numbers from 0 to {classes - 1}. "
                "Renumber the classes, or widen the last layer."
            )


def _labels(target: Tensor, shape: tuple[int, ...]) -> Tensor:
    hint = (
        "Give class numbers rather than one-hot rows. If the classes are not on the output's "
        "last axis, name theirs: Categorical(dim=1)."
    )
    return in_shape(target, shape, hint).long()
