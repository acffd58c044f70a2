"""The CPU back end: a kernel as machine code, which runs on torch's threads.

The function is traced once on SIMD vectors, and LLVM compiles the trace. That takes tens of
milliseconds and needs no C++ compiler.
"""

import array
import ctypes
import functools
import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from priorwise.formulas import Program
from priorwise.kernels.kernel import Kernel, KernelSpec, Segments
from priorwise.kernels.layout import WIDTH
from priorwise.kernels.loop import KEY, Extent, emit_module
from priorwise.kernels.simd import SimdOperations
from priorwise.kernels.torch_ops import TorchKernel

_ELEMENTS_PER_THREAD = 4096  # below this, waking a thread costs more than it saves
_COMPILING = threading.Lock()
_EntryPoint = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_log = logging.getLogger(__name__)


def can_jit(*programs: Program) -> bool:
    """Whether all that these programs call has a SIMD version, and machine code can run here."""
    return all(program.runs_on(SimdOperations) for program in programs) and _jit_runs()


@functools.cache
def _jit_runs() -> bool:
    """Where the system denies executable memory, calling compiled code would kill the process."""
    try:
        llvm.check_jit_execution()
        MachineCode("define void @serial(ptr %frame) { ret void }")
    except (OSError, RuntimeError) as error:
        _log.info("Kernels run as torch operations, since the JIT cannot: %s", error)
        return False
    return True


def jit_or_torch(
    spec: KernelSpec, tensors: Sequence[Tensor], segments: Segments | None = None
) -> Kernel:
    """A `JitKernel`, or a `TorchKernel` if LLVM refuses this function or cannot run any."""
    if not _jit_runs():
        return TorchKernel(spec, tensors, segments)
    try:
        return JitKernel(spec, tensors, segments)
    except CompilationError as error:
        _log.info("A kernel runs as torch operations, since LLVM failed: %s", error)
        return TorchKernel(spec, tensors, segments)


class CompilationError(RuntimeError):
    """LLVM could not compile some code."""


class JitKernel(Kernel):
    """A kernel that is one vectorised, parallel loop over raw memory. Autograd does not see it.

    It keeps its tensors and their addresses, so they must not be resized while it is in use.
    """

    def __init__(
        self, spec: KernelSpec, tensors: Sequence[Tensor], segments: Segments | None = None
    ) -> None:
        self._dtype = torch.float64 if tensors[0].dtype is torch.float64 else torch.float32
        self._is_summed = spec.summed is not None
        self._outputs: list[Tensor] = []
        if segments is None:
            self._bind_flat_buffer(spec, tensors)
        else:
            self._bind_separate_tensors(spec, tensors, segments)

    def _bind_flat_buffer(self, spec: KernelSpec, grids: Sequence[Tensor]) -> None:
        """Each member's part of the buffer becomes a segment, with a stream of noise to itself."""
        members, rows, _ = grids[0].shape
        extents = tuple(map(_extent, grids))
        lengths = {Extent.SEGMENT: 1, Extent.ROW: rows, Extent.ELEMENT: rows * WIDTH}
        operands: list[Tensor] = []
        expected: list[int] = []
        for grid, extent in zip(grids, extents, strict=True):
            by_member = [grid] * members if len(grid) == 1 else grid.unbind()
            # A converted copy would not see updates in place.
            if not (grid.dtype is self._dtype and grid.is_cpu and by_member[0].is_contiguous()):
                raise TypeError(
                    "A kernel needs dense rows of one float type on the CPU, not "
                    f"{grid.dtype} on {grid.device} with strides {grid.stride()}."
                )
            operands += by_member
            expected += [lengths[extent]] * members
        no_settings = torch.empty(0, dtype=torch.float64, device="cpu")
        segments = Segments(list(range(members)), [0] * members, no_settings, 0.0)
        self._fill_frame(spec, operands, expected, segments, no_settings)
        self._code = compile_kernel(spec, self._dtype, extents)

    def _bind_separate_tensors(
        self, spec: KernelSpec, tensors: Sequence[Tensor], segments: Segments
    ) -> None:
        dtype, count, table = self._dtype, len(segments.streams), segments.table
        if not (table.dtype is torch.float64 and table.is_cpu):
            table = table.to("cpu", torch.float64)
        inputs = [
            (t if t.dtype is dtype and t.is_cpu else t.to("cpu", dtype)).contiguous()
            for t in tensors
        ]
        templates = inputs[:count] * len(spec.outputs)
        if spec.inputs[-1] == "noise":
            self._outputs = inputs[-count:]
            del templates[:count]
        self._outputs += map(torch.empty_like, templates)
        sizes = [*map(Tensor.numel, inputs[:count])]
        expected = sizes * (len(spec.inputs) + len(spec.outputs))
        self._fill_frame(spec, inputs + self._outputs, expected, segments, table.contiguous())
        self._code = compile_kernel(spec, dtype, None)

    def _fill_frame(
        self,
        spec: KernelSpec,
        operands: list[Tensor],
        expected: list[int],
        segments: Segments,
        table: Tensor,
    ) -> None:
        """Writes the argument of the machine code, which `loop.py` describes.

        Only here do tensors become addresses. A tensor that lacked its `expected` number of
        elements would make the code corrupt memory rather than fail, so this checks them all.
        """
        *addresses, table_address = map(Tensor.data_ptr, [*operands, table])
        if (
            [*map(Tensor.numel, operands)] != expected
            or not all(itertools.compress(addresses, expected))
            or table.numel() < (max(segments.rows) + 1) * len(spec.settings)
        ):
            raise RuntimeError("A weight was resized or freed apart from its scale.")
        self._keep_alive = operands, table
        count = len(segments.streams)
        sizes = expected[:count]
        self._most_threads = max(1, sum(sizes) // _ELEMENTS_PER_THREAD)
        self._floats = array.array("d", [segments.factor] + [0.0] * self._most_threads)
        header = [0, count, self._floats.buffer_info()[0], table_address]
        columns = segments.streams + segments.rows + sizes + addresses
        self._frame = array.array("Q", header + columns)
        self._frame_address = self._frame.buffer_info()[0]

    @property
    def addresses(self) -> tuple[int, int]:
        """Those of its code and its frame, by which other machine code can run it."""
        return self._code.address("work"), self._frame_address

    def __call__(self, key: int) -> list[Tensor]:
        self._frame[KEY] = key
        threads = min(torch.get_num_threads(), self._most_threads)
        self._code.run(self._frame_address, threads)
        if not self._is_summed:
            return self._outputs
        total = sum(self._floats[1 : threads + 1])
        return [*self._outputs, torch.scalar_tensor(total, dtype=self._dtype, device="cpu")]


def _extent(grid: Tensor) -> Extent:
    _, rows, width = grid.shape
    if width > 1:
        return Extent.ELEMENT
    return Extent.SEGMENT if rows == 1 else Extent.ROW


class MachineCode:
    """An LLVM module, compiled for this processor. Its entry points each take one pointer."""

    def __init__(self, text: str) -> None:
        with _COMPILING:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
            )
            try:
                module = llvm.parse_assembly(text)
                module.verify()
                self._engine = llvm.create_mcjit_compiler(module, machine)
                self._engine.finalize_object()
            except RuntimeError as error:
                raise CompilationError(error) from error
            self._serial = _EntryPoint(self._engine.get_function_address("serial"))
            self._parallel = self._engine.get_function_address("parallel")

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)

    def run(self, argument: int, threads: int) -> None:
        if threads > 1 and self._parallel:
            _openmp().GOMP_parallel(self._parallel, argument, threads, 0)
        else:
            self._serial(argument)


@functools.lru_cache(maxsize=256)
def compile_kernel(
    spec: KernelSpec, dtype: torch.dtype, extents: tuple[Extent, ...] | None
) -> MachineCode:
    """The code for a flat buffer whose inputs have these `extents`, or else for separate tensors.

    Sizes and addresses come in the frame, so one compilation serves every model.
    """
    return MachineCode(str(emit_module(spec, dtype, extents, has_threads())))


def has_threads() -> bool:
    """Whether machine code can run on torch's threads."""
    return _openmp() is not None


@functools.cache
def _openmp() -> Any:
    """The OpenMP runtime that torch loaded, or None. A second pool would fight it for cores."""
    try:
        process = ctypes.CDLL(None)
        process.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        process.GOMP_parallel.restype = None
    except (AttributeError, OSError, TypeError) as error:
        _log.info("Kernels run on one thread, since GOMP_parallel was not found: %s", error)
        return None
    if not torch.backends.openmp.is_available():
        _log.info("Kernels run on one thread, since torch was built without OpenMP.")
        return None
    return process
