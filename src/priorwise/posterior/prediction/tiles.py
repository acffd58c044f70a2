"""The model's outputs, by draw and row, as pieces of bounded size."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Tile(NamedTuple):
    """`outputs[draws, rows]`."""

    draws: slice
    rows: slice
    outputs: Tensor


class Tiles(ABC):
    """`example` is one draw's output for the first rows. `rows` is known after one pass."""

    example: Tensor
    draws: int
    rows: int

    @abstractmethod
    def __iter__(self) -> Iterator[Tile]:
        """In order of rows, and for the same rows in order of draws."""

    @abstractmethod
    def strips(self) -> Iterator[Tensor]:
        """All the draws, for a few rows at a time."""

    @abstractmethod
    def whole(self) -> Tensor: ...


class Held(Tiles):
    def __init__(self, outputs: Tensor) -> None:
        self._outputs, self.example = outputs, outputs[0]
        self.draws, self.rows = outputs.shape[:2]

    def __iter__(self) -> Iterator[Tile]:
        yield Tile(slice(0, self.draws), slice(0, self.rows), self._outputs)

    def strips(self) -> Iterator[Tensor]:
        yield self._outputs

    def whole(self) -> Tensor:
        return self._outputs
