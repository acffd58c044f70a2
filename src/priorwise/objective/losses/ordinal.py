"""The likelihood of classes that have an order, such as ratings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal
from torch.nn.functional import logsigmoid, pad

from priorwise._util.checks import count
from priorwise._util.devices import widest_dtype
from priorwise.errors import DataError, ModelError
from priorwise.objective.losses.loss import Likelihood, in_shape, single_tensor


@dataclass(frozen=True, repr=False)
class Ordinal(Likelihood):
    """The ordered logistic loss, P(y <= k) = sigmoid(cutpoint[k] - output), for labels from 0.

    The model has one output. The first cutpoint is learned, and so are the gaps to the others.
    They take the place of an intercept, so the model needs no bias.
    """

    classes: int
    predicts_labels = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", count("classes", self.classes, least=3))

    @staticmethod
    def cutpoints(first_cutpoint: Tensor, log_gaps: Tensor) -> Tensor:
        """All the cutpoints: `Ordinal.cutpoints(**posterior.learned)`."""
        return first_cutpoint + pad(log_gaps.exp().cumsum(-1), (1, 0))

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Categorical:
        margins = self.cutpoints(**learned) - output.reshape(len(output), 1)
        # A difference of sigmoids as a product, which stays accurate in both tails.
        widths = pad((-(-learned["log_gaps"].exp()).expm1()).log(), (1, 1))
        logits = pad(logsigmoid(margins), (0, 1)) + pad(logsigmoid(-margins), (1, 0)) + widths
        return Categorical(logits=logits, validate_args=False)

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        return in_shape(target, distribution.batch_shape, "Give one label for each row.").long()

    def class_count(self, output: Tensor) -> int:
        return self.classes

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if output[0].numel() != 1:
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but an ordinal loss needs "
                "one number for each row. Narrow the last layer to one output."
            )
        even = (torch.arange(1, self.classes, device="cpu").to(output) / self.classes).logit()
        return {"first_cutpoint": even[0], "log_gaps": even.diff().log()}

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, Normal]:
        first, gaps = learned["first_cutpoint"], learned["log_gaps"]
        return {"first_cutpoint": Normal(first, 10.0), "log_gaps": Normal(gaps, 2.0)}

    def check_targets(self, output: Any, target: Tensor) -> None:
        wrong = target[
            (target < 0) | (target >= self.classes) | (target.to(widest_dtype(target)) % 1 != 0)
        ]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is out of range: under {self!r}, labels are whole "
                f"numbers from 0 to {self.classes - 1}. Renumber them in their order."
            )
