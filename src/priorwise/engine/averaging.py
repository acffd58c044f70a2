"""The weighted average of a search's last states, which is steadier than any of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise.formulas.tensors import widest_dtype


class Average:
    def __init__(self) -> None:
        self._means: list[Tensor] = []
        self._total = 0.0

    def add(self, tensors: Sequence[Tensor], weight: float) -> None:
        self._total += weight
        self._means = self._means or [t.to(widest_dtype(t), copy=True) for t in tensors]
        for mean, tensor in zip(self._means, tensors, strict=True):
            mean.lerp_(tensor.to(mean.dtype), weight / self._total)

    def state(self) -> list[Any]:
        return [self._total, *self._means]

    def restore(self, state: Sequence[Any], device: torch.device) -> None:
        self._total, self._means = state[0], [mean.to(device) for mean in state[1:]]

    def write_into(self, tensors: Sequence[Tensor]) -> None:
        for mean, tensor in zip(self._means, tensors, strict=True):
            tensor.copy_(mean)
