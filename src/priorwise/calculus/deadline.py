"""A time limit on symbolic work that holds from any thread."""

import contextvars
import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from priorwise.calculus.signs import Undecided

T = TypeVar("T")


class OutOfTime(Undecided):
    """The work did not finish within its limit."""


class _Stop(BaseException):
    """Not an Exception, so that SymPy's own handlers let it through."""


def within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, or OutOfTime.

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
    if errors:
        raise errors[0]
    if not results:
        raise OutOfTime(f"the time limit of {seconds:g} s ran out")
    return results[0]


def _wait(event: threading.Event, seconds: float, step: float = 0.05) -> None:
    """Waits in short steps, since a thread can only be stopped between them."""
    while seconds > 0 and not event.wait(min(step, seconds)):
        seconds -= step
