"""Running averages over draws, so that the draws need not all be in memory at once."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from priorwise.posterior.prediction.nodes import safe_sqrt


class RunningSummary(ABC):
    """A statistic of values that arrive a few draws at a time, along a first axis."""

    def __init__(self) -> None:
        self._count = 0

    def add(self, values: Tensor) -> None:
        self._add(values)
        self._count += len(values)

    @abstractmethod
    def _add(self, values: Tensor) -> None: ...

    @abstractmethod
    def result(self) -> Tensor: ...


class RunningMean(RunningSummary):
    """The mean."""

    _sum: Tensor

    def _add(self, values: Tensor) -> None:
        # Torch sums far faster where it can see that the last axis comes first in memory.
        by_column = values.movedim(-1, 0)
        is_turned = values.ndim > 2 and by_column.is_contiguous()
        added = by_column.sum(1).movedim(0, -1) if is_turned else values.sum(0)
        self._sum = self._sum.add_(added) if self._count else added

    def result(self) -> Tensor:
        return self._sum / self._count


class RunningLogMean(RunningSummary):
    """The log of the mean, from logs."""

    _sum: Tensor

    def _add(self, values: Tensor) -> None:
        added = values.logsumexp(0)
        self._sum = self._sum.logaddexp(added) if self._count else added

    def result(self) -> Tensor:
        return self._sum - math.log(self._count)


class RunningStd(RunningSummary):
    """The standard deviation, by Chan, Golub and LeVeque's update, in which nothing cancels."""

    _mean: Tensor
    _sd: Tensor

    def _add(self, values: Tensor) -> None:
        # Measured from the first draw, equal draws have a spread of exactly 0.
        deviations = values - values[0]
        shift = deviations.mean(0)
        mean, deviations = values[0] + shift, deviations.sub_(shift)
        # Scaled, since squares could overflow.
        scale = deviations.detach().abs().amax(0).clamp(min=torch.finfo(deviations.dtype).tiny)
        sd = scale * safe_sqrt(deviations.div_(scale).square_().mean(0))
        if self._count:
            new = len(values) / (self._count + len(values))
            within = torch.hypot(self._sd * math.sqrt(1 - new), sd * math.sqrt(new))
            sd = torch.hypot(within, (mean - self._mean) * math.sqrt(new * (1 - new)))
            mean = self._mean.lerp(mean, new)
        self._mean, self._sd = mean, sd

    def result(self) -> Tensor:
        return self._sd
