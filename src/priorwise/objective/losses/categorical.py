"""One label among several classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.objective.losses.base import (
    Likelihood,
    LossAndGrads,
    ValueAndGrad,
    in_shape,
    single_tensor,
)
from priorwise.objective.losses.constants import check_length, constant, positive_numbers

_TORCH_IGNORES = -100  # as a label it is refused, unless the user names it


@dataclass(frozen=True, repr=False)
class Categorical(Likelihood):
    """Cross-entropy: -class_weight[y] * log softmax(output)[y], for labels 0 to C - 1.

    `dim` is the output's axis of classes. Its other axes, such as time, are summed over.
    A label equal to `ignore_index` is padding, and counts nowhere.
    """

    dim: int = -1
    class_weight: Any = None
    ignore_index: int | None = None
    predicts_labels = True
    class_axes = 1

    def __post_init__(self) -> None:
        if type(self.dim) is not int or self.dim == 0:
            raise ObjectiveError(
                f"dim must be the output's axis of classes, such as 1 or -1, not {self.dim!r}. "
                "Weights go by name: Categorical(class_weight=...)."
            )
        if self.ignore_index is not None and type(self.ignore_index) is not int:
            raise ObjectiveError(f"ignore_index must be an int, not {self.ignore_index!r}.")
        if self.class_weight is not None:
            weights = positive_numbers("class_weight", self.class_weight, or_zero=True)
            if not isinstance(weights, tuple):
                raise ObjectiveError(f"class_weight must be one number per class, not {weights}.")
            object.__setattr__(self, "class_weight", weights)

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=output.movedim(self.dim, -1), validate_args=False)

    def observed(self, distribution: distributions.Distribution, target: Tensor) -> Tensor:
        return _labels(target, distribution.batch_shape)

    def counted(self, observed: Tensor) -> Tensor | None:
        return None if self.ignore_index is None else observed != self.ignore_index

    @property
    def weighted(self) -> bool:
        return self.class_weight is not None

    def class_weights(self, observed: Tensor, like: Tensor) -> Tensor:
        # Padding costs nothing, so any weight will do for it.
        return constant(self.class_weight, like)[observed.clamp(0, len(self.class_weight) - 1)]

    def _costs(self, output: Tensor, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        logits = output if output.ndim == 2 else output.movedim(self.dim, 1)
        labels = _labels(target, logits.shape[:1] + logits.shape[2:])
        padding = _TORCH_IGNORES if self.ignore_index is None else self.ignore_index
        costs = functional.cross_entropy(logits, labels, ignore_index=padding, reduction="none")
        return costs if self.class_weight is None else costs * self.class_weights(labels, costs)

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        return None if self.weighted or self.ignore_index is not None else _categorical

    def class_count(self, output: Tensor) -> int:
        return output.shape[self.dim]

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if abs(self.dim) >= max(output.ndim, 2):
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, so dim={self.dim} is not "
                "an axis of classes. Name an axis after the first, which holds the rows."
            )
        if output.ndim < 2 or output.shape[self.dim] < 2:
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but a categorical loss "
                "needs one logit for each of at least two classes. Widen the last layer, or use "
                "pw.losses.Bernoulli() for a single logit."
            )
        is_probability = (output >= 0).all() and (output.sum(self.dim) - 1).abs().max() < 1e-5
        if is_probability:
            raise ModelError(
                "The model returns probabilities, but a categorical loss needs logits. "
                "Remove the final softmax."
            )
        check_length("class_weight", self.class_weight, output.shape[self.dim], "classes")
        return {}

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        classes = output.shape[self.dim]
        labels = target.to(torch.float64 if target.is_floating_point() else torch.long)
        labels = labels if self.ignore_index is None else labels[labels != self.ignore_index]
        wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is out of range: the model has {classes} "
                f"outputs, so labels must be whole numbers from 0 to {classes - 1}. "
                "Renumber the classes, or widen the last layer. If it marks padding, say so: "
                f"Categorical(ignore_index={math.floor(wrong[0])})."
            )


def _labels(target: Tensor, shape: tuple[int, ...]) -> Tensor:
    hint = (
        "Give class numbers rather than one-hot rows. If the classes are not on the output's "
        "last axis, name theirs: Categorical(dim=1)."
    )
    return in_shape(target, shape, hint).long()


def _categorical(
    output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> LossAndGrads:
    # With the rows last, torch's softmax works on several of them at once.
    logs = output.mT.log_softmax(-2)
    labels = target.long().view(1, -1).expand(*logs.shape[:-2], 1, -1)
    chosen = logs.gather(-2, labels)
    slope = logs.exp_().scatter_(-2, labels, chosen.expm1())
    if weight is not None:
        chosen.mul_(weight.unsqueeze(-2))
        slope.mul_(weight.unsqueeze(-2))
    return chosen.sum((-2, -1)).neg_(), slope.mT, {}
