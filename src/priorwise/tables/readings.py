"""What one column of text could mean: numbers or dates, under each way of writing them."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np

from priorwise.tables.cells import NO_QUANTITY, Cells, has_digits, matches
from priorwise.tables.dates import read_dates
from priorwise.tables.numerals import TRUTHS, read_numbers

Kind = Literal["number", "date", "text"]
_FEW, _SAMPLE = 10, 200
_BOUND = r"[<>≤≥]=? ?-?[\d.,]+"  # as laboratories write what is past their range


@dataclass(frozen=True)
class Readings:
    """The cells' values under two rival conventions: decimal marks, or orders of day and month."""

    kind: Kind
    cells: Cells
    values: dict[str, np.ndarray]
    unit: str = ""

    @classmethod
    def of(cls, cells: Cells, kind: Kind, unit: str = "") -> "Readings":
        cells = cells.without(NO_QUANTITY)
        if kind == "date":
            return cls(kind, cells, read_dates(cells))
        return cls(kind, cells, *read_numbers(cells, unit))

    @classmethod
    def guess(cls, cells: Cells) -> "Readings | None":
        """None for a column that holds neither numbers nor dates."""
        if not has_digits(cells.text[:_SAMPLE]):
            # Yes and no, with no third answer, are 1 and 0.
            truths = cells.text.str.lower().isin(list(TRUTHS)).all()
            return cls.of(cells, "number") if truths else None
        both = (cls.of(cells, kind) for kind in ("number", "date"))
        return next((readings for readings in both if readings._convincing()), None)

    @property
    def unreadable(self) -> np.ndarray:
        return np.isnan(self.under(None))

    @property
    def doubtful(self) -> np.ndarray:
        """The cells with two meanings, such as 1,234 and 01/02/2024."""
        first, second = self.values.values()
        return (first < second) | (first > second)

    @property
    def votes(self) -> Counter[str]:
        """For each convention, the number of cells that only it can read."""
        (one, first), (other, second) = self.values.items()
        counts, first, second = self.cells.counts, np.isnan(first), np.isnan(second)
        return Counter(
            {one: int(counts[second & ~first].sum()), other: int(counts[first & ~second].sum())}
        )

    def under(self, convention: str | None) -> np.ndarray:
        """A cell with one meaning has it whatever the convention, which decides only the rest."""
        first, second = sorted(self.values, key=lambda name: name != convention)
        return np.where(np.isnan(self.values[first]), self.values[second], self.values[first])

    def _convincing(self) -> bool:
        counts, stray = self.cells.counts, self.unreadable
        if not stray.any():
            return True
        values = len(np.unique(self.under(None)[~stray]))
        if values > _FEW:  # a few words, however common, stand in for missing values
            stray &= ~matches(self.cells.text, _BOUND)
            return counts[stray].sum() <= 0.1 * counts.sum() or stray.sum() <= 3
        if not has_digits(self.cells.text[~stray]):
            return False
        # Few values, as in 0, 1, 2, 3+: the odd one out is a level if it recurs.
        return counts[stray].sum() <= 0.02 * counts.sum() or (
            counts[stray].sum() == 1 and values > 2
        )
