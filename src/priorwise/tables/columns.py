"""What a model takes from one column: numbers, a category's codes, or nothing."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from priorwise.tables.cells import Cells, matches
from priorwise.tables.dates import as_dates, as_seconds
from priorwise.tables.ids import is_row_id
from priorwise.tables.labels import common_labels, label_codes
from priorwise.tables.names import listed
from priorwise.tables.parsing import Spelling

MOST_LEVELS = 256
_FEW_LEVELS = 20
_DAY = 86_400
_CYCLES = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
_COMMON_ROWS = 5


@dataclass(frozen=True)
class Column:
    """`parts` holds a category's levels, or the cycles that a date adds to its count of days."""

    name: str
    role: Literal["number", "date", "category", "ignored"]
    spelling: Spelling
    missing: int = 0
    note: str = ""
    parts: tuple[str, ...] = ()

    @classmethod
    def learn(cls, name: str, values: pd.Series, spelling: Spelling) -> "Column":
        if spelling.kind == "number" and is_row_id(name, values.dropna().to_numpy()):
            return cls(name, "ignored", spelling, int(values.isna().sum()), "an id")
        if spelling.kind == "text":
            cells = Cells.of(values)
            missing = int((cells.index < 0).sum())
            role, note, parts = _text_role(cells, isinstance(values.dtype, pd.CategoricalDtype))
            note += _why_not_numbers(cells)
        else:
            numbers = as_seconds(values) if spelling.kind == "date" else values.to_numpy()
            present = numbers[~np.isnan(numbers)]
            missing = len(values) - len(present)
            role, note, parts = _quantity_role(present, missing, spelling)
        return cls(name, role, spelling, missing, note, parts)

    def numbers(self, values: pd.Series) -> list[np.ndarray]:
        """A date gives its count of days, and then the sine and cosine of each cycle."""
        if self.role != "date":
            return [values.to_numpy()] if self.role == "number" else []
        seconds = as_seconds(values)
        angles = [2 * np.pi * (seconds / _CYCLES[cycle] % 1) for cycle in self.parts]
        return [seconds / _DAY, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]

    def codes(self, values: pd.Series) -> np.ndarray:
        cells = Cells.of(values)
        return cells.by_row(label_codes(cells, self.parts), len(self.parts))

    def describe(self) -> dict[str, Any]:
        spelling = self.spelling
        styles = {",": "decimal comma", "dmy": "day first", "mdy": "month first", None: ""}
        notes = [
            self.note,
            styles.get(spelling.convention),
            spelling.unit and f"in {spelling.unit}",
        ]
        notes += [spelling.describe_strays()] if spelling.strays else []
        note = "; ".join(filter(None, notes))
        return {"column": self.name, "read_as": self.role, "missing": self.missing, "note": note}


def _quantity_role(present: np.ndarray, missing: int, spelling: Spelling) -> tuple:
    if not len(present):
        return "ignored", "empty", ()
    low, high = present.min(), present.max()
    if low == high and not missing:
        return "ignored", "constant", ()
    if spelling.kind == "number":
        return "number", f"{low:.6g} to {high:.6g}", ()
    cycles = tuple(
        cycle for cycle, period in _CYCLES.items() if _shows_cycle(np.unique(present), period)
    )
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


def _text_role(cells: Cells, declared: bool) -> tuple:
    if not len(cells.text):
        return "ignored", "empty", ()
    counts, missing = common_labels(cells), (cells.index < 0).mean()
    if len(counts) == 1 and not missing:
        return "ignored", "constant", ()
    variety = len(counts) / counts.sum()
    kept = counts if len(counts) <= _FEW_LEVELS else counts[counts > 1][:MOST_LEVELS]
    if not declared and len(counts) > 5 and variety >= (0.5 if len(counts) > _FEW_LEVELS else 1):
        kept = kept[kept >= _COMMON_ROWS]  # such as a few cities among many villages
        if kept.sum() < 0.1 * counts.sum():
            if 0.05 < missing < 0.95:
                return "category", "ids or free text: only whether it is filled in counts", ()
            return "ignored", "ids or free text", ()
    levels = tuple(kept.index)
    note = f"{len(levels)} levels: {listed([level[:24] for level in levels], 3)}"
    if pooled := len(counts) - len(levels):
        note += f"; {pooled:,} rare ones pooled"
    return "category", note, levels


def _why_not_numbers(cells: Cells) -> str:
    words = ~matches(cells.text, r"[-+]?[\d.,]+")
    if not 0 < cells.counts[words].sum() < cells.counts.sum() / 2:
        return ""
    return f"; mostly numbers, but for {listed([text[:24] for text in cells.text[words]], 2)}"
