"""Yes-or-no labels: one per row, or several."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from priorwise.errors import DataError, ModelError
from priorwise.objective.losses.base import (
    Likelihood,
    LossAndGrads,
    ValueAndGrad,
    in_shape,
    single_tensor,
)
from priorwise.objective.losses.constants import check_length, constant, positive_numbers
from priorwise.objective.losses.links import ends_with


@dataclass(frozen=True, repr=False)
class Bernoulli(Likelihood):
    """Binary cross-entropy from logits: -log sigmoid(output) if y is 1, and of -output if 0.

    Each output is a label of its own. `pos_weight`, one number or one per label, multiplies
    the cost where y is 1.
    """

    pos_weight: Any = None
    predicts_labels = True
    has_binary_labels = True

    def __post_init__(self) -> None:
        if self.pos_weight is not None:
            object.__setattr__(self, "pos_weight", positive_numbers("pos_weight", self.pos_weight))

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Bernoulli:
        return distributions.Bernoulli(logits=output, validate_args=False)

    def observed(self, distribution: Any, target: Tensor) -> Tensor:
        hint = "Give the model one logit per label, or use Categorical() with one per class."
        return in_shape(target, distribution.batch_shape, hint).to(distribution.logits.dtype)

    @property
    def weighted(self) -> bool:
        return self.pos_weight is not None

    def class_weights(self, observed: Tensor, like: Tensor) -> Tensor:
        return constant(self.pos_weight, like) * observed + (1 - observed)

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        return None if self.weighted else _bernoulli

    def class_probs(self, distribution: Any) -> Tensor:
        return torch.stack([1 - distribution.probs, distribution.probs], -1)

    def class_count(self, output: Tensor) -> int:
        return 2

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if ends_with(output, "Sigmoid", "Softmax"):
            raise ModelError(
                "The model returns probabilities, but a Bernoulli loss needs logits. "
                "Remove the final sigmoid or softmax."
            )
        labels = output.shape[-1] if output.ndim > 1 else 1
        check_length("pos_weight", self.pos_weight, labels, "labels")
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        wrong = target[(target != 0) & (target != 1)]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is neither 0 nor 1, as a Bernoulli loss needs. "
                "Recode the labels. For more classes use Categorical(), and for soft labels "
                "torch.nn.BCEWithLogitsLoss(reduction='none')."
            )


def _bernoulli(
    output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> LossAndGrads:
    signs = 1 - 2 * target.reshape(output.shape[-2:]).to(output.dtype)
    against = output * signs
    costs, slope = functional.softplus(against), against.sigmoid_().mul_(signs)
    if weight is not None:
        costs.mul_(weight.unsqueeze(-1))
        slope.mul_(weight.unsqueeze(-1))
    return costs.sum((-2, -1)), slope, {}
