"""One rank's share of each batch."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.processes.team import Team
from priorwise.errors import DataError

_HOST = torch.device("cpu")


def share_of(source: DataSource, team: Team) -> DataSource:
    if team.splits_data:
        return Share(source, team)
    if team.size > 1 and isinstance(source.sampler, DistributedSampler):
        raise DataError(
            "When members spread over the ranks, each rank needs all the data. "
            "Remove the DistributedSampler."
        )
    return source


class Share(DataSource):
    """Counts rows and batches as one process would, but yields only this rank's rows.

    Ranks cut up the same batch, unless a DistributedSampler has already given each its own.
    Loading leaves the global generator alike on all ranks.
    """

    def __init__(self, whole: DataSource, team: Team) -> None:
        self._whole, self._team, self.like = whole, team, whole.like
        self._sampler = whole.sampler if isinstance(whole.sampler, DistributedSampler) else None
        self.in_memory, self.generators = whole.in_memory, whole.generators
        self._rows_in_batch = 0

    @property
    def rows(self) -> int:
        return len(self._sampler.dataset) if self._sampler else self._whole.rows  # type: ignore[arg-type]

    def epoch(self, size: int) -> tuple[int, int]:
        batches, rows = self._whole.epoch(size)
        return batches, rows * (self._team.size if self._sampler else 1)

    def set_epoch(self, epoch: int) -> None:
        self._whole.set_epoch(epoch)

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        self._whole.check_targets(check)

    def rows_of_all_processes(self, batch: Batch) -> int:
        return self._rows_in_batch

    def holding_out(self, rows: int) -> tuple[DataSource, DataSource, Callable[[], Any]]:
        rest, held_out, release = self._whole.holding_out(rows)
        return Share(rest, self._team), Share(held_out, self._team), release

    def first(self, size: int) -> Batch:
        own = next(self._loaded(size, shuffle=True))
        device = own.target.device
        first = self._team.agreed(lambda: own.map(Tensor.cpu))
        # Inputs may differ by a random augmentation, but a stream may also have split itself.
        pairs = [*zip(first.named(), own.named(), strict=True)]
        same = all(a.equal(b.cpu()) for (n, a), (_, b) in pairs if n == "y" or self._whole.streams)
        if not (self._sampler or all(self._team.gather(same))):
            raise DataError(
                "The ranks read different data. Give each of them all of it, in the same order, "
                "or a DataLoader with a DistributedSampler. For separate fits, pass "
                "distributed=False."
            )
        return first.map(lambda tensor: tensor.to(device))

    def _loaded(self, size: int, shuffle: bool) -> Iterator[Batch]:
        seed = int(torch.randint(2**31, ())) if shuffle else 0
        batches, own = self._whole.batches(size, shuffle), self._team.rank * bool(self._sampler)
        for index in itertools.count():
            with forked_rng(derive_seed(seed, index, own), _HOST):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        """Shuffled ones are for training, where a batch norm needs two rows."""
        for batch in self._loaded(size, shuffle):
            self._rows_in_batch = batch.rows * (self._team.size if self._sampler else 1)
            yield batch if self._sampler else self._cut(batch, 2 if shuffle else 1)

    def _cut(self, batch: Batch, least: int) -> Batch:
        own = torch.arange(batch.rows, device=batch.target.device)[
            self._team.rank :: self._team.size
        ]
        missing = min(least, batch.rows) - len(own)
        if missing <= 0:
            return batch.map(lambda tensor: tensor.index_select(0, own))
        # Every rank must run the model, so one with too few rows runs others' at no weight.
        rows = (torch.arange(least, device=own.device) + self._team.rank) % batch.rows
        weight = self.like.new_ones(batch.rows) if batch.weight is None else batch.weight
        padded = batch._replace(weight=weight).map(lambda tensor: tensor.index_select(0, rows))
        assert padded.weight is not None
        padded.weight[len(own) :] = 0
        return padded
