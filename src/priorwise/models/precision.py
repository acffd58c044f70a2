"""The number formats that a model runs in. Data, posteriors and losses are never in 16 bits."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.containers import map_within

_HALVES = (torch.bfloat16, torch.float16)


def no_autocast(device: torch.device) -> torch.autocast:
    """A context that keeps a caller's autocast away from weights that change in place.

    Autocast would go on using its cast of the first draw. A model may still use it inside.
    """
    return torch.autocast(device.type, enabled=False, cache_enabled=False)


@contextlib.contextmanager
def without_autograd(device: torch.device) -> Iterator[None]:
    """The modes for prediction, whatever the caller's: no gradients and no autocast.

    Inference mode is off too, since what is made under it could not be reused outside it.
    """
    with torch.inference_mode(False), torch.no_grad(), no_autocast(device):
        yield


def at_least_float32(tensor: Tensor) -> Tensor:
    """The tensor as float32 if it is in 16 bits, and otherwise itself."""
    return tensor.float() if tensor.dtype in _HALVES else tensor


@dataclass(frozen=True)
class Precision:
    """How to call a model that runs in 16 bits, wholly or in part.

    `inputs` is the format that its floating inputs must have, and `autocast` the one to run under.
    """

    device: str = "cpu"
    inputs: torch.dtype | None = None
    autocast: torch.dtype | None = None

    @classmethod
    def of(cls, model: nn.Module, autocast: torch.dtype | None = None) -> "Precision":
        """The model's precision. If it mixes bfloat16 with float32, it always gets autocast."""
        parameters = [p for p in model.parameters() if p.is_floating_point()]
        dtypes = {p.dtype for p in parameters}
        if dtypes == {torch.bfloat16, torch.float32}:
            autocast = autocast or torch.bfloat16
        inputs = parameters[0].dtype if parameters[0].dtype in _HALVES else None
        return cls(parameters[0].device.type, inputs, autocast)

    @property
    def is_plain(self) -> bool:
        """Whether the model runs wholly in float32 or float64."""
        return self.inputs is None and self.autocast is None

    def call(self, function: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:
        """`function(*args, **kwargs)`, in this precision."""
        if self.inputs:
            args, kwargs = map_within(self._narrowed, (args, kwargs))
        if self.autocast is None:
            return function(*args, **kwargs)
        with torch.autocast(self.device, self.autocast, cache_enabled=False):
            return function(*args, **kwargs)

    def _narrowed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.inputs) if tensor.is_floating_point() else tensor
