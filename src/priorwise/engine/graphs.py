"""Replays the whole step as one CUDA graph, where the model allows it.

That needs a mean-field family or particles, and a penalty that is a formula. There is a graph for
each of up to four shapes of batch. One keeps its activations' memory, so it is made only if a step
needs under a quarter of what is free. Graphs are dropped before a larger batch than any so far, if
validation runs short of memory, and when a callback changes what the model or the loss reads.
"""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priorwise._util.randomness import HOST_GENERATORS, GeneratorSet
from priorwise._util.runtime import collector_paused
from priorwise.data.batches import Batch
from priorwise.models.noise import Noise
from priorwise.models.reach import Reach, is_a, is_same

_log = logging.getLogger(__name__)
_REHEARSALS = 3  # ordinary steps of each shape first, to compile, allocate and watch
_MOST_GRAPHS = 4
_ROOM = 4  # times a step's memory: for the graphs' own, and for all that runs beside them
_MOST_COMPARED = 1_024  # numbers of an array on the host
_SYNCHRONISING = "called a synchronizing CUDA operation"


class _Graph(NamedTuple):
    slots: Batch
    replay: Callable[[], Tensor]
    state: list  # keeps alive the memory that it reads, even if a layer replaces its cache


class Replayed:
    """Runs a step, through a graph for each shape of batch that keeps coming back.

    A replay runs no Python, so a step that changes the Python state of `watched` gets no graph.
    Graphs keep their activations' memory to themselves, so there are none unless it is ample, and
    none while a batch runs that is larger than any before.
    """

    def __init__(self, recorder: "CudaRecorder", watched: object) -> None:
        self._recorder, self._watched = recorder, watched
        self._graphs: dict[Any, _Graph] = {}
        self._seen: Counter = Counter()
        self._possible, self._largest = True, 0

    def __call__(self, step: Callable[[Batch], Any], batch: Batch) -> Tensor:
        """`step` is always the same. To hold it would make a cycle, which keeps a fit's memory."""
        if (size := sum(tensor.numel() for _, tensor in batch.named())) > self._largest:
            self._largest = size
            self._release()
        if batch.ragged_rows:  # a graph would freeze whatever in it is not a tensor
            return step(batch)
        shape = tuple((name, tensor.shape, tensor.dtype) for name, tensor in batch.named())
        if shape not in self._graphs:
            if not self._possible or len(self._graphs) == _MOST_GRAPHS:
                return step(batch)
            self._seen[shape] += 1
            if self._seen[shape] <= _REHEARSALS:
                return self._rehearse(lambda: step(batch), first=self._seen[shape] == 1)
            self._capture(step, batch, shape)
            if not self._possible:
                return step(batch)
        graph = self._graphs[shape]
        for (_, slot), (_, tensor) in zip(graph.slots.named(), batch.named(), strict=True):
            slot.copy_(tensor)
        return graph.replay()

    def check_state(self) -> None:
        """Stops replaying if Python code has since changed what the step can reach."""
        if self._graphs:
            state = self._state()
            if not all(is_same(graph.state, state) for graph in self._graphs.values()):
                self.give_up("a callback changed a value that it reads")

    def give_up(self, reason: str) -> None:
        """Frees the graphs' memory, and makes no more."""
        _log.info("The step runs without a CUDA graph, since %s.", reason)
        self._possible = False
        self._release()

    def _release(self) -> None:
        if self._graphs:
            self._graphs.clear()
            self._seen.clear()
            self._recorder.release()

    def _capture(self, step: Callable[[Batch], Any], batch: Batch, shape: Any) -> None:
        """If it fails, its tensors are free on return. A traceback would have kept them."""
        used, available = self._recorder.memory()
        if _ROOM * used > available:
            self.give_up("memory is short")
            return
        try:
            slots = batch.map(Tensor.clone)
            replay = self._recorder.record(lambda: step(slots))
        except RuntimeError as error:
            self.give_up(f"its capture failed: {error}")
        else:
            self._graphs[shape] = _Graph(slots, replay, self._state())

    def _rehearse(self, step: Callable[[], Tensor], first: bool) -> Tensor:
        if first:  # it builds and compiles, so it shows nothing
            return self._recorder.rehearse(step)[0]
        noise = Noise(Reach(self._watched), torch.device("cpu"))
        generators = GeneratorSet([*noise.own, *HOST_GENERATORS, torch.default_generator])
        randomness, state = generators.state(), self._state()
        loss, waited = self._recorder.rehearse(step)
        if waited:
            self.give_up("it makes the host wait for the device")
        elif not generators.is_at(randomness):
            self.give_up("it draws random numbers on the host")
        elif not noise.is_watchable:
            self.give_up("it may read a clock, an iterator or a new generator")
        elif not is_same(state, self._state()):
            self.give_up("it sets an attribute of the model or the loss")
        return loss

    def _state(self) -> list:
        """All that the step can reach, and then the numbers in its small arrays on the host."""
        values = Reach(self._watched).values
        return values + [str(each.tolist()) for each in values if _is_small_on_host(each)]


def _is_small_on_host(value: Any) -> bool:
    is_tensor = is_a(value, Tensor) and value.is_cpu and value.layout == torch.strided
    return (is_tensor or is_a(value, np.ndarray)) and math.prod(value.shape) <= _MOST_COMPARED


class CudaRecorder:
    """The calls to CUDA itself, on the side stream that capture requires."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # No graph leaves anything there that another reads, so all can share their activations.
        self._pool = torch.cuda.graph_pool_handle()
        self._most_used = 0
        torch.cuda.empty_cache()  # so that what the cache gains is what the steps have used

    def memory(self) -> tuple[int, int]:
        """The most bytes that a step has used for its own work, and those to be had for it."""
        device = self._device
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        self._most_used = max(self._most_used, cached)
        return self._most_used, cached + torch.cuda.mem_get_info(device)[0]

    def release(self) -> None:
        """Lets the allocator take back the memory of graphs that have all been deleted."""
        self._pool = torch.cuda.graph_pool_handle()

    def rehearse(self, step: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Runs the step, and says whether it made the host wait for the device."""
        main, mode = torch.cuda.current_stream(self._device), torch.cuda.get_sync_debug_mode()
        self._stream.wait_stream(main)
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.filterwarnings("always", _SYNCHRONISING)
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                main.wait_stream(self._stream)
        others = [w for w in caught if _SYNCHRONISING not in str(w.message)]
        for warning in others:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
        return loss, len(others) < len(caught)

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Records the step without running it. After a failure, earlier graphs must not be used."""
        generator = torch.cuda.default_generators[self._device.index]
        before = generator.clone_state()
        try:
            # The outer stream context restores the caller's stream even if the capture fails.
            # To destroy an older graph now would spoil this one.
            with (
                collector_paused(),
                torch.cuda.device(self._device),
                torch.cuda.stream(self._stream),
            ):
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                    loss = step()
        except RuntimeError:
            # Some versions of torch leave the generator capturing, so that every draw would fail.
            generator.graphsafe_set_state(before)
            raise

        def replay() -> Tensor:
            graph.replay()
            return loss

        return replay


RECORDERS: dict[str, Callable[[torch.device], Any]] = {"cuda": CudaRecorder}  # by type of device
