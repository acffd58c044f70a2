"""The runners for prediction, which use one copy of the model and need no gradients.

`TapeRunner` computes only once whatever the random weights do not affect, such as a frozen
backbone. `recorder.py` records the rest of a pass, and `tape.py` replays it.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from priorwise._util import compat
from priorwise._util.randomness import derive_seed
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import map_tensors
from priorwise.data.batches import Batch
from priorwise.models.noise import Noise
from priorwise.models.precision import Precision
from priorwise.models.reach import Reach, Watch
from priorwise.models.replica import call, replicate
from priorwise.models.runners.base import ForwardRunner, OutputFn, Weights, count_samples, select
from priorwise.models.runners.recorder import TapeRecorder
from priorwise.models.runners.tape import Tape
from priorwise.models.spectral import SpectralNorms
from priorwise.models.state import SavedState, memory_of

# Each pair is for a CPU and for other devices.
_MOST_VMAP_WORK = {True: 2**20, False: 2**40}  # one sample's weights times rows
_MOST_VMAP_NUMBERS = {True: 2**19, False: 2**26}  # in one intermediate result, over the samples
_MOST_STACKED_NUMBERS = {True: 2**19, False: 2**24}  # in one chunk of results

# Gives the seed of the model's own noise. Like the weights, it may change between calls.
Seed = Callable[[], int]


class FixedRunner(ForwardRunner):
    """Runs a model at the weights that it has, as a single sample."""

    def __init__(self, model: nn.Module, seed: Seed = int) -> None:
        self._model = _SwappingModel(model, {}, (), seed)

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return output_fn(self._model.run(batch, 0, 0), {}).unsqueeze(0)


class TapeRunner(ForwardRunner):
    """Runs the model once for a batch, and replays that pass's tape at the other samples.

    Where a tape cannot be trusted, or a replay strays from it, the model itself runs in a loop.
    For the weights named in `antithetic`, draws 2k and 2k + 1 have the same sum for every k.
    """

    def __init__(
        self, model: nn.Module, weights: Weights, antithetic: Collection[str] = (), seed: Seed = int
    ) -> None:
        self._model = _SwappingModel(model, weights, antithetic, seed)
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
    """One copy of a model, whose tensors are pointed at any sample of `weights` before a pass.

    Each pass starts from the same attributes and buffers, and its noise follows from the seed.
    """

    def __init__(
        self, model: nn.Module, weights: Weights, antithetic: Collection[str], seed: Seed
    ) -> None:
        self.weights = list(weights.values())
        self.vmap_works: bool | None = None  # unknown until a tape has been tried under it
        self._antithetic = {index for index, name in enumerate(weights) if name in antithetic}
        self._precision, self._seed = Precision.of(model), seed
        self._replica = replica = replicate(model, select(weights, 0))
        for parameter in replica.parameters():
            parameter.requires_grad_(False)
        tensors = dict(replica.named_parameters()) | dict(replica.named_buffers())
        self._swapped = [tensors[name] for name in weights]
        self._norms = SpectralNorms(replica, weights)
        self._state = SavedState(replica, self._swapped, source=model)
        self._model_memory = set(map(memory_of, self._state.tensors))

        layers, reach = list(replica.modules()), Reach(replica)
        self._noise = Noise(reach, next(replica.parameters()).device)
        self._variables = Watch(reach.bindings())
        # A recorder would not see what TorchScript does with the weights.
        is_hidden = self._norms or _any_scripted(layers, self._swapped)
        self._recordable = self._noise.is_watchable and not is_hidden
        self._compiled = any(map(compat.is_compiled, layers))
        self._attends = any(isinstance(layer, nn.MultiheadAttention) for layer in layers)

    def weights_at(self, sample: int) -> list[Tensor]:
        return [each[sample] for each in self.weights]

    def run(self, batch: Batch, sample: int, draw: int) -> Any:
        """The output at one sample, from a whole pass."""

        def whole_pass() -> Any:
            self._swap_in(sample)
            # Under any mode attention computes as it does in training and in a recording.
            mode = BaseTorchFunctionMode() if self._attends else contextlib.nullcontext()
            return self._call(batch.map(Tensor.clone), mode)

        return self._repeatably(whole_pass, draw)

    def record(self, batch: Batch) -> tuple[Any, Tape | None]:
        """The output at the first sample, and a tape for the others if one can be trusted."""
        if not self._recordable or self._noise.is_used:
            return self.run(batch, 0, 0), None
        recorders: list[tuple[TapeRecorder, Any]] = []

        def recorded_pass() -> Any:
            self._swap_in(0)
            copy = batch.map(Tensor.clone)
            inputs = [tensor for _, tensor in copy.named()]
            recorder = TapeRecorder(self._swapped, self._model_memory, inputs)
            recorders.append((recorder, self._call(copy, recorder)))
            return recorders[-1][1]

        self._variables.has_changed()  # before this pass, which does not matter
        self._repeatably(recorded_pass, 0)
        recorder, output = recorders[-1]
        # Its noise, such as dropout, must be fresh each time, and so must a global that it sets.
        if self._noise.is_used or self._variables.has_changed():
            return output, None
        tape = recorder.tape(output, self._antithetic)
        if tape and recorder.needs_check and not self._agrees(tape, batch):
            return output, None
        return output, tape

    def _repeatably(self, run: Callable[[], Any], draw: int) -> Any:
        return self._noise.repeatably(run, lambda: derive_seed(self._seed(), draw))

    def _agrees(self, tape: Tape, batch: Batch) -> bool:
        sample = min(1, len(self.weights[0]) - 1)
        try:
            replayed = tape.replay(self.weights_at(sample))
            torch.testing.assert_close(replayed, self.run(batch, sample, sample), rtol=0, atol=0)
        except Exception:
            return False
        return True

    def _swap_in(self, sample: int) -> None:
        for tensor, value in zip(self._swapped, self.weights_at(sample), strict=True):
            # A pass may write to a buffer, and the draws are kept for the next prediction.
            tensor.data = value if isinstance(tensor, nn.Parameter) else value.clone()
        if self._norms:
            self._norms.converge()

    def _call(self, batch: Batch, mode: contextlib.AbstractContextManager) -> Any:
        try:
            with uncompiled() if self._compiled else contextlib.nullcontext(), mode:
                output = call(self._replica, batch, self._precision)
            return map_tensors(lambda t: t.clone() if self._state.covers(t) else t, output)
        finally:  # what a layer keeps from one draw must not reach the next
            self._state.restore()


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
        return self._output_fn(self._model.run(self._batch, sample, draw), {})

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
