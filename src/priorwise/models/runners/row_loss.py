"""What is done with a model's output on a batch."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from priorwise.data.batches import Batch

# Given the model's output and the weights that are not the model's, such as a loss's noise.
OutputFn = Callable[[Any, dict[str, Tensor]], Tensor]
# Given outputs as ([member,] row, feature), the targets, those other weights and the rows' weights:
# the summed loss, and its slopes in the outputs and in the others.
Slopes = Callable[
    [Tensor, Tensor, Mapping[str, Tensor], Tensor | None], tuple[Tensor, Tensor, dict[str, Tensor]]
]


class RowLoss:
    """A `OutputFn` that sums a loss over the batch's rows, by their weights.

    Unless `summed`, it gives each row's own loss, unweighted, along a last axis.
    """

    def __init__(self, loss: Callable[..., Tensor], batch: Batch, summed: bool = True) -> None:
        self._loss, self._batch, self._sums = loss, batch, summed

    def __call__(self, output: Any, others: Mapping[str, Tensor]) -> Tensor:
        return self._summed(self._loss(output, self._batch.target, others))

    def of_all(self, outputs: Tensor) -> Tensor:
        """For stacked outputs at once, with the members posing as more rows."""
        targets = self._batch.target.expand(len(outputs), *self._batch.target.shape).contiguous()
        losses = self._loss(outputs.flatten(0, 1), targets.flatten(0, 1), {})
        return self._summed(losses.view(len(outputs), -1))

    def _summed(self, losses: Tensor) -> Tensor:
        if not self._sums:
            return losses
        weight = self._batch.weight
        return losses.sum(-1) if weight is None else losses @ weight
