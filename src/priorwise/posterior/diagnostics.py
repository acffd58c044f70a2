"""Whether Langevin particles have mixed."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_MIXED_BELOW = 1.1
FEWEST_RECORDS = 4


@dataclass(frozen=True)
class Diagnostics:
    """The convergence diagnostics of Langevin particles.

    `rhat` compares, for each weight, the spread between particles with that along each one's path.
    It is the larger of the rank-normalised split R-hat of Vehtari et al. (2021) and the plain
    one, which alone sees a few strays among many. Near 1, every particle has visited what the
    others have. Otherwise they still depend on where they started.
    """

    rhat: dict[str, Tensor]

    @classmethod
    def of(cls, trace: Mapping[str, Tensor]) -> "Diagnostics":
        """The diagnostics of paths by name, each as (particle, record, ...)."""
        return cls({name: _rhat(paths.cpu()) for name, paths in trace.items()})

    @property
    def worst(self) -> tuple[str, float]:
        """The largest R-hat, after the name of the parameter that has it."""
        return max(((name, float(r.max())) for name, r in self.rhat.items()), key=lambda p: p[1])

    @property
    def mixed(self) -> bool:
        """Whether every R-hat is below 1.1."""
        return self.worst[1] < _MIXED_BELOW

    def __str__(self) -> str:
        verdict = "mixed" if self.mixed else "not mixed, so they still depend on their start"
        name, rhat = self.worst
        return f"{verdict}: the largest R-hat is {rhat:.2f}, in {name!r}"


def _rhat(paths: Tensor) -> Tensor:
    """Each weight's R-hat, from paths as (particle, record, ...)."""
    length = paths.shape[1] // 2
    halves = torch.cat([paths[:, :length], paths[:, -length:]])
    pooled = halves.flatten(0, 1)
    distances = (pooled - pooled.median(0).values).abs()  # shows differences in spread
    results = []
    for values in (_normal_scores(pooled), _normal_scores(distances), pooled.double()):
        within, means = torch.var_mean(values.view(halves.shape), dim=1)
        results.append(((length - 1) / length + means.var(0) / within.mean(0)).sqrt())
    return torch.stack(results).nan_to_num(torch.inf).amax(0)


def _normal_scores(values: Tensor) -> Tensor:
    ranks = values.argsort(0).argsort(0)
    return torch.special.ndtri((ranks.double() + 5 / 8) / (len(ranks) + 1 / 4))
