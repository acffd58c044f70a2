"""Numbers and dates as people write them.

Each kind has two rival conventions: the decimal point or comma, and the day or the month first.
This module reads every cell under both, and `parser` chooses between them.
"""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from priorwise.tables.cells import NO_QUANTITY, Cells, has_digits, matches

Kind = Literal["number", "date", "text"]
_FEW_VALUES = 10
_CELLS_SAMPLED = 200
_BOUND = r"[<>≤≥]=? ?-?[\d.,]+"  # as laboratories write what is past their range


@dataclass(frozen=True)
class Candidates:
    """What a column's distinct cells mean under each of two conventions.

    `values` is keyed by "." and "," for numbers, and by "dmy" and "mdy" for dates, which count
    seconds since 1970. It has NaN where a convention cannot read a cell.

    >>> Candidates.of(Cells.of(pd.Series(["1,234", "0,5"])), "number").ambiguous.tolist()
    [True, False]
    """

    kind: Kind
    cells: Cells
    values: dict[str, np.ndarray]
    unit: str = ""

    @classmethod
    def of(cls, cells: Cells, kind: Kind, known_unit: str = "") -> "Candidates":
        """Reads cells of a known kind. A unit known from training counts however few have it."""
        cells = cells.without(NO_QUANTITY)
        if kind == "date":
            return cls(kind, cells, _read_dates(cells))
        values, unit = _read_numbers(cells, known_unit)
        return cls(kind, cells, values, unit)

    @classmethod
    def guess(cls, cells: Cells) -> "Candidates | None":
        """Reads cells as numbers or else as dates. None means that they are neither."""
        if not has_digits(cells.text[:_CELLS_SAMPLED]):
            # Yes and no, with no third answer, are 1 and 0.
            is_boolean = cells.text.str.lower().isin(list(_BOOLEANS)).all()
            return cls.of(cells, "number") if is_boolean else None
        attempts = (cls.of(cells, kind) for kind in ("number", "date"))
        return next((attempt for attempt in attempts if attempt._reads_enough()), None)

    @property
    def unparsed(self) -> np.ndarray:
        """Marks the cells that neither convention reads."""
        return np.isnan(self.under(None))

    @property
    def ambiguous(self) -> np.ndarray:
        """Marks the cells with two meanings, such as 1,234 and 01/02/2024."""
        first, second = self.values.values()
        return (first < second) | (first > second)

    @property
    def votes(self) -> Counter[str]:
        """For each convention, the number of rows that only it can read."""
        counts = self.cells.counts
        readable = {name: ~np.isnan(values) for name, values in self.values.items()}
        by_one_alone = np.logical_xor(*readable.values())
        return Counter(
            {name: int(counts[by_one_alone & read].sum()) for name, read in readable.items()}
        )

    def under(self, convention: str | None) -> np.ndarray:
        """The cells' values. The convention decides only those that have two meanings."""
        first, second = sorted(self.values, key=lambda name: name != convention)
        return np.where(np.isnan(self.values[first]), self.values[second], self.values[first])

    def _reads_enough(self) -> bool:
        """Whether so few cells are left unparsed that the column is of this kind."""
        counts, unparsed = self.cells.counts, self.unparsed
        if not unparsed.any():
            return True
        distinct = len(np.unique(self.under(None)[~unparsed]))
        if distinct > _FEW_VALUES:  # a few words, however common, stand in for missing values
            unparsed &= ~matches(self.cells.text, _BOUND)
            return counts[unparsed].sum() <= 0.1 * counts.sum() or unparsed.sum() <= 3
        if not has_digits(self.cells.text[~unparsed]):
            return False
        # Few values, as in 0, 1, 2, 3+: the odd one out is a level if it recurs.
        odd_rows = counts[unparsed].sum()
        return odd_rows <= 0.02 * counts.sum() or (odd_rows == 1 and distinct > 2)


# Numbers

_BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_PLAIN = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_LAKHS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_CURRENCY = "[$€£¥₹]"
# A word must stand apart from the digits unless it is a common unit, or codes like 12B would pass.
_UNIT = rf"{_CURRENCY}|%|°[CF]?|[kmc]?[gm]| [A-Za-zμ][A-Za-z/]{{0,7}}[23]?"
_WITH_UNIT = rf"^([-+(]?)({_CURRENCY}?) ?([-+(]?[\d.,' ]*\d) ??({_UNIT})?(\)?)$"


def singular(unit: str) -> str:
    """A unit without its plural s, so that "year" and "years" compare equal."""
    return re.sub("([a-z]{2})s$", r"\1", unit)


def _read_numbers(cells: Cells, known_unit: str) -> tuple[dict[str, np.ndarray], str]:
    """Each cell's value under each decimal mark, and the column's unit."""
    text, unit = cells.text.copy(), ""
    stored = ~np.isnan(cells.stored)
    if matches(text, _PLAIN).all():  # the usual case, at a fraction of the cost
        point = text.astype("float64[pyarrow]").to_numpy(float)
        grouped = matches(text, r"-?[1-9]\d{0,2}\.\d{3}") & ~stored
        whole = ~text.str.contains(".", regex=False).to_numpy(bool) | stored
        comma = np.where(grouped, (point * 1000).round(), np.where(whole, point, np.nan))
        return {".": point, ",": comma}, unit
    if (unusual := ~matches(text, r"-?[\d.,]+")).any():
        counts = cells.counts
        bare, unit = _strip_unit(text[unusual], counts[unusual], counts.sum(), known_unit)
        text[unusual] = _as_signed(bare)
    values = {mark: np.where(stored, cells.stored, _as_floats(text, mark)) for mark in ".,"}
    return values, unit


def _strip_unit(
    text: pd.Series, counts: np.ndarray, rows: int, known_unit: str
) -> tuple[pd.Series, str]:
    """The cells without the unit that the column's `rows` share, and that unit or ""."""
    numeric = matches(text, _WITH_UNIT)
    if not numeric.any():
        return text, ""
    units = text[numeric].str.replace(_WITH_UNIT, r"\2\4", regex=True).str.strip().str.lower()
    by_spelling = pd.Series(counts[numeric]).groupby(units.to_numpy(object)).sum()
    by_spelling = by_spelling.drop("", errors="ignore")
    by_unit = by_spelling.groupby(singular).sum()
    # Among plain numbers, the odd "2 million" must not pass for 2.
    is_shared = by_unit.max() > max(0.9 * by_unit.sum(), rows / 2)
    if is_shared or (len(by_spelling) == 1 and by_spelling.index[0] in _CURRENCY):
        unit = by_spelling.idxmax()
    elif singular(known_unit) in by_unit:
        unit = known_unit
    else:
        return text, ""
    in_unit = numeric.copy()
    in_unit[numeric] = units.isin([u for u in by_spelling.index if singular(u) == singular(unit)])
    return text.mask(in_unit, text.str.replace(_WITH_UNIT, r"\1\3\5", regex=True)), unit


def _as_signed(text: pd.Series) -> pd.Series:
    """Writes yes and no as 1 and 0, and accountants' negatives, (5) and 5-, as -5."""
    text = text.str.lower().replace(_BOOLEANS)
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^(.*\d)-$", r"-\1", regex=True)
    return text.str.replace("^\N{EN DASH}", "-", regex=True)


def _as_floats(text: pd.Series, mark: str) -> np.ndarray:
    """Each text's value if `mark` is the decimal mark, or NaN."""
    group = "[, ']" if mark == "." else "[. ']"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+" + (f"|{_LAKHS}" if mark == "." else "")
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    readable = matches(text, rf"[-+]?(?:{ungrouped}|(?:{grouped})(?:[{mark}]\d*)?|inf|infinity)")
    plain = text[readable].str.replace(group, "", regex=True).str.replace(",", ".")
    values = np.full(len(text), np.nan)
    values[readable] = plain.astype("float64[pyarrow]").to_numpy(float)
    return values


# Dates

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
_TIME = rf"(?:(?:T|,? ){_CLOCK}(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?)?"
_MONTH, _DAY = "(?:0?[1-9]|1[0-2])", r"\d\d?(?:ST|ND|RD|TH)?"
_NAME = (
    "(?:JAN(?:UARY)?|FEB(?:RUARY)?|MAR(?:CH)?|APR(?:IL)?|MAY|JUNE?|JULY?|AUG(?:UST)?"
    r"|SEP(?:T|TEMBER)?|OCT(?:OBER)?|NOV(?:EMBER)?|DEC(?:EMBER)?)\.?"
)
_WEEKDAY = "(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"
_UNAMBIGUOUS = (
    rf"(?:\d{{4}}-(?:{_MONTH}|{_NAME})-\d\d?"
    rf"|{_WEEKDAY}(?:{_DAY}\.?[- /]?{_NAME}|{_NAME}[- /]{_DAY}),?[- /]?\d{{4}}){_TIME}"
)
# Rewritten in this order, so that nothing is left for the parser to guess.
_REWRITES = (
    (r"^(\d{4})[/.](\d\d?)[/.](\d)", r"\1-\2-\3"),
    (r"^(\d{4})[-/](\d\d)$", r"\1-\2-01"),
    (r"^(\d\d)/(\d{4})$", r"\2-\1-01"),
    (rf"^({_NAME})[- ](\d{{4}})$", r"\2-\1-01"),
    (rf"^({_CLOCK})$", r"1970-01-01 \1"),
)
_BEFORE_YEAR = rf"\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|\d\d?[- /]{_NAME}[- /]|{_NAME} \d\d?, "
_YEAR_LAST = r"^(\d\d?)(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)(\d{4})"
_ORDERS = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2"}


def as_seconds(dates: pd.Series) -> np.ndarray:
    """Dates as seconds since 1970. Times with a zone count in UTC."""
    naive = dates if dates.dt.tz is None else dates.dt.tz_convert(None)
    return (naive.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def as_dates(seconds: np.ndarray) -> np.ndarray:
    """The inverse of `as_seconds`, to the millisecond."""
    return (seconds * 1000).round().astype("datetime64[ms]")


def _read_dates(cells: Cells) -> dict[str, np.ndarray]:
    """Each cell's seconds since 1970, with the day first and with the month first."""
    text = cells.text.str.upper()
    for pattern, rewritten in _REWRITES:
        text = text.str.replace(pattern, rewritten, regex=True)
    for years, century in ((r"69|[7-9]\d", "19"), (r"\d\d", "20")):  # as POSIX has it
        short = rf"^({_BEFORE_YEAR})({years})($|[ T,])"
        text = text.str.replace(short, rf"\1<{century}>\2\3", regex=True)
        text = text.str.replace(f"<{century}>", century)
    unambiguous = _parse_unambiguous(text)
    remaining = np.isnan(unambiguous)
    seconds = {order: unambiguous.copy() for order in _ORDERS}
    for order, rewritten in _ORDERS.items():
        year_first = text[remaining].str.replace(_YEAR_LAST, rewritten, regex=True)
        seconds[order][remaining] = _parse_unambiguous(year_first)
    return seconds


def _parse_unambiguous(text: pd.Series) -> np.ndarray:
    """The seconds of the dates that leave pandas nothing to guess, and NaN for the others."""
    seconds, readable = np.full(len(text), np.nan), matches(text, _UNAMBIGUOUS)
    if readable.any():
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(text[readable], format="mixed", utc=True, errors="coerce")
        seconds[readable] = as_seconds(dates)
    return seconds
