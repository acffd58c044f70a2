"""What `fit`, `sweep` and `evaluate` found, as JSON and as sections of text or of a page."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from priorwise.tables.labelled import Labelled

if TYPE_CHECKING:
    from priorwise.cli.tables.scores import Scored

_SCORE_NAMES = {
    "nll": "NLL",
    "nll_error": "its standard error",
    "rmse": "RMSE",
    "coverage": "{level} interval covers",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
}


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
    path: Path
    data: Labelled
    level: float
    columns: list[dict[str, Any]] = field(default_factory=list)
    held_out: int | None = None
    model: "Scored | None" = None
    baseline: "Scored | None" = None
    sweep: list[dict[str, float]] = field(default_factory=list)
    best_factor: float | None = None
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

    def show(self, as_json: bool, page: Path | None) -> None:
        print(json.dumps(_finite(self.to_dict()), indent=2) if as_json else self)
        if page:
            from priorwise.cli.tables.page import write_page

            write_page(page, self)

    def to_dict(self) -> dict[str, Any]:
        found = {
            "target": self.data.y.name,
            "task": self.data.task,
            "rows": len(self.data.y),
            "rows_without_target": self.data.unlabelled,
            "columns": self.columns or None,
            "held_out_rows": self.held_out,
            "level": self.level,
            "scores": self.model and self.model.scores,
            "baseline": self.baseline and self.baseline.scores,
            "calibration": self.model and self.model.calibration,
            "sweep": self.sweep or None,
            "best_factor": self.best_factor,
            "summary": self.summary or None,
            "model": self.saved and str(self.saved),
            "notes": self.notes,
        }
        return {name: value for name, value in found.items() if value is not None}

    def __str__(self) -> str:
        parts = ["\n".join([self.headline, *(f"Note: {note}" for note in self.notes)])]
        parts += [str(section) for section in (*self.column_sections(), *self.score_sections())]
        if self.saved:
            parts.append(f"Saved {self.saved}, fitted on all the rows.\n{self.summary}")
        return "\n\n".join(parts)

    def column_sections(self) -> list[Section]:
        header = ["column", "read as", "missing", ""]
        rows = [[c["column"], c["read_as"], f"{c['missing']:,}", c["note"]] for c in self.columns]
        return [Section("Columns", header, rows, range(2, 3))] if rows else []

    def score_sections(self) -> list[Section]:
        if self.model is None:
            return []
        compared = {"model": self.model.scores}
        if self.sweep:
            marks = {self.best_factor: " (best)"}
            compared = {
                f"factor {s['factor']:g}{marks.get(s['factor'], '')}": s for s in self.sweep
            }
        if self.baseline:
            compared["linear baseline"] = self.baseline.scores
        keys = [key for key in _SCORE_NAMES if key in self.model.scores]
        header = ["", *(_SCORE_NAMES[key].format(level=f"{100 * self.level:g}%") for key in keys)]
        rows = [[name, *(_figure(key, s) for key in keys)] for name, s in compared.items()]
        title = f"Scores on {self.held_out:,} held-out rows" if self.held_out else "Scores"
        return [Section(title, header, rows, range(1, len(header))), self._calibration(self.model)]

    def _calibration(self, model: "Scored") -> Section:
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
    """A cell's control characters must not reach the terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
