"""Finds low-rank adapters (LoRA), by their shapes and by running their layers, never by names."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.runtime import uncompiled
from priorwise.models.precision import Precision, without_autograd
from priorwise.models.replica import replicate

_ROWS = 64
_NUDGE = 0.2  # of the frozen output: well above bfloat16's rounding, and nearly linear under DoRA
_LEAST_COSINE = 0.8  # a ReLU between the matrices would give 0.71


class Adapter(NamedTuple):
    """A frozen layer to whose output `scaling * B @ A @ x` is added.

    Attributes:
        a, b: the names of A, which is (rank, inputs), and of B, which is (outputs, rank).
        unit: the size of B's entries at which an A of the fan-in prior's size would add as much
            as the frozen layer gives. It makes a step mean the same at any rank and scaling.
        is_idle: whether B is 0, so that nothing done to A can change the model yet.
    """

    a: str
    b: str
    inputs: int
    unit: float
    is_idle: bool


def find_adapters(model: nn.Module) -> tuple[Adapter, ...]:
    """The adapters whose two matrices are both trainable."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    found: dict[str, Adapter] = {}
    for layer in model.modules():
        matrices = {name: p for name, p in layer.named_parameters() if p.ndim == 2}
        own = {name: names[id(p)] for name, p in matrices.items() if id(p) in names}
        if len(own) != 2 or found.keys() & own.values():
            continue
        a, b = sorted(own, key=lambda name: len(matrices[name]))
        (rank, inputs), (outputs, columns) = matrices[a].shape, matrices[b].shape
        is_frozen_beside = any(
            not p.requires_grad and inputs * outputs in (p.numel(), 2 * p.numel())  # 4-bit pairs
            for p in matrices.values()
        )
        if rank == columns < inputs and is_frozen_beside and (unit := _unit(layer, a, b)):
            found[own[a]] = Adapter(own[a], own[b], inputs, unit, not matrices[b].any())
    return tuple(found.values())


def _unit(layer: nn.Module, a: str, b: str) -> float | None:
    """The `unit` of the layer's adapter, or None if the layer does not compute as one does."""
    like, outputs = layer.get_parameter(a), len(layer.get_parameter(b))
    (rank, inputs), generator = like.shape, torch.Generator().manual_seed(0)

    def signs(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").sign().to(like)

    x, down, up = signs(_ROWS, inputs), signs(rank, inputs) / inputs**0.5, signs(outputs, rank)
    try:
        with without_autograd(like.device), uncompiled(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weights = {a: down, b: torch.zeros_like(up)}
            copy, precision = replicate(layer, weights).eval(), Precision.of(layer)
            frozen, opposite = (precision.call(copy, (each,), {}).float() for each in (x, -x))
            size = (frozen - opposite).norm() / 2  # without the bias
            expected = (x @ down.T @ up.T).float()
            nudge = _NUDGE * size / expected.norm()
            weights[b].copy_(nudge * up)
            change = precision.call(copy, (x,), {}).float() - frozen
            cosine = (change * expected).sum() / (change.norm() * expected.norm())
    except Exception:  # a made-up input need not suit the user's code in any way
        return None
    return float(nudge * size / change.norm()) if cosine > _LEAST_COSINE else None
