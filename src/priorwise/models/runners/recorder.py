"""Watches one forward pass, and writes down the calls that depend on the random weights.

It follows memory rather than modules, so views, in-place operations, hooks and weights that a
parent reads directly need no rules of their own. What it cannot follow, it declines to record.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from priorwise._util.trees import tree_leaves, tree_map
from priorwise.models.fast_cpu import REPLACEMENTS
from priorwise.models.runners.tape import Call, Slot, Tape

# A replay checks every shape, so these answers hold for it too.
_ABOUT_FORM = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_ABOUT_MEMORY = ("__set__", "set_", "data_ptr")
_PLAIN = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)


class _Lost(RuntimeError):
    """The pass does something that a replay could get wrong."""


def memory_of(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else _SPARSE


_SPARSE = torch.UntypedStorage()  # they all count as one, which is never written to


def _may_index(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


class Recorder(TorchFunctionMode):
    """`fixed` is the memory of the model's own tensors, and `inputs` are the batch's.

    It is `doubtful` after meeting numbers that no call made, such as a global, an array or the
    work of TorchScript. They are recorded as constants, which the caller must check.
    """

    def __init__(self, weights: Sequence[Tensor], fixed: Collection, inputs: Sequence[Tensor]):
        super().__init__()
        self.doubtful, self._lost = False, False
        self._device = weights[0].device.type
        self._fixed, self._calls = fixed, list[Call]()
        self._numbers = itertools.count()
        self._slots, self._copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # Memory that depends on the weights, with a slot for all of it if it once did not.
        self._varying: WeakKeyDictionary[Any, tuple[Slot, torch.dtype] | None] = WeakKeyDictionary()
        self._versions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        for weight in weights:
            self._slot(weight)
        self._drawn = set(self._varying)
        self._note(inputs)

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._lost or function in _ABOUT_FORM:
            return function(*args, **kwargs)
        self._lost = True  # until the call is accounted for, even if the model catches an error
        try:
            run, account = self._before(function, args, kwargs)
        except Exception:  # such as a tensor with no memory of its own, under the model's vmap
            return function(*args, **kwargs)
        result = run(*args, **kwargs)
        try:
            account(result)
        except Exception:
            return result
        self._lost = False
        return result

    def tape(self, output: Any, mirrored: Collection[int]) -> Tape | None:
        parts = tree_leaves(output)
        if self._lost or not all(isinstance(part, (Tensor, *_PLAIN)) for part in parts):
            return None
        try:
            for part in parts:
                if isinstance(part, Tensor):
                    self._varies(part)
        except RuntimeError:
            return None
        return Tape(self._calls, tree_map(lambda part: self._stand_in(part, {}), output), mirrored)

    def _before(self, function: Callable, args: tuple, kwargs: dict) -> tuple[Callable, Callable]:
        """Looks at the arguments, and returns what to call and what to do with its result."""
        given = tree_leaves((args, kwargs))
        if any(isinstance(part, torch.Generator) for part in given):
            raise _Lost
        self.doubtful |= any(isinstance(part, np.ndarray) for part in given)
        tensors = [part for part in given if isinstance(part, Tensor)]
        constants = [tensor for tensor in tensors if not self._varies(tensor)]
        recorded = len(constants) < len(tensors)
        if recorded and (
            torch.is_grad_enabled() or getattr(function, "__name__", "") in _ABOUT_MEMORY
        ):
            raise _Lost
        # The model may overwrite a constant, in this call or a later one.
        copies = {id(tensor): self._copy(tensor) for tensor in constants} if recorded else {}
        versions = [tensor._version for tensor in tensors]

        def account(result: Any) -> None:
            for tensor, version in zip(tensors, versions, strict=True):
                if tensor._version == version:
                    continue
                if self._is_models(memory_of(tensor)):
                    raise _Lost
                if recorded and memory_of(tensor) not in self._varying:
                    self._take_over(tensor, copies[id(tensor)])
            if recorded:
                given, named = tree_map(lambda part: self._stand_in(part, copies), (args, kwargs))
                steady = {memory_of(t) for t in constants if not self._varies(t, noted=False)}
                indexed = any(memory_of(t) not in steady and _may_index(t) for t in tensors)
                outcome = tree_map(lambda part: self._outcome(part, steady, indexed), result)
                self._add(function, given, named, outcome)
            self._note(tensors + tree_leaves(result))

        quick = recorded and not torch.is_autocast_enabled(self._device)
        return REPLACEMENTS.get(function, function) if quick else function, account

    def _is_models(self, memory: Any) -> bool:
        return memory in self._fixed or memory in self._drawn or memory is _SPARSE

    def _note(self, parts: Sequence) -> None:
        for part in parts:
            if isinstance(part, Tensor):
                self._versions[memory_of(part)] = part._version

    def _varies(self, tensor: Tensor, noted: bool = True) -> bool:
        """Whether it depends on the weights, in which case it has a slot from now on."""
        memory = memory_of(tensor)
        if noted and not self._is_models(memory) and self._versions.get(memory) != tensor._version:
            # Labels or masks made from the weights could well be the same at one more draw.
            if self._calls:
                raise _Lost
            self.doubtful = True
        if memory not in self._varying:
            return False
        if tensor not in self._slots:
            whole = self._varying[memory]
            if whole is None or whole[1] != tensor.dtype:
                raise _Lost
            where = (tensor.shape, tensor.stride(), tensor.storage_offset())
            self._add(torch.as_strided, (whole[0], *where), {}, self._slot(tensor))
        return True

    def _take_over(self, tensor: Tensor, before: Tensor) -> None:
        """A constant has been written to, so each replay needs its own copy of that memory."""
        memory = memory_of(tensor)
        whole = tensor.as_strided((memory.nbytes() // tensor.element_size(),), (1,), 0).clone()
        whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(before)
        slot = Slot(next(self._numbers), whole.shape)
        self._add(torch.clone, (whole,), {}, slot)
        self._varying[memory] = slot, tensor.dtype

    def _copy(self, tensor: Tensor) -> Tensor:
        if self._is_models(memory_of(tensor)):
            return tensor
        if tensor not in self._copies or not torch.equal(self._copies[tensor], tensor):
            self._copies[tensor] = tensor.clone()
        return self._copies[tensor]

    def _stand_in(self, part: Any, copies: dict[int, Tensor]) -> Any:
        if isinstance(part, Tensor) and self._varies(part, noted=False):
            return self._slots[part]
        return copies.get(id(part), part)

    def _outcome(self, part: Any, steady: Collection, indexed: bool) -> Any:
        if isinstance(part, _PLAIN):
            return part
        if not isinstance(part, Tensor) or part.layout != torch.strided:
            raise _Lost
        if memory_of(part) not in steady:
            return self._slot(part)
        if indexed:  # as in table[scores.argmax()], the weights chose this view of a constant
            raise _Lost
        return ...  # as from x.type_as(weight)

    def _slot(self, tensor: Tensor) -> Slot:
        if tensor not in self._slots or self._slots[tensor].shape != tensor.shape:
            self._slots[tensor] = Slot(next(self._numbers), tensor.shape)
        self._varying.setdefault(memory_of(tensor), None)
        return self._slots[tensor]

    def _add(self, function: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        device = self._device
        cast = (
            (device, torch.get_autocast_dtype(device))
            if torch.is_autocast_enabled(device)
            else None
        )
        self._calls.append(Call(function, args, kwargs, result, cast))
