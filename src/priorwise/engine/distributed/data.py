"""One rank's shard of each batch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.distributed.processes import Processes
from priorwise.errors import DataError

_HOST = torch.device("cpu")


def sharded(source: DataSource, processes: Processes) -> DataSource:
    """The source as this rank should read it."""
    if processes.splits_data:
        return ShardedSource(source, processes)
    if processes.size > 1 and isinstance(source.sampler, DistributedSampler):
        raise DataError(
            "When members spread over the ranks, each rank needs all the data. "
            "Remove the DistributedSampler."
        )
    return source


class ShardedSource(DataSource):
    """Counts rows and batches as one process would, but yields only this rank's rows.

    Ranks cut up the same batch, unless a DistributedSampler has already given each its own.
    Loading leaves the global generator alike on all ranks.
    """

    is_sharded = True

    def __init__(self, whole: DataSource, processes: Processes) -> None:
        self._whole, self._processes, self.like = whole, processes, whole.like
        self._sampler = whole.sampler if isinstance(whole.sampler, DistributedSampler) else None
        self.in_memory, self.generators = whole.in_memory, whole.generators
        self._rows_in_batch = 0

    @property
    def rows(self) -> int:
        return len(self._sampler.dataset) if self._sampler else self._whole.rows  # type: ignore[arg-type]

    def epoch(self, size: int) -> tuple[int, int]:
        batches, rows = self._whole.epoch(size)
        return batches, rows * (self._processes.size if self._sampler else 1)

    def set_epoch(self, epoch: int) -> None:
        self._whole.set_epoch(epoch)

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        self._whole.check_targets(check)

    def rows_of_all_processes(self, batch: Batch) -> int:
        return self._rows_in_batch

    def holding_out(self, rows: int) -> tuple[DataSource, DataSource, Callable[[], Any]]:
        rest, held_out, release = self._whole.holding_out(rows)
        return (
            ShardedSource(rest, self._processes),
            ShardedSource(held_out, self._processes),
            release,
        )

    def first(self, size: int) -> Batch:
        local = next(self._loaded(size, shuffle=True))
        device = local.target.device
        first = self._processes.agree_on(local.map(Tensor.cpu))
        # Inputs may differ by a random augmentation, but a stream may also have split itself.
        pairs = [*zip(first.named(), local.named(), strict=not local.ragged_rows)]
        same = all(a.equal(b.cpu()) for (n, a), (_, b) in pairs if n == "y" or self._whole.streams)
        if not (self._sampler or all(self._processes.gather(same))):
            raise DataError(
                "The ranks read different data. Give each of them all of it, in the same order, "
                "or a DataLoader with a DistributedSampler. For separate fits, pass "
                "distributed=False."
            )
        return first.map(lambda tensor: tensor.to(device))

    def _loaded(self, size: int, shuffle: bool) -> Iterator[Batch]:
        seed = int(torch.randint(2**31, (), device="cpu")) if shuffle else 0
        batches, local = (
            self._whole.batches(size, shuffle),
            self._processes.rank * bool(self._sampler),
        )
        for index in itertools.count():
            with forked_rng(derive_seed(seed, index, local), _HOST):
                batch = next(batches, None)
            if batch is None:
                return
            if batch.ragged_rows and not self._sampler:
                raise DataError(
                    "A ragged batch cannot be cut up between the ranks. Give its DataLoader a "
                    "DistributedSampler, so that each rank collates its own rows."
                )
            yield batch

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        # Shuffled batches are for training, where a batch norm needs two rows.
        for batch in self._loaded(size, shuffle):
            self._rows_in_batch = batch.rows * (self._processes.size if self._sampler else 1)
            yield batch if self._sampler else self._cut(batch, 2 if shuffle else 1)

    def _cut(self, batch: Batch, least: int) -> Batch:
        local = torch.arange(batch.rows, device=batch.target.device)[
            self._processes.rank :: self._processes.size
        ]
        missing = min(least, batch.rows) - len(local)
        if missing <= 0:
            return batch.map(lambda tensor: tensor.index_select(0, local))
        # Every rank must run the model, so one with too few rows runs others' at no weight.
        rows = (torch.arange(least, device=local.device) + self._processes.rank) % batch.rows
        weight = self.like.new_ones(batch.rows) if batch.weight is None else batch.weight
        padded = batch._replace(weight=weight).map(lambda tensor: tensor.index_select(0, rows))
        assert padded.weight is not None
        padded.weight[len(local) :] = 0
        return padded
