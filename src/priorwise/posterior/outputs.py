"""The second stage of a prediction: the model's outputs, by draw and row.

They are held if they are few. Otherwise they are computed again for each pass over them.
"""

import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.errors import DataError
from priorwise.models.noise import Noise
from priorwise.models.precision import Precision, without_autograd
from priorwise.models.reach import Reach
from priorwise.models.replica import allow_backward, call
from priorwise.models.runners import FixedRunner, ForwardRunner, OutputFn, TapeRunner
from priorwise.models.units import Units
from priorwise.objective.losses.loss import single_tensor
from priorwise.posterior.contents import Contents
from priorwise.posterior.export import plain_copy, seed_copies
from priorwise.posterior.linearised import LinearisedRunner, MarginalModel, linearised_models
from priorwise.posterior.moments import mean
from priorwise.posterior.sampler import WeightSampler

MOST_HELD_OUTPUTS = 2**24
MOST_KEPT_INPUTS = 2**24
_SUMMARIES = 3  # that a prediction keeps, each as large as one draw's outputs


def prediction_runner(posterior: Contents, sampler: WeightSampler) -> ForwardRunner:
    """How a posterior's model is evaluated at the sampler's weights. Nothing else decides that."""
    if not sampler.weights:
        return FixedRunner(posterior.model, lambda: sampler.seed)
    if posterior.is_linearised:
        return LinearisedRunner(posterior, sampler.weights, lambda: sampler.seed)
    antithetic = sampler.antithetic_names()
    return TapeRunner(posterior.model, sampler.weights, antithetic, lambda: sampler.seed)


class SampledModel:
    """A posterior's model at so many draws of its weights: a `WeightSampler` and a runner on it.

    Every batch meets the same draws, unless they are to be `fresh` each time.
    """

    def __init__(self, posterior: Contents, draws: int | None, seed: int, fresh: bool = False):
        self.posterior = posterior
        self.sampler = WeightSampler(posterior, draws, seed, fresh)
        self._copies: tuple[int | None, list[nn.Module]] = None, []  # with their seed

    @functools.cached_property
    def _runner(self) -> ForwardRunner:
        return prediction_runner(self.posterior, self.sampler)

    @functools.cached_property
    def marginal_model(self) -> MarginalModel | None:
        """What gives each row's Gaussian marginal, if the posterior is linearised and is drawn."""
        is_drawn = self.posterior.is_linearised and self.sampler.weights
        return MarginalModel(self.posterior) if is_drawn else None

    def copies(self, units: Units) -> list[nn.Module]:
        """A new module for each draw, in eval mode, that works in these units."""
        model = self.posterior.model
        if self.marginal_model:
            copies = linearised_models(self.posterior, self.sampler, units)
        else:
            means = {n: m for q in self.posterior.blocks for n, m in q.split(mean(q)).items()}
            copies = [plain_copy(model, units.weights(means | draw)) for draw in self.sampler]
            seed_copies(copies, model, self.sampler.seed)
        return [*map(units.attached_to, copies)]

    def with_graph(self, batches: Sequence[Batch]) -> Tensor:
        """The outputs by draw and row, differentiable in the batches' inputs."""
        with without_autograd(self.sampler.device):
            if self._copies[0] != self.sampler.seed:
                self._copies = self.sampler.seed, [*map(allow_backward, self.copies(Units()))]
                self._noise = Noise(Reach(self._copies[1]), self.sampler.device)
            precision = Precision.of(self.posterior.model)

            def output(copy: nn.Module, batch: Batch) -> Tensor:
                return self._output(call(copy, batch.map(Tensor.clone), precision), {})

            @torch.enable_grad()
            def outputs() -> Tensor:
                by_draw = [[output(copy, batch) for batch in batches] for copy in self._copies[1]]
                return torch.stack([*map(torch.cat, by_draw)])

            return self._noise.repeatably(outputs, lambda: self.sampler.seed)

    def __call__(self, batch: Batch, output_fn: OutputFn | None = None) -> Tensor:
        """`output_fn` of the output at each draw, stacked. By default, the output itself."""
        return torch.cat(list(self.stream(batch, output_fn)))

    def stream(self, batch: Batch, output_fn: OutputFn | None = None) -> Iterator[Tensor]:
        """The same, a bounded number of draws at a time."""
        chunks, done = None, 0
        while done < self.sampler.draws:
            with without_autograd(self.sampler.device):  # not across a yield, into the caller
                if chunks is None:
                    rounds = self.sampler.rounds()
                    chunks = self._runner.stream(batch, output_fn or self._output, rounds)
                chunk = next(chunks)
            done += len(chunk)
            yield chunk.detach()  # TorchScript can give it a graph regardless

    def _output(self, output: Any, loss_params: dict[str, Tensor]) -> Tensor:
        return self.posterior.units.outputs(single_tensor(output, self.posterior.loss))


class Tile(NamedTuple):
    """The piece `outputs[draws, rows]` of a model's outputs."""

    draws: slice
    rows: slice
    outputs: Tensor


class Outputs(ABC):
    """A model's outputs by draw and row, to be read in pieces of bounded size.

    It is all that a `Prediction` knows of the model. `example` is one draw's output for the first
    rows. `rows` is known after one pass.
    """

    example: Tensor
    draws: int
    rows: int
    is_costly = True  # whether a pass runs the model again

    @abstractmethod
    def __iter__(self) -> Iterator[Tile]:
        """One pass: in order of rows, and for the same rows in order of draws."""

    @abstractmethod
    def strips(self) -> Iterator[Tensor]:
        """All the draws, for a few rows at a time."""

    @abstractmethod
    def whole(self) -> Tensor:
        """All the outputs, as (draw, row, ...)."""

    def joint(self) -> "Outputs":
        """Outputs in which all the rows of a draw share their weights."""
        return self


class HeldOutputs(Outputs):
    """Outputs that are in memory, as one tensor."""

    is_costly = False

    def __init__(self, outputs: Tensor) -> None:
        self._outputs, self.example = outputs, outputs[0]
        self.draws, self.rows = outputs.shape[:2]

    def __iter__(self) -> Iterator[Tile]:
        yield Tile(slice(0, self.draws), slice(0, self.rows), self._outputs)

    def strips(self) -> Iterator[Tensor]:
        yield self._outputs

    def whole(self) -> Tensor:
        return self._outputs


class RecomputedOutputs(Outputs):
    """Outputs that are computed again at each pass, from the same seed and the same batches."""

    def __init__(self, model: SampledModel, batches: Iterable[Batch]) -> None:
        self._posterior, self._seed, self._batches = model.posterior, model.sampler.seed, batches
        self.draws, self.rows = model.sampler.draws, 0
        self._first_pass: Iterator[Tile] | None = self._compute(model)

    def held_if_small(self) -> Outputs:
        """All the outputs in memory, or this object as soon as they prove too many.

        No work is lost then: the next pass starts with the tiles that were computed here.
        """
        tiles, held, size = iter(self), list[Tile](), 0
        for tile in tiles:
            if not held:
                self._check_first(tile.rows)
            held.append(tile)
            size += tile.outputs.numel()
            if size > MOST_HELD_OUTPUTS and self.draws > _SUMMARIES:
                self._check_shape(tile.outputs[0], tile.rows)
                self._first_pass = itertools.chain(_draining(held), tiles)
                return self
        if held[-1].rows.start:
            return HeldOutputs(self._joined(_draining(held)))
        return HeldOutputs(torch.cat([tile.outputs for tile in held]))

    def __iter__(self) -> Iterator[Tile]:
        tiles, self._first_pass = self._first_pass, None
        return tiles or self._compute(self._new_model())

    def strips(self) -> Iterator[Tensor]:
        model = self._new_model()
        most = max(1, MOST_HELD_OUTPUTS // 4 // (self.draws * self.example[0].numel()))
        for batch in self._batches:
            yield from map(model, batch.split(most))

    def whole(self) -> Tensor:
        return self._joined(iter(self))

    def _new_model(self) -> SampledModel:
        """The first one is only borrowed: its owner goes on to use it for other seeds."""
        return SampledModel(self._posterior, self.draws, self._seed)

    def _compute(self, model: SampledModel) -> Iterator[Tile]:
        rows = slice(0, 0)
        for batch in self._batches:
            rows, done = slice(rows.stop, rows.stop + batch.rows), 0
            self.rows = max(self.rows, rows.stop)
            for outputs in model.stream(batch):
                if rows.start:
                    self._check_shape(outputs[0], rows)
                elif not done:
                    self.example = outputs[0].clone()
                yield Tile(slice(done, done + len(outputs)), rows, outputs)
                done += len(outputs)

    def _joined(self, tiles: Iterator[Tile]) -> Tensor:
        outputs = self.example.new_empty(self.draws, self.rows, *self.example.shape[1:])
        for tile in tiles:
            outputs[tile.draws, tile.rows] = tile.outputs
        return outputs

    def _check_first(self, rows: slice) -> None:
        """A likelihood needs as many vectors for each row, as a language model's flat positions
        are. Any other loss may read any shape."""
        if self._posterior.loss.likelihood is None:
            return
        if len(self.example) > 1 and self.example.shape[:-1].numel() % rows.stop:
            self._check_shape(self.example, rows)

    def _check_shape(self, output: Tensor, rows: slice) -> None:
        """Outputs that come in pieces need one row for each input's, to be joined."""
        if len(output) != rows.stop - rows.start:
            raise DataError(
                f"For {rows.stop - rows.start} rows the model's output has shape "
                f"{tuple(output.shape)}. Have it return one row for each, and give a single "
                "example as x[None]."
            )
        if output.shape[1:] != self.example.shape[1:]:
            raise DataError(
                "The batches give outputs of different shapes, which cannot be joined. "
                "Pad them to one length, or use `predict_batches`."
            )


def _draining(tiles: list[Tile]) -> Iterator[Tile]:
    """Empties the list as it goes, so that each tile's memory is freed after use."""
    tiles.reverse()
    while tiles:
        yield tiles.pop()


class RepeatableBatches(Iterable[Batch]):
    """A source's batches, exactly the same at each pass, as `RecomputedOutputs` needs them.

    A small source is kept. A large one is read again, and refused if a checksum has changed.
    """

    def __init__(self, source: DataSource, batch_size: int) -> None:
        self._source, self._batch_size = source, batch_size
        self._kept: list[Batch] = []
        self._checksums: list[int] = []

    def __iter__(self) -> Iterator[Batch]:
        if self._kept:
            return iter(self._kept)
        return self._read_again() if self._checksums else self._read_first()

    def _read_first(self) -> Iterator[Batch]:
        kept, checksums, size = [], list[int](), 0
        for batch in self._source.batches(self._batch_size):
            size += sum(tensor.numel() for _, tensor in batch.named())
            # A loader may hand out views of the user's arrays, or refill one buffer.
            kept.append(batch.map(torch.clone) if self._source.in_memory is None else batch)
            if size > MOST_KEPT_INPUTS:
                checksums += map(_checksum, kept)
                kept.clear()
            yield batch
        self._kept, self._checksums = kept, checksums

    def _read_again(self) -> Iterator[Batch]:
        batches = self._source.batches(self._batch_size)
        for batch, expected in itertools.zip_longest(batches, self._checksums):
            if batch is None or _checksum(batch) != expected:
                raise DataError(
                    "This prediction is too large to keep its draws or its inputs, so it reads "
                    "them again, and they have changed. Leave the arrays as they are and do not "
                    "augment the loader, or use `predict_batches`."
                )
            yield batch


def _checksum(batch: Batch) -> int:
    checksum = 0
    for _, tensor in batch.named():
        numbers = tensor.detach().cpu().contiguous().view(-1)
        checksum = zlib.crc32(numbers.view(torch.uint8).numpy().data, checksum)
    return checksum
