"""`priorwise predict`: one chunk of rows at a time, so that the table may be of any size."""

import gc
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from priorwise import tabular
from priorwise.cli.destinations import PREDICTION
from priorwise.cli.options import FileOptions, OutputOptions
from priorwise.errors import FileError
from priorwise.tables import writing
from priorwise.tables.cells import Cells, has_digits
from priorwise.tables.labelled import (
    count_novelties,
    input_positions,
    novelty_notes,
    unparsed_notes,
)
from priorwise.tables.names import locate
from priorwise.tables.reading import TableFile, select

_SECONDS_BETWEEN_LINES = 5


def predict_table(
    path: Path,
    data: Path,
    out: Path | None,
    keep: list[str] | None,
    reading: FileOptions,
    showing: OutputOptions,
) -> None:
    """Writes the table at `data` with the predictions of the model at `path` beside it."""
    model = tabular.load(path)
    gc.freeze()  # or every few thousand rows would set off a search through all that was imported
    table = reading.open(data, list(_formats(model)))
    most = writing.MOST_SHEET_ROWS
    if out and out.suffix.lower() == ".xlsx" and table.has_more_rows_than(most):
        raise FileError(f"A sheet holds {most:,} rows, and {data} has more. Write CSV or Parquet.")
    typed = writing.keeps_types(out) if out else showing.as_json
    predictions = _Predictions(model, table, keep, typed, showing)
    if out:
        writing.write_table(out, predictions)
        showing.progress(f"Wrote {predictions.rows:,} rows to {out}")
        if showing.as_json:
            print(
                json.dumps({"rows": predictions.rows, "out": str(out), "notes": predictions.notes})
            )
    elif showing.as_json:
        writing.write_json(sys.stdout, predictions)
    else:
        writing.write_text(sys.stdout, predictions)
    for note in predictions.notes:
        print(f"Note: {note}", file=sys.stderr)


def _formats(model: Any) -> dict[str, Any]:
    """How each column that some target's model uses was written."""
    return {name: s for each in model.by_target for name, s in each.schema_.formats.items()}


class _Predictions:
    """The table's chunks, with predictions beside them.

    With `typed`, the model's numbers and dates are copied as it read them, rather than as text.
    """

    def __init__(
        self,
        model: Any,
        table: TableFile,
        keep: list[str] | None,
        typed: bool,
        showing: OutputOptions,
    ) -> None:
        self._model, self._table, self._showing = model, table, showing
        self._positions: dict[str, int] = {}
        for each in model.by_target:
            self._positions |= input_positions(table, each.schema_)
        self._parser = table.parser(_formats(model), self._positions)
        self._kept = locate(keep, table.names, "to keep") if keep else range(len(table.names))
        quantities = [name for name, s in _formats(model).items() if s.kind != "text"]
        self._typed = quantities if typed and not table.is_typed else []
        self._novelties: Counter[tuple[str, str]] = Counter()
        for each in model.by_target:
            each.schema_ = each.schema_.without_formats()
        self.rows = 0

    @property
    def notes(self) -> list[str]:
        return [*self._table.notes, *unparsed_notes(self._parser), *novelty_notes(self._novelties)]

    def __iter__(self) -> Iterator[pd.DataFrame]:
        due = time.monotonic() + _SECONDS_BETWEEN_LINES
        for chunk in self._table.chunks():
            inputs = select(chunk, self._positions)
            x = self._parser.parse(inputs)
            self._novelties += count_novelties(self._model.schema_, x)
            if not self.rows:  # yes and no are numbers to the model, but not to the reader
                self._typed = [n for n in self._typed if has_digits(Cells.of(inputs[n]).text)]
            for name in self._typed:
                chunk.isetitem(self._positions[name], x[name])
            copied, answers = chunk.iloc[:, self._kept], self._answers(x)
            while answers.columns.isin(copied.columns).any():
                answers = answers.add_prefix("new_")
            yield pd.concat([copied, answers], axis=1)
            self.rows += len(chunk)
            if time.monotonic() > due:
                due = time.monotonic() + _SECONDS_BETWEEN_LINES
                self._showing.progress(f"Predicted {self.rows:,} rows")
        if self._table.ends_in_totals(chunk):
            self._table.notes.append(f"Line {chunk.index[-1]} seems to hold totals, but was kept.")

    def _answers(self, x: pd.DataFrame) -> pd.DataFrame:
        models = self._model.by_target
        parts = [self._answers_of(model, x) for model in models]
        if len(models) > 1:
            names = (model.target_name_ or place for place, model in enumerate(models, 1))
            parts = [part.add_suffix(f" [{name}]") for part, name in zip(parts, names, strict=True)]
        return pd.concat(parts, axis=1)

    def _answers_of(self, model: Any, x: pd.DataFrame) -> pd.DataFrame:
        if hasattr(model, "classes_"):
            classes, probs = model.classes_, model.predict_proba(x)
            answers = {PREDICTION: classes[probs.argmax(1)]}
            answers |= {f"probability_{c}": p for c, p in zip(classes, probs.T, strict=True)}
        else:
            prediction = model.predict_distribution(x)
            answers = {PREDICTION: prediction.mean, "std": prediction.std}
            answers["lower"], answers["upper"] = prediction.interval(self._showing.level)
            answers = {name: values.numpy() for name, values in answers.items()}
        return pd.DataFrame(answers, index=x.index)
