"""All changes to process-wide state. Each is a context, and is undone at its end.

The random generators have a module of their own, `randomness`.
"""

import contextlib
import gc
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_COMPILER_LOCK = threading.RLock()  # the compiler has one stance for the whole process
_GENERATOR_LOCK = threading.RLock()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def seeded_alone() -> contextlib.AbstractContextManager:
    """Makes threads take turns at work that seeds the process's generators and draws from them."""
    return _GENERATOR_LOCK


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps Python's garbage collector away from work that it would slow or spoil."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def single_thread() -> Iterator[None]:
    """Runs torch on one thread.

    A new thread starts with the count set last, so outside the main thread this does nothing.
    """
    import torch

    before = torch.get_num_threads()
    if before == 1 or not _in_main_thread():
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Turns `torch.compile` off for a traced pass, whose calls the compiler would hide."""
    import torch

    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        yield
        return
    with _COMPILER_LOCK, torch.compiler.set_stance("force_eager"):
        yield


@contextlib.contextmanager
def warnings_as_errors() -> Iterator[None]:
    """Raises this thread's warnings. Those of other threads are shown as usual."""
    owner = threading.current_thread()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def show_or_raise(message: Any, *details: Any, **named: Any) -> None:
            if threading.current_thread() is owner:
                raise message
            show(message, *details, **named)

        warnings.simplefilter("always")
        warnings.showwarning = show_or_raise
        yield


class DeferredSignals:
    """Holds SIGTERM and Ctrl-C back, and notes in `arrived` which came. A second Ctrl-C acts."""

    def __init__(self) -> None:
        self.arrived = 0

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Only the main thread can handle signals, so in any other this does nothing."""
        numbers = (signal.SIGTERM, signal.SIGINT) if _in_main_thread() else ()
        before = {number: signal.getsignal(number) for number in numbers}
        before = {
            n: handler for n, handler in before.items() if handler not in (None, signal.SIG_IGN)
        }

        def defer(number: int, frame: Any) -> None:
            self.arrived = number
            if number == signal.SIGINT:
                signal.signal(number, before[signal.SIGINT])

        for number in before:
            signal.signal(number, defer)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextlib.contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """New torch distributions give NaN for impossible arguments, rather than raise."""
    from torch.distributions import Distribution

    from priorwise._util.compat import validates_arguments

    before = validates_arguments(Distribution)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)
