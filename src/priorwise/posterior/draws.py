"""Runs the model at draws from a posterior, holding a bounded number of them at a time."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from priorwise.network.batches import Batch
from priorwise.network.members import Finish, Members
from priorwise.network.replica import call
from priorwise.objective.block import Block

_MOST_HELD_WEIGHTS = 2**25
_MOST_HELD_DRAWS = 256


def draw_weights(
    blocks: Sequence[Block], draws: int, generator: torch.Generator, antithetic: bool = False
) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for q in blocks:
        weights |= q.split(q.family.draw(q, q.family.noise(q, draws, generator, antithetic)))
    return weights


class Draws:
    """Every batch meets the same draws, unless they are `fresh` each time.

    With `count` None there is one draw: the model as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Block],
        count: int | None,
        seed: int,
        fresh: bool = False,
    ) -> None:
        self._model, self._blocks, self._count = model, blocks, count
        self._seed, self._fresh = seed % 2**64, fresh
        self._generator = torch.Generator(blocks[0].mu.device).manual_seed(self._seed)
        self._members: Members | None = None
        size = sum(len(q.mu) for q in blocks)
        most = max(2, min(_MOST_HELD_DRAWS, _MOST_HELD_WEIGHTS // size))
        self._rounds = math.ceil((count or 1) / most)
        self._held = math.ceil((count or 1) / self._rounds)
        self._weights: dict[str, Tensor] = {}

    def _next(self) -> dict[str, Tensor]:
        # Mirrored pairs cancel the first-order error of the predictive mean.
        return draw_weights(self._blocks, self._held, self._generator, antithetic=True)

    @torch.no_grad()
    def __call__(self, batch: Batch, finish: Finish) -> Tensor:
        """`finish` of the output at each draw, stacked."""
        if self._count is None:
            return finish(call(self._model, batch), {})[None]
        if not self._fresh:
            self._generator.manual_seed(self._seed)
        results = []
        for _ in range(self._rounds):
            if self._members is None:
                finish(call(self._model, batch.map(Tensor.clone)), {})  # explains a mismatch
                self._weights = {name: value.contiguous() for name, value in self._next().items()}
                self._members = Members(self._model, self._weights)
                self._members.batch_if_faster(batch, finish)
            elif self._rounds > 1 or self._fresh:
                for name, value in self._next().items():
                    self._weights[name].copy_(value)
            results.append(self._members.stack(batch.map(Tensor.clone), finish))
        return torch.cat(results)[: self._count]
