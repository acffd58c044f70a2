"""Scores held-out rows with the step's runner, and keeps the epoch that scored best."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.schedules import Schedule
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Measure, Step
from priorwise.posterior.contents import Epoch
from priorwise.posterior.metrics import validation_scores
from priorwise.posterior.sampler import common_draws

_DRAWS = 4
_BYTES_HELD = 2**26
_BATCHES_AT_ONCE, _LARGEST_BATCH = 8, 1024


def row_scores(step: Step, source: DataSource) -> Tensor:
    """Each row's predictive NLL, or else its expected loss, as (posterior, row).

    Every call and every member meets the same noise, so that luck does not decide between them.
    """
    loss, is_ensemble = step.job.objective.loss, bool(step.job.objective.members)
    draws = math.ceil(_DRAWS / (len(step.factors) if is_ensemble else 1))
    with forked_rng(0, step.factors.device):  # a loader that shuffles does so alike each time
        losses = measure_at_draws(step, source.batches(scoring_batch_size(step)), loss, draws, 0)
    return validation_scores(losses.flatten(0, 1)[None] if is_ensemble else losses, loss)


def scoring_batch_size(step: Step) -> int:
    """A batch size for passes without gradients, which can afford more rows."""
    size = step.job.schedule.budget.batch_size
    return max(size, min(_LARGEST_BATCH, _BATCHES_AT_ONCE * size))


def measure_at_draws(
    step: Step, batches: Iterable[Batch], measure: Measure, draws: int, seed: int
) -> Tensor:
    """What `measure` gives for all the rows, as (member, draw, value). They are read once."""
    blocks, slots = step.blocks(), step.job.schedule.budget.draws
    draws = draws if step.job.objective.has_scales else 1

    def rounds(held: list[Batch]) -> Iterator[Tensor]:
        generator = torch.Generator(step.factors.device)
        generator.manual_seed(derive_seed(seed, step.scoring_seed))
        streams = [common_draws(q, generator) for q in blocks]
        for used in (min(slots, draws - done) for done in range(0, draws, slots)):
            for slot in range(used):
                for state, stream in zip(step.states, streams, strict=True):
                    state.buffers.layout.write(state.buffers.weights[:, slot], next(stream))
            # A model may work in place on its input.
            yield torch.cat([step.measure(b.map(Tensor.clone), measure)[:, :used] for b in held], 2)

    with step.evaluating():
        found = [torch.cat([*rounds(held)], 1) for held in _in_runs(batches)]
    return step.of_all_processes(torch.cat(found, 2))


def _in_runs(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """As many batches at a time as may be held, since the weights are drawn again for each run."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + sum(tensor.nbytes for _, tensor in batch.named())) >= _BYTES_HELD:
            yield held
            held, size = [], 0
    if held:
        yield held


class Best:
    """One posterior's history, and its best state so far.

    Attributes:
        ending: as in a `Record`, or None for as long as training goes on.
        margin: the standard errors by which an earlier epoch must beat the last one.
    """

    def __init__(self, schedule: Schedule, start: Snapshot, factor: float) -> None:
        self._schedule, self.margin = schedule, schedule.last_epoch_margin
        self.snapshot, self.epoch, self.factor = start, 0, factor
        self.history: list[Epoch] = []
        self.ending: str | None = None
        self._scores: Tensor | None = None

    def consider(
        self, epoch: Epoch, scores: Tensor | None, factor: float, snapshot: Callable[[], Snapshot]
    ) -> None:
        """Records an epoch, and keeps its state unless its rows' `scores` are worse."""
        self.history.append(epoch)
        if self._is_beaten(scores, is_last=epoch.epoch == self._schedule.budget.epochs):
            self.snapshot, self.epoch, self.factor = snapshot(), epoch.epoch, factor
            self._scores = scores

    def _is_beaten(self, scores: Tensor | None, is_last: bool) -> bool:
        # Picking among a sampler's states would change the distribution that they follow.
        if scores is None or self._scores is None or self._schedule.langevin:
            return True
        worse = (scores - self._scores.to(scores).nan_to_num(math.inf, math.inf)).cpu().double()
        if self.margin and is_last and len(worse) > 1 and worse.mean() > 0:
            return bool(worse.mean() <= self.margin * worse.std() / math.sqrt(len(worse)))
        return bool(worse.mean() <= 0)

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {
            "snapshot": self.snapshot.state(),
            "history": [*map(list, self.history)],
            "facts": [self.epoch, self.factor, self.ending, self._scores],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        self.snapshot = self.snapshot.restored(state["snapshot"])
        self.history = [Epoch(*epoch) for epoch in state["history"]]
        self.epoch, self.factor, self.ending, self._scores = state["facts"]
