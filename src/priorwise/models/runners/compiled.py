"""A multilayer perceptron's pass as machine code, which reads its batches from the data itself."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.formulas.matrices import multiplied
from priorwise.kernels import Buffer, Moving, Recorder, Stage, padded
from priorwise.models.runners.activations import as_formula
from priorwise.models.runners.base import ValueAndGrad, Weights, count_samples
from priorwise.models.runners.chain import ChainPass, DenseOperations

# Work is counted in the multiplications of a forward pass.
_WORK_PER_REPLAY, _MOST_STEPS = 2**30, 512  # so that Ctrl-C is soon heard
_WORK_PER_THREAD = 2**17  # where each takes samples of its own
_WORK_PER_SHARING_THREAD = 2**20  # where they wait for each other after every call
_CHUNK_ROWS = 256  # whose activations stay in the cache


class Columns(NamedTuple):
    """Rows as the machine code reads them: contiguous matrices of floats."""

    x: Tensor
    target: Tensor
    weight: Tensor | None

    @classmethod
    def of(cls, x: Tensor, rows: Batch) -> "Columns":
        """`x` is the prepared input of the `rows`."""

        def matrix(tensor: Tensor) -> Tensor:
            return tensor.reshape(tensor.shape[0], -1).to(x.dtype).contiguous()

        weight = None if rows.weight is None else matrix(rows.weight)
        return cls(x.contiguous(), matrix(rows.target), weight)

    @property
    def widths(self) -> tuple[int, int, int]:
        return (
            self.x.shape[1],
            self.target.shape[1],
            1 if self.weight is None else self.weight.shape[1],
        )


class _RecordedOperations(Recorder, DenseOperations):
    def activate(
        self, layer: nn.Module, x: Buffer, is_spare: bool
    ) -> tuple[Buffer, Callable[[Buffer], Buffer]]:
        formula, settings = as_formula(layer)
        y, slope = x if is_spare else self.scratch(*x.shape), self.scratch(*x.shape)
        self.map(formula, x, *map(self.constant, settings), into=[y, slope])
        return y, lambda grad: self.map(multiplied, grad, slope, into=[slope])[0]


class CompiledPass:
    """Adds every sample's gradients for batches of up to so many `rows`, of these `widths`.

    `then` may record further stages, to follow each batch. If it `stops`, it does so at the first
    batch whose loss is not finite, before those.

    Attributes:
        most_steps: how many batches one call can take.
    """

    def __init__(
        self,
        chain: Callable[[DenseOperations], ChainPass],
        weights: Weights,
        value_and_grad: ValueAndGrad,
        widths: tuple[int, int, int],
        rows: int,
        then: Callable[[Recorder, int], None] | None = None,
        stops: bool = False,
    ) -> None:
        samples, self._dtype = count_samples(weights), next(iter(weights.values())).dtype
        work = rows * sum(each[0].numel() for each in weights.values())
        self.most_steps = max(1, min(_MOST_STEPS, _WORK_PER_REPLAY // (samples * work)))
        self._widths, self._rows = widths, rows
        self._threads, shares_calls = _threads(samples, work)
        self._ops = ops = _RecordedOperations(self._dtype, self._threads)
        self._sources = np.zeros((len(widths), 2), np.int64)  # each one's address and stride
        self._order, self._bounds = np.zeros(1, np.int64), np.zeros(self.most_steps + 1, np.int64)
        self._one = torch.ones(1, dtype=self._dtype, device="cpu")
        sums = torch.zeros(self.most_steps, samples, 1, 1, dtype=self._dtype, device="cpu")
        self._sums = sums.view(-1, samples).numpy()

        chunks = math.ceil(rows / _CHUNK_ROWS)
        ops.begin(Stage(shares_calls=shares_calls))
        x, target, weight = (
            self._read(index, chunks, padded(math.ceil(rows / chunks))) for index in range(3)
        )
        watched = sums.data_ptr() if stops else 0
        ops.begin(Stage(samples, samples // widths[2], chunks, shares_calls, watched))
        weight = ops.stepping(weight, "member", 1)
        total = ops.of_samples(sums[0])
        total = dataclasses.replace(total, address=total.address._replace(step=sums[0].nbytes))
        ops.add_row_sums(total, chain(ops).add_loss_gradients(x, target, weight, value_and_grad))
        if then:
            then(ops, self.most_steps)
        self._recording = ops.finish()

    def _read(self, index: int, chunks: int, chunk_rows: int) -> Buffer:
        """Records the reading of one of a batch's `Columns`, and returns its present chunk.

        A short batch is filled up with copies of its last row, which have no weight.
        """
        ops, width, bounds = self._ops, self._widths[index], self._bounds
        places = self._sources[index].ctypes.data, self._order.ctypes.data
        by_row = ops.gather(
            *places,
            Moving(bounds.ctypes.data, step=bounds.itemsize),
            shape=(chunks * chunk_rows, width),
            repeats=Columns._fields[index] != "weight",
        )
        whole = ops.transposition(by_row)
        address = whole.address._replace(chunk=chunk_rows * self._dtype.itemsize)
        twin = ops.stepping(by_row, "chunk", chunk_rows)
        return Buffer(address, (width, chunk_rows), whole.strides, True, twin)

    def __call__(
        self, data: Columns, order: Tensor, bounds: Sequence[int], count: int
    ) -> np.ndarray:
        """Takes the batches between these `bounds` in `order`, the first as step number `count`.

        Every entry of `order` must be the number of a row.
        Returns their summed losses as (step, sample), in memory that the next call uses again.
        """
        rows, steps = data.x.shape[0], len(bounds) - 1
        # The machine code checks nothing, and would read outside the data.
        if not (
            data.widths == self._widths
            and (data.x.dtype, data.x.is_cpu) == (self._dtype, True)
            and all(each is None or each.shape[0] == rows for each in data)
            and all(0 < stop - start <= self._rows for start, stop in itertools.pairwise(bounds))
            and bounds[-1] <= order.shape[0]
        ):
            raise RuntimeError("These batches are not those that the pass was compiled for.")
        self._sources[:] = [
            (self._one.data_ptr(), 0) if each is None else (each.data_ptr(), each.shape[1])
            for each in data
        ]
        self._order[0], self._bounds[: steps + 1], self._sums[:steps] = order.data_ptr(), bounds, 0
        self._recording.replay(steps, count, min(self._threads, torch.get_num_threads()))
        return self._sums[:steps]


def _threads(samples: int, work: int) -> tuple[int, bool]:
    """How many threads gain for this work of one sample, and whether they share each call."""
    most = torch.get_num_threads()
    apart = min(most, samples, samples * work // _WORK_PER_THREAD)
    together = min(most, work // _WORK_PER_SHARING_THREAD)
    return max(1, apart, together), together > max(1, apart)
