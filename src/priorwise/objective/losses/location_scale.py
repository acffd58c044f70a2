"""The likelihoods of real targets, which are the model's output plus noise."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional

from priorwise._util.checks import number
from priorwise.errors import ModelError, ObjectiveError
from priorwise.formulas import Operations
from priorwise.formulas.matrices import Formula, Matrices, Matrix, constant, multiplied
from priorwise.formulas.stirling import HALF_LOG_TAU, remainder
from priorwise.objective.distributions import SharedStudentT
from priorwise.objective.losses.loss import (
    Likelihood,
    LossAndGrads,
    Numbers,
    ValueAndGrad,
    check_length,
    in_shape,
    positive_numbers,
    single_tensor,
)

_FROM_INPUT = "input"
_LEAST_PREDICTED_NOISE = 1e-6  # softplus alone underflows to 0
_STARTING_DF = 4.0
_LOG_NOISE_SD = 3.0


class LocationScale(Likelihood):
    """A likelihood of a location plus noise, whose scale `noise` is fixed, learned or predicted.

    A number fixes it, and a list fixes one per output column. None learns one per column.
    With "input", the output's last axis holds the locations and then as many raw scales,
    which pass through softplus.
    """

    noise: Any
    is_location_scale = True

    @abstractmethod
    def _with_scale(
        self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]
    ) -> Distribution:
        """The distribution of the targets at this location and scale."""

    @abstractmethod
    def _best_scale(self, residuals: Tensor) -> Tensor:
        """A starting scale for these residuals, estimated along their first axis."""

    def _information(self, learned: Mapping[str, Tensor]) -> tuple[Any, Any] | None:
        """The Fisher information about the location and about the scale, at a scale of 1."""
        return None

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
    def is_elementwise(self) -> bool:  # type: ignore[override]
        return self.noise != _FROM_INPUT

    @property
    def learns_noise(self) -> bool:  # type: ignore[override]
        return self.noise is None

    @property
    def fixed_noise(self) -> Numbers | None:  # type: ignore[override]
        return None if self.noise == _FROM_INPUT else self.noise

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss and self.fixed_noise is None

    @property
    def can_be_standardised(self) -> bool:
        return self.is_log_loss and type(self).distribution is LocationScale.distribution

    @property
    def resists_outliers(self) -> bool:
        return True

    def rescaled(self, scale: Any) -> "LocationScale":
        if self.fixed_noise is None:
            return self
        return dataclasses.replace(self, noise=np.divide(self.noise, scale))  # type: ignore[type-var]

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        if self.noise == _FROM_INPUT:
            location, raw = output.chunk(2, dim=-1)
            return self._with_scale(
                location, functional.softplus(raw) + _LEAST_PREDICTED_NOISE, learned
            )
        scale = learned["log_noise"].exp() if self.noise is None else constant(self.noise, output)
        return self._with_scale(output, scale, learned)

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        information = self._information(learned)
        if information is None:
            return super().curvature_root(output, target, vectors, **learned)
        distribution: Any = self.distribution(output, **learned)
        root = information[0] ** 0.5 / distribution.scale
        if self.noise == _FROM_INPUT:
            slope = output.chunk(2, dim=-1)[1].sigmoid()
            root = torch.cat([root, information[1] ** 0.5 * slope / distribution.scale], -1)
        return root * vectors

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

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, distributions.Normal]:
        """Nearly flat in the logarithm, as is classical, for decades around the targets' sd."""
        priors = {}
        if (like := learned.get("log_noise")) is not None:
            columns = torch.cat([each.reshape(-1, like.numel()) for each in targets]).to(like)
            size = columns.std(0, correction=0)
            size = size.where(size > 0, columns.abs().mean(0)).view_as(like)
            priors["log_noise"] = distributions.Normal(
                size.where(size > 0, 1.0).log(), _LOG_NOISE_SD
            )
        if (like := learned.get("log_df")) is not None:
            priors["log_df"] = distributions.Normal(torch.full_like(like, math.log(10)), 1.0)
        return priors


@dataclass(frozen=True, repr=False)
class Gaussian(LocationScale):
    """-log N(y; output, noise**2). With no `noise`, one sd is learned for each output column.

    >>> Gaussian(noise=1.0)(torch.zeros(1), torch.ones(1))
    tensor([1.4189])
    """

    noise: Any = None

    def _with_scale(
        self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]
    ) -> Distribution:
        return distributions.Normal(location, scale, validate_args=False)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.square().mean(0).sqrt()

    def _information(self, learned: Mapping[str, Tensor]) -> tuple[Any, Any]:
        return 1.0, 2.0

    @property
    def has_normal_noise(self) -> bool:  # type: ignore[override]
        return self.noise != _FROM_INPUT

    @property
    def resists_outliers(self) -> bool:
        return False

    @property
    def value_and_grad(self) -> ValueAndGrad:
        return functools.partial(_value_and_grad, self.noise, _gaussian_terms, ())


@dataclass(frozen=True, repr=False)
class Laplace(LocationScale):
    """|y - output| / noise + log(2 * noise), which fits the median."""

    noise: Any = None

    def _with_scale(
        self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]
    ) -> Distribution:
        return distributions.Laplace(location, scale, validate_args=False)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.abs().mean(0)

    def _information(self, learned: Mapping[str, Tensor]) -> tuple[Any, Any]:
        return 1.0, 1.0

    @property
    def value_and_grad(self) -> ValueAndGrad:
        return functools.partial(_value_and_grad, self.noise, _laplace_terms, ())


@dataclass(frozen=True, repr=False)
class StudentT(LocationScale):
    """-log t((y - output) / noise; df) + log(noise). With no `df`, one is learned."""

    df: float | None = None
    noise: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.df is not None:
            object.__setattr__(self, "df", number("df", self.df, above=0))

    def _with_scale(
        self, location: Tensor, scale: Tensor, learned: dict[str, Tensor]
    ) -> Distribution:
        df = learned["log_df"].exp() if self.df is None else constant(self.df, location)
        return SharedStudentT(df, location, scale)

    def _best_scale(self, residuals: Tensor) -> Tensor:
        return residuals.abs().median(0).values

    def _information(self, learned: Mapping[str, Tensor]) -> tuple[Any, Any]:
        df = learned["log_df"].exp() if self.df is None else self.df
        return (df + 1) / (df + 3), 2 * df / (df + 3)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        learned = super().start(output, target)
        if self.df is None:
            learned["log_df"] = output.new_full((), math.log(_STARTING_DF))
        return learned

    @property
    def value_and_grad(self) -> ValueAndGrad:
        if (df := self.df) is None:
            return functools.partial(_value_and_grad, self.noise, _learned_student_t_terms, ())
        log_area = math.log(math.pi * df) / 2 + math.lgamma(df / 2) - math.lgamma((df + 1) / 2)
        return functools.partial(_value_and_grad, self.noise, _student_t_terms, (df, log_area))


def _value_and_grad(
    noise: Any,
    formula: Formula,
    settings: tuple[float, ...],
    ops: Matrices,
    output: Matrix,
    target: Matrix,
    loss_params: Mapping[str, Matrix],
) -> LossAndGrads:
    """`formula` gives a term, and its gradients in the location and in the scale's logarithm.

    If it takes further learned values, after the `settings`, it gives their gradients too.
    """
    of_noise = [name for name in loss_params if name.endswith("log_noise")]
    rest = {name: value for name, value in loss_params.items() if name not in of_noise}
    if noise == _FROM_INPUT:
        output, raw = ops.halves(output)
        log_scale, slope = ops.map(_predicted_log_scale, raw)
    elif noise is None:
        log_scale = loss_params[of_noise[0]]
    else:
        log_scale = ops.constant(tuple(np.log(noise).flat))
    terms, grad, in_log_scale, *in_rest = ops.map(
        formula, output, target, log_scale, *map(ops.constant, settings), *rest.values()
    )
    if noise == _FROM_INPUT:
        grad = ops.joined(grad, *ops.map(multiplied, in_log_scale, slope))
    grads = dict.fromkeys(of_noise, in_log_scale) | dict(zip(rest, in_rest, strict=True))
    return terms, grad, grads


def _predicted_log_scale(ops: Operations, raw: Any) -> tuple:
    scale = ops.logaddexp(raw, 0.0) + _LEAST_PREDICTED_NOISE
    return ops.log(scale), ops.sigmoid(raw) / scale


def _gaussian_terms(ops: Operations, location: Any, target: Any, log_scale: Any) -> tuple:
    inverse = ops.exp(-log_scale)
    z = (location - target) * inverse
    square = z * z
    return 0.5 * square + (log_scale + HALF_LOG_TAU), z * inverse, 1 - square


def _laplace_terms(ops: Operations, location: Any, target: Any, log_scale: Any) -> tuple:
    inverse = ops.exp(-log_scale)
    z = (location - target) * inverse
    return ops.abs(z) + (log_scale + math.log(2)), ops.sign(z) * inverse, 1 - ops.abs(z)


def _student_t_terms(
    ops: Operations, location: Any, target: Any, log_scale: Any, df: Any, log_area: Any
) -> tuple:
    inverse = ops.exp(-log_scale)
    z = (location - target) * inverse
    slope = (df + 1) * z / (df + z * z)
    term = 0.5 * (df + 1) * ops.log1p(z * z / df) + (log_scale + log_area)
    return term, slope * inverse, 1 - slope * z


def _learned_student_t_terms(
    ops: Operations, location: Any, target: Any, log_scale: Any, log_df: Any
) -> tuple:
    df = ops.exp(log_df)
    half = df / 2
    (lower, lower_slope), (upper, upper_slope) = remainder(ops, half), remainder(ops, half + 0.5)
    shortfall = 0.5 - half * ops.log1p(1 / df)
    log_area = HALF_LOG_TAU + shortfall + (lower - upper)
    area_slope = shortfall + half * (lower_slope - upper_slope) - 0.5 / (df + 1)
    tail, grad, in_log_scale = _student_t_terms(ops, location, target, log_scale, df, -log_scale)
    in_log_df = tail * df / (df + 1) + (in_log_scale - 1) / 2 + area_slope
    return tail + (log_scale + log_area), grad, in_log_scale, in_log_df
