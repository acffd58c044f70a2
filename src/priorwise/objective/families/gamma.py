"""The Gamma family, whose noise changes shape with its scale."""

from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.objective.block import Block
from priorwise.objective.covariance import Covariance, DiagonalPlusLowRank
from priorwise.objective.families.base import Family, paired
from priorwise.objective.families.mean_field import EDGE

_NUDGE = 1e-5
_SMALLEST_DRAW = 1e-30


@dataclass(frozen=True, repr=False)
class Gamma(Family):
    """theta = mu * z, with z Gamma of mean 1 and sd `sigma`: for positive parameters."""

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("gamma")

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        rows = (draws + 1) // 2 if antithetic else draws
        level = q.mu.new_empty(rows, len(q.mu)).uniform_(EDGE, 1 - EDGE, generator=generator)
        return paired(level, 1 - level, draws) if antithetic else level

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        sigma = q.sigma.detach()
        z = _quantile(noise, sigma, 0.0)
        if q.sigma.requires_grad:  # no library differentiates the quantile in the shape
            slope = (_quantile(noise, sigma, _NUDGE) - _quantile(noise, sigma, -_NUDGE)) / (
                2 * _NUDGE
            )
            return q.mu * (z.to(sigma) + slope.to(sigma) * (q.sigma / sigma - 1))
        return q.mu * z.to(sigma)

    def covariance(self, q: Block) -> Covariance:
        return DiagonalPlusLowRank(self.std(q) ** 2, q.mu.new_zeros(len(q.mu), 0))

    def std(self, q: Block) -> Tensor:
        return q.mu * q.sigma


def _quantile(level: Tensor, sigma: Tensor, nudge: float) -> Tensor:
    from scipy.special import gammaincinv

    shape = (sigma.cpu().double().numpy() * (1 + nudge)) ** -2
    z = gammaincinv(shape, level.cpu().double().numpy()) / shape
    return torch.from_numpy(z).clamp(min=_SMALLEST_DRAW)
