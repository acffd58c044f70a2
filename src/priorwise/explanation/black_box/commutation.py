"""The heat-equation test in integral form, which holds for every family.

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
from priorwise.calculus.signs import Undecided
from priorwise.explanation.black_box import points
from priorwise.explanation.black_box.probe import DOUBLE, Probe
from priorwise.formulas import evaluate
from priorwise.quadrature import expectation

_QUADRATURE_ERROR = 1e-8  # of the variation
_SURELY = 30  # times the error bound
_ROUNDED_CONSTANT = 1e-6  # what a constant in float32 could account for


@dataclass(frozen=True)
class Outcome:
    """`temperature` is None if the points disagree; `where` is then the worst (mu, sigma)."""

    temperature: float | None
    uncertainty: float
    residual: float
    where: tuple[float, float]

    @property
    def is_resolved(self) -> bool:
        """Whether the temperature is surely not 0."""
        return abs(self.temperature or 0.0) > _SURELY * self.uncertainty

    @property
    def is_kl(self) -> bool:
        return self.is_resolved and (self.temperature or 0.0) > 0


def commutation_test(probe: Probe, family: calculus.Family) -> Outcome:
    """Raises Undecided if the disagreement is too large to pass and too small to refuse."""
    count = 40 if probe.is_slow else 900
    usual = points.ordinary(family, count)
    mu, sigma = map(torch.cat, zip(usual, points.wide(family, count * 3 // 2), strict=True))
    low = points.near_minimum(probe, family, count)
    mu, sigma = torch.cat([mu, low[0]]), torch.cat([sigma, low[1]])

    # Under a narrow prior, the terms that matter are far below the function's ordinary size.
    size = float(probe(mu, sigma).abs().nanquantile(0.05).nan_to_num(0, 0)) or probe.size
    orders = size * both_orders(lambda m, s: probe(m, s) / size, mu, sigma, family, probe.precision)
    unit = both_orders(entropy_of(family), mu, sigma, family, DOUBLE).diff()[:, 0]
    near, scales = _around(mu, sigma, 4.0, family)
    values = torch.cat([probe(near, scales), orders], 1)
    variation = values.amax(1) - values.amin(1)
    error = probe.error(near, scales, size).amax(1) + 4 * probe.precision * orders.abs().amax(1)
    readings = -orders.diff()[:, 0] / unit
    bounds = (error + _QUADRATURE_ERROR * variation) / unit.abs()
    valid = readings.isfinite() & bounds.isfinite()
    # At a large scale, a function that explodes far out can hold mass where no node lies.
    far = probe(*_around(mu, sigma, 80.0, family))[count:].abs().amax(1)
    valid[count:] &= far < 1e20 * (variation[count:] + size)
    if valid.sum() < 20:
        raise Undecided("the function or its expectation is not finite at most points")
    mu, sigma, readings, bounds, variation = (
        x[valid] for x in (mu, sigma, readings, bounds, variation)
    )

    sharpest = bounds.argsort()[: max(9, len(bounds) // 16)]
    temperature, uncertainty = readings[sharpest].median(), bounds[sharpest].median()
    miss = (readings - temperature).abs()
    bounds = bounds + uncertainty + _QUADRATURE_ERROR * temperature.abs()
    share = miss / (variation + temperature.abs() + bounds + miss)
    refuting = (miss > _SURELY * bounds) & (share > _ROUNDED_CONSTANT)
    if refuting.sum() >= 3:
        worst = (share * refuting).argmax()
        where = float(mu[worst]), float(sigma[worst])
        return Outcome(None, float(uncertainty), float(share[worst]), where)
    residual = float((share * (bounds < 1e-3 * (variation + temperature.abs()))).max())
    if (miss > 3 * bounds).any():
        raise Undecided(f"the residual of {residual:.0e} may be a small term or a rounded constant")
    if valid[:count].sum() < 0.9 * count:
        raise Undecided("the function or its expectation is not finite at some ordinary points")
    return Outcome(float(temperature), float(uncertainty), residual, (0.0, 0.0))


def entropy_of(family: calculus.Family) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda mu, sigma: evaluate(family.entropy, {"mu": mu, "sigma": sigma}, mu)


def both_orders(
    function: Callable[[Tensor, Tensor], Tensor],
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
    precision: float,
) -> Tensor:
    """The function at sigma smoothed by 2 sigma, and the reverse, as two columns."""

    def smoothed(held: Tensor, by: Tensor) -> Tensor:
        return expectation(
            lambda theta, scale: function(theta, scale),
            {"scale": held},
            mu,
            by,
            family,
            precision=precision,
            strict=True,
        )

    return torch.stack([smoothed(sigma, 2 * sigma), smoothed(2 * sigma, sigma)], 1)


def _around(
    mu: Tensor, sigma: Tensor, reach: float, family: calculus.Family
) -> tuple[Tensor, Tensor]:
    """Each point and its neighbours `reach` scales away, at both of its scales."""
    step = sigma[:, None] * mu.new_tensor([0.0, -reach, reach] * 2)
    near = mu[:, None] * step.exp() if family.multiplicative else mu[:, None] + step
    return near, sigma[:, None] * mu.new_tensor([1.0] * 3 + [2.0] * 3)
