"""Whole numbers that name things. They may as well be years or doses, so the name must say so."""

import re

import numpy as np
import pandas as pd

from priorwise.tables.cells import NO_QUANTITY, Cells, matches

_ID_WORDS = {"id", "uuid", "guid"}
_COUNTER_WORDS = {"unnamed", "index", "idx", "key", "row", "no", "nr", "num", "number", "#"}
_POSTCODE = re.compile(r"(^| )(zip|(zip|post|postal) ?code)$")
_WHOLE = r"-?\d+(\.00?)?|\d{1,3}(,\d{3})+"
_FEW_ROWS = 20
_MOST_POSTCODES = 256  # past it, few rows share one, and the number at least tells the region


def holds_codes(name: str, column: pd.Series) -> bool:
    """Whether it holds repeated ids or postcodes, whose size means nothing.

    This is judged on the cells as they came, since a float cannot hold a long id.
    """
    words = _words(name)
    if not (words[-1] in _ID_WORDS or _POSTCODE.search(" ".join(words))):
        return False
    if column.dtype.kind == "b" or (column.dtype.kind in "iuf" and column.dropna().is_unique):
        return False
    cells = Cells.of(column).without(NO_QUANTITY)
    whole, rows = matches(cells.text, _WHOLE) | (cells.stored.round() == cells.stored), cells.counts
    most = rows.sum() - 1 if words[-1] in _ID_WORDS else min(rows.sum() // 3, _MOST_POSTCODES)
    return len(rows) <= most and rows[whole].sum() > rows.sum() / 2


def is_row_id(name: str, values: np.ndarray) -> bool:
    last = _words(name)[-1]
    if not (last in _COUNTER_WORDS or last.endswith("id")) or not len(values) or (values % 1).any():
        return False
    distinct = len(np.unique(values)) == len(values)
    if last in _ID_WORDS:
        return distinct or values.max() > 2**53  # where floats make neighbours equal
    return distinct and len(values) > max(_FEW_ROWS, np.ptp(values) / 2)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|#", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()) or [""]
