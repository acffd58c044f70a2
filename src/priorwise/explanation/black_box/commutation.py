"""The commutation test: the heat-equation test in an integral form that holds for every family.

If r = T * KL, then g = r + T * entropy is a smoothing of one function by the family's noise.
Smoothings commute, so g at scale s smoothed by 2s equals g at 2s smoothed by s. Each point
therefore measures T, and all must agree. As an integral, the test sees a kink wherever it lies,
and it needs no derivative of the user's code.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.formula.deadline import Undecided
from priorwise.explanation.black_box.probe import (
    FLOAT64_EPS,
    Probe,
    ordinary_points,
    points_near_minimum,
    wide_points,
)
from priorwise.formulas import evaluate
from priorwise.quadrature import expectation

_QUADRATURE_ERROR = 1e-8  # of the function's variation around a point
_SAFETY_FACTOR = 30  # by which a difference must exceed its error bound to be certain
_ROUNDED_CONSTANT = 1e-6  # the relative difference that a constant in float32 could cause


@dataclass(frozen=True)
class CommutationResult:
    """The temperature that all points measured, or None and the (mu, sigma) that disagrees most."""

    temperature: float | None
    uncertainty: float
    residual: float
    worst_point: tuple[float, float] = (0.0, 0.0)

    @property
    def is_nonzero(self) -> bool:
        """Whether the temperature is certainly not 0."""
        return abs(self.temperature or 0.0) > _SAFETY_FACTOR * self.uncertainty

    @property
    def is_kl(self) -> bool:
        """Whether the function is a positive multiple of a KL."""
        return self.is_nonzero and (self.temperature or 0.0) > 0

    def rounded_temperature(self) -> float:
        """The temperature, in the fewest digits that the measurement allows."""
        measured = self.temperature or 0.0
        if 3 * self.uncertainty > max(abs(measured - 1), 0.01):
            raise Undecided("rounding error hides whether the temperature is 1")
        tolerance = 3 * self.uncertainty + 1e-7 * measured
        roundings = (float(f"{measured:.{digits}g}") for digits in range(1, 18))
        return next(rounded for rounded in roundings if abs(rounded - measured) <= tolerance)


def commutation_test(
    probe: Probe, family: calculus.Family, also_at: tuple[Tensor, ...] | None = None
) -> CommutationResult:
    """Measures the temperature at many points, and compares the estimates.

    Raises Undecided if their disagreement is too large to pass and too small to refuse. `also_at`
    holds further means and scales.
    """
    count = 40 if probe.is_slow else 900
    point_sets = (
        ordinary_points(family, count),
        wide_points(family, count * 3 // 2),
        points_near_minimum(probe, family, count),
        *([also_at] if also_at else []),
    )
    mu, sigma = map(torch.cat, zip(*point_sets, strict=True))

    # Under a narrow prior, the terms that matter are far below the function's ordinary size.
    size = float(probe(mu, sigma).abs().nanquantile(0.05).nan_to_num(0, 0)) or probe.size
    smoothed = size * smooth_in_both_orders(
        lambda mu, sigma: probe(mu, sigma) / size, mu, sigma, family, probe.precision
    )
    smoothed_entropy = smooth_in_both_orders(entropy_of(family), mu, sigma, family, FLOAT64_EPS)
    entropy_gap = smoothed_entropy.diff()[:, 0]
    estimates = -smoothed.diff()[:, 0] / entropy_gap

    # An error bound for each estimate: from rounding, and from the quadrature.
    near_mu, near_sigma = _neighbours(mu, sigma, 4.0, family)
    values = torch.cat([probe(near_mu, near_sigma), smoothed], 1)
    variation = values.amax(1) - values.amin(1)
    rounding = probe.error(near_mu, near_sigma, size).amax(1)
    rounding = rounding + 4 * probe.precision * smoothed.abs().amax(1)
    bounds = (rounding + _QUADRATURE_ERROR * variation) / entropy_gap.abs()

    valid = estimates.isfinite() & bounds.isfinite()
    # At a large scale, a function that explodes far out can hold mass where no node lies.
    far = probe(*_neighbours(mu, sigma, 80.0, family))[count:].abs().amax(1)
    valid[count:] &= far < 1e20 * (variation[count:] + size)
    if valid.sum() < 20:
        raise Undecided("the function or its expectation is not finite at most points")
    result = _compare(mu[valid], sigma[valid], estimates[valid], bounds[valid], variation[valid])
    if result.temperature is not None and valid[:count].sum() < 0.9 * count:
        raise Undecided("the function or its expectation is not finite at some ordinary points")
    return result


def _compare(
    mu: Tensor, sigma: Tensor, estimates: Tensor, bounds: Tensor, variation: Tensor
) -> CommutationResult:
    """Holds every point's estimate against the median of the most precise ones."""
    most_precise = bounds.argsort()[: max(9, len(bounds) // 16)]
    temperature, uncertainty = estimates[most_precise].median(), bounds[most_precise].median()
    deviation = (estimates - temperature).abs()
    bounds = bounds + uncertainty + _QUADRATURE_ERROR * temperature.abs()
    relative = deviation / (variation + temperature.abs() + bounds + deviation)
    refuting = (deviation > _SAFETY_FACTOR * bounds) & (relative > _ROUNDED_CONSTANT)
    if refuting.sum() >= 3:
        worst = (relative * refuting).argmax()
        worst_point = float(mu[worst]), float(sigma[worst])
        return CommutationResult(None, float(uncertainty), float(relative[worst]), worst_point)
    is_precise = bounds < 1e-3 * (variation + temperature.abs())
    residual = float((relative * is_precise).max())
    if (deviation > 3 * bounds).any():
        raise Undecided(f"the residual of {residual:.0e} may be a small term or a rounded constant")
    return CommutationResult(float(temperature), float(uncertainty), residual)


def entropy_of(family: calculus.Family) -> Callable[[Tensor, Tensor], Tensor]:
    """The family's entropy, as a torch function of mu and sigma."""
    return lambda mu, sigma: evaluate(family.entropy, {"mu": mu, "sigma": sigma}, mu)


def smooth_in_both_orders(
    function: Callable[[Tensor, Tensor], Tensor],
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
    precision: float,
) -> Tensor:
    """The function at sigma smoothed by 2 sigma, and the reverse, as two columns."""

    def smoothed(at: Tensor, by: Tensor) -> Tensor:
        return expectation(
            lambda theta, scale: function(theta, scale),
            {"scale": at},
            mu,
            by,
            family,
            precision=precision,
            strict=True,
        )

    return torch.stack([smoothed(at=sigma, by=2 * sigma), smoothed(at=2 * sigma, by=sigma)], 1)


def _neighbours(
    mu: Tensor, sigma: Tensor, distance: float, family: calculus.Family
) -> tuple[Tensor, Tensor]:
    """Each point and those `distance` sigmas to either side, at both sigma and 2 sigma."""
    step = sigma[:, None] * mu.new_tensor([0.0, -distance, distance] * 2)
    near = mu[:, None] * step.exp() if family.multiplicative else mu[:, None] + step
    return near, sigma[:, None] * mu.new_tensor([1.0] * 3 + [2.0] * 3)
