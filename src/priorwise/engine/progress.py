"""A progress bar with an ETA, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

# report(steps done, a note on the latest epoch)
Report = Callable[[int, str], None]
_SECONDS_BETWEEN_LINES = 10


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
