"""Finds one pass of the model in autograd's graph."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

_DEEPEST_OUTPUT = 4


def results(value: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Tensor]:
    """The computed tensors in any container or object. A view's base stands for it, since a
    change in place would take the view's hooks out of the graph."""
    if isinstance(value, Tensor):
        base = value if value._base is None else value._base
        if base.grad_fn is not None:
            yield base
    elif depth and not isinstance(value, nn.Module):
        parts = (
            value if isinstance(value, tuple | list | Mapping) else getattr(value, "__dict__", ())
        )
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from results(part, depth - 1)


def nodes_between(ends: Iterable[Any], starts: Iterable[Any]) -> Iterator[Any]:
    """Autograd's nodes from `ends` back to the leaves, short of `starts` and of any draw."""
    pending, seen = list(ends), {None, *starts}
    while pending:
        node = pending.pop()
        if node not in seen and not hasattr(node, "slopes"):
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
