"""The prior that could initialise the network."""

from dataclasses import dataclass

import torch
from torch.distributions import Normal

from priorwise._util.checks import number
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.priors.base import Density, Prior, normal
from priorwise.objective.priors.distribution import DistributionPrior
from priorwise.objective.settings import short_repr


@dataclass(frozen=True, repr=False)
class FanIn(Prior):
    """N(0, gain**2 / p) on a weight whose unit has p inputs (Wolinski et al., Eq. 17).

    Biases, embeddings and bare parameters get N(0, 1), and a normalisation layer's scale
    N(1, 0.5**2). `gain` multiplies every sd.
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "gain", number("gain", self.gain, above=0))

    def at(self, site: Site | None) -> Density:
        if site is None:
            raise ObjectiveError(
                "The fan-in prior differs from layer to layer, so it has no value outside a "
                "model. For a layer with p inputs, use torch.distributions.Normal(0, p**-0.5)."
            )
        return normal(site.centre, self.gain * site.spread)

    @property
    def depends_on_fan_in(self) -> bool:
        return True

    def for_fan_in(self, inputs: float) -> Prior:
        scale = torch.tensor(self.gain / inputs**0.5, dtype=torch.float64)
        return DistributionPrior(Normal(0 * scale, scale))

    def __repr__(self) -> str:
        return short_repr(self)
