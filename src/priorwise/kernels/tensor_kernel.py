"""The back end for accelerators: the fused pass as torch operations."""

import logging
import types
from collections.abc import Mapping

import torch
from torch import Tensor

from priorwise.formulas import TensorOperations
from priorwise.kernels.lanes.kernel import Elementwise

_log = logging.getLogger(__name__)


class TensorKernel:
    """Applies an elementwise function to tensors in place, fused by torch.compile if asked.

    Its noise comes from the device's generator, which a CUDA graph can replay with new numbers.
    """

    def __init__(self, function: Elementwise, tensors: Mapping[str, Tensor], compiled: bool):
        self._function, self._tensors = function, dict(tensors)
        like = next(iter(tensors.values()))
        self._ops = TensorOperations(like.dtype, like.device)
        self._compiled = None
        if compiled:
            # Torch limits the compilations of one code object, so each kernel brings its own.
            own = types.FunctionType(TensorKernel._apply.__code__.replace(), globals())
            self._compiled = torch.compile(own, fullgraph=True, dynamic=False)

    @property
    def compiled(self) -> bool:
        return self._compiled is not None

    def _apply(self) -> None:
        like = self._tensors["location"]
        new = self._function(self._ops, lambda: torch.rand_like(like), self._tensors)
        for name, value in new.items():
            self._tensors[name].copy_(self._ops.lift(value))

    @torch.no_grad()
    def __call__(self, key: int) -> None:
        if self._compiled is not None:
            try:
                return self._compiled(self)
            except Exception as error:  # compiling fails before anything is written
                _log.info("Training without torch.compile, which failed: %s", error)
                self._compiled = None
        return self._apply()
