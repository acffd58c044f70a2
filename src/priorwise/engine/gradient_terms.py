"""Terms that a step adds to the loss's gradients, before the optimiser takes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.engine.groups import ParameterGroup
from priorwise.objective.block import Site


class GradientTerm(ABC):
    """A part of the gradient that depends on the drawn weights, but is not the batch's loss.

    The optimiser multiplies the gradients by the schedule's `loss_scale`, so a term that should
    count once divides by it.
    """

    @abstractmethod
    def add(self) -> None:
        """Adds the term to the step's gradient buffers."""

    def restart(self) -> None:  # noqa: B027
        """Forgets what it has learned, because the weights have been moved elsewhere."""


class RepulsionTerm(GradientTerm):
    """One MMD's force between particles, times `weight` (Wild et al., 2023).

    `gather` adds the particles of other processes to this one's.
    """

    def __init__(
        self,
        mmd: Any,
        sites: Sequence[Site],
        weight: float,
        particles: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        gather: Callable[[Tensor], Tensor],
    ) -> None:
        self._weight, self._gather = weight, gather
        self._sizes = [site.size for site in sites]
        self._particles = [particles[site.name].view(-1, site.size) for site in sites]
        self._gradients = [gradients[site.name].view(-1, site.size) for site in sites]
        self._force = mmd.repulsion(sites, self._particles[0])

    def add(self) -> None:
        local = torch.cat(self._particles, 1)
        force = self._force(local, self._gather(local))
        for gradient, piece in zip(self._gradients, force.split(self._sizes, 1), strict=True):
            gradient.add_(piece, alpha=self._weight)


def repulsion_terms(
    groups: Sequence[ParameterGroup],
    scale: float,
    particles: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    gather: Callable[[Tensor], Tensor],
) -> list[GradientTerm]:
    """One term for each MMD, over all the parameters that it covers."""
    covered: dict[tuple[float, Any], list[Site]] = {}
    for group in groups:
        for repulsion in group.repulsions:
            covered.setdefault(repulsion, []).extend(group.sites)
    return [
        RepulsionTerm(mmd, sites, scale * weight, particles, gradients, gather)
        for (weight, mmd), sites in covered.items()
    ]
