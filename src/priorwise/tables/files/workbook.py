"""The sheets of an xlsx workbook, as rows of cells."""

import contextlib
import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from priorwise.errors import FileError, PriorwiseError
from priorwise.tables.files.header import ROWS_EXAMINED, Row, find_header
from priorwise.tables.files.options import ReadOptions
from priorwise.tables.names import listed

_MOST_UNPACKED = 10**9
_DAMAGE = (OSError, zipfile.BadZipFile, zlib.error, LookupError, SyntaxError, TypeError, ValueError)


def choose_sheet(path: Path, wanted: Sequence[str], options: ReadOptions) -> tuple[str, int]:
    """The first sheet with the most wanted names, and the number of sheets."""

    def merit(sheet: Any) -> tuple:
        head = list(itertools.islice(_rows(sheet), ROWS_EXAMINED))
        header = find_header(head, wanted, None)
        return (header.known, len(head) > 2, sheet.sheet_state == "visible") if header else ()

    with _opened(path) as book:
        titles = {sheet.title.lower(): sheet.title for sheet in book.worksheets}
        if options.sheet is None:
            return max(book.worksheets, key=merit).title, len(titles)
    if options.sheet.lower() not in titles:
        sheets = listed(list(titles.values()), 12)
        raise FileError(f"{path} has no sheet {options.sheet!r}. It has {sheets}.")
    return titles[options.sheet.lower()], len(titles)


def read_rows(path: Path, title: str) -> Iterator[Row]:
    """Every row but empty ones. A formula gives the value that was saved with it."""
    with _opened(path) as book:
        yield from _rows(book[title])


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state them wrongly
    for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(cell is not None and str(cell).strip() for cell in cells):
            yield line, ["" if cell is None else cell for cell in cells]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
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
