"""The training rows, each in one fold. An ensemble's member learns from all folds but its own."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables import Encoded

_MANY_COPIES = 5
_COMMON_SHARE = 0.02  # of all the rows


@dataclass(frozen=True)
class Rows:
    """Training rows with their weights and folds, shuffled so that the first are a fair sample.

    `fold` holds each row's fold, from 0 to `folds` - 1. Only `deal` decides it.
    `group` and `time` are as in `Dependence`. With `origins`, each member learns only from the rows
    up to its own time.
    """

    inputs: Encoded
    target: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    folds: int
    group: np.ndarray | None = None
    time: np.ndarray | None = None
    origins: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.target)

    @classmethod
    def deal(
        cls,
        inputs: Encoded,
        target: np.ndarray,
        weight: np.ndarray,
        folds: int,
        generator: np.random.Generator,
        group: np.ndarray | None = None,
        time: np.ndarray | None = None,
    ) -> "Rows":
        """Deals rows into stratified folds. The result does not depend on the rows' order.

        Copies of a row become one row with their weight, so that none vouches for another across
        folds. Nor is a `group` split.
        """
        cells = np.column_stack([*inputs, *(each for each in (group, time) if each is not None)])
        pattern = _ranks(cells) if cells.size else 0 * weight
        _, first, copy_of = np.unique(
            _ranks(np.column_stack([pattern, target])), return_index=True, return_inverse=True
        )
        weight, copies = np.bincount(copy_of, weight), np.bincount(copy_of)
        # Copies are separate observations where their inputs recur with other targets, or where
        # the table has few patterns. Those are shared among the folds.
        recurs = pd.Series(pattern[first]).duplicated(keep=False).to_numpy()
        usual = np.where(copies > _COMMON_SHARE * len(target), copies, np.median(copies))
        pieces = np.where(recurs, weight, np.where(usual >= _MANY_COPIES, copies, 1))
        pieces = pieces.clip(1, folds if group is None else 1).astype(int)
        if pieces.sum() < 2:
            raise DataError("There is only 1 sample to learn from. Give at least two rows.")
        if (pieces == 1).mean() > 0.5:
            weight = weight / weight[pieces == 1].mean()

        # Dealing in the target's order gives each fold its share of every class or range.
        order = np.lexsort([generator.random(len(first)), target[first]])
        order = order.repeat(pieces[order])
        shuffle = generator.permutation(len(order))
        order = order[shuffle]
        kept = first[order]
        group, time = (None if each is None else each[kept] for each in (group, time))
        turn = shuffle if group is None else _turns(group, target[kept])
        folds, weight = min(folds, int(turn.max()) + 1), (weight / pieces)[order]
        return cls(inputs.take(kept), target[kept], weight, turn % folds, folds, group, time)

    def head(self, count: int) -> "Rows":
        span = slice(count)
        return replace(
            self,
            inputs=self.inputs.take(span),
            target=self.target[span],
            weight=self.weight[span],
            fold=self.fold[span],
            group=None if self.group is None else self.group[span],
            time=None if self.time is None else self.time[span],
        )

    def independent_share(self, errors: np.ndarray) -> float:
        """What each of the first rows is worth as evidence, if a group shares part of its error.

        It is one over Kish's design effect.
        """
        if self.group is None:
            return 1.0
        errors, group = errors - errors.mean(), self.group[: len(errors)]
        sums, sizes = np.bincount(group, errors), np.bincount(group)
        effect = (sums @ sums) / max(errors @ errors, np.finfo(float).tiny)
        return 1 / float(np.clip(effect, 1, len(errors) / np.count_nonzero(sizes)))

    def member_weights(self) -> np.ndarray:
        """How much each member learns from each row, as (member, row)."""
        learned = self.fold != np.arange(self.folds)[:, None]
        if self.origins is not None and self.time is not None:
            learned = ~(self.time > self.origins[:, None])
        return self.weight.astype(np.float32) * learned


def _turns(group: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The place of each row's group in the order of the groups' mean targets."""
    means = pd.Series(target).groupby(group, sort=False).mean()
    return means.rank(method="first")[group].to_numpy(int) - 1


def _ranks(table: np.ndarray) -> np.ndarray:
    """Each row's place among the distinct rows, in the order of their bytes."""
    table = np.ascontiguousarray(table + 0.0)  # which also turns -0 into 0
    return np.unique(table.view(f"V{table.strides[0]}").ravel(), return_inverse=True)[1]
