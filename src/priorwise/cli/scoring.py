"""The commands that score a model: `priorwise fit`, `sweep` and `evaluate`."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from priorwise import tabular
from priorwise.cli.findings import Findings, Scores
from priorwise.cli.options import FileOptions, FitOptions, OutputOptions
from priorwise.errors import DataError, DivergenceError, ObjectiveError
from priorwise.tables import Schema
from priorwise.tables.labelled import for_fitting, for_scoring
from priorwise.tables.reading import TableFile

_MOST_HELD_OUT = 20_000
_MOST_FACTORS = 50


class Holdout:
    """A training table, split so that models are scored on some rows before a final fit on all."""

    def __init__(
        self, table: TableFile, target: str, learning: FitOptions, showing: OutputOptions
    ) -> None:
        if not 0 <= learning.holdout <= 0.5:
            raise ObjectiveError(f"--holdout is a share from 0 to 0.5, not {learning.holdout:g}.")
        self._parameters, self._showing, self._seed = learning.parameters(), showing, learning.seed
        task: Any = learning.task.value if learning.task else learning.loss and "regression"
        data = for_fitting(table, target, task, learning.ignore or (), learning.category or ())
        schema = Schema.learn(data.x).with_formats(data.formats) if data.x.shape[1] else None
        if schema is None or not schema.used:
            raise DataError(
                f"{table.path} has no column to learn from: beside the target there are only ids, "
                "free text, constants or empty columns. Add columns, or give --category."
            )
        self._data = data
        self._held = self._hold_out(learning.holdout)
        self._findings = Findings(table.path, data, showing.level)
        self._findings.columns = schema.describe().to_dict("records")
        self._findings.held_out = int(self._held.sum())
        self._note_copies(schema)

    def fit(self, factor: float | None, out: Path | None, page: Path | None) -> None:
        if factor is not None:
            _check_factors([factor])
        if self._held.any():
            self._findings.model = self._score("the model", self._parameters | {"factor": factor})
            self._score_baseline()
        elif out is None:
            raise ObjectiveError("With --holdout 0 there is nothing to score. Give --out too.")
        self._finish(factor, out, page)

    def sweep(self, factors: list[float], out: Path | None, page: Path | None) -> None:
        _check_factors(factors)
        if not self._held.any():
            raise ObjectiveError("A sweep compares held-out rows. Give a --holdout above 0.")
        findings, best = self._findings, math.inf
        for factor in sorted(set(factors)):
            try:
                scored = self._score(f"factor {factor:g}", self._parameters | {"factor": factor})
            except DivergenceError:
                findings.sweep.append({"factor": factor})
                findings.notes.append(f"Training diverged at factor {factor:g}.")
                continue
            findings.sweep.append({"factor": factor} | scored.metrics)
            if (score := scored.metrics["nll"]) < best:
                best, findings.model, findings.best_factor = score, scored, factor
        if findings.best_factor is None:
            raise DivergenceError("No factor gave a finite score. Try other --factors.")
        findings.notes.append(
            "The best factor was chosen on these rows, so its scores may flatter."
        )
        self._score_baseline()
        self._finish(findings.best_factor, out, page)

    def _hold_out(self, share: float) -> np.ndarray:
        """A mask of rows, evenly spaced in the target's order. Each class keeps one to train on."""
        y = self._data.y
        count, held = min(math.ceil(share * len(y)), _MOST_HELD_OUT), np.zeros(len(y), bool)
        generator = np.random.default_rng(self._seed)
        order = generator.permutation(len(y))
        order = order[np.argsort(y.to_numpy()[order], kind="stable")]
        if self._data.task == "classification":
            order = order[y.iloc[order].duplicated().to_numpy()]
        if count:
            places = (np.arange(count) + generator.random()) * len(order) / count
            held[order[places.astype(int)]] = True
        return held

    def _note_copies(self, schema: Schema) -> None:
        inputs = np.column_stack(schema.without_formats().encode(self._data.x))
        cells = pd.DataFrame(inputs).assign(target=self._data.y.to_numpy())
        rows = pd.util.hash_pandas_object(cells, index=False)
        copies = rows[self._held].isin(rows[~self._held]).sum()
        if copies > 0.05 * self._held.sum():
            self._findings.notes.append(
                f"{copies:,} of the held-out rows have a copy among the training rows. If new "
                "rows will not, the scores flatter."
            )

    def _fitted(self, name: str, parameters: dict[str, Any], rows: np.ndarray) -> Any:
        self._showing.progress(f"Fitting {name} on {rows.sum():,} rows")
        kind = tabular.Regressor if self._data.task == "regression" else tabular.Classifier
        model = kind(**parameters, progress=not self._showing.quiet)
        return model.fit(self._data.x[rows], self._data.y[rows])

    def _score(self, name: str, parameters: dict[str, Any]) -> Scores:
        model, held = self._fitted(name, parameters, ~self._held), self._held
        return Scores(model, self._data.x[held], self._data.y[held], self._showing.level)

    def _score_baseline(self) -> None:
        linear = {"hidden": (), "loss": self._parameters.get("loss"), "random_state": self._seed}
        self._findings.baseline = self._score("the linear baseline", linear)

    def _finish(self, factor: float | None, out: Path | None, page: Path | None) -> None:
        if out is None:
            self._findings.notes.append("No model was saved. --out saves one.")
        else:
            everything = np.ones_like(self._held)
            model = self._fitted(
                "the final model", self._parameters | {"factor": factor}, everything
            )
            model.schema_ = model.schema_.with_formats(self._data.formats)
            model.target_unit_ = self._data.formats[self._data.y.name].unit or ""
            model.save(out)
            self._findings.saved, self._findings.summary = out, model.summary()
        _show(self._findings, self._showing, page)


def evaluate_model(
    path: Path,
    data: Path,
    target: str | None,
    page: Path | None,
    reading: FileOptions,
    showing: OutputOptions,
) -> None:
    """Scores the model at `path` on the table at `data`."""
    model = tabular.load(path)
    target = target or model.target_name_
    if target is None:
        raise DataError(f"{path} was fitted on a target without a name. Give --target.")
    table = reading.open(data, [target, *model.schema_.formats])
    classes = list(getattr(model, "classes_", ()))
    rows = for_scoring(table, target, model.schema_, classes, model.target_unit_)
    model.schema_ = model.schema_.without_formats()
    showing.progress(f"Scoring {len(rows.y):,} rows")
    findings = Findings(data, rows, showing.level)
    findings.model, findings.summary = Scores(model, rows.x, rows.y, showing.level), model.summary()
    _show(findings, showing, page)


def _show(findings: Findings, showing: OutputOptions, page: Path | None) -> None:
    print(findings.to_json() if showing.as_json else findings)
    if page:
        from priorwise.cli.page import write_page  # which loads matplotlib

        write_page(page, findings)


def _check_factors(factors: list[float]) -> None:
    if not 1 <= len(factors) <= _MOST_FACTORS:
        raise ObjectiveError(f"Give 1 to {_MOST_FACTORS} factors, not {len(factors):,}.")
    if wrong := [factor for factor in factors if not 0 <= factor < math.inf]:
        raise ObjectiveError(f"A factor is a finite number, 0 or more, not {wrong[0]:g}.")
