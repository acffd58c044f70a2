"""The file that an unfinished fit resumes from, and when it is written. See docs/large-jobs.md."""

import contextlib
import json
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from priorwise._util import archive
from priorwise._util.checks import count
from priorwise.errors import FileError, ObjectiveError

FORMAT_VERSION = 2
_HEADER, _TENSOR = "priorwise-checkpoint", "$tensor"
_SECONDS_BETWEEN = 60.0
_MOST_TIME_WRITING = 0.05


class Checkpoints:
    """`every` counts steps. Without it, the clock decides, which changes no result."""

    def __init__(self, path: str | os.PathLike, every: int | None, resume: bool) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ObjectiveError(f"checkpoint must be the path of a file, not {path!r}.")
        self.path = Path(path).expanduser()
        self._every = None if every is None else count("checkpoint_every", every)
        self._resume = resume
        self._next_time = time.monotonic() + _SECONDS_BETWEEN
        self.signal: int = 0  # one that has arrived, and waits for the end of the step
        if self.path.exists() and not resume:
            raise FileError(
                f"{path} exists, and would be overwritten. Pass resume=True to go on from it, "
                "or delete it, or give another path."
            )

    def named(self, suffix: str) -> "Checkpoints":
        """Others beside these, for one run among several."""
        return Checkpoints(f"{self.path}.{suffix}", self._every, self._resume)

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 if self._every else time.monotonic() >= self._next_time

    def write(self, seed: int, fingerprint: Mapping[str, Any], state: Any) -> None:
        start, tensors = time.monotonic(), dict[str, Tensor]()
        header = {"version": FORMAT_VERSION, "seed": seed, "fingerprint": fingerprint}
        header["state"] = _without_tensors(state, tensors, set())
        archive.write(self.path, tensors, _HEADER, header)
        now = time.monotonic()
        self._next_time = now + max(_SECONDS_BETWEEN, (now - start) / _MOST_TIME_WRITING)

    def header(self) -> dict[str, Any] | None:
        """None if there is nothing to resume from."""
        if not self.path.exists():
            return None
        with self.reading(), safetensors.safe_open(self.path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER])
            newer = header["version"] > FORMAT_VERSION
        if newer:
            raise FileError(f"{self.path} was written by a later priorwise. Upgrade priorwise.")
        if header["version"] == 1:  # its checksum took in the last bits, which quadrature can move
            header["fingerprint"].pop("prior's values", None)
        return header

    def state(self, header: Mapping[str, Any]) -> Any:
        with self.reading(), safetensors.safe_open(self.path, framework="pt") as file:
            return _with_tensors(header["state"], file)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, OSError, LookupError, json.JSONDecodeError) as error:
            raise FileError(
                f"{self.path} is damaged or is not a checkpoint ({error!r}), and was left as it "
                "is. Give the path that fit wrote, or a new one to start again."
            ) from error

    @contextlib.contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Holds SIGTERM and Ctrl-C back until the block ends. A second Ctrl-C acts at once."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}
        before = {n: h for n, h in before.items() if h not in (None, signal.SIG_IGN)}

        def defer(number: int, frame: Any) -> None:
            self.signal = number
            if number == signal.SIGINT:
                signal.signal(number, before[signal.SIGINT])

        for number in before:
            signal.signal(number, defer)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _without_tensors(tree: Any, tensors: dict[str, Tensor], storages: set[int]) -> Any:
    """Nested dicts and lists as JSON's types, with the tensors moved to `tensors`."""
    if isinstance(tree, Mapping):
        return {key: _without_tensors(value, tensors, storages) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_without_tensors(value, tensors, storages) for value in tree]
    if not isinstance(tree, Tensor):
        return tree
    own = tree.detach().cpu().contiguous()
    storage = own.untyped_storage()
    if storage.data_ptr() in storages or storage.nbytes() != own.nbytes:  # safetensors refuses
        own = own.clone(memory_format=torch.contiguous_format)
    storages.add(own.untyped_storage().data_ptr())
    tensors[str(len(tensors))] = own
    return {_TENSOR: str(len(tensors) - 1)}


def _with_tensors(tree: Any, file: Any) -> Any:
    if isinstance(tree, list):
        return [_with_tensors(value, file) for value in tree]
    if not isinstance(tree, dict):
        return tree
    if _TENSOR in tree:
        return file.get_tensor(tree[_TENSOR]).clone()
    return {key: _with_tensors(value, file) for key, value in tree.items()}
