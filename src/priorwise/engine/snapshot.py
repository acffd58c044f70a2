"""The members' posteriors at one moment of training."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise._util.trees import map_tensors, to_device
from priorwise.objective.block import Block


@dataclass(frozen=True)
class Snapshot:
    """A copy of the posterior of every member.

    `blocks` have an axis for the members, and the loss's parameters come last.
    `buffers` holds the model's, for each member or once for them all.
    """

    blocks: Sequence[Block]
    buffers: Sequence[Mapping[str, Tensor]]

    def member(self, index: int) -> "Snapshot":
        """A copy of one, which keeps none of the others in memory."""

        def cut(tensor: Tensor) -> Tensor:
            return tensor[index : index + 1].clone()

        blocks = [
            Block(q.family, q.sites, cut(q.mu), cut(q.sigma), map_tensors(cut, dict(q.extras)))
            for q in self.blocks
        ]
        return Snapshot(blocks, [self.buffers[index % len(self.buffers)]])

    def is_finite(self) -> Tensor:
        """Whether all of a member's numbers are finite, for each member."""
        sums = [
            t.flatten(1).sum(1) for q in self.blocks for t in (q.mu, q.sigma, *q.extras.values())
        ]
        return torch.stack(sums).isfinite().all(0)

    def not_finite(self) -> list[str]:
        """The names of the parameters that hold a NaN or an infinity."""
        return [
            site.name
            for block in self.blocks
            for site, mu, sigma in block.by_site()
            if not (mu.isfinite().all() and sigma.isfinite().all())
        ]

    def differing_buffers(self) -> dict[str, Tensor]:
        """The dense buffers that differ between members, as a batch norm's do, stacked."""
        return {
            name: torch.stack([each[name] for each in self.buffers])
            for name, first in self.buffers[0].items()
            if first.layout == torch.strided
            and not all(torch.equal(each[name], first) for each in self.buffers[1:])
        }

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        blocks = [{"mu": q.mu, "sigma": q.sigma, "extras": dict(q.extras)} for q in self.blocks]
        return {"blocks": blocks, "buffers": [*map(dict, self.buffers)]}

    def restored(self, state: Mapping[str, Any]) -> "Snapshot":
        """A snapshot of the same job, with these values."""
        state = to_device(state, self.blocks[0].mu.device)
        pairs = zip(self.blocks, state["blocks"], strict=True)
        return Snapshot([dataclasses.replace(q, **each) for q, each in pairs], state["buffers"])
