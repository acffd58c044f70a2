"""The CPU back end: one vector loop over a list of tensors, wherever they lie and of any size."""

import array
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from priorwise.kernels.lanes import WIDTH, LaneOperations
from priorwise.kernels.lanes.functions import INT32
from priorwise.kernels.lanes.kernel import ROWS_PER_THREAD, entry_points, loop
from priorwise.kernels.lanes.machine import MachineCode
from priorwise.kernels.lanes.noise import INT64, Uniforms
from priorwise.kernels.lanes.values import Lanes, vector
from priorwise.training.variational.passes import Task

_DOUBLE, _BYTE = ir.DoubleType(), ir.IntType(8)
_KEY, _NUMBERS, _TABLE, _COUNT, _COLUMNS = range(5)  # the frame's slots
_ROW, _STREAM, _SIZE, _TENSORS = range(4)  # its columns, each with an entry for every slot
_VECTORS = 4  # in one turn of the loop
_SPAN = _VECTORS * WIDTH


def run_on_lanes(
    task: Task, inputs: list[Tensor], places: list[int], table: Tensor, key: int, factor: Any
) -> list[Tensor]:
    """The outputs in 32 bits or more, and last the total of the function's "sum" if it has one.

    Tensors go name by name, and within a name slot by slot. `places` has each slot's row in the
    `table` of settings, and then each one's stream of noise.
    """
    count = len(places) // 2
    dtype = torch.float64 if inputs[0].dtype is torch.float64 else torch.float32
    table, *inputs = [
        (t if t.dtype is dtype and t.is_cpu else t.to("cpu", dtype)).contiguous()
        for t in (table, *inputs)
    ]
    # Kept noise is read once, so the first output takes over its memory.
    outputs = inputs[-count:] if task.inputs[-1] == "noise" else []
    outputs += map(torch.empty_like, (inputs[:count] * len(task.outputs))[len(outputs) :])
    sizes, addresses = [*map(Tensor.numel, inputs)], [*map(Tensor.data_ptr, inputs + outputs)]
    # The machine code reads raw memory, so a mismatch would corrupt it rather than fail.
    if sizes != sizes[:count] * len(task.inputs) or not all(itertools.compress(addresses, sizes)):
        raise RuntimeError("A weight was resized or freed apart from its scale.")
    del sizes[count:]
    threads = min(torch.get_num_threads(), sum(sizes) // (WIDTH * ROWS_PER_THREAD)) or 1
    numbers = array.array("d", [factor] + [0.0] * threads)  # and then each thread's sum
    start = [key, numbers.buffer_info()[0], table.data_ptr(), count]
    frame = array.array("Q", start + places + sizes + addresses)
    _compiled(task, dtype).run(frame.buffer_info()[0], threads)
    if task.function == "weight_and_penalty":
        outputs.append(torch.scalar_tensor(sum(numbers[1:]), dtype=dtype, device="cpu"))
    return outputs


@functools.lru_cache(maxsize=128)
def _compiled(task: Task, dtype: torch.dtype) -> MachineCode:
    element = {torch.float32: ir.FloatType(), torch.float64: _DOUBLE}[dtype]
    return MachineCode(str(entry_points(lambda share: _Share(share, task, element).emit())))


def _side_by_side(b: ir.IRBuilder, emit: Callable[[int], Any], count: int) -> list[Any]:
    """Emits independent copies of straight-line code, with their instructions in turn. One after
    another, each would keep the processor waiting on its long chain of dependent steps."""
    code, results = b.block.instructions, []
    start = len(code)
    for index in range(count):
        results.append(emit(index))
    length = (len(code) - start) // count
    code[start:] = [own for step in range(length) for own in code[start + step :: length]]
    return results


class _Share:
    """One thread's share of every slot."""

    def __init__(self, share: ir.Function, task: Task, element: ir.Type) -> None:
        self._frame, self._thread, self._threads = share.args
        self._task, self._element = task, element
        self._b = b = ir.IRBuilder(share.append_basic_block())
        self._names = (*task.inputs, *task.outputs)
        # A tensor's last span may be short, so it passes through these.
        self._spare = {name: b.alloca(vector(element), _VECTORS) for name in self._names}
        self._sum = b.alloca(vector(_DOUBLE))

    def _read(self, place: ir.Value, kind: ir.Type | None = None) -> ir.Value:
        """An entry of the frame, as a pointer to `kind` if that is given."""
        entry = self._b.load(self._b.gep(self._frame, [place]))
        return entry if kind is None else self._b.inttoptr(entry, kind.as_pointer())

    def emit(self) -> None:
        b = self._b
        key, count = self._read(INT64(_KEY)), self._read(INT64(_COUNT))
        numbers = self._read(INT64(_NUMBERS), _DOUBLE)
        factor = Lanes.splat(b, b.fptrunc(b.load(numbers), self._element))
        b.store(vector(_DOUBLE)(None), self._sum)
        with loop(b, INT64(_COLUMNS), b.add(count, INT64(_COLUMNS))) as first:
            columns = range(_TENSORS + len(self._names))
            self._emit_slot([b.add(first, b.mul(count, INT64(c))) for c in columns], key, factor)
        sums = b.load(self._sum)
        total = functools.reduce(b.fadd, [b.extract_element(sums, INT32(i)) for i in range(WIDTH)])
        b.store(total, b.gep(numbers, [b.add(self._thread, INT64(1))]))
        b.ret_void()

    def _emit_slot(self, entries: list[ir.Value], key: ir.Value, factor: Lanes) -> None:
        b, settings, element = self._b, self._task.settings, self._element
        row, stream, size = (self._read(entries[column]) for column in (_ROW, _STREAM, _SIZE))
        own = b.gep(self._read(INT64(_TABLE), element), [b.mul(row, INT64(len(settings)))])
        now = {n: Lanes.splat(b, b.load(b.gep(own, [INT64(i)]))) for i, n in enumerate(settings)}
        now["factor"] = factor
        bases = [self._read(entry, element) for entry in entries[_TENSORS:]]
        spans = b.udiv(b.add(size, INT64(_SPAN - 1)), INT64(_SPAN))
        ends = self._thread, b.add(self._thread, INT64(1))
        with loop(b, *(b.udiv(b.mul(spans, end), self._threads) for end in ends)) as span:
            done = b.mul(span, INT64(_SPAN))
            places = {n: b.gep(base, [done]) for n, base in zip(self._names, bases, strict=True)}
            # Noise comes in twos, so every other vector has uniform numbers.
            rows = [b.add(b.mul(span, INT64(_VECTORS)), INT64(i)) for i in range(0, _VECTORS, 2)]
            uniforms = [Uniforms(b, element, key, stream, own) for own in rows]
            self._emit_span(now, places, b.sub(size, done), uniforms)

    def _emit_span(
        self,
        now: Mapping[str, Lanes],
        places: Mapping[str, ir.Value],
        left: ir.Value,
        uniforms: list[Uniforms],
    ) -> None:
        b, task, vectors = self._b, self._task, vector(self._element).as_pointer()
        short = b.icmp_signed("<", left, INT64(_SPAN))
        used = {
            n: b.select(short, self._spare[n], b.bitcast(p, vectors)) for n, p in places.items()
        }
        with b.if_then(short, likely=False):
            for name in task.inputs:
                self._copy(self._spare[name], places[name], left)
        ops = LaneOperations(b, self._element)
        count = Lanes.splat(b, b.trunc(b.select(short, left, INT64(_SPAN)), INT32))
        pairs = _side_by_side(b, lambda i: task.passes.two_noises(ops, uniforms[i]), len(uniforms))

        def emit_vector(index: int) -> Lanes | None:
            at = {name: b.gep(place, [INT64(index)]) for name, place in used.items()}
            own = {name: Lanes(b, b.load(at[name], align=4)) for name in task.inputs}
            noise = pairs[index // 2][index % 2]
            new = getattr(task.passes, task.function)(ops, {**now, "noise": noise, **own})
            for name in task.outputs:
                b.store(ops.lift(new[name]).value, at[name], align=4)
            lanes = Lanes(b, vector(INT32)([index * WIDTH + lane for lane in range(WIDTH)]))
            return ops.where(lanes < count, new["sum"], 0.0) if "sum" in new else None

        first, *others = _side_by_side(b, emit_vector, _VECTORS)
        if first is not None:
            total = sum(others, first).cast("fpext", _DOUBLE)
            b.store(b.fadd(b.load(self._sum), total.value), self._sum)
        with b.if_then(short, likely=False):
            for name in task.outputs:
                self._copy(places[name], self._spare[name], left)

    def _copy(self, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
        b, raw = self._b, _BYTE.as_pointer()
        length = b.mul(count, INT64(8 if self._element == _DOUBLE else 4))
        memcpy = b.module.declare_intrinsic("llvm.memcpy", [raw, raw, INT64])
        b.call(memcpy, [b.bitcast(target, raw), b.bitcast(source, raw), length, ir.IntType(1)(0)])
