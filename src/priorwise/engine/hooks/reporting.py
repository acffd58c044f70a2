"""The hooks that tell the user how a fit is going: callbacks, and progress on standard error."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.engine.callbacks import Callback, EarlyStopping, State, asks_to_stop
from priorwise.engine.loop import STEPS_BETWEEN_READINGS, Hook, Loop, next_multiple
from priorwise.engine.snapshot import Snapshot
from priorwise.errors import ObjectiveError

# report(steps done, a note on the latest epoch)
Report = Callable[[int, str], None]
_SECONDS_BETWEEN_LINES = 10


class Callbacks(Hook):
    """Calls the user's callbacks. They draw from forked generators, so watching changes nothing."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._after_steps = [each.after_steps for each in callbacks if hasattr(each, "after_steps")]

    def start(self, loop: Loop) -> None:
        stops_early = any(isinstance(each, EarlyStopping) for each in self._callbacks)
        if stops_early and loop.job.data.validation is None:
            raise ObjectiveError("EarlyStopping needs a score. Pass validation=(x, y) to fit.")

    @contextlib.contextmanager
    def running(self, loop: Loop) -> Iterator[None]:
        try:
            yield
        finally:
            for callback in self._callbacks:
                if hasattr(callback, "close"):
                    callback.close()

    def next_step(self, count: int) -> float:
        return next_multiple(count, STEPS_BETWEEN_READINGS) if self._after_steps else math.inf

    def after_step(self, loop: Loop) -> None:
        run, step = loop.job.run, loop.step
        for after_steps in self._after_steps if run.processes.rank == 0 else ():
            with forked_rng(derive_seed(run.seed, step.count), step.factors.device):
                after_steps(step.count, loop.batch_loss)
        step.after_callbacks()

    def after_score(self, loop: Loop, snapshot: Snapshot) -> None:
        run, best, factor = loop.job.run, loop.best[0], loop.factors[0]
        last = best.history[-1]

        def posterior() -> Any:
            contents = loop.contents(snapshot, factor=factor, best_epoch=last.epoch)
            for hook in loop.hooks:
                contents = hook.preview(contents)
            return loop.wrap(contents)

        state = State(
            epoch=last.epoch,
            epochs=loop.epochs,
            step=loop.step.count,
            loss=last.loss,
            validation=last.validation,
            best_epoch=best.epoch,
            scores_since_best=sum(past.epoch > best.epoch for past in best.history),
            factor=factor,
            rank=run.processes.rank,
            _posterior=posterior,
        )
        with forked_rng(derive_seed(run.seed, last.epoch), loop.step.factors.device):
            answers = [callback(state) for callback in self._callbacks]
        loop.step.after_callbacks()
        (stops,) = run.processes.largest(any(map(asks_to_stop, answers)))
        if stops and loop.epoch < loop.epochs:
            loop.end("stopped")


class Progress(Hook):
    """Shows the steps done and the latest scores, through `report` or else a report of its own."""

    def __init__(self, report: Report | None = None) -> None:
        self._report, self._note = report, ""

    @contextlib.contextmanager
    def running(self, loop: Loop) -> Iterator[None]:
        with progress_report(loop.job.schedule.budget.steps, self._report is None) as report:
            self._show = self._report or report
            yield

    def next_step(self, count: int) -> float:
        return next_multiple(count, STEPS_BETWEEN_READINGS)

    def after_step(self, loop: Loop) -> None:
        self._show(loop.step.count, self._note)

    def after_score(self, loop: Loop, snapshot: Snapshot) -> None:
        self._note = f"epoch {loop.epoch}/{loop.epochs}"
        if not loop.job.is_sweep:
            _, loss, validation = loop.best[0].history[-1]
            self._note += f"  loss {loss:.4f}"
            self._note += "" if validation is None else f"  validation {validation:.4f}"
        self.after_step(loop)


@contextlib.contextmanager
def progress_report(steps: int, wanted: bool) -> Iterator[Report]:
    """A live bar in a terminal or a notebook; in a log, a line now and then."""
    if not wanted:
        yield lambda done, note: None
    elif "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        yield from _bar(steps)
    else:
        yield _lines(steps)


def _bar(steps: int) -> Iterator[Report]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(bar_width=20),
        progress.TaskProgressColumn(),
        "ETA",
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=steps)
        yield lambda done, note: bar.update(task, completed=done, description=note)


def _lines(steps: int) -> Report:
    start = time.monotonic()
    due = start + _SECONDS_BETWEEN_LINES / 5

    def report(done: int, note: str) -> None:
        nonlocal due
        now = time.monotonic()
        if now >= due and done:
            due = now + _SECONDS_BETWEEN_LINES
            left = (now - start) * max(steps - done, 0) / done
            print(f"{done / steps:4.0%}  ETA {left:.0f} s  {note}", file=sys.stderr, flush=True)

    return report
