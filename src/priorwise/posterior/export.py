"""Ordinary modules at chosen weights, for `torch.export` and for use without priorwise."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.randomness import GeneratorSet, derive_seed
from priorwise.models.noise import own_generators
from priorwise.models.reach import Reach
from priorwise.models.replica import logits_of, refresh, replicate


def plain_copy(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """An ordinary copy of the model at these weights. It shares only the frozen parameters."""
    with torch.inference_mode(False):
        copy = replicate(model, {name: weight.clone() for name, weight in weights.items()})
        refresh(copy, weights)
    for module in copy.modules():
        vars(module).pop("flatten_parameters", None)  # unshared, an RNN may move its weights
    return copy


def seed_copies(copies: Iterable[nn.Module], model: nn.Module, seed: int) -> None:
    """Seeds the generators that each copy holds, which would otherwise all give the same noise."""
    if shared := set(map(id, own_generators(Reach(model)))):
        for draw, copy in enumerate(copies):
            held = [each for each in own_generators(Reach(copy)) if id(each) not in shared]
            GeneratorSet(held).seed(derive_seed(seed, draw))


class Ensemble(nn.Module):
    """A module that runs all its members, and stacks their outputs along a new first axis."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        outputs = []
        for member in self.members:  # each gets a copy of the inputs, in case it works in place
            named = {key: _copied(value) for key, value in kwargs.items()}
            outputs.append(logits_of(member(*map(_copied, args), **named)))
        return torch.stack(outputs)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
