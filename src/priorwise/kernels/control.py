"""Loops and entry points in LLVM code, for all that the JIT emits."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from priorwise.kernels.simd import INT32, INT64


def work_function(module: ir.Module, name: str = "work") -> ir.Function:
    """A new function of an array of 64-bit integers, a thread's number, and how many there are."""
    signature = ir.FunctionType(ir.VoidType(), [INT64.as_pointer(), INT64, INT64])
    return ir.Function(module, signature, name)


def add_entry_points(work: ir.Function, parallel: bool) -> None:
    """Adds `serial`, and if asked `parallel` for each OpenMP thread. They take only the array."""
    for name in ("serial", "parallel") if parallel else ("serial",):
        entry = ir.Function(work.module, ir.FunctionType(ir.VoidType(), [work.args[0].type]), name)
        b = ir.IRBuilder(entry.append_basic_block())
        thread, threads = INT64(0), INT64(1)
        if name == "parallel":
            thread = b.zext(call_openmp(b, "omp_get_thread_num", INT32), INT64)
            threads = b.zext(call_openmp(b, "omp_get_num_threads", INT32), INT64)
        b.call(work, [entry.args[0], thread, threads])
        b.ret_void()


def call_openmp(b: ir.IRBuilder, name: str, result: ir.Type) -> ir.Value:
    """Calls a function of OpenMP's that takes no argument."""
    known = b.module.globals.get(name)
    return b.call(known or ir.Function(b.module, ir.FunctionType(result, []), name), [])


def share(
    b: ir.IRBuilder, count: ir.Value, thread: ir.Value, threads: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The start and the stop of one thread's part of `range(count)`."""
    start, stop = (b.udiv(b.mul(count, at), threads) for at in (thread, b.add(thread, INT64(1))))
    return start, stop


def smaller(b: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return b.select(b.icmp_signed("<", first, second), first, second)


@contextlib.contextmanager
def for_range(
    b: ir.IRBuilder, start: ir.Value, stop: ir.Value, stride: int = 1
) -> Iterator[ir.Value]:
    """Makes what is emitted in the block the body of `for index in range(start, stop, stride)`."""
    before = b.block
    test, body, after = (b.append_basic_block() for _ in range(3))
    b.branch(test)
    b.position_at_end(test)
    index = b.phi(INT64)
    index.add_incoming(start, before)
    b.cbranch(b.icmp_signed("<", index, stop), body, after)
    b.position_at_end(body)
    yield index
    index.add_incoming(b.add(index, INT64(stride)), b.block)
    b.branch(test)
    b.position_at_end(after)


def accumulate(
    b: ir.IRBuilder,
    start: ir.Value,
    stop: ir.Value,
    initial: Sequence[ir.Value],
    step: Callable[[ir.Value, Sequence[ir.Value]], Sequence[ir.Value]],
) -> Sequence[ir.Value]:
    """The values after `values = step(index, values)` for each index. They stay in registers."""
    before = b.block
    with for_range(b, start, stop) as index:
        body = b.block
        b.position_at_start(index.parent)
        carried = [b.phi(value.type) for value in initial]
        b.position_at_end(body)
        for phi, first, following in zip(carried, initial, step(index, carried), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(following, b.block)
    return carried
