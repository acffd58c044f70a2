"""The back end for accelerators: the fused pass as torch operations."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from priorwise.objective.formulas import TensorOperations
from priorwise.training.lanes.kernel import Elementwise

_log = logging.getLogger(__name__)


class TensorKernel:
    """Applies an elementwise function to tensors in place, fused by torch.compile if asked.

    Its noise comes from the device's generator, which a CUDA graph can replay with new numbers.
    """

    def __init__(self, function: Elementwise, tensors: Mapping[str, Tensor], compiled: bool):
        self._function, self._tensors = function, dict(tensors)
        like = next(iter(tensors.values()))
        self._ops = TensorOperations(like.dtype, like.device)
        self._compiled = (
            torch.compile(self._apply, fullgraph=True, dynamic=False) if compiled else None
        )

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
                return self._compiled()
            except Exception as error:  # compiling fails before anything is written
                _log.info("Training without torch.compile, which failed: %s", error)
                self._compiled = None
        return self._apply()
