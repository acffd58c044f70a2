"""Targets under a likelihood that has no location and scale, such as counts under a Poisson."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from priorwise.objective.losses import Loss
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.results import Posterior
from priorwise.tabular.quantities import best_alone
from priorwise.tabular.rows import Rows


class OwnLikelihood:
    """The target keeps its units, and the best model predicts with the likelihood as it is."""

    def __init__(self, rows: Rows, loss: Loss) -> None:
        self.target, self._weight, self._loss = rows.target, rows.weight, loss

    def objective(self, linear: bool) -> tuple[Loss, int]:
        return self._loss, 1

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        return 1.0, np.zeros((rows.folds, 1, x.shape[1] + 1))  # no solver, so training does it all

    def score(self, outputs: Tensor) -> float:
        target = torch.from_numpy(self.target[: len(outputs)])
        costs = self._loss(outputs, target, **self._loss.start(outputs, target))
        return float(np.average(costs.numpy(), weights=self._weight[: len(outputs)]))

    def shares(self, outputs: list[Tensor]) -> Tensor:
        return best_alone([*map(self.score, outputs)])

    def calibrate(self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor) -> "AsFitted":
        return AsFitted(shares.tolist())


@dataclass(frozen=True)
class AsFitted:
    shares: list[float]

    def predict(self, outputs: Tensor, distance: Tensor, posterior: Posterior) -> Prediction:
        return prediction(outputs[0], posterior.loss, posterior.learned, 1)

    def __str__(self) -> str:
        return "the likelihood's own noise"
