"""A list of calls to compiled routines, which is replayed for many steps with no Python between.

It is to a CPU what a CUDA graph is to a GPU. Each argument of a call is a linear function of the
loops' counters, so one list serves every step, every sample of the weights and every thread.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir

from priorwise.kernels.control import (
    add_entry_points,
    call_openmp,
    for_range,
    share,
    work_function,
)
from priorwise.kernels.jit import MachineCode, has_threads
from priorwise.kernels.routines import Emitter
from priorwise.kernels.simd import INT32, INT64, float_type

_MOST_ARGUMENTS = 24  # counting the routine's own address
_STEPS, _NUMBER, _STAGES, _HEADER = range(4)
_STAGE_FIELDS = 7  # in the header, in the order that `_emit_stage` unpacks them


class Moving(NamedTuple):
    """An integer, often an address: `first`, plus each other field times the counter of its name.

    `step` counts from 0 in each replay, and `number` from what the replay is given.
    `thread` picks scratch memory, and is 0 where the threads share each call.
    """

    first: int
    step: int = 0
    number: int = 0
    sample: int = 0
    member: int = 0
    chunk: int = 0
    thread: int = 0

    def plus(self, offset: int) -> "Moving":
        return self._replace(first=self.first + offset)


@dataclass
class Stage:
    """Calls that are made for each of some samples, and each chunk of a batch's rows.

    The threads take some samples each, or with `shares_calls` a part of every call. The replay ends
    after a stage in which one of its samples' entries at the `watched` address is not finite.
    """

    samples: int = 1
    samples_per_member: int = 1
    chunks: int = 1
    shares_calls: bool = False
    watched: int = 0
    calls: list[tuple[tuple, Sequence[int | Moving]]] = field(default_factory=list)


class Recording:
    """Stages as machine code. A call's routine is a method of `Emitter`, followed by its settings.

    Whoever gave it addresses must keep their memory alive.
    """

    def __init__(self, stages: Sequence[Stage], dtype: torch.dtype) -> None:
        self._code = _interpreter(dtype)
        addresses = _compiled({routine for each in stages for routine, _ in each.calls}, dtype)
        self._calls, header = [], [0, 0, len(stages)]
        for stage in stages:
            calls = np.zeros((len(stage.calls), len(Moving._fields), _MOST_ARGUMENTS), np.uint64)
            for call, (routine, arguments) in zip(calls, stage.calls, strict=True):
                given = [addresses[routine], *arguments]
                call.T[: len(given)] = np.array(
                    [a if isinstance(a, Moving) else Moving(a) for a in given], np.uint64
                )
            self._calls.append(calls)
            header += [calls.ctypes.data, len(calls), stage.samples, stage.samples_per_member]
            header += [stage.chunks, stage.shares_calls, stage.watched]
        self._header = np.array(header, np.int64)
        self._address = self._header.ctypes.data

    def replay(self, steps: int, number: int, threads: int) -> None:
        self._header[_STEPS], self._header[_NUMBER] = steps, number
        self._code.run(self._address, threads)


_ROUTINES: dict[tuple[tuple, torch.dtype], tuple[int, MachineCode]] = {}  # address, and its owner


def _compiled(routines: set[tuple], dtype: torch.dtype) -> dict[tuple, int]:
    """The address of each routine. Those that are new to this process are compiled together."""
    if missing := [routine for routine in routines if (routine, dtype) not in _ROUTINES]:
        module = ir.Module()
        for number, routine in enumerate(missing):
            Emitter(work_function(module, f"routine{number}"), float_type(dtype)).emit(*routine)
        code = MachineCode(str(module))
        for number, routine in enumerate(missing):
            _ROUTINES.setdefault((routine, dtype), (code.address(f"routine{number}"), code))
    return {routine: _ROUTINES[routine, dtype][0] for routine in routines}


@functools.cache
def _interpreter(dtype: torch.dtype) -> MachineCode:
    work = work_function(ir.Module())
    _InterpreterEmitter(work, float_type(dtype)).emit()
    add_entry_points(work, has_threads())
    return MachineCode(str(work.module))


class _InterpreterEmitter:
    """Emits the loops that one thread runs: over steps, stages, samples, chunks and calls."""

    def __init__(self, work: ir.Function, element: ir.Type) -> None:
        self._header, self._thread, self._threads = work.args
        self._b, self._element = ir.IRBuilder(work.append_basic_block()), element
        self._all_arguments = ir.VectorType(INT64, _MOST_ARGUMENTS)
        self._arguments = self._b.alloca(self._all_arguments)

    def emit(self) -> None:
        b = self._b
        steps, number, stages = (self._read(INT64(index)) for index in (_STEPS, _NUMBER, _STAGES))
        with for_range(b, INT64(0), steps) as step, for_range(b, INT64(0), stages) as stage:
            first = b.add(INT64(_HEADER), b.mul(stage, INT64(_STAGE_FIELDS)))
            fields = [self._read(b.add(first, INT64(index))) for index in range(_STAGE_FIELDS)]
            self._emit_stage(step, b.add(number, step), *fields)
        b.ret_void()

    def _read(self, index: ir.Value) -> ir.Value:
        return self._b.load(self._b.gep(self._header, [index]))

    def _emit_stage(self, step: ir.Value, number: ir.Value, *fields: ir.Value) -> None:
        b, zero, one = self._b, INT64(0), INT64(1)
        address, calls, samples, per_member, chunks, shares_calls, watched = fields
        shares = b.icmp_signed("!=", shares_calls, zero)
        owner, owners = b.select(shares, zero, self._thread), b.select(shares, one, self._threads)
        part = b.select(shares, self._thread, zero), b.select(shares, self._threads, one)
        table = b.inttoptr(address, INT64.as_pointer())
        with for_range(b, *share(b, samples, owner, owners)) as sample:
            member = b.udiv(sample, per_member)
            with for_range(b, zero, chunks) as chunk, for_range(b, zero, calls) as call:
                counters = Moving(
                    0,
                    step=step,
                    number=number,
                    sample=sample,
                    member=member,
                    chunk=chunk,
                    thread=owner,
                )
                self._emit_call(table, call, counters[1:], part)
                self._wait(part[1])
        self._wait(owners)
        with b.if_then(b.icmp_signed("!=", watched, zero)):
            self._return_unless_finite(watched, step, samples)

    def _emit_call(
        self, table: ir.Value, call: ir.Value, counters: Sequence[Any], part: Sequence[Any]
    ) -> None:
        b, kind = self._b, self._all_arguments
        first = b.gep(table, [b.mul(call, INT64(len(Moving._fields) * _MOST_ARGUMENTS))])
        total, *rates = (
            b.load(
                b.bitcast(b.gep(first, [INT64(k * _MOST_ARGUMENTS)]), kind.as_pointer()), align=8
            )
            for k in range(len(Moving._fields))
        )
        everywhere = ir.VectorType(INT32, _MOST_ARGUMENTS)(None)
        for rate, counter in zip(rates, counters, strict=True):
            alone = b.insert_element(kind(None), counter, INT32(0))
            total = b.add(total, b.mul(rate, b.shuffle_vector(alone, alone, everywhere)))
        b.store(total, self._arguments)
        routine = b.inttoptr(b.extract_element(total, INT32(0)), b.function.type)
        b.call(routine, [b.bitcast(self._arguments, INT64.as_pointer()), *part])

    def _wait(self, threads: ir.Value) -> None:
        if has_threads():
            with self._b.if_then(self._b.icmp_signed(">", threads, INT64(1))):
                call_openmp(self._b, "GOMP_barrier", ir.VoidType())

    def _return_unless_finite(self, watched: ir.Value, step: ir.Value, samples: ir.Value) -> None:
        """Each thread decides for itself, from numbers that no later stage changes."""
        b = self._b
        row = b.gep(b.inttoptr(watched, self._element.as_pointer()), [b.mul(step, samples)])
        with for_range(b, INT64(0), samples) as sample:
            value = b.load(b.gep(row, [sample]))
            with b.if_then(b.fcmp_unordered("!=", b.fsub(value, value), self._element(0.0))):
                b.ret_void()
