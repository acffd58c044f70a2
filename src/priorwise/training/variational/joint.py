"""A part in any other family, such as a correlated one, drawn by the family's own code."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.objective.block import Block
from priorwise.training.variational import shards
from priorwise.training.variational.graph import Draw
from priorwise.training.variational.group import Group, Source
from priorwise.training.variational.slots import Slot
from priorwise.training.variational.tensors import generator_for


class Joint(Group):
    """`moves` holds how far the family's other parameters are from their starts."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.starts, self.moves = nn.Module(), nn.ParameterDict()
        with torch.no_grad():
            extras = self.family.start_extras(super().block().mu)
        like = self.slots[0].tensors()["location"]
        for name, start in extras.items():
            self.starts.register_buffer(name, start.to(like.dtype))
            self.moves[name] = nn.Parameter(torch.zeros_like(start, dtype=like.dtype))

    def _block(self, tensors: Sequence[Mapping[str, Tensor]], moves: Mapping[str, Any]) -> Block:
        q = self._marginals(self.slots, tensors)
        starts = {name: at_least_float32(start) for name, start in self.starts.named_buffers()}
        moves = {name: at_least_float32(shards.whole(move)) for name, move in moves.items()}
        q = dataclasses.replace(q, extras=starts)
        return self.family.moved(q, torch.zeros_like(q.sigma), moves)

    def block(self) -> Block:
        return self._block([slot.tensors() for slot in self.slots], dict(self.moves))

    def sources(self, slots: Sequence[Slot]) -> Iterable[Source]:
        return [self]

    def draw(self, key: int, factor: float | None) -> Sequence[Tensor]:
        tensors = [{n: shards.whole(t) for n, t in s.tensors().items()} for s in self.slots]
        moves = {name: shards.whole(move) for name, move in self.moves.items()}
        parameters = [*(own[name] for own in tensors for name in self.learned), *moves.values()]

        def backward(gradients: list[Tensor | None]) -> Sequence[Tensor | None]:
            own = [{name: _stand_in(t) for name, t in each.items()} for each in tensors]
            own_moves = {name: _stand_in(move) for name, move in moves.items()}
            with torch.enable_grad():
                pairs = zip(self._weights(own, own_moves, key), gradients, strict=True)
                pulls = [(weight * pull).sum() for weight, pull in pairs if pull is not None]
            leaves = [*(each[name] for each in own for name in self.learned), *own_moves.values()]
            if not pulls:
                return [None] * len(leaves)
            recorded = torch.is_grad_enabled()
            return torch.autograd.grad(pulls, leaves, allow_unused=True, create_graph=recorded)

        return Draw.apply(lambda: self._weights(tensors, moves, key), backward, *parameters)

    def _weights(
        self, tensors: Sequence[Mapping[str, Tensor]], moves: Mapping[str, Tensor], key: int
    ) -> list[Tensor]:
        with no_autocast(self.table.device):
            q = self._block(tensors, moves)
            generator = generator_for(key, self.slots[0].stream, q.mu.device)
            drawn = q.split(self.family.draw(q, self.family.noise(q, 1, generator, False))[0])
        weights = []
        for slot, own in zip(self.slots, tensors, strict=True):
            weights.append(drawn[slot.site.name].to(own["location"].dtype, copy=True))
            for row in slot.padding_rows:
                weights[-1][row] = own["location"][row]
        return weights


def _stand_in(parameter: Tensor) -> Tensor:
    """Keeps the parameter's hooks, DDP's among them, out of an inner backward pass."""
    if torch.is_grad_enabled() and parameter.requires_grad:
        return parameter.view_as(parameter)
    return parameter.detach().requires_grad_()
