"""A user's function as the penalty on one weight, whatever shapes and dtypes it works in."""

import contextlib
import itertools
import textwrap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from priorwise import calculus
from priorwise.calculus.signs import Undecided
from priorwise.errors import ObjectiveError
from priorwise.explanation.black_box import points
from priorwise.objective.penalties.arguments import of_mu_and_sigma

SINGLE, DOUBLE = 2.0**-23, 2.0**-52


class Probe:
    """Called with tensors that broadcast, it gives each weight's penalty in float64.

    Raises Undecided for a function that is random, or is not a sum over single weights.
    """

    def __init__(self, function: Callable[..., Any], family: calculus.Family) -> None:
        mu, sigma = points.ordinary(family, 48)
        self._positive = family.multiplicative
        self.function = of_mu_and_sigma(function)
        self._dtype, self._batch = self._layout(mu[:6], sigma[:6])
        alone = self._one_by_one(mu, sigma)
        if not _agree(alone[:4], self._one_by_one(mu[:4], sigma[:4]), 0.0):
            raise Undecided("the function is random; audit its expectation, without the draws")
        self.averaged = self._is_averaged(mu, sigma, alone)
        self._evaluate, self.is_slow = self._one_by_one, True
        for route in (self._elementwise, self._unreduced, self._mapped):
            with contextlib.suppress(Exception):  # anything that the user's code may raise
                if _agree(route(mu, sigma), alone):
                    self._evaluate, self.is_slow = route, False
                    break
        self.size = float(alone[alone.isfinite()].abs().nanmedian().nan_to_num(0)) or 1.0
        shake = (self._jitter(mu, sigma, 1e-4) / (alone.abs() + self.size)).nanmedian()
        self.precision = SINGLE if shake > 1e-12 or self._is_single(mu, sigma) else DOUBLE

    def __call__(self, mu: Tensor, sigma: Tensor | float) -> Tensor:
        mu, scale = torch.broadcast_tensors(mu, torch.as_tensor(sigma, dtype=mu.dtype))
        outside = ~mu.isfinite() | (self._positive & (mu <= 0))
        try:
            values = self._evaluate(mu.masked_fill(outside, 1.0).reshape(-1), scale.reshape(-1))
        except Exception as error:
            raise Undecided(f"the function raised {_short(error)} at some points") from error
        return values.reshape(mu.shape).masked_fill(outside, torch.nan)

    def error(self, mu: Tensor, sigma: Tensor, size: float | None = None) -> Tensor:
        """A bound on the rounding error, measured so that it counts any cancellation inside.

        `size` is that of the terms that it is taken to hold even where its value is small.
        """
        step = 1e-4 if self.precision == SINGLE else 1e-7
        value = self(mu, sigma)
        sensitivity = (self(mu * (1 + step), sigma) - value).abs() / step
        modelled = 4 * self.precision * (value.abs() + sensitivity + (size or self.size))
        return modelled + self._jitter(mu, sigma, step)

    def _jitter(self, mu: Tensor, sigma: Tensor, step: float) -> Tensor:
        factor = 1 + step * torch.arange(-3, 4, dtype=torch.float64)
        values = self(mu[..., None] * factor, sigma[..., None] * (1 + 0.618 * (factor - 1)))
        return values.diff(n=4).abs().amax(-1) / 2

    def arguments(self, mu: Tensor, sigma: Tensor) -> list[Tensor]:
        """Vectors as the function takes them: copies, since it may write to them."""
        return [x.to(self._dtype).reshape(*self._batch, -1).clone() for x in (mu, sigma)]

    def _call(self, mu: Tensor, sigma: Tensor) -> Tensor:
        result = self.function(*self.arguments(mu, sigma))
        return torch.as_tensor(result, dtype=torch.float64, device="cpu").reshape(-1)

    def _is_single(self, mu: Tensor, sigma: Tensor) -> bool:
        result = self.function(*self.arguments(mu, sigma))
        return self._dtype == torch.float32 or getattr(result, "dtype", None) == torch.float32

    def _layout(self, mu: Tensor, sigma: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
        failures = []
        for self._dtype, self._batch in itertools.product(
            (torch.float64, torch.float32), ((), (1,))
        ):
            try:
                counts = [len(self._call(mu[:n], sigma[:n])) for n in (1, len(mu))]
                if counts[0] == 1 and counts[1] in (1, len(mu)):
                    return self._dtype, self._batch
                failures.append(f"it gave {counts[1]} values for {len(mu)} weights")
            except Exception as error:
                failures.append(f"it raised {_short(error)}")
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
        """Compares groups of six weights with the sums of their own values."""
        groups = [x[: len(x) // 6 * 6].reshape(-1, 6) for x in (mu, sigma, alone)]
        together = torch.stack([self._call(m, s).sum() for m, s in zip(*groups[:2], strict=True)])
        apart = groups[2].sum(1)
        kept = apart.isfinite() & together.isfinite()
        for share in (1, 1 / 6):
            gap = together[kept] - share * apart[kept]
            if _agree(together[kept] - gap.median(), share * apart[kept], 1e-5):
                return share != 1
        raise Undecided(
            "the function is not a sum or a mean over single weights; "
            "write it as a formula in mu[i], sigma[i] or norm(mu)"
        )


class _WithoutReductions(TorchFunctionMode):
    """Lets a function that ends in a sum or a mean give its terms instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("sum", "mean"):
            return args[0]
        return func(*args, **(kwargs or {}))


def _short(error: Exception) -> str:
    return f"{type(error).__name__}({textwrap.shorten(str(error), 120)!r})"


def _agree(a: Tensor, b: Tensor, tolerance: float = 1e-5) -> bool:
    size = float(b.abs().nanmedian().nan_to_num(0, 0))
    return torch.allclose(a, b, tolerance, tolerance * size, equal_nan=True)
