"""Replays the whole step as one CUDA graph, where the model allows it."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise._util.randomness import HOST_GENERATORS, GeneratorSet
from priorwise._util.runtime import collector_paused
from priorwise.data.batches import Batch
from priorwise.models.noise import own_generators
from priorwise.models.reach import Reach, is_a, is_same

_log = logging.getLogger(__name__)
_REHEARSALS = 3  # ordinary steps of each shape first, to compile, allocate and watch
_MOST_GRAPHS = 4
_SYNCHRONISING = "called a synchronizing CUDA operation"


class _Graph(NamedTuple):
    slots: Batch
    replay: Callable[[], Tensor]
    state: list  # keeps alive the memory that it reads, even if a layer replaces its cache


class Replayed:
    """Runs a step, through a graph for each shape of batch that keeps coming back.

    A replay runs no Python, so a step that changes the Python state of `watched` gets no graph.
    """

    def __init__(self, recorder: "CudaRecorder", watched: object) -> None:
        self._recorder, self._watched = recorder, watched
        self._graphs: dict[Any, _Graph] = {}
        self._seen: Counter = Counter()
        self._possible = True

    def __call__(self, step: Callable[[Batch], Any], batch: Batch) -> Tensor:
        """`step` is always the same. To hold it would make a cycle, which keeps a fit's memory."""
        if batch.ragged_rows:  # a graph would freeze whatever in it is not a tensor
            return step(batch)
        shape = tuple((name, tensor.shape, tensor.dtype) for name, tensor in batch.named())
        if shape not in self._graphs:
            if not self._possible or len(self._graphs) == _MOST_GRAPHS:
                return step(batch)
            self._seen[shape] += 1
            if self._seen[shape] <= _REHEARSALS:
                return self._rehearse(lambda: step(batch), first=self._seen[shape] == 1)
            slots = batch.map(Tensor.clone)
            try:
                replay = self._recorder.record(lambda: step(slots))
            except RuntimeError as error:
                self._give_up(f"its capture failed: {error}")
                return step(batch)
            self._graphs[shape] = _Graph(slots, replay, self._state())
        graph = self._graphs[shape]
        for (_, slot), (_, tensor) in zip(graph.slots.named(), batch.named(), strict=True):
            slot.copy_(tensor)
        return graph.replay()

    def _rehearse(self, step: Callable[[], Tensor], first: bool) -> Tensor:
        if first:  # it builds and compiles, so it shows nothing
            return self._recorder.rehearse(step)[0]
        own = own_generators(Reach(self._watched))
        generators = GeneratorSet([*own, *HOST_GENERATORS, torch.default_generator])
        randomness, state = generators.state(), self._state()
        loss, waited = self._recorder.rehearse(step)
        if waited:
            self._give_up("it makes the host wait for the device")
        elif not generators.is_at(randomness):
            self._give_up("it draws random numbers on the host")
        elif not is_same(state, self._state()):
            self._give_up("it sets an attribute of the model or the loss")
        return loss

    def _state(self) -> list:
        """All that the step can reach. A tensor on the host that holds one number is as one."""
        return [
            each.item() if is_a(each, Tensor) and each.is_cpu and each.numel() == 1 else each
            for each in Reach(self._watched).values
        ]

    def _give_up(self, reason: str) -> None:
        _log.info("The step runs without a CUDA graph, since %s.", reason)
        self._possible = False
        self._graphs.clear()


class CudaRecorder:
    """The calls to CUDA itself, on the side stream that capture requires."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        # No graph leaves anything there that another reads, so all can share their activations.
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
