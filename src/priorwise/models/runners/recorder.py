"""Records a tape: the calls of one forward pass that depend on the random weights.

It follows memory rather than modules, so views, in-place operations, hooks and weights that a
parent reads directly need no special rules. What it cannot follow, it declines to record.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from priorwise._util import compat
from priorwise._util.trees import tree_leaves, tree_map
from priorwise.models.fast_cpu import REPLACEMENTS
from priorwise.models.runners.tape import Call, Placeholder, Tape
from priorwise.models.state import SPARSE, memory_of

# A replay checks every shape, so these answers hold for it too.
_READS_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout")),
    *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_cuda", "is_nested")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_EXPOSES_MEMORY = ("__set__", "set_", "data_ptr")
_SCALARS = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)


class _Unrecordable(RuntimeError):
    """The pass does something that a replay could get wrong."""


def _may_index(tensor: Tensor) -> bool:
    """Whether it could be an index or a mask."""
    return not (tensor.is_floating_point() or tensor.is_complex())


class _Arguments(NamedTuple):
    """A call's tensors, as they were before it. It is `recorded` unless all are constants."""

    tensors: list[Tensor]
    versions: list[int]
    constants: list[Tensor]
    copies: dict[int, Tensor]  # of the constants, by id
    recorded: bool


class TapeRecorder(TorchFunctionMode):
    """A torch function mode that records the calls made under it that depend on `weights`.

    `model_memory` is the memory of all the model's tensors, and `inputs` are the batch's. Numbers
    that no call made, such as a global, an array or the work of TorchScript, are recorded as
    constants. The tape then `needs_check` against a whole pass at other weights.
    """

    def __init__(
        self, weights: Sequence[Tensor], model_memory: Collection, inputs: Sequence[Tensor]
    ):
        super().__init__()
        self.needs_check, self._lost = False, False
        self._device = weights[0].device.type
        self._model_memory, self._calls = model_memory, list[Call]()
        self._numbers = itertools.count()
        self._placeholders, self._copies = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # Memory that depends on the weights, with a placeholder for it all if it once did not.
        self._varying: WeakKeyDictionary[Any, tuple[Placeholder, torch.dtype] | None] = (
            WeakKeyDictionary()
        )
        self._versions: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        for weight in weights:
            self._placeholder(weight)
        self._weight_memory = set(self._varying)
        self._note_versions(inputs)

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._lost or function in _READS_METADATA:
            return function(*args, **kwargs)
        self._lost = True  # until the call is accounted for, even if the model catches an error
        try:
            before = self._before(function, args, kwargs)
        except Exception:  # such as a tensor with no storage, under the model's vmap
            return function(*args, **kwargs)
        replaceable = before.recorded and not torch.is_autocast_enabled(self._device)
        run = REPLACEMENTS.get(function, function) if replaceable else function
        result = run(*args, **kwargs)
        try:
            self._after(function, args, kwargs, before, result)
        except Exception:
            return result
        self._lost = False
        return result

    def tape(self, output: Any, antithetic: Collection[int]) -> Tape | None:
        """The tape that leads to `output`, or None if the pass could not be followed."""
        parts = tree_leaves(output)
        if self._lost or not all(isinstance(part, (Tensor, *_SCALARS)) for part in parts):
            return None
        try:
            for part in parts:
                if isinstance(part, Tensor):
                    self._varies(part)
        except RuntimeError:
            return None
        recorded_output = tree_map(lambda part: self._stand_in(part, {}), output)
        return Tape(self._calls, recorded_output, antithetic)

    def _before(self, function: Callable, args: tuple, kwargs: dict) -> _Arguments:
        """Sorts a call's tensors into constants and those that depend on the weights."""
        given = tree_leaves((args, kwargs))
        if any(isinstance(part, torch.Generator) for part in given):
            raise _Unrecordable
        self.needs_check |= any(isinstance(part, np.ndarray) for part in given)
        tensors = [part for part in given if isinstance(part, Tensor)]
        constants = [tensor for tensor in tensors if not self._varies(tensor)]
        recorded = len(constants) < len(tensors)
        exposes_memory = getattr(function, "__name__", "") in _EXPOSES_MEMORY
        if recorded and (torch.is_grad_enabled() or exposes_memory):
            raise _Unrecordable
        # The model may overwrite a constant, in this call or a later one.
        copies = {id(tensor): self._copy(tensor) for tensor in constants} if recorded else {}
        versions = [compat.version(tensor) for tensor in tensors]
        return _Arguments(tensors, versions, constants, copies, recorded)

    def _after(
        self, function: Callable, args: tuple, kwargs: dict, before: _Arguments, result: Any
    ) -> None:
        """Accounts for what a call wrote to, and records it if it depends on the weights."""
        tensors, versions, constants, copies, recorded = before
        for tensor, version in zip(tensors, versions, strict=True):
            if compat.version(tensor) == version:
                continue
            if self._belongs_to_model(memory_of(tensor)):
                raise _Unrecordable
            if recorded and memory_of(tensor) not in self._varying:
                self._take_over(tensor, copies[id(tensor)])
        if recorded:
            args, kwargs = tree_map(lambda part: self._stand_in(part, copies), (args, kwargs))
            constant = {memory_of(t) for t in constants if not self._varies(t, check_version=False)}
            indexed = any(memory_of(t) not in constant and _may_index(t) for t in tensors)
            outcome = tree_map(lambda part: self._outcome(part, constant, indexed), result)
            self._add(function, args, kwargs, outcome)
        self._note_versions(tensors + tree_leaves(result))

    def _belongs_to_model(self, memory: Any) -> bool:
        return memory in self._model_memory or memory in self._weight_memory or memory is SPARSE

    def _note_versions(self, parts: Sequence) -> None:
        """Remembers each tensor's version, so that a write out of sight will show."""
        for part in parts:
            if isinstance(part, Tensor):
                self._versions[memory_of(part)] = compat.version(part)

    def _varies(self, tensor: Tensor, check_version: bool = True) -> bool:
        """Whether it depends on the weights, in which case it is given a placeholder."""
        memory = memory_of(tensor)
        check_version = check_version and not self._belongs_to_model(memory)
        if check_version and self._versions.get(memory) != compat.version(tensor):
            # It was written out of sight. Labels or masks made from the weights could well be the
            # same at one more draw.
            if self._calls:
                raise _Unrecordable
            self.needs_check = True
        if memory not in self._varying:
            return False
        if tensor not in self._placeholders:
            whole = self._varying[memory]
            if whole is None or whole[1] != tensor.dtype:
                raise _Unrecordable
            where = (tensor.shape, tensor.stride(), tensor.storage_offset())
            self._add(torch.as_strided, (whole[0], *where), {}, self._placeholder(tensor))
        return True

    def _take_over(self, tensor: Tensor, before: Tensor) -> None:
        """A constant has been written to, so each replay needs a copy of that memory."""
        memory = memory_of(tensor)
        whole = tensor.as_strided((memory.nbytes() // tensor.element_size(),), (1,), 0).clone()
        whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(before)
        placeholder = Placeholder(next(self._numbers), whole.shape)
        self._add(torch.clone, (whole,), {}, placeholder)
        self._varying[memory] = placeholder, tensor.dtype

    def _copy(self, tensor: Tensor) -> Tensor:
        """A constant as it is at present, safe from later writes."""
        if self._belongs_to_model(memory_of(tensor)):
            return tensor
        if tensor not in self._copies or not torch.equal(self._copies[tensor], tensor):
            self._copies[tensor] = tensor.clone()
        return self._copies[tensor]

    def _stand_in(self, part: Any, copies: dict[int, Tensor]) -> Any:
        """What the tape holds for an argument: a placeholder, a copy, or the value itself."""
        if isinstance(part, Tensor) and self._varies(part, check_version=False):
            return self._placeholders[part]
        return copies.get(id(part), part)

    def _outcome(self, part: Any, constant: Collection, indexed: bool) -> Any:
        """What the tape holds for a result, as `Call` describes."""
        if isinstance(part, _SCALARS):
            return part
        if not isinstance(part, Tensor) or part.layout != torch.strided:
            raise _Unrecordable
        if memory_of(part) not in constant:
            return self._placeholder(part)
        if indexed:  # as in table[scores.argmax()], the weights chose this view of a constant
            raise _Unrecordable
        return ...  # as from x.type_as(weight)

    def _placeholder(self, tensor: Tensor) -> Placeholder:
        if tensor not in self._placeholders or self._placeholders[tensor].shape != tensor.shape:
            self._placeholders[tensor] = Placeholder(next(self._numbers), tensor.shape)
        self._varying.setdefault(memory_of(tensor), None)
        return self._placeholders[tensor]

    def _add(self, function: Callable, args: tuple, kwargs: dict, result: Any) -> None:
        autocast = None
        if torch.is_autocast_enabled(self._device):
            autocast = self._device, torch.get_autocast_dtype(self._device)
        self._calls.append(Call(function, args, kwargs, result, autocast))
