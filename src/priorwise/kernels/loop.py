"""The loop that the JIT puts around a traced function, and its random numbers, as LLVM code.

The code takes one argument, the *frame*: an array of 64-bit integers. Its header is

    key, number of segments, address of the floats, address of the settings table

where the floats are the factor and then each thread's total, and both arrays hold doubles. Columns
follow, with one entry for each segment:

    stream of noise, row in the table, size, the address of each input, and of each output
"""

import contextlib
import enum
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from llvmlite import ir

from priorwise.kernels.control import add_entry_points, for_range, share, smaller, work_function
from priorwise.kernels.kernel import KernelSpec
from priorwise.kernels.layout import WIDTH
from priorwise.kernels.simd import INT32, INT64, SimdOperations, SimdVector, float_type, vector_type

T = TypeVar("T")
KEY, _COUNT, _FLOATS, _TABLE, _FIRST_COLUMN = range(5)
_STREAM, _TABLE_ROW, _SIZE, _FIRST_ADDRESS = range(4)
_DOUBLE, _BYTE = ir.DoubleType(), ir.IntType(8)
_INTERLEAVED_VECTORS = 4
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


class Extent(enum.Enum):
    """What an operand has one number for."""

    SEGMENT = enum.auto()
    ROW = enum.auto()
    ELEMENT = enum.auto()


def emit_module(
    spec: KernelSpec, dtype: torch.dtype, extents: Sequence[Extent] | None, parallel: bool
) -> ir.Module:
    """A module with the entry point `serial`, and if asked `parallel`, for each OpenMP thread.

    `extents` are those of a flat buffer's inputs. Without them, the code is for separate tensors.
    """
    work = work_function(ir.Module())
    _LoopEmitter(work, spec, float_type(dtype), extents).emit()
    add_entry_points(work, parallel)
    return work.module


class _LoopEmitter:
    """Emits `work(frame, thread, threads)`, which does one thread's part of every segment.

    Each turn of the inner loop does one *span* of elements. In a flat buffer that is one vector,
    since an optimiser's update fills the registers. The functions on separate tensors are short, so
    their spans interleave several vectors, and a tensor's last span may be incomplete.
    """

    def __init__(
        self,
        work: ir.Function,
        spec: KernelSpec,
        element: ir.Type,
        extents: Sequence[Extent] | None,
    ) -> None:
        self._frame, self._thread, self._threads = work.args
        self._spec, self._element = spec, element
        self._b = b = ir.IRBuilder(work.append_basic_block())
        self._is_flat = extents is not None
        self._vectors = 1 if self._is_flat else _INTERLEAVED_VECTORS
        self._span = INT64(self._vectors * WIDTH)
        self._extents = dict.fromkeys((*spec.inputs, *spec.outputs), Extent.ELEMENT)
        self._scratch = {}
        if extents is not None:
            self._extents.update(zip(spec.inputs, extents, strict=True))
        else:
            for name in self._extents:
                self._scratch[name] = b.alloca(vector_type(element), self._vectors)
        self._totals = b.alloca(vector_type(_DOUBLE)) if spec.summed else None
        self._key, self._count = self._read(INT64(KEY)), self._read(INT64(_COUNT))

    def emit(self) -> None:
        b = self._b
        floats = self._read(INT64(_FLOATS), _DOUBLE)
        shared = {} if self._is_flat else {"factor": self._splat_double(floats)}
        if self._totals is not None:
            b.store(vector_type(_DOUBLE)(None), self._totals)
        with for_range(b, INT64(0), self._count) as segment:
            self._emit_segment(segment, shared)
        if self._totals is not None:
            totals = b.load(self._totals)
            each = [b.extract_element(totals, INT32(index)) for index in range(WIDTH)]
            b.store(functools.reduce(b.fadd, each), b.gep(floats, [b.add(self._thread, INT64(1))]))
        b.ret_void()

    def _read(self, index: ir.Value, pointee: ir.Type | None = None) -> ir.Value:
        """An entry of the frame, as a pointer to `pointee` if that is given."""
        entry = self._b.load(self._b.gep(self._frame, [index]))
        return entry if pointee is None else self._b.inttoptr(entry, pointee.as_pointer())

    def _splat_double(self, pointer: ir.Value) -> SimdVector:
        return SimdVector.splat(self._b, self._b.fptrunc(self._b.load(pointer), self._element))

    def _emit_segment(self, segment: ir.Value, shared: Mapping[str, SimdVector]) -> None:
        b, settings = self._b, self._spec.settings
        first_entry = b.add(segment, INT64(_FIRST_COLUMN))

        def read(column: int, pointee: ir.Type | None = None) -> ir.Value:
            return self._read(b.add(first_entry, b.mul(self._count, INT64(column))), pointee)

        constants, bases = dict(shared), {}
        table = self._read(INT64(_TABLE), _DOUBLE)
        row = b.gep(table, [b.mul(read(_TABLE_ROW), INT64(len(settings)))])
        for index, name in enumerate(settings):
            constants[name] = self._splat_double(b.gep(row, [INT64(index)]))
        for column, (name, extent) in enumerate(self._extents.items(), _FIRST_ADDRESS):
            base = read(column, self._element)
            if extent is Extent.SEGMENT:
                constants[name] = SimdVector.splat(b, b.load(base))
            else:
                bases[name] = base
        keys, size = _StreamKeys(b, self._key, read(_STREAM)), read(_SIZE)
        with for_range(b, *self._spans_of_thread(segment, size)) as span:
            self._emit_span(span, size, keys, constants, bases)

    def _spans_of_thread(self, segment: ir.Value, size: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The range of a segment's spans that this thread does.

        Threads divide the work as torch does, so that each finds its data in its core's cache:
        a flat buffer as a whole, and separate tensors one by one.
        """
        b = self._b
        spans = b.udiv(b.add(size, b.sub(self._span, INT64(1))), self._span)
        divided = b.mul(spans, self._count) if self._is_flat else spans
        start, stop = share(b, divided, self._thread, self._threads)
        if not self._is_flat:
            return start, stop
        earlier = b.mul(segment, spans)
        start, stop = b.sub(start, earlier), b.sub(stop, earlier)
        start = b.select(b.icmp_signed("<", start, INT64(0)), INT64(0), start)
        return start, smaller(b, stop, spans)

    def _emit_span(
        self,
        span: ir.Value,
        size: ir.Value,
        keys: "_StreamKeys",
        constants: Mapping[str, SimdVector],
        bases: Mapping[str, ir.Value],
    ) -> None:
        b = self._b
        first = b.mul(span, self._span)
        values, pointers = dict(constants), {}
        for name, base in bases.items():
            if self._extents[name] is Extent.ROW:
                values[name] = SimdVector.splat(b, b.load(b.gep(base, [span])))
            else:
                pointer = b.gep(base, [first])
                pointers[name] = b.bitcast(pointer, vector_type(self._element).as_pointer())
        # A sampler gives noise in pairs, so then only every other vector needs uniform numbers.
        uniforms = []
        for index in range(0, self._vectors, 2 if self._spec.noise else 1):
            row = b.add(b.mul(span, INT64(self._vectors)), INT64(index))
            uniforms.append(_HashedUniform(b, self._element, keys, row))
        if self._is_flat:
            self._emit_vectors(values, pointers, uniforms, self._span)
        else:
            with self._through_scratch(pointers, b.sub(size, first)) as (safe_pointers, length):
                self._emit_vectors(values, safe_pointers, uniforms, length)

    @contextlib.contextmanager
    def _through_scratch(
        self, pointers: Mapping[str, ir.Value], remaining: ir.Value
    ) -> Iterator[tuple[dict[str, ir.Value], ir.Value]]:
        """Gives pointers to a whole span, and the number of real elements in it.

        An incomplete span is copied to scratch memory and back, so that no vector passes the end
        of a tensor.
        """
        b = self._b
        is_short = b.icmp_signed("<", remaining, self._span)
        safe = {name: b.select(is_short, self._scratch[name], pointers[name]) for name in pointers}
        with b.if_then(is_short, likely=False):
            for name in self._spec.inputs:
                self._copy(self._scratch[name], pointers[name], remaining)
        yield safe, b.select(is_short, remaining, self._span)
        with b.if_then(is_short, likely=False):
            for name in self._spec.outputs:
                self._copy(pointers[name], self._scratch[name], remaining)

    def _copy(self, target: ir.Value, source: ir.Value, count: ir.Value) -> None:
        b, raw = self._b, _BYTE.as_pointer()
        length = b.mul(count, INT64(8 if self._element == _DOUBLE else 4))
        memcpy = b.module.declare_intrinsic("llvm.memcpy", [raw, raw, INT64])
        b.call(memcpy, [b.bitcast(target, raw), b.bitcast(source, raw), length, ir.IntType(1)(0)])

    def _emit_vectors(
        self,
        constants: Mapping[str, SimdVector],
        pointers: Mapping[str, ir.Value],
        uniforms: Sequence["_HashedUniform"],
        length: ir.Value,
    ) -> None:
        """Traces the function on each vector of a span, whose first `length` elements are real."""
        b, spec, sampler = self._b, self._spec, self._spec.noise
        ops = SimdOperations(b, self._element)
        noise = []
        if sampler is not None and "noise" not in spec.inputs:
            pairs = _interleave(b, lambda i: sampler.noise_pair(ops, uniforms[i]), len(uniforms))
            noise = [sample for pair in pairs for sample in pair]
        end = SimdVector.splat(b, b.trunc(length, INT32))

        def emit_vector(index: int) -> SimdVector | None:
            at = {name: b.gep(pointer, [INT64(index)]) for name, pointer in pointers.items()}
            values = dict(constants)
            for name in spec.inputs:
                if name in at:
                    values[name] = SimdVector(b, b.load(at[name], align=4))
            if noise:
                values["noise"] = noise[index]
            results = spec.function(ops, uniforms[index // 2 if sampler else index], values)
            for name in results if self._is_flat else spec.outputs:
                b.store(ops.lift(results[name]).value, at[name], align=4)
            if spec.summed is None:
                return None
            return ops.where(
                SimdVector.positions(b, index * WIDTH) < end, results[spec.summed], 0.0
            )

        terms = [term for term in _interleave(b, emit_vector, self._vectors) if term is not None]
        if terms:
            total = sum(terms[1:], terms[0]).cast("fpext", _DOUBLE)
            b.store(b.fadd(b.load(self._totals), total.value), self._totals)


def _interleave(b: ir.IRBuilder, emit: Callable[[int], T], count: int) -> list[T]:
    """Emits `count` independent copies of straight-line code, with their instructions in turn.

    One after another, each would keep the processor waiting on its long chain of dependent steps.
    """
    code = b.block.instructions
    start = len(code)
    results = [emit(index) for index in range(count)]
    length = (len(code) - start) // count
    code[start:] = [each for step in range(length) for each in code[start + step :: length]]
    return results


class _StreamKeys:
    """The keys of one stream of noise: a pair of 32-bit vectors for each call of a `Uniform`.

    They are the same for a whole segment. So each is emitted once, when it is first asked for, in
    the block where this object was made, which is outside the loop over elements.
    """

    def __init__(self, b: ir.IRBuilder, key: ir.Value, stream: ir.Value) -> None:
        self._b, self._block = b, b.block
        self._state = _split_mix(b, b.add(_split_mix(b, key), stream))
        self._pairs: list[list[SimdVector]] = []

    def pair(self, call: int) -> list[SimdVector]:
        b = self._b
        with b.goto_block(self._block):
            while len(self._pairs) <= call:
                self._state = b.add(self._state, INT64(_GOLDEN_RATIO))
                key = _split_mix(b, self._state)
                halves = key, b.lshr(key, INT64(32))
                self._pairs.append([SimdVector.splat(b, b.trunc(half, INT32)) for half in halves])
        return self._pairs[call]


class _HashedUniform:
    """Counter-based random numbers for one vector: each call gives new ones in [0, 1].

    They are a hash of the key, the stream, the call and the element's position. No state passes
    between elements, so the result is the same on any number of threads.
    """

    def __init__(self, b: ir.IRBuilder, element: ir.Type, keys: _StreamKeys, row: ir.Value) -> None:
        self._element, self._keys, self._calls = element, keys, itertools.count()
        self._position = SimdVector.splat(b, b.trunc(row, INT32)) * WIDTH + SimdVector.positions(b)

    def __call__(self) -> SimdVector:
        low, high = self._keys.pair(next(self._calls))
        # With one keyed round, every stream would be a shifted copy of every other.
        bits = _scramble(_scramble(self._position + low) ^ high)
        return ((bits >> 1).cast("sitofp", self._element) + 0.5) * 2.0**-31


def _split_mix(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = b.mul(b.xor(x, b.lshr(x, INT64(shift))), INT64(multiplier))
    return b.xor(x, b.lshr(x, INT64(31)))


def _scramble(x: SimdVector) -> SimdVector:
    """MurmurHash3's finaliser, a bijection in which each input bit reaches each output bit."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
