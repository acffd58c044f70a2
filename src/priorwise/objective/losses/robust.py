"""Losses that give little weight to examples that the model finds very unlikely.

With p the joint density of a row's targets, c the order less 1, and I the integral of
p**(1 + c), both are functions of p**c and I. Each is shifted by a constant, so that it tends
to -log p as c tends to 0. See Knoblauch, Jewson and Damoulas (2022).
"""

import dataclasses
import math
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.errors import ObjectiveError
from priorwise.objective.losses.loss import Likelihood, Loss, per_row

_LARGEST_EXPONENT = 20.0  # beyond it, Adam's squared gradients could overflow float32
_SMALLEST_EXPONENT = -15.0  # a row whose weight p**c is below exp of this has no useful gradient
_LARGEST_FLOAT_EXPONENT = 700.0
_FEWEST_JUDGED_ROWS = 8
_INLIER_FRACTION = 0.75  # of the first batch, from which a learned noise takes its start


class Robust(Loss):
    """A robust loss around a `likelihood`, which predictions use unchanged."""

    likelihood: Likelihood

    @property
    @abstractmethod
    def _order(self) -> tuple[str, Any]:
        """The name and the value of the order, beta or gamma."""

    @abstractmethod
    def _score(self, log_density: Tensor, log_integral: Tensor, c: float) -> Tensor:
        """The loss of each row, from log p and log I."""

    def __post_init__(self) -> None:
        if not isinstance(self.likelihood, Likelihood):
            raise ObjectiveError(
                f"{type(self).__name__} needs a likelihood's density, and {self.likelihood!r} has "
                "none. Give one such as pw.losses.Gaussian() or pw.losses.Categorical()."
            )
        if getattr(self.likelihood, "label_smoothing", 0):
            raise ObjectiveError(
                f"{type(self).__name__} scores the density of the label itself, so it would ignore "
                "label_smoothing. Use one or the other."
            )
        name, given = self._order
        order = number(name, given)
        if order <= 1:
            raise ObjectiveError(
                f"{name} must be above 1, not {order:g}. At 1 the loss is the likelihood's own, "
                f"and below 1 it favours outliers. Try {name}=1.2."
            )
        object.__setattr__(self, name, order)

    @property
    def _c(self) -> float:
        return self._order[1] - 1

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        likelihood, c = self.likelihood, self._c
        distribution, observed = likelihood.read(output, target, **learned)
        log_integral = likelihood.log_power_integral(distribution, c)
        if (counted := likelihood.counted(observed)) is not None:
            log_integral = log_integral.where(counted, 0)
        log_density = likelihood.log_densities(distribution, observed)
        costs = self._score(per_row(log_density), per_row(log_integral), c)
        if likelihood.weighted:  # `start` has made sure of one target per row
            return costs * per_row(likelihood.class_weights(observed, costs))
        return costs

    @property
    def divergence_hint(self) -> str:
        if self.is_location_scale or self.predicts_labels:
            return ""
        return (
            f"{self!r} needs the integral of a power of the density, which diverges if the "
            f"density grows a sharp enough pole: bring {self._order[0]} nearer to 1, or bound "
            "its shape. "
        )

    @property
    def can_be_standardised(self) -> bool:
        return self.likelihood.can_be_standardised

    @property
    def resists_outliers(self) -> bool:
        return True

    def rescaled(self, scale: Any) -> "Robust":
        return dataclasses.replace(self, likelihood=self.likelihood.rescaled(scale))  # type: ignore[type-var]

    def check_targets(self, output: Any, target: Tensor) -> None:
        self.likelihood.check_targets(output, target)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        likelihood = self.likelihood
        learned = likelihood.start(output, target)
        likelihood.check_targets(output, target)
        if learned and isinstance(output, Tensor):
            # A noise that starts as wide as the outliers may never learn to leave them out.
            kept = math.ceil(_INLIER_FRACTION * len(target))
            rows = self._log_density(output, target, learned).topk(kept).indices
            learned = likelihood.start(output[rows], target[rows])
        self._check_integral(output, target, learned)
        self._check_gradient(self._log_density(output, target, learned).detach())
        return learned

    def _log_density(self, output: Any, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        read = self.likelihood.read(output, target, **learned)
        return per_row(self.likelihood.log_densities(*read))

    def _check_integral(self, output: Any, target: Tensor, learned: dict[str, Tensor]) -> None:
        """Refuses a likelihood for which a row's I is unknown or infinite."""
        distribution, observed = self.likelihood.read(output, target, **learned)
        kind = type(distribution).__name__
        if self.likelihood.weighted and observed.numel() > len(observed):
            raise ObjectiveError(
                f"{self!r} scores a row's targets jointly, so they cannot each have a class "
                "weight. Weight whole rows instead, with sample_weight."
            )
        try:
            log_integral = self.likelihood.log_power_integral(distribution, self._c)
        except NotImplementedError:
            raise ObjectiveError(
                f"{self!r} needs the integral of a power of the density, and none is known for "
                f"{kind}. Subclass pw.losses.Likelihood and define log_power_integral, or fit "
                "with the likelihood itself."
            ) from None
        if log_integral.isposinf().any():
            raise ObjectiveError(
                f"{self!r} is infinite: this power of the {kind} density has no finite integral. "
                f"Bring {self._order[0]} nearer to 1."
            )

    def _check_gradient(self, log_density: Tensor) -> None:
        """Refuses a start at which every row is so unlikely that its gradient vanishes."""
        vanishes = self._c * log_density.max() < _SMALLEST_EXPONENT
        if vanishes and len(log_density) >= _FEWEST_JUDGED_ROWS:
            typical = -float(log_density.median())
            raise ObjectiveError(
                f"Every example looks like an outlier to {self!r}, so it would learn nothing: a "
                f"typical row's log-density starts at {-typical:.3g}. Standardise the targets, "
                "start from a trained model, or, if rows have many targets, bring "
                f"{self._order[0]} down to about 1 + {1 / typical:.1g}."
            )


def _expm1_in_range(*exponents: Tensor) -> list[Tensor]:
    """expm1 of each exponent, without overflow.

    A row that could overflow is scaled down as a whole, which keeps the direction of its gradient.
    """
    excess = (torch.stack(exponents).detach().amax(0) - _LARGEST_EXPONENT).clamp(min=0)
    # The gradient of expm1 is its result plus 1, which rounds to 0 for an outlier.
    shifted = (exponent - excess for exponent in exponents)
    return [torch.where(x < -1, x.exp() - 1, x.expm1()) for x in shifted]


@dataclass(frozen=True, repr=False)
class BetaRobust(Robust):
    """The density power loss: -(p**c - 1) / c + (I - 1) / (1 + c), with c = beta - 1 > 0."""

    likelihood: Likelihood = field()
    beta: float

    @property
    def _order(self) -> tuple[str, Any]:
        return "beta", self.beta

    def _score(self, log_density: Tensor, log_integral: Tensor, c: float) -> Tensor:
        density_term, integral_term = _expm1_in_range(c * log_density, log_integral)
        return integral_term / (1 + c) - density_term / c

    def unscaled(self, value: float, log_scale: float) -> float:
        most = 1 / self._c - 1 / (1 + self._c)
        return most + (value - most) * math.exp(min(-self._c * log_scale, _LARGEST_FLOAT_EXPONENT))


@dataclass(frozen=True, repr=False)
class GammaRobust(Robust):
    """The gamma loss: -(1 + c) / c * (p**c / I**(c / (1 + c)) - 1), with c = gamma - 1 > 0."""

    likelihood: Likelihood = field()
    gamma: float

    @property
    def _order(self) -> tuple[str, Any]:
        return "gamma", self.gamma

    def _score(self, log_density: Tensor, log_integral: Tensor, c: float) -> Tensor:
        (density_term,) = _expm1_in_range(c * (log_density - log_integral / (1 + c)))
        # Where I diverges the formula is a constant, which would pass for an outlier's loss.
        density_term = density_term.masked_fill(log_integral.isposinf(), -math.inf)
        return -(1 + c) / c * density_term

    def unscaled(self, value: float, log_scale: float) -> float:
        most = (1 + self._c) / self._c
        return most + (value - most) * math.exp(min(-log_scale / most, _LARGEST_FLOAT_EXPONENT))
