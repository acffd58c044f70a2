"""A CSV file or a sheet as named columns: the rows under its header that hold data."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from priorwise.errors import FileError
from priorwise.tables.cells import TEXT
from priorwise.tables.files import delimited, workbook
from priorwise.tables.files.header import (
    ROWS_EXAMINED,
    Row,
    filled,
    find_header,
    holds_units,
)
from priorwise.tables.files.options import ReadOptions

_LONGEST_FOOTER = 20


class Grid:
    """Its chunks are indexed by line. `separator` is None for a sheet."""

    def __init__(self, path: Path, wanted: Sequence[str], options: ReadOptions) -> None:
        self._path, self.separator = path, None
        self.notes: list[str] = []
        self._rows: Callable[[], Iterator[Row]]
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            title, sheets = workbook.choose_sheet(path, wanted, options)
            self._rows = functools.partial(workbook.read_rows, path, title)
            if sheets > 1 and options.sheet is None:
                self._note(f"Read sheet {title!r}, of {sheets}. --sheet picks another.")
        else:
            self.separator = options.separator or delimited.choose_separator(path, wanted, options)
            self._rows = functools.partial(
                delimited.read_rows, path, options.encoding, self.separator
            )
        self._find_names(wanted, options.header_line)

    def _find_names(self, wanted: Sequence[str], line: int | None) -> None:
        rows = itertools.dropwhile(lambda row: row[0] < (line or 0), self._rows())
        head = list(itertools.islice(rows, ROWS_EXAMINED))
        header = find_header(head, wanted, line)
        if header is None:
            where = f"Line {line} of {self._path}" if line else self._path
            raise FileError(f"{where} is empty. Give a table with a header and rows.")
        if header.is_data and line is None:
            raise FileError(
                f"{self._path} has no header: line {header.line} holds numbers. Add a first line "
                "with the columns' names, or give --header-line."
            )
        if any(filled(cells) for number, cells in head if number < header.line):
            self._note(f"The header is on line {header.line}; what is above it was skipped.")
        self._header, self._after = list(header.cells), header.line
        below = [row for row in head if row[0] > header.line and filled(row[1])]
        if below and holds_units(below[0][1], below[1:]):
            self._after = below[0][0]
            self._note(f"Line {self._after} holds units, not data, and was skipped.")
        names = [str(cell).strip() for cell in header.cells]
        if self.separator is None:  # a sheet's rows end at their last cell
            names += [""] * (max(len(cells) for _, cells in head) - len(names))
        self._width = len(names)
        # A column with neither name nor cells is a margin, or a trailing separator.
        self._kept = [
            place
            for place, name in enumerate(names)
            if name or any(filled(cells[place : place + 1]) for _, cells in below)
        ]
        self.names = [names[place] or f"Unnamed: {place}" for place in self._kept]

    def chunks(self, size: int) -> Iterator[pd.DataFrame]:
        records = self._records()
        while batch := list(itertools.islice(records, size)):
            lines, rows = zip(*batch, strict=True)
            columns = list(zip(*rows, strict=True))
            chunk = pd.DataFrame({place: self._column(columns[place]) for place in self._kept})
            yield chunk.set_axis(self.names, axis=1).set_axis(lines)

    def _column(self, cells: Sequence[Any]) -> pd.Series:
        if self.separator is None:
            return pd.Series([None if cell == "" else cell for cell in cells], dtype=object)
        return pd.Series(pa.array(cells, pa.string()), dtype=TEXT)

    def _records(self) -> Iterator[Row]:
        """A row of bare separators is a row of missing values, unless no data follow it."""
        empty: list[int] = []
        footer: list[Row] = []
        for line, cells in self._rows():
            if line <= self._after or cells == self._header:
                continue
            if self.separator and not "".join(cells).strip():
                empty.append(line)
            elif self.separator and len(cells) == 1 < len(self._kept):
                if not cells[0].startswith(("#", "```")):
                    footer.append((line, cells))
                if len(footer) > _LONGEST_FOOTER:
                    raise self._ragged(*footer[0])
            else:
                if footer:
                    raise self._ragged(*footer[0])
                yield from ((number, [""] * self._width) for number in empty)
                empty.clear()
                yield line, cells if len(cells) == self._width else self._to_width(line, cells)
        if footer:
            self._note(f"The lone cells from line {footer[0][0]} on were skipped as a footer.")

    def _to_width(self, line: int, cells: Sequence[Any]) -> list[Any]:
        if self.separator and (len(cells) <= self._kept[-1] or filled(cells[self._width :])):
            raise self._ragged(line, cells)
        return [*cells, *[""] * self._width][: self._width]

    def _ragged(self, line: int, cells: Sequence[Any]) -> FileError:
        return FileError(
            f"{self._path}, line {line}: {len(cells)} cells, but the header has {self._width}. "
            f"Correct the line, and put quotes around cells that hold {self.separator!r}. "
            "If that is not the separator, give --separator."
        )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
