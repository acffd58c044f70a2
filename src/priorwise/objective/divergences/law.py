"""A distribution per row, with what quadrature needs to know of it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.quadrature import landmarks
from priorwise.formulas import evaluate
from priorwise.objective.divergences.rule import FAR, Rule, resolve
from priorwise.quadrature.noise import is_gamma, require_density

_TINY = 1e-300


@dataclass(frozen=True)
class Law:
    """The density of x, which is theta, or log(theta) if `logarithmic`. Tensors are columns.

    `centre` and `scale` say roughly where x lies. The support's ends `low` and `high`, and the
    `marks` at which panels are cut, are values of theta.
    """

    log_density: Callable[[Tensor], Tensor]
    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    marks: Tensor
    logarithmic: bool
    slope: Callable[[Tensor], Tensor] | None = None  # of `log_density`, if it is known

    def theta(self, x: Tensor) -> Tensor:
        return x.exp() if self.logarithmic else x

    def covers(self, other: "Law") -> Tensor:
        return (self.low <= other.low) & (self.high >= other.high)

    def on_logs(self) -> "Law":
        """Its part on the positive numbers, as a density of the logarithm."""
        if self.logarithmic:
            return self
        middle = self.centre.maximum(self.scale)
        return dataclasses.replace(
            self,
            log_density=lambda x: self.log_density(x.exp()) + x,
            centre=middle.log(),
            scale=self.scale / middle,
            logarithmic=True,
            slope=lambda x: self.score(x.exp()) * x.exp() + 1,
        )

    def within(self, other: "Law") -> "Law":
        """Cut down to the other's support, and cut at its marks."""
        low, high = self.low.maximum(other.low), self.high.minimum(other.high)
        return dataclasses.replace(self.cut_at(other.marks), low=low, high=high)

    def cut_at(self, marks: Tensor) -> "Law":
        return dataclasses.replace(self, marks=torch.cat([self.marks, marks], 1))

    def rule(self, log_size: Callable[[Tensor], Tensor]) -> Rule:
        """For integrals in x over the support."""
        cuts = torch.cat([self.low, self.high, self.marks], 1)
        if self.logarithmic:
            cuts = cuts.clamp(min=_TINY).log().where(cuts > 0, -FAR).where(cuts < FAR, FAR)
        return resolve(log_size, self.centre, self.scale, cuts)

    def masses(self, rule: Rule) -> Tensor:
        return rule.dx * self.log_density(rule.x).exp()

    def mean(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """E[function(x)], or infinity. It is accurate relative to 1 + E[abs(function)]."""
        rule = self.rule(lambda x: self.log_density(x) + function(x).abs().log1p())
        return rule.integral(self.log_density(rule.x), function(rule.x))

    def score(self, x: Tensor) -> Tensor:
        """The slope of the log-density, itself differentiable."""
        if self.slope:
            return self.slope(x)
        wanted = torch.is_grad_enabled()
        with torch.enable_grad():
            at = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            height = self.log_density(at) + 0 * at
            return torch.autograd.grad(height.sum(), at, create_graph=wanted)[0]


def on_one_line(a: Law, b: Law) -> tuple[Law, Law]:
    return (a.on_logs(), b.on_logs()) if a.logarithmic or b.logarithmic else (a, b)


def standard(family: calculus.Family) -> Law:
    """The family's standard noise, in one row."""
    one = torch.ones(1, 1, dtype=torch.float64)
    return member(dataclasses.replace(family, multiplicative=False), 0 * one, one)


def member(family: calculus.Family, mu: Tensor, sigma: Tensor) -> Law:
    """The family's distribution for columns of `mu` and `sigma`."""
    require_density(family)
    if is_gamma(family):
        return _gamma(mu, evaluate(1 / family.variance, {"sigma": sigma}, sigma))
    centre = mu.log() if family.multiplicative else mu

    def log_density(x: Tensor) -> Tensor:
        z = (x - centre) / sigma
        return evaluate(family.log_density, {calculus.Z.name: z}, x) - sigma.log()

    def theta(z: float) -> Tensor:
        if math.isinf(z):
            return torch.full_like(mu, FAR if z > 0 else 0.0 if family.multiplicative else -FAR)
        return (centre + sigma * z).exp() if family.multiplicative else mu + sigma * z

    low, high = (theta(float(end)) for end in family.support)
    marks = torch.cat([mu[:, :0], *map(theta, _kinks(family))], 1)
    return Law(log_density, centre, sigma, low, high, marks, family.multiplicative)


@functools.lru_cache(maxsize=64)
def _kinks(family: calculus.Family) -> tuple[float, ...]:
    return () if family.smooth else tuple({0.0, *landmarks(family.log_density, calculus.Z)})


def _gamma(mu: Tensor, shape: Tensor) -> Law:
    # The textbook formula cancels to nothing at the shapes, up to 1e12, of a sharp posterior.
    stirling = (shape / (2 * math.pi)).log() / 2 - 1 / (12 * shape) + 1 / (360 * shape**3)
    peak = stirling.where(shape > 100, shape * shape.log() - shape - shape.lgamma())

    def log_density(x: Tensor) -> Tensor:
        step = x - mu.log()
        return peak - shape * (step.expm1() - step)

    ends = torch.zeros_like(mu), torch.full_like(mu, FAR)
    return Law(log_density, mu.log(), shape.rsqrt(), *ends, mu[:, :0], True)
