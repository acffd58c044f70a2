"""Two distributions whose torch versions lose precision in float32."""

import math
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import constraints

from priorwise.formulas.tensors import widest_dtype


class LogRatePoisson(distributions.Poisson):
    """It keeps the log of the rate, so a rate too small for the dtype still has a gradient."""

    def __init__(self, log_rate: Tensor) -> None:
        super().__init__(log_rate.exp(), validate_args=False)
        self.log_rate = log_rate

    def log_prob(self, value: Tensor) -> Tensor:
        wide = widest_dtype(self.rate)
        return poisson_log_mass(value.to(wide), self.log_rate.to(wide)).to(self.rate.dtype)


def poisson_log_mass(count: Tensor, log_rate: Tensor) -> Tensor:
    """The terms grow as count * log(count) and nearly cancel, so they need a wide dtype."""
    return count * log_rate - log_rate.exp() - torch.lgamma(count + 1)


class SharedStudentT(distributions.Distribution):
    """Student's t with one `df` for all. Its `mean` is its centre, even where df <= 1."""

    support = constraints.real

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc.shape, validate_args=False)
        self.df, self.loc, self.scale = df, loc, scale.expand_as(loc)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self.df / (self.df - 2).clamp(min=0)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        log_area = student_log_area(self.df, 1.0).to(z.dtype)
        return -(self.df + 1) / 2 * torch.log1p(z.square() / self.df) - self.scale.log() - log_area

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return distributions.StudentT(self.df, self.loc, self.scale).sample(sample_shape)

    def __repr__(self) -> str:
        return f"StudentT(df={self.df}, shape={tuple(self.batch_shape)})"


def student_log_area(df: Tensor, power: float) -> Tensor:
    """The log of the integral of (1 + z**2 / df)**(-power * (df + 1) / 2), in a wide dtype."""
    df = df.to(widest_dtype(df))
    exponent = power * (df + 1) / 2
    return (math.pi * df).log() / 2 + torch.lgamma(exponent - 0.5) - torch.lgamma(exponent)
