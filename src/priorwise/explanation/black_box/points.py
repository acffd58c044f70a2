"""Where a black box is tested. The points are the same on every run."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import SIGMA


def _cloud(count: int, seed: int) -> tuple[Tensor, ...]:
    engine = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed)
    return engine.draw(count, dtype=torch.float64).unbind(1)


def scale_range(family: calculus.Family) -> tuple[float, float]:
    """Where sigma sets a shape, as in the Gamma family, formulas lose their digits early."""
    if family.log_density is not None and family.log_density.has(SIGMA):
        return 1e-2, 1.0
    return 1e-10, 2.0 if family.multiplicative else 100.0


def _between(low: float, high: float, unit: Tensor) -> Tensor:
    return low * (high / low) ** unit


def _weights(line: Tensor, family: calculus.Family) -> Tensor:
    return line.asinh().exp() if family.multiplicative else line


def ordinary(family: calculus.Family, count: int) -> tuple[Tensor, Tensor]:
    """Weights and scales of about 1."""
    a, b = _cloud(count, 0)
    return _weights(8 * a - 4, family), _between(0.03, min(2.0, scale_range(family)[1]), b)


def wide(family: calculus.Family, count: int) -> tuple[Tensor, Tensor]:
    """Weights up to 1,000 at every scale, then weights that are as small as their scales."""
    a, b = _cloud(count, 1)
    sigma = _between(*scale_range(family), b**0.6)
    line = torch.where(
        torch.arange(count) < 0.7 * count, 0.1 * (20 * a - 10).sinh(), (6 * a - 3) * sigma
    )
    return _weights(line, family), sigma


def near_minimum(
    penalty: Callable[[Tensor, Tensor], Tensor], mu: Tensor, sigma: Tensor, family: calculus.Family
) -> tuple[Tensor, Tensor]:
    """Points that close in on the least value, which is where a floor such as free bits acts."""
    a, b = _cloud(32, 2)
    trail = []
    for round_ in range(24):
        best = penalty(mu, sigma).nan_to_num(math.inf, math.inf, math.inf).argmin()
        centre, scale, reach = mu[best], sigma[best], 2 * 0.75**round_
        step = reach * (2 * a - 1)
        mu = (
            centre * step.exp()
            if family.multiplicative
            else centre + step * (scale + centre.abs() * (b - 0.5).abs())
        )
        mu = torch.cat([centre[None], mu.clamp(-1e4, 1e4)])
        sigma = torch.cat([scale[None], scale * (reach * (2 * b - 1)).exp()]).clamp(
            *scale_range(family)
        )
        trail.append((mu[:2], sigma[:2]))
    return torch.cat([m for m, _ in trail]), torch.cat([s for _, s in trail])


def line(family: calculus.Family, count: int = 240) -> Tensor:
    """Weights from 1e-3 to 1e3 in size, in order, at no round numbers."""
    unit = torch.linspace(-1, 1.0037, count, dtype=torch.float64)
    return (7 * unit).exp() if family.multiplicative else 0.02 * (11.5 * unit).sinh()
