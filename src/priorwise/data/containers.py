"""The tensors within whatever a collate function makes: lists, packed sequences and graphs."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_WITHOUT_TENSORS = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, nn.Module)


def tensors_within(value: Any) -> Iterator[Tensor]:
    """The tensors in a container or in an object's attributes, however deep.

    A packed sequence's batch sizes are left out, since they must stay on the host.
    """
    return (tensor for _, tensor in paths_within(value))


def paths_within(
    value: Any, path: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The same, each with a path such as ".nodes". The entries of a list all share one."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield path, value
    elif not (value is None or isinstance(value, _WITHOUT_TENSORS) or id(value) in seen):
        seen.add(id(value))
        for name, part in _parts(value):
            # Files hold paths, so they leave out names that a library is free to change.
            yield from paths_within(part, path if name.startswith("_") else f"{path}.{name}", seen)


def map_within(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value` with `function` of each of `tensors_within` it."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_within(function, part) for part in value])
    if type(value) is dict:
        return {key: map_within(function, part) for key, part in value.items()}
    # Any class knows how to copy itself, and the memo puts the new tensors in their places.
    memo = {id(tensor): function(tensor) for tensor in tensors_within(value)}
    return copy.deepcopy(value, memo) if memo else value


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, PackedSequence):
        return [(n, getattr(value, n)) for n in ("data", "sorted_indices", "unsorted_indices")]
    if isinstance(value, list):
        return [("*", part) for part in value]
    if isinstance(value, tuple | Mapping):
        pairs = enumerate(value) if isinstance(value, tuple) else value.items()
        return [(str(name), part) for name, part in pairs]
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    attributes = [(name, getattr(value, name, None)) for name in slots if not name.startswith("__")]
    return [*attributes, *getattr(value, "__dict__", {}).items()]
