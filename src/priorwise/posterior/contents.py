"""Everything that a posterior consists of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from priorwise.objective.block import Block
from priorwise.objective.losses import Loss
from priorwise.posterior.record import Record


@dataclass(frozen=True)
class Contents:
    """`model` gives the architecture, the frozen parameters and the buffers.

    `learned` holds the loss's own parameters. In an ensemble, `member_buffers` holds the buffers
    that differ between members, and `trace` some parameters' paths as (member, record, ...).
    """

    model: nn.Module
    blocks: Sequence[Block]
    loss: Loss
    learned: Mapping[str, Tensor]
    record: Record
    member_buffers: Mapping[str, Tensor] = field(default_factory=dict)
    trace: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def members(self) -> int | None:
        return self.blocks[0].members

    @property
    def has_spread(self) -> bool:
        return any(q.family.marginal.has_scale for q in self.blocks)
