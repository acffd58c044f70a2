"""Runs an elementwise Python function over many tensors as one fused kernel.

Read `kernel.py` first: it has the interface, which `fit` and `Variational` share. On a CPU,
`jit.py` compiles the function with LLVM, from `loop.py`'s loop and `simd.py`'s arithmetic.
Anywhere else, `torch_ops.py` runs it as torch operations. `layout.py` packs parameters into the
flat buffers that `fit` gives a kernel.

A dense network's whole step is compiled too. `recorder.py` turns operations on matrices into calls
of the `routines`, and `recording.py` replays those.
"""

from collections.abc import Callable

from torch import Tensor

from priorwise.kernels.jit import CompilationError, JitKernel, can_jit, jit_or_torch, list_kernel
from priorwise.kernels.kernel import Kernel, KernelSpec, ListKernel, Segments
from priorwise.kernels.layout import WIDTH, Layout
from priorwise.kernels.recorder import Buffer, Recorder, padded
from priorwise.kernels.recording import Moving, Stage
from priorwise.kernels.torch_ops import CompiledTorchKernel, TorchKernel, seeded_generator

__all__ = [
    "WIDTH",
    "Buffer",
    "CompilationError",
    "JitKernel",
    "Kernel",
    "KernelSpec",
    "Layout",
    "ListKernel",
    "Moving",
    "Recorder",
    "Segments",
    "Stage",
    "TorchKernel",
    "can_jit",
    "choose_kernel",
    "list_kernel",
    "padded",
    "seeded_generator",
]


def choose_kernel(backend: str, like: Tensor, jittable: bool) -> Callable[..., Kernel]:
    """The kind of kernel for tensors on the device of `like`.

    `backend` is "jit", "tensors" for eager torch operations, or "compiled" for those under
    `torch.compile`. "jit" gives way to "tensors" off the CPU, or if the function is not `jittable`.
    """
    if backend == "jit" and jittable and like.is_cpu:
        return jit_or_torch
    return CompiledTorchKernel if backend == "compiled" else TorchKernel
