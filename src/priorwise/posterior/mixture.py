"""Moments and draws of blocks that may hold several members, which mix evenly."""

from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.objective.block import Block
from priorwise.objective.families import Dirac


def member_means(q: Block) -> Block:
    """An ensemble's block, with each member shrunk to its mean."""
    if not q.family.marginal.has_scale:
        return q
    means = torch.stack([q.family.mean(q.member(index)) for index in range(len(q.mu))])
    return Block(Dirac(), q.sites, means, torch.zeros_like(means))


def own_copy(q: Block) -> Block:
    extras = {name: value.clone() for name, value in q.extras.items()}
    return Block(q.family, q.sites, q.mu.clone(), q.sigma.clone(), extras)


def mean(q: Block) -> Tensor:
    return q.family.mean(q) if q.members is None else member_means(q).mu.mean(0)


def std(q: Block) -> Tensor:
    if q.members is None:
        return q.family.std(q)
    variance = member_means(q).mu.var(0, correction=0)
    for index in range(q.members if q.family.marginal.has_scale else 0):
        variance += q.family.std(q.member(index)) ** 2 / q.members
    return variance.sqrt()


def draw_weights(
    blocks: Sequence[Block], owners: Tensor, generator: torch.Generator, antithetic: bool = False
) -> dict[str, Tensor]:
    """One draw for each of `owners`, from that member. A member's own draws can be paired."""
    weights: dict[str, Tensor] = {}
    for q in blocks:
        weights |= q.split(_draw(q, owners, generator, antithetic))
    return weights


def _draw(q: Block, owners: Tensor, generator: torch.Generator, antithetic: bool) -> Tensor:
    if q.members is None:
        return q.family.draw(q, q.family.noise(q, len(owners), generator, antithetic))
    if not q.family.marginal.has_scale:
        return q.mu[owners]
    drawn = q.mu.new_empty(len(owners), q.size)
    for index in owners.unique().tolist():
        own = owners == index
        drawn[own] = _draw(q.member(index), owners[own], generator, antithetic)
    return drawn
