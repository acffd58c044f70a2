"""Labels: how models are trained for them, blended and calibrated."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.objective.losses import Categorical, Loss
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.results import Posterior
from priorwise.tabular.linear import logistic
from priorwise.tabular.minimise import minimise
from priorwise.tabular.rows import Rows

_SHARPNESSES = (0.8, 1.0, 1.25)
_LOG_SHARPNESS_SD = 0.3
_FAR = 6.0  # standard deviations outside the data, where half of the evidence is kept


class Labels:
    """The models give one logit for each class."""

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

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        return logistic(x, rows, len(self._shares), self.score)

    def _log_loss(self, logits: Tensor) -> Tensor:
        """One row's worth of doubt is spread over the labels, so that classes which the held-out
        rows happen to separate are not taken for certain."""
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

    def _best(self, outputs: Tensor) -> tuple[Tensor, float]:
        def cost(values: Tensor) -> Tensor:
            logits = torch.tensordot(values[1:].softmax(0), outputs, 1) * values[0].exp()
            prior = (values[0] / _LOG_SHARPNESS_SD).square() / 2 + values[1:].square().sum() / 8
            return self._log_loss(logits) + prior / len(logits)

        values = minimise(cost, 1 + len(outputs))[0]
        return values[1:].softmax(0), float(values[0].exp())

    def shares(self, outputs: list[Tensor]) -> Tensor:
        return self._best(torch.stack(outputs))[0]

    def calibrate(self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor) -> "Odds":
        sharpness = self._best(torch.tensordot(shares, torch.stack(outputs), 1)[None])[1]
        return Odds(shares.tolist(), sharpness, self._shares.tolist())


@dataclass(frozen=True)
class Odds:
    """The blended logits at their calibrated temperature. Far from the data, the probabilities
    return to the classes' `base_rates`."""

    shares: list[float]
    sharpness: float
    base_rates: list[float]

    def predict(self, outputs: Tensor, distance: Tensor, posterior: Posterior) -> Prediction:
        logits = torch.tensordot(outputs.new_tensor(self.shares), outputs, 1) * self.sharpness
        log_odds = 4 * (distance[:, None] / _FAR).log()  # of ignoring the inputs
        mixed = torch.logaddexp(
            logits.log_softmax(-1) + functional.logsigmoid(-log_odds),
            outputs.new_tensor(self.base_rates).log() + functional.logsigmoid(log_odds),
        )
        return prediction(mixed, Categorical(), {}, 1)

    def __str__(self) -> str:
        return f"temperature {1 / self.sharpness:.2f}"
