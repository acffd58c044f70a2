"""Replays the whole step as one CUDA graph, where the model allows it."""

import logging
import random
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.network.batches import Batch

_log = logging.getLogger(__name__)
_REHEARSALS = 3  # ordinary steps of each shape first, to compile, allocate and watch
_MOST_GRAPHS = 4  # each holds its own activations


class Replayed:
    """Calls `step`, through a graph for each shape of batch that keeps coming back."""

    def __init__(
        self, step: Callable[[Batch], Any], recorder: "CudaRecorder", state: Callable[[], Any]
    ) -> None:
        self._step, self._recorder, self._state = step, recorder, state
        self._graphs: dict[Any, tuple[Batch, Callable[[], Tensor]]] = {}
        self._seen: Counter = Counter()
        self._possible = True

    def __call__(self, batch: Batch) -> Tensor:
        shape = tuple((name, tensor.shape, tensor.dtype) for name, tensor in batch.named())
        if shape not in self._graphs:
            if not self._possible or len(self._graphs) == _MOST_GRAPHS:
                return self._step(batch)
            self._seen[shape] += 1
            if self._seen[shape] <= _REHEARSALS:
                return self._rehearse(batch, first=self._seen[shape] == 1)
            if not self._record(shape, batch):
                return self._step(batch)
        slots, replay = self._graphs[shape]
        for (_, slot), (_, tensor) in zip(slots.named(), batch.named(), strict=True):
            slot.copy_(tensor)
        return replay()

    def _rehearse(self, batch: Batch, first: bool) -> Tensor:
        # A graph would freeze whatever the host decides: a branch on a value, a random choice
        # or a change to the model's `state`.
        before = _host_randomness(), self._state()
        loss, waited = self._recorder.rehearse(lambda: self._step(batch))
        # The first step builds and compiles, so it shows nothing.
        if not first and (waited or (_host_randomness(), self._state()) != before):
            self._possible = False
        return loss

    def _record(self, shape: Any, batch: Batch) -> bool:
        slots = batch.map(Tensor.clone)
        try:
            self._graphs[shape] = slots, self._recorder.record(lambda: self._step(slots))
        except RuntimeError as error:
            _log.info("Training without a CUDA graph, which failed: %s", error)
            self._possible = False
        return self._possible


def _host_randomness() -> tuple:
    _, keys, position, *_ = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch_state


class CudaRecorder:
    """The calls to CUDA itself, on the side stream that capture requires."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def rehearse(self, step: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Runs the step, and says whether it made the host wait for the device."""
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        main.wait_stream(self._stream)
        return loss, any("called a synchronizing" in str(w.message) for w in caught)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records the step without running it."""
        # The outer stream context restores the caller's stream even if the capture fails.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                loss = step()

        def replay() -> Tensor:
            graph.replay()
            return loss

        return replay
