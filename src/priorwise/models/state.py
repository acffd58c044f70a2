"""What a module keeps between passes, which must not carry one draw's work to another."""

import contextlib
import copy
import operator
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.models.reach import SCALARS, contents_of, held_by, is_a

_PLAIN = (dict, OrderedDict, list, set)
_MOST_ALWAYS_RESTORED = 2**16  # numbers; a larger tensor only if torch has counted a write


class SavedState:
    """A replica's attributes, containers and buffers at one moment, to go back to.

    Its parameters and the `shared` tensors are left out. The buffers of `source`, which it is a
    fresh copy of, spare it a copy of its own.
    """

    def __init__(
        self, replica: nn.Module, shared: Iterable[Tensor] = (), source: nn.Module | None = None
    ) -> None:
        held = list(held_by(replica))
        containers = [each for each in held if is_a(each, dict | list | set | deque)]
        self._empty = [each for each in containers if type(each) in _PLAIN and not each]
        self._filled = [
            (each, contents_of(each), _keys(each))
            for each in containers
            if type(each) not in _PLAIN or each
        ]
        self.tensors = [each for each in held if is_a(each, Tensor)]
        left_out = {memory_of(each) for each in (*replica.parameters(), *shared)}
        originals: Mapping[str, Tensor] = {} if source is None else dict(source.named_buffers())
        copies = {
            id(b): originals[name] for name, b in replica.named_buffers() if name in originals
        }
        self._values = [
            (each, each.data, copies[id(each)] if id(each) in copies else each.detach().clone())
            for each in self.tensors
            if _is_writable(each) and memory_of(each) not in left_out
        ]
        self._versions = [compat.version(each) for each, _, _ in self._values]
        self._memory = {memory_of(each) for each, _, _ in self._values}

    def covers(self, tensor: Tensor) -> bool:
        """Whether `restore` may overwrite it."""
        return bool(self._memory) and memory_of(tensor) in self._memory

    def restore(self) -> None:
        """Undoes whatever has been set, added or written since."""
        for container in filter(None, self._empty):
            container.clear()
        for container, contents, keys in self._filled:
            present = contents_of(container)
            if len(present) != len(contents) or not all(map(operator.is_, present, contents)):
                _refill(container, keys, contents)
        for index, (tensor, data, saved) in enumerate(self._values):
            version = compat.version(tensor)
            if saved.numel() <= _MOST_ALWAYS_RESTORED or version != self._versions[index]:
                tensor.data, self._versions[index] = data.copy_(saved), version


@contextlib.contextmanager
def keeping_nothing(replica: nn.Module) -> Iterator[None]:
    """Undoes at its end whatever the replica has stored. Torch's own layers cache nothing."""
    is_torchs = all(type(layer).__module__.startswith("torch.nn.") for layer in replica.modules())
    state = None if is_torchs else SavedState(replica)
    try:
        yield
    finally:
        if state:
            state.restore()


def _keys(container: Any) -> list:
    if not is_a(container, dict):
        return []
    return list((OrderedDict if is_a(container, OrderedDict) else dict).keys(container))


def _refill(container: Any, keys: list, contents: list) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(keys, contents, strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _is_writable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
        return False
    if not tensor.untyped_storage().nbytes():  # FSDP frees a parameter's, and keeps its shape
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return not tensor.is_quantized and all(stride or size < 2 for size, stride in steps)


SPARSE = torch.UntypedStorage()  # they all count as one, which is never written to


def memory_of(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else SPARSE


def forget_last_draw(replica: nn.Module, untrained: nn.Module) -> nn.Module:
    """Empties the attributes that were empty in `untrained`, and now hold results of a pass.

    They were computed from the last draw of the weights, and eval mode may take them for a cache.
    """
    layers = dict(untrained.named_modules())
    for path, layer in replica.named_modules():
        for table_of in (compat.own_buffers, vars):
            table, before = table_of(layer), table_of(layers.get(path, layer))
            for name, value in list(table.items()):
                is_result = any(not tensor.is_leaf for tensor in _tensors_within(value))
                if is_result and not _tensors_within(before.get(name)):
                    del table[name]
                    if name in before:
                        table[name] = copy.deepcopy(before[name])
    return replica


def _tensors_within(value: Any) -> list[Tensor]:
    """Those that an attribute holds, unless it leads on to layers, which answer for their own."""
    found: list[Tensor] = []
    if type(value) in SCALARS or (type(value) in _PLAIN and not value):
        return found
    for each in held_by(value):
        if is_a(each, nn.Module):
            return []
        if is_a(each, Tensor):
            found.append(each)
    return found
