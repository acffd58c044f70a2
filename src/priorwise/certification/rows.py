"""The rows of a certificate: read once, checked for copies, and split at random."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from priorwise._util.randomness import forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource, row_keys
from priorwise.errors import DataError, ObjectiveError

_READING_BATCH = 1024
_MOST_COPIES = 0.05  # of the rows; a bound that counted more as mistakes would be of no use


class Split(NamedTuple):
    """The rows that train the prior, and those that the bound is computed on.

    `copied` counts further rows that fell to the bound, but have a copy among the data. Nothing
    shows whether they are independent of it, so they are charged the largest risk, and add nothing
    to the sample's size. The bound then holds either way.
    """

    prior: Batch
    bound: Batch
    copied: int

    def charged(self, risk: float) -> float:
        """A mean risk on the rows of `bound`, as the mean over those and the copied ones."""
        return (risk * self.bound.rows + self.copied) / (self.bound.rows + self.copied)


def all_rows(source: DataSource) -> Batch:
    """The data as one batch. A loader must give the same rows each time, in any order."""
    if source.in_memory is not None:
        return source.in_memory
    first = _joined(source)
    if not torch.equal(_sorted_keys(first), _sorted_keys(_joined(source))):
        raise DataError(
            "The data differ from one pass to the next, so they are no fixed sample to certify. "
            "Give them without augmentation, resampling or drop_last. To augment the rows that "
            "train the prior, pass augment=function."
        )
    return first


def _sorted_keys(rows: Batch) -> Tensor:
    with forked_rng(0, torch.device("cpu")):  # the same hash each time
        return row_keys(rows).sort().values


def _joined(source: DataSource) -> Batch:
    """One pass, on the CPU. Each batch is copied, since a loader may refill one buffer."""
    batches = [b.map(lambda t: t.to("cpu", copy=True)) for b in source.batches(_READING_BATCH)]
    shapes = {tuple(tensor.shape[1:] for _, tensor in batch.named()) for batch in batches}
    if len(shapes) > 1 or any(batch.ragged_rows for batch in batches):
        raise DataError(
            "The batches are ragged or differ in shape, so their rows cannot be split at random. "
            "Pad them to one length."
        )
    return Batch.joined(batches)


def split(rows: Batch, prior_share: float, copies: str | None) -> Split:
    """Splits by position alone, so that the rows' values have no say in where they go."""
    if copies not in (None, "drop", "keep"):
        raise ObjectiveError(f"copies must be 'drop', 'keep' or None, not {copies!r}.")
    chosen, has_copy = (
        torch.arange(rows.rows, device="cpu"),
        torch.zeros(rows.rows, dtype=torch.bool, device="cpu"),
    )
    if copies != "keep":
        _, kinds, sizes = row_keys(rows).unique(return_inverse=True, return_counts=True)
        if copies == "drop":
            chosen = torch.empty_like(sizes).scatter_reduce_(
                0, kinds, chosen, "amin", include_self=False
            )
        else:
            has_copy = sizes[kinds] > 1
    if has_copy.sum() > _MOST_COPIES * rows.rows:
        raise DataError(
            f"{int(has_copy.sum())} of the {rows.rows} rows have an exact copy, and a certificate "
            "needs independent rows. If rows were repeated or oversampled, pass copies='drop'. If "
            "independent rows are alike by chance, as with few possible inputs, pass copies='keep'."
        )
    chosen = chosen[torch.randperm(len(chosen), device="cpu")]
    for_prior, rest = chosen.tensor_split([round(prior_share * len(chosen))])
    for_bound = rest[~has_copy[rest]]
    if len(for_prior) < 2 or len(for_bound) < 2:
        raise DataError(
            f"{len(chosen)} rows leave {len(for_prior)} for the prior and {len(for_bound)} for the "
            "bound, and each needs at least 2. Give more rows, or change prior_share."
        )
    return Split(_select(rows, for_prior), _select(rows, for_bound), len(rest) - len(for_bound))


def _select(rows: Batch, chosen: Tensor) -> Batch:
    return rows.map(lambda tensor: tensor[chosen.to(tensor.device)])


def as_data(rows: Batch) -> tuple[Any, Tensor]:
    """The rows as `fit` takes them."""
    return rows.kwargs or (rows.args[0] if len(rows.args) == 1 else rows.args), rows.target


def augmented(rows: Batch, augment: Callable[[Any], Any], batch_size: int) -> DataLoader:
    """A loader of the rows, which passes each batch's inputs through `augment`."""

    def collate(chosen: list[int]) -> tuple[Any, Tensor]:
        inputs, target = as_data(_select(rows, torch.tensor(chosen, device="cpu")))
        return augment(inputs), target

    numbers: Any = range(rows.rows)
    leaves_one = rows.rows > batch_size and rows.rows % batch_size == 1  # a batch norm needs two
    return DataLoader(numbers, batch_size, shuffle=True, collate_fn=collate, drop_last=leaves_one)
