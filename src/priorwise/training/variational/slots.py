"""Where the tensors of one parameter's posterior live in the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from priorwise.models.inspection.padding import Padding
from priorwise.objective.block import Site

_MARK = ":"  # in the names of the tensors that are added beside a parameter


@dataclass(frozen=True, eq=False)
class Slot:
    """The parameter itself holds the location. Its `companions`, of the same shape, are
    registered beside it, so that whatever moves or shards a layer takes them along.

    `owners` has each module that holds the parameter, with its name there. `row` is the slot's
    place in its group, `stream` picks its noise, and an embedding's `padding_rows` get none.
    """

    site: Site
    owners: tuple[tuple[nn.Module, str], ...]
    stream: int
    padding_rows: tuple[int, ...]
    row: int = 0
    companions: tuple[str, ...] = ()

    def with_companions(self, row: int, companions: Mapping[str, nn.Parameter]) -> "Slot":
        """Registers them."""
        module, role = self.owners[0]
        for name, parameter in companions.items():
            module.register_parameter(f"{role}{_MARK}{name}", parameter)
        return replace(self, row=row, companions=tuple(companions))

    def tensors(self) -> dict[str, Any]:
        """They are looked up each time, since FSDP swaps them."""
        module, role = self.owners[0]
        held = module._parameters
        found = {"location": held[role]}
        for name in self.companions:
            found[name] = held[f"{role}{_MARK}{name}"]
        return found


def is_companion(name: str) -> bool:
    return _MARK in name.rpartition(".")[2]


def slots_in(model: nn.Module, sites: Sequence[Site]) -> dict[str, Slot]:
    """By name, with no companions yet."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners: dict[str, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for role, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(names[id(parameter)], []).append((module, role))
    padding = Padding(model).rows
    slots = {}
    for stream, site in enumerate(sites):
        rows = tuple(row for name, row, _ in padding if name == site.name)
        slots[site.name] = Slot(site, tuple(owners[site.name]), stream, rows)
    return slots
