"""What regression and classification must each tell the search."""

from typing import Protocol

import numpy as np
from torch import Tensor

from priorwise.objective.losses import Loss
from priorwise.posterior.prediction import Prediction
from priorwise.results import Posterior
from priorwise.tabular.rows import Rows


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

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        """Chooses the precision of a Gaussian prior, and fits each member under it. The result
        is as (member, output, input), with the bias as a last input."""

    def score(self, outputs: Tensor) -> float:
        """In nats a row, and blind to faults that calibration will mend. Lower is better."""

    def shares(self, outputs: list[Tensor]) -> Tensor:
        """How much each ensemble should count. The linear one is first."""

    def calibrate(self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor) -> Blend:
        """`seen` are like `outputs`, but from members of the networks that learned those rows."""
