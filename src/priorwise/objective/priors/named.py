"""Priors that torch lacks. Each is a distribution, and trains as a formula."""

import functools
from collections.abc import Sequence

import sympy

from priorwise._util.checks import number
from priorwise.calculus import THETA
from priorwise.calculus.rationals import rational
from priorwise.errors import ObjectiveError
from priorwise.objective.priors.base import Density
from priorwise.objective.priors.log_density import LogDensity


def _positive(name: str, value: float) -> sympy.Expr:
    return rational(number(name, value, above=0))


def _call(prior: object, *arguments: sympy.Expr | list[sympy.Expr]) -> str:
    shown = (str([*map(float, a)]) if isinstance(a, list) else f"{float(a):g}" for a in arguments)
    return f"{type(prior).__name__}({', '.join(shown)})"


def _mixture(scales: list[sympy.Expr], weights: list[sympy.Expr]) -> sympy.Expr:
    parts = (
        w / s * sympy.exp(-(THETA**2) / (2 * s**2)) for s, w in zip(scales, weights, strict=True)
    )
    return sympy.log(sympy.Add(*parts) / (sum(weights) * sympy.sqrt(2 * sympy.pi)))


class _Normalised(LogDensity):
    """Its formula has its constant already, so a fit need not integrate it."""

    @functools.cached_property
    def density(self) -> Density:
        return Density(self._given)


class GeneralisedNormal(LogDensity):
    """exp(-abs(theta / scale)**power): Laplace at power 1, and sparser below."""

    def __init__(self, power: float, scale: float = 1.0) -> None:
        p, s = rational(number("power", power, above=0.05, below=100)), _positive("scale", scale)
        super().__init__(-((abs(THETA) / s) ** p), name=_call(self, p, s))


class ScaleMixture(_Normalised):
    """Centred Gaussians with these standard deviations, equally weighted unless told."""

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
        super().__init__(_mixture(sds, shares), name=_call(self, sds, shares))


class SpikeAndSlab(_Normalised):
    """N(0, slab**2) with probability `inclusion`, and otherwise the narrow N(0, spike**2)."""

    def __init__(self, inclusion: float = 0.5, spike: float = 1e-3, slab: float = 1.0) -> None:
        p = rational(number("inclusion", inclusion, above=0, below=1))
        sds = [_positive("spike", spike), _positive("slab", slab)]
        super().__init__(_mixture(sds, [1 - p, p]), name=_call(self, p, *sds))


class Horseshoe(_Normalised):
    """N(0, (scale * c)**2) with c half-Cauchy: a pole at 0, and tails like a Cauchy's."""

    def __init__(self, scale: float = 1.0) -> None:
        s = _positive("scale", scale)
        x = THETA**2 / (2 * s**2)
        density = sympy.exp(x) * sympy.expint(1, x) / (s * sympy.sqrt(2 * sympy.pi**3))
        super().__init__(sympy.log(density), name=_call(self, s))


class Periodic(LogDensity):
    """N(0, scale**2) times exp(strength * cos(2 pi theta / step)), which quantises weights."""

    def __init__(self, step: float, strength: float = 1.0, scale: float = 1.0) -> None:
        h, k, s = map(_positive, ("step", "strength", "scale"), (step, strength, scale))
        wave = k * sympy.cos(2 * sympy.pi * THETA / h)
        super().__init__(wave - THETA**2 / (2 * s**2), name=_call(self, h, k, s))
