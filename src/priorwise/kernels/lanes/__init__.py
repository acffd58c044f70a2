"""The CPU back end: runs a Python function of tensors as one vectorised, parallel loop.

The function is traced once with `Lanes` in place of tensors, and LLVM compiles the trace. That
takes tens of milliseconds and needs no C++ compiler.
"""

from priorwise.kernels.lanes.functions import LaneOperations
from priorwise.kernels.lanes.kernel import Kernel
from priorwise.kernels.lanes.values import WIDTH

__all__ = ["WIDTH", "Kernel", "LaneOperations"]
