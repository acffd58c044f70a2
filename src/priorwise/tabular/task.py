"""What regression and classification must each tell the search."""

from typing import Any, Protocol

import numpy as np
from torch import Tensor

from priorwise.objective.losses import Loss
from priorwise.posterior import Posterior
from priorwise.posterior.prediction import Prediction


class Blend(Protocol):
    """Turns the ensembles' outputs into one prediction. It is a dataclass of plain data."""

    @property
    def shares(self) -> list[float]:
        """How much each ensemble counts. They sum to 1."""

    def predict(self, outputs: Tensor, distance: Tensor, posterior: Posterior) -> Prediction:
        """From `outputs` as (ensemble, draw, row, output), `Features.distance`, and the
        posterior with the largest share."""


class Task(Protocol):
    """Held-out outputs are for the first rows, as (row, output)."""

    target: np.ndarray  # as the models see it

    def objective(self, linear: bool) -> tuple[Loss, int]:
        """The loss that a model trains with, and how many outputs it needs."""

    def solve_linear(
        self, solver: Any, x: np.ndarray, weight: np.ndarray, strength: float
    ) -> tuple[Any, np.ndarray]:
        """Fits the first rows under a Gaussian prior of this precision, going on from an earlier
        `solver` if there is one. Returns it, and each output's weights followed by its bias."""

    def score(self, outputs: Tensor) -> float:
        """In nats a row, and blind to faults that calibration will mend. Lower is better."""

    def shares(self, outputs: list[Tensor]) -> Tensor:
        """How much each ensemble should count."""

    def calibrate(self, outputs: list[Tensor], shares: Tensor) -> Blend: ...
