"""All distributions, represented by particles."""

from dataclasses import dataclass

from priorwise._util import checks
from priorwise.objective.families.mean_field import Dirac


@dataclass(frozen=True, repr=False)
class Particles(Dirac):
    """`count` copies of the weights, which follow the objective's Wasserstein gradient flow.

    The penalty picks the method (Wild et al., 2023): none gives a deep ensemble, a KL a Langevin
    ensemble, and a KL plus an MMD a repulsive one.
    """

    count: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "count", checks.count("The number of particles", self.count))

    @property
    def particles(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"Particles({self.count})"
