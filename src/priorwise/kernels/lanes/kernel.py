"""The loop around a traced function."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from priorwise.kernels.lanes.functions import INT32, LaneOperations
from priorwise.kernels.lanes.machine import MachineCode, openmp
from priorwise.kernels.lanes.noise import INT64, Uniforms
from priorwise.kernels.lanes.values import Lanes, vector

# function(operations, uniform, inputs) -> new values for some of the inputs
Elementwise = Callable[[Any, Callable[[], Any], Mapping[str, Any]], Mapping[str, Any]]

ROWS_PER_THREAD = 256  # below this, waking a thread costs more than it saves
_KEY, _MEMBERS, _ROWS, _TENSORS = range(4)  # the frame's slots; a tensor takes three


class Kernel:
    """Applies an elementwise function, in place, to tensors that broadcast to
    (members, rows, WIDTH)."""

    def __init__(self, function: Elementwise, tensors: Mapping[str, Tensor]) -> None:
        # The machine code reads raw memory, so a mismatch would corrupt it rather than fail.
        kinds = {
            (t.dtype, t.device.type, t.shape[2] == 1 or t.stride(2) == 1) for t in tensors.values()
        }
        if kinds not in ({(torch.float32, "cpu", True)}, {(torch.float64, "cpu", True)}):
            raise TypeError(f"A kernel needs dense rows of one float type on the CPU, not {kinds}.")
        self._tensors = tensors  # the frame holds their addresses
        members, rows, _ = np.broadcast_shapes(*(tensor.shape for tensor in tensors.values()))
        slots = [0, members, rows]
        for tensor in tensors.values():
            slots += [tensor.data_ptr(), *tensor.expand(members, rows, -1).stride()[:2]]
        self._frame = (ctypes.c_uint64 * len(slots))(*slots)
        self._most_threads = members * rows // ROWS_PER_THREAD
        patterns = tuple((name, _Pattern.of(tensor)) for name, tensor in tensors.items())
        self._code = _compiled(function, patterns)

    def __call__(self, key: int) -> None:
        """Runs once, with the random numbers that belong to `key`."""
        self._frame[_KEY] = key
        threads = min(torch.get_num_threads(), self._most_threads)
        self._code.run(ctypes.addressof(self._frame), threads)


class _Pattern(NamedTuple):
    """All that the code depends on of a tensor. Its sizes and strides come in the frame."""

    double: bool
    by_row: bool
    by_lane: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Pattern":
        return cls(tensor.dtype == torch.float64, tensor.shape[1:] != (1, 1), tensor.shape[2] > 1)


@functools.lru_cache(maxsize=128)
def _compiled(function: Elementwise, patterns: tuple[tuple[str, _Pattern], ...]) -> MachineCode:
    return MachineCode(str(entry_points(lambda own: _emit_share(own, function, dict(patterns)))))


def entry_points(emit_share: Callable[[ir.Function], None]) -> ir.Module:
    """What `MachineCode` calls, around a function of (frame, thread, threads)."""
    module = ir.Module()
    frame_type = INT64.as_pointer()
    share = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame_type, INT64, INT64]), "share")
    emit_share(share)
    for name in ("serial", "parallel") if openmp() else ("serial",):
        entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [frame_type]), name)
        b = ir.IRBuilder(entry.append_basic_block())
        team = [INT64(0), INT64(1)]
        if name == "parallel":
            team = [
                b.zext(b.call(ir.Function(module, ir.FunctionType(INT32, []), query), []), INT64)
                for query in ("omp_get_thread_num", "omp_get_num_threads")
            ]
        b.call(share, [entry.args[0], *team])
        b.ret_void()
    return module


def _emit_share(share: ir.Function, function: Elementwise, tensors: Mapping[str, _Pattern]) -> None:
    """One thread's share of the rows of all members."""
    frame, thread, threads = share.args
    b = ir.IRBuilder(share.append_basic_block())
    double = next(iter(tensors.values())).double
    element = ir.DoubleType() if double else ir.FloatType()
    slot = [b.load(b.gep(frame, [INT64(i)])) for i in range(_TENSORS + 3 * len(tensors))]
    rows, total = slot[_ROWS], b.mul(slot[_MEMBERS], slot[_ROWS])
    start, stop = (b.udiv(b.mul(total, t), threads) for t in (thread, b.add(thread, INT64(1))))

    with loop(b, b.udiv(start, rows), b.udiv(b.add(stop, b.sub(rows, INT64(1))), rows)) as member:
        inputs: dict[str, Any] = {}
        moving = {}
        for index, (name, tensor) in enumerate(tensors.items()):
            address, member_stride, row_stride = slot[_TENSORS + 3 * index :][:3]
            base = b.gep(b.inttoptr(address, element.as_pointer()), [b.mul(member, member_stride)])
            if not tensor.by_row:
                inputs[name] = Lanes.splat(b, b.load(base))
            else:
                moving[name] = base, row_stride
        first, last = (b.sub(end, b.mul(member, rows)) for end in (start, stop))
        first = b.select(b.icmp_signed("<", first, INT64(0)), INT64(0), first)
        last = b.select(b.icmp_signed(">", last, rows), rows, last)

        with loop(b, first, last) as row:
            places = {}
            for name, (base, row_stride) in moving.items():
                place = b.gep(base, [b.mul(row, row_stride)])
                if tensors[name].by_lane:
                    places[name] = b.bitcast(place, vector(element).as_pointer())
                    inputs[name] = Lanes(b, b.load(places[name], align=4))
                else:
                    inputs[name] = Lanes.splat(b, b.load(place))
            ops = LaneOperations(b, element)
            uniform = Uniforms(b, element, slot[_KEY], member, row)
            for name, value in function(ops, uniform, inputs).items():
                b.store(ops.lift(value).value, places[name], align=4)
    b.ret_void()


@contextlib.contextmanager
def loop(b: ir.IRBuilder, start: ir.Value, stop: ir.Value) -> Iterator[ir.Value]:
    before = b.block
    test, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    index = b.phi(INT64)
    index.add_incoming(start, before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, INT64(1)), b.block)
    b.branch(test)
    b.position_at_end(after)
