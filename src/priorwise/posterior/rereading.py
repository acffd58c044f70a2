"""Inputs that may be needed again, exactly as they were."""

import zlib
from collections.abc import Iterable, Iterator

import torch

from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.errors import DataError

MOST_KEPT_INPUTS = 2**24


class Reread(Iterable[Batch]):
    """Keeps a small source's batches. A large one is read again, and refused if it has changed."""

    def __init__(self, source: DataSource, batch_size: int) -> None:
        self._source, self._batch_size = source, batch_size
        self._kept: list[Batch] = []
        self._marks: list[int] = []

    def __iter__(self) -> Iterator[Batch]:
        if self._kept:
            return iter(self._kept)
        return self._again() if self._marks else self._first()

    def _first(self) -> Iterator[Batch]:
        kept, marks, size = [], list[int](), 0
        for batch in self._source.batches(self._batch_size):
            size += sum(tensor.numel() for _, tensor in batch.named())
            # A loader may hand out views of the user's arrays, or refill one buffer.
            kept.append(batch.map(torch.clone) if self._source.in_memory is None else batch)
            if size > MOST_KEPT_INPUTS:
                marks += map(_mark, kept)
                kept.clear()
            yield batch
        self._kept, self._marks = kept, marks

    def _again(self) -> Iterator[Batch]:
        marks = iter(self._marks)
        for batch in self._source.batches(self._batch_size):
            if _mark(batch) != next(marks, None):
                raise _changed()
            yield batch
        if next(marks, None) is not None:
            raise _changed()


def _mark(batch: Batch) -> int:
    mark = 0
    for _, tensor in batch.named():
        numbers = tensor.cpu().contiguous().view(-1)
        mark = zlib.crc32(numbers.view(torch.uint8).numpy().data, mark)
    return mark


def _changed() -> DataError:
    return DataError(
        "This prediction is too large to keep its draws or its inputs, so it reads them again, and "
        "they have changed. Leave the arrays as they are and do not shuffle or augment the loader, "
        "or use `predict_batches`."
    )
