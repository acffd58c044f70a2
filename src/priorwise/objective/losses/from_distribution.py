"""Any torch distribution as a likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, constraints

from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.losses.base import Likelihood
from priorwise.objective.losses.function import name_of

_EXAMPLE = "FromDistribution(lambda output: torch.distributions.Gamma(2.0, output.exp()))"


@dataclass(frozen=True, repr=False)
class FromDistribution(Likelihood):
    """-function(output).log_prob(y), for a function that returns a torch distribution."""

    function: Callable[[Any], Distribution]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ObjectiveError(
                f"{self.function!r} is not a function of the model's output. Write {_EXAMPLE}."
            )

    def distribution(self, output: Any, /, **learned: Tensor) -> Distribution:
        return elementwise(self.function(output))  # a row's targets are summed over anyway

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        try:
            distribution = self.distribution(output)
        except (TypeError, ValueError) as error:
            raise ObjectiveError(
                f"{self!r} failed on the model's output: {str(error).partition(chr(10))[0]}\n"
                f"Map the output into each parameter's range, as in {_EXAMPLE}."
            ) from error
        if not isinstance(distribution, Distribution):
            raise ObjectiveError(
                f"{self!r} returns a {type(distribution).__name__}, not a torch distribution. "
                f"Write {_EXAMPLE}, or pass a function of (output, target) as the loss itself."
            )
        if distribution.batch_shape[:1] != target.shape[:1]:
            raise ObjectiveError(
                f"{self!r} gives a batch of shape {tuple(distribution.batch_shape)} for "
                f"{len(target)} rows. Keep the rows as the first axis of its parameters."
            )
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        distribution = self.distribution(output)
        support = support_of(distribution)
        # Bounds that are tensors belong to the first batch's rows, not to these.
        moves = any(isinstance(bound, Tensor) for bound in vars(support).values())
        if moves or support.event_dim or support is constraints.real:
            return
        wrong = target[~support.check(target if target.is_floating_point() else target.long())]
        if len(wrong):
            raise DataError(
                f"The target {float(wrong[0]):g} is impossible under "
                f"{type(distribution).__name__}, whose support is {support}. "
                "Drop such rows, or choose a distribution that covers them."
            )

    def __repr__(self) -> str:
        return f"FromDistribution({name_of(self.function)})"
