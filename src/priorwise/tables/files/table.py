"""A table in a file, whole or in chunks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from priorwise.errors import FileError
from priorwise.tables.cells import Cells, matches
from priorwise.tables.files.grid import Grid
from priorwise.tables.files.options import ReadOptions
from priorwise.tables.files.parquet import Parquet
from priorwise.tables.parsing import Parser, Spelling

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


class Table:
    """`wanted` names columns that it should have, which helps to find the sheet and the header."""

    def __init__(
        self, path: Path, wanted: Sequence[str] = (), options: ReadOptions | None = None
    ) -> None:
        self.path, self._options = path.expanduser(), options or ReadOptions()
        _check_file(self.path)
        self.is_typed = path.suffix.lower() in (".parquet", ".pq")
        self._source = (
            Parquet(self.path) if self.is_typed else Grid(self.path, wanted, self._options)
        )
        self.names, self.notes = self._source.names, self._source.notes
        if len(self.names) > MOST_COLUMNS:
            raise FileError(
                f"{path} has {len(self.names):,} columns, and the limit is {MOST_COLUMNS:,}. "
                "Keep fewer."
            )

    def chunks(self) -> Iterator[pd.DataFrame]:
        """The cells as the file holds them, indexed by line. Each call starts from the top."""
        chunk = None
        for chunk in self._source.chunks(min(_CHUNK_ROWS, _CHUNK_CELLS // (len(self.names) or 1))):
            yield chunk
        if chunk is None:
            raise FileError(f"{self.path} has a header but no rows. Give a table with data.")

    def count_rows(self, most: int) -> int:
        """Stops counting soon after `most`."""
        if isinstance(self._source, Parquet):
            return self._source.rows
        rows = 0
        for chunk in self.chunks():
            if (rows := rows + len(chunk)) > most:
                break
        return rows

    def read(self) -> pd.DataFrame:
        """Every row, but for a last one of totals."""
        known = self._source.rows * len(self.names) if isinstance(self._source, Parquet) else 0
        chunks, cells = [], 0
        for chunk in self.chunks():
            chunks.append(chunk)
            cells += chunk.size
            if max(cells, known) > MOST_CELLS or self.path.stat().st_size > MOST_BYTES:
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
        """A last row that starts with a word like Total, which no other row has in that column."""
        cells = Cells.of(frame.iloc[-1].astype(object))
        if self.is_typed or len(frame) < 3 or not matches(cells.text[:1].str.lower(), _TOTAL).any():
            return False
        column = Cells.of(frame.iloc[:, int((cells.index == 0).argmax())])
        return column.counts[column.index[-1]] == 1

    def parser(
        self, expected: Mapping[str, Spelling], places: Mapping[str, int] | None = None
    ) -> Parser:
        """Parses this file's cells. For chunks, `places` says where each parsed column is."""

        def survey() -> Iterator[pd.DataFrame]:
            return (select(chunk, places or {}) for chunk in self.chunks())

        options, grid = self._options, self._source if isinstance(self._source, Grid) else None
        return Parser(
            expected,
            given={"number": options.decimal, "date": options.date_order},
            missing=options.missing,
            point_is_usual=grid is None or grid.separator in (",", " "),
            trust_expected=False,  # this file may come from another program or country
            survey=survey if places else None,
            place=("line {}" if grid else "row {}").format,
        )


def select(chunk: pd.DataFrame, places: Mapping[str, int]) -> pd.DataFrame:
    return chunk.iloc[:, list(places.values())].set_axis(list(places), axis=1)


def _check_file(path: Path) -> None:
    if not path.exists():
        raise FileError(f"There is no file {path}. Check the path.")
    if not path.is_file():
        raise FileError(f"{path} is a folder or a pipe. Give a CSV, TSV, Parquet or xlsx file.")
    if not path.stat().st_size:
        raise FileError(f"{path} is empty. Give a table with a header and rows.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise FileError(f"{path.suffix} files are not read. Save {path} as CSV, Parquet or xlsx.")
