"""The operations on matrices that a dense network's pass and its loss are written in.

A batch is (feature, row), and a parameter of one number for each feature is a column. The same
lines then run on tensors, by the classes here, and as machine code, by `kernels.Recorder`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.formulas.program import Operations
from priorwise.formulas.tensors import TensorOperations

Matrix = Any  # of a back end's own type, which has `shape` and `mT`
# (operations, *numbers) -> a tuple of numbers. It must be defined at a module's top level, since
# its machine code is kept under it.
Formula = Callable[..., tuple]


class Matrices(ABC):
    """A back end. Its matrices belong to one sample of the weights, or to several at once."""

    @abstractmethod
    def of_samples(self, tensor: Tensor) -> Matrix:
        """A view of the present samples' part of a tensor that is (sample, row, column)."""

    @abstractmethod
    def constant(self, numbers: float | tuple[float, ...]) -> Matrix:
        """A column."""

    @abstractmethod
    def map(self, formula: Formula, *inputs: Matrix) -> Sequence[Matrix]:
        """The formula's results at each element. A single row or column is repeated."""

    @abstractmethod
    def product(self, left: Matrix, right: Matrix, bias: Matrix | None = None) -> Matrix:
        """left @ right + bias."""

    @abstractmethod
    def column_sums(self, matrix: Matrix) -> Matrix:
        """A row."""

    @abstractmethod
    def log_softmax(self, matrix: Matrix) -> Matrix:
        """Of each column."""

    @abstractmethod
    def halves(self, matrix: Matrix) -> Sequence[Matrix]:
        """The upper rows and the lower."""

    @abstractmethod
    def joined(self, upper: Matrix, lower: Matrix) -> Matrix:
        """The inverse of `halves`."""

    @abstractmethod
    def add(self, total: Matrix, matrix: Matrix) -> None:
        """total += matrix."""

    @abstractmethod
    def add_product(self, total: Matrix, left: Matrix, right: Matrix) -> None:
        """total += left @ right."""

    @abstractmethod
    def add_row_sums(self, column: Matrix, matrix: Matrix) -> None:
        """Adds each row's sum to a column, or the sum of all to a column of one number."""


class TensorMatrices(Matrices):
    """All but the products, on tensors. With a slice of `samples`, they have an axis for those."""

    def __init__(self, samples: int | slice, like: Tensor) -> None:
        self._samples, self._ops = samples, TensorOperations(like.dtype, like.device)

    def of_samples(self, tensor: Tensor) -> Tensor:
        return tensor[self._samples]

    def constant(self, numbers: float | tuple[float, ...]) -> Tensor:
        return constant(numbers, self._ops).view(-1, 1)

    def map(self, formula: Formula, *inputs: Tensor) -> Sequence[Tensor]:
        return formula(self._ops, *inputs)

    def column_sums(self, matrix: Tensor) -> Tensor:
        return matrix.sum(-2, keepdim=True)

    def log_softmax(self, matrix: Tensor) -> Tensor:
        return matrix.log_softmax(-2)

    def halves(self, matrix: Tensor) -> Sequence[Tensor]:
        return matrix.chunk(2, -2)

    def joined(self, upper: Tensor, lower: Tensor) -> Tensor:
        return torch.cat([upper, lower], -2)

    def add(self, total: Tensor, matrix: Tensor) -> None:
        total.add_(matrix)

    def add_row_sums(self, column: Tensor, matrix: Tensor) -> None:
        column.add_(matrix.sum(-1 if column.shape[-2] > 1 else (-2, -1), keepdim=True))


def multiplied(ops: Operations, x: Any, y: Any) -> tuple:
    """The `Formula` of a product."""
    return (x * y,)


def constant(values: float | tuple[float, ...], like: Tensor | TensorOperations) -> Tensor:
    """The numbers as a tensor like `like`. It is cached: a CUDA graph cannot copy from the host."""
    return _constant(values, like.dtype, like.device)


@functools.cache
def _constant(
    values: float | tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
