"""Runs the model at draws from a posterior, holding a bounded number of them at a time."""

import math

import torch
from torch import Tensor

from priorwise.network.batches import Batch
from priorwise.network.members import Finish, Members
from priorwise.network.precision import own_precision
from priorwise.network.replica import call
from priorwise.posterior.contents import Contents
from priorwise.posterior.mixture import draw_weights

_MOST_HELD_WEIGHTS = 2**25
_MOST_KEPT_WEIGHTS = 2**23
_MOST_HELD_DRAWS = 256


class Draws:
    """Every batch meets the same draws, unless they are `fresh` each time.

    Members take turns. With `count` None there is one draw: the model as it is.
    """

    def __init__(self, posterior: Contents, count: int | None, seed: int, fresh: bool = False):
        self._posterior, self._count = posterior, count
        self._seed, self._fresh = seed % 2**64, fresh
        self._generator = torch.Generator(posterior.blocks[0].mu.device).manual_seed(self._seed)
        self._members: Members | None = None
        self._shapes: list = []
        size = sum(q.size for q in posterior.blocks)
        most = max(2, min(_MOST_HELD_DRAWS, _MOST_HELD_WEIGHTS // size))
        self._rounds = math.ceil((count or 1) / most)
        self._held = math.ceil((count or 1) / self._rounds)
        self._weights: dict[str, Tensor] = {}
        self.is_small = size * self._held <= _MOST_KEPT_WEIGHTS

    def _of_round(self, index: int) -> dict[str, Tensor]:
        blocks = self._posterior.blocks
        turns = torch.arange(self._held, device=blocks[0].mu.device) + index * self._held
        owners = turns % (blocks[0].members or 1)
        buffers = {name: each[owners] for name, each in self._posterior.member_buffers.items()}
        # Mirrored pairs cancel the first-order error of the predictive mean.
        return draw_weights(blocks, owners, self._generator, antithetic=True) | buffers

    def __call__(self, batch: Batch, finish: Finish) -> Tensor:
        """`finish` of the output at each draw, stacked."""
        with torch.inference_mode(False), torch.no_grad(), own_precision(self._generator.device):
            return self._run(batch, finish)

    def _run(self, batch: Batch, finish: Finish) -> Tensor:
        model = self._posterior.model
        if self._count is None:
            return finish(call(model, batch), {})[None]
        shapes = [(tensor.shape[1:], tensor.dtype) for _, tensor in batch.named()]
        if shapes != self._shapes:
            finish(call(model, batch.map(Tensor.clone)), {})  # explains a mismatch
            self._shapes = shapes
        if not self._fresh:
            self._generator.manual_seed(self._seed)
        results = []
        for index in range(self._rounds):
            if self._members is None:
                self._weights = {name: w.contiguous() for name, w in self._of_round(0).items()}
                self._members = Members(model, self._weights)
                if not self._posterior.member_buffers:
                    self._members.batch_if_faster(batch, finish)
            elif self._rounds > 1 or self._fresh:
                for name, value in self._of_round(index).items():
                    self._weights[name].copy_(value)
            results.append(self._members.stack(batch.map(Tensor.clone), finish))
        return torch.cat(results)[: self._count]
