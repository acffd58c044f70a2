"""Arrays, Datasets and DataLoaders as one kind of thing: a source of batches."""

import copy
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from priorwise._util.devices import can_copy_ahead
from priorwise._util.randomness import forked_rng
from priorwise.data.batches import (
    TARGET_KEYS,
    Batch,
    as_batch,
    as_tensor,
    check_finite,
    without_masked_targets,
)
from priorwise.data.indexed import IndexedBatches, selected
from priorwise.data.order import aligned, recording_indices, slicing, unshuffled
from priorwise.data.ragged import UNCOUNTED, as_ragged_batch
from priorwise.errors import DataError

_LARGEST_MOVED_BYTES = 2**30  # larger arrays reach the device one batch at a time
_COUNTING_BATCH = 128
_FEWEST_DISTINCT = 100  # with fewer, rows are alike by nature, and new ones will be too
_NUMBERS_HASHED_AT_ONCE = 2**16
# Turns a batch of the user's own values into one for a model of this dtype.
Convert = Callable[[Batch, torch.dtype], Batch]


class DataSource(ABC):
    """A data set that can be read in batches, any number of times. `as_source` makes one."""

    like: Tensor  # has the model's dtype and device
    in_memory: Batch | None = None  # all the rows, if they are arrays
    streams = False  # whether it is an iterable data set
    is_sharded = False  # whether this process reads only its share
    sampler: Any = None  # a DataLoader's
    generators: Sequence[torch.Generator] = ()  # likewise

    @property
    @abstractmethod
    def rows(self) -> int:
        """The size of the data set, which the objective sums over."""

    @abstractmethod
    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        """One pass over the data, on the model's device."""

    @abstractmethod
    def epoch(self, size: int) -> tuple[int, int]:
        """How many batches, and how many rows in all, one pass yields."""

    @abstractmethod
    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        """Arranges for `check` to see every target before the model does."""

    def every_row(self, size: int) -> Iterator[Batch]:
        """One pass that includes a short last batch, even if a loader would drop it."""
        return self.batches(size)

    def first(self, size: int) -> Batch:
        """A batch to try the model on."""
        return next(self.batches(size, shuffle=True))

    def set_epoch(self, epoch: int) -> None:
        """Tells a DistributedSampler the epoch, without which it would repeat its order."""
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def rows_of_all_processes(self, batch: Batch) -> int:
        """The size of the last yielded batch, together with the other processes' shards of it."""
        return batch.rows

    def sample(self, rows: int, size: int) -> list[Batch]:
        """Batches of about so many rows in all, chosen at random where the source allows it."""
        chosen = []
        for batch in self.batches(min(rows, size), shuffle=True):
            chosen.append(batch)
            if (rows := rows - self.rows_of_all_processes(batch)) < batch.rows / 2:
                break
        return chosen

    def keyed_batches(self, size: int, shuffle: bool) -> Iterator[tuple[Tensor, Batch]]:
        """The batches, each after numbers on the host that tell its rows apart in every pass."""
        raise NotImplementedError

    def reweighted(self, weights_of: Callable[[Tensor], Tensor]) -> "DataSource":
        """The same rows, with their weights times what their keys give, as (row, member)."""
        return _ReweightedSource(self, weights_of)

    def holding_out(self, rows: int) -> tuple["DataSource", "DataSource", Callable[[], Any]]:
        """Holds out up to so many random rows, of data in memory.

        Returns all the data with those rows at no weight, the rows themselves, and a function that
        gives them their weight back.
        """
        raise NotImplementedError


class Reading(NamedTuple):
    """What a fit has shown about how a model takes its data.

    The data have targets, unless `inputs` says how many positional inputs to read from them.
    `batching` is as `Batch.batching`, and `count_rows` counts ragged inputs that have no targets.
    If it `decodes_labels`, a sequence-to-sequence model gets the targets too, as `labels`.
    """

    inputs: int | None = None
    batching: str = "rows"
    count_rows: Callable[[Batch], int] | None = None
    decodes_labels: bool = False


def as_source(
    data: Any,
    like: Tensor,
    place: str,
    reading: Reading | None = None,
    *,
    weight: Any = None,
    convert: Convert = Batch.cast,
) -> DataSource:
    """The user's data as a source, for a model with weights `like`. Messages call it `place`."""
    reading = reading or Reading()
    if reading.decodes_labels:
        convert = functools.partial(_with_labels, convert)
    tensors = _tensors_of(data)
    if tensors is not None:
        data = _without_target(tensors, reading.inputs)
    elif isinstance(data, Dataset | DataLoader):
        if weight is not None:
            raise DataError("sample_weight needs the data as arrays or tensors, to match its rows.")
        if isinstance(data, DataLoader) and reading.inputs is not None:
            data = unshuffled(data)
        return _LoaderSource(data, like, place, reading, convert)
    elif isinstance(data, Iterator):
        raise DataError(f"{place.capitalize()} can be read only once. Wrap it in a DataLoader.")
    elif reading.batching != "rows":  # it is one batch, as the collate function would make it
        whole: Any = [data]
        return _LoaderSource(DataLoader(whole, collate_fn=_only), like, place, reading, convert)
    (data, weight), kept = aligned((data, weight)), None
    if reading.inputs is None:
        batch, kept = without_masked_targets(data)
    else:
        batch = as_batch(data, None, labelled=False, detach=False)  # a prediction may need a graph
    if weight is not None:
        weight = _weights(weight, batch.rows if kept is None else len(kept), like.dtype)
        batch = batch._replace(weight=weight if kept is None else weight[kept])
    for name, tensor in batch.named():
        if tensor.layout != torch.strided:
            raise DataError(
                f"In {place}, {name} is not dense, so it cannot be cut into batches. "
                "Call its to_dense(), or give a DataLoader that makes the batches."
            )
    batch = convert(batch, like.dtype)
    check_finite(batch, place)
    return _TensorSource(batch, like)


def _with_labels(convert: Convert, batch: Batch, dtype: torch.dtype) -> Batch:
    """The converted batch, with labels for the decoder unless it has other inputs."""
    batch = convert(batch, dtype)
    if batch.target is None or batch.kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        return batch
    return batch._replace(kwargs=batch.kwargs | {"labels": batch.target.long()})


def _only(items: list) -> Any:
    return items[0]


def _weights(given: Any, rows: int, dtype: torch.dtype) -> Tensor:
    """A checked `sample_weight`, as (row,), or as (row, member) if each member has a set."""
    weight = as_tensor(given, dtype).to(dtype)
    shaped = weight.ndim in (1, 2) and weight.shape[-1] == rows and weight.numel() > 0
    if not shaped or (weight < 0).any() or not weight.any(-1).all():
        raise DataError(
            f"sample_weight must hold one number for each of the {rows} rows, "
            "none negative and not all 0."
        )
    return weight if weight.ndim == 1 else weight.T.contiguous()


def _tensors_of(data: Any) -> tuple[Tensor, ...] | None:
    """The tensors behind a data set that only indexes them, which are faster to slice."""
    if type(data) is TensorDataset:
        return data.tensors
    if type(data) is Subset and (tensors := _tensors_of(data.dataset)) is not None:
        return tuple(tensor[torch.as_tensor(data.indices, dtype=torch.long)] for tensor in tensors)
    return None


def _without_target(item: Any, inputs: int | None) -> Any:
    """The `inputs` of an item that may or may not have a target. With None, the whole item."""
    if inputs is None:
        return item
    if isinstance(item, tuple | list) and len(item) == inputs > 1 and isinstance(item[0], Tensor):
        return tuple(item)
    if isinstance(item, tuple | list):
        return item[0] if len(item) <= 2 else tuple(item[:-1])
    if isinstance(item, Mapping):
        return {key: value for key, value in item.items() if key not in TARGET_KEYS}
    return item


def _tells_its_size(loader: DataLoader) -> bool:
    return loader.batch_size is not None and isinstance(loader.sampler, Sized)


class _TensorSource(DataSource):
    """Arrays or tensors, which are moved to the model's device at once unless they are large."""

    def __init__(self, batch: Batch, like: Tensor) -> None:
        self.like, device = like.new_empty(0), like.device
        small = sum(tensor.nbytes for _, tensor in batch.named()) <= _LARGEST_MOVED_BYTES
        self._device = device
        self._storage_device = device if small else next(batch.named())[1].device
        self._all = batch.map(lambda tensor: tensor.to(self._storage_device))
        self.in_memory = self._all

    @property
    def rows(self) -> int:
        return self._all.rows

    def epoch(self, size: int) -> tuple[int, int]:
        return math.ceil(self.rows / size), self.rows

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        return IndexedBatches(self._all, self.epoch(size)[0], shuffle, self._device)

    def keyed_batches(self, size: int, shuffle: bool) -> Iterator[tuple[Tensor, Batch]]:
        order = (torch.randperm if shuffle else torch.arange)(self.rows, device="cpu")
        if size >= self.rows and not shuffle:  # all of them, where they are
            yield order, self._all
            return
        for rows in order.split(size):
            yield rows, self._select(rows.to(self._storage_device))

    def reweighted(self, weights_of: Callable[[Tensor], Tensor]) -> DataSource:
        weights = weights_of(torch.arange(self.rows, device="cpu"))
        return _TensorSource(_times(self._all, weights, self.like.dtype), self.like)

    def holding_out(self, rows: int) -> tuple[DataSource, DataSource, Callable[[], Any]]:
        whole = self._all.weight
        if whole is None:
            whole = torch.ones(self.rows, dtype=self.like.dtype, device=self._storage_device)
        held = _rows_to_hold_out(self._all, rows).to(self._storage_device)
        weight = whole.index_fill(0, held, 0.0)
        rest = _TensorSource(self._all._replace(weight=weight), self.like)
        return rest, _TensorSource(self._select(held), self.like), lambda: weight.copy_(whole)

    def _select(self, rows: Tensor) -> Batch:
        return selected(self._all, rows, self._device)

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        if self._all.target is not None:
            check(self._all.target)


class _LoaderSource(DataSource):
    """A Dataset, or a DataLoader whose batches and order are kept."""

    def __init__(
        self,
        data: Dataset | DataLoader,
        like: Tensor,
        place: str,
        reading: Reading,
        convert: Convert,
    ):
        self._convert = convert
        self._data, self.like, self._place, self._inputs = data, like, place, reading.inputs
        self._batching, self._count_rows = reading.batching, reading.count_rows
        self._decodes_labels = reading.decodes_labels
        self._may_be_ragged = (
            isinstance(data, DataLoader) and data.collate_fn is not default_collate
        )
        self._check: Callable[[Tensor], None] = lambda target: None
        self._checked = False
        self._recording: Any = None  # kept, since its workers may persist
        self.streams = isinstance(
            data.dataset if isinstance(data, DataLoader) else data, IterableDataset
        )
        if isinstance(data, DataLoader):
            self.sampler = getattr(data.batch_sampler, "sampler", data.sampler)
            found = data.generator, getattr(self.sampler, "generator", None)
            self.generators = [g for g in dict.fromkeys(found) if isinstance(g, torch.Generator)]

    def _loader(self, size: int, shuffle: bool) -> DataLoader:
        if isinstance(self._data, DataLoader):
            return self._data
        shuffle = shuffle and not isinstance(self._data, IterableDataset)
        return DataLoader(self._data, batch_size=size, shuffle=shuffle)

    @functools.cached_property
    def rows(self) -> int:
        loader = self._loader(_COUNTING_BATCH, shuffle=False)
        if _tells_its_size(loader):
            return len(loader.sampler)  # type: ignore[arg-type]
        return self.epoch(_COUNTING_BATCH)[1]

    def epoch(self, size: int) -> tuple[int, int]:
        loader = self._loader(size, shuffle=False)
        if _tells_its_size(loader):
            return len(loader), min(self.rows, len(loader) * (loader.batch_size or 1))
        if loader is not self._data and size != _COUNTING_BATCH:
            return math.ceil(self.rows / size), self.rows
        return self._counted

    @functools.cached_property
    def _counted(self) -> tuple[int, int]:
        sizes = [batch.rows for batch in self.batches(_COUNTING_BATCH)]
        return len(sizes), sum(sizes)

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        return self._read(self._loader(size, shuffle))

    def keyed_batches(self, size: int, shuffle: bool) -> Iterator[tuple[Tensor, Batch]]:
        """A row's key is its index, which survives augmentation. A stream's is a hash of it."""
        loader = self._loader(size, shuffle)
        if self._recording is None or loader is not self._data:
            self._recording = recording_indices(loader)
        loader, indices = self._recording
        for batch in self._read(loader):
            keys = indices.popleft() if indices else None
            if keys is None or len(keys) != batch.rows:
                with forked_rng(0, torch.device("cpu")):
                    keys = row_keys(batch)
            yield keys, batch

    def _read(self, loader: DataLoader) -> Iterator[Batch]:
        seen = 0
        for item in slicing(loader):
            batch = self._as_batch(item)
            if not self._checked:
                check_finite(batch, f"{self._place} (in the order that it was read)", seen)
                if batch.target is not None:
                    self._check(batch.target)
            seen += batch.rows
            yield batch.map(self._on_device)
        if not seen:
            raise DataError(
                f"{self._place.capitalize()} yielded no batch. Check that it is not empty, can "
                "be read more than once, and does not drop its only batch (drop_last)."
            )
        self._checked = True

    def every_row(self, size: int) -> Iterator[Batch]:
        batcher = getattr(self._data, "batch_sampler", None)
        if not getattr(batcher, "drop_last", False):
            yield from self.batches(size)
            return
        whole, loader = copy.copy(self), copy.copy(self._data)
        vars(loader).update(batch_sampler=copy.copy(batcher), drop_last=False)
        vars(loader)["batch_sampler"].drop_last, whole._data = False, loader
        yield from whole.batches(size)

    def _on_device(self, tensor: Tensor) -> Tensor:
        device = self.like.device
        return tensor.to(device, non_blocking=can_copy_ahead(tensor, device))

    def _as_batch(self, item: Any) -> Batch:
        """Once a batch has been ragged all are, even those whose lengths happen to agree."""
        if self._batching == "rows":
            try:
                keeps_labels = self._decodes_labels and isinstance(item, Mapping)
                wanted = item if keeps_labels else _without_target(item, self._inputs)
                batch = as_batch(wanted, None, labelled=self._inputs is None)
            except (DataError, LookupError, RuntimeError):  # NumPy may try to index a graph
                if not self._may_be_ragged:
                    raise
            else:
                return self._convert(batch, self.like.dtype)
        batch = self._convert(as_ragged_batch(item, self._inputs, self._batching), self.like.dtype)
        self._batching = batch.batching
        if batch.ragged_rows != UNCOUNTED:
            return batch
        assert self._count_rows is not None
        return batch._replace(ragged_rows=self._count_rows(batch.map(self._on_device)))

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        self._check, self._checked = check, False


class _ReweightedSource(DataSource):
    """Another source's rows, with weights that follow from their keys."""

    def __init__(self, whole: DataSource, weights_of: Callable[[Tensor], Tensor]) -> None:
        self._whole, self._weights_of = whole, weights_of
        self.like, self.streams = whole.like, whole.streams
        self.sampler, self.generators = whole.sampler, whole.generators

    @property
    def rows(self) -> int:
        return self._whole.rows

    def epoch(self, size: int) -> tuple[int, int]:
        return self._whole.epoch(size)

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        self._whole.check_targets(check)

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        for keys, batch in self._whole.keyed_batches(size, shuffle):
            yield _times(batch, self._weights_of(keys), self.like.dtype)


def _times(batch: Batch, weights: Tensor, dtype: torch.dtype) -> Batch:
    """The batch with its weights times these, of which a single column stands for all members."""
    weights = weights.to(batch.target.device, dtype)
    weights = weights if batch.weight is None else weights * batch.weight[:, None]
    return batch._replace(weight=weights.squeeze(1))


def _rows_to_hold_out(data: Batch, most: int) -> Tensor:
    """Random rows. Copies of one, as after oversampling, go together, so none is trained on."""
    distinct, groups, sizes = row_keys(data).unique(return_inverse=True, return_counts=True)
    if len(distinct) < _FEWEST_DISTINCT:
        return torch.randperm(data.rows, device="cpu")[:most]
    order = torch.randperm(len(distinct), device="cpu")
    order = order[sizes[order] <= most / 4]
    chosen = order[sizes[order].cumsum(0) <= most]
    return torch.isin(groups, chosen).nonzero().flatten()


def row_keys(data: Batch) -> Tensor:
    """A random hash of each whole example, from torch's generator."""
    return torch.stack([_row_hashes(tensor) for _, tensor in data.named()]).sum(0)


def _row_hashes(tensor: Tensor) -> Tensor:
    """A number for each row that only its copies share. Integers wrap around, and never round."""
    rows = tensor.reshape(len(tensor), -1)
    mixers = torch.randint(2**62, rows.shape[1:], device="cpu").to(rows.device)

    def bits(part: Tensor) -> Tensor:
        return part.float().view(torch.int32) if part.is_floating_point() else part.long()

    parts = rows.split(max(1, _NUMBERS_HASHED_AT_ONCE // max(1, rows.shape[1])))
    return torch.cat([(bits(part) * mixers).sum(1) for part in parts]).cpu()
