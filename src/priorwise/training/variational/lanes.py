"""The CPU back end: one vector loop over a list of tensors, wherever they lie and of any size."""

import array
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from priorwise.training.lanes import WIDTH, LaneOperations
from priorwise.training.lanes.functions import INT32
from priorwise.training.lanes.kernel import ROWS_PER_THREAD, entry_points, loop
from priorwise.training.lanes.machine import MachineCode
from priorwise.training.lanes.noise import INT64, Uniforms
from priorwise.training.lanes.values import Lanes, vector
from priorwise.training.variational.passes import Passes

_DOUBLE, _BYTE = ir.DoubleType(), ir.IntType(8)
_KEY, _FACTOR, _SUMS, _COUNT, _ITEMS = range(5)  # the frame's slots
_SIZE, _STREAM, _SETTINGS, _TENSORS = range(4)  # and each item's


class Task(NamedTuple):
    """One of the `passes`, with the names of an item's settings, inputs and wanted outputs."""

    passes: Passes
    function: str
    settings: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Item(NamedTuple):
    """One slot's work. `row` is its place in the table of settings."""

    inputs: Sequence[Tensor]
    row: int
    stream: int


def run_on_lanes(
    task: Task, items: Sequence[Item], table: Tensor, key: int, factor: Tensor | float
) -> tuple[list[Tensor], Tensor]:
    """The outputs of each item in turn, and the total of the function's "sum"."""
    dtype = torch.promote_types(items[0].inputs[0].dtype, torch.float32)
    table = table.to("cpu", torch.float64).contiguous()
    first, stride = table.data_ptr(), 8 * len(task.settings)
    frame = [key, struct.unpack("Q", struct.pack("d", factor))[0], 0, len(items)]
    outputs, kept, total = [], [], 0
    for inputs, row, stream in items:
        size, ready = inputs[0].numel(), []
        frame += (size, stream, first + row * stride)
        for tensor in inputs:
            if tensor.dtype != dtype or not tensor.is_contiguous():
                kept.append(tensor := tensor.to(dtype).contiguous())
            ready.append(tensor)
            # The machine code reads raw memory, so a mismatch would corrupt it rather than fail.
            if tensor.numel() != size or not tensor.is_cpu or (size and not tensor.data_ptr()):
                raise RuntimeError("A weight was resized, moved or freed apart from its scale.")
            frame.append(tensor.data_ptr())
        # Kept noise is read once, so the first output takes over its memory.
        spare = [ready[-1]] if task.inputs[-1] == "noise" else []
        for _ in task.outputs:
            outputs.append(spare.pop() if spare else torch.empty_like(ready[0]))
            frame.append(outputs[-1].data_ptr())
        total += size
    threads = max(1, min(torch.get_num_threads(), total // (WIDTH * ROWS_PER_THREAD)))
    sums = array.array("d", bytes(8 * threads))
    frame[_SUMS] = sums.buffer_info()[0]
    packed = array.array("Q", frame)
    _compiled(task, dtype).run(packed.buffer_info()[0], threads)
    return outputs, torch.scalar_tensor(sum(sums), dtype=dtype, device=table.device)


@functools.lru_cache(maxsize=128)
def _compiled(task: Task, dtype: torch.dtype) -> MachineCode:
    element = {torch.float32: ir.FloatType(), torch.float64: _DOUBLE}[dtype]
    return MachineCode(str(entry_points(lambda share: _Share(share, task, element).emit())))


class _Share:
    """One thread's share of the rows of every item."""

    def __init__(self, share: ir.Function, task: Task, element: ir.Type) -> None:
        self._frame, self._thread, self._threads = share.args
        self._task, self._element = task, element
        self._b = b = ir.IRBuilder(share.append_basic_block())
        self._names = (*task.inputs, *task.outputs)
        # A tensor's last row may be short, so it passes through these.
        self._spare = {name: b.alloca(vector(element)) for name in self._names}
        self._sum = b.alloca(vector(_DOUBLE))

    def _slot(self, base: ir.Value, index: int, kind: ir.Type = INT64) -> ir.Value:
        b = self._b
        return b.load(b.bitcast(b.gep(base, [INT64(index)]), kind.as_pointer()))

    def _number(self, double: ir.Value) -> Lanes:
        return Lanes.splat(self._b, self._b.fptrunc(double, self._element))

    def emit(self) -> None:
        b, frame = self._b, self._frame
        b.store(vector(_DOUBLE)(None), self._sum)
        with loop(b, INT64(0), self._slot(frame, _COUNT)) as index:
            offset = b.mul(index, INT64(_TENSORS + len(self._names)))
            self._emit_item(b.gep(frame, [b.add(offset, INT64(_ITEMS))]))
        sums = b.load(self._sum)
        total = functools.reduce(b.fadd, [b.extract_element(sums, INT32(i)) for i in range(WIDTH)])
        own = b.gep(b.inttoptr(self._slot(frame, _SUMS), _DOUBLE.as_pointer()), [self._thread])
        b.store(total, own)
        b.ret_void()

    def _emit_item(self, item: ir.Value) -> None:
        b, task, element = self._b, self._task, self._element
        size, stream = self._slot(item, _SIZE), self._slot(item, _STREAM)
        key = self._slot(self._frame, _KEY)
        table = b.inttoptr(self._slot(item, _SETTINGS), _DOUBLE.as_pointer())
        now = {n: self._number(self._slot(table, i, _DOUBLE)) for i, n in enumerate(task.settings)}
        now["factor"] = self._number(self._slot(self._frame, _FACTOR, _DOUBLE))
        bases = {
            name: b.inttoptr(self._slot(item, _TENSORS + index), element.as_pointer())
            for index, name in enumerate(self._names)
        }
        rows = b.udiv(b.add(size, INT64(WIDTH - 1)), INT64(WIDTH))
        ends = self._thread, b.add(self._thread, INT64(1))
        with loop(b, *(b.udiv(b.mul(rows, end), self._threads) for end in ends)) as row:
            done = b.mul(row, INT64(WIDTH))
            places = {name: b.gep(base, [done]) for name, base in bases.items()}
            self._emit_row(now, places, b.sub(size, done), Uniforms(b, element, key, stream, row))

    def _emit_row(
        self,
        now: Mapping[str, Lanes],
        places: Mapping[str, ir.Value],
        left: ir.Value,
        uniform: Callable[[], Any],
    ) -> None:
        b, task, rows = self._b, self._task, vector(self._element).as_pointer()
        short = b.icmp_signed("<", left, INT64(WIDTH))
        used = {n: b.select(short, self._spare[n], b.bitcast(p, rows)) for n, p in places.items()}
        with b.if_then(short, likely=False):
            for name in task.inputs:
                self._copy(self._spare[name], places[name], left)
        inputs = {name: Lanes(b, b.load(used[name], align=4)) for name in task.inputs}
        ops = LaneOperations(b, self._element)
        noise = inputs["noise"] if "noise" in inputs else task.passes.noise(ops, uniform)
        new = getattr(task.passes, task.function)(ops, {**now, **inputs}, noise)
        for name in task.outputs:
            b.store(ops.lift(new[name]).value, used[name], align=4)
        if "sum" in new:
            count = b.trunc(b.select(short, left, INT64(WIDTH)), INT32)
            real = Lanes(b, vector(INT32)(list(range(WIDTH)))) < Lanes.splat(b, count)
            terms = ops.where(real, new["sum"], 0.0).cast("fpext", _DOUBLE)
            b.store(b.fadd(b.load(self._sum), terms.value), self._sum)
        with b.if_then(short, likely=False):
            for name in task.outputs:
                self._copy(places[name], self._spare[name], left)

    def _copy(self, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
        b, raw = self._b, _BYTE.as_pointer()
        length = b.mul(count, INT64(8 if self._element == _DOUBLE else 4))
        memcpy = b.module.declare_intrinsic("llvm.memcpy", [raw, raw, INT64])
        b.call(memcpy, [b.bitcast(target, raw), b.bitcast(source, raw), length, ir.IntType(1)(0)])
