"""The log-prior that a black box tends to as its scale tends to 0."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.explanation.black_box import points
from priorwise.explanation.black_box.probe import Probe
from priorwise.objective.formulas import evaluate
from priorwise.objective.quadrature import expectation, features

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
        value, grown = self._negated(theta, scale), scale != self.sigma
        if grown.any():  # the terms in sigma alone are put back to what they are elsewhere
            scales = torch.cat([scale[grown], scale.new_tensor([self.sigma])])
            alone = self._negated(torch.full_like(scales, _ANY_WEIGHT), scales)
            value[grown] += alone[-1] - alone[:-1]
        return value

    def _negated(self, mu: Tensor, sigma: Tensor) -> Tensor:
        entropy = evaluate(self.family.entropy, {"mu": mu, "sigma": sigma}, mu)
        return -self.probe(mu, sigma) / self.temperature - entropy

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
