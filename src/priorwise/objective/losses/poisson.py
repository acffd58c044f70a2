"""Counts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from priorwise.errors import DataError, ModelError
from priorwise.objective.losses.base import Likelihood, single_tensor
from priorwise.objective.losses.densities import LogRatePoisson
from priorwise.objective.losses.links import ends_with


@dataclass(frozen=True, repr=False)
class Poisson(Likelihood):
    """exp(output) - y * output + log(y!): the output is the log of the rate."""

    def distribution(self, output: Tensor, /, **learned: Tensor) -> LogRatePoisson:
        return LogRatePoisson(output)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        if ends_with(single_tensor(output, self), "Exp", "Softplus"):
            raise ModelError(
                "The model returns rates, but a Poisson loss needs their logs. "
                "Remove the final exp or softplus."
            )
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        counts = target if target.is_floating_point() else target.long()
        wrong = counts[(counts < 0) | (counts % 1 != 0)]
        if len(wrong):
            raise DataError(
                f"The target {float(wrong[0]):g} is not a count, and a Poisson loss needs whole "
                "numbers from 0 up. Give the raw counts, unscaled, or use a loss for real numbers."
            )
