"""Where the tensors of one parameter's posterior live in the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.models.inspection.padding import Padding
from priorwise.models.precision import at_least_float32
from priorwise.objective.block import Site

# The name of the tensor through which log(sigma) is learned. Saved state dicts hold it.
OFFSET = "widening"
_SEPARATOR = ":"  # as in "weight:widening"


@dataclass(frozen=True, eq=False)
class VariationalParameter:
    """One parameter of the model, with the tensors that describe its posterior.

    The parameter itself holds the location. The other tensors have its shape and are registered
    beside it, so that whatever moves or shards a layer takes them along.

    Attributes:
        site: what the objective knows of it.
        owners: each module that holds it, with its name there. A tied one has several.
        stream: the number that picks its noise.
        padding_rows: an embedding's rows that get no noise.
        row: its place in its group, and in the group's table of settings.
        attached: the names of the tensors beside it.
    """

    site: Site
    owners: tuple[tuple[nn.Module, str], ...]
    stream: int
    padding_rows: tuple[int, ...]
    row: int = 0
    attached: tuple[str, ...] = ()

    def attach(self, row: int, tensors: Mapping[str, nn.Parameter]) -> Self:
        """Registers these tensors beside the parameter, and returns a copy that knows them."""
        module, role = self.owners[0]
        for name, tensor in tensors.items():
            module.register_parameter(f"{role}{_SEPARATOR}{name}", tensor)
        return replace(self, row=row, attached=tuple(tensors))

    def tensors(self) -> dict[str, Any]:
        """The location and the attached tensors. FSDP swaps them, so each call looks them up."""
        module, role = self.owners[0]
        registered = compat.own_parameters(module)
        found = {"location": registered[role]}
        for name in self.attached:
            found[name] = registered[f"{role}{_SEPARATOR}{name}"]
        return found


def log_sigma(values: Mapping[str, Any]) -> Any:
    """log(sigma) = start + gain * offset, from a parameter's tensors and settings.

    The optimiser moves the offset, which starts near 0. So weight decay draws a scale toward its
    start rather than toward 1, and `gain` lets it move at the means' learning rate.
    """
    if OFFSET not in values:
        return values["start"]
    return values["start"] + values["gain"] * values[OFFSET]


def never_narrowed(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """`convert(tensor)`, but in float32 where that would give 16 bits.

    An offset in bfloat16 stops moving once an optimiser's step is below its rounding.
    """
    converted = convert(tensor)
    if at_least_float32(converted) is converted:
        return converted
    return at_least_float32(tensor).to(converted.device, torch.float32)


def is_attached(name: str) -> bool:
    """Whether a name from `named_parameters` is that of a tensor beside the model's own."""
    return _SEPARATOR in name.rpartition(".")[2]


def find_parameters(model: nn.Module, sites: Sequence[Site]) -> dict[str, VariationalParameter]:
    """The parameter of each site by name, with nothing attached yet."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners: dict[str, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for role, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(names[id(parameter)], []).append((module, role))
    padding = Padding(model).rows
    found = {}
    for stream, site in enumerate(sites):
        rows = tuple(row for name, row, _ in padding if name == site.name)
        found[site.name] = VariationalParameter(site, tuple(owners[site.name]), stream, rows)
    return found
