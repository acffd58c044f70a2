"""Folds for cross-validation, of arrays, Datasets and loaders. Near copies of a row stay together.

A row that was augmented, oversampled or recorded twice would otherwise be both trained on and held
out, and a model that had memorised it would seem to generalise.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource

_BATCH_SIZE = 1_024
_MOST_SAMPLED_ROWS = 1_000
_FEATURES = 16  # random projections, which keep the distances between rows well enough
_MOST_COPIES, _FEWEST_GROUPS, _FEWEST_KINDS, _FEWEST_FOLDS = 64, 5, 16, 4
_ROUNDING, _SHARE_OF_REPLICATES = 1e-5, 0.1
_JUMP = 3.0  # a row's copies are so many times nearer to it than the next row is
_TRIED_ROWS = 100  # if none of so many has a copy, no more are searched
_DISTANCES_AT_ONCE = 2**23
_UNFAMILIAR_ROWS, _FAR = 128, 5.0  # times as far from the centre as real rows are


@dataclass(frozen=True)
class HeldOut:
    """Rows that some copy of a model is not trained on, in batches of one fold each, in order.

    `folds` numbers each row's fold, and `groups` its set of near copies, all from 0.
    """

    batches: Sequence[Batch]
    folds: Tensor
    groups: Tensor

    @classmethod
    def sample_of(cls, source: DataSource) -> Self:
        """A bounded number of a validation set's rows, as one fold."""
        return Folds(source, 1, _MOST_SAMPLED_ROWS, None).held_out()  # type: ignore[return-value]

    @property
    def rows(self) -> int:
        return len(self.folds)

    @functools.cached_property
    def target(self) -> Tensor:
        """All the rows' targets."""
        return torch.cat([batch.target for batch in self.batches])

    @functools.cached_property
    def weight(self) -> Tensor:
        """How many times each row counts."""
        return torch.cat([batch.weight for batch in self.batches])  # type: ignore[misc]

    def by_fold(self) -> Iterator[tuple[int, list[Batch]]]:
        """Each fold's number, with its batches."""
        starts = itertools.accumulate((batch.rows for batch in self.batches), initial=0)
        numbered = zip(self.folds[[*starts][:-1]].tolist(), self.batches, strict=True)
        for fold, pairs in itertools.groupby(numbered, lambda pair: pair[0]):
            yield fold, [batch for _, batch in pairs]

    def first_folds(self, rows: int) -> "HeldOut":
        """As few whole folds as have so many rows."""
        last = int(self.folds[min(rows, self.rows) - 1])
        batches = [batch for fold, some in self.by_fold() if fold <= last for batch in some]
        kept = self.folds <= last
        return HeldOut(batches, self.folds[kept], self.groups[kept])

    def with_unfamiliar(self, share: float) -> "HeldOut":
        """These rows, and made-up ones that have `share` of their weight and lie far from them.

        Each entry of such a row's inputs comes from another row, so its target is unpredictable.
        """
        last = self.batches[-1]
        rows = min(last.rows, _UNFAMILIAR_ROWS)

        def mixed(tensor: Tensor) -> Tensor:
            shape = rows, *tensor.shape[1:]
            found = tensor.gather(0, torch.randint(len(tensor), shape, device=tensor.device))
            if not tensor.is_floating_point():
                return found
            is_whole = (tensor == tensor.round()).all(0)  # it may be an index or a mask
            return found.where(is_whole, tensor.mean(0).lerp(found, _FAR))

        weight = (share * self.weight.sum() / rows).expand(rows)
        made_up = Batch(last.args, last.kwargs).map(mixed)
        made_up = made_up._replace(target=last.target[:rows], weight=weight)
        folds, groups = (torch.cat([t, t[-1:].expand(rows)]) for t in (self.folds, self.groups))
        return HeldOut([*self.batches, made_up], folds, groups)


class Folds:
    """Deals `count` folds of about `size` rows from a source, evenly over the targets.

    Rows with `labels` are near copies if their inputs are. Other rows need near targets too, since
    a second measurement at the same inputs is no copy. With None, no copies are looked for.
    """

    def __init__(self, source: DataSource, count: int, size: int, labels: bool | None) -> None:
        keys, inputs, projected, targets = _read(source)
        if labels is not None:  # rows may have no weight, or have been drawn many times
            size = min(size, math.ceil(len(keys) / _FEWEST_FOLDS))
        self._source, self._count, self._size = source, count, size
        leaders = torch.randperm(len(keys), device="cpu")[: count * size]
        group = torch.arange(len(keys), device="cpu")
        if labels is not None:
            group = near_copies(inputs, projected, leaders, targets if labels else None)
        # The groups of as many leaders as fill the folds.
        chosen = _first_occurrences(group[leaders])
        sizes = torch.bincount(group, minlength=len(keys))[chosen]
        chosen = chosen[: max(count, int((sizes.cumsum(0) <= count * size).sum()))]
        chosen = chosen[targets[chosen].argsort(stable=True)]
        turns = torch.rand(math.ceil(len(chosen) / count), count, device="cpu").argsort(1).flatten()
        fold = torch.full_like(group, -1).index_copy_(0, chosen, turns[: len(chosen)])[group]
        self._keys, places = keys[fold >= 0].sort()
        self._folds, self._groups = fold[fold >= 0][places], group[fold >= 0][places]

    def _find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's fold, or -1, and its group."""
        places = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        return self._folds[places].where(self._keys[places] == keys, -1), self._groups[places]

    def training(self, repeats: int = 1) -> DataSource:
        """All the rows, with a weight for each member that is 0 on its fold.

        The members are the folds in turn, `repeats` times over.
        """
        members = torch.arange(self._count, device="cpu").repeat(repeats)
        return self._source.reweighted(lambda keys: self._find(keys)[0][:, None] != members)

    def held_out(self) -> HeldOut:
        """The folds' rows, which are read once more and then kept."""
        pieces = [*self._pieces(self._find)]
        if not pieces:  # a stream yields new rows at each pass, so none is ever trained on twice
            pieces = [*self._pieces(self._first_rows())]
        pieces.sort(key=lambda piece: piece[0])
        folds = torch.cat([torch.full_like(groups, fold) for fold, groups, _ in pieces])
        groups = torch.cat([groups for _, groups, _ in pieces]).unique(return_inverse=True)[1]
        batches = _joined([(fold, batch) for fold, _, batch in pieces])
        device = self._source.like.device
        return HeldOut(batches, folds.to(device), groups.to(device))

    def _pieces(
        self, find: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> Iterator[tuple[int, Tensor, Batch]]:
        """Each batch's rows of each fold, after the fold and their groups."""
        source = self._source
        for keys, batch in source.keyed_batches(self._rows_at_once(), shuffle=False):
            folds, groups = find(keys)
            weight = source.like.new_ones(batch.rows) if batch.weight is None else batch.weight
            batch, folds = batch._replace(weight=weight), folds.where(weight.cpu() > 0, -1)
            for fold in folds[folds >= 0].unique().tolist():
                rows = (folds == fold).nonzero().flatten()
                yield fold, groups[rows], _rows_of(batch, rows, source.like.device)

    def _first_rows(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """Stands in for `_find`, and deals whatever rows come first."""
        numbers = itertools.count()

        def find(keys: Tensor) -> tuple[Tensor, Tensor]:
            places = keys.new_tensor([next(numbers) for _ in keys])
            return (places % self._count).where(places < self._count * self._size, -1), places

        return find

    def _rows_at_once(self) -> int:
        return self._source.rows if self._source.in_memory else _BATCH_SIZE


def isolation(source: DataSource) -> float:
    """How far the loneliest quarter of a few rows lie from any other, over the inputs' radius."""
    inputs = _read(source)[1]
    nearest = torch.cdist(inputs, inputs).fill_diagonal_(math.inf).amin(1)
    return float(nearest.topk(math.ceil(len(nearest) / 4)).values.mean()) / math.sqrt(_FEATURES)


def _rows_of(batch: Batch, rows: Tensor, device: torch.device) -> Batch:
    return batch.map(lambda tensor: tensor[rows.to(tensor.device)].to(device))


def _joined(pieces: Sequence[tuple[int, Batch]]) -> list[Batch]:
    """The same rows in fewer batches: neighbours of one fold and shape are joined."""

    def kind(piece: tuple[int, Batch]) -> tuple:
        return piece[0], [tensor.shape[1:] for _, tensor in piece[1].named()]

    runs = itertools.groupby(pieces, kind)
    return [Batch.joined([batch for _, batch in alike]) for _, alike in runs]


def _read(source: DataSource) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of each distinct row with weight: its key, projected inputs and targets, first target."""
    found = []
    for keys, batch in source.keyed_batches(
        source.rows if source.in_memory else _BATCH_SIZE, False
    ):
        inputs = [*batch.args, *batch.kwargs.values()]
        features = torch.stack([_projected(x, seed) for seed, x in enumerate(inputs, 1)]).sum(0)
        first = batch.target.reshape(batch.rows, -1)[:, 0].cpu().float()
        row = keys, features, _projected(batch.target, 0), first
        found.append(row if batch.weight is None else [t[batch.weight.cpu() > 0] for t in row])
    keys, features, targets, first = (torch.cat(column) for column in zip(*found, strict=True))
    places = torch.arange(len(keys), device="cpu")
    distinct, numbers = keys.unique(return_inverse=True)
    kept = torch.empty_like(distinct).scatter_reduce_(
        0, numbers, places, "amin", include_self=False
    )
    return distinct, _standardised(features[kept]), _standardised(targets[kept]), first[kept]


def _projected(tensor: Tensor, seed: int) -> Tensor:
    flat = tensor.reshape(len(tensor), -1).float()
    generator = torch.Generator().manual_seed(seed)
    # Uniform numbers come one after another, so rows that are padded to other lengths agree.
    matrix = torch.rand(flat.shape[1], _FEATURES, generator=generator, device="cpu") - 0.5
    return (flat @ matrix.to(flat.device)).cpu()


def _standardised(features: Tensor) -> Tensor:
    features = features.double() - features.double().mean(0)
    return features / features.square().mean().sqrt().clamp(min=1e-300)


def near_copies(inputs: Tensor, targets: Tensor, leaders: Tensor, labels: Tensor | None) -> Tensor:
    """For each row, the first of `leaders` that it is a near copy of, or else itself."""
    rows, features = len(inputs), inputs + targets if labels is None else inputs
    group, most = torch.arange(rows, device="cpu"), min(_MOST_COPIES, rows // _FEWEST_GROUPS)
    if most < 2 or not _copies_of(features, leaders[:_TRIED_ROWS], most)[1][:, 1:].any():
        return group
    neighbours, are_copies = _copies_of(features, leaders, most)
    same_input, same_target = (
        (each[neighbours] - each[leaders, None]).norm(dim=2) < _ROUNDING
        for each in (inputs, targets)
    )
    # Where equal inputs come with other targets, they are separate measurements.
    if (are_copies & same_input & ~same_target).any(1).float().mean() > _SHARE_OF_REPLICATES:
        are_copies &= ~same_input
    if labels is not None:  # a class that forms one tight cluster must still be learned
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        are_copies &= (2 * are_copies.sum(1) <= counts[classes[leaders]])[:, None]
    ranks = torch.arange(len(leaders), device="cpu")[:, None].expand_as(neighbours)
    first = torch.full_like(group, len(leaders))
    first.scatter_reduce_(0, neighbours[are_copies], ranks[are_copies], "amin")
    found = torch.where(first < len(leaders), leaders[first.clamp(max=len(leaders) - 1)], group)
    # With so few kinds of row, new rows will be of the same kinds.
    return group if labels is not None and len(found.unique()) < _FEWEST_KINDS else found


def _copies_of(features: Tensor, rows: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each row's `most` nearest, itself included, and which of them lie before the last jump."""
    found = [
        torch.cdist(features[some], features).topk(most + 1, largest=False)
        for some in rows.split(max(1, _DISTANCES_AT_ONCE // len(features)))
    ]
    distances, neighbours = (torch.cat(each) for each in zip(*found, strict=True))
    distances = distances.clamp(min=_ROUNDING)
    jumps = distances[:, 1:] > _JUMP * distances[:, :-1]
    return neighbours[:, :-1], jumps.flip(1).cumsum(1).flip(1) > 0


def _first_occurrences(values: Tensor) -> Tensor:
    return torch.tensor([*dict.fromkeys(values.tolist())], device="cpu")
