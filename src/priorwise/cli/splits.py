"""Which rows `fit` and `sweep` hold out: those most like the rows that the model will face."""

import math

import numpy as np
import pandas as pd

from priorwise.tabular.dependence import Dependence

_MOST_HELD_OUT = 20_000


def hold_out(
    y: pd.Series, has_classes: bool, rows: Dependence, share: float, seed: int
) -> tuple[np.ndarray, str]:
    """A mask of the held-out rows, and their kind: "future", "groups" or "random".

    Each class keeps a row to train on.
    """
    count, generator = min(math.ceil(share * len(y)), _MOST_HELD_OUT), np.random.default_rng(seed)
    if count and rows.time is not None:
        held, kind = _last(rows.time, count), "future"
    elif count and rows.group is not None:
        held, kind = _last(generator.permutation(rows.group.max() + 1)[rows.group], count), "groups"
    else:
        return _spaced(y, has_classes, count, generator), "random"
    return held & y.isin(y[~held]).to_numpy() if has_classes else held, kind


def _last(order: np.ndarray, count: int) -> np.ndarray:
    """About so many rows that come last in `order`. Ties stay together, and NaN is never last."""
    values, sizes = np.unique(order[~np.isnan(order)], return_counts=True)
    later = sizes[::-1].cumsum()[::-1]
    return order >= values[1 + abs(later[1:] - count).argmin()]


def _spaced(
    y: pd.Series, has_classes: bool, count: int, generator: np.random.Generator
) -> np.ndarray:
    """Rows that are evenly spaced in the target's order."""
    held, order = np.zeros(len(y), bool), generator.permutation(len(y))
    order = order[np.argsort(y.to_numpy()[order], kind="stable")]
    if has_classes:
        order = order[y.iloc[order].duplicated().to_numpy()]
    if count:
        places = (np.arange(count) + generator.random()) * len(order) / count
        held[order[places.astype(int)]] = True
    return held
