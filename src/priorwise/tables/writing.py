"""Writes a table chunk by chunk. Text stays text: a spreadsheet never takes it for a formula."""

import datetime
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from priorwise._util.atomic import replacing
from priorwise.errors import FileError
from priorwise.tables.cells import TEXT, matches

MOST_SHEET_ROWS = 2**20 - 1
_FIRST_SHEET_YEAR = 1900
_FORMULA = r"(?s:[\t\r].*|\s*[-+=@].*)"
_HARMLESS = r"\s*[-+]+|\s*[-+][$€£]?[\d.,' ]+([eE][-+]?\d+)?(%| [A-Za-z]{1,4})?\s*"
# Text that a number holds without loss or doubt: not 007, 1.234 or a sixteenth digit.
_NUMERAL = re.compile(r"(?=.{1,15}$)-?(0|[1-9][0-9]*)(?!\.[0-9]{3}$)(\.[0-9]*[1-9])?")
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

Chunks = Iterable[pd.DataFrame]


def write_table(path: Path, chunks: Chunks) -> None:
    """Writes a file in the format that its suffix names. It appears complete, or not at all."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise FileError(f"Cannot tell the format of {path}. End it in {', '.join(_WRITERS)}.")
    with replacing(path) as draft:
        write(draft, chunks)


def keeps_types(path: Path) -> bool:
    """Whether the file's format tells numbers and dates from text."""
    return _WRITERS.get(path.suffix.lower()) in (_write_parquet, _write_workbook)


def write_text(file: TextIO, chunks: Chunks, separator: str = ",") -> None:
    """Writes CSV, or TSV, to an open file."""
    for number, chunk in enumerate(chunks):
        safe = pd.concat([_escape_formulas(column) for _, column in chunk.items()], axis=1)
        header = list(_escape_formulas(chunk.columns.to_series())) if number == 0 else False
        safe.to_csv(file, sep=separator, header=header, index=False, lineterminator="\n")


def write_json(file: TextIO, chunks: Chunks) -> None:
    """Writes an array with an object for each row."""
    for number, chunk in enumerate(chunks):
        objects = (
            json.dumps({name: _finite_or_none(value) for name, value in row.items()}, default=str)
            for row in _as_arrow(chunk).to_pylist()
        )
        file.write("[\n" if number == 0 else ",\n")
        file.write(",\n".join(objects))
    file.write("\n]\n")


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _escape_formulas(column: pd.Series) -> pd.Series:
    """Puts an apostrophe before any text that a spreadsheet would run as a formula."""
    if column.dtype.kind in "biufMm":
        return column
    text = column if column.dtype == TEXT else _as_text(column)
    text = text.fillna("").str.replace("\r\n?", "\n", regex=True)  # a bare CR would go unquoted
    suspects = text[~matches(text, "[0-9A-Za-z].*")]  # the other patterns cost far more
    formulas = suspects[matches(suspects, _FORMULA) & ~matches(suspects, _HARMLESS)]
    return text.mask(text.isin(formulas), "'" + text) if len(formulas) else text


def _as_text(column: pd.Series) -> pd.Series:
    return column.astype(object).map(str, na_action="ignore").astype(TEXT)


def _as_arrow(chunk: pd.DataFrame) -> pa.Table:
    """A chunk as an Arrow table. A column whose type could change between chunks becomes text."""
    columns = [
        _as_text(column) if column.dtype in (object, "category") else column
        for _, column in chunk.items()
    ]
    names: dict[str, None] = {}
    for name in chunk.columns:  # neither Parquet nor JSON can use a name twice
        while name in names:
            name += "_"
        names[name] = None
    return pa.Table.from_arrays([pa.array(column) for column in columns], list(names))


def _write_delimited(path: Path, chunks: Chunks, separator: str) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_text(file, chunks, separator)


def _write_parquet(path: Path, chunks: Chunks) -> None:
    tables = map(_as_arrow, chunks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_workbook(path: Path, chunks: Chunks) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")

    def cell(value: Any) -> Any:
        if value is None or (isinstance(value, float) and math.isfinite(value)):
            return value
        if isinstance(value, int) and abs(value) < 10**15:  # a sheet would round a longer id
            return value
        if isinstance(value, datetime.date) and getattr(value, "tzinfo", None) is None:
            if value.year >= _FIRST_SHEET_YEAR:
                return value
            value = value.isoformat().removesuffix("T00:00:00")
        if isinstance(value, str) and _NUMERAL.fullmatch(value):
            return float(value)
        text = WriteOnlyCell(sheet, _NOT_IN_XML.sub("", str(value)))
        text.data_type = "s"
        return text

    try:
        for number, chunk in enumerate(chunks):
            rows = chunk.astype(object).where(chunk.notna(), None).to_numpy()
            for row in itertools.chain([] if number else [chunk.columns], rows):
                sheet.append([cell(value) for value in row])
    finally:
        book.save(path)  # also removes openpyxl's own temporary file


_WRITERS: dict[str, Callable[[Path, Chunks], None]] = {
    ".csv": functools.partial(_write_delimited, separator=","),
    ".tsv": functools.partial(_write_delimited, separator="\t"),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
