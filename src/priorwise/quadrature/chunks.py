"""An elementwise function of many weights, in memory that does not grow with its own graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CHUNK = 1024


def in_chunks(function: Callable[..., Tensor], *vectors: Tensor) -> Tensor:
    """`function(*vectors)`. Only the slopes of each chunk are kept for the backward pass."""
    if torch.is_grad_enabled() and any(vector.requires_grad for vector in vectors):
        return _Chunked.apply(function, *vectors)
    with torch.no_grad():
        return _joined(function, vectors)


def _joined(function: Callable[..., Tensor], vectors: tuple[Tensor, ...]) -> Tensor:
    chunks = zip(*(vector.split(CHUNK) for vector in vectors), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *vectors: Tensor) -> Tensor:
        needed = ctx.needs_input_grad[1:]

        @torch.enable_grad()
        def with_slopes(*chunk: Tensor) -> Tensor:
            leaves = [x.detach().requires_grad_(n) for x, n in zip(chunk, needed, strict=True)]
            value = function(*leaves)
            return torch.stack([value.detach(), *_slopes(value, leaves, False)], 1)

        results = _joined(with_slopes, vectors)
        ctx.function = function
        ctx.save_for_backward(results[:, 1:], *vectors)
        return results[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved, *vectors = ctx.saved_tensors
        slopes = iter(saved.unbind(1))
        if torch.is_grad_enabled():  # second derivatives need the whole graph after all
            views = [vector.view_as(vector) for vector in vectors]
            slopes = iter(_slopes(_joined(ctx.function, tuple(views)), views, True))
        return tuple(upstream[0] * next(slopes) if n else None for n in ctx.needs_input_grad)


def _slopes(value: Tensor, inputs: list[Tensor], keep_graph: bool) -> tuple[Tensor, ...]:
    wanted = [x for x in inputs if x.requires_grad]
    if not value.requires_grad:
        return tuple(map(torch.zeros_like, wanted))
    return torch.autograd.grad(value.sum(), wanted, create_graph=keep_graph, materialize_grads=True)
