"""Target statistics: the mean response at each value of a column, as an input for trees."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PARTS = 5
_PRIOR_ROWS = 1.0
_STEPS_PER_SD = 5  # finer means would tell the trees which part a row was in
_FEWEST_VALUES = 20
_SIGNIFICANT = 5.0  # standard errors


@dataclass(frozen=True)
class LevelMeans:
    """What each member's own rows showed at each of the sorted `values` of the column at `place`.

    `table` is as (member, value, statistic): the shrunken mean of each response, and then the
    number of rows. An unseen value has zeros, which is the overall mean and no rows.
    """

    place: int
    values: Tensor
    table: Tensor

    @classmethod
    def learn(
        cls, x: Tensor, place: int, responses: Tensor, weights: Tensor, generator: torch.Generator
    ) -> tuple["LevelMeans", Tensor]:
        """The means, and the training rows' statistics as (statistic, member, row).

        `responses` are as (response, member, row), and `weights` as (member, row). A row that a
        member learns from gets the means of the other parts of its rows, so never its own response.
        """
        values, level = x[:, place].unique(return_inverse=True)
        share = weights / weights.sum(1, keepdim=True)
        centred = responses - (responses * share).sum(2, keepdim=True)
        step = (centred.square() * share).sum(2, keepdim=True).sqrt() / _STEPS_PER_SD
        terms = torch.cat([centred * weights / step.clamp(min=1e-12), weights[None]])
        part = torch.randint(_PARTS, weights.shape, generator=generator)
        cell = (level * _PARTS + part).expand_as(terms)
        sums = terms.new_zeros(*terms.shape[:2], len(values) * _PARTS).scatter_add_(2, cell, terms)
        totals = sums.unflatten(2, (-1, _PARTS)).sum(3)
        at_rows = _means(totals[..., level] - sums.gather(2, cell) * (weights > 0))
        at_rows[-1] = totals[-1, :, level] - weights
        return cls(place, values, _means(totals).permute(1, 2, 0).contiguous()), at_rows

    def at(self, x: Tensor, member: int) -> Tensor:
        """These rows' statistics, as (statistic, row)."""
        cells = x[:, self.place].contiguous()
        level = torch.searchsorted(self.values, cells).clamp(max=len(self.values) - 1)
        return self.table[member, level].T * (self.values[level] == cells)

    def to_state(self) -> dict[str, Any]:
        return {"place": self.place, "values": self.values, "table": self.table}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "LevelMeans":
        return cls(state["place"], state["values"], state["table"])


def _means(sums: Tensor) -> Tensor:
    return torch.cat([(sums[:-1] / (sums[-1:] + _PRIOR_ROWS)).round(), sums[-1:]])


def acts_as_category(values: np.ndarray, errors: np.ndarray) -> bool:
    """Whether rows with equal values of a number share their held-out errors, as (row, response).

    Such values, like days or the amounts that a law sets, have effects that no curve follows. The
    statistic is the sum of the products of errors within values, over its standard error.
    """
    distinct, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) < _FEWEST_VALUES or counts.max() == 1:
        return False
    for error in (errors - errors.mean(0)).T:
        # Dividing by the count keeps one very common value from drowning the others.
        sums, squares, fourths = (np.bincount(level, error**power) for power in (1, 2, 4))
        variance = 2 * (squares**2 - fourths) @ counts**-2.0
        if (sums**2 - squares) @ counts**-1.0 > _SIGNIFICANT * np.sqrt(abs(variance)) + 1e-9:
            return True
    return False
