"""How symbolic work gives up: the `Undecided` exception, and a time limit that raises it.

SymPy may never return from an innocent call, so every step that might not runs `within` a limit.
Limits nest, and hold from any thread. They count processor time, so that a verdict does not depend
on what else the machine is doing.
"""

import contextvars
import ctypes
import math
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import sympy

from priorwise.calculus.formula.evaluation import FAILURES
from priorwise.errors import ObjectiveError, PriorwiseError

TIME_LIMIT = 4.5  # seconds, the default for one verdict
T = TypeVar("T")
_PATIENCE = 20  # times the limit by the wall clock, for work that waits rather than computes
_PARTING = 0.25  # seconds, to wait for a stopped worker to exit
# How SymPy shows that a problem is beyond it.
_GIVING_UP = (
    *FAILURES,
    NotImplementedError,
    RecursionError,
    sympy.PoleError,
    sympy.BasePolynomialError,
)


class Undecided(Exception):
    """A method can neither show nor refute what it was asked. Another method may."""


class OutOfTime(Undecided):
    """The work did not finish within its limit."""


class _Stop(BaseException):
    """Raised in a worker to end it. It is no Exception, so SymPy's handlers let it through."""


class Deadline:
    """A number of seconds from now, of which only those in which this process runs are counted."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._wall, self._processor = seconds, time.monotonic(), time.process_time()

    @property
    def left(self) -> float:
        """The seconds that remain, which are negative once it has passed."""
        wall = time.monotonic() - self._wall
        running = min(time.process_time() - self._processor, wall)  # threads may run side by side
        return self._seconds - max(running, wall / _PATIENCE)


def within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`. Raises Undecided if time runs out or SymPy gives up.

    Signals reach only the main thread, so the work runs in a thread of its own, which is told
    to stop when time is up or when the caller is interrupted.
    """
    results: list[T] = []
    errors: list[Exception] = []
    finished = threading.Event()
    context = contextvars.copy_context()

    def run() -> None:
        try:
            try:
                results.append(context.run(work))
            except Exception as error:
                errors.append(error)
            finished.set()
            released.wait()  # the thread's id must stay its own while it can be told to stop
        except _Stop:
            pass

    released = threading.Event()
    worker = threading.Thread(target=run, daemon=True, name="priorwise-calculus")
    worker.start()
    try:
        _wait(finished, seconds)
    finally:
        if not finished.is_set():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(worker.ident or 0), ctypes.py_object(_Stop)
            )
        released.set()
        worker.join(_PARTING)  # Python aborts if it exits while a thread is inside torch
    if errors and isinstance(errors[0], _GIVING_UP) and not isinstance(errors[0], PriorwiseError):
        raise Undecided("the algebra is beyond SymPy") from errors[0]
    if errors:
        raise errors[0]
    if not results:
        raise OutOfTime("the time limit ran out")
    return results[0]


def _wait(event: threading.Event, seconds: float) -> None:
    """Waits in short steps, since a thread can only be stopped between them."""
    deadline = Deadline(seconds)
    while not event.is_set() and (left := deadline.left) > 0:
        event.wait(min(left, 0.05))


def checked_time_limit(seconds: float) -> float:
    """A user's time limit, which must be a positive and finite number of seconds."""
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ObjectiveError(f"The time limit must be a positive number, not {seconds!r}.")
    return seconds
