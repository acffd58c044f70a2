"""Turns columns of text into numbers and dates, and never guesses between two meanings."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from priorwise.errors import DataError
from priorwise.tables.cells import Cells, matches
from priorwise.tables.dates import as_dates, as_seconds
from priorwise.tables.ids import holds_codes
from priorwise.tables.numerals import singular
from priorwise.tables.readings import Kind, Readings

_CLEAR_MAJORITY = 10
_STRAYS_KEPT = 20
_SCALES = {"%", "k", "thousand", "lakh", "mn", "million", "crore", "bn", "billion"}
_DOUBTS = {
    "number": (
        "its mark may set off decimals or thousands",
        "Give --decimal . or --decimal , or convert the column to numbers",
    ),
    "date": (
        "the day or the month may come first",
        "Give --date-order dmy or --date-order mdy, or write dates as 2024-01-31",
    ),
}


@dataclass(frozen=True)
class Spelling:
    """How a column was written. `strays` counts the unreadable cells, by their text.

    `missing` holds the user's own words for a missing value, such as -999.
    """

    kind: Kind
    convention: str | None = None
    unit: str | None = None
    strays: dict[str, int] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    def describe_strays(self) -> str:
        shown = ", ".join(repr(text[:30]) for text in list(self.strays)[:3])
        more = ", ..." if len(self.strays) > 3 else ""
        return f"{sum(self.strays.values()):,} unreadable, taken as missing ({shown}{more})"


@dataclass
class Parser:
    """Parses a table, whole or chunk by chunk, to the same values either way.

    A cell with two meanings takes the convention that was `given`, or else the one that the rest
    of its column shows, or the rest of the table. `survey` yields the whole table, for chunks.
    """

    expected: Mapping[str, Spelling] = field(default_factory=dict)
    given: Mapping[str, str | None] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    point_is_usual: bool = True
    trust_expected: bool = True
    survey: Callable[[], Iterable[pd.DataFrame]] | None = None
    place: Callable[[Any], str] = "row {}".format
    target: str | None = None  # its numbers are never ids, whatever its name
    spellings: dict[str, Spelling] = field(default_factory=dict, init=False)
    _balance: Counter[str] = field(default_factory=Counter, init=False)  # read less unreadable
    _votes: dict[str, Counter[str]] | None = field(default=None, init=False)

    def parse(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Numbers come back as float64, dates as datetime64, and other columns as they were."""
        columns, undecided, votes = {}, {}, {}
        for name, column in frame.items():
            columns[name], readings = self._first_look(name, column)
            if readings is not None:
                votes[name] = readings.votes
                if readings.doubtful.any():
                    undecided[name] = readings
                else:
                    columns[name] = self._settle(name, readings, _winner(votes[name]), frame.index)
        for name, readings in undecided.items():
            convention = self.given.get(readings.kind) or self._convention(
                name, readings, self._surveyed() if self.survey else votes, frame.index
            )
            columns[name] = self._settle(name, readings, convention, frame.index)
        return pd.DataFrame(columns, index=frame.index, copy=False)

    def _first_look(self, name: str, column: pd.Series) -> tuple[Any, Readings | None]:
        expected = self.expected.get(name)
        kind = expected.kind if expected else None
        if kind == "text" or (kind is None and self._is_category(name, column)):
            return self._text(name, column), None
        if types.is_complex_dtype(column):
            raise DataError(f"Complex data not supported, in column {name!r}. Give its parts.")
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        if column.dtype == object and types.infer_dtype(column) == "timedelta":  # as in a sheet
            column = pd.to_timedelta(column)
        if column.dtype.kind == "m":
            column = column.dt.total_seconds()
        if column.dtype.kind == "M" and kind != "number":
            self._record(name, "date")
            return as_dates(as_seconds(pd.to_datetime(column))), None
        if types.is_numeric_dtype(column) and kind != "date":
            self._record(name, "number")
            if expected and column.notna().any():
                check_unit(name, expected.unit or "", "")
            return self._finite(name, column.to_numpy(float, na_value=np.nan), column.index), None
        cells = Cells.of(column, self._missing(name))
        if expected:
            return None, Readings.of(cells, expected.kind, expected.unit or "")
        readings = Readings.guess(cells)
        return (None, readings) if readings else (self._text(name, column), None)

    def _is_category(self, name: str, column: pd.Series) -> bool:
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        return declared or (name != self.target and holds_codes(name, column))

    def _text(self, name: str, column: pd.Series) -> Any:
        missing = self._record(name, "text").missing
        return column.mask(Cells.of(column, missing).index < 0) if missing else column

    def _record(self, name: str, kind: Kind) -> Spelling:
        return self.spellings.setdefault(name, Spelling(kind, missing=self._missing(name)))

    def _missing(self, name: str) -> list[str]:
        return [*self.missing, *(self.expected[name].missing if name in self.expected else ())]

    def _surveyed(self) -> dict[str, Counter[str]]:
        if self._votes is None and self.survey:
            self._votes = {}
            for chunk in self.survey():
                for name, column in chunk.items():
                    if readings := self._first_look(name, column)[1]:
                        self._votes.setdefault(name, Counter()).update(readings.votes)
        return self._votes or {}

    def _convention(
        self, name: str, readings: Readings, votes: dict[str, Counter[str]], rows: pd.Index
    ) -> str:
        table = Counter({c: sum(own[c] for own in votes.values()) for c in readings.values})
        own, cells, doubtful = votes[name], readings.cells, readings.doubtful
        known = self.expected[name].convention if name in self.expected else None
        choice = _winner(own)
        if not own.total():
            choice = (known if self.trust_expected else None) or _winner(table)
            points = readings.kind == "number" and matches(cells.text[doubtful], "[^,]*").all()
            if not choice and points and self.point_is_usual and known != ",":
                choice = "."
        if choice:
            return choice
        row = cells.first_row(doubtful)
        doubt, remedy = _DOUBTS[readings.kind]
        raise DataError(
            f"Column {name!r} is ambiguous: in {cells.text[cells.index[row]]!r} "
            f"({self.place(rows[row])}), {doubt}, and "
            f"{'other cells disagree' if own.total() else 'no other cell tells'}. {remedy}."
        )

    def _settle(
        self, name: str, readings: Readings, convention: str | None, rows: pd.Index
    ) -> np.ndarray:
        cells, stray = readings.cells, readings.unreadable
        before = self._record(name, readings.kind)
        strays = Counter(before.strays)
        strays.update(dict(zip(cells.text[stray], cells.counts[stray].tolist(), strict=True)))
        if len(strays) > _STRAYS_KEPT:
            kept = Counter(dict(strays.most_common(_STRAYS_KEPT)))
            kept["..."] += strays.total() - kept.total()
            strays = kept
        unit = before.unit if stray.all() else readings.unit
        if name in self.expected:
            self._check(name, readings, rows)
        self.spellings[name] = replace(
            before,
            convention=convention or before.convention,
            unit=unit,
            strays=dict(strays.most_common()),
        )
        values = self._finite(name, cells.by_row(readings.under(convention)), rows)
        return as_dates(values) if readings.kind == "date" else values

    def _check(self, name: str, readings: Readings, rows: pd.Index) -> None:
        """Refuses a column that is not what it was in training."""
        expected, cells = self.expected[name], readings.cells
        new = readings.unreadable & ~cells.text.isin(list(expected.strays)).to_numpy(bool)
        self._balance[name] += int(cells.counts[~new].sum() - cells.counts[new].sum())
        if self._balance[name] < 0:
            row = cells.first_row(new)
            raise DataError(
                f"Column {name!r} held {expected.kind}s in training, but here holds "
                f"{cells.text[cells.index[row]][:60]!r} ({self.place(rows[row])}). "
                "Correct the column, or empty the cells that are missing."
            )
        if not readings.unreadable.all():
            check_unit(name, expected.unit or "", readings.unit)

    def _finite(self, name: str, values: np.ndarray, rows: pd.Index) -> np.ndarray:
        if missing := self._missing(name):  # -999 also stands for -999.0
            values = np.where(np.isin(values, pd.to_numeric(missing, "coerce")), np.nan, values)
        if (infinite := np.isinf(values)).any():
            raise DataError(
                f"Column {name!r} holds infinity ({self.place(rows[infinite.argmax()])}). "
                "Give a finite number there, or leave the cell empty."
            )
        return values


def check_unit(name: str, trained: str, found: str) -> None:
    """A unit may be left out, unless it scales the number: 5% may have become 5 or 0.05."""
    units = {singular(trained), singular(found)}
    if len(units) > 1 and (units & _SCALES or "" not in units):
        was, now = (repr(unit) if unit else "plain numbers" for unit in (trained, found))
        raise DataError(
            f"Column {name!r} was in {was} in training, but here is in {now}. "
            "Write it in the same unit."
        )


def _winner(votes: Counter[str]) -> str | None:
    (leader, most), (_, rest) = votes.most_common(2)
    return leader if most and most >= _CLEAR_MAJORITY * rest else None
