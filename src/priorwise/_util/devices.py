"""What a device lacks, and how to compute that on the host instead.

Apple's GPUs have no float64, nor kernels for several special functions and decompositions.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

HOST = torch.device("cpu")
LIMITED_TYPES = {"mps"}


def capable(device: torch.device) -> torch.device:
    """The device itself if it has float64 and all kernels, and otherwise the host."""
    return HOST if device.type in LIMITED_TYPES else device


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """A context or decorator in which new tensors are on the host, whatever the default device."""
    # Setting a default device slows every torch call, so it is done only to override another.
    with contextlib.nullcontext() if torch.get_default_device() == HOST else HOST:
        yield


def widest_dtype(like: Tensor) -> torch.dtype:
    """The most precise dtype on the tensor's device."""
    return torch.float32 if like.device.type in LIMITED_TYPES else torch.float64


def as_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the host if its own device has no such type."""
    return tensor.to(capable(tensor.device)).double()


def anywhere(function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result of a function that some devices lack, on the first argument's device."""
    if tensor.device.type not in LIMITED_TYPES:
        return function(tensor, *args, **kwargs)
    others = (each.cpu() if isinstance(each, Tensor) else each for each in args)
    result = function(tensor.cpu(), *others, **kwargs)
    if isinstance(result, Tensor):
        return result.to(tensor.device)
    return tuple(each.to(tensor.device) for each in result)


def can_copy_ahead(source: Tensor, device: torch.device) -> bool:
    """Whether a copy need not block. CUDA stages the host's memory first, and MPS does not."""
    return source.is_cpu and device.type not in LIMITED_TYPES
