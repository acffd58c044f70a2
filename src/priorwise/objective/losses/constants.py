"""Settings that hold one number per class or output: as plain data, and as tensors."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.errors import ObjectiveError

Numbers = float | tuple[float, ...]


def positive_numbers(name: str, given: Any, *, or_zero: bool = False) -> Numbers:
    """A number as a float, and a list, array or tensor of them as a tuple."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        if isinstance(given, Iterable) and not isinstance(given, str):
            raise ObjectiveError(f"{name} must be numbers in a list, in order, not {given!r}.")
        return number(name, given, above=0)
    values = tuple(0.0 if or_zero and x == 0 else number(name, x, above=0) for x in given)
    if not any(values):
        raise ObjectiveError(f"{name} must hold at least one number above 0, not {given!r}.")
    return values


def check_length(name: str, values: Any, wanted: int, things: str) -> None:
    if isinstance(values, tuple) and len(values) != wanted:
        raise ObjectiveError(
            f"{name} has {len(values)} values, but the model has {wanted} {things}. "
            "Give one for each."
        )


def constant(values: Numbers, like: Tensor) -> Tensor:
    """Made once, since a captured GPU step cannot copy from the host."""
    return _constant(values, like.dtype, like.device)


@functools.cache
def _constant(values: Numbers, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)
