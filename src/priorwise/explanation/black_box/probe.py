"""A user's function as the penalty on one weight, and the fixed points at which it is tested."""

import contextlib
import functools
import itertools
import math
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from priorwise import calculus
from priorwise.calculus import SIGMA
from priorwise.calculus.formula.deadline import Undecided
from priorwise.errors import ObjectiveError
from priorwise.objective.penalties.penalty import of_mu_and_sigma

FLOAT32_EPS, FLOAT64_EPS = 2.0**-23, 2.0**-52
_GROUP = 6  # weights in one call, where a sum is told from a mean


class Probe:
    """A wrapper that gives each weight's penalty in float64, for any tensors that broadcast.

    The function itself may work in float32, want a batch axis, or return a sum or a mean. Raises
    Undecided if it is random, or is not a sum over single weights.

    Attributes:
        averaged: whether the function returns a mean over its weights.
        is_slow: whether it must be called one weight at a time.
        size: the magnitude of its values at ordinary points.
        precision: the machine epsilon of its arithmetic.
    """

    def __init__(self, function: Callable[..., Any], family: calculus.Family) -> None:
        mu, sigma = ordinary_points(family, 48)
        self._positive = family.multiplicative
        self.function = of_mu_and_sigma(function)
        self._dtype, self._batch = self._find_layout(mu[:_GROUP], sigma[:_GROUP])
        alone = self._one_by_one(mu, sigma)
        if not _agree(alone[:4], self._one_by_one(mu[:4], sigma[:4]), 0.0):
            raise Undecided("the function is random; audit its expectation, without the draws")
        self.averaged = self._is_averaged(mu, sigma, alone)
        self._evaluate, self.is_slow = self._one_by_one, True
        for vectorised in (self._elementwise, self._unreduced, self._mapped):
            with contextlib.suppress(Exception):  # anything that the user's code may raise
                if _agree(vectorised(mu, sigma), alone):
                    self._evaluate, self.is_slow = vectorised, False
                    break
        self.size = float(alone[alone.isfinite()].abs().nanmedian().nan_to_num(0)) or 1.0
        noise = (self._rounding_noise(mu, sigma, 1e-4) / (alone.abs() + self.size)).nanmedian()
        is_float32 = noise > 1e-12 or self._uses_float32(mu, sigma)
        self.precision = FLOAT32_EPS if is_float32 else FLOAT64_EPS

    def __call__(self, mu: Tensor, sigma: Tensor | float) -> Tensor:
        mu, scale = torch.broadcast_tensors(mu, torch.as_tensor(sigma, dtype=mu.dtype))
        outside = ~mu.isfinite() | (self._positive & (mu <= 0))
        try:
            values = self._evaluate(mu.masked_fill(outside, 1.0).reshape(-1), scale.reshape(-1))
        except Exception as error:
            raise Undecided(f"the function raised {_summary(error)} at some points") from error
        return values.reshape(mu.shape).masked_fill(outside, torch.nan)

    def error(self, mu: Tensor, sigma: Tensor | float, size: float | None = None) -> Tensor:
        """A bound on the rounding error, measured so that it counts any cancellation inside.

        `size` is the magnitude that its terms are assumed to have even where its value is small.
        """
        sigma = torch.as_tensor(sigma, dtype=mu.dtype)
        step = 1e-4 if self.precision == FLOAT32_EPS else 1e-7
        value = self(mu, sigma)
        sensitivity = (self(mu * (1 + step), sigma) - value).abs() / step
        modelled = 4 * self.precision * (value.abs() + sensitivity + (size or self.size))
        return modelled + self._rounding_noise(mu, sigma, step)

    def _rounding_noise(self, mu: Tensor, sigma: Tensor, step: float) -> Tensor:
        """The fourth difference over close points, which a smooth function owes to rounding."""
        factor = 1 + step * torch.arange(-3, 4, dtype=torch.float64)
        values = self(mu[..., None] * factor, sigma[..., None] * (1 + 0.618 * (factor - 1)))
        return values.diff(n=4).abs().amax(-1) / 2

    def arguments(self, mu: Tensor, sigma: Tensor) -> list[Tensor]:
        """Copies, since the function may write to them, in the dtype and shape that it takes."""
        return [x.to(self._dtype).reshape(*self._batch, -1).clone() for x in (mu, sigma)]

    def _call(self, mu: Tensor, sigma: Tensor) -> Tensor:
        result = self.function(*self.arguments(mu, sigma))
        return torch.as_tensor(result, dtype=torch.float64, device="cpu").reshape(-1)

    def _uses_float32(self, mu: Tensor, sigma: Tensor) -> bool:
        result = self.function(*self.arguments(mu, sigma))
        return self._dtype == torch.float32 or getattr(result, "dtype", None) == torch.float32

    def _find_layout(self, mu: Tensor, sigma: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
        """The first dtype and batch shape in which the function can be called."""
        failures = []
        for layout in itertools.product((torch.float64, torch.float32), ((), (1,))):
            self._dtype, self._batch = layout
            try:
                counts = [len(self._call(mu[:n], sigma[:n])) for n in (1, len(mu))]
                if counts[0] == 1 and counts[1] in (1, len(mu)):
                    return layout
                failures.append(f"it gave {counts[1]} values for {len(mu)} weights")
            except Exception as error:
                failures.append(f"it raised {_summary(error)}")
        raise ObjectiveError(
            f"The penalty cannot be called as r(mu, sigma): {failures[0]}. It must take CPU "
            "tensors of any length, and return a value for each weight, their sum or their mean."
        )

    def _one_by_one(self, mu: Tensor, sigma: Tensor) -> Tensor:
        values = [self._call(*point) for point in zip(mu, sigma, strict=True)]
        return torch.cat([mu[:0], *values])

    def _elementwise(self, mu: Tensor, sigma: Tensor) -> Tensor:
        return self._call(mu, sigma).reshape(mu.shape)

    def _unreduced(self, mu: Tensor, sigma: Tensor) -> Tensor:
        with _WithoutReductions():
            return self._elementwise(mu, sigma)

    def _mapped(self, mu: Tensor, sigma: Tensor) -> Tensor:
        return torch.vmap(self._call)(mu, sigma).reshape(mu.shape) if len(mu) else mu

    def _is_averaged(self, mu: Tensor, sigma: Tensor, alone: Tensor) -> bool:
        """Whether it gives the mean, not the sum, of the values that its weights have `alone`."""
        groups = zip(mu.reshape(-1, _GROUP), sigma.reshape(-1, _GROUP), strict=True)
        together = torch.stack([self._call(*group).sum() for group in groups])
        sums = alone.reshape(-1, _GROUP).sum(1)
        finite = sums.isfinite() & together.isfinite()
        together, sums = together[finite], sums[finite]
        for is_mean, expected in ((False, sums), (True, sums * (1 / _GROUP))):
            constant = (together - expected).median()
            if _agree(together - constant, expected):
                return is_mean
        raise Undecided(
            "the function is not a sum or a mean over single weights; "
            "write it as a formula in mu[i], sigma[i] or norm(mu)"
        )


class _WithoutReductions(TorchFunctionMode):
    """A mode in which sums and means do nothing, so that a function gives its terms instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("sum", "mean"):
            return args[0]
        return func(*args, **(kwargs or {}))


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}({textwrap.shorten(str(error), 120)!r})"


def _agree(a: Tensor, b: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether they are close, relative to each value or to the typical one."""
    size = float(b.abs().nanmedian().nan_to_num(0, 0))
    return torch.allclose(a, b, tolerance, tolerance * size, equal_nan=True)


def scale_range(family: calculus.Family) -> tuple[float, float]:
    """The least and the greatest sigma to test."""
    # Where sigma sets a shape, as in the Gamma family, formulas lose their digits early.
    if family.log_density is not None and family.log_density.has(SIGMA):
        return 1e-2, 1.0
    return 1e-10, 2.0 if family.multiplicative else 100.0


def ordinary_points(family: calculus.Family, count: int) -> tuple[Tensor, Tensor]:
    """Points (mu, sigma) at which both are of the order of 1."""
    u, v = _sobol(count, seed=0)
    highest = min(2.0, scale_range(family)[1])
    return _as_weights(8 * u - 4, family), _log_uniform(0.03, highest, v)


def wide_points(family: calculus.Family, count: int) -> tuple[Tensor, Tensor]:
    """Points at every scale: with mu up to 1,000, and then with mu as small as sigma."""
    u, v = _sobol(count, seed=1)
    sigma = _log_uniform(*scale_range(family), v**0.6)
    large, small = 0.1 * (20 * u - 10).sinh(), (6 * u - 3) * sigma
    mu = torch.where(torch.arange(count) < 0.7 * count, large, small)
    return _as_weights(mu, family), sigma


def points_near_minimum(probe: Probe, family: calculus.Family, count: int) -> tuple[Tensor, Tensor]:
    """Points around the function's minimum, in units of the scale there, and ever closer to it.

    Only there does a narrow prior leave digits for the entropy, or a floor such as free bits act.
    """
    low, high = scale_range(family)
    scales = _log_uniform(low, high, torch.linspace(0, 1, 60, dtype=torch.float64))
    mu, sigma = torch.tensor([1.0, max(low, 1e-3)], dtype=torch.float64)
    for _ in range(2):  # coordinate descent
        mu = _argmin(functools.partial(probe, sigma=sigma), weight_grid(family, 600))
        sigma = _argmin(functools.partial(probe, mu), scales)
    u, v = _sobol(count, seed=2)
    radius = 4 * torch.logspace(-3, 3, count, dtype=torch.float64).clamp(max=1)
    step = radius * (2 * u - 1) * sigma
    near = mu * step.exp() if family.multiplicative else mu + step
    return near, (sigma * (radius * (1.5 * v - 1)).exp()).clamp(low, high)


def weight_grid(family: calculus.Family, count: int = 240) -> Tensor:
    """Weights from 1e-3 to 1e3 in size, in order, and at no round numbers."""
    unit = torch.linspace(-1, 1.0037, count, dtype=torch.float64)
    return (7 * unit).exp() if family.multiplicative else 0.02 * (11.5 * unit).sinh()


def _sobol(count: int, seed: int) -> tuple[Tensor, ...]:
    """The two coordinates of quasi-random points in the unit square."""
    engine = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed)
    return engine.draw(count, dtype=torch.float64).unbind(1)


def _log_uniform(low: float, high: float, unit: Tensor) -> Tensor:
    return low * (high / low) ** unit


def _as_weights(values: Tensor, family: calculus.Family) -> Tensor:
    """Real numbers, mapped to positive ones if the family's weights are multipliers."""
    return values.asinh().exp() if family.multiplicative else values


def _argmin(function: Callable[[Tensor], Tensor], grid: Tensor) -> Tensor:
    """The minimiser on a grid that is refined again and again around its best point."""
    for _ in range(7):
        index = int(function(grid).nan_to_num(math.inf, math.inf, math.inf).argmin())
        best = grid[index]
        low, high = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
        grid = torch.linspace(low, high, 17, dtype=torch.float64)
    return best
