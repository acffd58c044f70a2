"""How well a fitted estimator predicts rows whose targets are known."""

import math
from typing import Any

import numpy as np
import pandas as pd

from priorwise.posterior.metrics import summarise

_CHUNK_ROWS = 8_192
_LEVELS = (0.5, 0.8, 0.9, 0.95)
_CONFIDENCE_EDGES = (0.0, 0.5, 0.7, 0.9, 0.99, 1.0)


class Scored:
    """`scores` are the prediction's metrics, and `calibration` sets promises beside outcomes."""

    def __init__(self, model: Any, x: pd.DataFrame, y: pd.Series, level: float) -> None:
        self._model, self._x, self._y = model, x, y.to_numpy()
        self.classes = hasattr(model, "classes_")
        if self.classes:
            self._y = pd.Index(model.classes_).get_indexer(y)
        levels = [level] if self.classes else sorted({*_LEVELS, level})
        parts: dict[float, list] = {each: [] for each in levels}
        for start in range(0, len(y), _CHUNK_ROWS):
            prediction, truth = self._rows(slice(start, start + _CHUNK_ROWS))
            for each, own in parts.items():
                own.append(prediction.scores(truth, each))
        self.scores = summarise(parts[level])
        rows = {key: np.concatenate([p[key] for p in parts[level]]) for key in parts[level][0]}
        self.scores["nll_error"] = float(rows["log_prob"].std() / math.sqrt(len(y)))
        if self.classes:
            self.calibration = _by_confidence(rows["confidence"], rows["correct"])
        else:
            self.calibration = [
                {"promised": each, "observed": summarise(own)["coverage"], "rows": len(y)}
                for each, own in parts.items()
            ]

    def sample(self, most: int) -> tuple[Any, np.ndarray]:
        """The prediction and the targets of at most so many rows, for a plot."""
        return self._rows(np.random.default_rng(0).permutation(len(self._y))[:most])

    def _rows(self, rows: Any) -> tuple[Any, np.ndarray]:
        return self._model.predict_distribution(self._x.iloc[rows]), self._y[rows].copy()


def _by_confidence(confidence: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    bins = np.digitize(confidence, _CONFIDENCE_EDGES[1:-1])
    return [
        {
            "promised": float(confidence[bins == place].mean()),
            "observed": float(correct[bins == place].mean()),
            "rows": int((bins == place).sum()),
        }
        for place in np.unique(bins)
    ]
