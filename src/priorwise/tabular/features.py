"""From a table's encoded cells to a matrix on a common scale."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorwise.tables import Encoded

_TRIMMED = 0.01  # of each tail, in measuring a column's scale
_FARTHEST = 1e6  # standard deviations; it keeps every product finite
_MARGIN = 0.75  # standard deviations
_WIDEST_RANGE = 12.0  # standard deviations, in measuring distance
_GUESSES = 8
_SKEWED = 1.0
_FEW_LEVELS, _MOST_INDICATORS, _COMMON_ROWS = 20, 256, 5
_MOST_KNOTS = 512  # over all the columns


def centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and an sd that a few wild values cannot set."""
    centre = float(np.median(values))
    ends = (
        np.quantile(values, _TRIMMED, method="higher"),
        np.quantile(values, 1 - _TRIMMED, method="lower"),
    )
    for kept in (values.clip(min(ends), max(ends)) - centre, values - centre):
        if size := abs(kept).max():  # dividing by it keeps the squares in range
            return centre, float((kept / size).std() * size or size)
    return centre, abs(centre) or 1.0


@dataclass(frozen=True)
class Number:
    """A numeric input's scaling, and two sets of its quantiles after scaling.

    The `knots` are in order, and span the data's range. The `guesses` stand in for unknown cells.
    If it is skewed, `warp` has the four numbers with which (asinh((x - a) / b) - c) / d is not.
    """

    centre: float
    scale: float
    has_gaps: bool
    knots: list[float]
    guesses: list[float]
    warp: list[float] | None

    @classmethod
    def learn(cls, values: np.ndarray, bins: int, generator: np.random.Generator) -> "Number":
        present = values[~np.isnan(values)]
        known = present if len(present) else np.zeros(1)
        centre, scale = centre_and_scale(known)
        scaled = _scaled(known, centre, scale).astype(np.float32)
        knots = np.unique(np.quantile(scaled, np.linspace(0, 1, bins + 1), method="nearest"))
        has_gaps, guesses = len(present) < len(values), _guesses(scaled, generator)
        return cls(centre, scale, has_gaps, knots.tolist(), guesses, _warp(scaled.astype(float)))

    def to_state(self) -> dict[str, Any]:
        return {
            "centre": self.centre,
            "scale": self.scale,
            "has_gaps": self.has_gaps,
            "knots": self.knots,
            "guesses": self.guesses,
            "warp": self.warp,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Number":
        centre, scale, warp = state["centre"], state["scale"], state.get("warp")
        return cls(centre, scale, state["has_gaps"], state["knots"], state["guesses"], warp)


@dataclass(frozen=True)
class Category:
    """A categorical input: the codes that are common enough for an indicator, and their shares.

    If training `had_rare` ones too, an unseen level is like those.
    """

    codes: list[int]
    shares: list[float]
    guesses: list[float]
    had_rare: bool

    @classmethod
    def learn(cls, values: np.ndarray, generator: np.random.Generator) -> "Category":
        codes, counts = np.unique(values, return_counts=True)
        fewest = 1 if len(codes) <= _FEW_LEVELS else 2 if np.median(counts) > 1 else _COMMON_ROWS
        commonest = np.argsort(-counts, kind="stable")[:_MOST_INDICATORS]
        kept = np.sort(commonest[counts[commonest] >= min(fewest, counts.max())])
        shares, guesses = (counts[kept] / len(values)).tolist(), _guesses(values, generator)
        return cls(codes[kept].tolist(), shares, guesses, len(kept) < len(codes))

    def to_state(self) -> dict[str, Any]:
        return {
            "codes": self.codes,
            "shares": self.shares,
            "guesses": self.guesses,
            "had_rare": self.had_rare,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Category":
        return cls(state["codes"], state["shares"], state["guesses"], state.get("had_rare", False))


@dataclass(frozen=True)
class Features:
    """The map from encoded rows to the matrix that the models take.

    The matrix has the scaled numbers, a flag for each that had gaps, and then the codes.
    """

    numbers: list[Number]
    categories: list[Category]

    @classmethod
    def learn(cls, inputs: Encoded, generator: np.random.Generator) -> "Features":
        rows, columns = inputs.numbers.shape
        bins = max(1, min(round(3 * rows**0.25), 64, _MOST_KNOTS // max(columns, 1)))
        return cls(
            [Number.learn(column, bins, generator) for column in inputs.numbers.T],
            [Category.learn(column, generator) for column in inputs.categories.T],
        )

    def to_state(self) -> dict[str, Any]:
        return {
            "numbers": [number.to_state() for number in self.numbers],
            "categories": [category.to_state() for category in self.categories],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Features":
        numbers = [Number.from_state(number) for number in state["numbers"]]
        return cls(numbers, [Category.from_state(category) for category in state["categories"]])

    @property
    def flags(self) -> int:
        """How many numbers had gaps in training."""
        return sum(number.has_gaps for number in self.numbers)

    def owners(self, of_numbers: list[int], of_categories: list[int]) -> np.ndarray:
        """For each column of the matrix, what is given for the input that it comes from."""
        pairs = zip(of_numbers, self.numbers, strict=True)
        of_flags = [owner for owner, number in pairs if number.has_gaps]
        return np.array(of_numbers + of_flags + of_categories, int)

    def _scaled(self, inputs: Encoded) -> np.ndarray:
        centres = np.array([number.centre for number in self.numbers])
        return _scaled(inputs.numbers, centres, np.array([n.scale for n in self.numbers]))

    def matrix(self, inputs: Encoded) -> np.ndarray:
        """The rows as a matrix, with NaN for a gap or a level of a kind that training never met."""
        numbers = self._scaled(inputs)
        flagged = np.array([number.has_gaps for number in self.numbers], bool)
        gaps = np.isnan(numbers)
        numbers[gaps & flagged] = 0
        codes = [
            np.where(category.had_rare | np.isin(column, category.codes), column, np.nan)
            for category, column in zip(self.categories, inputs.categories.T, strict=True)
        ]
        matrix = np.column_stack([numbers, gaps[:, flagged], *codes])
        return matrix if matrix.shape[1] else np.zeros((len(matrix), 1))

    def guessed(self, matrix: np.ndarray) -> np.ndarray:
        """Several copies of a matrix, each with other likely values in place of the unknown."""
        guesses = [number.guesses for number in self.numbers] + [[0.0] * _GUESSES] * self.flags
        guesses += [category.guesses for category in self.categories]
        return np.where(np.isnan(matrix), np.array(guesses).T[:, None], matrix)

    def filled(self, matrix: np.ndarray) -> np.ndarray:
        """A matrix with the median or the commonest level in place of the unknown."""
        usual = [category.codes[int(np.argmax(category.shares))] for category in self.categories]
        usual = [0] * (matrix.shape[1] - len(usual)) + usual
        return np.where(np.isnan(matrix), np.array(usual), matrix)

    def distance(self, inputs: Encoded) -> np.ndarray:
        """How many standard deviations each row lies outside the training data's range, beyond
        a margin that ordinary new rows reach."""
        numbers = self._scaled(inputs)
        low, high = (np.array([number.knots[end] for number in self.numbers]) for end in (0, -1))
        # A long tail is trimmed from the scale, but new values along it are no surprise.
        unit = np.maximum(1, (high - low) / _WIDEST_RANGE)
        excess = (numbers - numbers.clip(low, high)) / unit
        return np.linalg.norm((np.nan_to_num(abs(excess)) - _MARGIN).clip(min=0), axis=1)


def _scaled(
    values: np.ndarray, centre: np.ndarray | float, scale: np.ndarray | float
) -> np.ndarray:
    with np.errstate(over="ignore"):
        return ((values - centre) / scale).clip(-_FARTHEST, _FARTHEST)


def _warp(values: np.ndarray) -> list[float] | None:
    """A map that is linear from a skewed column's short end to its median, and then logarithmic."""
    centred = values - values.mean()
    third = float(np.mean(centred**3))
    if abs(third) <= _SKEWED * centred.std() ** 3:
        return None
    end = np.quantile(values, _TRIMMED if third > 0 else 1 - _TRIMMED, method="nearest")
    distances = abs(values - end)[values != end]
    if distances.min() == distances.max():
        return None
    width = float(np.median(distances))
    warped = np.arcsinh((values - end) / width)
    return [float(end), width, *centre_and_scale(warped)]


def _guesses(values: np.ndarray, generator: np.random.Generator) -> list[float]:
    """Evenly spaced quantiles, shuffled so that the guesses for two columns are unrelated."""
    return np.quantile(
        values, (generator.permutation(_GUESSES) + 0.5) / _GUESSES, method="nearest"
    ).tolist()
