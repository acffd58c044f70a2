"""How a table's columns become a model's inputs."""

import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables.columns import Column
from priorwise.tables.names import listed, locate
from priorwise.tables.parsing import Parser, Spelling


class Encoded(NamedTuple):
    """`numbers` is float64, unscaled, with NaN where missing.

    `categories` is int64. A column's last level means missing, and -1 an unseen or rare level.
    """

    numbers: np.ndarray
    categories: np.ndarray


@dataclass(frozen=True)
class Schema:
    """Each training column's role. Named columns are found by name, and others by position.

    >>> table = pd.DataFrame({"size": ["1,5", "?", "2"], "city": ["Oslo", "Rome", "oslo "]})
    >>> Schema.learn(table).encode(table).numbers.ravel().tolist()
    [1.5, nan, 2.0]
    """

    columns: tuple[Column, ...]
    named: bool

    @classmethod
    def learn(cls, table: Any) -> "Schema":
        named, table = _has_names(table), _as_table(table)
        names = _names(table)
        if isinstance(table, np.ndarray):
            gaps, plain = np.isnan(table).sum(0).tolist(), Spelling("number")
            columns = [Column(n, "number", plain, g) for n, g in zip(names, gaps, strict=True)]
            return cls(tuple(columns), named)
        locate(names, names, "")  # refuses a name that is used twice
        parser = Parser()
        parsed = parser.parse(table.set_axis(names, axis=1))
        _warn_of_strays(parser)
        return cls(tuple(Column.learn(n, parsed[n], parser.spellings[n]) for n in names), named)

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.role != "ignored"]

    @property
    def spellings(self) -> dict[str, Spelling]:
        return {column.name: column.spelling for column in self.used}

    def is_labelled_as(self, names: Collection[str]) -> bool:
        """Labels that are not text, such as years, count as names if all of them come again."""
        return {column.name for column in self.columns} <= set(names)

    def encode(self, table: Any) -> Encoded:
        by_name, table = self.named and _has_names(table), _as_table(table)
        used, rows = self.used, len(table)
        names = [column.name for column in used]
        if by_name or (isinstance(table, pd.DataFrame) and self.is_labelled_as(table.columns)):
            places = locate(names, list(table.columns), "that the model was fitted with")
        elif table.shape[1] == len(self.columns):
            places = [i for i, column in enumerate(self.columns) if column.role != "ignored"]
        else:
            raise DataError(
                f"X has {table.shape[1]} features, but the model is expecting {len(self.columns)} "
                f"features as input: {listed([column.name for column in self.columns])}."
            )
        if isinstance(table, np.ndarray) and all(column.role == "number" for column in used):
            return Encoded(table[:, places], np.empty((rows, 0), np.int64))
        parser = Parser(self.spellings)
        parsed = parser.parse(pd.DataFrame(table).iloc[:, places].set_axis(names, axis=1))
        _warn_of_strays(parser)
        numbers = [part for column in used for part in column.numbers(parsed[column.name])]
        codes = [c.codes(parsed[c.name]) for c in used if c.role == "category"]
        return Encoded(_beside(numbers, rows, np.float64), _beside(codes, rows, np.int64))

    def spelt(self, spellings: Mapping[str, Spelling]) -> "Schema":
        """For a table that was parsed beforehand: the same schema, knowing how it was written."""
        columns = (
            replace(c, spelling=replace(spellings[c.name], kind=c.spelling.kind))
            for c in self.columns
        )
        return Schema(tuple(columns), self.named)

    def unspelt(self) -> "Schema":
        """For a table that is parsed beforehand, and so has lost its units."""
        return self.spelt({column.name: Spelling(column.spelling.kind) for column in self.columns})

    def describe(self) -> pd.DataFrame:
        """A row for each column: how it is read, its number of missing cells, and a note."""
        return pd.DataFrame([column.describe() for column in self.columns])

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Schema":
        """From what `dataclasses.asdict` gave, and JSON kept."""
        columns = (
            Column(**c | {"spelling": Spelling(**c["spelling"]), "parts": tuple(c["parts"])})
            for c in saved["columns"]
        )
        return cls(tuple(columns), saved["named"])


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


def _beside(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return np.stack(columns, 1, dtype=dtype) if columns else np.empty((rows, 0), dtype)


def _warn_of_strays(parser: Parser) -> None:
    for name, spelling in parser.spellings.items():
        known = parser.expected[name].strays if name in parser.expected else {}
        if spelling.strays.keys() - known.keys():
            warnings.warn(f"Column {name!r}: {spelling.describe_strays()}.", stacklevel=4)
