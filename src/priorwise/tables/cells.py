"""A column's distinct cells as tidy text, so that each spelling is examined once."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

TEXT = "string[pyarrow]"
MISSING = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "(null)", "<na>", "\\n"}
    | {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)
# Among categories these may be answers in their own right. Among numbers and dates they cannot.
NO_QUANTITY = frozenset(
    {"none", "nil", "missing", "unknown", "nd", "n.d.", "n/d", "not available", "not applicable"}
    | {".", "..", "...", "-", "--", "---", "\N{EN DASH}", "\N{EM DASH}", "??", "*"}
)


@dataclass(frozen=True)
class Cells:
    """Row i holds `text[index[i]]`, or nothing where the index is -1.

    `stored` has the value of each cell that came as a number rather than as text, else NaN.
    """

    text: pd.Series
    stored: np.ndarray
    index: np.ndarray

    @classmethod
    def of(cls, column: pd.Series, missing: Collection[str] = ()) -> "Cells":
        try:
            index, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # lists and records
            index, distinct = pd.factorize(column.map(str, na_action="ignore"))
        stored = np.full(len(distinct), np.nan)
        if not isinstance(distinct.dtype, pd.StringDtype):
            for place, value in enumerate(distinct):
                if isinstance(value, numbers.Real | Decimal):
                    stored[place] = value
            distinct = [str(value) for value in distinct]
        cells = cls(_tidy(pd.Series(distinct, dtype=TEXT)), stored, index)
        return cells.without(MISSING | {word.strip().lower() for word in missing})

    def without(self, words: Collection[str]) -> "Cells":
        listed = pc.is_in(pc.utf8_lower(pa.array(self.text)), pa.array(words, pa.string()))
        if (kept := ~np.asarray(listed)).all():
            return self
        places = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
        return Cells(self.text[kept].reset_index(drop=True), self.stored[kept], places[self.index])

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.index + 1, minlength=len(self.text) + 1)[1:]

    def by_row(self, values: np.ndarray, missing: object = np.nan) -> np.ndarray:
        return np.append(values, np.array([missing], values.dtype))[self.index]

    def first_row(self, among: np.ndarray) -> int:
        return int(self.by_row(among, False).argmax())


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    return text.str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def has_digits(text: pd.Series) -> bool:
    return bool(text.str.contains("[0-9]").any())


def _tidy(text: pd.Series) -> pd.Series:
    if (unusual := ~matches(text, "[!-~]*")).any():
        plain = text[unusual].str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
        plain = plain.str.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        plain = plain.str.replace("[\u200b\ufeff]", "", regex=True)
        text[unusual] = plain.str.replace(r"\s+", " ", regex=True).str.strip()
    return text
