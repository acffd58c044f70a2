"""Puts rows in the order that the user means: a frame's by its index, a loader's unshuffled."""

import copy
import itertools
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from priorwise._util.randomness import Generators
from priorwise.errors import DataError


def aligned(data: Any) -> Any:
    """Nested arrays, in which each pandas object that has the first one's labels has its order.

    Objects with other labels are matched by position, as arrays are.
    """
    pandas = sys.modules.get("pandas")  # without it there are no frames
    first: Any = None

    def align(part: Any) -> Any:
        nonlocal first
        if type(part) in (tuple, list) and not (part and isinstance(part[0], int | float | list)):
            return type(part)(map(align, part))
        if isinstance(part, Mapping):
            return {key: align(value) for key, value in part.items()}
        if not (pandas and isinstance(part, pandas.Series | pandas.DataFrame)):
            return part
        first = part.index if first is None else first
        return _in_order_of(first, part)

    return align(data) if pandas else data


def _in_order_of(index: Any, part: Any) -> Any:
    own = part.index
    if len(own) != len(index) or own.nlevels != index.nlevels or own.equals(index):
        return part
    if not (own.isin(index).all() and index.isin(own).all()):
        return part
    if not index.is_unique:
        raise DataError(
            "The frames and series have the same index labels in other orders, and some repeat, "
            "so their rows cannot be matched. Sort them alike, or give .to_numpy() of each."
        )
    return part.iloc[own.get_indexer(index)]


def unshuffled(loader: DataLoader) -> DataLoader:
    """A loader of each of the same rows once, in the data set's order, to predict them."""
    batches: Any = loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset):
        return _replaced(loader, drop_last=False)
    if batches is None:  # its sampler gives what the data set takes as one batch
        return _replaced(loader, sampler=_in_order(loader.sampler))
    return _replaced(loader, batch_sampler=_in_order(batches), drop_last=False)


def recording_indices(loader: DataLoader) -> tuple[DataLoader, deque[Tensor]]:
    """A loader like this one, and a queue that gets each batch's indices before it is yielded.

    The queue stays empty if the batches have no indices, or may come in another order.
    """
    indices: deque[Tensor] = deque()
    is_indexed = loader.batch_sampler is not None and not isinstance(
        loader.dataset, IterableDataset
    )
    if not (is_indexed and loader.in_order):
        return loader, indices
    other = copy.copy(loader)
    vars(other).update(batch_sampler=_Recorder(loader.batch_sampler, indices), _iterator=None)
    return other, indices


def slicing(loader: DataLoader) -> DataLoader:
    """A loader of the same batches, which takes each from a plain `TensorDataset` at once."""
    data = loader.dataset
    is_plain = loader.collate_fn is default_collate and loader.batch_sampler is not None
    if not (is_plain and type(data) is TensorDataset) or loader.num_workers:
        return loader
    if any(type(tensor) is not Tensor or tensor.layout != torch.strided for tensor in data.tensors):
        return loader
    other = copy.copy(loader)
    vars(other).update(dataset=_Sliced(*data.tensors), collate_fn=list)
    return other


class _Sliced(TensorDataset):
    def __getitems__(self, indices: Any) -> list[Tensor]:
        if not all(type(index) is int for index in indices):  # such as slices
            return default_collate([self[index] for index in indices])
        rows = torch.tensor(indices, device="cpu")
        return [tensor[rows] for tensor in self.tensors]


class _Recorder:
    """A batch sampler that notes what another yields."""

    def __init__(self, batches: Any, indices: deque[Tensor]) -> None:
        self._batches, self._indices = batches, indices

    def __iter__(self) -> Iterator[Any]:
        self._indices.clear()  # of a pass that was left unfinished
        for batch in self._batches:
            keys = [zlib.crc32(repr(index).encode()) for index in _as_plain(batch)]
            self._indices.append(torch.tensor(keys, device="cpu"))
            yield batch

    def __len__(self) -> int:
        return len(self._batches)


def _replaced(loader: DataLoader, **attributes: Any) -> DataLoader:
    """A copy, since a subclass may take other arguments, and torch forbids setting these."""
    other = copy.copy(loader)
    vars(other).update(attributes, persistent_workers=False)
    if type(batches := other.batch_sampler) is BatchSampler:
        vars(other)["batch_sampler"] = BatchSampler(batches.sampler, batches.batch_size, False)
    return other


def _in_order(sampler: Any) -> Any:
    if type(sampler) is BatchSampler:
        return BatchSampler(_in_order(sampler.sampler), sampler.batch_size, False)
    if isinstance(sampler, SequentialSampler | list | range):
        return sampler
    if isinstance(sampler, RandomSampler):
        return SequentialSampler(sampler.data_source)
    if isinstance(sampler, WeightedRandomSampler):
        return range(len(sampler.weights))
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    if isinstance(sampler, DistributedSampler):
        sampler = copy.copy(sampler)
        sampler.shuffle = False
        return sampler
    return _own_sampler_in_order(sampler)


def _own_sampler_in_order(sampler: Any) -> list:
    """A user's sampler keeps its order unless that changes from pass to pass."""
    with Generators(torch.device("cpu"), []).preserved():
        first, second = ([_as_plain(each) for each in sampler] for _ in range(2))
    if first == second:
        return first
    is_batched = isinstance(first[0], list)
    rows, again = (sorted(itertools.chain(*p) if is_batched else p) for p in (first, second))
    if rows != again:
        raise DataError(
            "The loader's sampler draws other rows at each pass, so predictions could not be "
            "matched to them. Give its data set in a loader without that sampler."
        )
    return list(BatchSampler(rows, max(map(len, first)), False)) if is_batched else rows


def _as_plain(indices: Any) -> Any:
    if isinstance(indices, list):
        return [*map(_as_plain, indices)]
    return indices.tolist() if hasattr(indices, "tolist") else indices
