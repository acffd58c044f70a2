"""The contract of a family."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.covariance import Covariance, DiagonalPlusLowRank
from priorwise.objective.settings import short_repr


@dataclass(frozen=True, repr=False, kw_only=True)
class Family(ABC):
    """Distributions over a block of weights, each weight with its own `mu` and `sigma`.

    `sigma` fixes every scale; `min_sigma` and `max_sigma` bound the learned ones.
    """

    sigma: float | None = None
    min_sigma: float | None = None
    max_sigma: float | None = None
    # Where its formulas are accurate. The default's squares and their inverses fit float32.
    sigma_range: ClassVar[tuple[float, float]] = (1e-12, 1e10)
    # Whether the weights are independent, and a formula gives each one's draw.
    is_mean_field: ClassVar[bool] = False
    # Whether all the parameters that share the family form one correlated block.
    is_joint: ClassVar[bool] = False
    # Whether draws are exactly normal, so that a sampler may bypass `draw`. Never inherited.
    is_gaussian: ClassVar[bool] = False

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
        return self.sigma or self.min_sigma, self.sigma or self.max_sigma

    @property
    @abstractmethod
    def marginal(self) -> calculus.Family:
        """One weight's distribution, as the calculus knows it."""

    @abstractmethod
    def noise(
        self, q: Block, draws: int, generator: torch.Generator | None, antithetic: bool
    ) -> Tensor:
        """Standard noise, one row per draw. Antithetic rows 2k and 2k + 1 mirror each other."""

    @abstractmethod
    def draw(self, q: Block, noise: Tensor) -> Tensor:
        """The weights for each row of noise, differentiable in the parameters of `q`."""

    def at(self, site: Site | None) -> "Family":
        """The family of one parameter's weights, each taken alone."""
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
        """Starting values of any parameters besides `mu` and `sigma`."""
        return {}

    def moved(self, q: Block, log_sigma: Tensor, extras: Mapping[str, Tensor]) -> Block:
        """`q` after these steps, which the optimiser keeps well below 1.

        A family can measure them along axes of its own, in which the search is better behaved.
        """
        moved = {name: value + extras[name] for name, value in q.extras.items()}
        return dataclasses.replace(q, sigma=q.sigma * log_sigma.exp(), extras=moved)

    def steadied(self, slopes: list[Tensor], noise: Tensor) -> list[Tensor]:
        """The penalty's slopes in the steps of `moved`, given noise that cancels the loss's.

        At the optimum the loss's pull on a scale cancels the penalty's, but it comes weighted by
        the squared noise. The same weight on the penalty has mean 1, and cancels that too.
        """
        return slopes

    def dependence(self, q: Block) -> Tensor | float:
        """The entropy of the marginals less that of the whole: 0 for independent weights."""
        return 0.0

    def covariance(self, q: Block) -> Covariance:
        """The covariance of the weights, with logarithms standing in for log-normal ones."""
        variances = q.sigma**2 * float(self.marginal.variance)
        return DiagonalPlusLowRank(variances, q.mu.new_zeros(len(q.mu), 0))

    def mean(self, q: Block) -> Tensor:
        return q.mu

    def std(self, q: Block) -> Tensor:
        return q.sigma * float(self.marginal.variance) ** 0.5

    def __repr__(self) -> str:
        return short_repr(self)


def paired(noise: Tensor, mirrored: Tensor, draws: int) -> Tensor:
    """Each row followed by its mirror image."""
    return torch.stack([noise, mirrored], 1).flatten(0, 1)[:draws]
