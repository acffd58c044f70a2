"""The means, standard deviations and covariances of blocks.

A block may hold several members, which mix evenly. The variance is then the mean of the members'
variances plus the variance of their means.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block
from priorwise.objective.families import Dirac

_MOST_WEIGHTS = 2**14  # in a covariance matrix


def member_means(q: Block) -> Block:
    """An ensemble's block, with each member shrunk to a point at its mean."""
    if not q.family.marginal.has_scale:
        return q
    means = torch.stack([q.family.mean(member) for member in _random_members(q)])
    return Block(Dirac(), q.sites, means, torch.zeros_like(means))


def mean(q: Block) -> Tensor:
    """Each weight's mean, flat."""
    return q.family.mean(q) if q.members is None else member_means(q).mu.mean(0)


def std(q: Block) -> Tensor:
    """Each weight's standard deviation, flat."""
    if q.members is None:
        return q.family.std(q)
    variance = member_means(q).mu.var(0, correction=0)
    for member in _random_members(q):
        variance += q.family.std(member) ** 2 / q.members
    return variance.sqrt()


def covariance(blocks: Sequence[Block], names: Sequence[str]) -> Tensor:
    """The covariance matrix of these parameters, flattened and joined in this order."""
    sizes = _checked_sizes(blocks, names)
    total, like = sum(sizes), blocks[0].mu
    places = dict(zip(names, torch.arange(total, device=like.device).split(sizes), strict=True))
    within = like.new_zeros(total, total)
    centres = like.new_zeros(blocks[0].members or 1, total)
    for q in blocks:
        indices = q.split(torch.arange(q.size, device=like.device))
        chosen = [name for name in indices if name in places]
        if not chosen:
            continue
        source = torch.cat([indices[name].flatten() for name in chosen])
        target = torch.cat([places[name] for name in chosen])
        share = 1 / (q.members or 1)
        for member in _random_members(q):
            whole = q.family.covariance_operator(member)
            within[target[:, None], target] += share * whole.among(source)
        if q.members:
            locations = q.location if q.family.marginal.is_gaussian else q.mu
            centres[:, target] = locations[:, source]
    centres -= centres.mean(0)
    return within + centres.T @ centres / len(centres)


def _checked_sizes(blocks: Sequence[Block], names: Sequence[str]) -> list[int]:
    sizes = {site.name: site.size for q in blocks for site in q.sites}
    if unknown := [name for name in names if name not in sizes]:
        raise ObjectiveError(f"There is no parameter {unknown[0]!r}. See posterior.mean for names.")
    if len(set(names)) < len(names):
        raise ObjectiveError(f"A parameter is named twice in {names}. Name each once.")
    total = sum(sizes[name] for name in names)
    if total > _MOST_WEIGHTS:
        raise ObjectiveError(
            f"That would be a matrix over {total:,} weights, and the limit is {_MOST_WEIGHTS:,}. "
            "Name fewer parameters."
        )
    return [sizes[name] for name in names]


def _random_members(q: Block) -> list[Block]:
    """The block's members, or itself if it is no ensemble. Points have none."""
    if not q.family.marginal.has_scale:
        return []
    return [q] if q.members is None else [q.member(index) for index in range(q.members)]
