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
from priorwise.tables.names import holds_codes
from priorwise.tables.notation import Candidates, Kind, as_dates, as_seconds, singular

_CLEAR_MAJORITY = 10  # times the other convention's votes
_MOST_UNPARSED_KEPT = 20
_SCALES = {"%", "k", "thousand", "lakh", "mn", "million", "crore", "bn", "billion"}
_AMBIGUITIES = {
    "number": (
        "its mark may set off decimals or thousands",
        "Give --decimal . or --decimal , or convert the column to numbers",
    ),
    "date": (
        "the day or the month may come first",
        "Give --date-order dmy or --date-order mdy, or write dates as 2024-01-31",
    ),
}

# For each column, and each convention, the number of rows that only this convention can read.
_Votes = dict[str, Counter[str]]


@dataclass(frozen=True)
class ColumnFormat:
    """How a column was written.

    Attributes:
        kind: "number", "date" or "text".
        convention: the decimal mark, or the order of day and month, if the column showed it.
        unit: the unit after or before the numbers, "" for none, and None if it is not known.
        unparsed: the number of rows of each text that could not be read.
        missing: the user's extra words for a missing value, such as -999.
    """

    kind: Kind
    convention: str | None = None
    unit: str | None = None
    unparsed: dict[str, int] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    def describe_unparsed(self) -> str:
        shown = ", ".join(repr(text[:30]) for text in list(self.unparsed)[:3])
        more = ", ..." if len(self.unparsed) > 3 else ""
        return f"{sum(self.unparsed.values()):,} unreadable, taken as missing ({shown}{more})"

    def to_state(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "convention": self.convention,
            "unit": self.unit,
            "strays": self.unparsed,
            "missing": self.missing,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "ColumnFormat":
        return cls(
            state["kind"], state["convention"], state["unit"], state["strays"], state["missing"]
        )


@dataclass
class TableParser:
    """Parses a table, whole or chunk by chunk, to the same values either way.

    A cell with two meanings takes the convention that was `given`, or else the one that the rest
    of its column shows, or the rest of the table. If nothing tells, it is an error.

    Attributes:
        expected: the columns' formats in training. Another kind or unit is refused.
        given: the user's convention for "number" and for "date".
        missing: extra words for a missing value.
        point_is_usual: whether 1.234 has a decimal point when nothing else tells.
        trust_expected: whether the conventions of training can be assumed to hold still.
        all_chunks: yields the whole table, when `parse` gets one chunk at a time.
        describe_row: names a row in a message, from its index label.
        target: a column whose numbers are never ids, whatever its name.
        formats: what has been found so far.
    """

    expected: Mapping[str, ColumnFormat] = field(default_factory=dict)
    given: Mapping[str, str | None] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    point_is_usual: bool = True
    trust_expected: bool = True
    all_chunks: Callable[[], Iterable[pd.DataFrame]] | None = None
    describe_row: Callable[[Any], str] = "row {}".format
    target: str | None = None
    formats: dict[str, ColumnFormat] = field(default_factory=dict, init=False)
    _parsed_less_unparsed: Counter[str] = field(default_factory=Counter, init=False)
    _votes_of_all_chunks: _Votes | None = field(default=None, init=False)

    def parse(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The table with numbers as float64, dates as datetime64, and text as it was."""
        columns, ambiguous, votes = {}, {}, {}
        for name, column in frame.items():
            columns[name] = found = self._read(name, column)
            if isinstance(found, Candidates):
                votes[name] = found.votes
                if found.ambiguous.any():
                    ambiguous[name] = found
                else:
                    columns[name] = self._resolve(name, found, _winner(votes[name]), frame.index)
        for name, found in ambiguous.items():  # last, since the other columns may decide them
            convention = self.given.get(found.kind)
            if not convention:
                convention = self._convention(name, found, self._table_votes(votes), frame.index)
            columns[name] = self._resolve(name, found, convention, frame.index)
        return pd.DataFrame(columns, index=frame.index, copy=False)

    def _read(self, name: str, column: pd.Series) -> pd.Series | np.ndarray | Candidates:
        """A column's final values if its type tells them, or else what its text could mean."""
        expected = self.expected.get(name)
        kind = expected.kind if expected else None
        if kind == "text" or (kind is None and self._is_category(name, column)):
            return self._as_text(name, column)
        if types.is_complex_dtype(column):
            raise DataError(f"Complex data not supported, in column {name!r}. Give its parts.")
        column = _without_periods_or_durations(column)
        if column.dtype.kind == "M" and kind != "number":
            self._format(name, "date")
            return as_dates(as_seconds(pd.to_datetime(column)))
        # Tools such as MAPIE try a model on a row of zeros, which are no date and have any unit.
        is_zero = types.is_numeric_dtype(column) and not column.dropna().any()
        if is_zero and kind == "date":
            self._format(name, "date")
            return as_dates(np.full(len(column), np.nan))
        if types.is_numeric_dtype(column) and kind != "date":
            self._format(name, "number")
            if expected and not is_zero:
                check_unit(name, expected.unit or "", "")
            return self._finite(name, column.to_numpy(float, na_value=np.nan), column.index)
        cells = Cells.of(column, self._missing_words(name))
        if expected:
            return Candidates.of(cells, expected.kind, expected.unit or "")
        return Candidates.guess(cells) or self._as_text(name, column)

    def _is_category(self, name: str, column: pd.Series) -> bool:
        declared = isinstance(column.dtype, pd.CategoricalDtype)
        return declared or (name != self.target and holds_codes(name, column))

    def _as_text(self, name: str, column: pd.Series) -> pd.Series:
        missing = self._format(name, "text").missing
        return column.mask(Cells.of(column, missing).index < 0) if missing else column

    def _format(self, name: str, kind: Kind) -> ColumnFormat:
        """A column's entry in `formats`, which is added when the column is first met."""
        return self.formats.setdefault(name, ColumnFormat(kind, missing=self._missing_words(name)))

    def _missing_words(self, name: str) -> list[str]:
        in_training = self.expected[name].missing if name in self.expected else []
        return [*self.missing, *in_training]

    def _table_votes(self, chunk_votes: _Votes) -> _Votes:
        """The whole table's votes. If it comes in chunks, they cost one extra pass over it."""
        if self.all_chunks is None:
            return chunk_votes
        if self._votes_of_all_chunks is None:
            self._votes_of_all_chunks = {}
            for chunk in self.all_chunks():
                for name, column in chunk.items():
                    if isinstance(found := self._read(name, column), Candidates):
                        self._votes_of_all_chunks.setdefault(name, Counter()).update(found.votes)
        return self._votes_of_all_chunks

    def _convention(self, name: str, found: Candidates, votes: _Votes, rows: pd.Index) -> str:
        """Chooses the convention of a column that has ambiguous cells, or raises."""
        has_votes = votes[name].total() > 0
        choice = _winner(votes[name]) if has_votes else self._inferred(name, found, votes)
        if choice:
            return choice
        cells = found.cells
        row = cells.first_row(found.ambiguous)
        ambiguity, remedy = _AMBIGUITIES[found.kind]
        raise DataError(
            f"Column {name!r} is ambiguous: in {cells.text[cells.index[row]]!r} "
            f"({self.describe_row(rows[row])}), {ambiguity}, and "
            f"{'other cells disagree' if has_votes else 'no other cell tells'}. {remedy}."
        )

    def _inferred(self, name: str, found: Candidates, votes: _Votes) -> str | None:
        """The convention of a column that shows none: from training, the other columns or habit."""
        trained = self.expected[name].convention if name in self.expected else None
        if trained and self.trust_expected:
            return trained
        totals = {choice: sum(tally[choice] for tally in votes.values()) for choice in found.values}
        if elsewhere := _winner(Counter(totals)):
            return elsewhere
        if found.kind == "number" and self.point_is_usual and trained != ",":
            has_no_comma = matches(found.cells.text[found.ambiguous], "[^,]*").all()
            return "." if has_no_comma else None
        return None

    def _resolve(
        self, name: str, found: Candidates, convention: str | None, rows: pd.Index
    ) -> np.ndarray:
        """A column's values under a convention. What they showed is added to its format."""
        cells, unparsed = found.cells, found.unparsed
        before = self._format(name, found.kind)
        if name in self.expected:
            self._check_as_in_training(name, found, rows)
        tally = Counter(before.unparsed)
        tally.update(dict(zip(cells.text[unparsed], cells.counts[unparsed].tolist(), strict=True)))
        self.formats[name] = replace(
            before,
            convention=convention or before.convention,
            unit=before.unit if unparsed.all() else found.unit,
            unparsed=_commonest(tally),
        )
        values = self._finite(name, cells.by_row(found.under(convention)), rows)
        return as_dates(values) if found.kind == "date" else values

    def _check_as_in_training(self, name: str, found: Candidates, rows: pd.Index) -> None:
        """Refuses a column in another unit, or one whose rows so far are mostly unreadable."""
        expected, cells = self.expected[name], found.cells
        new = found.unparsed & ~cells.text.isin(list(expected.unparsed)).to_numpy(bool)
        self._parsed_less_unparsed[name] += int(cells.counts[~new].sum() - cells.counts[new].sum())
        if self._parsed_less_unparsed[name] < 0:
            row = cells.first_row(new)
            raise DataError(
                f"Column {name!r} held {expected.kind}s in training, but here holds "
                f"{cells.text[cells.index[row]][:60]!r} ({self.describe_row(rows[row])}). "
                "Correct the column, or empty the cells that are missing."
            )
        if not found.unparsed.all():
            check_unit(name, expected.unit or "", found.unit)

    def _finite(self, name: str, values: np.ndarray, rows: pd.Index) -> np.ndarray:
        """The values with NaN for the user's missing numbers. Infinity is refused."""
        if missing := self._missing_words(name):  # -999 also stands for -999.0
            values = np.where(np.isin(values, pd.to_numeric(missing, "coerce")), np.nan, values)
        if (infinite := np.isinf(values)).any():
            raise DataError(
                f"Column {name!r} holds infinity ({self.describe_row(rows[infinite.argmax()])}). "
                "Give a finite number there, or leave the cell empty."
            )
        return values


def check_unit(name: str, trained: str, found: str) -> None:
    """Refuses a column in another unit than in training.

    A unit may be left out, unless it scales the number: 5% may have become 5 or 0.05.
    """
    units = {singular(trained), singular(found)}
    if len(units) > 1 and (units & _SCALES or "" not in units):
        was, now = (repr(unit) if unit else "plain numbers" for unit in (trained, found))
        raise DataError(
            f"Column {name!r} was in {was} in training, but here is in {now}. "
            "Write it in the same unit."
        )


def _without_periods_or_durations(column: pd.Series) -> pd.Series:
    """Periods become their first moment, and durations become seconds."""
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if column.dtype == object and types.infer_dtype(column) == "timedelta":  # as in a sheet
        column = pd.to_timedelta(column)
    return column.dt.total_seconds() if column.dtype.kind == "m" else column


def _commonest(tally: Counter[str]) -> dict[str, int]:
    """The commonest texts with their counts, and the others' total under "..."."""
    if len(tally) > _MOST_UNPARSED_KEPT:
        kept = Counter(dict(tally.most_common(_MOST_UNPARSED_KEPT)))
        kept["..."] += tally.total() - kept.total()
        tally = kept
    return dict(tally.most_common())


def _winner(votes: Counter[str]) -> str | None:
    """The convention that has a clear majority, if there is one."""
    (leader, most), (_, rest) = votes.most_common(2)
    return leader if most and most >= _CLEAR_MAJORITY * rest else None
