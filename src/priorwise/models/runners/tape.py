"""The part of a forward pass that depends on the random weights, as calls to repeat."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from priorwise._util.trees import tree_leaves, tree_map
from priorwise.models.fast_cpu import REPLACEMENTS

_AFFINE = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_RISING = (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid, torch.relu, functional.relu)


class Strayed(Exception):
    """At these weights the model would not have made the recorded calls."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for a tensor that changes with the weights."""

    index: int
    shape: torch.Size


@dataclass(frozen=True, slots=True)
class Call:
    """`result` holds slots to fill, and plain values that the model's own code went on to use."""

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    autocast: tuple[str, torch.dtype] | None = None


def _slots(nest: Any) -> list[int]:
    return [leaf.index for leaf in tree_leaves(nest) if isinstance(leaf, Slot)]


class Tape:
    """The first slots are the weights. Tensors among the arguments were computed once.

    For the weights in `mirrored`, draws 2k and 2k + 1 have the same sum for every k.
    """

    def __init__(self, calls: Sequence[Call], output: Any, mirrored: Collection[int]) -> None:
        self._calls, self._output = _pooling_first(list(calls), output), output
        last = {
            index: place
            for place, call in enumerate(self._calls)
            for index in _slots((call.args, call.kwargs, call.result))
        }
        self._spent: list[list[int]] = [[] for _ in calls]
        for index in last.keys() - _slots(output):
            self._spent[last[index]].append(index)
        self._mirrors = {
            place: _Mirror()
            for place, call in enumerate(self._calls)
            if call.function in _AFFINE
            and not (call.autocast or call.kwargs or isinstance(call.args[0], Slot))
            and all(index in mirrored for index in _slots(call.args))
        }
        results = tree_leaves([call.result for call in calls])
        self.largest = max((s.shape.numel() for s in results if isinstance(s, Slot)), default=1)

    def replay(self, weights: Sequence[Tensor], draw: int | None = None) -> Any:
        """The output at these weights. The draw's number allows shortcuts that vmap cannot take."""
        values = dict(enumerate(weights))

        def filled(leaf: Any) -> Any:
            return values[leaf.index] if type(leaf) is Slot else leaf

        for place, call in enumerate(self._calls):
            args, kwargs = (
                tree_map(filled, call.args),
                call.kwargs and tree_map(filled, call.kwargs),
            )
            if call.autocast:
                with torch.autocast(*call.autocast, cache_enabled=False):
                    result = call.function(*args, **kwargs)
            elif draw is None:
                result = call.function(*args, **kwargs)
            elif place in self._mirrors:
                result = self._mirrors[place](
                    draw, REPLACEMENTS.get(call.function, call.function), args
                )
            else:
                result = REPLACEMENTS.get(call.function, call.function)(*args, **kwargs)
            for found, expected in zip(tree_leaves(result), tree_leaves(call.result), strict=True):
                if type(expected) is Slot and found.shape == expected.shape:
                    values[expected.index] = found
                elif expected is not ... and (type(expected) is Slot or found != expected):
                    raise Strayed
            for index in self._spent[place]:
                del values[index]
        return tree_map(filled, self._output)


class _Mirror:
    """An affine function of mirrored weights has the same sum over each pair of draws."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None
        self._kept: dict[int, Tensor] = {}  # for the next draw: its result, or half of the sum

    def __call__(self, draw: int, function: Callable[..., Tensor], args: tuple) -> Tensor:
        kept, self._kept = self._kept.get(draw), {}
        if kept is not None and self._sum is not None:
            return kept
        result = function(*args)
        if kept is not None:
            self._sum = kept.add_(result)
        elif draw % 2 == 0:
            self._kept[draw + 1] = result.clone() if self._sum is None else self._sum - result
        return result


def _pooling_first(calls: list[Call], output: Any) -> list[Call]:
    """A rising function commutes with a maximum, and has fewer numbers to work on after it."""
    uses = Counter(_slots([output, *((call.args, call.kwargs) for call in calls)]))
    for place in range(len(calls) - 1):
        rise, pool = calls[place : place + 2]
        if (
            rise.function in _RISING
            and pool.function is functional.max_pool2d
            and len(rise.args) == 1
            and all(key == "inplace" and not value for key, value in rise.kwargs.items())
            and pool.args
            and pool.args[0] is rise.result
            and uses[rise.result.index] == 1
        ):
            between = Slot(rise.result.index, pool.result.shape)
            calls[place] = dataclasses.replace(pool, args=rise.args + pool.args[1:], result=between)
            calls[place + 1] = dataclasses.replace(rise, args=(between,), result=pool.result)
    return calls
