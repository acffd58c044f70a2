"""Turns LLVM's text form into a function that runs on this processor, on torch's threads."""

import ctypes
import functools
import threading
from typing import Any

import llvmlite.binding as llvm
import torch

_COMPILING = threading.Lock()
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@functools.cache
def openmp() -> Any:
    """The OpenMP runtime that torch loaded, or None. A second pool would fight it for cores."""
    try:
        process = ctypes.CDLL(None)
        process.GOMP_parallel.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2
        process.GOMP_parallel.restype = None
    except (AttributeError, OSError, TypeError):
        return None
    return process if torch.backends.openmp.is_available() else None


class MachineCode:
    """The module's `serial` and `parallel` functions, each of one pointer."""

    def __init__(self, text: str) -> None:
        with _COMPILING:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten()
            )
            module = llvm.parse_assembly(text)
            module.verify()
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
            self._serial = _Entry(self._engine.get_function_address("serial"))
            self._parallel = self._engine.get_function_address("parallel")

    def run(self, argument: int, threads: int) -> None:
        if threads > 1 and self._parallel:
            openmp().GOMP_parallel(self._parallel, argument, threads, 0)
        else:
            self._serial(argument)
