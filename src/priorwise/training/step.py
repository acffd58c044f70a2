"""One training step, for all members and draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from priorwise.network.batches import Batch
from priorwise.network.members import Members
from priorwise.objective.block import Block
from priorwise.objective.formulas.tensors import widest_dtype
from priorwise.objective.losses import Loss
from priorwise.training.autograd import AutogradGroup
from priorwise.training.fused import FusedGroup, can_fuse
from priorwise.training.graphs import CudaRecorder, Replayed
from priorwise.training.group import Group, Wiring
from priorwise.training.layout import Layout
from priorwise.training.parts import Part
from priorwise.training.recipe import Recipe
from priorwise.training.rule import Rates

LEARNED = "loss:"  # marks the loss's own parameters among the model's
_FEWEST_COMPILED_STEPS = 10_000  # compiling takes seconds, and saves under a millisecond a step
_FEWEST_COMPILED_UPDATES = 5e10  # or this many steps times weights


class Step:
    """Draws weights, runs the model forward and backward, and moves the posterior.

    There is one member for each of `factors`. `backend` forces one of `FusedGroup`'s, or
    "autograd" for the reference.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        parts: Sequence[Part],
        loss: Loss,
        recipe: Recipe,
        factors: Sequence[float],
        seed: int,
        backend: str | None = None,
    ) -> None:
        like = next(iter(weights.values())).detach()
        self.count, self._loss, self._recipe = 0, loss, recipe
        self._seed, self._on_cpu = seed, like.is_cpu
        self._rates = like.new_zeros(len(Rates._fields))
        self._rates_on_host = self._rates.cpu()  # the same tensor, on a CPU
        self._rates_to_set = self._rates_on_host.numpy()
        rates = dict(zip(Rates._fields, self._rates, strict=True))

        layouts = [Layout(part.sites) for part in parts]
        backend = backend or _backend(like, recipe.steps, sum(own.size for own in layouts))
        self.groups: list[Group] = []
        drawn: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        for part, layout in zip(parts, layouts, strict=True):
            shape = (len(factors), recipe.draws, layout.size)
            wiring = Wiring(
                layout,
                weights=like.new_zeros(shape),
                gradients=like.new_zeros(shape),
                factors=like.new_tensor(factors),
                rates=rates,
                antithetic=recipe.antithetic,
            )
            starts = part.starts(weights, recipe)
            fuse = can_fuse(part) and backend != "autograd"
            self.groups.append(
                FusedGroup(part, starts, wiring, backend)
                if fuse
                else AutogradGroup(part, starts, wiring)
            )
            drawn |= layout.views(wiring.weights.flatten(0, 1))
            gradients |= layout.views(wiring.gradients.flatten(0, 1))
        self._advance()  # with all rates at 0, this only draws
        self.members = Members(model, drawn, gradients)
        self._averages: list[Tensor] = []
        self._averaged = 0.0
        self._run: Callable[[Batch], Any] = self._forward_backward_advance
        if like.is_cuda and all(isinstance(group, FusedGroup) for group in self.groups):
            self._run = Replayed(self._run, CudaRecorder(like.device))

    def prepare(self, batch: Batch) -> None:
        """Picks the faster way to run the members, by a trial on this batch."""
        self.members.batch_if_faster(batch, self._batch_loss(batch))
        for group in self.groups:
            group.wiring.gradients.zero_()

    def __call__(self, batch: Batch) -> Tensor | float:
        """Returns the batch's loss, summed over examples, draws and members.

        On an accelerator it is a tensor, valid until the next call, so that nothing waits.
        """
        self.count += 1
        self._rates_to_set[:] = self._recipe.rates(self.count)
        if not self._on_cpu:
            self._rates.copy_(self._rates_on_host, non_blocking=True)
        loss = self._run(batch)
        if weight := self._recipe.averaging_weight(self.count):
            self._average(weight)
        return loss

    def _forward_backward_advance(self, batch: Batch) -> Tensor | float:
        total: Any = 0.0
        for loss in self.members.run(batch, self._batch_loss(batch)):
            loss = loss.sum() if loss.ndim else loss
            loss.backward()
            total = total + (loss.item() if self._on_cpu else loss.detach())
        # Stopping short keeps the weights that caused a divergence for the message about it.
        if not self._on_cpu or math.isfinite(total):
            self._advance()
        return total

    def _batch_loss(self, batch: Batch) -> Callable[[Any, dict[str, Tensor]], Tensor]:
        def finish(output: Any, others: dict[str, Tensor]) -> Tensor:
            learned = {name.removeprefix(LEARNED): value for name, value in others.items()}
            return summed_loss(self._loss, output, batch, learned)

        return finish

    def _advance(self) -> None:
        for index, group in enumerate(self.groups):
            # The kernel hashes its key, so keys need only differ.
            number = self.count * len(self.groups) + index
            group.advance((self._seed * 0x9E3779B97F4A7C15 + number) % 2**64)

    def _average(self, weight: float) -> None:
        current = [tensor for group in self.groups for tensor in group.parameters()]
        self._averaged += weight
        if not self._averages:
            self._averages = [tensor.to(widest_dtype(tensor), copy=True) for tensor in current]
        for average, tensor in zip(self._averages, current, strict=True):
            average.lerp_(tensor.to(average.dtype), weight / self._averaged)
            if self.count == self._recipe.steps:
                tensor.copy_(average)

    def blocks(self, member: int) -> list[Block]:
        return [group.block(member) for group in self.groups]

    def replica(self, member: int) -> nn.Module:
        """The copy of the model that holds this member's buffers."""
        return self.members.replica(member * self._recipe.draws)


def summed_loss(loss: Loss, output: Any, batch: Batch, learned: Mapping[str, Tensor]) -> Tensor:
    losses = loss(output, batch.target, **learned)
    return losses.sum() if batch.weight is None else losses @ batch.weight


def _backend(like: Tensor, steps: int, size: int) -> str:
    if like.is_cpu:
        return "lanes"
    long = steps >= _FEWEST_COMPILED_STEPS or steps * size >= _FEWEST_COMPILED_UPDATES
    return "compiled" if like.is_cuda and long else "tensors"
