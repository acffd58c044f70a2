"""The scikit-learn estimator for labels."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin

from priorwise.errors import DataError, ObjectiveError
from priorwise.objective.losses import Bernoulli, Loss
from priorwise.tables.labels import MOST_CLASSES
from priorwise.tabular.estimator import Estimator, joined
from priorwise.tabular.labels import Labels
from priorwise.tabular.rows import Rows
from priorwise.tabular.task import Task


class Classifier(ClassifierMixin, Estimator):
    __doc__ = f"Predicts a label from a raw table, with its probability.\n\n{Estimator.__doc__}"

    classes_: np.ndarray

    def _read_target(self, y: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        if y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all():
            raise DataError("Unknown label type: y is continuous or infinite. Use Regressor.")
        # Booleans and numbers that pandas holds as objects get their own type back.
        y = pd.Series(y).infer_objects().to_numpy() if y.dtype == object else y
        try:
            classes, codes = np.unique(y, return_inverse=True)
        except TypeError:
            raise DataError("y mixes kinds of label. Make them all text: y.astype(str).") from None
        if len(classes) == 1:
            raise DataError(
                f"y has only one class, {classes.tolist()[0]!r}. Give rows of two or more."
            )
        if len(classes) > MOST_CLASSES:
            raise DataError(
                f"y has {len(classes):,} classes, and the limit is {MOST_CLASSES:,}. Merge the "
                "rare ones, or use Regressor if y is a quantity."
            )
        return codes, {"classes_": classes}

    def _task(self, rows: Rows, loss: Loss | None) -> Task:
        likelihood = None if loss is None else loss.likelihood
        if likelihood and (isinstance(likelihood, Bernoulli) or not likelihood.predicts_labels):
            raise ObjectiveError(
                f"A Classifier has one logit for each class, which {loss!r} does not take. Use "
                "pw.losses.Categorical(), a robust loss around it, or a function of the logits."
            )
        return Labels(rows, loss)

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        return joined(part.probs for part in self._in_chunks(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest of `classes_` for each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]
