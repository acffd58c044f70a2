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
    total = sum(sizes[name] for name in names)
    if total > _MOST_WEIGHTS:
        raise ObjectiveError(
            f"That would be a matrix over {total:,} weights, and the limit is {_MOST_WEIGHTS:,}. "
            "Name fewer parameters."
        )
    like = blocks[0].mu
    pieces = torch.arange(total, device=like.device).split([sizes[name] for name in names])
    places, matrix = dict(zip(names, pieces, strict=True)), like.new_zeros(total, total)
    for q in blocks:
        own = q.split(torch.arange(len(q.mu), device=like.device))
        if chosen := [name for name in own if name in places]:
            source = torch.cat([own[name].flatten() for name in chosen])
            target = torch.cat([places[name] for name in chosen])
            whole = q.family.covariance(q)
            matrix[target[:, None], target] = whole.factor[source] @ whole.factor[source].T
            matrix[target, target] += whole.diagonal[source]
    return matrix
