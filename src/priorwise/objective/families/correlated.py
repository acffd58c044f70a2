"""Gaussian families whose weights are correlated."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import count
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Family, Site, antithetic_pairs
from priorwise.objective.covariance import Cholesky, Covariance, DiagonalPlusLowRank
from priorwise.objective.families.mean_field import Gaussian

_COPIES_IN_TRAINING = 20  # of a family's extras: averages, gradients and temporaries
# A product of triangles is computed in bands of rows, each of which skips its zeros.
_FEWEST_ROWS_IN_BAND, _MOST_BANDS = 128, 8


class Correlated(Family):
    """A family that is one multivariate Gaussian over all the parameters that share it.

    `sigma` stays each weight's marginal sd, and the extras set only the correlations. A positive
    parameter takes part through its logarithm.
    """

    is_joint = True

    @property
    def marginal(self) -> calculus.Family:
        return calculus.get_family("gaussian")

    def at(self, site: Site | None) -> Family:
        bounds = {"sigma": self.sigma, "min_sigma": self.min_sigma, "max_sigma": self.max_sigma}
        return Gaussian(**bounds).at(site)

    @abstractmethod
    def correlation(self, q: Block) -> Covariance:
        """The correlation matrix that the extras of `q` stand for."""

    def covariance(self, q: Block) -> Covariance:
        correlation = self.correlation(q)
        return type(correlation)(
            correlation.diagonal * q.sigma**2, correlation.factor * q.sigma[:, None]
        )

    def dependence(self, q: Block) -> Tensor:
        return -self.correlation(q).log_det() / 2

    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        rows = (draws + 1) // 2 if antithetic else draws
        noise = q.mu.new_empty(rows, self._noise_size(q)).normal_(generator=generator)
        return antithetic_pairs(noise, -noise, draws) if antithetic else noise

    @abstractmethod
    def _noise_size(self, q: Block) -> int:
        """How many standard normal numbers one draw takes."""

    def draw(self, q: Block, noise: Tensor) -> Tensor:
        correlation = self.correlation(q)
        shared, independent = noise.tensor_split([correlation.factor.shape[1]], dim=1)
        offset = shared @ correlation.factor.T
        if independent.numel():
            offset = offset + independent * correlation.diagonal.sqrt()
        return q.from_location(q.location + q.sigma * offset)

    @property
    def has_gradients(self) -> bool:
        """Whether `gradients` may stand in for autograd. A subclass must define it again."""
        return "gradients" in vars(type(self))

    def gradients(
        self,
        q: Block,
        noise: Tensor,
        grad_weights: Tensor,
        grad_marginals: Tensor,
        entropy_weight: float,
        steadied: bool,
    ) -> list[Tensor]:
        """The gradients in the steps of `moved`, for a block without positive parameters, of

            sum(grad_weights * draw(q, noise))
            + sum(grad_marginals * log(q.sigma)) + entropy_weight * dependence(q).

        The second line is the penalty's part, which is `steadied` if that is asked for.
        """
        raise NotImplementedError

    def mean(self, q: Block) -> Tensor:
        return torch.cat([part.family.mean(part) for part in q.marginals()])

    def std(self, q: Block) -> Tensor:
        return torch.cat([part.family.std(part) for part in q.marginals()])


@dataclass(frozen=True, repr=False)
class FullCovariance(Correlated):
    """A Gaussian with any covariance.

    Memory grows with the square of the number of weights and a step's time with its cube, so
    `max_weights` limits that number.
    """

    max_weights: int = 4_096
    is_gaussian = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "max_weights", count("max_weights", self.max_weights))
        if any(self.sigma_bounds):
            raise ObjectiveError("A full covariance learns its scales. To bound them, use LowRank.")

    def check(self, sites: Sequence[Site]) -> None:
        size = sum(site.size for site in sites)
        if size > self.max_weights:
            gibibytes = 4 * _COPIES_IN_TRAINING * size**2 / 2**30
            last_layer = sites[-1].name.rpartition(".")[0] or "head"
            raise ObjectiveError(
                f"A full covariance over {size:,} weights needs about {gibibytes:,.1f} GiB of "
                f"memory, and max_weights is {self.max_weights:,}. Use pw.families.LowRank(rank), "
                f"or keep it for the last layer: family={{{last_layer!r}: 'full'}}."
            )

    def start_extras(self, mu: Tensor) -> dict[str, Tensor]:
        return {"cholesky": torch.diag(torch.ones_like(mu))}

    def moved(self, q: Block, log_sigma: Tensor, extras: Mapping[str, Tensor]) -> Block:
        # Multiplying on the right measures steps against the covariance itself, so strong
        # correlations take no longer to find than weak ones.
        step = extras["cholesky"].tril(-1).div_(math.sqrt(q.size))
        step.diagonal().copy_(log_sigma.exp())
        lower = _product_of_lower(self.correlation(q).factor, step)
        growth = lower.norm(dim=1)
        cholesky = lower / growth[:, None]
        return dataclasses.replace(q, sigma=q.sigma * growth, extras={"cholesky": cholesky})

    def steadied(self, grads: list[Tensor], noise: Tensor) -> list[Tensor]:
        root = math.sqrt(noise.shape[1])
        # A rotation on the right changes nothing, so the gradient in the whole matrix is symmetric.
        symmetric = torch.diag(grads[0]) + root * (grads[1] + grads[1].T)
        weighted = symmetric @ noise.T @ noise / len(noise)
        return [weighted.diagonal(), weighted.tril(-1) / root]

    def gradients(
        self,
        q: Block,
        noise: Tensor,
        grad_weights: Tensor,
        grad_marginals: Tensor,
        entropy_weight: float,
        steadied: bool,
    ) -> list[Tensor]:
        lower, root = self.correlation(q).factor, math.sqrt(q.size)
        # The dependence is the sum of the logarithms of the sds, less that of the step's diagonal.
        whole = _weighted_gram(lower, grad_marginals + entropy_weight)
        whole.diagonal().sub_(entropy_weight)
        if steadied:
            diagonal, below = self.steadied([whole.diagonal(), whole.tril(-1) / root], noise)
            whole = torch.diag(diagonal).add_(below, alpha=root)
        whole.addmm_(((grad_weights * q.sigma) @ lower).T, noise)
        return [whole.diagonal().clone(), whole.tril_(-1).div_(root)]

    def _noise_size(self, q: Block) -> int:
        return len(q.mu)

    def correlation(self, q: Block) -> Cholesky:
        rows = q.extras["cholesky"]
        return Cholesky.of(rows / rows.norm(dim=1, keepdim=True))


@dataclass(frozen=True, repr=False)
class LowRank(Correlated):
    """A Gaussian whose covariance is diagonal but for `rank` directions of joint movement."""

    rank: int = 4
    is_gaussian = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rank", count("rank", self.rank))

    def start_extras(self, mu: Tensor) -> dict[str, Tensor]:
        return {"loadings": mu.new_zeros(len(mu), min(self.rank, len(mu)))}

    def _noise_size(self, q: Block) -> int:
        return sum(q.extras["loadings"].shape)

    def correlation(self, q: Block) -> DiagonalPlusLowRank:
        loadings = q.extras["loadings"]
        diagonal = _own_shares(loadings)
        return DiagonalPlusLowRank(diagonal, loadings * diagonal.sqrt()[:, None])

    def gradients(
        self,
        q: Block,
        noise: Tensor,
        grad_weights: Tensor,
        grad_marginals: Tensor,
        entropy_weight: float,
        steadied: bool,
    ) -> list[Tensor]:
        loadings = q.extras["loadings"]
        shares, rank = _own_shares(loadings), loadings.shape[1]
        shared, independent = noise.tensor_split([rank], dim=1)
        # A draw is mu + sigma * sqrt(shares) * offsets.
        offsets = torch.addmm(independent, shared, loadings.T)
        grad_offsets = grad_weights * (q.sigma * shares.sqrt())
        of_loss = (grad_offsets * offsets).sum(0)
        # Twice the dependence is -sum(log(shares)) - log(det(capacitance)).
        capacitance = loadings.T @ loadings
        capacitance.diagonal().add_(1)
        grad_loadings = loadings * ((of_loss - entropy_weight) * shares)[:, None]
        grad_loadings.addmm_(grad_offsets.T, shared, beta=-1)
        grad_loadings.addmm_(loadings, torch.linalg.inv_ex(capacitance)[0], alpha=-entropy_weight)
        return [of_loss + grad_marginals, grad_loadings]


def _own_shares(loadings: Tensor) -> Tensor:
    """The part of each weight's variance that it shares with no other."""
    return ((loadings * loadings).sum(1) + 1).reciprocal()


def _product_of_lower(left: Tensor, right: Tensor) -> Tensor:
    """The product of two lower triangular matrices."""
    return _in_bands(left, lambda start, end: left[start:end, :end] @ right[:end, :end])


def _weighted_gram(lower: Tensor, weights: Tensor) -> Tensor:
    """`lower.T @ diag(weights) @ lower`, of which only the lower triangle is sure to be filled."""
    weighted = lower * weights[:, None]
    return _in_bands(lower, lambda start, end: lower[start:, start:end].T @ weighted[start:, :end])


def _in_bands(like: Tensor, band: Callable[[int, int], Tensor]) -> Tensor:
    """A square matrix whose rows `start:end` begin with `band(start, end)`, and end with zeros."""
    size = len(like)
    rows = max(_FEWEST_ROWS_IN_BAND, math.ceil(size / _MOST_BANDS))
    if size <= rows:
        return band(0, size)
    matrix = torch.zeros_like(like)
    for start in range(0, size, rows):
        matrix[start : start + rows, : start + rows] = band(start, start + rows)
    return matrix
