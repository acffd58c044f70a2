"""When a fit is saved and resumed. The file's format is in `engine/checkpoints.py`."""

import contextlib
import signal
import time
from collections.abc import Iterator

from priorwise._util.runtime import DeferredSignals
from priorwise.engine.checkpoints import CheckpointFile
from priorwise.engine.hooks.fingerprint import (
    behaviour,
    behaviour_difference,
    difference,
    fingerprint,
)
from priorwise.engine.loop import Hook, Loop
from priorwise.errors import FileError, ObjectiveError

_SECONDS_BETWEEN = 60.0
_MOST_TIME_WRITING = 0.05


class Checkpointing(Hook):
    """Resumes from `file`, and saves to it: at the start, now and then, on a signal, at the end.

    `every` counts steps. Without it the clock decides, which changes no result.
    """

    def __init__(self, file: CheckpointFile, every: int | None) -> None:
        self._file, self._every = file, every
        self._next_time = time.monotonic() + _SECONDS_BETWEEN
        self._signals = DeferredSignals()
        self._resumed = False

    def start(self, loop: Loop) -> None:
        self._fingerprint, header = fingerprint(loop), self._file.header()
        if len(set(loop.job.run.processes.gather(header is None))) > 1:
            raise FileError(
                "Only some ranks see the checkpoint. Put it in a folder that all share."
            )
        if header is None:
            self._fingerprint["behaviour"] = behaviour(loop.job)
            return
        saved = header["fingerprint"]
        problem = difference(saved, self._fingerprint)
        if problem := problem or behaviour_difference(saved.get("behaviour"), loop.job):
            raise FileError(
                f"{self._file.path} is the checkpoint of another job: {problem}. Give the "
                "arguments that it was started with, or another path."
            )
        self._fingerprint["behaviour"] = saved.get("behaviour")
        with self._file.reading():
            loop.restore(self._file.state())
        self._resumed = True

    @contextlib.contextmanager
    def running(self, loop: Loop) -> Iterator[None]:
        if not self._resumed:  # a path that cannot be written is found before any training
            self._save(loop)
        try:
            with self._signals.deferred():
                yield
                if not loop.interrupted:
                    self._save(loop)
        finally:
            if self._signals.arrived == signal.SIGTERM:
                signal.raise_signal(signal.SIGTERM)  # to whichever handler was there before

    def next_step(self, count: int) -> float:
        return count + 1  # a signal may arrive at any time

    def after_step(self, loop: Loop) -> None:
        if self._every:
            is_due = loop.step.count % self._every == 0
        else:
            is_due = time.monotonic() >= self._next_time
        due, arrived = loop.job.run.processes.largest(is_due, self._signals.arrived)
        if due or arrived:
            self._save(loop)
        if arrived == signal.SIGINT:
            raise KeyboardInterrupt
        if arrived:
            self._signals.arrived = arrived
            raise SystemExit(128 + arrived)

    def _save(self, loop: Loop) -> None:
        run, start, state = loop.job.run, time.monotonic(), loop.state()
        with run.processes.first_only() as is_first:
            if is_first:
                self._file.write(run.seed, self._fingerprint, state)
        now = time.monotonic()
        self._next_time = now + max(_SECONDS_BETWEEN, (now - start) / _MOST_TIME_WRITING)


class SameJobInEachProcess(Hook):
    """Refuses processes that were given different jobs, before they wait for each other."""

    def start(self, loop: Loop) -> None:
        first, *others = loop.job.run.processes.gather(fingerprint(loop))
        for rank, other in enumerate(others, 1):
            if problem := difference(first, other):
                raise ObjectiveError(
                    f"Rank {rank} was given another job than rank 0: {problem}. Give every rank "
                    "the same arguments and all the data, or a DataLoader with a "
                    "DistributedSampler. For separate fits, pass distributed=False."
                )
