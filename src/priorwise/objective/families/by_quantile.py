"""Mean-field families whose quantile is computed rather than written down. Autograd trains them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block
from priorwise.objective.covariance import Covariance, DiagonalPlusLowRank
from priorwise.objective.families.base import Family, paired
from priorwise.objective.families.mean_field import EDGE
from priorwise.quadrature.table import noise_table

_NUDGE = 1e-5
_SMALLEST_DRAW = 1e-30
_CELLS = 2**15


class _ByQuantile(Family):
    """The noise is each weight's level, uniform between 0 and 1."""

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        rows = (draws + 1) // 2 if antithetic else draws
        level = q.mu.new_empty(rows, len(q.mu)).uniform_(EDGE, 1 - EDGE, generator=generator)
        return paired(level, 1 - level, draws) if antithetic else level


@dataclass(frozen=True, repr=False)
class Gamma(_ByQuantile):
    """theta = mu * z, with z Gamma of mean 1 and sd `sigma`: for positive parameters."""

    sigma_range = (1e-4, 10.0)

    @property
    def marginal(self) -> calculus.Family:
        return _gamma()

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        sigma = q.sigma.detach()
        z = _gamma_quantile(noise, sigma, 0.0).to(sigma)
        if q.sigma.requires_grad:  # no library differentiates the quantile in the shape
            above, below = (_gamma_quantile(noise, sigma, nudge) for nudge in (_NUDGE, -_NUDGE))
            z = z + ((above - below) / (2 * _NUDGE)).to(sigma) * (q.sigma / sigma - 1)
        return q.mu * z

    def covariance(self, q: Block) -> Covariance:
        return DiagonalPlusLowRank(self.std(q) ** 2, q.mu.new_zeros(len(q.mu), 0))

    def std(self, q: Block) -> Tensor:
        return q.mu * q.sigma


def _gamma_quantile(level: Tensor, sigma: Tensor, nudge: float) -> Tensor:
    from scipy.special import gammaincinv

    shape = (sigma.cpu().double().numpy() * (1 + nudge)) ** -2
    z = gammaincinv(shape, level.cpu().double().numpy()) / shape
    return torch.from_numpy(z).clamp(min=_SMALLEST_DRAW)


@dataclass(frozen=True, repr=False)
class FromDensity(_ByQuantile):
    """theta = mu + sigma * z, for a density in `z` that is normalised and centred here.

    >>> FromDensity("max(1 - abs(z), 0)").marginal.variance
    1/6
    """

    density: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.marginal.variance.is_finite:
            raise ObjectiveError(f"{self.density} has no variance. Give it lighter tails.")

    @property
    def marginal(self) -> calculus.Family:
        return _from_density(self.density)

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        levels, places = _cumulative(self.marginal)
        level = noise.cpu().double()
        cell = torch.searchsorted(levels, level.contiguous()).clamp(1, _CELLS)
        share = (level - levels[cell - 1]) / (levels[cell] - levels[cell - 1])
        return q.mu + q.sigma * torch.lerp(places[cell - 1], places[cell], share).to(noise)


_gamma = functools.cache(calculus.gamma)
_from_density = functools.lru_cache(maxsize=32)(calculus.from_density)


@functools.lru_cache(maxsize=32)
def _cumulative(family: calculus.Family) -> tuple[Tensor, Tensor]:
    """The cdf, on a grid that is fine in the centre and reaches 10,000 sds."""
    spread = float(family.variance) ** 0.5
    ends = torch.tensor([float(end) / spread for end in family.support], dtype=torch.float64)
    low, high = ends.clamp(-1e4, 1e4).asinh()
    places = spread * torch.linspace(low, high, _CELLS + 1, dtype=torch.float64).sinh()
    return noise_table(family).cdf(places), places
