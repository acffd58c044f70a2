"""The runners for prediction, which use one copy of the model and need no gradients.

`TapeRunner` computes only once whatever the random weights do not affect, such as a frozen
backbone. `recorder.py` records the rest of a pass, and `tape.py` replays it.
"""

import contextlib
import random
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

from priorwise._util import compat
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import tree_leaves
from priorwise.data.batches import Batch
from priorwise.models.precision import Precision
from priorwise.models.replica import call, replicate
from priorwise.models.runners.base import ForwardRunner, OutputFn, Weights, count_samples, select
from priorwise.models.runners.recorder import TapeRecorder, memory_of
from priorwise.models.runners.tape import Tape

# Each pair is for a CPU and for other devices.
_MOST_VMAP_WORK = {True: 2**20, False: 2**40}  # one sample's weights times rows
_MOST_VMAP_NUMBERS = {True: 2**19, False: 2**26}  # in one intermediate result, over the samples
_MOST_STACKED_NUMBERS = {True: 2**19, False: 2**24}  # in one chunk of results
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class FixedRunner(ForwardRunner):
    """Runs a model at the weights that it has, as a single sample."""

    def __init__(self, model: nn.Module) -> None:
        # A copy, since what a layer caches at these weights must not reach later draws.
        self._replica = replicate(model, {})

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return output_fn(call(self._replica, batch.map(Tensor.clone)), {}).unsqueeze(0)


class TapeRunner(ForwardRunner):
    """Runs the model once for a batch, and replays that pass's tape at the other samples.

    Where a tape cannot be trusted, or a replay strays from it, the model itself runs in a loop.
    For the weights named in `antithetic`, draws 2k and 2k + 1 have the same sum for every k.
    """

    def __init__(self, model: nn.Module, weights: Weights, antithetic: Collection[str] = ()):
        self._model = _SwappingModel(model, weights, antithetic)
        self._samples = count_samples(weights)

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.cat(list(self.stream(batch, output_fn, [range(self._samples)])))

    def stream(
        self, batch: Batch, output_fn: OutputFn, rounds: Iterable[range]
    ) -> Iterator[Tensor]:
        recording = None
        for draws in rounds:
            recording = recording or _Recording(self._model, batch, output_fn)
            for start in range(0, len(draws), recording.chunk_size):
                samples = range(start, min(start + recording.chunk_size, len(draws)))
                yield recording.outputs(samples, draws.start)


class _SwappingModel:
    """One copy of a model, whose tensors are pointed at any sample of `weights` before a pass."""

    def __init__(self, model: nn.Module, weights: Weights, antithetic: Collection[str]) -> None:
        self.weights = list(weights.values())
        self.vmap_works: bool | None = None  # unknown until a tape has been tried under it
        self._antithetic = {index for index, name in enumerate(weights) if name in antithetic}
        self._precision = Precision.of(model)
        self._replica = replicate(model, select(weights, 0))
        for parameter in self._replica.parameters():
            parameter.requires_grad_(False)
        tensors = dict(self._replica.named_parameters()) | dict(self._replica.named_buffers())
        self._swapped = [tensors[name] for name in weights]

        layers = list(self._replica.modules())
        self._states = [(vars(layer), _shallow_copy(vars(layer))) for layer in layers]
        held = tree_leaves([state for _, state in self._states])
        self._model_memory = {memory_of(leaf) for leaf in held if isinstance(leaf, Tensor)}
        # A recorder would see neither a generator's state nor what TorchScript does with weights.
        has_generator = any(isinstance(leaf, _GENERATORS) for leaf in held)
        self._recordable = not has_generator and not _any_scripted(layers, self._swapped)
        self._compiled = any(map(compat.is_compiled, layers))

    def weights_at(self, sample: int) -> list[Tensor]:
        return [each[sample] for each in self.weights]

    def run(self, batch: Batch, sample: int) -> Any:
        """The output at one sample, from a whole pass."""
        self._swap_in(sample)
        # Under any mode torch's transformers compute as they do in training and in a recording.
        return self._call(batch.map(Tensor.clone), BaseTorchFunctionMode())

    def record(self, batch: Batch) -> tuple[Any, Tape | None]:
        """The output at the first sample, and a tape for the others if one can be trusted."""
        if not self._recordable:
            return self.run(batch, 0), None
        self._swap_in(0)
        copy, device = batch.map(Tensor.clone), self.weights[0].device
        inputs = [tensor for _, tensor in copy.named()]
        recorder = TapeRecorder(self._swapped, self._model_memory, inputs)
        before = _random_state(device)
        output = self._call(copy, recorder)
        if _random_state(device) != before:  # its noise, such as dropout, must be fresh each time
            return output, None
        tape = recorder.tape(output, self._antithetic)
        if tape and recorder.needs_check and not self._agrees(tape, batch):
            return output, None
        return output, tape

    def _agrees(self, tape: Tape, batch: Batch) -> bool:
        sample = min(1, len(self.weights[0]) - 1)
        try:
            replayed = tape.replay(self.weights_at(sample))
            torch.testing.assert_close(replayed, self.run(batch, sample), rtol=0, atol=0)
        except Exception:
            return False
        return True

    def _swap_in(self, sample: int) -> None:
        for tensor, value in zip(self._swapped, self.weights_at(sample), strict=True):
            tensor.data = value

    def _call(self, batch: Batch, mode: TorchFunctionMode) -> Any:
        try:
            with uncompiled() if self._compiled else contextlib.nullcontext(), mode:
                return call(self._replica, batch, self._precision)
        finally:  # what a layer keeps from one draw must not reach the next
            for attributes, state in self._states:
                attributes.clear()
                attributes.update(_shallow_copy(state))


class _Recording:
    """One batch's pass at the first draw, from which the other draws' results are replayed."""

    def __init__(self, model: _SwappingModel, batch: Batch, output_fn: OutputFn) -> None:
        self._model, self._batch, self._output_fn = model, batch, output_fn
        output, self._tape = model.record(batch)
        # A copy, since the output may be a view of weights that the next round overwrites.
        self._first = output_fn(output, {}).clone()
        most = _MOST_STACKED_NUMBERS[self._first.is_cpu]
        self.chunk_size = max(1, most // max(1, self._first.numel()))
        on_cpu = model.weights[0].is_cpu
        work = batch.rows * sum(each[0].numel() for each in model.weights)
        self._vmap_size = 0
        if self._tape and (work <= _MOST_VMAP_WORK[on_cpu] or batch.rows < 8):
            self._vmap_size = _MOST_VMAP_NUMBERS[on_cpu] // max(1, self._tape.largest)

    def outputs(self, samples: range, first_draw: int) -> Tensor:
        """The stacked results at these samples, while sample 0 holds draw `first_draw`."""
        if min(self._vmap_size, len(samples)) > 2 and self._model.vmap_works is not False:
            try:
                if self._model.vmap_works:
                    return self._vmapped(samples)
                return self._vmapped_and_checked(samples, first_draw)
            except Exception:  # whatever vmap cannot do, the loop can
                self._model.vmap_works = False
        return torch.stack([self._one(sample, first_draw + sample) for sample in samples])

    def _one(self, sample: int, draw: int) -> Tensor:
        if draw == 0:
            return self._first
        if self._tape:
            # If these weights take another branch, or fail, the model itself has the last word.
            with contextlib.suppress(Exception):
                output = self._tape.replay(self._model.weights_at(sample), draw)
                return self._output_fn(output, {})
        return self._output_fn(self._model.run(self._batch, sample), {})

    def _vmapped(self, samples: range) -> Tensor:
        tape, results = self._tape, []
        assert tape is not None
        replay = torch.vmap(lambda *weights: self._output_fn(tape.replay(weights), {}))
        for start in samples[:: self._vmap_size]:
            span = slice(start, min(start + self._vmap_size, samples.stop))
            results.append(replay(*(each[span] for each in self._model.weights)))
        return torch.cat(results)

    def _vmapped_and_checked(self, samples: range, first_draw: int) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop
            results = self._vmapped(samples)
        expected = self._one(samples[0], first_draw + samples[0])
        if not torch.allclose(results[0], expected, rtol=1e-2, atol=1e-3):
            raise ArithmeticError("vmap disagrees with the loop")
        self._model.vmap_works = True
        return results


def _any_scripted(layers: list[nn.Module], tensors: list[Tensor]) -> bool:
    """Whether a TorchScript module holds any of these tensors."""
    addresses = {tensor.data_ptr() for tensor in tensors}
    scripted = (layer for layer in layers if isinstance(layer, torch.jit.ScriptModule))
    return any(p.data_ptr() in addresses for layer in scripted for p in layer.parameters())


def _shallow_copy(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: v.copy() if type(v) in (dict, list) else v for k, v in attributes.items()}


def _random_state(device: torch.device) -> tuple:
    """The state of torch's, Python's and NumPy's global generators, in a form that compares."""
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    legacy: Any = np.random.get_state()
    words = [state.numpy().tobytes() for state in states] + [legacy[1].tobytes()]
    return random.getstate(), words, legacy[2:]
