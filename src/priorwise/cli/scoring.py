"""The commands that score a model: `priorwise fit`, `sweep` and `evaluate`."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from priorwise import tabular
from priorwise.cli.findings import Findings, Scores
from priorwise.cli.options import FileOptions, FitOptions, OutputOptions
from priorwise.errors import DataError, DivergenceError, ObjectiveError
from priorwise.tables import Schema
from priorwise.tables.labelled import LabelledRows, for_fitting, for_scoring
from priorwise.tables.names import locate, name_key
from priorwise.tables.reading import TableFile

_MOST_FACTORS = 50

# What was found for one target, and its final model if one is wanted.
Result = tuple[Findings, Any]


class Holdout:
    """A training table, split so that models are scored on some rows before a final fit on all."""

    def __init__(
        self, table: TableFile, target: str, learning: FitOptions, showing: OutputOptions
    ) -> None:
        if not 0 <= learning.holdout <= 0.5:
            raise ObjectiveError(f"--holdout is a share from 0 to 0.5, not {learning.holdout:g}.")
        self._parameters, self._showing, self._seed = learning.parameters(), showing, learning.seed
        task: Any = learning.task.value if learning.task else learning.loss and "regression"
        data, said = _read(table, target, task, learning)
        schema = Schema.learn(data.x).with_formats(data.formats) if data.x.shape[1] else None
        if schema is None or not schema.used:
            raise DataError(
                f"{table.path} has no column to learn from: beside the target there are only ids, "
                "free text, constants or empty columns. Add columns, or give --category."
            )
        from priorwise.cli.splits import hold_out  # torch loads once the table is read
        from priorwise.tabular.dependence import Dependence

        plain = schema.without_formats()
        inputs = plain.encode(data.x)
        found = Dependence.find(data.x, plain, inputs, data.y.to_numpy(), *said)
        if found.group_column:
            schema = schema.with_groups(found.group_column, data.x)
        self._data, self._dependence = data, found
        # What the user says goes before what is found.
        split = replace(found, time=None) if learning.group and not learning.time else found
        has_classes = data.task == "classification"
        self._held, kind = hold_out(data.y, has_classes, split, learning.holdout, learning.seed)
        self._findings = Findings(table.path, data, showing.level)
        self._findings.columns = schema.describe().to_dict("records")
        self._findings.held_out, self._findings.held_out_kind = int(self._held.sum()), kind
        if kind == "random":
            self._note_copies(np.column_stack(inputs))
        elif not (learning.group or learning.time):
            name = found.time_column if kind == "future" else found.group_column
            cause = "follow each other in time" if kind == "future" else "come in groups"
            data.notes.append(
                f"The rows {cause}, {f'by {name!r}' if name else 'as near copies'}, and are held "
                "out accordingly. --group, --time or --independent changes that."
            )

    @property
    def task(self) -> str:
        return self._data.task

    def fit(self, factor: float | None, out: Path | None) -> Result:
        if factor is not None:
            _check_factors([factor])
        if self._held.any():
            self._findings.model = self._score("the model", self._parameters | {"factor": factor})
            self._score_baseline()
        elif out is None:
            raise ObjectiveError("With --holdout 0 there is nothing to score. Give --out too.")
        return self._finish(factor, out)

    def sweep(self, factors: list[float], out: Path | None) -> Result:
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
        return self._finish(findings.best_factor, out)

    def _note_copies(self, inputs: np.ndarray) -> None:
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
        found = self._dependence
        groups = found.group_column or (found.group is not None and found.group[rows])
        time = found.time_column or (found.time is not None and found.time[rows])
        return model.fit(self._data.x[rows], self._data.y[rows], groups=groups, time=time)

    def _score(self, name: str, parameters: dict[str, Any]) -> Scores:
        model, held = self._fitted(name, parameters, ~self._held), self._held
        return Scores(model, self._data.x[held], self._data.y[held], self._showing.level)

    def _score_baseline(self) -> None:
        linear = {"hidden": (), "loss": self._parameters.get("loss"), "random_state": self._seed}
        self._findings.baseline = self._score("the linear baseline", linear)

    def _finish(self, factor: float | None, out: Path | None) -> Result:
        findings, model = self._findings, None
        if out is None:
            findings.notes.append("No model was saved. --out saves one.")
        else:
            everything = np.ones_like(self._held)
            model = self._fitted(
                "the final model", self._parameters | {"factor": factor}, everything
            )
            model.schema_ = model.schema_.with_formats(self._data.formats)
            model.target_unit_ = self._data.formats[self._data.y.name].unit or ""
            findings.saved, findings.summary = out, model.summary()
        findings.weigh_columns(model or (findings.model and findings.model.estimator))
        return findings, model


def holdouts(
    data: Path,
    targets: list[str],
    reading: FileOptions,
    learning: FitOptions,
    showing: OutputOptions,
) -> list[Holdout]:
    """The table as split for each target. No target is an input for another."""
    targets = list({name_key(target): target for target in targets}.values())
    found = []
    for target in targets:
        table = reading.open(data, targets)
        locate(targets, table.names, "to take as the target")
        ignore = [*(learning.ignore or ()), *(other for other in targets if other != target)]
        found.append(Holdout(table, target, replace(learning, ignore=ignore), showing))
    if len({holdout.task for holdout in found}) > 1:
        raise DataError(
            "Some targets are quantities and others classes. Give --task, or fit them separately."
        )
    return found


def conclude(
    results: list[Result], out: Path | None, page: Path | None, showing: OutputOptions
) -> None:
    """Saves the targets' models as one, and shows what was found."""
    findings, models = map(list, zip(*results, strict=True))
    if out:
        first = models[0]
        (type(first)(**first.get_params()).holding(models) if models[1:] else first).save(out)
    _show(findings, showing, page)


def _read(
    table: TableFile, target: str, task: Any, learning: FitOptions
) -> tuple[LabelledRows, list[Any]]:
    """The rows, and what the options say of their groups and their time.

    An ignored column may still give those, though the model does not learn from it.
    """
    named = [name for name in (learning.group, learning.time) if name]
    ignore = {name_key(name): name for name in learning.ignore or ()}
    hidden = [name for name in named if ignore.pop(name_key(name), None)]
    categories = [*(learning.category or ()), *filter(None, [learning.group])]
    if name_key(target) in map(name_key, named):
        raise ObjectiveError(f"The target {target!r} cannot also be the --group or the --time.")
    data = for_fitting(table, target, task, list(ignore.values()), categories)
    values = {
        name: data.x.pop(data.x.columns[locate([name], list(data.x), "to ignore")[0]])
        for name in dict.fromkeys(hidden)
    }
    otherwise = False if learning.independent else None
    return data, [values.get(n, n) if n else otherwise for n in (learning.group, learning.time)]


def evaluate_model(
    path: Path,
    data: Path,
    targets: list[str] | None,
    page: Path | None,
    reading: FileOptions,
    showing: OutputOptions,
) -> None:
    """Scores the model at `path` on the table at `data`."""
    models = tabular.load(path).by_target
    if targets and len(targets) != len(models):
        raise DataError(f"{path} has {len(models)} target(s). Give one --target for each, or none.")
    names, found = targets or [model.target_name_ for model in models], []
    if None in names:
        raise DataError(f"{path} was fitted on a target without a name. Give --target.")
    for model, target in zip(models, names, strict=True):
        table = reading.open(data, [target, *model.schema_.formats])
        classes = list(getattr(model, "classes_", ()))
        rows = for_scoring(table, target, model.schema_, classes, model.target_unit_)
        model.schema_ = model.schema_.without_formats()
        showing.progress(f"Scoring {len(rows.y):,} rows")
        scores = Scores(model, rows.x, rows.y, showing.level)
        found.append(Findings(data, rows, showing.level, model=scores, summary=model.summary()))
    _show(found, showing, page)


def _show(targets: list[Findings], showing: OutputOptions, page: Path | None) -> None:
    if showing.as_json:
        data = [findings.to_data() for findings in targets]
        print(json.dumps(data if data[1:] else data[0], indent=2))
    else:
        print(*targets, sep="\n\n")
    if page:
        from priorwise.cli.page import write_page  # which loads matplotlib

        write_page(page, targets)


def _check_factors(factors: list[float]) -> None:
    if not 1 <= len(factors) <= _MOST_FACTORS:
        raise ObjectiveError(f"Give 1 to {_MOST_FACTORS} factors, not {len(factors):,}.")
    if wrong := [factor for factor in factors if not 0 <= factor < math.inf]:
        raise ObjectiveError(f"A factor is a finite number, 0 or more, not {wrong[0]:g}.")
