"""The tensors within whatever a collate function makes: lists, packed sequences and graphs."""

import copy
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_WITHOUT_TENSORS = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, nn.Module)


def tensors_within(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in a container or in an object's attributes, however deep.

    A packed sequence's batch sizes are left out, since they must stay on the host.
    """
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif not (value is None or isinstance(value, _WITHOUT_TENSORS) or id(value) in seen):
        seen.add(id(value))
        for part in _parts(value):
            yield from tensors_within(part, seen)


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


def _parts(value: Any) -> list[Any]:
    if isinstance(value, PackedSequence):
        return [value.data, value.sorted_indices, value.unsorted_indices]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    attributes = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    return [*attributes, *getattr(value, "__dict__", {}).values()]
