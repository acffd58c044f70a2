"""The continuous ranked probability score: the integral of (F(t) - [y <= t])**2 over t."""

import itertools
import math

import torch
from torch import Tensor

from priorwise.posterior.prediction.inversion import Cdf

_CELLS, _REACH = 64, 4.5  # the last edges lie 22 times as far out as `below` and `above`


def crps(
    cdf: Cdf, target: Tensor, centre: Tensor, below: Tensor, above: Tensor, whole: bool
) -> Tensor:
    """Each target's score, by the midpoint rule on cells that widen away from `centre`.

    `below` and `above` are the distances to a low and a high quantile. For `whole` numbers the
    cells end on them, where the cdf jumps. Beyond the cells it is taken to be 0 or 1.
    """

    def edge(index: int) -> Tensor:
        stretch = math.sinh(_REACH * (2 * index / _CELLS - 1)) / 2
        value = centre + stretch * (below if stretch < 0 else above)
        return value.round() if whole else value

    total = (edge(0) - target).relu() + (target - edge(_CELLS)).relu()
    for left, right in itertools.pairwise(map(edge, range(_CELLS + 1))):
        middle, cut = (left + right) / 2, torch.clamp(target, left, right)
        probability = (cdf(middle - 0.5) + cdf(middle)) / 2 if whole else cdf(middle)
        total += probability.square() * (cut - left) + (1 - probability).square() * (right - cut)
    return total
