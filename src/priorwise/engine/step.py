"""One training step, for all members and draws."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.engine.anchors import ANCHORS, Anchors
from priorwise.engine.averaging import Average
from priorwise.engine.flow import forces
from priorwise.engine.graphs import RECORDERS, Replayed
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.recipe import Recipe
from priorwise.engine.snapshot import LEARNED, Snapshot
from priorwise.engine.update.autograd import AutogradState
from priorwise.engine.update.fused import FusedState, can_fuse
from priorwise.engine.update.group import GroupBuffers, GroupState, Variant
from priorwise.engine.update.rule import Rates
from priorwise.kernels.layout import Layout
from priorwise.models.inspection.padding import Padding
from priorwise.models.runners import RowLoss
from priorwise.models.runners.members import Members
from priorwise.objective.block import Block
from priorwise.objective.losses import Loss

FEWEST_COMPILED_STEPS = 30_000  # compiling takes seconds, and saves under a millisecond a step
_FEWEST_COMPILED_UPDATES = 5e10  # or this many steps times weights

# Called as a loss is, and gives a flat tensor with the same number of values for each row.
Measure = Callable[..., Tensor]


@dataclass(frozen=True)
class Setup:
    """There is one member for each of `factors`, starting at `weights` or at its own row of
    `locations`. `parts` holds one list for them all, or a list each, alike but for the priors.

    Members that are `rivals` share nothing, so one may diverge while the others go on.
    """

    model: nn.Module
    weights: Mapping[str, Tensor]
    parts: Sequence[Sequence[ParameterGroup]]
    loss: Loss
    recipe: Recipe
    factors: Sequence[float]
    seed: int
    padding: Padding
    locations: Mapping[str, Tensor] = field(default_factory=dict)
    autocast: torch.dtype | None = None
    rivals: bool = False


class Step:
    """Draws weights, runs the model forward and backward, and moves the posterior.

    `backend` forces one of `FusedState`'s, or "autograd" for the reference.
    """

    replayable = True
    is_replicated = True  # whether all processes hold the same state
    scoring_seed = 0

    def __init__(self, setup: Setup, backend: str | None = None) -> None:
        self.setup, self.count = setup, 0
        recipe = self._recipe = setup.recipe
        like = self._like()
        self._row_losses = functools.partial(_with_learned, setup.loss)
        self._on_cpu, self._far = like.is_cpu, 1.0
        self._rates = like.new_zeros(len(Rates._fields))
        self._rates_on_host = self._rates.cpu()  # the same tensor, on a CPU
        self._rates_to_set = self._rates_on_host.numpy()
        self.factors = like.new_tensor(setup.factors)  # read in place at each step

        self._rows = recipe.draws + ANCHORS * recipe.anchored  # of weights, for each member
        size = sum(map(Tensor.numel, setup.weights.values()))
        backend = backend or _backend(like, recipe.steps, size)
        self.groups: list[GroupState] = []
        self._weights: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._drawn: dict[str, Tensor] = {}
        self._pulls: dict[str, Tensor] = {}
        for parts in zip(*setup.parts, strict=True):
            self._add_group(parts, backend)
        pairs = zip(self._weights, self._gradients, strict=True)
        self._anchors = [Anchors(*pair) for pair in pairs if recipe.anchored]
        self._corrections: list[Any] = [*self._anchors, *self._forces()]
        self._shared = [group.buffers.gradients for group in self.groups if group.part.shared]
        self._draw_afresh()
        self.members = self._members()
        self._slopes, self._average = setup.loss.value_and_grad, Average()
        self._replayed = None
        fused = all(isinstance(group, FusedState) for group in self.groups)
        if fused and self.replayable and (recorder := RECORDERS.get(like.device.type)):
            self._replayed = Replayed(recorder(like.device), watched=[self.members, setup.loss])

    def _like(self) -> Tensor:
        return next(iter(self.setup.weights.values())).detach()

    def _add_group(self, parts: Sequence[ParameterGroup], backend: str) -> None:
        variants = [*map(self._variant, parts)]
        layout, draws = Layout(variants[0].part.sites), self._recipe.draws
        shape = len(self.factors), self._rows, layout.size
        weights, gradients = self.factors.new_zeros(shape), self.factors.new_zeros(shape)
        rates = dict(zip(Rates._fields, self._rates, strict=True))
        paired = self._recipe.antithetic
        buffers = GroupBuffers(
            layout, weights[:, :draws], gradients[:, :draws], self.factors, rates, paired
        )
        kind = FusedState if can_fuse(parts[0]) and backend != "autograd" else AutogradState
        self.groups.append(kind(variants, buffers, backend))
        self._weights.append(weights)
        self._gradients.append(gradients)
        self._drawn |= layout.views(weights.flatten(0, 1))
        self._pulls |= layout.views(gradients.flatten(0, 1))

    def _variant(self, part: ParameterGroup) -> Variant:
        starts, given = part.starts(self.setup.weights, self._recipe), self.setup.locations
        return Variant(
            part,
            [
                dataclasses.replace(start, location=given.get(site.name, start.location))
                for site, start in zip(part.sites, starts, strict=True)
            ],
        )

    def _forces(self) -> list:
        weight = self.setup.factors[0] / self._recipe.loss_scale
        return forces(self.setup.parts[0], weight, self._drawn, self._pulls)

    def _members(self) -> Any:
        return Members(self.setup.model, self._drawn, self._pulls, self.setup.autocast)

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
        self.members.batch_if_faster(batch, RowLoss(self._row_losses, batch, summed=False))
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
        """Returns the batch's loss, summed over examples and draws, and over all but rival members.

        On an accelerator it is a tensor, valid until the next call, so that nothing waits.
        """
        self.count += 1
        recipe = self._recipe
        rates = recipe.rates(self.count)
        self._set_rates(rates if self._far else rates._replace(far=0.0))
        run = self._forward_backward_advance
        loss = self._replayed(run, batch) if self._replayed else run(batch)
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
        self._restore_padding()
        sums = self._sums(batch)
        if sums.numel() > 1:  # anchors' rows do not count
            sums = sums.view(-1, self._rows)[:, : self._recipe.draws]
            sums = sums.sum(1) if self.setup.rivals else sums.sum()
        if self.setup.rivals:
            return sums
        return sums.item() if self._on_cpu else sums.sum()

    def _restore_padding(self) -> None:
        self.setup.padding.restore(self._drawn)

    def _sums(self, batch: Batch) -> Tensor:
        return self.members.backward(batch, self._row_losses, self._slopes)

    def _forward_backward_advance(self, batch: Batch) -> Tensor | float:
        total = self.backward(batch)
        # Stopping short keeps the weights that caused a divergence for the message about it.
        if not isinstance(total, float) or math.isfinite(total):
            for correction in self._corrections:
                correction.correct()
            for gradients in self._shared:
                gradients.copy_(self._mean_of_members(gradients))
            self._advance()
        return total

    def _mean_of_members(self, values: Tensor) -> Tensor:
        return values.mean(0)

    def _advance(self) -> None:
        for index, group in enumerate(self.groups):
            # The kernel hashes its key, so keys need only differ.
            number = self.count * len(self.groups) + index
            group.advance((self.setup.seed * 0x9E3779B97F4A7C15 + number) % 2**64)
            if self._recipe.pools_gradients:
                group.pool_second_moments(self._mean_of_members)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lets the weights be overwritten and be `measured`, leaving training as it was."""
        layers = [(m, m.training) for replica in self._replicas() for m in replica.modules()]
        kept = [weights.clone() for weights in self._weights]
        try:
            for replica in self._replicas():
                replica.eval()
            with torch.no_grad():
                yield
        finally:
            for layer, mode in layers:
                layer.training = mode
            for weights, own in zip(self._weights, kept, strict=True):
                weights.copy_(own)

    def measured(self, batch: Batch, measure: Measure) -> Tensor:
        """At the present weights, as (member, draw, value)."""
        self._restore_padding()
        values = self._unsummed(batch, functools.partial(_with_learned, measure))
        return values.reshape(len(self.factors), self._rows, -1)[:, : self._recipe.draws]

    def _unsummed(self, batch: Batch, function: Callable[..., Tensor]) -> Tensor:
        return self.members.stack(batch, RowLoss(function, batch, summed=False))

    def of_all_processes(self, losses: Tensor) -> Tensor:
        """Joins what `measured` gave in each."""
        return losses

    def _replicas(self) -> list[nn.Module]:
        rows = 1 if self.members.batched else len(self.factors) * self._rows
        return [self.members.replica(row) for row in range(rows)]

    def blocks(self, member: int | None = None) -> list[Block]:
        """A copy of one member's posterior, or of them all."""
        stacked = [group.block() for group in self.groups]
        return stacked if member is None else [q.member(member) for q in stacked]

    def snapshot(self) -> Snapshot:
        owners = self._replicas()[:: self._rows]
        buffers = [{name: b.clone() for name, b in own.named_buffers()} for own in owners]
        return Snapshot(self.blocks(), buffers)

    def replica(self, member: int) -> nn.Module:
        """The copy of the model that holds this member's buffers."""
        return self.members.replica(member * self._rows)

    def state(self) -> dict[str, Any]:
        """All that the next step depends on, but for torch's generator. The tensors are live."""
        return {
            "count": self.count,
            "far": self._far,
            "tensors": self._own_tensors(),
            "groups": [group.state() for group in self.groups],
            "average": self._average.state(),
            "buffers": [dict(replica.named_buffers()) for replica in self._replicas()],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.count, self._far = state["count"], state["far"]
        for own, saved in zip(self._own_tensors(), state["tensors"], strict=True):
            own.copy_(saved)
        for group, saved in zip(self.groups, state["groups"], strict=True):
            group.restore(saved)
        self._average.restore(state["average"], self.factors.device)
        for replica, saved in zip(self._replicas(), state["buffers"], strict=True):
            for name, buffer in saved.items():
                owner, _, role = name.rpartition(".")  # a cache may have grown, so no copy_
                replica.get_submodule(owner)._buffers[role] = buffer.to(self.factors.device)

    def _own_tensors(self) -> list[Tensor]:
        # Between steps, only anchors have a gradient.
        anchored = [tensor for anchors in self._anchors for tensor in anchors.tensors()]
        return [self.factors, *self._weights, *anchored]


def _with_learned(
    measure: Measure, output: Any, target: Tensor, others: Mapping[str, Tensor]
) -> Tensor:
    return measure(output, target, **{n.removeprefix(LEARNED): v for n, v in others.items()})


def _backend(like: Tensor, steps: int, size: int) -> str:
    if like.is_cpu:
        return "lanes"
    long = steps >= FEWEST_COMPILED_STEPS or steps * size >= _FEWEST_COMPILED_UPDATES
    return "compiled" if like.is_cuda and long else "tensors"
