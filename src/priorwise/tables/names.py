"""Columns' names: finding a column by its name, and telling from it that it holds ids or dates.

Whole numbers may be ids as well as years or doses, so only the name can make them ids.
"""

import difflib
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables.cells import NO_QUANTITY, Cells, matches

_ID_WORDS = {"id", "uuid", "guid"}
_DATE_WORDS = {"date", "datetime", "timestamp", "datum", "fecha"}
_COUNTER_WORDS = {"unnamed", "index", "idx", "key", "row", "no", "nr", "num", "number", "#"}
# English words that end as `userid` does.
_PLAIN_WORD = re.compile(r"(pa|^a|^la|^b|val|^m|^k|^gr|ac|flu|liqu|lip|sol|hum|hybr|rap|^vo)id$")
_POSTCODE = re.compile(r"(^| )(zip|(zip|post|postal) ?code)$")
_WHOLE = r"-?\d+(\.00?)?|\d{1,3}(,\d{3})+"
_FEW_ROWS = 20
_MOST_POSTCODES = 256  # past it, few rows share one, and the number at least tells the region


def locate(wanted: Sequence[str], present: Sequence[str], purpose: str) -> list[int]:
    """Each wanted column's position among those present, whatever its letter case and spacing.

    An exact name goes first. `purpose` says in an error what the columns are for.

    >>> locate(["Unit price"], ["id", "unit_price"], "to read")
    [1]
    """
    exact, loose = _positions(present), _positions([name_key(name) for name in present])
    taken = {position for name in wanted for position in exact.get(name, ())}
    found = {}
    for name in wanted:
        alike = [position for position in loose.get(name_key(name), ()) if position not in taken]
        found[name] = exact.get(name, alike)
    if absent := [name for name, positions in found.items() if not positions]:
        used = {position for positions in found.values() for position in positions}
        others = {name_key(name): name for i, name in enumerate(present) if i not in used}
        if near := difflib.get_close_matches(name_key(absent[0]), others, n=1):
            hint = f"Did you mean {others[near[0]]!r}?"
        else:
            hint = f"The table has {listed(present, 12)}."
        plural = "are no columns" if len(absent) > 1 else "is no column"
        raise DataError(f"There {plural} {listed(absent)} {purpose}. {hint}")
    for name, positions in found.items():
        if len(positions) > 1:
            raise DataError(
                f"{len(positions)} columns are named {name!r}. Rename or drop the others."
            )
    return [found[name][0] for name in wanted]


def name_key(name: str) -> str:
    """A name without its letter case, spaces and separators."""
    return re.sub(r"[\s_.\ufeff-]", "", unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names in quotes, for a message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more


def _positions(names: Sequence[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def holds_codes(name: str, column: pd.Series) -> bool:
    """Whether a column holds repeated ids or postcodes, which are categories and not sizes.

    This is judged on the cells as they came, since a float cannot hold a long id.
    """
    words, named_as_id = _words(name), is_named_as_id(name)
    if not (named_as_id or _POSTCODE.search(" ".join(words))):
        return False
    if column.dtype.kind == "b" or (column.dtype.kind in "iuf" and column.dropna().is_unique):
        return False
    cells = Cells.of(column).without(NO_QUANTITY)
    counts = cells.counts
    rows = counts.sum()
    whole = matches(cells.text, _WHOLE) | (cells.stored.round() == cells.stored)
    most_distinct = rows - 1 if named_as_id else min(rows // 3, _MOST_POSTCODES)
    return len(counts) <= most_distinct and counts[whole].sum() > rows / 2


def is_named_as_date(name: str) -> bool:
    """Whether a word of the name says that the column holds dates."""
    return not _DATE_WORDS.isdisjoint(_words(name))


def is_named_as_id(name: str) -> bool:
    return _words(name)[-1] in _ID_WORDS


def may_number_groups(name: str) -> bool:
    """Whether a name is such as `subject no` or `storeid`, which may or may not be an id's."""
    last = _words(name)[-1]
    return last in _COUNTER_WORDS or (last.endswith("id") and not _PLAIN_WORD.search(last))


def is_row_id(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers only tells the rows apart, as an id or a counter does."""
    if not may_number_groups(name) or not len(values) or (values % 1).any():
        return False
    distinct = len(np.unique(values)) == len(values)
    if is_named_as_id(name):
        return distinct or values.max() > 2**53  # where floats make neighbours equal
    return distinct and len(values) > max(_FEW_ROWS, np.ptp(values) / 2)


def _words(name: str) -> list[str]:
    """A name's words in lower case, from snake_case, camelCase or spaces."""
    return re.findall(r"[^\W\d_]+|#", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()) or [""]
