"""A family as a density in a standard coordinate t, with panels that resolve it."""

import functools
import math

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.quadrature import landmarks
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.quadrature.rule import lobatto, unresolved_mass

_LARGEST_LOG = 300.0  # a weight's square must fit float64
_NEGLIGIBLE = math.log(2e-13)
_GROWTH = 2.5


class Noise:
    """theta = mu + scale * t, or mu * exp(scale * t) in a scale family."""

    def __init__(self, family: calculus.Family) -> None:
        self.family = family
        self.ends = (float(family.support[0]), float(family.support[1]))

    def scale(self, sigma: Tensor) -> Tensor:
        return sigma

    def log_density(self, t: Tensor, scale: Tensor) -> Tensor:
        """Up to a constant."""
        return evaluate(self.family.log_density, {calculus.Z.name: t}, t)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        if self.family.multiplicative:
            return theta * step.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()
        return theta + step

    def step(self, start: Tensor, end: Tensor) -> Tensor:
        """The inverse of `move`."""
        return (end / start).log() if self.family.multiplicative else end - start

    def edges(self, scale: Tensor) -> Tensor:
        """The panels' edges in t, in one row per weight."""
        return self._edges.to(scale).expand(len(scale), -1)

    @functools.cached_property
    def _edges(self) -> Tensor:
        reach = 8 * _GROWTH ** torch.arange(-1, 60, dtype=torch.float64)
        edges = [reach.new_tensor([0.0, *landmarks(self.family.log_density, calculus.Z)])]
        for side in (reach, -reach):
            matters = self.log_density(side, reach) + reach.log() > _NEGLIGIBLE
            edges.append(side[: int(matters.sum()) + 1])
        found = torch.cat(edges).clamp(*self.ends).unique()
        for _ in range(12):
            t, weights = lobatto(found[:-1], found[1:])
            rough = unresolved_mass(weights * self.log_density(t, reach).exp()) > 2e-9
            found = torch.cat([found, (found[:-1] + found[1:])[rough] / 2]).unique()
        return found


class GammaNoise(Noise):
    """t is log(z) over z's standard deviation, so it is nearly normal for a large shape."""

    def __init__(self, family: calculus.Family) -> None:
        self.family = family
        self.ends = (-math.inf, math.inf)

    def scale(self, sigma: Tensor) -> Tensor:
        return evaluate(self.family.variance**0.5, {"sigma": sigma}, sigma)

    def log_density(self, t: Tensor, scale: Tensor) -> Tensor:
        x = (scale * t).clamp(max=_LARGEST_LOG)
        series = t**2 * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720))))
        return -torch.where(x.abs() < 0.01, series, (x.expm1() - x) / scale**2)

    def edges(self, scale: Tensor) -> Tensor:
        scale, level = scale[:, None], scale.new_tensor([2.5, 5.0, 8.0])
        left = -level * (1 + level * scale / 2)
        right = (-left * scale).log1p() / scale
        shoulder = torch.maximum(scale.new_tensor([-4.0, -24.0]) / scale, left[:, -1:])
        return torch.cat([left, shoulder, torch.zeros_like(scale), right], 1).sort(1).values


def is_gamma(family: calculus.Family) -> bool:
    return family.weight == calculus.MU * calculus.Z


def require_density(family: calculus.Family) -> None:
    if family.log_density is None:
        raise ObjectiveError(
            f"The family {family!r} has no density to integrate against. Define it by its "
            "density, or use a prior whose penalty has a closed form."
        )


@functools.lru_cache(maxsize=64)
def noise_of(family: calculus.Family) -> Noise:
    require_density(family)
    return GammaNoise(family) if is_gamma(family) else Noise(family)
