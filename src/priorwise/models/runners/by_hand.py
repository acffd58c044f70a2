"""A dense stack together with a loss, for one row of weights or for several."""

from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.models.runners.chain import Chain
from priorwise.models.runners.dense import DenseStack
from priorwise.models.runners.row_loss import OutputFn, RowLoss, Slopes


@dataclass(frozen=True)
class ByHand:
    """`others` are the weights at `rows` that are not the model's, and `pulls` their gradients."""

    stack: DenseStack
    chain: Chain
    rows: int | slice
    others: dict[str, Tensor]
    pulls: dict[str, Tensor]

    def run(self, batch: Batch, finish: OutputFn) -> Tensor:
        return self._finished(finish, self.stack.forward(*batch.args)[0], self.others)

    def trial(self, batch: Batch, finish: OutputFn) -> Tensor:
        """Only the first member's result is true, and only if the loss keeps rows apart."""
        output = self.stack.forward(*batch.args)[0]
        output[1:].mul_(0.5).add_(0.25)  # members may well start out alike
        return self._finished(finish, output, self.others)

    def backward(
        self, batch: Batch, weight: Tensor | None, loss: RowLoss, slopes: Slopes | None
    ) -> Tensor:
        """`weight` is by row of weights, and then by row of the batch."""
        output, values = self.stack.forward(*batch.args)
        weight = None if weight is None else weight[self.rows]
        if slopes and self.chain.ending is None:
            sums, slope, pulls = slopes(output, batch.target, self.others, weight)
        else:
            sums, slope, pulls = self._by_autograd(output, loss, weight)
        self.stack.backward(slope, values)
        for name, gradient in self.pulls.items():
            gradient.add_(pulls[name].view_as(gradient))
        return sums

    def _by_autograd(
        self, output: Tensor, loss: RowLoss, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        leaves = [value.detach().requires_grad_() for value in (output, *self.others.values())]
        others = dict(zip(self.others, leaves[1:], strict=True))
        own = leaves[0].clone(memory_format=torch.contiguous_format)  # a loss may work in place
        losses = self._finished(loss, own, others)
        sums = (losses if weight is None else losses * weight).sum(-1)
        total = sums.sum() if sums.ndim else sums
        slope, *pulls = torch.autograd.grad(total, leaves, materialize_grads=True)
        return sums.detach(), slope, dict(zip(others, pulls, strict=True))

    def _finished(self, finish: OutputFn, output: Tensor, others: dict[str, Tensor]) -> Tensor:
        output = self.chain.finished(output).contiguous()  # a loss may take a view of it
        if isinstance(self.rows, int):
            return finish(output, others)
        if not others and isinstance(finish, RowLoss):
            return finish.of_all(output)
        return torch.vmap(finish, randomness="different")(output, others)
