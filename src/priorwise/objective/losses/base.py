"""The contracts of a loss and of a likelihood."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor
from torch.distributions import Distribution

from priorwise.errors import DataError, ModelError
from priorwise.objective.settings import short_repr


class Loss(ABC):
    """The cost of each example. A fit minimises the sum of their expectations."""

    @abstractmethod
    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        """One value per row. `learned` holds the current values of what `start` returned."""

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        """Checks a first batch, and gives starting values to the loss's own parameters.

        They are fitted as points, with no penalty, so should be on a scale such as a log.
        """
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        """Refuses impossible values. `output` is from the first batch, not from these rows."""
        return

    @property
    def likelihood(self) -> "Likelihood | None":
        """The model of the observations that predictions use, if the loss has one."""
        return None

    def __repr__(self) -> str:
        return short_repr(self) if dataclasses.is_dataclass(self) else f"{type(self).__name__}()"


class Likelihood(Loss):
    """The negative log-density of the target, under a distribution that the output sets."""

    predicts_labels: ClassVar[bool] = False

    @abstractmethod
    def distribution(self, output: Any, /, **learned: Tensor) -> Distribution:
        """The distribution of the targets, with the rows as its first axis."""

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        """The target in the distribution's shape. It is never broadcast."""
        return in_shape(target, distribution.batch_shape + distribution.event_shape)

    def cdf(self, distribution: Distribution, value: Tensor) -> Tensor:
        return distribution.cdf(value)

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        distribution = self.distribution(output, **learned)
        return -per_row(distribution.log_prob(self.observed(distribution, target)))

    @property
    def likelihood(self) -> "Likelihood":
        return self


def per_row(values: Tensor) -> Tensor:
    """Sums over every axis but the first."""
    return values if values.ndim == 1 else values.flatten(1).sum(1)


def in_shape(target: Tensor, shape: tuple[int, ...], hint: str = "") -> Tensor:
    """`target`, with axes of length 1 added or removed to give it `shape`."""
    if target.shape == shape:
        return target
    if [n for n in target.shape if n != 1] != [n for n in shape if n != 1]:
        raise DataError(
            f"The targets of a batch have shape {tuple(target.shape)}, but the model's output "
            f"calls for {tuple(shape)}. {hint or 'Give the model one output per target.'}"
        )
    return target.reshape(shape)


def single_tensor(output: Any, loss: Loss) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim == 0:
        found = "a scalar" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ModelError(
            f"The model returns {found}, but {loss!r} needs one tensor with a row per example. "
            "Have forward return that tensor alone."
        )
    return output
