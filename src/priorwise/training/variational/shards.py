"""Parameters that FSDP2 has spread over ranks. A plain tensor is its own only shard."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def units_among(modules: Iterable[nn.Module]) -> list[Any]:
    """Those that `fully_shard` was called on. Importing FSDP to ask would take a second."""
    return [module for module in modules if hasattr(type(module), "reshard")]


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Gathers it. Its gradient is averaged over the ranks, as FSDP averages the others."""
    if not is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Partial

    return tensor.full_tensor(grad_placements=[Partial("avg")] * tensor.device_mesh.ndim)


def summed(value: Tensor, like: Any) -> Tensor:
    """The total of each shard's `value`. Only this rank's own term has a gradient here."""
    if not is_sharded(like):
        return value
    total = value.detach().clone()
    for axis, placement in enumerate(like.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(total, group=like.device_mesh.get_group(axis))
    return total + (value - value.detach())


def agreed(key: int, like: Any) -> int:
    """One key for the ranks that hold copies of a shard, whose gradients must stay equal."""
    for axis, placement in enumerate(like.placements if is_sharded(like) else ()):
        if placement.is_replicate():
            shared = torch.tensor(key, device=like.device)
            torch.distributed.broadcast(shared, group=like.device_mesh.get_group(axis), group_src=0)
            key = int(shared)
    return key
