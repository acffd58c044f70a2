"""Where a black box is tested. The points are the same on every run."""

import functools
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
    penalty: Callable[..., Tensor], family: calculus.Family, count: int
) -> tuple[Tensor, Tensor]:
    """Points around the least value, in units of the scale there, and ever closer to it.

    Only there does a narrow prior leave digits for the entropy, or a floor such as free bits act.
    """
    low, high = scale_range(family)
    mu, sigma = torch.tensor([1.0, max(low, 1e-3)], dtype=torch.float64)
    for _ in range(2):
        mu = _least(functools.partial(penalty, sigma=sigma), line(family, 600))
        scales = _between(low, high, torch.linspace(0, 1, 60, dtype=torch.float64))
        sigma = _least(functools.partial(penalty, mu), scales)
    a, b = _cloud(count, 2)
    reach = 4 * torch.logspace(-3, 3, count, dtype=torch.float64).clamp(max=1)
    step = reach * (2 * a - 1) * sigma
    near = mu * step.exp() if family.multiplicative else mu + step
    return near, (sigma * (reach * (1.5 * b - 1)).exp()).clamp(low, high)


def _least(function: Callable[[Tensor], Tensor], grid: Tensor) -> Tensor:
    for _ in range(7):
        best = int(function(grid).nan_to_num(math.inf, math.inf, math.inf).argmin())
        found, ends = grid[best], grid[[max(best - 1, 0), min(best + 1, len(grid) - 1)]]
        grid = torch.linspace(ends[0], ends[1], 17, dtype=torch.float64)
    return found


def line(family: calculus.Family, count: int = 240) -> Tensor:
    """Weights from 1e-3 to 1e3 in size, in order, at no round numbers."""
    unit = torch.linspace(-1, 1.0037, count, dtype=torch.float64)
    return (7 * unit).exp() if family.multiplicative else 0.02 * (11.5 * unit).sinh()
