"""The training rows, each in one fold. An ensemble's member learns from all folds but its own."""

from dataclasses import dataclass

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
    """

    inputs: Encoded
    target: np.ndarray
    weight: np.ndarray
    fold: np.ndarray
    folds: int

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
    ) -> "Rows":
        """Deals rows into stratified folds. The result does not depend on the rows' order.

        Copies of a row become one row with their weight, so that none vouches for another across
        folds.
        """
        pattern = _ranks(np.column_stack(inputs)) if sum(a.size for a in inputs) else 0 * weight
        _, first, copy_of = np.unique(
            _ranks(np.column_stack([pattern, target])), return_index=True, return_inverse=True
        )
        weight, copies = np.bincount(copy_of, weight), np.bincount(copy_of)
        # Copies are separate observations where their inputs recur with other targets, or where
        # the table has few patterns. Those are shared among the folds.
        recurs = pd.Series(pattern[first]).duplicated(keep=False).to_numpy()
        usual = np.where(copies > _COMMON_SHARE * len(target), copies, np.median(copies))
        pieces = np.where(recurs, weight, np.where(usual >= _MANY_COPIES, copies, 1))
        pieces = pieces.clip(1, folds).astype(int)
        if pieces.sum() < 2:
            raise DataError("There is only 1 sample to learn from. Give at least two rows.")
        if (pieces == 1).mean() > 0.5:
            weight = weight / weight[pieces == 1].mean()

        # Dealing in the target's order gives each fold its share of every class or range.
        order = np.lexsort([generator.random(len(first)), target[first]])
        order = order.repeat(pieces[order])
        folds, shuffle = min(folds, len(order)), generator.permutation(len(order))
        order = order[shuffle]
        kept = first[order]
        return cls(
            inputs.take(kept), target[kept], (weight / pieces)[order], shuffle % folds, folds
        )

    def head(self, count: int) -> "Rows":
        span = slice(count)
        return Rows(
            self.inputs.take(span),
            self.target[span],
            self.weight[span],
            self.fold[span],
            self.folds,
        )

    def member_weights(self) -> np.ndarray:
        """How much each member learns from each row, as (member, row)."""
        return self.weight.astype(np.float32) * (self.fold != np.arange(self.folds)[:, None])


def _ranks(table: np.ndarray) -> np.ndarray:
    """Each row's place among the distinct rows, in the order of their bytes."""
    table = np.ascontiguousarray(table + 0.0)  # which also turns -0 into 0
    return np.unique(table.view(f"V{table.strides[0]}").ravel(), return_inverse=True)[1]
