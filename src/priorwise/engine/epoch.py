"""Takes a step for each batch of an epoch: several at once, where they are compiled."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from priorwise.data.batches import Batch
from priorwise.data.indexed import IndexedBatches
from priorwise.data.sources import DataSource
from priorwise.engine.step import Step


class Taken(NamedTuple):
    """Some steps, with what each returned, and the rows of its batch in all the processes."""

    losses: list[Any]
    rows: list[int]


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
