"""A guard against shrinking a layer whose size matters to code that its graph does not show.

A parent that cannot be traced may call a child's layers one by one or read their weights, and any
forward may read a width. So a copy of the model runs with those layers watched. Watching swaps a
module's class and inspects the caller's frame, which is why it never touches the user's model.
"""

import contextlib
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from priorwise._util import compat
from priorwise._util.runtime import uncompiled
from priorwise.compression.graphs import trace_branches
from priorwise.compression.structure import WIDTH_ATTRIBUTES, HiddenLayer
from priorwise.data.batches import Batch
from priorwise.models.replica import call, replicate

# The attributes that change with the number of a module's outputs, and of its inputs.
_SIZE_DEPENDENT = {
    axis: {*widths, "forward", "weight", "bias", "running_mean", "running_var"}
    for axis, widths in WIDTH_ATTRIBUTES.items()
}
_CONTAINER_PACKAGES = ("torch.nn.", f"{compat.COMPILER_PACKAGE}.")


@torch.no_grad()
@uncompiled()
def without_unsafe_shrinking(
    model: nn.Module, layers: list[HiddenLayer], batch: Batch | None
) -> list[HiddenLayer]:
    """The same layers, but any whose size may matter elsewhere loses its consumers.

    Such a layer is then pruned by zeroing rows, and keeps its shape.
    """
    if not any(layer.consumers for layer in layers):
        return layers
    copy = replicate(model, {})
    watcher = _AttributeWatcher(copy, layers)
    if batch is not None:
        call(copy.eval(), batch.map(torch.clone))
        with contextlib.suppress(Exception):  # batch norm cannot train on one row
            call(copy.train(), batch.map(torch.clone))
    trace_branches(copy.train())
    _, traced_fully = trace_branches(copy.eval())

    observed = {layer.scope for layer in layers}
    if batch is None and not traced_fully:
        # Torch's containers only call their children, so below them a scope can be traced alone.
        observed = {scope for scope in observed if _has_only_torch_parents(model, scope)}
        for scope in observed - {""}:
            watcher.trace(copy.get_submodule(scope), scope)

    def is_safe(layer: HiddenLayer) -> bool:
        resized = layer.resized(model)
        is_used = any(watcher.used[name] & _SIZE_DEPENDENT[axis] for name, axis in resized)
        return layer.scope in observed and not is_used

    return [layer if is_safe(layer) else replace(layer, consumers=()) for layer in layers]


def _has_only_torch_parents(model: nn.Module, scope: str) -> bool:
    path = scope.split(".") if scope else []
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return all(type(parent).__module__.startswith(_CONTAINER_PACKAGES) for parent in parents)


class _AttributeWatcher:
    """A record of the attributes that the user's code reads from the modules that would shrink.

    `used` has them by module. A call from outside a module's scope counts as reading `forward`.
    """

    def __init__(self, model: nn.Module, layers: list[HiddenLayer]) -> None:
        scopes = {name: layer.scope for layer in layers for name, _ in layer.resized(model)}
        self.used: dict[str, set[str]] = {name: set() for name in scopes}
        self._depth = Counter({"": 1})  # the calls of each scope that are under way
        for scope in set(scopes.values()) - {""}:
            self._count_calls(model.get_submodule(scope), scope)
        for name, scope in scopes.items():
            self._watch(model.get_submodule(name), self.used[name], scope)

    def trace(self, module: nn.Module, scope: str) -> None:
        """Traces one scope's module alone, as if its parent had called it."""
        self._depth[scope] += 1
        trace_branches(module.train())
        trace_branches(module.eval())
        self._depth[scope] -= 1

    def _count_calls(self, module: nn.Module, scope: str) -> None:
        module.register_forward_pre_hook(lambda *_: self._depth.update([scope]))
        module.register_forward_hook(lambda *_: self._depth.subtract([scope]), always_call=True)

    def _watch(self, module: nn.Module, used: set[str], scope: str) -> None:
        depth = self._depth
        base: Any = type(module)

        class Watched(base):
            """The module's class, with a note of each use from outside torch."""

            __module__ = base.__module__  # by which torch.fx knows the layers to leave whole

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                if depth[scope] < 1:
                    used.add("forward")
                return super().__call__(*args, **kwargs)

            def __getattribute__(self, name: str) -> Any:
                caller = sys._getframe(1).f_globals.get("__name__", "")
                if not caller.startswith("torch."):
                    used.add(name)
                return super().__getattribute__(name)

        module.__class__ = Watched
