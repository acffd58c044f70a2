"""Where the tensors of one parameter's posterior live in the model."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from priorwise.objective.block import Site

_MARK = ":"  # in the names of the tensors that are added beside a parameter


@dataclass(frozen=True, eq=False)
class Slot:
    """The parameter itself holds the location. Its `companions`, of the same shape, are
    registered beside it, so that whatever moves or shards a layer takes them along.

    `owners` has each module that holds the parameter, with its name there. `row` is the slot's
    place in its group, and `stream` picks its noise.
    """

    site: Site
    owners: tuple[tuple[nn.Module, str], ...]
    companions: tuple[str, ...]
    row: int
    stream: int

    @classmethod
    def install(
        cls,
        site: Site,
        owners: list[tuple[nn.Module, str]],
        companions: Mapping[str, nn.Parameter],
        row: int,
        stream: int,
    ) -> "Slot":
        module, role = owners[0]
        for name, parameter in companions.items():
            module.register_parameter(f"{role}{_MARK}{name}", parameter)
        return cls(site, tuple(owners), tuple(companions), row, stream)

    def tensors(self) -> dict[str, Any]:
        """They are looked up each time, since FSDP swaps them."""
        module, role = self.owners[0]
        held = module._parameters
        found = {"location": held[role]}
        for name in self.companions:
            found[name] = held[f"{role}{_MARK}{name}"]
        return found

    @functools.cached_property
    def padding_rows(self) -> list[int]:
        """Embedding rows whose gradient torch hides, and which must therefore get no noise.

        An output layer that is tied to the embedding trains them like any other.
        """
        layers: list = [module for module, _ in self.owners]
        if not all(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in layers):
            return []
        return [layer.padding_idx for layer in layers if layer.padding_idx is not None]


def is_companion(name: str) -> bool:
    return _MARK in name.rpartition(".")[2]


def owners_by_name(model: nn.Module) -> dict[str, list[tuple[nn.Module, str]]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners: dict[str, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for role, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(names[id(parameter)], []).append((module, role))
    return owners


def named_weights(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters` as a running model should find it: the draw, without the companions."""
    for name, _ in type(module).named_parameters(module, *args, **kwargs):
        path, _, role = name.rpartition(".")
        if not is_companion(role):
            yield name, getattr(module.get_submodule(path), role)
