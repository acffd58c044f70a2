"""CSV and its kin, plain or compressed, as rows of text."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from priorwise.errors import FileError
from priorwise.tables.files.header import ROWS_EXAMINED, Row, find_header
from priorwise.tables.files.options import ReadOptions

_SEPARATORS = "\t;|, "
_LONGEST_LINE = 2**22
_OTHER_ENCODING = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or utf-16"


def choose_separator(path: Path, wanted: Sequence[str], options: ReadOptions) -> str:
    """The one that reveals the wanted names, and cuts the most rows as it cuts the header."""
    lines = list(itertools.islice(_lines(path, options.encoding), ROWS_EXAMINED))

    def merit(separator: str) -> tuple:
        try:
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            head = [row for row in enumerate(rows, 1) if row[1]]
        except csv.Error:
            return ()
        header = find_header(head, wanted, None)
        if header is None or (separator == " " and not header.known):
            return ()
        width = len(header.cells)
        alike = sum(len(cells) == width for line, cells in head if line >= header.line)
        return header.known > 0 and separator != " ", width > 1, header.known, alike, width

    return max(_SEPARATORS, key=merit)


def read_rows(path: Path, encoding: str, separator: str) -> Iterator[Row]:
    """Every row but blank lines."""
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in _lines(path, encoding):
            record.append(line)
            yield line

    first = 1
    try:
        for cells in csv.reader(recorded(), delimiter=separator, skipinitialspace=True):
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
    try:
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
