"""A tape: the part of a forward pass that depends on the random weights, as calls to repeat."""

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
_INCREASING = (torch.tanh, Tensor.tanh, torch.sigmoid, Tensor.sigmoid, torch.relu, functional.relu)


class ReplayMismatch(Exception):
    """At these weights the model would not have made the recorded calls."""


@dataclass(frozen=True, slots=True)
class Placeholder:
    """A stand-in, on a tape, for a tensor that changes with the weights."""

    index: int
    shape: torch.Size


@dataclass(frozen=True, slots=True)
class Call:
    """One recorded call of a torch function.

    `result` holds placeholders to fill, and the plain values that the model's code went on to use,
    which a replay must find again. An `...` in it is a constant that needs no check.
    """

    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    result: Any
    autocast: tuple[str, torch.dtype] | None = None


def _placeholders(tree: Any) -> list[int]:
    return [leaf.index for leaf in tree_leaves(tree) if isinstance(leaf, Placeholder)]


class Tape:
    """The calls that lead from the weights to a model's output on one batch.

    The first placeholders are the weights. Tensors among the arguments were computed just once.
    For the weights in `antithetic`, draws 2k and 2k + 1 have the same sum for every k.
    """

    def __init__(self, calls: Sequence[Call], output: Any, antithetic: Collection[int]) -> None:
        self._calls, self._output = _pooling_first(list(calls), output), output
        last_use = {
            index: place
            for place, call in enumerate(self._calls)
            for index in _placeholders((call.args, call.kwargs, call.result))
        }
        self._last_used: list[list[int]] = [[] for _ in calls]  # what each call leaves to be freed
        for index in last_use.keys() - _placeholders(output):
            self._last_used[last_use[index]].append(index)
        self._affine = {
            place: _AntitheticAffine()
            for place, call in enumerate(self._calls)
            if call.function in _AFFINE
            and not (call.autocast or call.kwargs or isinstance(call.args[0], Placeholder))
            and all(index in antithetic for index in _placeholders(call.args))
        }
        results = tree_leaves([call.result for call in calls])
        sizes = [each.shape.numel() for each in results if isinstance(each, Placeholder)]
        self.largest = max(sizes, default=1)  # the size of the largest intermediate result

    def replay(self, weights: Sequence[Tensor], draw: int | None = None) -> Any:
        """The output at these weights. The draw's number allows shortcuts that vmap cannot take."""
        values = dict(enumerate(weights))

        def filled(leaf: Any) -> Any:
            return values[leaf.index] if type(leaf) is Placeholder else leaf

        for place, call in enumerate(self._calls):
            args = tree_map(filled, call.args)
            kwargs = tree_map(filled, call.kwargs) if call.kwargs else {}
            if call.autocast:
                with torch.autocast(*call.autocast, cache_enabled=False):
                    result = call.function(*args, **kwargs)
            elif draw is None:
                result = call.function(*args, **kwargs)
            else:
                function = REPLACEMENTS.get(call.function, call.function)
                if place in self._affine:
                    result = self._affine[place](draw, function, args)
                else:
                    result = function(*args, **kwargs)
            for found, expected in zip(tree_leaves(result), tree_leaves(call.result), strict=True):
                if type(expected) is Placeholder:
                    if found.shape != expected.shape:
                        raise ReplayMismatch
                    values[expected.index] = found
                elif expected is not ... and found != expected:
                    raise ReplayMismatch
            for index in self._last_used[place]:
                del values[index]
        return tree_map(filled, self._output)


class _AntitheticAffine:
    """An affine call on antithetic weights, which computes only one draw of each pair.

    Every pair's results have the same sum, so after the first pair a subtraction gives the other.
    """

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
    """The calls with each max-pool moved ahead of the increasing activation before it.

    The two commute, and the activation then has fewer numbers to work on.
    """
    uses = Counter(_placeholders([output, *((call.args, call.kwargs) for call in calls)]))
    for place in range(len(calls) - 1):
        activation, pool = calls[place : place + 2]
        if (
            activation.function in _INCREASING
            and pool.function is functional.max_pool2d
            and len(activation.args) == 1
            and all(key == "inplace" and not value for key, value in activation.kwargs.items())
            and pool.args
            and pool.args[0] is activation.result
            and uses[activation.result.index] == 1
        ):
            between = Placeholder(activation.result.index, pool.result.shape)
            args = activation.args + pool.args[1:]
            calls[place] = dataclasses.replace(pool, args=args, result=between)
            calls[place + 1] = dataclasses.replace(activation, args=(between,), result=pool.result)
    return calls
