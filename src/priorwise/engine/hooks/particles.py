"""The hooks of Langevin particles."""

import dataclasses
import itertools

import torch
from torch import Tensor

from priorwise.engine.loop import Hook, Loop
from priorwise.engine.snapshot import Snapshot
from priorwise.errors import warn
from priorwise.posterior.contents import Contents
from priorwise.posterior.diagnostics import FEWEST_RECORDS, Diagnostics

_MOST_FOLLOWED = 2**17  # weights times particles
_SETTLING_BATCHES = 50


class Tracing(Hook):
    """Records the particles' paths once they are sampling, so that their mixing can be judged.

    It follows every parameter of a small model, and the smallest ones of a large model.
    """

    name = "trace"

    def __init__(self) -> None:
        self._records: dict[str, list[Tensor]] = {}

    def after_score(self, loop: Loop, snapshot: Snapshot) -> None:
        langevin = loop.job.schedule.langevin
        if not (langevin and langevin.is_sampling(loop.step.count)):
            return
        particles = {n: mu for q in snapshot.blocks for n, mu in q.split(q.mu).items()}
        loop.job.info.padding.restore(particles)
        total = 0
        for site in sorted(loop.job.objective.sites, key=lambda site: site.size):
            values = particles[site.name]
            total += values.numel()
            if total <= _MOST_FOLLOWED or total == values.numel():
                self._records.setdefault(site.name, []).append(values.clone())

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        paths = {
            name: torch.stack(records, dim=1)
            for name, records in sorted(self._records.items())
            if len(records) >= FEWEST_RECORDS
        }
        # A network's particles never mix, and are not meant to; its summary says so.
        if paths and loop.job.schedule.is_precise and not (found := Diagnostics.of(paths)).mixed:
            warn(f"The particles are {found}. Raise `epochs`.")
        return dataclasses.replace(contents, trace=paths)

    def state(self) -> dict[str, list[Tensor]]:
        return self._records

    def restore(self, loop: Loop, state: dict[str, list[Tensor]]) -> None:
        self._records = state


class BatchNormSettling(Hook):
    """Runs some batches at the final particles, which a batch norm's statistics lag behind."""

    def after_epoch(self, loop: Loop) -> None:
        if loop.epoch < loop.epochs or not list(loop.step.model.buffers()):
            return
        size = loop.job.schedule.budget.batch_size
        passes = (loop.data.batches(size, shuffle=True) for _ in itertools.count())
        for batch in itertools.islice(itertools.chain.from_iterable(passes), _SETTLING_BATCHES):
            loop.step.backward(batch)
        loop.step.clear_gradients()
