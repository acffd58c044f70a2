"""The scikit-learn estimator for quantities."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin

from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.losses import Loss
from priorwise.objective.losses.location_scale import LocationScale
from priorwise.tabular.estimator import Estimator, joined
from priorwise.tabular.own_likelihood import OwnLikelihood
from priorwise.tabular.quantities import Quantities
from priorwise.tabular.rows import Rows
from priorwise.tabular.task import Task


class Regressor(RegressorMixin, Estimator):
    __doc__ = f"Predicts a quantity from a raw table, with its uncertainty.\n\n{Estimator.__doc__}"

    def _read_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        try:
            target = y.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"y must hold numbers ({error}). For labels, use Classifier.") from None
        if not np.isfinite(target).all():
            raise DataError("y holds NaN or infinity. Drop those rows.")
        return target, {}

    def _task(self, rows: Rows, loss: Loss | None) -> Task:
        if loss is None or loss.likelihood is None or isinstance(loss.likelihood, LocationScale):
            return Quantities(rows, loss)
        if loss.likelihood.predicts_labels:
            raise ObjectiveError(f"{loss!r} is a loss for labels. Use Classifier.")
        return OwnLikelihood(rows, loss)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of a new observation, and if asked its sd, with noise and model uncertainty."""
        if not return_std:
            return joined(part.mean for part in self._in_chunks(X))
        return tuple(map(joined, zip(*((p.mean, p.std) for p in self._in_chunks(X)), strict=True)))

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the central interval that holds a new observation with this probability."""
        low, high = zip(*(part.interval(level) for part in self._in_chunks(X)), strict=True)
        return joined(low), joined(high)
