"""Yes-or-no labels: one per row, or several."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, distributions

from priorwise.errors import DataError, ModelError
from priorwise.objective.losses.base import Likelihood, in_shape, single_tensor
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
