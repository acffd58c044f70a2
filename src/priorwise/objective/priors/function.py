"""An improper prior that is known only as code."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from priorwise.objective.block import Site
from priorwise.objective.priors.base import LINE, OPAQUE, POSITIVES, Density, Prior


@dataclass(frozen=True, repr=False)
class FunctionPrior(Prior):
    """exp(log_density(theta)), left unnormalised. `LogDensity` is for one that has an integral."""

    log_density: Callable[[Tensor], Tensor]
    positive: bool = False

    def at(self, site: Site | None) -> Density:
        return Density(OPAQUE, {}, False, POSITIVES if self.positive else LINE, self.log_density)

    def __repr__(self) -> str:
        return "an improper prior"
