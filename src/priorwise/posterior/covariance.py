"""The covariance matrix of some of a posterior's parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block

_MOST_WEIGHTS = 2**14


def joint_covariance(blocks: Sequence[Block], names: Sequence[str]) -> Tensor:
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
    like = blocks[0].mu
    pieces = torch.arange(total, device=like.device).split([sizes[name] for name in names])
    places, matrix = dict(zip(names, pieces, strict=True)), like.new_zeros(total, total)
    centres = like.new_zeros(blocks[0].members or 1, total)
    for q in blocks:
        own = q.split(torch.arange(q.size, device=like.device))
        if chosen := [name for name in own if name in places]:
            source = torch.cat([own[name].flatten() for name in chosen])
            target = torch.cat([places[name] for name in chosen])
            for member in _spread_members(q):
                whole, share = q.family.covariance(member), 1 / (q.members or 1)
                factor = whole.factor[source]
                matrix[target[:, None], target] += share * factor @ factor.T
                matrix[target, target] += share * whole.diagonal[source]
            if q.members:
                locations = q.location if q.family.marginal.is_gaussian else q.mu
                centres[:, target] = locations[:, source]
    centres -= centres.mean(0)
    return matrix + centres.T @ centres / len(centres)


def _spread_members(q: Block) -> list[Block]:
    if not q.family.marginal.has_scale:
        return []
    return [q] if q.members is None else [q.member(index) for index in range(q.members)]
