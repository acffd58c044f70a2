"""What a penalty means for particles (Wild et al., 2023).

A KL is a potential, -log prior, and a temperature. An MMD is a force between particles. A formula
in `mu` is a potential alone.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.divergences import MMD
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.divergences.mmd import Repulsion
from priorwise.objective.penalties.penalty import FormulaPenalty, Penalty, Sum

if TYPE_CHECKING:
    pass


class Flow(NamedTuple):
    potential: Penalty
    temperature: float = 0.0
    repulsions: tuple[tuple[float, MMD], ...] = ()


@functools.lru_cache(maxsize=64)  # so that a penalty's sites share one potential
def flow_of(penalty: Penalty) -> Flow:
    potentials, repulsions = [], []
    for weight, term in penalty.terms:
        if isinstance(term, MMD):
            repulsions.append((weight, term))
        elif isinstance(term, Divergence):
            raise ObjectiveError(
                f"{term!r} has no gradient flow that particles can follow without a density for "
                "themselves. Use pw.KL, pw.MMD or their sum, or else family='gaussian'."
            )
        else:
            potentials.append((weight, term))
    potential = Sum(*potentials) if potentials else FormulaPenalty("0")
    return Flow(potential, potential.entropy_weight, tuple(repulsions))


class Force:
    """Adds one MMD's gradient, times `weight`, to the particles' gradients.

    `joined` adds the particles of other processes to this one's.
    """

    def __init__(
        self,
        mmd: MMD,
        sites: Sequence[Site],
        weight: float,
        particles: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        joined: Callable[[Tensor], Tensor],
    ) -> None:
        self._joined = joined
        self._weight, self._sizes = weight, [site.size for site in sites]
        self._particles, self._gradients = (
            [tensors[site.name].view(-1, site.size) for site in sites]
            for tensors in (particles, gradients)
        )
        self._repulsion = Repulsion(mmd, sites, self._particles[0])

    def correct(self) -> None:
        own_particles = torch.cat(self._particles, 1)
        force = self._repulsion(own_particles, self._joined(own_particles))
        for gradient, own in zip(self._gradients, force.split(self._sizes, 1), strict=True):
            gradient.add_(own, alpha=self._weight)


def forces(
    parts: Sequence[Any],
    scale: float,
    particles: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    joined: Callable[[Tensor], Tensor] = lambda own: own,
) -> list[Force]:
    """One kernel for each MMD, over all the parameters that it covers."""
    covered: dict[tuple[float, MMD], list[Site]] = {}
    for part in parts:
        for repulsion in part.repulsions:
            covered.setdefault(repulsion, []).extend(part.sites)
    return [
        Force(mmd, sites, scale * weight, particles, gradients, joined)
        for (weight, mmd), sites in covered.items()
    ]
