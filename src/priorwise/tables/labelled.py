"""A file's rows as inputs and a target, for fitting and for scoring."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables.cells import Cells, matches
from priorwise.tables.files.table import Table, select
from priorwise.tables.labels import MOST_CLASSES, common_labels, label_codes
from priorwise.tables.names import listed, locate
from priorwise.tables.parsing import Parser, Spelling, check_unit
from priorwise.tables.schema import Schema

Task = Literal["regression", "classification"]
LEAST_ROWS = 10
_FEW_VALUES = 10
_UNSEEN = "of a category that was rare or unseen in training"
_NEW_GAP = "missing, though none was in training"


@dataclass(frozen=True)
class Labelled:
    """The rows that have a target. `y` holds floats, or the labels of classes."""

    x: pd.DataFrame
    y: pd.Series
    task: Task
    unlabelled: int
    spellings: dict[str, Spelling]
    notes: list[str]


def for_fitting(
    table: Table,
    target: str,
    task: Task | None = None,
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
) -> Labelled:
    names = table.names
    (place,) = locate([target], names, "to take as the target")
    ignored = set(locate(ignore, names, "to ignore")) - {place}
    declared = {names[i] for i in locate(categories, names, "to read as categories")}
    kept = [name for i, name in enumerate(names) if i not in ignored]
    frame = select(table.read(), dict(zip(kept, locate(kept, names, ""), strict=True)))
    target, notes = names[place], table.notes
    if target in declared:
        task = task or "classification"
    as_text = declared | {target} if task == "classification" else declared
    frame = frame.astype(dict.fromkeys(as_text, "category"))
    if target not in as_text and frame[target].dtype == "category":
        frame[target] = frame[target].astype(object)
    parser = replace(table.parser({}), target=target)
    x = parser.parse(frame)
    y, spelling = x.pop(target), parser.spellings[target]
    if spelling.kind == "date" or task == "regression":
        _check_numbers(y, spelling, "Choose another --target, or give --task classification")
    task = task or _choose_task(y, spelling, notes)
    if task == "classification":
        y = _as_classes(frame[target].where(y.notna()))
    if spelling.strays:
        notes.append(f"The target {target!r}: {spelling.describe_strays()}.")
    data = _with_targets(x, y, task, parser, notes)
    _check_learnable(data)
    return data


def for_scoring(
    table: Table, target: str, schema: Schema, classes: Sequence, unit: str | None
) -> Labelled:
    """`unit` is that of the target in training, if it is known."""
    (place,) = locate([target], table.names, "to score against")
    target, places = table.names[place], input_places(table, schema, target=place)
    if place in places.values():
        raise DataError(f"{target!r} is also an input of the model. Give another --target.")
    written = Spelling("text") if classes else Spelling("number", unit=unit) if unit else None
    parser = table.parser(schema.spellings | ({target: written} if written else {}))
    parser.target = target
    parser.missing += tuple({word for s in schema.spellings.values() for word in s.missing})
    x = parser.parse(select(table.read(), places | {target: place}))
    y = x.pop(target)
    notes = [*table.notes, *stray_notes(parser), *novelty_notes(count_novelties(schema, x))]
    if not classes:
        _check_numbers(y, parser.spellings[target], "Correct it, or give another --target")
        if unit is not None and y.notna().any():
            check_unit(target, unit, parser.spellings[target].unit or "")
        return _with_targets(x, y, "regression", parser, notes)
    cells = Cells.of(y)
    codes = label_codes(cells, [str(label) for label in classes])
    unknown = cells.by_row(codes < 0, False)
    if unknown.any():
        found = f"classes that the model never saw ({listed(list(cells.text[codes < 0]))})"
        if (codes < 0).all():
            known = listed([str(label) for label in classes])
            raise DataError(f"{target!r} holds only {found}. Write them as in training: {known}.")
        notes.append(f"{unknown.sum():,} rows have {found}, and are not scored.")
    labels = np.array([*classes, None], object)[cells.by_row(codes, -1)]
    y = pd.Series(labels, y.index, name=target, dtype=object)
    return _with_targets(x[~unknown], y[~unknown], "classification", parser, notes)


def input_places(table: Table, schema: Schema, target: int | None = None) -> dict[str, int]:
    """Where the file has each input. A model that was fitted on an array takes them in order."""
    names = list(schema.spellings)
    if schema.named or schema.is_labelled_as(table.names):
        places = locate(names, table.names, "that the model was fitted with")
        return dict(zip(names, places, strict=True))
    inputs = [place for place in range(len(table.names)) if place != target]
    if len(inputs) != len(schema.columns):
        raise DataError(
            f"The model was fitted on {len(schema.columns)} columns without names, but "
            f"{table.path} has {len(inputs)}. Give those columns alone, in order."
        )
    return {column.name: place for column, place in zip(schema.columns, inputs, strict=True)}


def stray_notes(parser: Parser) -> list[str]:
    spellings = parser.spellings.items()
    return [f"Column {name!r}: {s.describe_strays()}." for name, s in spellings if s.strays]


def count_novelties(schema: Schema, x: pd.DataFrame) -> Counter[tuple[str, str]]:
    """By column and kind, the cells that training did not prepare the model for."""
    counts: Counter[tuple[str, str]] = Counter()
    for column in schema.used:
        gaps = x[column.name].isna().to_numpy()
        if column.role == "category" and column.parts:
            codes = column.codes(x[column.name])
            counts[column.name, _UNSEEN] = int((codes < 0).sum())
            gaps = codes == len(column.parts)
        if not column.missing:
            counts[column.name, _NEW_GAP] = int(gaps.sum())
    return counts


def novelty_notes(counts: Counter[tuple[str, str]]) -> list[str]:
    return [f"Column {name!r}: {count:,} {kind}." for (name, kind), count in (+counts).items()]


def _choose_task(y: pd.Series, spelling: Spelling, notes: list[str]) -> Task:
    counts = y.value_counts()
    if spelling.kind == "text" or len(counts) <= 2:
        return "classification"
    values = np.sort(counts.index)
    if len(values) > _FEW_VALUES or (values % 1).any():
        return "regression"
    numbered = values[0] in (0, 1) and (np.diff(values) == 1).all() and counts.min() >= 5
    taken, other = ("classes", "regression") if numbered else ("quantities", "classification")
    notes.append(
        f"The target holds the whole numbers {values[0]:g} to {values[-1]:g}, which were taken as "
        f"{taken}. --task {other} changes that."
    )
    return "classification" if numbered else "regression"


def _check_numbers(y: pd.Series, spelling: Spelling, remedy: str) -> None:
    if spelling.kind != "number":
        text = Cells.of(y).text
        words = listed(list(text[~matches(text, r"[-+]?[\d.,]+")]) or list(text), 3)
        raise DataError(f"The target {y.name!r} holds {words}, not numbers. {remedy}.")


def _as_classes(column: pd.Series) -> pd.Series:
    cells = Cells.of(column)
    labels = list(common_labels(cells).index)
    codes = cells.by_row(label_codes(cells, labels), -1)
    rows = np.array([*labels, None], object)[codes]
    return pd.Series(rows, column.index, name=column.name, dtype=object)


def _with_targets(
    x: pd.DataFrame, y: pd.Series, task: Task, parser: Parser, notes: list[str]
) -> Labelled:
    present = y.notna()
    if not present.any():
        raise DataError(f"The target {y.name!r} is empty in every row. Give rows that have one.")
    if unlabelled := int((~present).sum()):
        rows = "row has no target and is" if unlabelled == 1 else "rows have no target and are"
        notes.append(
            f"{unlabelled:,} {rows} left out (the first: {parser.place(present.idxmin())})."
        )
    return Labelled(
        x[present], y[present].infer_objects(), task, unlabelled, parser.spellings, notes
    )


def _check_learnable(data: Labelled) -> None:
    name, rows, values = data.y.name, len(data.y), data.y.nunique()
    if rows < LEAST_ROWS:
        raise DataError(f"Only {rows} rows have a target, and a fit needs {LEAST_ROWS}. Add rows.")
    if values == 1:
        gaps = f" In {data.unlabelled:,} more rows it is empty, or a word for missing such as NA."
        raise DataError(
            f"The target {name!r} has a single class or value, {str(data.y.iloc[0])!r}, so there "
            f"is nothing to learn.{gaps * bool(data.unlabelled)} Give rows with other values too."
        )
    if data.task == "classification" and values > min(MOST_CLASSES, rows / 2):
        raise DataError(
            f"The target {name!r} has {values:,} different values in {rows:,} rows, such as "
            f"{listed(list(data.y[:3]))}: too many for classes (the limit is half the rows, and "
            f"{MOST_CLASSES:,}). If they are numbers, correct the other cells or name them with "
            "--missing."
        )
