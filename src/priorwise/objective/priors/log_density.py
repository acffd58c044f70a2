"""A torch distribution made from a log-density that need not be normalised."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.objective.priors.base import LINE, OPAQUE, POSITIVES, Density
from priorwise.objective.priors.formula import FormulaPrior
from priorwise.quadrature import features
from priorwise.quadrature.integrand import value_at
from priorwise.quadrature.table import Table

_BATCH = 2**14


class LogDensity(Distribution):
    """The distribution proportional to exp(log_density), on the line or the positive numbers.

    `log_density` is a formula in `theta`, or an elementwise torch function with a finite
    integral. Probabilities, quantiles and moments come from adaptive quadrature, to about 1e-9.
    Samples and moments are float64, and a moment that does not exist is infinite or NaN.

    >>> round(float(LogDensity("-abs(theta)").variance), 9)
    2.0
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    has_rsample = True  # there are no parameters to differentiate in

    def __init__(
        self,
        log_density: str | sympy.Expr | Callable[[Tensor], Tensor],
        constants: Mapping[str, float] | None = None,
        *,
        positive: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(validate_args=False)
        self._positive, self._name = positive, name
        self._given: Any = log_density
        if isinstance(log_density, str | sympy.Expr):
            self._formula = FormulaPrior(log_density, constants, positive=positive)
            self._given = self._formula.log_density
        elif not callable(log_density):
            raise ObjectiveError(
                f"{log_density!r} is not a log-density. Give a formula such as '-abs(theta)', or "
                "a torch function of theta."
            )

    @functools.cached_property
    def density(self) -> Density:
        """The normalised log-density, as a prior uses it."""
        if not isinstance(self._given, sympy.Expr):
            support = POSITIVES if self._positive else LINE
            return Density(OPAQUE, {}, True, support, self.log_prob)
        density = self._formula.at(None)
        if not density.proper:
            raise _improper(calculus.to_text(self._given))
        return density

    @functools.cached_property
    @torch.no_grad()
    def _table(self) -> Table:
        is_formula = isinstance(self._given, sympy.Expr)
        if is_formula:
            _ = self.density  # refuses an improper one
        function = functools.partial(value_at, self._given, {})
        table = Table(function, features(self._given, {}), 0.0 if self._positive else -math.inf)
        if not (is_formula or math.isfinite(table.moment(0))):
            raise _improper("the function")
        return table

    @property
    def support(self) -> constraints.Constraint:
        low, high = self.density.support
        if high < math.inf:
            return (
                constraints.less_than(high) if low == -math.inf else constraints.interval(low, high)
            )
        if low == 0:
            return constraints.positive
        return constraints.real if low == -math.inf else constraints.greater_than(low)

    @property
    def log_normaliser(self) -> float:
        """The logarithm of the integral of exp(log_density)."""
        return self._table.log_normaliser

    def log_prob(self, value: Tensor | float) -> Tensor:
        theta = _floating(value)
        found = value_at(self._given, {}, theta.double()) - self.log_normaliser
        outside = (found.isnan() & ~theta.isnan()) | (self._positive & (theta < 0))
        return found.masked_fill(outside, -math.inf).to(theta.dtype)

    def cdf(self, value: Tensor | float) -> Tensor:
        theta = _floating(value)
        level = _in_batches(self._table.cdf, theta)
        return _with_slope(level, theta, lambda: self.log_prob(theta).exp())

    def icdf(self, value: Tensor | float) -> Tensor:
        level = _floating(value)
        theta = _in_batches(self._table.icdf, level).where((level >= 0) & (level <= 1), math.nan)
        low, high = self.density.support
        theta = theta.masked_fill(level == 0, low).masked_fill(level == 1, high)
        return _with_slope(theta, level, lambda: (-self.log_prob(theta)).exp())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _in_batches(self._table.icdf, torch.rand(tuple(sample_shape), dtype=torch.float64))

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self._table.moment(1), dtype=torch.float64)

    @property
    def variance(self) -> Tensor:
        mean = self._table.moment(1)
        spread = self._table.moment(2, mean) if math.isfinite(mean) else math.inf
        return torch.tensor(spread, dtype=torch.float64)

    def entropy(self) -> Tensor:
        return torch.tensor(self._table.entropy(), dtype=torch.float64)

    def __repr__(self) -> str:
        formula = isinstance(self._given, sympy.Expr)
        shown = repr(calculus.to_text(self._given)) if formula else "..."
        return self._name or f"LogDensity({shown})"


def _improper(shown: str) -> ObjectiveError:
    return ObjectiveError(
        f"exp({shown}) has no finite integral, so it is no distribution. "
        "Add a term that falls off, such as -theta**2/2."
    )


def _floating(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    return torch.as_tensor(value, dtype=torch.float64)


@torch.no_grad()
def _in_batches(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    batches = x.cpu().double().reshape(-1).contiguous().split(_BATCH)
    return torch.cat([function(batch) for batch in batches]).reshape(x.shape).to(x)


def _with_slope(result: Tensor, argument: Tensor, slope: Callable[[], Tensor]) -> Tensor:
    if not argument.requires_grad:
        return result
    return result + (argument - argument.detach()) * slope().detach()
