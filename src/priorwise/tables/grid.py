"""A CSV file or a workbook's sheet as named columns.

Both are grids of cells, in which the data may lie among titles, notes, a row of units and a footer.
`Grid` finds the header and the data's rows, and the functions below it read the two formats.
"""

import codecs
import contextlib
import csv
import functools
import io
import itertools
import re
import statistics
import warnings
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from priorwise.errors import FileError, PriorwiseError
from priorwise.tables.cells import MISSING, NO_QUANTITY, TEXT
from priorwise.tables.names import listed, name_key

_ROWS_EXAMINED, _CELLS_EXAMINED = 200, 100_000  # in looking for the header
_LONGEST_FOOTER = 20
_SEPARATORS = "\t;|, "
_LONGEST_LINE = 2**22
_OTHER_ENCODING = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"
_MOST_UNPACKED = 10**9
_DAMAGE = (OSError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)

# A row's line in the file, and its cells. An empty cell is "".
Row = tuple[int, Sequence[Any]]


@dataclass(frozen=True)
class ReadOptions:
    """What a user may say about a file, where it does not speak for itself."""

    encoding: str = "utf-8"
    separator: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    no_header: bool = False
    decimal: str | None = None
    date_order: str | None = None
    missing: tuple[str, ...] = ()


class Grid:
    """The named columns of a CSV file or a sheet: the rows under its header that hold data.

    `separator` is None for a sheet. `notes` tells the user what was chosen or skipped.
    """

    def __init__(self, path: Path, wanted: Sequence[str], options: ReadOptions) -> None:
        self._path, wanted = path, () if options.no_header else wanted
        self.separator: str | None = None
        self.notes: list[str] = []
        self._rows: Callable[[], Iterator[Row]]
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            title, sheets = _choose_sheet(path, wanted, options.sheet)
            self._rows = functools.partial(_workbook_rows, path, title)
            if sheets > 1 and options.sheet is None:
                self._note(f"Read sheet {title!r}, of {sheets}. --sheet picks another.")
        else:
            self.separator = options.separator or _choose_separator(path, wanted, options.encoding)
            quoted = self.separator != "\t" or _has_sound_quotes(path, options.encoding)
            self._rows = functools.partial(
                _csv_rows, path, options.encoding, self.separator, quoted
            )

        rows = itertools.dropwhile(lambda row: row[0] < (options.header_line or 0), self._rows())
        head = list(itertools.islice(rows, _ROWS_EXAMINED))
        header = self._require_header(head, wanted, options)
        self._header_cells, self._last_header_line = list(header.cells), header.line
        below = [(line, cells) for line, cells in head if line > header.line and _filled(cells)]
        if below and not options.no_header and _holds_units(below[0][1], below[1:]):
            self._last_header_line = below[0][0]
            self._note(f"Line {self._last_header_line} holds units, not data, and was skipped.")

        names = [str(cell).strip() for cell in header.cells]
        if self.separator is None:  # a sheet's rows end at their last cell
            names += [""] * (max(len(cells) for _, cells in head) - len(names))
        self._width = len(names)
        # A column with neither name nor cells is a margin, or a trailing separator.
        self._kept = [
            position
            for position, name in enumerate(names)
            if name or any(_filled(cells[position : position + 1]) for _, cells in below)
        ]
        self.names = [names[position] or f"Unnamed: {position}" for position in self._kept]
        for position, name in zip(self._kept, self.names, strict=True) if below else ():
            is_empty = not any(_filled(cells[position : position + 1]) for _, cells in below)
            if is_empty and self.separator is None:
                self._note(
                    f"Column {name!r} starts empty. If it holds formulas, they have no saved "
                    "values: open the workbook in a spreadsheet program, and save it."
                )

    def _require_header(
        self, head: list[Row], wanted: Sequence[str], options: ReadOptions
    ) -> "_Header":
        line = options.header_line
        header = _find_header(head, wanted, line)
        if header is None:
            where = f"Line {line} of {self._path}" if line else self._path
            raise FileError(f"{where} is empty. Give a table with a header and rows.")
        if options.no_header:  # the data start at the first full row, or at the first of all
            widths = [len(cells) for _, cells in head]
            width = len(header.cells) if self.separator else max(widths)
            first = head[widths.index(width) if self.separator else 0][0]
            return _Header(first - 1, [f"column_{i + 1}" for i in range(width)], 0)
        if line is None and header.is_data([row for row in head if row[0] > header.line]):
            raise FileError(
                f"{self._path} has no header: line {header.line} holds numbers. Give --no-header, "
                "which names the columns column_1, column_2 and so on, or give --header-line."
            )
        if any(_filled(cells) for number, cells in head if number < header.line):
            self._note(f"The header is on line {header.line}; what is above it was skipped.")
        return header

    def chunks(self, size: int) -> Iterator[pd.DataFrame]:
        """The data, `size` rows at a time, indexed by their lines in the file."""
        data_rows = self._data_rows()
        while batch := list(itertools.islice(data_rows, size)):
            lines, rows = zip(*batch, strict=True)
            columns = list(zip(*rows, strict=True))
            chunk = pd.DataFrame({i: self._as_series(columns[i]) for i in self._kept})
            yield chunk.set_axis(self.names, axis=1).set_axis(lines)

    def _as_series(self, cells: Sequence[Any]) -> pd.Series:
        if self.separator is None:
            return pd.Series([None if cell == "" else cell for cell in cells], dtype=object)
        return pd.Series(pa.array(cells, pa.string()), dtype=TEXT)

    def _data_rows(self) -> Iterator[Row]:
        """The rows under the header, at its width, without comments and the footer.

        A row of bare separators is a row of missing values, unless no data follow it.
        """
        empty: list[int] = []
        footer: list[Row] = []
        for line, cells in self._rows():
            if line <= self._last_header_line:
                continue
            if cells == self._header_cells:
                self._note("Lines that repeat the header were skipped.")
            elif self.separator and not "".join(cells).strip():
                empty.append(line)
            elif self.separator and len(cells) == 1 < len(self._kept):
                if not cells[0].startswith(("#", "```")):
                    footer.append((line, cells))
                if len(footer) > _LONGEST_FOOTER:
                    raise self._ragged_error(*footer[0])
            else:
                if footer:
                    raise self._ragged_error(*footer[0])
                yield from ((number, [""] * self._width) for number in empty)
                empty.clear()
                yield line, cells if len(cells) == self._width else self._to_width(line, cells)
        if footer:
            self._note(f"The lone cells from line {footer[0][0]} on were skipped as a footer.")

    def _to_width(self, line: int, cells: Sequence[Any]) -> list[Any]:
        """Pads or cuts a row. In a CSV file, only empty margins may be added or lost."""
        if self.separator and (len(cells) <= self._kept[-1] or _filled(cells[self._width :])):
            raise self._ragged_error(line, cells)
        return list(cells[: self._width]) + [""] * (self._width - len(cells))

    def _ragged_error(self, line: int, cells: Sequence[Any]) -> FileError:
        return FileError(
            f"{self._path}, line {line}: {len(cells)} cells, but the header has {self._width}. "
            f"Correct the line, and put quotes around cells that hold {self.separator!r}. "
            "If that is not the separator, give --separator."
        )

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


# Headers


class _Header(NamedTuple):
    """A row that may be the header. `known` counts the wanted names that it holds."""

    line: int
    cells: Sequence[Any]
    known: int

    def is_data(self, below: Sequence[Row]) -> bool:
        """Whether it is mostly numbers, or has them wherever the rows `below` do."""
        above_numbers = _above_numbers(self.cells, below) if len(below) > 1 else []
        is_alike = bool(above_numbers) and all(map(_is_numeral, above_numbers))
        is_numeric = sum(map(_is_numeral, self.cells)) > _filled(self.cells) / 2
        return not self.known and (is_alike or is_numeric)


def _find_header(head: Sequence[Row], wanted: Sequence[str], line: int | None) -> _Header | None:
    """The first row with the most wanted names, or else the first as full as the data's rows."""
    rows = [(number, cells) for number, cells in head if _filled(cells) and line in (None, number)]
    if not rows:
        return None
    rows = rows[: max(_CELLS_EXAMINED // len(rows[-1][1]), 20)]
    usual = statistics.median_high(_filled(cells) for _, cells in rows[len(rows) // 2 :])
    wanted_keys = set(map(name_key, wanted))

    def wanted_cells(cells: Sequence[Any]) -> set[tuple[int, str]]:
        keys = (name_key(str(cell)) for cell in cells)
        return {(position, key) for position, key in enumerate(keys) if key in wanted_keys}

    def is_full(cells: Sequence[Any]) -> bool:
        # pandas and R leave the first column, of row labels, without a name.
        has_row_labels = cells[0] == "" and str(cells[-1]).strip() != ""
        return _filled(cells) + int(has_row_labels) >= usual

    found = {tuple(cells): wanted_cells(cells) for _, cells in rows}
    # A word that recurs down a column is one of its values, not its name.
    uses = Counter(hit for hits in found.values() for hit in hits)
    headers = [
        _Header(number, cells, known=sum(uses[hit] <= 2 for hit in found[tuple(cells)]))
        for number, cells in rows
        if _filled(cells) >= max(usual / 2, 2) or is_full(cells)
    ]
    return max(headers, key=lambda header: (header.known, is_full(header.cells)))


def _holds_units(cells: Sequence[Any], below: Sequence[Row]) -> bool:
    """Whether a row has no number, and words such as kg above columns of numbers."""
    if any(map(_is_numeral, cells)) or len(below) < 2:
        return False
    above_numbers = _above_numbers(cells, below)
    words = sum(str(cell).strip().lower() not in MISSING | NO_QUANTITY for cell in above_numbers)
    return words >= max(2, len(above_numbers) / 2)


def _above_numbers(cells: Sequence[Any], below: Sequence[Row]) -> list[Any]:
    """The cells under which lie columns of numbers."""

    def is_numeric_column(position: int) -> bool:
        column = [row[position] for _, row in below if position < len(row)]
        return sum(map(_is_numeral, column)) > 0.9 * len(below)

    return [cell for position, cell in enumerate(cells) if is_numeric_column(position)]


def _filled(cells: Sequence[Any]) -> int:
    """How many of the cells are not blank."""
    return sum(1 for cell in cells if str(cell).strip())


def _is_numeral(cell: Any) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?\W*", str(cell)))


# CSV and its kin, plain or compressed


def _choose_separator(path: Path, wanted: Sequence[str], encoding: str) -> str:
    """The separator that reveals the wanted names, and cuts the most rows to the header's width."""
    lines = list(itertools.islice(_lines(path, encoding), _ROWS_EXAMINED))

    def merit(separator: str) -> tuple[int, ...]:
        try:
            bare = [line.replace('"', "") for line in lines] if separator == "\t" else lines
            rows = csv.reader(bare, delimiter=separator, skipinitialspace=True)
            head = [(line, cells) for line, cells in enumerate(rows, 1) if cells]
        except csv.Error:
            return ()
        header = _find_header(head, wanted, None)
        if header is None or (separator == " " and not header.known):
            return ()
        width = len(header.cells)
        alike = sum(len(cells) == width for line, cells in head if line >= header.line)
        return header.known > 0 and separator != " ", width > 1, header.known, alike, width

    return max(_SEPARATORS, key=merit)


def _has_sound_quotes(path: Path, encoding: str) -> bool:
    """Whether a TSV file quotes as CSV does. In plain TSV, a quote is a character like any."""
    try:
        deque(csv.reader(_lines(path, encoding), delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _csv_rows(path: Path, encoding: str, separator: str, quoted: bool) -> Iterator[Row]:
    """Every row but blank lines, under the line on which it starts."""
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in _lines(path, encoding):
            record.append(line)
            yield line

    first = 1
    try:
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        for cells in csv.reader(
            recorded(), delimiter=separator, skipinitialspace=True, quoting=quoting
        ):
            if len(record) > 1:  # a stray quote would swallow rows, so here the rules are strict
                next(csv.reader(record, delimiter=separator, skipinitialspace=True, strict=True))
            if len(cells) > 1 or record[0].strip():
                yield first, cells
            first += len(record)
            record.clear()
    except csv.Error as error:
        raise FileError(
            f"{path}, line {first}: a quote is not closed, or a cell is longer than "
            f"{csv.field_size_limit():,} characters ({error}). Correct that line."
        ) from None


def _lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, decompressed and decoded."""
    try:
        with pa.input_stream(path) as start:
            if encoding == "utf-8" and start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                encoding = "utf-16"
        with io.TextIOWrapper(pa.input_stream(path), encoding, newline="") as file:
            for number in itertools.count(1):
                if not (line := file.readline(_LONGEST_LINE)):
                    return
                if len(line) == _LONGEST_LINE:
                    raise FileError(
                        f"{path}, line {number}: the limit is {_LONGEST_LINE:,} characters a "
                        "line. Give a table with a line for each row."
                    )
                yield line.removeprefix("\ufeff")
    except LookupError:
        raise FileError(f"There is no encoding {encoding!r}. Try cp1252 or utf-16.") from None
    except UnicodeError:
        raise FileError(f"{path} is not {encoding} text. {_OTHER_ENCODING}.") from None
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check the file.") from None


# Workbooks


def _choose_sheet(path: Path, wanted: Sequence[str], named: str | None) -> tuple[str, int]:
    """The title of the `named` sheet or else the likeliest, and the number of sheets."""

    def merit(sheet: Any) -> tuple[int, ...]:
        head = list(itertools.islice(_sheet_rows(sheet), _ROWS_EXAMINED))
        header = _find_header(head, wanted, None)
        return (header.known, len(head) > 2, sheet.sheet_state == "visible") if header else ()

    with _open_workbook(path) as book:
        titles = {sheet.title.lower(): sheet.title for sheet in book.worksheets}
        if named is None:
            return max(book.worksheets, key=merit).title, len(titles)
    if named.lower() not in titles:
        sheets = listed(list(titles.values()), 12)
        raise FileError(f"{path} has no sheet {named!r}. It has {sheets}.")
    return titles[named.lower()], len(titles)


def _workbook_rows(path: Path, title: str) -> Iterator[Row]:
    with _open_workbook(path) as book:
        yield from _sheet_rows(book[title])


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    """Every row but empty ones. A formula gives the value that was saved with it."""
    sheet.reset_dimensions()  # some programs state them wrongly
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(cell is not None and str(cell).strip() for cell in cells):
            yield line, ["" if cell is None else cell for cell in cells]


@contextlib.contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    """Opens a workbook to stream its rows. Damage met within the block becomes a FileError."""
    import openpyxl

    try:
        with path.open("rb") as file:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED:
                raise FileError(
                    f"{path} unpacks to more than the limit of 1 GB. Save it as CSV or Parquet."
                )
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield book
    except PriorwiseError:
        raise
    except _DAMAGE as error:
        raise FileError(
            f"{path} is damaged, has a password or is not an xlsx workbook ({error}). "
            "Save it again as xlsx or CSV."
        ) from None
