"""Classification: how models are trained for labels, blended and calibrated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.objective.losses import Categorical, Loss
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.results import Posterior
from priorwise.tabular.folds import Rows
from priorwise.tabular.linear import logistic
from priorwise.tabular.task import minimise

_SHARPNESSES = (0.8, 1.0, 1.25)
_LOG_SHARPNESS_SD = 0.3
_FAR = 6.0  # standard deviations outside the data, where half of the evidence is kept


class Classification:
    """The `Task` for labels, in which the models give one logit for each class."""

    is_calibrated: ClassVar[bool] = True

    def __init__(self, rows: Rows, loss: Loss | None) -> None:
        self.target, self._weight = rows.target, rows.weight
        self._loss = Categorical() if loss is None else loss
        target = torch.from_numpy(self.target)
        logits = torch.zeros(1, int(target.max()) + 1)
        self._loss.start(logits, target[:1])  # refuses weights for another number of classes
        likelihood = self._loss.likelihood
        if likelihood and likelihood.weighted:  # or stopping and calibration would undo them
            self._weight = self._weight * likelihood.class_weights(target, logits).numpy()
        self._shares = np.bincount(self.target, self._weight) / self._weight.sum()

    def objective(self, linear: bool) -> tuple[Loss, int]:
        return self._loss, len(self._shares)

    def responses(self, count: int) -> Tensor:
        return (
            torch.from_numpy(self.target[:count]) == torch.arange(len(self._shares))[:, None]
        ).float()

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        return logistic(x, rows, self.responses(len(x)))

    def _log_loss(self, logits: Tensor) -> Tensor:
        """The mean cross-entropy, with one row's worth of label smoothing.

        So classes that the held-out rows happen to separate are not taken for certain.
        """
        rows = len(logits)
        weight = torch.from_numpy(self._weight[:rows])
        costs = functional.cross_entropy(
            logits,
            torch.from_numpy(self.target[:rows]),
            reduction="none",
            label_smoothing=0.5 / (rows + 1),
        )
        return weight @ costs / weight.sum()

    def score(self, outputs: Tensor) -> float:
        return min(float(self._log_loss(outputs * sharpness)) for sharpness in _SHARPNESSES)

    def costs(self, outputs: Tensor, rows: np.ndarray) -> Tensor:
        labels = torch.from_numpy(self.target[rows])
        return functional.cross_entropy(outputs, labels, reduction="none")

    def _best(self, outputs: Tensor) -> tuple[Tensor, float]:
        """The shares and the inverse temperature with the least loss, under a weak prior."""

        def cost(values: Tensor) -> Tensor:
            logits = torch.tensordot(values[1:].softmax(0), outputs, 1) * values[0].exp()
            prior = (values[0] / _LOG_SHARPNESS_SD).square() / 2 + values[1:].square().sum() / 8
            return self._log_loss(logits) + prior / len(logits)

        values = minimise(cost, 1 + len(outputs))[0]
        return values[1:].softmax(0), float(values[0].exp())

    def shares(self, outputs: list[Tensor]) -> Tensor:
        return self._best(torch.stack(outputs))[0]

    def calibrate(
        self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor, widening: Tensor
    ) -> "ClassBlend":
        sharpness = self._best(torch.tensordot(shares, torch.stack(outputs), 1)[None])[1]
        return ClassBlend(shares.tolist(), sharpness, self._shares.tolist())


@dataclass(frozen=True)
class ClassBlend:
    """The `Blend` for labels: the blended logits, times `sharpness`, an inverse temperature.

    Far from the data, the probabilities return to the classes' `base_rates`.
    """

    name: ClassVar[str] = "odds"
    shares: list[float]
    sharpness: float
    base_rates: list[float]

    def predict(
        self, outputs: Tensor, distance: Tensor, widening: Tensor, posterior: Posterior
    ) -> Prediction:
        logits = torch.tensordot(outputs.new_tensor(self.shares), outputs, 1) * self.sharpness
        logits = logits / widening[:, None]
        log_odds = 4 * (distance[:, None] / _FAR).log()  # of ignoring the inputs
        mixed = torch.logaddexp(
            logits.log_softmax(-1) + functional.logsigmoid(-log_odds),
            outputs.new_tensor(self.base_rates).log() + functional.logsigmoid(log_odds),
        )
        return prediction(mixed, Categorical(), {}, 1)

    def to_state(self) -> dict[str, Any]:
        return {"shares": self.shares, "sharpness": self.sharpness, "base_rates": self.base_rates}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "ClassBlend":
        return cls(state["shares"], state["sharpness"], state["base_rates"])

    def __str__(self) -> str:
        return f"temperature {1 / self.sharpness:.2f}"
