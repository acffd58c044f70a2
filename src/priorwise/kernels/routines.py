"""Routines on matrices in raw memory, as LLVM code: products, elementwise maps, sums and copies.

Each reads its addresses and sizes from an array of integers, in the order that its docstring gives.
So one compilation serves every network. A matrix is two of those: its address, and the number of
elements from one row to the next. It is *padded* if it may be read and written in whole vectors,
and up to a whole number of `WIDTH` rows.

Threads divide a result's elements, never a sum, so that their number changes nothing.
"""

import enum
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from priorwise.kernels.control import accumulate, for_range, share, smaller
from priorwise.kernels.layout import WIDTH
from priorwise.kernels.loop import KEY
from priorwise.kernels.simd import INT32, INT64, SimdOperations, SimdVector, vector_type

_TILE_ROWS = 6
_ZERO, _ONE = INT64(0), INT64(1)


class Access(enum.Enum):
    """How an elementwise map reads or writes an operand."""

    PADDED = enum.auto()
    EXACT = enum.auto()  # no further than the end of each row
    COLUMN = enum.auto()  # one number for each row


class _Rows(NamedTuple):
    first: ir.Value
    stride: ir.Value


class Emitter:
    """Emits one routine into a function from `control.work_function`. Each method is a routine."""

    def __init__(self, function: ir.Function, element: ir.Type) -> None:
        self._arguments, self._thread, self._threads = function.args
        self._b, self._element = ir.IRBuilder(function.append_basic_block()), element
        self._vector, self._places = vector_type(element), itertools.count(1)
        self._ops = SimdOperations(self._b, element)

    def emit(self, routine: Callable[..., None], *settings: Any) -> None:
        routine(self, *settings)
        self._b.ret_void()

    def product(self) -> None:
        """result = left @ right + bias, a column. `result` and `right` are padded.

        Takes: result, right, bias, left, left's stride between columns, rows, vectors, inner size.
        """
        b = self._b
        result, right, bias, left = (self._matrix() for _ in range(4))
        along, rows, vectors, inner = (self._integer() for _ in range(4))
        start, stop = self._share(rows)

        def tile(row: ir.Value, vector: ir.Value, width: int) -> None:
            # Past the last row it computes that one again, which needs no other code.
            at = [smaller(b, b.add(row, INT64(i)), b.sub(stop, _ONE)) for i in range(_TILE_ROWS)]
            lefts = [self._row(left, i) for i in at]
            columns = [b.add(vector, INT64(j)) for j in range(width)]
            panel = _Rows(b.gep(right.first, [b.mul(vector, INT64(WIDTH))]), right.stride)

            def add_terms(k: ir.Value, sums: Sequence[ir.Value]) -> list[ir.Value]:
                rights = [self._load(self._row(panel, k), INT64(j)) for j in range(width)]
                offset, sums = b.mul(k, along), iter(sums)  # type: ignore[assignment]
                factors = (self._splat(b.gep(each, [offset])) for each in lefts)
                return [(x * y + x.wrap(next(sums))).value for x in factors for y in rights]  # type: ignore[call-overload]

            starts = [self._splat(self._row(bias, i)).value for i in at]
            sums = accumulate(b, _ZERO, inner, [s for s in starts for _ in columns], add_terms)
            places = itertools.product([self._row(result, i) for i in at], columns)
            for (target, column), total in zip(places, sums, strict=True):
                self._store(total, target, column)

        done = _ZERO
        for width in _tile_widths(self._element):
            end = b.sub(vectors, b.urem(vectors, INT64(width)))
            with (
                for_range(b, done, end, width) as vector,
                for_range(b, start, stop, _TILE_ROWS) as row,
            ):
                tile(row, vector, width)
            done = end

    def transposition(self) -> None:
        """Takes: result, source, and the source's rows and columns. Both are padded."""
        b, result, source = self._b, self._matrix(), self._matrix()
        down, across = self._vectors(self._integer()), self._vectors(self._integer())
        half = WIDTH // 2
        zips = [[base + i // 2 + i % 2 * WIDTH for i in range(WIDTH)] for base in (0, half)]
        with for_range(b, *self._share(down)) as i, for_range(b, _ZERO, across) as j:

            def rows(matrix: _Rows, block: ir.Value) -> list[ir.Value]:
                top = b.mul(block, INT64(WIDTH))
                return [self._row(matrix, b.add(top, INT64(k))) for k in range(WIDTH)]

            block = [self._load(row, j).value for row in rows(source, i)]
            for _ in range(WIDTH.bit_length() - 1):  # so many perfect shuffles transpose it
                block = [
                    b.shuffle_vector(block[k], block[k + half], vector_type(INT32)(places))
                    for k in range(half)
                    for places in zips
                ]
            for row, vector in zip(rows(result, j), block, strict=True):
                self._store(vector, row, i)

    def gather(self) -> None:
        """Copies chosen rows into a padded result. Rows left over repeat the last, or are 0.

        Takes: result; the addresses of the source matrix, of the address of the row numbers, and
        of the first and the last place among those; rows, columns, and whether to repeat.
        """
        b, result = self._b, self._matrix()
        source = self._matrix(self._pointer(INT64))
        order = b.inttoptr(b.load(self._pointer(INT64)), INT64.as_pointer())
        bounds = self._pointer(INT64)
        first, stop = b.load(bounds), b.load(b.gep(bounds, [_ONE]))
        rows, columns, repeats = (self._integer() for _ in range(3))
        with for_range(b, *self._share(rows)) as row:
            place = b.add(first, row)
            is_copied = b.or_(b.icmp_signed("<", place, stop), b.icmp_signed("!=", repeats, _ZERO))
            chosen = self._row(source, b.load(b.gep(order, [smaller(b, place, b.sub(stop, _ONE))])))
            target = self._row(result, row)

            def copy(vector: ir.Value, mask: ir.Value | None) -> None:
                found = self._load(chosen, vector, mask).value
                self._store(b.select(is_copied, found, self._vector(None)), target, vector)

            self._along_row(columns, copy, is_exact=True)

    def elementwise(self, function: Callable, inputs: int, accesses: Sequence[Access]) -> None:
        """Takes: `function`'s inputs, its results, rows, columns."""
        operands = [self._matrix() for _ in accesses]
        rows, columns = self._integer(), self._integer()
        with for_range(self._b, *self._share(rows)) as row:
            found = [*zip((self._row(each, row) for each in operands), accesses, strict=True)]

            def apply(vector: ir.Value, mask: ir.Value | None) -> None:
                masks = {Access.PADDED: None, Access.EXACT: mask}
                values = [
                    self._load(at, vector, masks[access]) if access in masks else self._splat(at)
                    for at, access in found[:inputs]
                ]
                results = function(self._ops, *values)
                for (at, access), result in zip(found[inputs:], results, strict=True):
                    self._store(self._ops.lift(result).value, at, vector, masks[access])

            self._along_row(columns, apply, is_exact=Access.EXACT in accesses)

    def fold(self, function: Callable) -> None:
        """Reduces a padded matrix to one row. Takes: result, source, rows, columns."""
        b, result, source = self._b, self._matrix(), self._matrix()
        rows, vectors = self._integer(), self._vectors(self._integer())
        with for_range(b, *self._share(vectors)) as vector:

            def join(row: ir.Value, so_far: Sequence[ir.Value]) -> list[ir.Value]:
                following = self._load(self._row(source, row), vector)
                return [function(self._ops, following.wrap(so_far[0]), following)[0].value]

            (total,) = accumulate(b, _ONE, rows, [self._load(source.first, vector).value], join)
            self._store(total, result.first, vector)

    def add_row_sums(self) -> None:
        """Adds each row's sum to a column, or to one number if the column's stride is 0.

        Takes: column, source, rows, vectors.
        """
        b, totals, source = self._b, self._matrix(), self._matrix()
        rows, vectors = self._integer(), self._integer()
        start, stop = self._share(rows)
        is_one = b.icmp_signed("==", totals.stride, _ZERO)
        all_if_first = b.select(b.icmp_signed("==", self._thread, _ZERO), rows, _ZERO)
        with for_range(
            b, b.select(is_one, _ZERO, start), b.select(is_one, all_if_first, stop)
        ) as i:
            row, target = self._row(source, i), self._row(totals, i)

            def add(vector: ir.Value, so_far: Sequence[ir.Value]) -> list[ir.Value]:
                return [b.fadd(so_far[0], self._load(row, vector).value)]

            (total,) = accumulate(b, _ZERO, vectors, [self._vector(None)], add)
            for shift in (WIDTH >> k for k in range(1, WIDTH.bit_length())):
                turned = vector_type(INT32)([(k + shift) % WIDTH for k in range(WIDTH)])
                total = b.fadd(total, b.shuffle_vector(total, total, turned))
            b.store(b.fadd(b.load(target), b.extract_element(total, INT32(0))), target)

    def kernel(self) -> None:
        """Runs a `JitKernel`. Takes: its code, its frame, and the key of its noise."""
        b = self._b
        work, frame = self._pointer(b.function.function_type), self._pointer(INT64)
        b.store(self._integer(), b.gep(frame, [INT64(KEY)]))
        b.call(work, [frame, self._thread, self._threads])

    # Reading the arguments.

    def _integer(self) -> ir.Value:
        return self._b.load(self._b.gep(self._arguments, [INT64(next(self._places))]))

    def _pointer(self, pointee: ir.Type) -> ir.Value:
        return self._b.inttoptr(self._integer(), pointee.as_pointer())

    def _matrix(self, at: ir.Value | None = None) -> _Rows:
        """The next two arguments, or else the two integers `at` an address."""
        if at is None:
            return _Rows(self._pointer(self._element), self._integer())
        first, stride = (self._b.load(self._b.gep(at, [index])) for index in (_ZERO, _ONE))
        return _Rows(self._b.inttoptr(first, self._element.as_pointer()), stride)

    # Walking over a matrix.

    def _share(self, count: ir.Value) -> tuple[ir.Value, ir.Value]:
        return share(self._b, count, self._thread, self._threads)

    def _vectors(self, columns: ir.Value) -> ir.Value:
        return self._b.udiv(self._b.add(columns, INT64(WIDTH - 1)), INT64(WIDTH))

    def _row(self, matrix: _Rows, index: ir.Value) -> ir.Value:
        return self._b.gep(matrix.first, [self._b.mul(index, matrix.stride)])

    def _along_row(
        self, columns: ir.Value, body: Callable[[ir.Value, ir.Value | None], None], is_exact: bool
    ) -> None:
        """Emits `body` for each vector. If `is_exact`, an incomplete last one comes with a mask."""
        b = self._b
        whole = b.udiv(columns, INT64(WIDTH)) if is_exact else self._vectors(columns)
        with for_range(b, _ZERO, whole) as vector:
            body(vector, None)
        if is_exact:
            rest = b.trunc(b.urem(columns, INT64(WIDTH)), INT32)
            with b.if_then(b.icmp_signed(">", rest, INT32(0))):
                body(whole, (SimdVector.splat(b, rest) > SimdVector.positions(b)).value)

    def _splat(self, at: ir.Value) -> SimdVector:
        return SimdVector.splat(self._b, self._b.load(at))

    def _load(self, row: ir.Value, vector: ir.Value, mask: ir.Value | None = None) -> SimdVector:
        b, at = self._b, self._at(row, vector)
        if mask is None:
            return SimdVector(b, b.load(at, align=4))
        return SimdVector(
            b, self._masked("load", self._vector, at, INT32(4), mask, self._vector(None))
        )

    def _store(
        self, value: ir.Value, row: ir.Value, vector: ir.Value, mask: ir.Value | None = None
    ) -> None:
        if mask is None:
            self._b.store(value, self._at(row, vector), align=4)
        else:
            self._masked("store", ir.VoidType(), value, self._at(row, vector), INT32(4), mask)

    def _at(self, row: ir.Value, vector: ir.Value) -> ir.Value:
        return self._b.gep(self._b.bitcast(row, self._vector.as_pointer()), [vector])

    def _masked(self, verb: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        name, module = (
            f"llvm.masked.{verb}.v{WIDTH}{self._element.intrinsic_name}.p0",
            self._b.module,
        )
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self._b.call(
            module.globals.get(name) or ir.Function(module, signature, name), arguments
        )


@functools.cache
def _tile_widths(element: ir.Type) -> tuple[int, ...]:
    """The vectors in each row of a product's tiles, of which the widest fills the registers."""
    if not llvm.get_host_cpu_features().get("avx512f"):
        return (1,)
    return (2, 1) if isinstance(element, ir.DoubleType) else (4, 2, 1)
