"""The bounds that a target plainly has, and predictions that keep within them."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.data.batches import as_tensor
from priorwise.posterior.prediction.mixtures import RegressionPrediction

_FEWEST_ROWS = 30  # a new row like them is beyond them all once in 31 times at most
_FEWEST_PILED, _LEAST_PILED_SHARE = 10, 0.02
_NEARLY_FULL = 0.9


def plain_bounds(target: np.ndarray) -> list[float | None]:
    """The lower and the upper bound, or None for each that the values do not show."""
    values, counts = np.unique(target, return_counts=True)
    least, greatest = values[[0, -1]].tolist()
    if len(target) < _FEWEST_ROWS or least == greatest:
        return [None, None]
    piled = counts >= max(_FEWEST_PILED, _LEAST_PILED_SHARE * len(target))
    # Shares end at 1, and percentages at 100.
    full = [top for top in (1.0, 100.0) if least >= 0 and _NEARLY_FULL * top < greatest <= top]
    low = least if piled[0] else 0.0 if least >= 0 else None
    high = greatest if piled[-1] else 0.0 if greatest <= 0 else min(full, default=None)
    return [low, high]


def row_bounds(bounds: list[float | None], mean: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
    """The evidence for a bound is from rows like the training rows. For those `outside` them only
    the target's sign is kept, and only until the trend itself crosses 0."""

    def own(bound: float | None, side: int) -> Tensor:
        free = torch.full_like(mean, side * math.inf)
        if bound is None:
            return free
        signed = free.masked_fill((side * mean <= 0) & (side * bound <= 0), 0.0)
        return signed.masked_fill(~outside, bound)

    return own(bounds[0], -1), own(bounds[1], 1)


class Bounded(RegressionPrediction):
    """Means and quantiles that would pass a row's bound lie on it instead.

    The density is left as it is, so that a value past a bound keeps a finite score. So are the
    samples, whose sums would be biased if they were clipped.
    """

    ends: tuple[Tensor, Tensor]

    @property
    def mean(self) -> Tensor:
        return super().mean.clamp(*self.ends)

    def quantile(self, probability: float) -> Tensor:
        return super().quantile(probability).clamp(*self.ends)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        low, high = super().interval(level)
        return low.clamp(*self.ends), high.clamp(*self.ends)

    def scores(self, y: Any, level: float) -> dict[str, Tensor]:
        scores, (least, most) = super().scores(y, level), self.ends
        target = as_tensor(y, least.dtype).reshape(-1)
        scores["error"] = target - self.mean
        if ((target <= least) | (target >= most)).any():  # between them, the cdf has told
            low, high = self.interval(level)
            scores["covered"] = (low <= target) & (target <= high)
        return scores
