"""Keeps a layer from shrinking if code that its graph does not show relies on its size.

A parent that cannot be traced may call a child's layers one by one or read their weights, and
any forward may read a width. So a copy of the model runs with those layers watched.
"""

import contextlib
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from priorwise.compression.structure import WIDTHS, Layer
from priorwise.compression.tracing import every_way
from priorwise.data.batches import Batch
from priorwise.models.replica import call, replicate, uncompiled

# What depends on the number of a module's outputs (axis 0), and of its inputs (axis 1).
_SIZED = [
    {*widths, "forward", "weight", "bias", "running_mean", "running_var"} for widths in WIDTHS
]
_CONTAINERS = ("torch.nn.", "torch._dynamo.")


@torch.no_grad()
@uncompiled()
def confirmed(model: nn.Module, layers: list[Layer], batch: Batch | None) -> list[Layer]:
    """The layers, less the readers of each that may be in use elsewhere."""
    if not any(layer.readers for layer in layers):
        return layers
    copy = replicate(model, {})
    watch = _Watch(copy, layers)
    if batch is not None:
        call(copy.eval(), batch.map(torch.clone))
        with contextlib.suppress(Exception):  # batch norm cannot train on one row
            call(copy.train(), batch.map(torch.clone))
    every_way(copy.train())
    followed = every_way(copy.eval())[1] or batch is not None

    # Torch's own containers only call a part, so there its own code is all that matters.
    known = {own.part for own in layers if followed or _only_torch_above(model, own.part)}
    for part in () if followed else known - {""}:
        watch.trace(copy.get_submodule(part), part)

    def is_safe(layer: Layer) -> bool:
        used = any(watch.used[name] & _SIZED[axis] for name, axis in layer.resized(model))
        return not used and layer.part in known

    return [layer if is_safe(layer) else replace(layer, readers=()) for layer in layers]


def _only_torch_above(model: nn.Module, part: str) -> bool:
    path = part.split(".") if part else []
    parents = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    return all(type(parent).__module__.startswith(_CONTAINERS) for parent in parents)


class _Watch:
    """`used` has, by module, the attributes that the user's own code has read. A call from
    outside the module's part counts as reading its `forward`."""

    def __init__(self, model: nn.Module, layers: list[Layer]) -> None:
        parts = {name: layer.part for layer in layers for name, _ in layer.resized(model)}
        self.used: dict[str, set[str]] = {name: set() for name in parts}
        self._running = Counter({"": 1})
        for part in set(parts.values()) - {""}:
            self._count_calls(model.get_submodule(part), part)
        for name, part in parts.items():
            self._note_uses(model.get_submodule(name), self.used[name], part)

    def trace(self, module: nn.Module, part: str) -> None:
        """On its own, as if its parent had called it."""
        self._running[part] += 1
        every_way(module.train())
        every_way(module.eval())
        self._running[part] -= 1

    def _count_calls(self, module: nn.Module, part: str) -> None:
        module.register_forward_pre_hook(lambda *_: self._running.update([part]))
        module.register_forward_hook(lambda *_: self._running.subtract([part]), always_call=True)

    def _note_uses(self, module: nn.Module, used: set[str], part: str) -> None:
        running = self._running
        kind: Any = type(module)

        class Watched(kind):
            __module__ = kind.__module__  # by which torch.fx knows the layers to leave whole

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                if running[part] < 1:
                    used.add("forward")
                return super().__call__(*args, **kwargs)

            def __getattribute__(self, name: str) -> Any:
                if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
                    used.add(name)
                return super().__getattribute__(name)

        module.__class__ = Watched
