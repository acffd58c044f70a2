"""Reads a table from a CSV, TSV, Parquet or xlsx file, whole or a chunk of rows at a time."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from priorwise.errors import FileError
from priorwise.tables.cells import Cells, matches
from priorwise.tables.grid import Grid, ReadOptions
from priorwise.tables.parser import ColumnFormat, TableParser

MOST_COLUMNS = 10_000
# These two limit what is read whole. Chunks have no limit.
MOST_CELLS = 100_000_000
MOST_BYTES = 2 * 10**9
_CHUNK_CELLS, _CHUNK_ROWS = 500_000, 20_000
_OTHER_FORMATS = {
    ".xls",
    ".xlsb",
    ".ods",
    ".numbers",
    ".json",
    ".jsonl",
    ".zip",
    ".pkl",
    ".feather",
}
_TOTAL = r"(grand |overall )?(totals?|sum|summe|gesamt):?"


class TableFile:
    """A table in a file, with its cells as the file holds them.

    `wanted` names columns that it should have, which helps to find the sheet and the header.
    `is_typed` says that its columns have types, as Parquet's do. `notes` tells the user what was
    chosen or skipped.
    """

    def __init__(
        self, path: Path, wanted: Sequence[str] = (), options: ReadOptions | None = None
    ) -> None:
        self.path, self._options = path.expanduser(), options or ReadOptions()
        _check_file(self.path)
        self.is_typed = path.suffix.lower() in (".parquet", ".pq")
        self._source: _Parquet | Grid
        self._stated_rows: int | None = None
        if self.is_typed:
            self._source = _Parquet(self.path)
            self._stated_rows, self._point_is_usual = self._source.rows, True
        else:
            self._source = Grid(self.path, wanted, self._options)
            self._point_is_usual = self._source.separator in (",", " ")
        self.names, self.notes = self._source.names, self._source.notes
        if len(self.names) > MOST_COLUMNS:
            raise FileError(
                f"{path} has {len(self.names):,} columns, and the limit is {MOST_COLUMNS:,}. "
                "Keep fewer."
            )

    def chunks(self) -> Iterator[pd.DataFrame]:
        """The rows in chunks, indexed by line. Each call starts from the top."""
        size = min(_CHUNK_ROWS, _CHUNK_CELLS // max(len(self.names), 1))
        chunk = None
        for chunk in self._source.chunks(size):
            yield chunk
        if chunk is None:
            raise FileError(f"{self.path} has a header but no rows. Give a table with data.")

    def has_more_rows_than(self, limit: int) -> bool:
        if self._stated_rows is not None:
            return self._stated_rows > limit
        rows = 0
        for chunk in self.chunks():
            rows += len(chunk)
            if rows > limit:
                return True
        return False

    def read(self) -> pd.DataFrame:
        """Every row, but for a last one of totals."""
        stated_cells = (self._stated_rows or 0) * len(self.names)
        chunks, cells = [], 0
        for chunk in self.chunks():
            chunks.append(chunk)
            cells += chunk.size
            if max(cells, stated_cells) > MOST_CELLS or self.path.stat().st_size > MOST_BYTES:
                raise FileError(
                    f"{self.path} is past the limit of {MOST_CELLS:,} cells or 2 GB. Give a sample "
                    "of its rows. Only predict takes a file of any size."
                )
        frame = pd.concat(chunks)
        if self.ends_in_totals(frame):
            self.notes.append(f"Line {frame.index[-1]} holds totals, and was skipped.")
            return frame.iloc[:-1]
        return frame

    def ends_in_totals(self, frame: pd.DataFrame) -> bool:
        """Whether the last row starts with a word like Total, which is unique in its column."""
        if self.is_typed or len(frame) < 3:
            return False
        last_row = Cells.of(frame.iloc[-1].astype(object))
        if not matches(last_row.text[:1].str.lower(), _TOTAL).any():
            return False
        column = Cells.of(frame.iloc[:, int((last_row.index == 0).argmax())])
        return column.counts[column.index[-1]] == 1

    def parser(
        self, expected: Mapping[str, ColumnFormat], positions: Mapping[str, int] | None = None
    ) -> TableParser:
        """A parser for this file's cells. To parse chunks, give the parsed columns' `positions`."""

        def all_chunks() -> Iterator[pd.DataFrame]:
            return (select(chunk, positions or {}) for chunk in self.chunks())

        return TableParser(
            expected,
            given={"number": self._options.decimal, "date": self._options.date_order},
            missing=self._options.missing,
            point_is_usual=self._point_is_usual,
            trust_expected=False,  # this file may come from another program or country
            all_chunks=all_chunks if positions else None,
            describe_row=("row {}" if self.is_typed else "line {}").format,
        )


def select(chunk: pd.DataFrame, positions: Mapping[str, int]) -> pd.DataFrame:
    """The columns at these positions, under these names."""
    return chunk.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)


def _check_file(path: Path) -> None:
    if not path.exists():
        raise FileError(f"There is no file {path}. Check the path.")
    if not path.is_file():
        raise FileError(f"{path} is a folder or a pipe. Give a CSV, TSV, Parquet or xlsx file.")
    if not path.stat().st_size:
        raise FileError(f"{path} is empty. Give a table with a header and rows.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise FileError(f"{path.suffix} files are not read. Save {path} as CSV, Parquet or xlsx.")


class _Parquet:
    """A Parquet file as named columns, which keep their types. Its rows are indexed from 1."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.notes: list[str] = []
        with self._opened() as file:
            self.rows = file.metadata.num_rows
            # pandas saves its own row labels under such names.
            self.names = [n for n in file.schema_arrow.names if not n.startswith("__index_level_")]

    def chunks(self, size: int) -> Iterator[pd.DataFrame]:
        first = 1
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=self.names):
                batch = batch.cast(pa.schema(map(_without_view, batch.schema)))
                chunk = batch.to_pandas(types_mapper=_dtype, ignore_metadata=True)
                yield chunk.set_axis(pd.RangeIndex(first, first + len(chunk)))
                first += len(chunk)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._path, buffer_size=2**16, pre_buffer=False) as file:
                yield file
        except (OSError, pa.ArrowException) as error:
            raise FileError(
                f"{self._path} is empty, damaged or not a Parquet file ({error}). Save it again."
            ) from None


def _without_view(field: pa.Field) -> pa.Field:
    """A field that pandas can work with, which it cannot with views of strings."""
    return field.with_type(pa.large_string()) if pa.types.is_string_view(field.type) else field


def _dtype(kind: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
    """The pandas type for an Arrow type. None leaves a dictionary to become a Categorical."""
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return pd.StringDtype("pyarrow")
    return None if pa.types.is_dictionary(kind) else pd.ArrowDtype(kind)
