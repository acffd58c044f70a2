"""The interface of a runner, which evaluates one model at several samples of its weights.

Throughout this package `weights` maps names to tensors with one leading axis more than usual, and
a *sample* is an index along it. A *row* is an example of a batch. Names that the model lacks are
the *loss parameters*, such as a learned noise.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.objective.losses.loss import ValueAndGrad

Weights = Mapping[str, Tensor]
# (output, loss_params) -> what to keep of one sample's output.
OutputFn = Callable[[Any, dict[str, Tensor]], Tensor]
# (output, target, loss_params) -> each row's loss.
LossFn = Callable[..., Tensor]


class ForwardRunner(ABC):
    """A model's outputs at each sample of some weights, which is all that prediction needs.

    The weights are read in place at each call, so their owner may draw new ones between calls.
    """

    @abstractmethod
    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        """`output_fn(output, loss_params)` of every sample, stacked along a new first axis."""

    def stream(
        self, batch: Batch, output_fn: OutputFn, rounds: Iterable[range]
    ) -> Iterator[Tensor]:
        """`outputs` for more draws than the weights hold at once, in chunks along the first axis.

        Each of `rounds` numbers the draws that the weights' first samples hold until the next. A
        runner may override this to share work between rounds, or to make smaller chunks.
        """
        for draws in rounds:
            yield self.outputs(batch, output_fn)[: len(draws)]


class Runner(ForwardRunner):
    """A model's outputs and gradients at each sample of some weights, as training needs them.

    The gradients are added into buffers of the weights' shapes, which the runner was built with.
    """

    runs_user_code = True  # whether a pass calls the model's `forward`

    @abstractmethod
    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        """Adds each sample's gradient of its summed loss, and returns those sums.

        Rows count by `batch.weight`. If that has a column for each member, a member's samples are
        consecutive. `value_and_grad` is the same loss with its derivatives, which may spare the
        runner autograd.
        """

    @abstractmethod
    def replica(self, sample: int) -> nn.Module:
        """The copy of the model that holds this sample's buffers."""

    @abstractmethod
    def replicas(self) -> list[nn.Module]:
        """All the copies of the model: one for each sample, or one that they all share."""

    def without_shortcuts(self) -> "Runner":
        """A runner on the same buffers that assumes nothing of the model, for when that changes."""
        return self


class RowLoss:
    """An `OutputFn` that gives a loss on a batch: summed over the rows by their weights.

    Unless `summed`, it gives each row's loss, unweighted, along a last axis.
    """

    def __init__(self, loss: LossFn, batch: Batch, summed: bool = True) -> None:
        self._loss, self._batch, self._summed = loss, batch, summed

    def __call__(self, output: Any, loss_params: Weights) -> Tensor:
        return self._reduce(self._loss(output, self._batch.target, loss_params))

    def of_stacked(self, outputs: Tensor) -> Tensor:
        """The same for several samples' outputs in one call, with the samples posing as rows."""
        target = self._batch.target
        targets = target.expand(len(outputs), *target.shape).contiguous()
        losses = self._loss(outputs.flatten(0, 1), targets.flatten(0, 1), {})
        return self._reduce(losses.view(len(outputs), -1))

    def _reduce(self, losses: Tensor) -> Tensor:
        if not self._summed:
            return losses
        weight = self._batch.weight
        return losses.sum(-1) if weight is None else losses @ weight


def count_samples(weights: Weights) -> int:
    """The length of the weights' leading axis."""
    return len(next(iter(weights.values())))


def select(weights: Weights, samples: int | slice) -> dict[str, Tensor]:
    """Views of one sample, or of a span of them."""
    return {name: tensor[samples] for name, tensor in weights.items()}


def loss_parameter_names(model: nn.Module, weights: Weights) -> list[str]:
    """The names among `weights` that are neither parameters nor buffers of the model."""
    known = dict(model.named_parameters()) | dict(model.named_buffers())
    return [name for name in weights if name not in known]


def weights_by_sample(weight: Tensor, samples: int) -> Tensor:
    """A batch's row weights, given as (row,) or (row, member), as (sample, row)."""
    if weight.ndim == 2:
        return weight.T.repeat_interleave(samples // weight.shape[1], 0)
    return weight.expand(samples, -1)
