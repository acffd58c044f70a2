"""The step with its batch, or its members, spread over the ranks.

Torch's generator stays alike on all ranks. What must differ between them draws from a fork.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise._util.trees import to_device
from priorwise.data.batches import Batch
from priorwise.engine.job import Job
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Step
from priorwise.errors import ObjectiveError
from priorwise.models.runners import Runner
from priorwise.objective.block import Block

_FOR_TRIALS, _FOR_DROPOUT, _FOR_DRAWS = range(3)


class DistributedStep(Step):
    """What the steps of several processes have in common."""

    can_replay = False

    def __init__(self, job: Job) -> None:
        self.processes = job.run.processes
        super().__init__(job)

    def _local_randomness(self, purpose: int) -> contextlib.AbstractContextManager:
        seed = derive_seed(self._seed, self.count, self.processes.rank, purpose)
        return forked_rng(seed, self.factors.device)

    def _local_seed(self, seed: int) -> int:
        return seed if self.is_replicated else derive_seed(seed, self.processes.rank)

    def _advance(self) -> None:
        with contextlib.nullcontext() if self.is_replicated else self._local_randomness(_FOR_DRAWS):
            super()._advance()

    def _choose_runner(self) -> Runner:
        with self._local_randomness(_FOR_TRIALS):
            return super()._choose_runner()

    def _loss_sums(self, batch: Batch) -> Tensor:
        with self._local_randomness(_FOR_DROPOUT):
            return super()._loss_sums(batch)

    def of_all_processes(self, measured: Tensor) -> Tensor:
        return torch.cat(self.processes.gather(measured), 2).to(measured.device)

    def _average_buffers(self) -> None:
        """Averages batch norms' statistics, which each rank takes from its own rows."""
        for replica in self.runner.replicas():
            norms = [m for m in replica.modules() if getattr(m, "track_running_stats", False)]
            buffers = [b for norm in norms for b in norm.buffers(False) if b.is_floating_point()]
            if not buffers:
                continue
            total = self.processes.sum(torch.cat([b.flatten().float() for b in buffers]))
            means = (total / self.processes.size).split([*map(Tensor.numel, buffers)])
            for buffer, mean in zip(buffers, means, strict=True):
                buffer.copy_(mean.view_as(buffer))


class DataParallelStep(DistributedStep):
    """Every rank holds the whole posterior and the same draw, and they add up their gradients."""

    def _loss_sums(self, batch: Batch) -> Tensor:
        if self.job.schedule.is_precise:  # its hooks add to a gradient that every rank has already
            for gradients in self.gradients:
                gradients /= self.processes.size
        sums = super()._loss_sums(batch)
        for gradients in self.gradients:
            self.processes.sum(gradients)
        self._average_buffers()
        return self.processes.sum(sums)

    def snapshot(self) -> Snapshot:
        # Unlike processors may round differently, and ranks must not drift apart.
        for state in self.states:
            for parameter in state.parameters():
                self.processes.from_first(parameter)
        return super().snapshot()


class MemberParallelStep(DistributedStep):
    """Every rank holds some of the members, and sees all the data."""

    is_replicated = False

    def __init__(self, job: Job) -> None:
        members, rank, ranks = (
            len(job.member_factors),
            job.run.processes.rank,
            job.run.processes.size,
        )
        if members % ranks:
            raise ObjectiveError(
                f"distributed='members' needs members or particles that divide evenly among the "
                f"{ranks} ranks, and there are {members}. Change their number, or use 'ddp'."
            )
        self._members = slice(rank * members // ranks, (rank + 1) * members // ranks)
        super().__init__(job)

    def _local(self, by_member: Any) -> Any:
        return by_member[self._members]

    def _of_all_members(self, values: Tensor) -> Tensor:
        return self.processes.stacked(values).flatten(0, 1)

    def _loss_sums(self, batch: Batch) -> Tensor:
        if batch.weight is not None and batch.weight.ndim == 2:
            batch = batch._replace(weight=batch.weight[:, self._members])
        return self.processes.sum(super()._loss_sums(batch))

    def _mean_of_members(self, values: Tensor) -> Tensor:
        return self.processes.sum(values.mean(0)) / self.processes.size

    def of_all_processes(self, measured: Tensor) -> Tensor:
        return self._of_all_members(measured)

    def snapshot(self) -> Snapshot:
        local = super().snapshot()
        buffers: Sequence = [*local.buffers] * (len(self.factors) // len(local.buffers))
        gathered = to_device(self.processes.gather(buffers), self.factors.device)
        return Snapshot([*map(self._whole, local.blocks)], [b for each in gathered for b in each])

    def _whole(self, q: Block) -> Block:
        join = self._of_all_members
        extras = {name: join(value) for name, value in q.extras.items()}
        return Block(q.family, q.sites, join(q.mu), join(q.sigma), extras)
