"""The family of a posterior that is held as draws of itself."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise._util.devices import as_float64
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site, map_positive
from priorwise.objective.covariance import Cholesky, Covariance, DiagonalPlusLowRank
from priorwise.objective.families.correlated import Correlated


@dataclass(frozen=True, repr=False)
class Sampled(Correlated):
    """The even distribution over `extras["draws"]`, which are laid out as (chain, draw, weight).

    A fit that is left to choose its family may return it. `mu`, `sigma` and the correlations are
    those of the nearest Gaussian, which stands in for it as a prior and in compression.
    """

    def block(self, sites: tuple[Site, ...], draws: Tensor, like: Tensor) -> Block:
        """The posterior that has these draws, in the dtype of `like`."""
        sigma, location = torch.std_mean(map_positive(torch.log, draws, sites), (0, 1))
        mu = map_positive(torch.exp, location, sites)
        return Block(self, sites, mu.to(like), sigma.to(like), {"draws": draws.to(like)})

    def start_extras(self, mu: Tensor) -> dict[str, Tensor]:
        raise ObjectiveError("Draws are not trained. For the exact posterior, leave `family` out.")

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        held = self._noise_size(q)  # each is taken once before any is taken twice
        turns = held * math.ceil(draws / held)
        return torch.randperm(turns, generator=generator, device=q.mu.device)[:draws] % held

    def _noise_size(self, q: Block) -> int:
        return q.extras["draws"].shape[:2].numel()

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        return q.extras["draws"].flatten(0, 1)[noise]

    def correlation(self, q: Block) -> Covariance:
        located = map_positive(torch.log, as_float64(q.extras["draws"].flatten(0, 1)), q.sites)
        deviations = located - located.mean(0)
        columns = torch.nn.functional.normalize(deviations, dim=0, eps=1e-300).T
        if q.size >= len(located):
            return DiagonalPlusLowRank(torch.full_like(q.mu, 0.01), (0.99**0.5 * columns).to(q.mu))
        matrix = columns @ columns.T
        matrix.diagonal().fill_(1 + 1e-10)  # a simplex's entries determine each other
        return Cholesky.of(torch.linalg.cholesky(matrix).to(q.mu))

    def mean(self, q: Block) -> Tensor:
        return as_float64(q.extras["draws"]).mean((0, 1)).to(q.mu)

    def std(self, q: Block) -> Tensor:
        return as_float64(q.extras["draws"]).std((0, 1)).to(q.mu)
