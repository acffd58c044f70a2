"""Takes a step for each batch of an epoch: several at once, where they are compiled."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from priorwise.data.batches import Batch
from priorwise.data.indexed import IndexedBatches
from priorwise.data.sources import DataSource
from priorwise.engine.step import Step

_MOST_ROWS = 2**16  # of all the epochs that are taken at once


class Taken(NamedTuple):
    """Some steps, with what each returned, and the rows of its batch in all the processes."""

    losses: list[Any]
    rows: list[int]


def epoch_batches(step: Step, data: DataSource, epoch: int) -> Iterator[Batch]:
    """An epoch's batches, which are shuffled unless it is one compiled step."""
    data.set_epoch(epoch)
    size = step.job.schedule.budget.batch_size
    return data.batches(size, shuffle=not _is_one_compiled_step(step, data))


def take_epochs(step: Step, data: DataSource, most: float) -> list[Any]:
    """Takes up to so many epochs at once, if each is one compiled step. Returns their losses."""
    if most < 2 or not _is_one_compiled_step(step, data):
        return []
    assert data.in_memory is not None
    count = int(min(most, math.ceil(_MOST_ROWS / data.rows)))
    batches = IndexedBatches(data.in_memory, count, False, data.like.device, passes=count)
    return step.run_ahead(batches, count)


def _is_one_compiled_step(step: Step, data: DataSource) -> bool:
    size = step.job.schedule.budget.batch_size
    return step.is_compiled and data.in_memory is not None and data.rows <= size


def take_steps(
    step: Step,
    data: DataSource,
    batches: Iterator[Batch],
    due: Callable[[], float],
    previous: Batch | None = None,
) -> Iterator[Taken]:
    """Yields after each step or run of steps, and always when `step.count` has come to `due()`.

    A last batch of a single row is padded from the one before, for the sake of batch norms.
    """
    while isinstance(batches, IndexedBatches) and batches.done < batches.count:
        if not (losses := step.run_ahead(batches, max(1, due() - step.count))):
            break
        bounds = itertools.pairwise(batches.bounds(-len(losses), 0))
        yield Taken(losses, [stop - start for start, stop in bounds])
    previous_rows = data.rows_of_all_processes(previous) if previous else 0
    for batch in batches:
        rows, given = data.rows_of_all_processes(batch), batch
        if rows < previous_rows and batch.rows == 1 and previous:
            given = batch.padded(previous, step.factors.dtype)
        try:
            loss = step(given)
        except ValueError as error:
            if given.rows == 1:
                error.add_note("This batch has one row. Try a DataLoader with drop_last=True.")
            raise
        previous, previous_rows = batch, rows
        yield Taken([loss], [rows])
