"""An elementwise function of many weights, in memory that does not grow with its graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK = 1024  # weights


def in_chunks(function: Callable[..., Tensor], *vectors: Tensor) -> Tensor:
    """`function(*vectors)`, a chunk at a time. The backward pass keeps only its gradients."""
    if torch.is_grad_enabled() and any(vector.requires_grad for vector in vectors):
        return _EagerGradients.apply(function, *vectors)
    with torch.no_grad():
        return _map_chunks(function, vectors)


def _map_chunks(function: Callable[..., Tensor], vectors: Sequence[Tensor]) -> Tensor:
    chunks = zip(*(vector.split(CHUNK) for vector in vectors), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


class _EagerGradients(torch.autograd.Function):
    """An elementwise function that is differentiated in the forward pass, chunk by chunk."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *vectors: Tensor) -> Tensor:
        needed = ctx.needs_input_grad[1:]

        @torch.enable_grad()
        def value_and_grads(*chunk: Tensor) -> Tensor:
            leaves = [x.detach().requires_grad_(n) for x, n in zip(chunk, needed, strict=True)]
            value = function(*leaves)
            return torch.stack([value.detach(), *_grads(value, leaves, create_graph=False)], 1)

        results = _map_chunks(value_and_grads, vectors)
        ctx.function = function
        ctx.save_for_backward(results[:, 1:], *vectors)
        return results[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, *vectors = ctx.saved_tensors
        grads = iter(saved.unbind(1))
        if torch.is_grad_enabled():  # second derivatives need the whole graph after all
            views = [vector.view_as(vector) for vector in vectors]
            grads = iter(_grads(_map_chunks(ctx.function, views), views, create_graph=True))
        return tuple(grad_outputs[0] * next(grads) if n else None for n in ctx.needs_input_grad)


def _grads(value: Tensor, inputs: list[Tensor], *, create_graph: bool) -> tuple[Tensor, ...]:
    """The elementwise derivatives of `value` in those inputs that require one."""
    wanted = [x for x in inputs if x.requires_grad]
    if not value.requires_grad:
        return tuple(map(torch.zeros_like, wanted))
    total = value.sum()
    return torch.autograd.grad(total, wanted, create_graph=create_graph, materialize_grads=True)
