"""Summaries over draws that are given a few draws at a time, along a first axis."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Summary(ABC):
    def __init__(self) -> None:
        self._count = 0

    def add(self, values: Tensor) -> None:
        self._add(values)
        self._count += len(values)

    @abstractmethod
    def _add(self, values: Tensor) -> None: ...

    @abstractmethod
    def result(self) -> Tensor: ...


class Mean(Summary):
    _sum: Tensor

    def _add(self, values: Tensor) -> None:
        self._sum = self._sum.add_(values.sum(0)) if self._count else values.sum(0)

    def result(self) -> Tensor:
        return self._sum / self._count


class LogMean(Summary):
    """The log of the mean, from logs."""

    _sum: Tensor

    def _add(self, values: Tensor) -> None:
        own = values.logsumexp(0)
        self._sum = self._sum.logaddexp(own) if self._count else own

    def result(self) -> Tensor:
        return self._sum - math.log(self._count)


class Spread(Summary):
    """The sd, by the pairwise update of Chan, Golub and LeVeque, which nothing cancels in."""

    _mean: Tensor
    _sd: Tensor

    def _add(self, values: Tensor) -> None:
        # Measured from the first draw, equal draws have a spread of exactly 0.
        gaps = values - values[0]
        shift = gaps.mean(0)
        mean, gaps = values[0] + shift, gaps.sub_(shift)
        scale = gaps.abs().amax(0).clamp(min=torch.finfo(gaps.dtype).tiny)  # squares could overflow
        sd = scale * gaps.div_(scale).square_().mean(0).sqrt()
        if self._count:
            new = len(values) / (self._count + len(values))
            within = torch.hypot(self._sd * math.sqrt(1 - new), sd * math.sqrt(new))
            sd = torch.hypot(within, (mean - self._mean) * math.sqrt(new * (1 - new)))
            mean = self._mean.lerp(mean, new)
        self._mean, self._sd = mean, sd

    def result(self) -> Tensor:
        return self._sd
