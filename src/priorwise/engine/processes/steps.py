"""The step with its batch, or its members, spread over the ranks.

Torch's generator stays alike on all ranks. What must differ between them draws from a fork.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise._util.trees import to_device
from priorwise.data.batches import Batch
from priorwise.engine.flow import forces
from priorwise.engine.processes.team import Team
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Setup, Step
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block


class TeamStep(Step):
    replayable = False

    def __init__(self, setup: Setup, team: Team, backend: str | None = None) -> None:
        self.team = team
        super().__init__(setup, backend)

    def _own_randomness(self, purpose: int) -> contextlib.AbstractContextManager:
        seed = derive_seed(self.setup.seed, self.count, self.team.rank, purpose)
        return forked_rng(seed, self.factors.device)

    def prepare(self, batch: Batch) -> None:
        with self._own_randomness(0):
            super().prepare(batch)

    def _sums(self, batch: Batch) -> Tensor:
        with self._own_randomness(1):  # for dropout
            return super()._sums(batch)

    def of_all_processes(self, losses: Tensor) -> Tensor:
        return torch.cat(self.team.gather(losses), 2).to(losses.device)

    def _average_buffers(self) -> None:
        """Such as a batch norm's statistics, which each rank takes from its own rows."""
        for replica in self._replicas():
            moving = [m for m in replica.modules() if getattr(m, "track_running_stats", False)]
            buffers = [b for m in moving for b in m.buffers(False) if b.is_floating_point()]
            if buffers:
                mean = (
                    self.team.sum(torch.cat([b.flatten().float() for b in buffers]))
                    / self.team.size
                )
                for buffer, own in zip(
                    buffers, mean.split([*map(Tensor.numel, buffers)]), strict=True
                ):
                    buffer.copy_(own.view_as(buffer))


class DataParallelStep(TeamStep):
    """Every rank holds the whole posterior and the same draw, and they add up their gradients."""

    def _sums(self, batch: Batch) -> Tensor:
        if self._recipe.plain:  # anchors and leaps add to a gradient that every rank has already
            for gradients in self._gradients:
                gradients /= self.team.size
        sums = super()._sums(batch)
        for gradients in self._gradients:
            self.team.sum(gradients)
        self._average_buffers()
        return self.team.sum(sums)

    def snapshot(self) -> Snapshot:
        # Unlike processors may round differently, and ranks must not drift apart.
        for group in self.groups:
            for parameter in group.parameters():
                self.team.from_first(parameter)
        return super().snapshot()


class MemberParallelStep(TeamStep):
    """Every rank holds some of the members, and sees all the data."""

    is_replicated = False

    def __init__(self, setup: Setup, team: Team, backend: str | None = None) -> None:
        members = len(setup.factors)
        if members % team.size:
            raise ObjectiveError(
                f"distributed='members' needs members or particles that divide evenly among the "
                f"{team.size} ranks, and there are {members}. Change their number, or use 'ddp'."
            )
        self._own = slice(team.rank * members // team.size, (team.rank + 1) * members // team.size)
        own = dataclasses.replace(
            setup,
            factors=setup.factors[self._own],
            locations={name: start[self._own] for name, start in setup.locations.items()},
            seed=derive_seed(setup.seed, team.rank),
        )
        super().__init__(own, team, backend)

    def _forces(self) -> list:
        weight = self.setup.factors[0] / self._recipe.loss_scale
        return forces(self.setup.parts[0], weight, self._drawn, self._pulls, self._joined)

    def _joined(self, values: Tensor) -> Tensor:
        return self.team.stacked(values).flatten(0, 1)

    def _sums(self, batch: Batch) -> Tensor:
        if batch.weight is not None and batch.weight.ndim == 2:
            batch = batch._replace(weight=batch.weight[:, self._own])
        return self.team.sum(super()._sums(batch))

    def _mean_of_members(self, values: Tensor) -> Tensor:
        return self.team.sum(values.mean(0)) / self.team.size

    def _advance(self) -> None:
        with self._own_randomness(2):
            super()._advance()

    def of_all_processes(self, losses: Tensor) -> Tensor:
        return self._joined(losses)

    def snapshot(self) -> Snapshot:
        own = super().snapshot()
        buffers: Sequence = [*own.buffers] * (len(self.factors) // len(own.buffers))
        gathered = to_device(self.team.gather(buffers), self.factors.device)
        return Snapshot([*map(self._whole, own.blocks)], [b for each in gathered for b in each])

    def _whole(self, q: Block) -> Block:
        extras = {name: self._joined(value) for name, value in q.extras.items()}
        return Block(q.family, q.sites, self._joined(q.mu), self._joined(q.sigma), extras)
