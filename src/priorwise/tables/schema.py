"""How a table's columns become a model's inputs: numbers, a category's codes, or nothing."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables.cells import Cells, label_codes, label_counts, matches
from priorwise.tables.names import is_named_as_date, is_row_id, listed, locate
from priorwise.tables.notation import as_dates, as_seconds
from priorwise.tables.parser import ColumnFormat, TableParser
from priorwise.tables.sentinels import sentinel
from priorwise.tables.serials import serial_seconds
from priorwise.tables.words import common_words, indicators

MOST_LEVELS = 50_000
NEW_GROUP = -2
_FEW_LEVELS = 20
_COMMON_ROWS = 5
_LEAST_SHARE = 0.1  # of the rows: with a value that recurs, or with one that is not common
_DAY = 86_400
_CYCLES = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_CONVENTION_NOTES = {",": "decimal comma", "dmy": "day first", "mdy": "month first"}

Role = Literal["number", "date", "category", "words", "ignored"]
# A column's role, note and parts.
_Decision = tuple[Role, str, tuple[str, ...]]


class Encoded(NamedTuple):
    """A table's rows as two arrays.

    `numbers` is float64, unscaled, with NaN where missing. `categories` is int64: a column's last
    level means missing, and -1 an unseen level. In a column of groups, an unseen one is
    `NEW_GROUP`.
    """

    numbers: np.ndarray
    categories: np.ndarray

    def take(self, rows: slice | np.ndarray) -> "Encoded":
        return Encoded(self.numbers[rows], self.categories[rows])


@dataclass(frozen=True)
class Schema:
    """Each training column's role. Named columns are found by name, and others by position.

    >>> table = pd.DataFrame({"size": ["1,5", "?", "2"], "city": ["Oslo", "Rome", "oslo "]})
    >>> Schema.learn(table).encode(table).numbers.ravel().tolist()
    [1.5, nan, 2.0]
    """

    columns: tuple["Column", ...]
    named: bool

    @classmethod
    def learn(cls, table: Any) -> "Schema":
        """Decides the roles from a DataFrame, an Arrow or Polars table, or an array."""
        named, table = _has_names(table), _as_table(table)
        names = _names(table)
        if isinstance(table, np.ndarray):
            columns = [*map(Column.of_numbers, names, table.T)]
            return cls(tuple(columns), named)
        locate(names, names, "")  # refuses a name that is used twice
        parser = TableParser()
        parsed = parser.parse(table.set_axis(names, axis=1))
        _warn_of_unparsed(parser)
        columns = [Column.learn(name, parsed[name], parser.formats[name]) for name in names]
        return cls(tuple(columns), named)

    @property
    def used(self) -> list["Column"]:
        return [column for column in self.columns if column.role != "ignored"]

    @property
    def formats(self) -> dict[str, ColumnFormat]:
        """How each used column was written in training."""
        return {column.name: column.format for column in self.used}

    def owners(self) -> tuple[list[int], list[int]]:
        """The place of the column that each of `Encoded`'s numbers and categories comes from."""
        numbers = [i for i, column in enumerate(self.columns) for _ in range(column.width)]
        return numbers, [i for i, column in enumerate(self.columns) if column.role == "category"]

    def number_places(self, name: str | None) -> list[int]:
        """Where a column's inputs are in `Encoded.numbers`."""
        return [i for i, owner in enumerate(self.owners()[0]) if self.columns[owner].name == name]

    def category_places(self, name: str | None) -> list[int]:
        """Where a column's input is in `Encoded.categories`, if it is there."""
        return [i for i, owner in enumerate(self.owners()[1]) if self.columns[owner].name == name]

    def with_groups(self, name: str, table: Any) -> "Schema":
        """The same roles, but this column of the training table, if it is used, names groups."""
        values = pd.DataFrame(_as_table(table))
        columns = (
            column.as_groups(values.iloc[:, place])
            if column.name == name and column.role in ("number", "category")
            else column
            for place, column in enumerate(self.columns)
        )
        return Schema(tuple(columns), self.named)

    def is_labelled_as(self, names: Collection[str]) -> bool:
        """Whether every column is among `names`. Then labels such as years count as names."""
        return {column.name for column in self.columns} <= set(names)

    def encode(self, table: Any) -> Encoded:
        """Reads new rows as the training rows were read."""
        by_name, table = self.named and _has_names(table), _as_table(table)
        used, rows = self.used, len(table)
        names = [column.name for column in used]
        if by_name or (isinstance(table, pd.DataFrame) and self.is_labelled_as(table.columns)):
            positions = locate(names, list(table.columns), "that the model was fitted with")
        elif table.shape[1] == len(self.columns):
            positions = [i for i, column in enumerate(self.columns) if column.role != "ignored"]
        else:
            raise DataError(
                f"X has {table.shape[1]} features, but the model is expecting {len(self.columns)} "
                f"features as input: {listed([column.name for column in self.columns])}."
            )
        if isinstance(table, np.ndarray) and all(column.role == "number" for column in used):
            chosen = table[:, positions]
            chosen[chosen == np.array([column.sentinel for column in used], float)] = np.nan
            return Encoded(chosen, np.empty((rows, 0), np.int64))
        parser = TableParser(self.formats)
        parsed = parser.parse(pd.DataFrame(table).iloc[:, positions].set_axis(names, axis=1))
        _warn_of_unparsed(parser)
        numbers = [part for column in used for part in column.numbers(parsed[column.name])]
        codes = [column.codes(parsed[column.name]) for column in used if column.role == "category"]
        return Encoded(_as_matrix(numbers, rows, np.float64), _as_matrix(codes, rows, np.int64))

    def with_formats(self, formats: Mapping[str, ColumnFormat]) -> "Schema":
        """The same roles, with the formats that a file had before its cells were parsed."""
        columns = (
            replace(column, format=replace(formats[column.name], kind=column.format.kind))
            for column in self.columns
        )
        return Schema(tuple(columns), self.named)

    def without_formats(self) -> "Schema":
        """The same roles, for cells that are already parsed and so have lost their units."""
        return self.with_formats({c.name: ColumnFormat(c.format.kind) for c in self.columns})

    def describe(self) -> pd.DataFrame:
        """A row for each column: how it is read, its number of missing cells, and a note."""
        return pd.DataFrame([column.describe() for column in self.columns])

    def to_state(self) -> dict[str, Any]:
        return {"columns": [column.to_state() for column in self.columns], "named": self.named}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Schema":
        return cls(tuple(map(Column.from_state, state["columns"])), state["named"])


@dataclass(frozen=True)
class Column:
    """What a model takes from one column.

    Attributes:
        missing: how many training rows had no value.
        note: what the user is told about the column.
        parts: a category's levels, or the cycles that a date adds to its days.
        words: the common words of free text, or of a category with many rare levels.
        names_groups: whether an unseen level is a new group.
        sentinel: a number that was found to stand for a missing value.
    """

    name: str
    role: Role
    format: ColumnFormat
    missing: int = 0
    note: str = ""
    parts: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    names_groups: bool = False
    sentinel: float | None = None

    @classmethod
    def of_numbers(cls, name: str, values: np.ndarray) -> "Column":
        """A column of an array, which is used whatever it holds."""
        code = sentinel(values)
        missing = int((np.isnan(values) | (values == code)).sum())
        return cls(name, "number", ColumnFormat("number"), missing, sentinel=code)

    @classmethod
    def learn(cls, name: str, values: pd.Series, written: ColumnFormat) -> "Column":
        """Decides the role of a column that has been parsed."""
        if written.kind == "number" and is_row_id(name, values.dropna().to_numpy()):
            return cls(name, "ignored", written, int(values.isna().sum()), "an id")
        code = sentinel(values.to_numpy()) if written.kind == "number" else None
        if written.kind == "text":
            declared = isinstance(values.dtype, pd.CategoricalDtype)
            return cls._of_text(name, Cells.of(values, na_is_level=declared), written, declared)
        is_date = written.kind == "date"
        numbers = as_seconds(values) if is_date else values.to_numpy()
        present = numbers[~np.isnan(numbers) & (numbers != code)]
        if not is_date and is_named_as_date(name) and np.isfinite(serial_seconds(present)).all():
            is_date, present = True, serial_seconds(present)
        missing = len(values) - len(present)
        role, note, parts = _numeric_role(present, missing, is_date)
        return cls(name, role, written, missing, note, parts, sentinel=code)

    @classmethod
    def _of_text(cls, name: str, cells: Cells, written: ColumnFormat, declared: bool) -> "Column":
        """Text gives its levels if they recur or are `declared`, and its words if many are rare."""
        missing = int((cells.index < 0).sum())
        if not len(cells.text):
            return cls(name, "ignored", written, missing, "empty")
        counts = label_counts(cells)
        if len(counts) == 1 and not missing:
            return cls(name, "ignored", written, missing, "constant")
        least = _LEAST_SHARE * counts.sum()
        recurs = declared or len(counts) <= _COMMON_ROWS or counts[counts > 1].sum() >= least
        levels = tuple(counts.index[:MOST_LEVELS]) if recurs else ()
        is_varied = len(counts) > _FEW_LEVELS and counts[counts < _COMMON_ROWS].sum() >= least
        words = common_words(cells) if is_varied else ()
        notes = [
            f"{len(found):,} {kind}: {listed([each[:24] for each in found], 3)}"
            for kind, found in (("levels", levels), ("common words", words))
            if found
        ]
        role: Role = "category" if levels else "words" if words else "ignored"
        if role == "ignored" and 0.05 < missing / len(cells.index) < 0.95:
            role, notes = "category", ["ids or free text: only whether it is filled in counts"]
        note = ("; ".join(notes) or "ids or free text") + _why_not_numbers(cells)
        return cls(name, role, written, missing, note, levels, words)

    def as_groups(self, values: pd.Series) -> "Column":
        """The column as a category that knows every level, so as to tell a new one."""
        levels = tuple(label_counts(Cells.of(values, self.format.missing)).index)
        written = ColumnFormat("text", missing=self.format.missing)
        note = f"{len(levels):,} groups: {listed([level[:24] for level in levels], 3)}"
        return Column(self.name, "category", written, self.missing, note, levels, self.words, True)

    @property
    def width(self) -> int:
        """How many numeric inputs it gives."""
        return 1 + 2 * len(self.parts) if self.role in ("number", "date") else len(self.words)

    def numbers(self, values: pd.Series) -> list[np.ndarray]:
        """The column's numeric inputs. A date gives its days, then each cycle's sine and cosine."""
        if self.role == "number":
            return [values.mask(values == self.sentinel).to_numpy()]
        if self.role != "date":
            return indicators(Cells.of(values), self.words) if self.words else []
        is_serial = self.format.kind == "number"
        seconds = serial_seconds(values.to_numpy()) if is_serial else as_seconds(values)
        angles = [2 * np.pi * (seconds / _CYCLES[cycle] % 1) for cycle in self.parts]
        return [seconds / _DAY, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]

    def codes(self, values: pd.Series) -> np.ndarray:
        """Each row's level, as `Encoded.categories` holds it."""
        cells = Cells.of(values, na_is_level="na" in map(str.lower, self.parts))
        codes = label_codes(cells, self.parts)
        if self.names_groups:
            return cells.by_row(np.where(codes < 0, NEW_GROUP, codes), NEW_GROUP)
        return cells.by_row(codes, len(self.parts))

    def describe(self) -> dict[str, Any]:
        notes = [self.note] if self.note else []
        if self.sentinel is not None:
            notes.append(f"{self.sentinel:g} taken as missing")
        if self.format.convention in _CONVENTION_NOTES:
            notes.append(_CONVENTION_NOTES[self.format.convention])
        if self.format.unit:
            notes.append(f"in {self.format.unit}")
        if self.format.unparsed:
            notes.append(self.format.describe_unparsed())
        note = "; ".join(notes)
        return {"column": self.name, "read_as": self.role, "missing": self.missing, "note": note}

    def to_state(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "role": self.role,
            "spelling": self.format.to_state(),
            "missing": self.missing,
            "note": self.note,
            "parts": list(self.parts),
            "words": list(self.words),
            "names_groups": self.names_groups,
            "sentinel": self.sentinel,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Column":
        return cls(
            state["name"],
            state["role"],
            ColumnFormat.from_state(state["spelling"]),
            state["missing"],
            state["note"],
            tuple(state["parts"]),
            tuple(state.get("words", ())),
            state.get("names_groups", False),
            state.get("sentinel"),
        )


def _numeric_role(present: np.ndarray, missing: int, is_date: bool) -> _Decision:
    if not len(present):
        return "ignored", "empty", ()
    low, high = present.min(), present.max()
    if low == high and not missing:
        return "ignored", "constant", ()
    if not is_date:
        return "number", f"{low:.6g} to {high:.6g}", ()
    times = np.unique(present)
    cycles = tuple(cycle for cycle, period in _CYCLES.items() if _shows_cycle(times, period))
    ends = as_dates(np.array([low, high]))
    first, last = np.datetime_as_string(ends, "D" if high - low >= _DAY else "m")
    span = f"{first} to {last}".replace("1970-01-01T", "")  # a time with no date
    return "date", span + "".join(f", time of {cycle}" for cycle in cycles), cycles


def _shows_cycle(times: np.ndarray, period: float) -> bool:
    """Whether the times cover the cycle more than once, and sample it finely enough."""
    if np.ptp(times) < 1.5 * period:
        return False
    if period == _DAY:  # summer time alone gives midnight two values in UTC
        return len(np.unique(times % _DAY)) > 2
    return np.quantile(np.diff(times), 0.1) < 0.6 * period


def _why_not_numbers(cells: Cells) -> str:
    """For text that is mostly numbers, a note of the words that kept it from being parsed."""
    words = ~matches(cells.text, r"[-+]?[\d.,]+")
    if not 0 < cells.counts[words].sum() < cells.counts.sum() / 2:
        return ""
    return f"; mostly numbers, but for {listed([text[:24] for text in cells.text[words]], 2)}"


def _has_names(table: Any) -> bool:
    names = getattr(table, "column_names", getattr(table, "columns", ()))
    return any(isinstance(name, str) for name in names)


def _names(table: Any) -> list[str]:
    is_frame = isinstance(table, pd.DataFrame)
    return list(table.columns) if is_frame else [f"x{i}" for i in range(table.shape[1])]


def _as_table(table: Any) -> Any:
    """A float64 array if the table is unnamed and all numbers, and otherwise a DataFrame."""
    if hasattr(table, "to_pandas"):  # Arrow and Polars
        table = table.to_pandas()
    if isinstance(table, pd.DataFrame):
        return table.set_axis([str(label) for label in table.columns], axis=1)
    array = np.asarray(table)
    if array.ndim != 2:
        raise DataError(
            f"Expected a table of rows and columns, but got shape {array.shape}. Reshape your data "
            "with x.reshape(-1, 1) for one column, or x.reshape(1, -1) for one row."
        )
    if array.dtype.kind in "biuf" and not np.isinf(array).any():
        return array.astype(np.float64, copy=False)
    return pd.DataFrame(array, columns=_names(array)).infer_objects()


def _as_matrix(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return np.stack(columns, 1, dtype=dtype) if columns else np.empty((rows, 0), dtype)


def _warn_of_unparsed(parser: TableParser) -> None:
    """Warns of the unreadable cells that training did not have too."""
    for name, written in parser.formats.items():
        known = parser.expected[name].unparsed if name in parser.expected else {}
        if written.unparsed.keys() - known.keys():
            warnings.warn(f"Column {name!r}: {written.describe_unparsed()}.", stacklevel=4)
