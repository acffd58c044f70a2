"""The posterior as the objective sees it: a `Block` of weights, of a `Family`, over some `Site`s.

A block holds the numbers, and its family says what distribution they stand for.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise._util.devices import as_float64
from priorwise.errors import ObjectiveError
from priorwise.objective.covariance import Covariance, CovarianceOperator, DiagonalPlusLowRank
from priorwise.objective.settings import PickledByArguments, short_repr

if TYPE_CHECKING:
    from priorwise import calculus

_MOST_POOLED = 4_096  # weights of one site; beyond it, a copy costs more than the calls it saves


@dataclass(frozen=True)
class Site(PickledByArguments):
    """What the objective knows about one parameter tensor of the model.

    `centre` and `spread` are the mean and sd that the fan-in prior gives its weights. A `positive`
    parameter is optimised through its logarithm. A `pretrained` one starts from trained values, and
    is only fine-tuned.
    """

    name: str
    shape: tuple[int, ...]
    centre: float = 0.0
    spread: float = 1.0
    positive: bool = False
    pretrained: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Block(PickledByArguments):
    """The posterior of some parameters, which are flattened and joined in the order of `sites`.

    `mu` and `sigma` have one entry per weight, and `extras` holds the family's other parameters.
    In the block of an ensemble, which no penalty sees, each has a first axis for the members.
    """

    family: "Family"
    sites: tuple[Site, ...]
    mu: Tensor
    sigma: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The number of weights."""
        return self.mu.shape[-1]

    @property
    def members(self) -> int | None:
        """The size of the ensemble, or None for a single posterior."""
        return len(self.mu) if self.mu.ndim == 2 else None

    def member(self, index: int) -> "Block":
        """The posterior of one member of the ensemble."""
        extras = {name: value[index] for name, value in self.extras.items()}
        return Block(self.family, self.sites, self.mu[index], self.sigma[index], extras)

    def to(self, dtype: torch.dtype) -> "Block":
        extras = {name: value.to(dtype) for name, value in self.extras.items()}
        return Block(self.family, self.sites, self.mu.to(dtype), self.sigma.to(dtype), extras)

    def in_float64(self) -> "Block":
        """The block in float64, on the host if its device has no such type."""
        extras = {name: as_float64(value) for name, value in self.extras.items()}
        return Block(self.family, self.sites, as_float64(self.mu), as_float64(self.sigma), extras)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Cuts the last axis of `flat` into one tensor per parameter, by name and in its shape."""
        pieces = flat.split([site.size for site in self.sites], dim=-1)
        return {
            site.name: piece.reshape((*flat.shape[:-1], *site.shape))
            for site, piece in zip(self.sites, pieces, strict=True)
        }

    def by_site(self) -> Iterator[tuple[Site, Tensor, Tensor]]:
        """Each site with its `mu` and `sigma`, in the parameter's shape."""
        mu, sigma = self.split(self.mu), self.split(self.sigma)
        return ((site, mu[site.name], sigma[site.name]) for site in self.sites)

    def pooled(
        self, key: Callable[[Site], Hashable | None], sites: Sequence[Site]
    ) -> Iterator[tuple[list[Site], Tensor, Tensor]]:
        """Like `by_site` for these sites, but small ones with the same key are joined, flat.

        A penalty then makes one call for them all. A site whose key is None stays alone.
        """
        pools: dict[Hashable, list[Site]] = {}
        for site in sites:
            shared = key(site) if site.size <= _MOST_POOLED else None
            pools.setdefault(site if shared is None else shared, []).append(site)
        if len(pools) == 1 and len(sites) > 1 and tuple(sites) == self.sites:
            yield list(sites), self.mu, self.sigma
            return
        mu, sigma = self.split(self.mu), self.split(self.sigma)
        for pool in pools.values():
            names = [site.name for site in pool]
            if len(names) == 1:
                yield pool, mu[names[0]], sigma[names[0]]
            else:
                yield pool, _joined([mu[n] for n in names]), _joined([sigma[n] for n in names])

    def places(self, sites: Sequence[Site]) -> Tensor:
        """The indices in `mu` of the weights of these sites, in their order."""
        indices = self.split(torch.arange(self.size, device=self.mu.device))
        return _joined([indices[site.name] for site in sites])

    def marginals(self) -> Iterator["Block"]:
        """Each site as a block of independent weights."""
        for site, mu, sigma in self.by_site():
            yield Block(self.family.at(site), (site,), mu.flatten(), sigma.flatten())

    @property
    def location(self) -> Tensor:
        """The unconstrained form of `mu`: its logarithm where the parameter is positive."""
        return map_positive(torch.log, self.mu, self.sites)

    def from_location(self, location: Tensor) -> Tensor:
        """Maps values such as `location` back to weights."""
        return map_positive(torch.exp, location, self.sites)


@dataclass(frozen=True, repr=False, kw_only=True)
class Family(PickledByArguments, ABC):
    """The distributions that a posterior may be. Each weight has a location `mu` and scale `sigma`.

    The argument `sigma` fixes every scale, and `min_sigma` and `max_sigma` bound the learned ones.

    To add a family of independent weights whose quantile is a formula, subclass `MeanField` and
    define `marginal`. For any other, subclass this and define `marginal`, `noise` and `draw`.
    One with parameters besides `mu` and `sigma` gives their starting values in `start_extras`.
    """

    sigma: float | None = None
    min_sigma: float | None = None
    max_sigma: float | None = None
    # The scales at which it is accurate. The default's squares and their inverses fit float32.
    sigma_range: ClassVar[tuple[float, float]] = (1e-12, 1e10)
    # Whether the weights are independent, and a formula gives each one's draw.
    is_mean_field: ClassVar[bool] = False
    # Whether all the parameters that share the family form one correlated block.
    is_joint: ClassVar[bool] = False
    # Whether draws are exactly normal, so that a sampler may bypass `draw`. Never inherited.
    is_gaussian: ClassVar[bool] = False
    # Whether its draws belong to the network's linearisation at `mu`, and `mu` trains as a point.
    is_linearised: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_gaussian = vars(cls).get("is_gaussian", False)

    def __post_init__(self) -> None:
        for name in ("sigma", "min_sigma", "max_sigma"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, number(name, getattr(self, name), above=0))
        if self.sigma and (self.min_sigma or self.max_sigma):
            raise ObjectiveError("A fixed sigma needs no bounds. Give sigma, or its bounds.")
        if self.min_sigma and self.max_sigma and self.min_sigma > self.max_sigma:
            raise ObjectiveError("min_sigma is above max_sigma. Swap them.")
        if any(self.sigma_bounds) and not self.marginal.has_scale:
            raise ObjectiveError(f"{type(self).__name__} has no sigma to set. Use Gaussian.")

    @property
    def is_point(self) -> bool:
        """Whether each weight is a single value, as under `Dirac` and in each particle."""
        return self.marginal.is_point

    @property
    def particles(self) -> int | None:
        """The number of particles, or None if the family is not made of them."""
        return None

    @property
    def sigma_bounds(self) -> tuple[float | None, float | None]:
        """The lowest and the highest scale that the user allows. None is no bound."""
        return self.sigma or self.min_sigma, self.sigma or self.max_sigma

    @property
    @abstractmethod
    def marginal(self) -> "calculus.Family":
        """The distribution of one weight, in formulas."""

    @abstractmethod
    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        """Draws standard noise, one row per draw. Antithetic rows 2k and 2k + 1 are a pair."""

    @abstractmethod
    def draw(self, q: Block, noise: Tensor) -> Tensor:
        """The weights for each row of noise, differentiable in the parameters of `q`."""

    def at(self, site: Site | None) -> "Family":
        """The family of one parameter's marginals. `site` is None outside a model."""
        if site and site.positive and self.marginal.has_scale and not self.marginal.multiplicative:
            raise ObjectiveError(
                f"{site.name!r} is positive, but {self!r} draws negative values too. "
                f"Give it a family of its own: family={{{site.name!r}: 'lognormal'}}."
            )
        return self

    def check(self, sites: Sequence[Site]) -> None:
        """Refuses a block that this family cannot hold."""
        return

    def start_extras(self, mu: Tensor) -> dict[str, Tensor]:
        """The starting values of the family's parameters besides `mu` and `sigma`, by name."""
        return {}

    def moved(self, q: Block, log_sigma: Tensor, extras: Mapping[str, Tensor]) -> Block:
        """`q` after an optimiser's step in log(sigma) and in the extras. Steps are well below 1.

        A family may measure steps in local coordinates, in which the problem is better conditioned.
        """
        moved = {name: value + extras[name] for name, value in q.extras.items()}
        return dataclasses.replace(q, sigma=q.sigma * log_sigma.exp(), extras=moved)

    def steadied(self, grads: list[Tensor], noise: Tensor) -> list[Tensor]:
        """Adds a control variate to the penalty's gradients in the steps of `moved`.

        At the optimum the loss's gradient in a scale cancels the penalty's on average, but it comes
        weighted by the squared noise. The same weight on the penalty's has mean 1, so it adds no
        bias, and it makes the two cancel in each draw.
        """
        return grads

    def dependence(self, q: Block) -> Tensor | float:
        """The total correlation: the entropy of the marginals less that of the whole."""
        return 0.0

    def covariance(self, q: Block) -> Covariance:
        """The covariance of the weights, with logarithms standing in for log-normal ones."""
        variances = q.sigma**2 * float(self.marginal.variance)
        return DiagonalPlusLowRank(variances, q.mu.new_zeros(len(q.mu), 0))

    def covariance_operator(self, q: Block) -> CovarianceOperator:
        """`covariance` in any form. Only a family that is trained by gradients needs that one's."""
        return self.covariance(q)

    def independent_scales(self, q: Block) -> Tensor:
        """The `sigma` of independent weights that stand in for `q`, as in compression."""
        return q.sigma

    def mean(self, q: Block) -> Tensor:
        """Each weight's mean."""
        return q.mu

    def std(self, q: Block) -> Tensor:
        """Each weight's standard deviation."""
        return q.sigma * float(self.marginal.variance) ** 0.5

    def __repr__(self) -> str:
        return short_repr(self)


def antithetic_pairs(noise: Tensor, partners: Tensor, draws: int) -> Tensor:
    """The first `draws` rows, where each row of `noise` is followed by its antithetic partner."""
    return torch.stack([noise, partners], 1).flatten(0, 1)[:draws]


def per_weight(values: Sequence[Tensor | float], sites: Sequence[Site], like: Tensor) -> Tensor:
    """Spreads one value or tensor per site over the weights, in the dtype and device of `like`."""
    tensors = (torch.as_tensor(value, dtype=like.dtype, device=like.device) for value in values)
    pairs = zip(tensors, sites, strict=True)
    return _joined([tensor.expand(site.shape) for tensor, site in pairs])


def map_positive(
    function: Callable[[Tensor], Tensor], flat: Tensor, sites: Sequence[Site]
) -> Tensor:
    """Applies `function` to the entries, in the last axis, that belong to positive sites."""
    if not any(site.positive for site in sites):
        return flat
    pieces = zip(sites, flat.split([site.size for site in sites], dim=-1), strict=True)
    return torch.cat([function(piece) if site.positive else piece for site, piece in pieces], -1)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
