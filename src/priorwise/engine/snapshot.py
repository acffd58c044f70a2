"""The members' posteriors at one moment of training."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise._util.trees import to_device
from priorwise.objective.block import Block

LEARNED = "loss:"  # marks the loss's own parameters among the model's


@dataclass(frozen=True)
class Snapshot:
    """`blocks` have an axis for the members, and the loss's own parameters come last.

    `buffers` holds the model's, for each member or once for them all.
    """

    blocks: Sequence[Block]
    buffers: Sequence[Mapping[str, Tensor]]

    def member(self, index: int) -> "Snapshot":
        """A copy of one, which keeps none of the others in memory."""

        def own(tensor: Tensor) -> Tensor:
            return tensor[index : index + 1].clone()

        blocks = [
            Block(
                q.family, q.sites, own(q.mu), own(q.sigma), {n: own(t) for n, t in q.extras.items()}
            )
            for q in self.blocks
        ]
        return Snapshot(blocks, [self.buffers[index % len(self.buffers)]])

    def is_finite(self) -> Tensor:
        """For each member."""
        sums = [
            t.flatten(1).sum(1) for q in self.blocks for t in (q.mu, q.sigma, *q.extras.values())
        ]
        return torch.stack(sums).isfinite().all(0)

    def not_finite(self) -> list[str]:
        return [
            site.name
            for block in self.blocks
            for site, mu, sigma in block.by_site()
            if not (mu.isfinite().all() and sigma.isfinite().all())
        ]

    def differing_buffers(self) -> dict[str, Tensor]:
        """Those that differ between members, such as a batch norm's statistics, stacked."""
        return {
            name: torch.stack([own[name] for own in self.buffers])
            for name, first in self.buffers[0].items()
            if not all(torch.equal(own[name], first) for own in self.buffers[1:])
        }

    def state(self) -> dict[str, Any]:
        blocks = [{"mu": q.mu, "sigma": q.sigma, "extras": dict(q.extras)} for q in self.blocks]
        return {"blocks": blocks, "buffers": [*map(dict, self.buffers)]}

    def restored(self, state: Mapping[str, Any]) -> "Snapshot":
        """A snapshot of the same job, with these values."""
        state = to_device(state, self.blocks[0].mu.device)
        pairs = zip(self.blocks, state["blocks"], strict=True)
        return Snapshot([dataclasses.replace(q, **own) for q, own in pairs], state["buffers"])
