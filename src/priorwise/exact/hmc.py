"""Hamiltonian Monte Carlo and independent jumps, for many chains in step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Chi2

from priorwise.exact.energy import Energy
from priorwise.exact.whitening import Whitening

_DIVERGENT = 1_000.0  # an error in the Hamiltonian, in nats
_DEGREES = 6.0  # of the jumps' Student t, whose tails must cover the distribution's


class Chains(NamedTuple):
    """Each chain's point, and the energy and its gradient there."""

    points: Tensor
    values: Tensor
    gradients: Tensor

    @classmethod
    def at(cls, energy: Energy, points: Tensor) -> "Chains":
        return cls(points, *energy(points))

    def where(self, chosen: Tensor, others: "Chains") -> "Chains":
        return Chains(
            self.points.where(chosen[:, None], others.points),
            self.values.where(chosen, others.values),
            self.gradients.where(chosen[:, None], others.gradients),
        )


class Move(NamedTuple):
    """The chains after a transition, each one's chance of having moved, and which diverged."""

    chains: Chains
    acceptance: Tensor
    diverged: Tensor


def _leap(
    energy: Energy, whitening: Whitening, points: Tensor, momenta: Tensor, step: Tensor
) -> tuple[Chains, Tensor]:
    """Drifts for a step. Returns the chains, and the kick that a whole step gives there."""
    chains = Chains.at(energy, points.addcmul(step, whitening.moves(momenta)))
    return chains, step * whitening.slopes(chains.gradients)


def hamiltonian_move(
    energy: Energy, whitening: Whitening, start: Chains, step: Tensor, steps: int
) -> Move:
    """One Metropolis transition of so many leapfrog steps. `step` is a column, by chain."""
    momenta = whitening.noise(len(step))
    before = start.values + momenta.square().sum(1) / 2
    chains, kick = start, step * whitening.slopes(start.gradients) / 2
    for _ in range(steps):
        momenta = momenta - kick
        chains, kick = _leap(energy, whitening, chains.points, momenta, step)
    error = chains.values + (momenta - kick / 2).square().sum(1) / 2 - before
    return _decided(start, chains, -error)


def _decided(start: Chains, proposed: Chains, log_ratio: Tensor) -> Move:
    acceptance = log_ratio.nan_to_num(-torch.inf).clamp(max=0).exp()
    chains = proposed.where(torch.rand_like(acceptance) < acceptance, start)
    return Move(chains, acceptance, ~(log_ratio > -_DIVERGENT))


def steps_to_turn(
    energy: Energy, whitening: Whitening, start: Chains, step: Tensor, most: int
) -> int:
    """The leapfrog steps after which most chains have begun to come back, as NUTS would find."""
    momenta = whitening.noise(len(step))
    chains, kick = start, step * whitening.slopes(start.gradients) / 2
    travelled, turned = torch.zeros_like(momenta), torch.zeros_like(start.values, dtype=torch.bool)
    for steps in range(1, most):
        momenta = momenta - kick
        travelled += momenta
        chains, kick = _leap(energy, whitening, chains.points, momenta, step)
        turned |= ~((travelled * (momenta - kick / 2)).sum(1) > 0) | chains.values.isinf()
        if turned.sum() >= 0.7 * len(turned):
            return steps
    return most


class Jumps:
    """Metropolis moves to independent draws from a mixture of Student t distributions.

    They cost one evaluation, and are the only moves that cross between peaks.
    """

    def __init__(self, components: Sequence[Whitening], log_weights: Sequence[float]) -> None:
        self._components, like = components, components[0].centre
        weights = like.new_tensor(log_weights).softmax(0)
        self._weights = 0.7 * weights + 0.3 / len(weights)
        self._offsets = self._weights.log() - like.new_tensor([c.log_volume for c in components])
        self._radius = Chi2(like.new_tensor(_DEGREES), validate_args=False)

    def __call__(self, energy: Energy, start: Chains) -> Move:
        count = len(start.values)
        z = self._components[0].noise(count) * math.sqrt(_DEGREES)
        z = z / self._radius.sample((count, 1)).sqrt()
        each = torch.stack([component.points(z) for component in self._components])
        chosen = torch.multinomial(self._weights, count, replacement=True)
        proposed = Chains.at(energy, each[chosen, torch.arange(count, device="cpu")])
        here, there = self._log_density(torch.cat([start.points, proposed.points])).chunk(2)
        return _decided(start, proposed, start.values - proposed.values + here - there)

    def _log_density(self, points: Tensor) -> Tensor:
        squares = torch.stack([c.white(points).square().sum(1) for c in self._components], 1)
        power = (_DEGREES + points.shape[1]) / 2
        return (self._offsets - power * torch.log1p(squares / _DEGREES)).logsumexp(1)
