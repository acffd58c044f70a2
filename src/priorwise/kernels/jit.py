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
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm
import torch
from torch import Tensor

from priorwise.formulas import Program
from priorwise.kernels.kernel import Kernel, KernelSpec, ListKernel, Segments, working_dtype
from priorwise.kernels.layout import WIDTH
from priorwise.kernels.loop import KEY, Extent, emit_module
from priorwise.kernels.simd import SimdOperations
from priorwise.kernels.torch_ops import TorchKernel, TorchListKernel

T = TypeVar("T")
_ELEMENTS_PER_THREAD = 4096  # below this, waking a thread costs more than it saves
_CPU = torch.device("cpu")
_RESIZED = "A weight was resized or freed apart from its scale."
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


def jit_or_torch(spec: KernelSpec, tensors: Sequence[Tensor]) -> Kernel:
    """A `JitKernel`, or a `TorchKernel` if LLVM refuses this function or cannot run any."""
    return _if_it_compiles(JitKernel, spec, tensors) or TorchKernel(spec, tensors)


def list_kernel(spec: KernelSpec, segments: Segments, jit: bool) -> ListKernel:
    """A `JitListKernel` if `jit` is asked for and LLVM obliges, or else a `TorchListKernel`."""
    compiled = _if_it_compiles(JitListKernel, spec, segments) if jit else None
    return compiled or TorchListKernel(spec, segments)


def _if_it_compiles(kind: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return kind(*arguments) if _jit_runs() else None
    except CompilationError as error:
        _log.info("A kernel runs as torch operations, since LLVM failed: %s", error)
        return None


class CompilationError(RuntimeError):
    """LLVM could not compile some code."""


class JitKernel(Kernel):
    """A kernel that is one vectorised, parallel loop over raw memory. Autograd does not see it.

    It keeps its tensors and their addresses, so they must not be resized while it is in use.
    """

    def __init__(self, spec: KernelSpec, tensors: Sequence[Tensor]) -> None:
        """Each member's part of the buffer becomes a segment, with a stream of noise to itself."""
        dtype, (members, rows, _) = working_dtype(tensors[0].dtype), tensors[0].shape
        extents = tuple(map(_extent, tensors))
        lengths = {Extent.SEGMENT: 1, Extent.ROW: rows, Extent.ELEMENT: rows * WIDTH}
        self._operands: list[Tensor] = []
        expected: list[int] = []
        for grid, extent in zip(tensors, extents, strict=True):
            by_member = [grid] * members if len(grid) == 1 else grid.unbind()
            # A converted copy would not see updates in place.
            if not (grid.dtype is dtype and grid.is_cpu and by_member[0].is_contiguous()):
                raise TypeError(
                    "A kernel needs dense rows of one float type on the CPU, not "
                    f"{grid.dtype} on {grid.device} with strides {grid.stride()}."
                )
            self._operands += by_member
            expected += [lengths[extent]] * members
        sizes, addresses = expected[:members], _addresses(self._operands, expected)
        self._most_threads = sum(sizes) // _ELEMENTS_PER_THREAD or 1
        header = [0, members, 0, 0]  # it has no floats and no table
        self._frame = array.array("Q", [*header, *range(members), *[0] * members, *sizes])
        self._frame.extend(addresses)
        self._frame_address = self._frame.buffer_info()[0]
        self._code = compile_kernel(spec, dtype, extents)

    @property
    def addresses(self) -> tuple[int, int]:
        """Those of its code and its frame, by which other machine code can run it."""
        return self._code.address("work"), self._frame_address

    def __call__(self, key: int) -> None:
        self._frame[KEY] = key
        self._code.run(self._frame_address, min(torch.get_num_threads(), self._most_threads))


class JitListKernel(ListKernel):
    """The same loop over separate tensors. Each call writes a frame of its own, which `loop.py`
    describes, so the tensors may be moved or replaced between calls."""

    def __init__(self, spec: KernelSpec, segments: Segments) -> None:
        self._dtype, self._count = working_dtype(segments.dtype), len(segments.streams)
        self._code = compile_kernel(spec, self._dtype, None)
        self._columns = segments.streams + segments.rows
        self._settings = (max(segments.rows) + 1) * len(spec.settings)
        self._inputs, self._is_summed = len(spec.inputs), spec.summed is not None
        self._overwrites_noise = spec.inputs[-1] == "noise"
        self._new_outputs = len(spec.outputs) - self._overwrites_noise

    def __call__(
        self, tensors: Sequence[Tensor], table: Tensor, factor: Any, key: int
    ) -> list[Tensor]:
        dtype, count = self._dtype, self._count
        inputs = [
            t if t.dtype is dtype and t.is_cpu and t.is_contiguous() else _dense(t, dtype)
            for t in tensors
        ]
        if not (table.dtype is torch.float64 and table.is_cpu and table.is_contiguous()):
            table = _dense(table, torch.float64)
        if table.numel() < self._settings:
            raise RuntimeError(_RESIZED)
        templates = inputs[:count]
        sizes = [*map(Tensor.numel, templates)]
        addresses = _addresses(inputs, sizes * self._inputs)
        outputs = inputs[-count:] if self._overwrites_noise else []
        outputs += map(torch.empty_like, templates * self._new_outputs)
        addresses += map(Tensor.data_ptr, outputs)

        threads = sum(sizes) // _ELEMENTS_PER_THREAD
        threads = min(torch.get_num_threads(), threads) if threads > 1 else 1
        floats = array.array("d", [factor] + [0.0] * threads)
        header = [key, count, floats.buffer_info()[0], table.data_ptr()]
        frame = array.array("Q", header + self._columns + sizes + addresses)
        self._code.run(frame.buffer_info()[0], threads)
        if self._is_summed:
            outputs.append(torch.scalar_tensor(sum(floats[1:]), dtype=dtype, device=_CPU))
        return outputs


def _addresses(operands: list[Tensor], expected: list[int]) -> list[int]:
    """Where the operands are now. One that lacked its `expected` number of elements would make the
    code corrupt memory rather than fail, so this checks them all."""
    addresses = [*map(Tensor.data_ptr, operands)]
    is_freed = 0 in addresses and not all(itertools.compress(addresses, expected))
    if is_freed or [*map(Tensor.numel, operands)] != expected:
        raise RuntimeError(_RESIZED)
    return addresses


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(_CPU, dtype).contiguous()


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
