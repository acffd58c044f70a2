"""Real targets: the model's output plus noise."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional

from priorwise._util.checks import number
from priorwise.errors import ModelError, ObjectiveError
from priorwise.objective.losses.base import (
    Likelihood,
    LossAndGrads,
    ValueAndGrad,
    in_shape,
    single_tensor,
)
from priorwise.objective.losses.constants import check_length, constant, positive_numbers
from priorwise.objective.losses.densities import SharedStudentT

_FROM_INPUT = "input"
LEAST_PREDICTED_NOISE = 1e-6  # softplus alone underflows to 0
_STARTING_DF = 4.0
_HALF_LOG_TAU = math.log(math.tau) / 2


class LocationScale(Likelihood):
    """A likelihood whose scale, `noise`, is fixed, learned or predicted.

    A number fixes it, and a list fixes one per output column. None learns one per column.
    With "input", the output's last axis holds the locations and then as many raw scales,
    which pass through softplus.
    """

    noise: Any
    is_location_scale = True

    @abstractmethod
    def _at(self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]) -> Distribution: ...

    @abstractmethod
    def _best_scale(self, residuals: Tensor) -> Tensor:
        """The scale that suits these residuals, along their first axis."""

    def __post_init__(self) -> None:
        if isinstance(self.noise, str):
            if self.noise != _FROM_INPUT:
                raise ObjectiveError(
                    f"noise must be a number to fix it, None to learn it, or {_FROM_INPUT!r} "
                    f"for the model to predict it, not {self.noise!r}."
                )
        elif self.noise is not None:
            object.__setattr__(self, "noise", positive_numbers("noise", self.noise))

    @property
    def output_in_target_units(self) -> bool:  # type: ignore[override]
        return self.noise != _FROM_INPUT

    @property
    def learns_noise(self) -> bool:  # type: ignore[override]
        return self.noise is None

    @property
    def fixed_noise(self) -> float | tuple[float, ...] | None:  # type: ignore[override]
        return None if self.noise == _FROM_INPUT else self.noise

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss and self.fixed_noise is None

    def rescaled(self, scale: float) -> "LocationScale":
        if self.fixed_noise is None:
            return self
        return dataclasses.replace(self, noise=np.divide(self.noise, scale))  # type: ignore[type-var]

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        if self.noise == _FROM_INPUT:
            location, raw = output.chunk(2, dim=-1)
            return self._at(location, functional.softplus(raw) + LEAST_PREDICTED_NOISE, learned)
        scale = learned["log_noise"].exp() if self.noise is None else constant(self.noise, output)
        return self._at(output, scale, learned)

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        hint = (
            "Give the model two outputs per target: the locations, then the scales."
            if self.noise == _FROM_INPUT
            else f"Give the model one output per target, or two with noise={_FROM_INPUT!r}."
        )
        return in_shape(target, distribution.batch_shape, hint)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        columns = output.shape[-1] if output.ndim > 1 else 1
        if self.noise == _FROM_INPUT and columns % 2:
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but {self!r} needs two "
                "outputs per target: the locations, then the scales. Double the last layer."
            )
        check_length("noise", self.noise, columns, "output columns")
        if self.noise is not None:
            return {}
        target = self.observed(Distribution(output.shape, validate_args=False), target)
        residuals = target.to(output.dtype) - output
        scale = self._best_scale(residuals if output.ndim == 2 else residuals.flatten())
        return {"log_noise": torch.where(scale > 0, scale, 1.0).log()}


@dataclass(frozen=True, repr=False)
class Gaussian(LocationScale):
    """-log N(y; output, noise**2). With no `noise`, one sd is learned for each output column."""

    noise: Any = None

    def _at(self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]) -> Distribution:
        return distributions.Normal(location, scale, validate_args=False)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.square().mean(0).sqrt()

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        return None if self.noise == _FROM_INPUT else functools.partial(_gaussian, self.noise)


@dataclass(frozen=True, repr=False)
class Laplace(LocationScale):
    """|y - output| / noise + log(2 * noise), which fits the median."""

    noise: Any = None

    def _at(self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]) -> Distribution:
        return distributions.Laplace(location, scale, validate_args=False)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.abs().mean(0)


@dataclass(frozen=True, repr=False)
class StudentT(LocationScale):
    """-log t((y - output) / noise; df) + log(noise). With no `df`, one is learned."""

    df: float | None = None
    noise: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.df is not None:
            object.__setattr__(self, "df", number("df", self.df, above=0))

    def _at(self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]) -> Distribution:
        df = learned["log_df"].exp() if self.df is None else constant(self.df, location)
        return SharedStudentT(df, location, scale)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.abs().median(0).values

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        learned = super().start(output, target)
        if self.df is None:
            learned["log_df"] = output.new_full((), math.log(_STARTING_DF))
        return learned

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        if self.noise == _FROM_INPUT and self.df is not None:
            return functools.partial(_student_t, self.df)
        return None


def _gaussian(
    noise: float | tuple[float, ...] | None,
    output: Tensor,
    target: Tensor,
    others: Mapping[str, Tensor],
    weight: Tensor | None,
) -> LossAndGrads:
    learned = [value.view(*output.shape[:-2], 1, -1) for value in others.values()]
    log_noise = learned[0] if noise is None else constant(noise, output).log()
    inverse = log_noise.neg().exp_()
    gaps = (output - target.reshape(output.shape[-2:])).mul_(inverse)
    squares, slope = gaps.square(), gaps.mul_(inverse)
    costs = log_noise.add(squares, alpha=0.5).add_(_HALF_LOG_TAU)
    along_noise = squares.neg_().add_(1)
    if weight is not None:
        for each in (costs, slope, along_noise):
            each.mul_(weight.unsqueeze(-1))
    return costs.sum((-2, -1)), slope, {name: along_noise.sum(-2) for name in others}


def _student_t(
    df: float, output: Tensor, target: Tensor, others: Mapping[str, Tensor], weight: Tensor | None
) -> LossAndGrads:
    """With a predicted scale, as the estimators for tables train."""
    log_area = math.log(math.pi * df) / 2 + math.lgamma(df / 2) - math.lgamma((df + 1) / 2)
    location, raw = output.mT.chunk(2, -2)  # with the rows last, as a stack holds them
    scale = functional.softplus(raw).add_(LEAST_PREDICTED_NOISE)
    gaps = (location - target.reshape(len(target), -1).T).div_(scale)
    excess = gaps.square().div_(df)
    costs = scale.log().add_(excess.log1p(), alpha=(df + 1) / 2).add_(log_area)
    along_gaps = gaps.div(excess.add_(1)).mul_((df + 1) / df)
    along_raw = raw.sigmoid().mul_(1 - along_gaps * gaps)
    slope = torch.cat([along_gaps.div_(scale), along_raw.div_(scale)], -2)
    if weight is not None:
        costs.mul_(weight.unsqueeze(-2))
        slope.mul_(weight.unsqueeze(-2))
    return costs.sum((-2, -1)), slope.mT, {}
