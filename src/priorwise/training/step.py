"""One training step, for all members and draws."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.network.batches import Batch
from priorwise.network.members import Members, RowLoss
from priorwise.network.padding import Padding
from priorwise.objective.block import Block
from priorwise.objective.losses import Loss
from priorwise.training.anchors import ANCHORS, Anchors
from priorwise.training.autograd import AutogradGroup
from priorwise.training.averaging import Average
from priorwise.training.flow import Force, forces
from priorwise.training.fused import FusedGroup, can_fuse
from priorwise.training.graphs import CudaRecorder, Replayed
from priorwise.training.group import Group, Wiring
from priorwise.training.layout import Layout
from priorwise.training.parts import Part, Start
from priorwise.training.recipe import Recipe
from priorwise.training.rule import Rates

LEARNED = "loss:"  # marks the loss's own parameters among the model's
_FEWEST_COMPILED_STEPS = 8_000  # compiling takes seconds, and saves under a millisecond a step
_FEWEST_COMPILED_UPDATES = 5e10  # or this many steps times weights


class Step:
    """Draws weights, runs the model forward and backward, and moves the posterior.

    There is one member for each of `factors`, starting at `weights` or at its own row of
    `locations`. `backend` forces one of `FusedGroup`'s, or "autograd" for the reference.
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
        padding: Padding,
        backend: str | None = None,
        locations: Mapping[str, Tensor] | None = None,
    ) -> None:
        like = next(iter(weights.values())).detach()
        self.count, self._loss, self._recipe = 0, loss, recipe
        self._seed, self._on_cpu = seed, like.is_cpu
        self._rates = like.new_zeros(len(Rates._fields))
        self._rates_on_host = self._rates.cpu()  # the same tensor, on a CPU
        self._rates_to_set = self._rates_on_host.numpy()
        rates = dict(zip(Rates._fields, self._rates, strict=True))

        self._rows = recipe.draws + ANCHORS * recipe.anchored  # of weights, for each member
        backend = backend or _backend(like, recipe.steps, sum(map(Tensor.numel, weights.values())))
        self.groups: list[Group] = []
        self._anchors: list[Anchors] = []
        self._gradients: list[Tensor] = []
        drawn: dict[str, Tensor] = {}
        pulls: dict[str, Tensor] = {}
        for part in parts:
            layout = Layout(part.sites)
            own, gradients = (like.new_zeros(len(factors), self._rows, layout.size) for _ in "wg")
            wiring = Wiring(
                layout,
                weights=own[:, : recipe.draws],
                gradients=gradients[:, : recipe.draws],
                factors=like.new_tensor(factors),
                rates=rates,
                antithetic=recipe.antithetic,
            )
            starts = [
                dataclasses.replace(
                    start, location=(locations or {}).get(site.name, start.location)
                )
                for site, start in zip(part.sites, part.starts(weights, recipe), strict=True)
            ]
            self.groups.append(_group(part, starts, wiring, backend))
            self._anchors += [Anchors(own, gradients)] if recipe.anchored else []
            self._gradients.append(gradients)
            drawn |= layout.views(own.flatten(0, 1))
            pulls |= layout.views(gradients.flatten(0, 1))
        self._corrections: list[Anchors | Force] = [*self._anchors]
        self._corrections += forces(parts, factors[0] / recipe.loss_scale, drawn, pulls)
        self._shared = [group.wiring.gradients for group in self.groups if group.part.shared]
        self._drawn, self._far = drawn, 1.0
        self._padding = padding
        self._draw_afresh()
        self.members = Members(model, drawn, pulls)
        self._average = Average()
        self._run: Callable[[Batch], Any] = self._forward_backward_advance
        if like.is_cuda and all(isinstance(group, FusedGroup) for group in self.groups):
            self._run = Replayed(self._run, CudaRecorder(like.device), self.members.python_state)

    def _set_rates(self, rates: Rates) -> None:
        self._rates_to_set[:] = rates
        if not self._on_cpu:
            self._rates.copy_(self._rates_on_host, non_blocking=True)

    def _draw_afresh(self) -> None:
        self._set_rates(Rates())  # with all rates at 0, advancing only draws
        self.clear_gradients()
        self._advance()
        for anchors in self._anchors * ANCHORS:  # places both here
            anchors.renew(self._recipe.batches, trusted=False)

    def prepare(self, batch: Batch) -> None:
        """Picks the faster way to run the members, by a trial on this batch."""
        self.members.batch_if_faster(batch, RowLoss(self._row_losses, batch))
        self.clear_gradients()

    def clear_gradients(self) -> None:
        for gradients in self._gradients:
            gradients.zero_()

    def restart(self, locations: Sequence[Tensor], arrived: bool) -> None:
        """Goes on, between epochs, from these locations of each part."""
        for group, location in zip(self.groups, locations, strict=True):
            group.place(location)
        self._far = float(not arrived)
        self._draw_afresh()

    def __call__(self, batch: Batch) -> Tensor | float:
        """Returns the batch's loss, summed over examples, draws and members.

        On an accelerator it is a tensor, valid until the next call, so that nothing waits.
        """
        self.count += 1
        recipe = self._recipe
        rates = recipe.rates(self.count)
        self._set_rates(rates if self._far else rates._replace(far=0.0))
        loss = self._run(batch)
        if self.count % recipe.batches == 0:
            for anchors in self._anchors:
                anchors.renew(recipe.batches, recipe.trusts_anchors(self.count))
        if weight := recipe.averaging_weight(self.count):
            parameters = [tensor for group in self.groups for tensor in group.parameters()]
            self._average.add(parameters, weight)
            if self.count == recipe.steps:
                self._average.write_into(parameters)
        return loss

    def backward(self, batch: Batch) -> Tensor | float:
        """Adds the gradients of the batch's loss at the drawn weights, and returns that loss."""
        self._padding.restore(self._drawn)
        losses = []
        for loss in self.members.run(batch, RowLoss(self._row_losses, batch)):
            (loss.sum() if loss.ndim else loss).backward()
            losses.append(loss.detach())
        total: Any = losses[0]
        if len(losses) > 1 or total.ndim:  # anchors' rows do not count
            total = torch.hstack(losses).view(-1, self._rows)[:, : self._recipe.draws].sum()
        return total.item() if self._on_cpu else total

    def _forward_backward_advance(self, batch: Batch) -> Tensor | float:
        total = self.backward(batch)
        # Stopping short keeps the weights that caused a divergence for the message about it.
        if not self._on_cpu or math.isfinite(total):
            for correction in self._corrections:
                correction.correct()
            for gradients in self._shared:
                gradients.copy_(gradients.mean(0))
            self._advance()
        return total

    def _row_losses(self, output: Any, target: Tensor, others: Mapping[str, Tensor]) -> Tensor:
        learned = {name.removeprefix(LEARNED): value for name, value in others.items()}
        return self._loss(output, target, **learned)

    def _advance(self) -> None:
        for index, group in enumerate(self.groups):
            # The kernel hashes its key, so keys need only differ.
            number = self.count * len(self.groups) + index
            group.advance((self._seed * 0x9E3779B97F4A7C15 + number) % 2**64)
            if self._recipe.pools_gradients:
                group.pool_squares()

    def blocks(self, member: int | None = None) -> list[Block]:
        """A copy of one member's posterior, or of them all."""
        stacked = [group.block() for group in self.groups]
        return stacked if member is None else [q.member(member) for q in stacked]

    @property
    def is_finite(self) -> bool:
        return all(t.sum().isfinite() for group in self.groups for t in group.parameters())

    def replica(self, member: int) -> nn.Module:
        """The copy of the model that holds this member's buffers."""
        return self.members.replica(member * self._rows)


def _group(part: Part, starts: Sequence[Start], wiring: Wiring, backend: str) -> Group:
    if can_fuse(part) and backend != "autograd":
        return FusedGroup(part, starts, wiring, backend)
    return AutogradGroup(part, starts, wiring)


def _backend(like: Tensor, steps: int, size: int) -> str:
    if like.is_cpu:
        return "lanes"
    long = steps >= _FEWEST_COMPILED_STEPS or steps * size >= _FEWEST_COMPILED_UPDATES
    return "compiled" if like.is_cuda and long else "tensors"
