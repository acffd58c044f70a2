"""How much less is known of rows that come after the last training row."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.tabular.task import minimise

_FIRST_ORIGIN = 0.85  # of the rows, in the order of time
_START = (-2.0, -2.0, -3.0)  # the logarithms of the three terms
_MOST_WIDENING = 30.0


def origins(time: np.ndarray, count: int) -> np.ndarray:
    """For forward validation, the last time that each of `count` members learns from."""
    known = time[~np.isnan(time)]
    shares = np.linspace(_FIRST_ORIGIN, 1, count, endpoint=False)
    return np.quantile(known, shares, method="lower").clip(max=known[known < known.max()].max())


@dataclass(frozen=True)
class Drift:
    """The growth of a prediction's variance after the `last` time in training.

    At h times the validated `horizon`, the variance is 1 + terms @ (1, h, h^2) times as large:
    a loss of the neighbouring rows, a random walk, and an error in the trend. `place` is the time's
    among the numeric inputs. Without one, every new row is taken to lie half a horizon ahead.
    """

    place: int | None
    last: float
    horizon: float
    terms: list[float]

    @classmethod
    def fit(
        cls, cost: Callable[[Tensor], Tensor], ahead: np.ndarray, place: int | None, last: float
    ) -> "Drift":
        """The drift with the least `cost` of the widenings of rows that lie so far `ahead`."""
        horizon, start = float(ahead.max()), torch.tensor(_START, dtype=torch.float64)
        reach = torch.from_numpy(ahead / horizon)
        best = minimise(lambda values: cost(_widening((values + start).exp(), reach)), len(start))
        return cls(place, last, horizon, (best[0] + start).exp().tolist())

    def widening(self, numbers: np.ndarray, otherwise: Tensor) -> Tensor:
        """What multiplies each later row's sd, which stands for all that is new about the row."""
        reach = torch.full([len(numbers)], 0.5, dtype=torch.float64)
        if self.place is not None:
            reach = torch.from_numpy((numbers[:, self.place] - self.last) / self.horizon)
        return _widening(reach.new_tensor(self.terms), reach).where(reach > 0, otherwise)

    def to_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Drift":
        return cls(state["place"], state["last"], state["horizon"], state["terms"])

    def __str__(self) -> str:
        reach = torch.tensor([0.0, 0.5, 1.0], dtype=torch.float64)
        near, usual, far = _widening(reach.new_tensor(self.terms), reach).tolist()
        if self.place is None:
            return f"New rows are taken to be later ones, and are {usual:.2f} times as uncertain."
        return (
            f"Rows after the last time are {near:.2f} times as uncertain, and {far:.2f} times "
            f"at {self.horizon:.4g} days or units of time ahead."
        )


def _widening(terms: Tensor, reach: Tensor) -> Tensor:
    variance = 1 + terms[0] + terms[1] * reach + terms[2] * reach.square()
    return variance.sqrt().clamp(max=_MOST_WIDENING)
