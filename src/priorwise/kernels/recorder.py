"""The compiled back end of `Matrices`: each operation notes a call, for a `Recording` to replay."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise.formulas import Operations, TensorOperations
from priorwise.formulas.matrices import Formula, Matrices
from priorwise.kernels.jit import JitKernel
from priorwise.kernels.layout import WIDTH
from priorwise.kernels.recording import Moving, Recording, Stage
from priorwise.kernels.routines import Access, Emitter

_ALIASED_STRIDE = 128  # rows that are a multiple of this apart would share few of the cache's sets


@dataclass(frozen=True)
class Buffer:
    """A matrix in raw memory. `strides` count elements, and `transposed` is a copy that exists."""

    address: Moving
    shape: tuple[int, int]
    strides: tuple[int, int]
    is_padded: bool = False
    transposed: "Buffer | None" = None

    @property
    def mT(self) -> "Buffer":
        return self.transposed or Buffer(
            self.address, self.shape[::-1], self.strides[::-1], self.is_padded
        )

    @property
    def arguments(self) -> tuple[Moving, int]:
        """It as a routine takes it. A single row is repeated."""
        assert self.strides[1] == 1 or self.shape[1] == 1
        return self.address, self.strides[0] * (self.shape[0] > 1)


class Recorder(Matrices):
    """Collects stages of calls for up to so many `threads`, and owns the memory that they use."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self.dtype, self._threads = dtype, threads
        self._stages: list[Stage] = []
        self._memory: list[Any] = []
        self._temporaries: dict[tuple, Buffer] = {}

    def begin(self, stage: Stage) -> None:
        """Makes it the stage that the following calls go to."""
        self._stages.append(stage)
        self._temporaries.clear()

    def finish(self) -> Recording:
        """The machine code, which is valid for as long as the recorder lives."""
        return Recording(self._stages, self.dtype)

    # Memory.

    def view(self, tensor: Tensor, counter: str | None = None) -> Buffer:
        """A tensor's last two axes. A first one is followed by this counter of `Moving`."""
        assert tensor.dtype is self.dtype and tensor.is_cpu and tensor.ndim == 2 + bool(counter)
        self._memory.append(tensor)
        moves = {counter: tensor.stride(0) * tensor.itemsize} if counter else {}
        (rows, columns), (down, across) = tensor.shape[-2:], tensor.stride()[-2:]
        return Buffer(Moving(tensor.data_ptr(), **moves), (rows, columns), (down, across))

    def of_samples(self, tensor: Tensor) -> Buffer:
        return self.view(tensor, "sample")

    def constant(self, numbers: float | tuple[float, ...]) -> Buffer:
        return self.view(torch.tensor(numbers, dtype=self.dtype, device="cpu").view(-1, 1))

    def scratch(self, rows: int, columns: int) -> Buffer:
        """New padded memory: each thread's own, where threads take samples of their own."""
        stage, stride = self._stages[-1], padded(columns)
        stride += WIDTH * (stride % _ALIASED_STRIDE == 0)
        copies = 1 if stage.shares_calls or stage.samples == 1 else self._threads
        memory = torch.zeros(copies, padded(rows), stride, dtype=self.dtype, device="cpu")
        found = self.view(memory, "thread") if copies > 1 else self.view(memory[0])
        return dataclasses.replace(found, shape=(rows, columns), is_padded=True)

    def _temporary(self, purpose: str, rows: int, columns: int) -> Buffer:
        """Scratch that the next call uses up, and that so stays in the cache."""
        if (key := (purpose, rows, columns)) not in self._temporaries:
            self._temporaries[key] = self.scratch(rows, columns)
        return self._temporaries[key]

    def rows(self, matrix: Buffer, start: int, count: int) -> Buffer:
        """A view of so many rows."""
        address = matrix.address.plus(start * matrix.strides[0] * self.dtype.itemsize)
        return Buffer(address, (count, matrix.shape[1]), matrix.strides, matrix.is_padded)

    def stepping(self, matrix: Buffer, counter: str, rows: int) -> Buffer:
        """A view of so many rows, which moves on by as many with this counter of `Moving`."""
        first = self.rows(matrix, 0, rows)
        stride = rows * matrix.strides[0] * self.dtype.itemsize
        return dataclasses.replace(first, address=first.address._replace(**{counter: stride}))

    # Calls.

    def _call(self, routine: tuple, *arguments: int | Moving) -> None:
        self._stages[-1].calls.append((routine, arguments))

    def map(
        self, formula: Formula, *inputs: Buffer, into: Sequence[Buffer] = ()
    ) -> Sequence[Buffer]:
        """The results go `into` these, if they are given."""
        rows, columns = (max(each.shape[axis] for each in (*inputs, *into)) for axis in (0, 1))
        assert all(e.shape[0] in (1, rows) and e.shape[1] in (1, columns) for e in inputs)
        assert all(each.shape == (rows, columns) for each in into)
        into = into or [self.scratch(rows, columns) for _ in range(_results(formula, len(inputs)))]
        operands = [*inputs, *into]
        accesses = [Access.PADDED if each.is_padded else Access.EXACT for each in operands]
        accesses[: len(inputs)] = (
            Access.COLUMN if each.shape[1] == 1 else access
            for each, access in zip(inputs, accesses.copy(), strict=False)
        )
        given = [argument for each in operands for argument in each.arguments]
        self._call(
            (Emitter.elementwise, formula, len(inputs), tuple(accesses)), *given, rows, columns
        )
        return into

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.map(_same, source, into=[target])

    def product(
        self, left: Buffer, right: Buffer, bias: Buffer | None = None, into: Buffer | None = None
    ) -> Buffer:
        (rows, inner), columns = left.shape, right.shape[1]
        assert right.is_padded and inner == right.shape[0]
        if right.strides[1] != 1:
            right = self.transposition(right.mT, self._temporary("right", inner, columns))
        into, bias = into or self.scratch(rows, columns), bias or self.constant(0.0)
        given = *into.arguments, *right.arguments, *bias.arguments, left.address, *left.strides
        self._call((Emitter.product,), *given, rows, padded(columns) // WIDTH, inner)
        return into

    def transposition(self, matrix: Buffer, into: Buffer | None = None) -> Buffer:
        """A transposed copy of a whole piece of scratch."""
        into = into or self.scratch(*matrix.shape[::-1])
        given = into.address, into.strides[0], matrix.address, matrix.strides[0]
        self._call((Emitter.transposition,), *given, *matrix.shape)
        return into

    def gather(
        self, source: int, order: int, bounds: Moving, shape: tuple[int, int], repeats: bool
    ) -> Buffer:
        """Some rows of a matrix whose place may change between replays: see `Emitter.gather`."""
        into = self.scratch(*shape)
        self._call((Emitter.gather,), *into.arguments, source, order, bounds, *shape, repeats)
        return into

    def run(self, kernel: JitKernel, key: Moving) -> None:
        """Calls a kernel on a flat buffer."""
        self._memory.append(kernel)
        self._call((Emitter.kernel,), *kernel.addresses, key)

    def _fold(self, formula: Formula, matrix: Buffer) -> Buffer:
        into = self.scratch(1, matrix.shape[1])
        assert matrix.is_padded
        self._call((Emitter.fold, formula), *into.arguments, *matrix.arguments, *matrix.shape)
        return into

    def column_sums(self, matrix: Buffer) -> Buffer:
        return self._fold(_sum, matrix)

    def log_softmax(self, matrix: Buffer) -> Buffer:
        shifted, powers = self.map(_shifted, matrix, self._fold(_larger, matrix))
        (log_total,) = self.map(_log, self.column_sums(powers))
        return self.map(_difference, shifted, log_total, into=[shifted])[0]

    def halves(self, matrix: Buffer) -> Sequence[Buffer]:
        half = matrix.shape[0] // 2
        return [self.rows(matrix, start, half) for start in (0, half)]

    def joined(self, upper: Buffer, lower: Buffer) -> Buffer:
        whole = self.scratch(2 * upper.shape[0], upper.shape[1])
        for target, source in zip(self.halves(whole), (upper, lower), strict=True):
            self.copy(target, source)
        return whole

    def add(self, total: Buffer, matrix: Buffer) -> None:
        self.map(_sum, total, matrix, into=[total])

    def add_product(self, total: Buffer, left: Buffer, right: Buffer) -> None:
        self.add(total, self.product(left, right, into=self._temporary("product", *total.shape)))

    def add_row_sums(self, column: Buffer, matrix: Buffer) -> None:
        rows, columns = matrix.shape
        assert matrix.is_padded and columns % WIDTH == 0 and column.shape[0] in (1, rows)
        given = *column.arguments, *matrix.arguments
        self._call((Emitter.add_row_sums,), *given, rows, columns // WIDTH)


def padded(count: int) -> int:
    """The next multiple of a vector's width."""
    return WIDTH * math.ceil(count / WIDTH)


@functools.cache
def _results(formula: Formula, inputs: int) -> int:
    ones = torch.ones(inputs, device="cpu")
    return len(formula(TensorOperations(ones.dtype, ones.device), *ones))


def _same(ops: Operations, x: Any) -> tuple:
    return (x,)


def _sum(ops: Operations, x: Any, y: Any) -> tuple:
    return (x + y,)


def _difference(ops: Operations, x: Any, y: Any) -> tuple:
    return (x - y,)


def _larger(ops: Operations, x: Any, y: Any) -> tuple:
    return (ops.maximum(x, y),)


def _log(ops: Operations, x: Any) -> tuple:
    return (ops.log(x),)


def _shifted(ops: Operations, x: Any, shift: Any) -> tuple:
    return x - shift, ops.exp(x - shift)
