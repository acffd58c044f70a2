"""Finds the header among a file's first rows, below any titles and notes."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from priorwise.tables.cells import MISSING, NO_QUANTITY
from priorwise.tables.names import name_key

ROWS_EXAMINED, _CELLS_EXAMINED = 200, 100_000
# A row's line in the file, and its cells. An empty cell is "".
Row = tuple[int, Sequence[Any]]


class Header(NamedTuple):
    """`known` counts the wanted names that it holds."""

    line: int
    cells: Sequence[Any]
    known: int

    @property
    def is_data(self) -> bool:
        return not self.known and sum(map(_is_numeral, self.cells)) > filled(self.cells) / 2


def find_header(head: Sequence[Row], wanted: Sequence[str], line: int | None) -> Header | None:
    """The first row with the most wanted names, or else the first as full as the data's rows."""
    rows = [row for row in head if filled(row[1]) and line in (None, row[0])]
    if not rows:
        return None
    rows = rows[: max(_CELLS_EXAMINED // len(rows[-1][1]), 20)]
    usual = statistics.median_high(filled(cells) for _, cells in rows[len(rows) // 2 :])
    keys = set(map(name_key, wanted))
    found = {
        tuple(cells): {(p, key) for p, c in enumerate(cells) if (key := name_key(str(c))) in keys}
        for _, cells in rows
    }
    # A word that recurs down a column is one of its values, not its name.
    uses = Counter(hit for hits in found.values() for hit in hits)

    def is_full(cells: Sequence[Any]) -> bool:
        """pandas and R leave the first column, of row labels, without a name."""
        return filled(cells) + (cells[0] == "" and str(cells[-1]).strip() != "") >= usual

    headers = [
        Header(number, cells, sum(uses[hit] <= 2 for hit in found[tuple(cells)]))
        for number, cells in rows
        if filled(cells) >= max(usual / 2, 2) or is_full(cells)
    ]
    return max(headers, key=lambda header: (header.known, is_full(header.cells)))


def holds_units(cells: Sequence[Any], below: Sequence[Row]) -> bool:
    """Whether a row has no number, and words such as kg above columns of numbers."""
    if any(map(_is_numeral, cells)) or len(below) < 2:
        return False
    words = [
        str(cell).strip().lower() not in MISSING | NO_QUANTITY
        for place, cell in enumerate(cells)
        if sum(any(map(_is_numeral, row[place : place + 1])) for _, row in below) > 0.9 * len(below)
    ]
    return sum(words) >= max(2, len(words) / 2)


def filled(cells: Sequence[Any]) -> int:
    return sum(1 for cell in cells if str(cell).strip())


def _is_numeral(cell: Any) -> bool:
    return bool(re.fullmatch(r"\W*\d[\d\W]*([eE][-+]?\d+)?\W*", str(cell)))
