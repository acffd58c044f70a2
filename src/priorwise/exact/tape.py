"""A recording of a function's operators, which replays them without Python code or autograd.

A small model's gradient spends nearly all its time in torch's layers above the arithmetic. The tape
records beneath `vmap` and autograd, and keeps every tensor as a fixed buffer. So a view costs
nothing to replay, nor does anything that is the same for every input, such as a frozen network.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from priorwise._util.compat import watching_operators
from priorwise._util.trees import tensors_in

_MOST_BYTES = 2**29
_FEW_NUMBERS = 2**10  # beyond it, torch's vectorised exp and log make up for its overhead
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_ARITHMETIC |= {"neg": np.negative, "sqrt": np.sqrt, "reciprocal": np.reciprocal}  # type: ignore[dict-item]
_TRANSCENDENTAL = {"exp": np.exp, "log": np.log, "log1p": np.log1p, "tanh": np.tanh}
_TAKE_OUT = {"mm", "bmm", "addmm", "pow", "sigmoid", "lgamma", "digamma", "cat", "stack"}
_TAKE_OUT |= {*_ARITHMETIC, *_TRANSCENDENTAL}
# They read only their argument's shape.
_FILLERS = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones"}
_FILLERS |= {"new_empty", "new_full", "new_empty_strided"}


class _Call(NamedTuple):
    name: str
    operator: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor]

    @property
    def reads(self) -> set[int]:
        return set() if self.name in _FILLERS else _memory((self.args, self.kwargs))

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_") or "out" in self.kwargs

    @property
    def writes(self) -> set[int]:
        return _memory(self.results) - (set() if self.is_in_place else self.reads)


class Unrecordable(Exception):
    """The function does something that a tape cannot repeat."""


class Tape:
    """`function` for inputs of one shape. Its results are valid until the next call.

    Attributes:
        cost: a rough count of a replay's nanoseconds, from the sizes of its operators.
    """

    def __init__(self, function: Callable[[Tensor], Sequence[Tensor]], example: Tensor) -> None:
        self._input = example.clone()
        calls, self._outputs = _recorded(function, self._input)
        calls = _needed(_varying(calls, _memory(self._input)), _memory(self._outputs))
        changed = set().union(*(call.writes for call in calls if call.is_in_place))
        self._steps = [_step(call, not call.writes & changed) for call in calls]
        self.cost = float(sum(map(_cost, calls)))

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        with torch.no_grad(), np.errstate(all="ignore"):
            self._input.copy_(x)
            for function, arguments in self._steps:
                function(*arguments)
        return self._outputs


def _recorded(
    function: Callable[[Tensor], Sequence[Tensor]], x: Tensor
) -> tuple[list[_Call], list[Tensor]]:
    calls: list[_Call] = []
    held = 0

    def run(operator: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        nonlocal held
        result = operator(*args, **kwargs)
        name = str(operator).split(".")[1]
        if torch.Tag.inplace_view not in operator.tags:
            # Aliases, since autograd may go on to change a tensor's own shape.
            results = _aliased(tensors_in(result))
            call = _Call(name, operator, _aliased(args), _aliased(kwargs), results)
            if call.writes or not results:
                calls.append(call)
                held += sum(each.nbytes for each in results)
        if held > _MOST_BYTES or name.startswith(("resize_", "set_")):
            raise Unrecordable
        return result

    with watching_operators(run):
        outputs = function(x)
    return calls, [output.detach() for output in outputs]


def _aliased(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree.detach()
    if isinstance(tree, dict):
        return {key: _aliased(value) for key, value in tree.items()}
    return type(tree)(map(_aliased, tree)) if isinstance(tree, list | tuple) else tree


def _memory(tree: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_in(tree)} - {0}


def _varying(calls: list[_Call], varying: set[int]) -> list[_Call]:
    """The calls that write memory whose contents depend on the input, at any time."""
    made: set[int] = set()
    for call in calls:
        made |= set() if call.is_in_place else call.writes
        if call.reads & varying:
            is_read_by_python = call.name in ("_local_scalar_dense", "equal", "is_nonzero")
            has_own_shape = call.name in ("nonzero", "masked_select")
            if is_read_by_python or has_own_shape or not call.writes <= made:
                raise Unrecordable
            varying |= call.writes
    return [call for call in calls if call.writes & varying]


def _needed(calls: list[_Call], wanted: set[int]) -> list[_Call]:
    kept = []
    for call in reversed(calls):
        if call.writes & wanted:
            wanted |= call.reads
            kept.append(call)
    return kept[::-1]


def _step(call: _Call, is_sole_writer: bool) -> tuple[Callable[..., Any], tuple]:
    """A function and its arguments, which fill the call's results again."""
    if call.is_in_place:
        return functools.partial(call.operator, **call.kwargs), call.args
    out = call.results[0]
    if found := _in_numpy(call, is_sole_writer):
        return found
    if call.name in _TAKE_OUT:
        return functools.partial(getattr(torch, call.name), **call.kwargs, out=out), call.args
    return _run_and_copy, (call.operator, call.args, call.kwargs, call.results)


def _run_and_copy(operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> None:
    found = operator(*args, **kwargs)
    if isinstance(found, Tensor):
        results[0].copy_(found)
        return
    for result, new in zip(results, tensors_in(found), strict=True):
        result.copy_(new)


def _in_numpy(call: _Call, is_sole_writer: bool) -> tuple[Callable[..., Any], tuple] | None:
    """The same step on NumPy's views of the buffers, where a call costs a fifth as much."""
    name, tensors = call.name, tensors_in((call.args, call.results))
    if not all(each.is_cpu and each.dtype == torch.float64 for each in tensors):
        return None
    if call.kwargs and name != "clone":
        return None
    args: list[Any] = [each.numpy() if isinstance(each, Tensor) else each for each in call.args]
    out = call.results[0].numpy()
    is_small = out.size <= _FEW_NUMBERS
    if name in _ARITHMETIC or (name in _TRANSCENDENTAL and is_small):
        function: Any = _ARITHMETIC.get(name) or _TRANSCENDENTAL[name]
        arrays = [np.asarray(each, dtype=float) for each in args]
        return (function, (*arrays, out)) if len(args) == function.nin else None
    if name == "pow" and isinstance(args[1], int | float) and args[1] in (1, 2):
        return (np.square, (args[0], out)) if args[1] == 2 else (np.copyto, (out, args[0]))
    if name == "clone":
        return np.copyto, (out, args[0])
    if name == "select_backward" and is_sole_writer:  # the zeros around it stay
        return np.copyto, (call.results[0].select(args[2], args[3]).numpy(), args[0])
    if name == "sum" and len(args) > 1 and args[1] and args[0].ndim:
        keeps_axes = len(args) > 2 and args[2]
        return np.add.reduce, (args[0], tuple(args[1]), None, out, keeps_axes)
    return None


def _cost(call: _Call) -> float:
    numbers = max(each.numel() for each in tensors_in((call.args, call.results)))
    if call.name in ("mm", "bmm", "addmm"):
        numbers += call.results[0].numel() * call.args[-1].shape[-2] // 8
    return 2_000 + numbers
