"""What `fit`, `sweep` and `evaluate` found, as JSON and as sections of text or of a page."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from priorwise.tables.labelled import LabelledRows

_CHUNK_ROWS = 8_192
_MOST_IMPORTANCES = 15
_LEVELS = (0.5, 0.8, 0.9, 0.95)
_CONFIDENCE_EDGES = (0.0, 0.5, 0.7, 0.9, 0.99, 1.0)
_HELD_OUT = {"random": "chosen at random", "groups": "of unseen groups", "future": "the latest"}
_SCORE_NAMES = {
    "nll": "NLL",
    "nll_error": "its standard error",
    "rmse": "RMSE",
    "coverage": "{level} interval covers",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
}


class Scores:
    """How well a fitted estimator predicts rows whose targets are known.

    `metrics` are the prediction's, and `calibration` sets what it promised beside what happened.
    """

    def __init__(self, model: Any, x: pd.DataFrame, y: pd.Series, level: float) -> None:
        from priorwise.posterior.metrics import summarise  # torch loads once the table is read

        self.estimator, self._x, self._y = model, x, y.to_numpy()
        self.classes = hasattr(model, "classes_")
        if self.classes:
            self._y = pd.Index(model.classes_).get_indexer(y)
        levels = [level] if self.classes else sorted({*_LEVELS, level})
        parts: dict[float, list] = {each: [] for each in levels}
        for start in range(0, len(y), _CHUNK_ROWS):
            prediction, truth = self._rows(slice(start, start + _CHUNK_ROWS))
            for each, scores in parts.items():
                scores.append(prediction.scores(truth, each))
        self.metrics = summarise(parts[level])
        rows = {key: np.concatenate([p[key] for p in parts[level]]) for key in parts[level][0]}
        self.metrics["nll_error"] = float(rows["log_prob"].std() / math.sqrt(len(y)))
        if self.classes:
            self.calibration = _by_confidence(rows["confidence"], rows["correct"])
        else:
            self.calibration = [
                {"promised": each, "observed": summarise(scores)["coverage"], "rows": len(y)}
                for each, scores in parts.items()
            ]

    def sample(self, most: int) -> tuple[Any, np.ndarray]:
        """The prediction and the targets of at most so many rows, for a plot."""
        return self._rows(np.random.default_rng(0).permutation(len(self._y))[:most])

    def _rows(self, rows: Any) -> tuple[Any, np.ndarray]:
        return self.estimator.predict_distribution(self._x.iloc[rows]), self._y[rows].copy()


def _by_confidence(confidence: np.ndarray, correct: np.ndarray) -> list[dict[str, float]]:
    """The mean confidence and the accuracy in each bin of confidence that has rows."""
    bins = np.digitize(confidence, _CONFIDENCE_EDGES[1:-1])
    return [
        {
            "promised": float(confidence[bins == place].mean()),
            "observed": float(correct[bins == place].mean()),
            "rows": int((bins == place).sum()),
        }
        for place in np.unique(bins)
    ]


@dataclass(frozen=True)
class Section:
    """A table of text under a title. Its columns of figures, by place, are aligned right."""

    title: str
    header: list[str]
    rows: list[list[str]]
    figures: range

    def __str__(self) -> str:
        rows = [[_printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        specs = [f"{'>' if i in self.figures else '<'}{width}" for i, width in enumerate(widths)]
        lines = ("  " + "  ".join(map(format, row, specs)).rstrip() for row in rows)
        return "\n".join([self.title, *lines])


@dataclass
class Findings:
    """What one command found. It fills in the fields that it has, and `str` shows those."""

    path: Path
    data: LabelledRows
    level: float
    columns: list[dict[str, Any]] = field(default_factory=list)
    held_out: int | None = None
    held_out_kind: str | None = None
    model: Scores | None = None
    baseline: Scores | None = None
    sweep: list[dict[str, float]] = field(default_factory=list)
    best_factor: float | None = None
    importances: list[dict[str, Any]] = field(default_factory=list)
    summary: str = ""
    saved: Path | None = None

    @property
    def notes(self) -> list[str]:
        return self.data.notes

    @property
    def headline(self) -> str:
        y = self.data.y
        kind = f"{y.nunique()} classes" if self.data.task == "classification" else "regression"
        return f"{self.path.name}: {len(y):,} rows, target {y.name!r} ({kind})"

    def weigh_columns(self, model: Any) -> None:
        """Takes the columns' importances, if the model has them, the greatest first."""
        if hasattr(model, "feature_importances_"):
            shares, errors = model.feature_importances_, model.feature_importances_std_
            self.importances = [
                {"column": model.schema_.columns[i].name, "share": shares[i], "error": errors[i]}
                for i in np.argsort(-shares, kind="stable")
                if model.schema_.columns[i].role != "ignored"
            ]

    def to_data(self) -> dict[str, Any]:
        found = {
            "target": self.data.y.name,
            "task": self.data.task,
            "rows": len(self.data.y),
            "rows_without_target": self.data.unlabelled,
            "columns": self.columns or None,
            "held_out_rows": self.held_out,
            "held_out": self.held_out_kind if self.held_out else None,
            "level": self.level,
            "scores": self.model and self.model.metrics,
            "baseline": self.baseline and self.baseline.metrics,
            "calibration": self.model and self.model.calibration,
            "importances": self.importances or None,
            "sweep": self.sweep or None,
            "best_factor": self.best_factor,
            "summary": self.summary or None,
            "model": self.saved and str(self.saved),
            "notes": self.notes,
        }
        found = {name: value for name, value in found.items() if value is not None}
        return _finite(found)

    def __str__(self) -> str:
        parts = ["\n".join([self.headline, *(f"Note: {note}" for note in self.notes)])]
        parts += [str(section) for section in (*self.column_sections(), *self.score_sections())]
        if self.saved:
            parts.append(f"Saved {self.saved}, fitted on all the rows.\n{self.summary}")
        return "\n\n".join(parts)

    def column_sections(self) -> list[Section]:
        header = ["column", "read as", "missing", ""]
        rows = [[c["column"], c["read_as"], f"{c['missing']:,}", c["note"]] for c in self.columns]
        sections = [Section("Columns", header, rows, range(2, 3))] if rows else []
        if self.importances:
            rows = [
                [each["column"], f"{each['share']:.1%}", f"{each['error']:.1%}"]
                for each in self.importances[:_MOST_IMPORTANCES]
            ]
            header = ["column", "importance", "its standard error"]
            sections.append(Section("What matters most", header, rows, range(1, 3)))
        return sections

    def score_sections(self) -> list[Section]:
        if self.model is None:
            return []
        compared = {"model": self.model.metrics}
        if self.sweep:
            marks = {self.best_factor: " (best)"}
            compared = {
                f"factor {s['factor']:g}{marks.get(s['factor'], '')}": s for s in self.sweep
            }
        if self.baseline:
            compared["linear baseline"] = self.baseline.metrics
        keys = [key for key in _SCORE_NAMES if key in self.model.metrics]
        header = ["", *(_SCORE_NAMES[key].format(level=f"{100 * self.level:g}%") for key in keys)]
        rows = [[name, *(_figure(key, s) for key in keys)] for name, s in compared.items()]
        title = "Scores"
        if self.held_out and self.held_out_kind:
            title += f" on {self.held_out:,} held-out rows, {_HELD_OUT[self.held_out_kind]}"
        return [Section(title, header, rows, range(1, len(header))), self._calibration(self.model)]

    def _calibration(self, model: Scores) -> Section:
        rows = [
            [f"{row['promised']:.1%}", f"{row['observed']:.1%}", f"{row['rows']:,}"]
            for row in model.calibration
        ]
        header = ["confidence", "accuracy"] if model.classes else ["interval", "covers"]
        title = "Calibration at the best factor" if self.sweep else "Calibration"
        return Section(title, [*header, "rows"], rows, range(3))


def _figure(key: str, scores: dict[str, float]) -> str:
    if key not in scores:
        return "-"
    return format(
        scores[key], {"coverage": ".1%", "accuracy": ".1%", "rmse": ".4g"}.get(key, ".3f")
    )


def _printable(text: str) -> str:
    """The text with its control characters escaped, since they must not reach the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _finite(value: Any) -> Any:
    """The data with None for each NaN or infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
