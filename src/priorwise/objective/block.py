"""A block of the posterior: what a penalty is given, and what a fit returns."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from priorwise.objective.families import Family

_MOST_POOLED = 4_096  # weights of one site; beyond it, a copy costs more than the calls it saves


@dataclass(frozen=True)
class Site:
    """One parameter tensor, with the centre and sd that the fan-in prior gives it.

    A `positive` parameter is searched for through its logarithm. `gain` is how much wider than
    usual `spread` is, to suit large targets. A `pretrained` one is only adjusted.
    """

    name: str
    shape: tuple[int, ...]
    centre: float = 0.0
    spread: float = 1.0
    positive: bool = False
    gain: float = 1.0
    pretrained: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Block:
    """The posterior of some weights, flattened and joined in the order of `sites`.

    `mu` and `sigma` have one entry per weight. `extras` holds the family's other parameters.
    In an ensemble's block, which no penalty sees, each has a first axis for the members.
    """

    family: "Family"
    sites: tuple[Site, ...]
    mu: Tensor
    sigma: Tensor
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return self.mu.shape[-1]

    @property
    def members(self) -> int | None:
        return len(self.mu) if self.mu.ndim == 2 else None

    def member(self, index: int) -> "Block":
        extras = {name: value[index] for name, value in self.extras.items()}
        return Block(self.family, self.sites, self.mu[index], self.sigma[index], extras)

    def to(self, dtype: torch.dtype) -> "Block":
        extras = {name: value.to(dtype) for name, value in self.extras.items()}
        return Block(self.family, self.sites, self.mu.to(dtype), self.sigma.to(dtype), extras)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Cuts the last axis of `flat` into the parameters' own names and shapes."""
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
        """`by_site` for some of the sites, but small ones that share a key come flat, as one.

        A key of None is shared with no other.
        """
        pools: dict[Hashable, list[Site]] = {}
        for site in sites:
            shared = key(site) if site.size <= _MOST_POOLED else None
            pools.setdefault(site if shared is None else shared, []).append(site)
        if len(pools) == 1 < len(sites) and tuple(sites) == self.sites:
            yield list(sites), self.mu, self.sigma
            return
        both = self.split(self.mu), self.split(self.sigma)
        for pool in pools.values():
            parts = ([own[site.name] for site in pool] for own in both)
            mu, sigma = (_joined(own) if len(pool) > 1 else own[0] for own in parts)
            yield pool, mu, sigma

    def places(self, sites: Sequence[Site]) -> Tensor:
        """Where the weights of these sites lie in `mu`, in their order."""
        every = self.split(torch.arange(self.size, device=self.mu.device))
        return _joined([every[site.name] for site in sites])

    def marginals(self) -> Iterator["Block"]:
        """Each site as a block of independent weights."""
        for site, mu, sigma in self.by_site():
            yield Block(self.family.at(site), (site,), mu.flatten(), sigma.flatten())

    @property
    def location(self) -> Tensor:
        """`mu`, or its logarithm for a positive parameter."""
        return map_positive(torch.log, self.mu, self.sites)

    def from_location(self, location: Tensor) -> Tensor:
        return map_positive(torch.exp, location, self.sites)


def per_weight(values: Sequence[Tensor | float], sites: Sequence[Site], like: Tensor) -> Tensor:
    """One value or tensor per site, as one number per weight, in the dtype and place of `like`."""
    own = (torch.as_tensor(value, dtype=like.dtype, device=like.device) for value in values)
    return _joined([value.expand(site.shape) for value, site in zip(own, sites, strict=True)])


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def map_positive(
    function: Callable[[Tensor], Tensor], flat: Tensor, sites: Sequence[Site]
) -> Tensor:
    """Applies `function` to the entries, in the last axis, that belong to positive sites."""
    if not any(site.positive for site in sites):
        return flat
    pieces = zip(sites, flat.split([site.size for site in sites], dim=-1), strict=True)
    return torch.cat([function(piece) if site.positive else piece for site, piece in pieces], -1)
