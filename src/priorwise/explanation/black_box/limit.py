"""The log-prior that a black box tends to as its scale tends to 0."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.explanation.black_box import points
from priorwise.explanation.black_box.commutation import entropy_of
from priorwise.explanation.black_box.probe import Probe
from priorwise.explanation.black_box.shape import is_integrable
from priorwise.quadrature import expectation, features

_ANY_WEIGHT = 0.3719


@dataclass(frozen=True)
class Limit:
    """-(r(theta, sigma) / temperature + entropy), at a `sigma` that stands for 0."""

    probe: Probe
    family: calculus.Family
    sigma: float
    temperature: float

    def __call__(self, theta: Tensor) -> Tensor:
        at = theta.detach().cpu().double()
        with torch.no_grad():
            value = self._at(at).to(theta)
            if not theta.requires_grad:
                return value
            # The user's code need not be differentiable.
            step = self.probe.precision ** (1 / 3) * (
                at.abs() + 0.1 * (not self.family.multiplicative)
            )
            slope = (self._at(at + step) - self._at(at - step)) / (2 * step)
        return value + (theta - theta.detach()) * slope.to(theta)

    def _scale(self, theta: Tensor) -> Tensor:
        """It grows with the weight, so that adding it to the weight still changes something."""
        return self.sigma * (theta.abs() * (not self.family.multiplicative)).clamp(min=1)

    def _at(self, theta: Tensor) -> Tensor:
        scale = self._scale(theta)
        if not self.sigma:
            return self._negated(theta, scale)
        return self._negated(theta, scale) - self._drift * (scale / self.sigma).log()

    @functools.cached_property
    def _drift(self) -> float:
        """The slope in log(sigma), which is 0 unless the temperature is not the function's own."""
        sigma = self.sigma * torch.tensor([1.0, 10.0], dtype=torch.float64)
        change = self._negated(torch.full_like(sigma, _ANY_WEIGHT), sigma).diff()
        return float(change.nan_to_num(0, 0, 0)) / math.log(10)

    def is_proper(self) -> bool | None:
        """Judged on weights at which the scale is still small."""
        return is_integrable(self, self.family.multiplicative, 1 / max(self.sigma, 1e-14))

    def _negated(self, mu: Tensor, sigma: Tensor) -> Tensor:
        return -self.probe(mu, sigma) / self.temperature - entropy_of(self.family)(mu, sigma)

    def error(self, theta: Tensor) -> Tensor:
        return self.probe.error(theta, self._scale(theta)) / self.temperature

    def has_settled(self) -> bool:
        """Whether a smaller scale would give the same function, up to a constant."""
        theta = points.ordinary(self.family, 64)[0]
        coarser = replace(self, sigma=3 * self.sigma)
        now, change = self(theta), self(theta) - coarser(theta)
        spread = (now - now.nanmedian()).abs().nanmedian()
        drift = (change - change.nanmedian()).abs().nanmedian()
        error = self.error(theta).nanmedian()
        if not (drift <= 1e-4 * spread + 3 * error and error < 1e-3 * (spread + 1)):
            return False
        # A peak that keeps its area as it narrows is a point mass, which no function has.
        places = torch.tensor(features(self, {}), dtype=torch.float64)[:, None]
        theta = places + self._scale(places) * torch.tensor([-1.1, 0.1, 0.9])
        change = (self(theta) - coarser(theta) - change.nanmedian()).abs()
        return not (change > 0.01 / self.sigma**0.5 + 1e-4 * self(theta).abs()).any()

    def gives_the_penalty_back(self) -> bool:
        mu, sigma = points.ordinary(self.family, 8 if self.probe.is_slow else 48)
        wanted = self._negated(mu, sigma)
        found = expectation(self, {}, mu, sigma, self.family, precision=30 * self.probe.precision)
        gap = (found - wanted)[found.isfinite()]
        allowed = 1e-3 * (1 + wanted.abs()[found.isfinite()])
        return len(gap) > len(mu) / 2 and bool((gap.abs() < allowed).all())


def limits(probe: Probe, family: calculus.Family, temperature: float) -> Iterator[Limit]:
    """The smallest scale is best, unless the user's code loses its digits there."""
    lowest = points.scale_range(family)[0] / 101
    for sigma in (1e-12, 1e-8, 1e-6, 1e-4, 1e-3):
        if sigma > lowest and (limit := Limit(probe, family, sigma, temperature)).has_settled():
            yield limit
