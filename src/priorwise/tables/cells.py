"""A column's distinct cells as tidy text, and which of them name the same category."""

import numbers
import re
from collections.abc import Collection, Sequence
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
MOST_CLASSES = 1_000
_CODE_LENGTH = 3
_CODE = re.compile(r"\d+(,\d{3})*")
_ANSWERS = {"y": "yes", "true": "yes", "n": "no", "false": "no"}


@dataclass(frozen=True)
class Cells:
    """A dictionary-encoded column, so that each distinct cell is examined only once.

    Row i holds `text[index[i]]`, or nothing where the index is -1. `stored` has the value of each
    distinct cell that came as a number rather than as text, and NaN for the others.

    >>> cells = Cells.of(pd.Series(["a", " b", "N/A", "a"]))
    >>> list(cells.text), cells.index.tolist()
    (['a', 'b'], [0, 1, -1, 0])
    """

    text: pd.Series
    stored: np.ndarray
    index: np.ndarray

    @classmethod
    def of(
        cls, column: pd.Series, missing: Collection[str] = (), na_is_level: bool = False
    ) -> "Cells":
        """Encodes a column. `missing` adds to the usual words for a missing value."""
        try:
            index, distinct = pd.factorize(column)
        except (TypeError, NotImplementedError):  # lists and records
            index, distinct = pd.factorize(column.map(str, na_action="ignore"))
        stored = np.full(len(distinct), np.nan)
        if not isinstance(distinct.dtype, pd.StringDtype):
            for position, value in enumerate(distinct):
                if isinstance(value, numbers.Real | Decimal):
                    stored[position] = value
            distinct = [str(value) for value in distinct]
        cells = cls(_tidy(pd.Series(distinct, dtype=TEXT)), stored, index)
        usual = MISSING - {"na"} if na_is_level else MISSING
        return cells.without(usual | {word.strip().lower() for word in missing})

    def without(self, words: Collection[str]) -> "Cells":
        """The same column, with these lower-case words taken as missing."""
        dropped = pc.is_in(pc.utf8_lower(pa.array(self.text)), pa.array(words, pa.string()))
        kept = ~np.asarray(dropped)
        if kept.all():
            return self
        new_index = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)[self.index]
        return Cells(self.text[kept].reset_index(drop=True), self.stored[kept], new_index)

    @property
    def counts(self) -> np.ndarray:
        """How many rows hold each distinct cell."""
        return np.bincount(self.index + 1, minlength=len(self.text) + 1)[1:]

    def by_row(self, values: np.ndarray, missing: object = np.nan) -> np.ndarray:
        """Expands one value for each distinct cell to one for each row."""
        return np.append(values, np.array([missing], values.dtype))[self.index]

    def first_row(self, among: np.ndarray) -> int:
        """The first row that holds one of the distinct cells that `among` marks."""
        return int(self.by_row(among, False).argmax())


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Whether the whole of each text matches a regular expression."""
    return text.str.fullmatch(f"(?:{pattern})").to_numpy(bool)


def has_digits(text: pd.Series) -> bool:
    return bool(text.str.contains("[0-9]").any())


def _tidy(text: pd.Series) -> pd.Series:
    """Normalises Unicode, minus signs, apostrophes and white space."""
    if (unusual := ~matches(text, "[!-~]*")).any():
        plain = text[unusual].str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
        plain = plain.str.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        plain = plain.str.replace("[\u200b\ufeff]", "", regex=True)
        text[unusual] = plain.str.replace(r"\s+", " ", regex=True).str.strip()
    return text


def label_counts(cells: Cells) -> pd.Series:
    """The number of rows in each category, commonest first, under its commonest spelling."""
    exact = pd.Series(cells.counts).groupby(_canonical(cells.text).to_numpy(object)).sum()
    exact = exact.sort_values(ascending=False, kind="stable")
    labels = exact.index.to_series()
    folded = labels.str.lower().str.replace(r"(\w)\.$", r"\1", regex=True)
    # Case is ignored, except in short codes that are common both ways: AA, Aa and aa.
    share = exact / exact.groupby(folded).transform("sum")
    keeps_case = (labels.str.len() <= _CODE_LENGTH) & (share >= 0.1) & (exact >= 5)
    keeps_case &= ~folded.isin(["yes", "no"])
    merged = labels.where(keeps_case, labels.groupby(folded).transform("first"))
    return exact.groupby(merged).sum().sort_values(ascending=False, kind="stable")


def label_codes(cells: Cells, labels: Sequence[str]) -> np.ndarray:
    """Each distinct cell's position among `labels`, or -1. An exact match beats a loose one."""
    known, texts = _canonical(pd.Series(labels, dtype=TEXT)), _canonical(cells.text)
    exact = {label: code for code, label in enumerate(known)}
    loose = {_loose_key(label): code for label, code in reversed(exact.items())}
    codes = [exact.get(text, loose.get(_loose_key(text), -1)) for text in texts]
    return np.array(codes, dtype=np.int64)


def _loose_key(label: str) -> str:
    """A label without what a spreadsheet or a typist may change: leading zeros, commas, case."""
    if _CODE.fullmatch(label):
        return label.replace(",", "").lstrip("0")
    word = label.lower().removesuffix(".")
    return _ANSWERS.get(word, word)


def _canonical(text: pd.Series) -> pd.Series:
    """One spelling for each numeric label: 3.0 and 3,0 become 3, and 2,5 becomes 2.5."""
    text = text.str.replace(r"^(-?\d+),(\d\d?)$", r"\1.\2", regex=True)
    return text.str.replace(r"^(-?\d+)\.00?$", r"\1", regex=True)
