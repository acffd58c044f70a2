"""One pass over rows that are in memory."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from priorwise.data.batches import Batch


class IndexedBatches(Iterator[Batch]):
    """So many batches of so many `passes` over `rows`. Compiled code reads them by their indices.

    Batches differ by one row at most, so none is left with a single, noisy example.
    They are copies, so a model that works in place cannot change the user's arrays.

    Attributes:
        done: the number of batches that have been taken.
    """

    def __init__(
        self, rows: Batch, count: int, shuffle: bool, device: torch.device, passes: int = 1
    ) -> None:
        self.rows, self.count, self.done = rows, count, 0
        self._shuffle, self._device, self._passes = shuffle, device, passes
        self._size, self._longer = divmod(passes * rows.rows, count)
        self.largest = self._size + bool(self._longer)

    @functools.cached_property
    def order(self) -> Tensor:
        """The rows' numbers. Torch's generator is not used before the first batch is wanted."""
        make = torch.randperm if self._shuffle else torch.arange
        once = make(self.rows.rows, device=next(self.rows.named())[1].device)
        return once if self._passes == 1 else once.repeat(self._passes)

    def bounds(self, first: int, last: int) -> list[int]:
        """Where in `order` these batches start. They count from the next, which is 0."""
        numbers = range(self.done + first, self.done + last + 1)
        return [number * self._size + min(number, self._longer) for number in numbers]

    def __next__(self) -> Batch:
        if self.done == self.count:
            raise StopIteration
        chosen = self.order[slice(*self.bounds(0, 1))]
        self.done += 1
        return selected(self.rows, chosen, self._device)


def selected(rows: Batch, numbers: Tensor, device: torch.device) -> Batch:
    """A copy of the rows with these numbers, on a device."""
    return rows.map(lambda tensor: tensor.index_select(0, numbers).to(device))
