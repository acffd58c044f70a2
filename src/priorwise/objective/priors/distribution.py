"""A prior given as a torch distribution."""

from torch.distributions import Distribution, Normal

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.priors.base import Density, Prior, normal


class DistributionPrior(Prior):
    def __init__(self, distribution: Distribution) -> None:
        if not isinstance(distribution, Normal):
            raise ObjectiveError(f"Give the log-density of {distribution} as a formula in theta.")
        self.distribution = distribution

    def at(self, site: Site | None) -> Density:
        return normal(self.distribution.loc.detach(), self.distribution.scale.detach())

    def __repr__(self) -> str:
        return repr(self.distribution)
