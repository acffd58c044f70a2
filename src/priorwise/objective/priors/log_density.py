"""`LogDensity`, the torch distribution of any log-density, and the named priors built on it."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from priorwise import calculus
from priorwise._util.checks import number
from priorwise._util.devices import as_float64
from priorwise.calculus import THETA
from priorwise.calculus.formula.algebra import rational
from priorwise.errors import ObjectiveError
from priorwise.objective.priors.prior import LINE, OPAQUE, POSITIVES, Density, FormulaPrior
from priorwise.objective.settings import PickledByArguments
from priorwise.quadrature import features
from priorwise.quadrature.integrand import value_at
from priorwise.quadrature.table import Table

_BATCH = 2**14  # values looked up in the table at once


class LogDensity(PickledByArguments, Distribution):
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
        self.positive, self.name = positive, name
        self.log_density: Any = log_density
        if isinstance(log_density, str | sympy.Expr):
            self._formula = FormulaPrior(log_density, constants, positive=positive)
            self.log_density = self._formula.log_density
        elif not callable(log_density):
            raise ObjectiveError(
                f"{log_density!r} is not a log-density. Give a formula such as '-abs(theta)', or "
                "a torch function of theta."
            )

    @functools.cached_property
    def density(self) -> Density:
        """The normalised log-density, as a prior uses it."""
        if not isinstance(self.log_density, sympy.Expr):
            support = POSITIVES if self.positive else LINE
            return Density(OPAQUE, {}, True, support, self.log_prob)
        density = self._formula.at(None)
        if not density.proper:
            raise _improper(calculus.to_text(self.log_density))
        return density

    @functools.cached_property
    @torch.no_grad()
    def _table(self) -> Table:
        is_formula = isinstance(self.log_density, sympy.Expr)
        if is_formula:
            _ = self.density  # refuses an improper one
        function = functools.partial(value_at, self.log_density, {})
        table = Table(function, features(self.log_density, {}), 0.0 if self.positive else -math.inf)
        if not (is_formula or math.isfinite(table.moment(0))):
            raise _improper("the function")
        return table

    @property
    def support(self) -> constraints.Constraint:
        low, high = self.density.support
        if low == -math.inf:
            return constraints.real if high == math.inf else constraints.less_than(high)
        if high < math.inf:
            return constraints.interval(low, high)
        return constraints.positive if low == 0 else constraints.greater_than(low)

    @property
    def log_normaliser(self) -> float:
        """The logarithm of the integral of exp(log_density)."""
        return self._table.log_normaliser

    def log_prob(self, value: Tensor | float) -> Tensor:
        theta = _floating(value)
        found = (value_at(self.log_density, {}, as_float64(theta)) - self.log_normaliser).to(theta)
        outside = (found.isnan() & ~theta.isnan()) | (self.positive & (theta < 0))
        return found.masked_fill(outside, -math.inf)

    def cdf(self, value: Tensor | float) -> Tensor:
        theta = _floating(value)
        level = _in_batches(self._table.cdf, theta)
        return _with_derivative(level, theta, lambda: self.log_prob(theta).exp())

    def icdf(self, value: Tensor | float) -> Tensor:
        level = _floating(value)
        theta = _in_batches(self._table.icdf, level).where((level >= 0) & (level <= 1), math.nan)
        low, high = self.density.support
        theta = theta.masked_fill(level == 0, low).masked_fill(level == 1, high)
        return _with_derivative(theta, level, lambda: (-self.log_prob(theta)).exp())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _in_batches(
            self._table.icdf, torch.rand(tuple(sample_shape), dtype=torch.float64, device="cpu")
        )

    @property
    def mean(self) -> Tensor:
        return torch.tensor(self._table.moment(1), dtype=torch.float64, device="cpu")

    @property
    def variance(self) -> Tensor:
        mean = self._table.moment(1)
        variance = self._table.moment(2, mean) if math.isfinite(mean) else math.inf
        return torch.tensor(variance, dtype=torch.float64, device="cpu")

    def entropy(self) -> Tensor:
        return torch.tensor(self._table.entropy(), dtype=torch.float64, device="cpu")

    def __repr__(self) -> str:
        formula = isinstance(self.log_density, sympy.Expr)
        shown = repr(calculus.to_text(self.log_density)) if formula else "..."
        return self.name or f"LogDensity({shown})"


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
    """Applies a lookup in the table, which lives on the CPU in float64, to any tensor."""
    batches = x.cpu().double().reshape(-1).contiguous().split(_BATCH)
    return torch.cat([function(batch) for batch in batches]).reshape(x.shape).to(x)


def _with_derivative(result: Tensor, argument: Tensor, derivative: Callable[[], Tensor]) -> Tensor:
    """`result`, made differentiable in `argument` with this elementwise derivative."""
    if not argument.requires_grad:
        return result
    return result + (argument - argument.detach()) * derivative().detach()


class _Normalised(LogDensity):
    """A `LogDensity` whose formula includes its normaliser, so a fit need not integrate it."""

    @functools.cached_property
    def density(self) -> Density:
        return Density(self.log_density)


class GeneralisedNormal(LogDensity):
    """The density exp(-abs(theta / scale)**power): Laplace at power 1, and sparser below."""

    def __init__(self, power: float, scale: float = 1.0) -> None:
        p = rational(number("power", power, above=0.05, below=100))
        s = _positive("scale", scale)
        super().__init__(-((abs(THETA) / s) ** p), name=_call_text(self, p, s))


class ScaleMixture(_Normalised):
    """A mixture of centred Gaussians with the sds `scales`. `weights` are equal by default."""

    def __init__(self, scales: Sequence[float], weights: Sequence[float] | None = None) -> None:
        try:
            sds = [_positive("Each scale", scale) for scale in scales]
            given = [1] * len(sds) if weights is None else weights
            shares = [_positive("Each weight", weight) for weight in given]
        except TypeError:
            sds = shares = []
        if not sds or len(sds) != len(shares):
            raise ObjectiveError(
                "A scale mixture needs a list of scales, and a weight for each or for none, "
                "as in ScaleMixture([1.0, 0.01], [0.25, 0.75])."
            )
        super().__init__(_normal_mixture(sds, shares), name=_call_text(self, sds, shares))


class SpikeAndSlab(_Normalised):
    """N(0, slab**2) with probability `inclusion`, and otherwise the narrow N(0, spike**2)."""

    def __init__(self, inclusion: float = 0.5, spike: float = 1e-3, slab: float = 1.0) -> None:
        p = rational(number("inclusion", inclusion, above=0, below=1))
        sds = [_positive("spike", spike), _positive("slab", slab)]
        super().__init__(_normal_mixture(sds, [1 - p, p]), name=_call_text(self, p, *sds))


class Horseshoe(_Normalised):
    """N(0, (scale * c)**2) with c half-Cauchy: a pole at 0, and tails like a Cauchy's."""

    def __init__(self, scale: float = 1.0) -> None:
        s = _positive("scale", scale)
        x = THETA**2 / (2 * s**2)
        density = sympy.exp(x) * sympy.expint(1, x) / (s * sympy.sqrt(2 * sympy.pi**3))
        super().__init__(sympy.log(density), name=_call_text(self, s))


class Periodic(LogDensity):
    """N(0, scale**2) times exp(strength * cos(2 pi theta / step)), which quantises weights."""

    def __init__(self, step: float, strength: float = 1.0, scale: float = 1.0) -> None:
        h = _positive("step", step)
        k = _positive("strength", strength)
        s = _positive("scale", scale)
        wave = k * sympy.cos(2 * sympy.pi * THETA / h)
        super().__init__(wave - THETA**2 / (2 * s**2), name=_call_text(self, h, k, s))


def _positive(name: str, value: float) -> sympy.Expr:
    """A positive setting as an exact number, for use in a formula."""
    return rational(number(name, value, above=0))


def _call_text(prior: object, *arguments: sympy.Expr | list[sympy.Expr]) -> str:
    """The call that makes a named prior, for its repr."""
    shown = []
    for argument in arguments:
        if isinstance(argument, list):
            shown.append(str([float(entry) for entry in argument]))
        else:
            shown.append(f"{float(argument):g}")
    return f"{type(prior).__name__}({', '.join(shown)})"


def _normal_mixture(scales: list[sympy.Expr], weights: list[sympy.Expr]) -> sympy.Expr:
    """The normalised log-density of a mixture of centred Gaussians."""
    parts = (
        w / s * sympy.exp(-(THETA**2) / (2 * s**2)) for s, w in zip(scales, weights, strict=True)
    )
    return sympy.log(sympy.Add(*parts) / (sum(weights) * sympy.sqrt(2 * sympy.pi)))
