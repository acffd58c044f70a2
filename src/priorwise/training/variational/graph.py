"""A draw as one node of autograd's graph, and the part of the graph that one pass adds to it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_DEEPEST_OUTPUT = 4


class Draw(torch.autograd.Function):
    """The key can give its noise again, so backward may pass through it many times, as it does
    from reentrant checkpoints. Under `create_graph`, `slopes` is called with gradients enabled,
    and must record its work."""

    @staticmethod
    def forward(ctx: Any, weights: Callable, slopes: Callable, *parameters: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.slopes = slopes
        return tuple(weights())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        dense = [g.to_dense() if g is not None and g.is_sparse else g for g in gradients]
        return None, None, *ctx.slopes(dense)


def results(value: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Tensor]:
    """The computed tensors in any container or object. A view's base stands for it, since a
    change in place would take the view's hooks out of the graph."""
    if isinstance(value, Tensor):
        base = value if value._base is None else value._base
        if base.grad_fn is not None:
            yield base
    elif depth and not isinstance(value, nn.Module):
        if not isinstance(value, tuple | list):
            value = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).values()
        for part in value:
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
