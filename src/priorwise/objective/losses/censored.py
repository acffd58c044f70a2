"""The likelihood of targets of which some are known only to lie beyond a value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Normal

from priorwise._util.checks import number
from priorwise._util.devices import anywhere
from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.distributions import support_of
from priorwise.objective.losses.location_scale import Gaussian
from priorwise.objective.losses.loss import Likelihood

_ROUNDING = 2.0**-23


@dataclass(frozen=True, repr=False)
class Censored(Likelihood):
    """The loss of `uncensored`, but a censored target costs -log P(lying beyond it).

    Targets at or beyond `lower` or `upper` are censored there, as in a Tobit model. With neither,
    as in survival data, y has two columns: a value, and 1 if it was observed, 0 if the truth is
    above it, or -1 if it is below. Predictions are of the uncensored quantity.

    >>> Censored(Gaussian(1.0), upper=0.0)(torch.zeros(1), torch.zeros(1))
    tensor([0.6931])
    """

    uncensored: Likelihood = field(default=Gaussian())
    lower: float | None = None
    upper: float | None = None
    targets_are_values = False

    def __post_init__(self) -> None:
        if not isinstance(self.uncensored, Likelihood) or self.uncensored.predicts_labels:
            raise ObjectiveError(
                f"Censored takes a likelihood of real numbers, not {self.uncensored!r}. Limits go "
                "by name: Censored(pw.losses.Gaussian(), lower=0)."
            )
        for name in ("lower", "upper"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, number(name, getattr(self, name)))
        if self._limits[0] >= self._limits[1]:
            raise ObjectiveError("lower must be below upper. Swap them.")

    @property
    def _limits(self) -> tuple[float, float]:
        lower = -math.inf if self.lower is None else self.lower
        return lower, math.inf if self.upper is None else self.upper

    @property
    def _has_status(self) -> bool:
        return self.lower is None and self.upper is None

    @property
    def learns_noise(self) -> bool:  # type: ignore[override]
        return self.uncensored.learns_noise

    def _values(self, target: Tensor) -> Tensor:
        if not self._has_status:
            return target.clamp(*self._limits) if target.is_floating_point() else target
        if target.ndim < 2 or target.shape[-1] != 2:
            raise DataError(
                f"The targets have shape {tuple(target.shape)}, but {self!r} needs two columns: "
                "the value, and whether it was observed. Add that, or give `lower` or `upper`."
            )
        return target[..., 0]

    def distribution(self, output: Any, /, **learned: Tensor) -> Distribution:
        return self.uncensored.distribution(output, **learned)

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        """Each value, and then its status, along a new last axis."""
        values = self.uncensored.observed(distribution, self._values(target))
        if self._has_status:
            return torch.stack([values, target[..., 1].reshape(values.shape)], -1)
        # A limit such as 0.2 may have been rounded to float32 in the data.
        lower, upper = self._limits
        lower += _ROUNDING * abs(self.lower or 0)
        upper -= _ROUNDING * abs(self.upper or 0)
        status = 1 - 2 * (values <= lower).to(values) - (values >= upper).to(values)
        return torch.stack([values, status], -1)

    def log_densities(self, distribution: Distribution, observed: Tensor) -> Tensor:
        values, status = observed.unbind(-1)
        beyond = _log_tail(distribution, values, status == 0)
        return distribution.log_prob(values).where(status == 1, beyond)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        learned = self.uncensored.start(output, self._values(target))
        distribution, observed = self.read(output, target, **learned)
        try:
            if support_of(distribution).is_discrete:
                raise NotImplementedError
            self.log_densities(distribution, observed)
        except NotImplementedError:
            raise ObjectiveError(
                f"{self!r} needs a continuous distribution whose cdf torch can differentiate. Use "
                "Gaussian, Laplace, or FromDistribution with one such as Weibull or LogNormal."
            ) from None
        return learned

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, Normal]:
        return self.uncensored.weak_priors([*map(self._values, targets)], learned)

    def check_targets(self, output: Any, target: Tensor) -> None:
        self.uncensored.check_targets(output, self._values(target))
        status = target[..., 1] if self._has_status else target.new_zeros(0)
        if len(wrong := status[(status != 0) & (status.abs() != 1)]):
            raise DataError(
                f"The status {float(wrong[0]):g} has no meaning. Give 1 for an observed value, 0 "
                "if the truth is above it, and -1 if it is below."
            )


def _log_tail(p: Distribution, values: Tensor, is_above: Tensor) -> Tensor:
    """log P(Y > value) or log P(Y < value), accurate far into the tail for the usual kinds."""
    if isinstance(p, distributions.LogNormal):
        p, values = p.base_dist, values.log()
    if isinstance(p, Normal | distributions.Laplace):
        z = (values - p.loc) / p.scale
        z = z.where(~is_above, -z)
        if isinstance(p, Normal):
            return anywhere(torch.special.log_ndtr, z)
        return (z - math.log(2)).where(z < 0, torch.log1p(-(-z.clamp(min=0)).exp() / 2))
    tiny = torch.finfo(values.dtype).tiny
    if isinstance(p, distributions.Exponential):
        hazard = p.rate * values
    elif isinstance(p, distributions.Weibull):
        hazard = (values / p.scale) ** p.concentration
    else:
        below = p.cdf(values)
        return (1 - below).where(is_above, below).clamp(min=tiny).log()
    return (-hazard).where(is_above, (-(-hazard).expm1()).clamp(min=tiny).log())
