"""A file's rows as inputs and a target, for fitting and for scoring, with notes for the user."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from priorwise.errors import DataError
from priorwise.tables.cells import MOST_CLASSES, Cells, label_codes, label_counts, matches
from priorwise.tables.names import listed, locate
from priorwise.tables.parser import ColumnFormat, TableParser, check_unit
from priorwise.tables.reading import TableFile, select
from priorwise.tables.schema import Schema
from priorwise.tables.sentinels import sentinel

TaskKind = Literal["regression", "classification"]
LEAST_ROWS = 10
_FEW_VALUES = 10
_UNSEEN = "of a category that was rare or unseen in training"
_NEW_GAP = "missing, though none was in training"


@dataclass(frozen=True)
class LabelledRows:
    """The parsed rows that have a target.

    `y` holds floats, or the labels of classes. `unlabelled` counts the rows that were left out.
    """

    x: pd.DataFrame
    y: pd.Series
    task: TaskKind
    unlabelled: int
    formats: dict[str, ColumnFormat]
    notes: list[str]


def for_fitting(
    table: TableFile,
    target: str,
    task: TaskKind | None = None,
    ignore: Sequence[str] = (),
    categories: Sequence[str] = (),
) -> LabelledRows:
    """Reads a training file. Unless the `task` is given, the target's values decide it."""
    names, notes = table.names, table.notes
    (position,) = locate([target], names, "to take as the target")
    target = names[position]
    ignored = set(locate(ignore, names, "to ignore")) - {position}
    as_text = {names[i] for i in locate(categories, names, "to read as categories")}
    kept = [name for i, name in enumerate(names) if i not in ignored]
    frame = select(table.read(), dict(zip(kept, locate(kept, names, ""), strict=True)))
    if target in as_text:
        task = task or "classification"
    elif task == "classification":
        as_text.add(target)
    frame = frame.astype(dict.fromkeys(as_text, "category"))
    if target not in as_text and frame[target].dtype == "category":
        frame[target] = frame[target].astype(object)

    parser = table.parser({})
    parser.target = target
    x = parser.parse(frame)
    y, written = x.pop(target), parser.formats[target]
    if written.kind == "date" or task == "regression":
        _check_numbers(y, written, "Choose another --target, or give --task classification")
    task = task or _choose_task(y, written, notes)
    if task == "classification":
        y = _as_classes(frame[target].where(y.notna()))
    if written.unparsed:
        notes.append(f"The target {target!r}: {written.describe_unparsed()}.")
    rows = _with_targets(x, y, task, parser, notes)
    _check_learnable(rows)
    return rows


def for_scoring(
    table: TableFile, target: str, schema: Schema, classes: Sequence, unit: str | None
) -> LabelledRows:
    """Reads a test file as the training file was read.

    `classes` is empty for regression. `unit` is that of the target in training, if it is known.
    """
    (position,) = locate([target], table.names, "to score against")
    target, positions = table.names[position], input_positions(table, schema, target=position)
    if position in positions.values():
        raise DataError(f"{target!r} is also an input of the model. Give another --target.")
    expected = schema.formats
    if classes:
        expected[target] = ColumnFormat("text")
    elif unit:
        expected[target] = ColumnFormat("number", unit=unit)
    parser = table.parser(expected)
    parser.target = target
    parser.missing += tuple({word for column in schema.used for word in column.format.missing})
    x = parser.parse(select(table.read(), positions | {target: position}))
    y = x.pop(target)
    notes = [*table.notes, *unparsed_notes(parser), *novelty_notes(count_novelties(schema, x))]
    if classes:
        y, unknown = _as_known_classes(y, classes, notes)
        return _with_targets(x[~unknown], y[~unknown], "classification", parser, notes)
    _check_numbers(y, parser.formats[target], "Correct it, or give another --target")
    if unit is not None and y.notna().any():
        check_unit(target, unit, parser.formats[target].unit or "")
    return _with_targets(x, y, "regression", parser, notes)


def input_positions(table: TableFile, schema: Schema, target: int | None = None) -> dict[str, int]:
    """Where the file has each input. A model that was fitted on an array takes them in order."""
    if schema.named or schema.is_labelled_as(table.names):
        names = list(schema.formats)
        positions = locate(names, table.names, "that the model was fitted with")
        return dict(zip(names, positions, strict=True))
    positions = [position for position in range(len(table.names)) if position != target]
    if len(positions) != len(schema.columns):
        raise DataError(
            f"The model was fitted on {len(schema.columns)} columns without names, but "
            f"{table.path} has {len(positions)}. Give those columns alone, in order."
        )
    return dict(zip([column.name for column in schema.columns], positions, strict=True))


def unparsed_notes(parser: TableParser) -> list[str]:
    """A note for each column in which the parser met cells that it could not read."""
    return [
        f"Column {name!r}: {written.describe_unparsed()}."
        for name, written in parser.formats.items()
        if written.unparsed
    ]


def count_novelties(schema: Schema, x: pd.DataFrame) -> Counter[tuple[str, str]]:
    """Counts the cells that training did not prepare the model for, by column and kind."""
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
    return [f"Column {name!r}: {n:,} {kind}." for (name, kind), n in counts.items() if n]


def _choose_task(y: pd.Series, written: ColumnFormat, notes: list[str]) -> TaskKind:
    """Text, two values, or a few whole numbers that count from 0 or 1 are taken as classes."""
    counts = y.value_counts()
    if written.kind == "text" or len(counts) <= 2:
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


def _check_numbers(y: pd.Series, written: ColumnFormat, remedy: str) -> None:
    if written.kind != "number":
        text = Cells.of(y).text
        words = listed(list(text[~matches(text, r"[-+]?[\d.,]+")]) or list(text), 3)
        raise DataError(f"The target {y.name!r} holds {words}, not numbers. {remedy}.")


def _as_classes(y: pd.Series) -> pd.Series:
    """The target with each class under its commonest spelling."""
    cells = Cells.of(y)
    labels = list(label_counts(cells).index)
    return _relabelled(y, labels, cells.by_row(label_codes(cells, labels), -1))


def _as_known_classes(
    y: pd.Series, classes: Sequence, notes: list[str]
) -> tuple[pd.Series, np.ndarray]:
    """The target in a model's `classes`, and a mask of the rows whose class it never saw."""
    cells, labels = Cells.of(y), [str(label) for label in classes]
    codes = label_codes(cells, labels)
    unknown = cells.by_row(codes < 0, False)
    if unknown.any():
        found = f"classes that the model never saw ({listed(list(cells.text[codes < 0]))})"
        if (codes < 0).all():
            raise DataError(
                f"{y.name!r} holds only {found}. Write them as in training: {listed(labels)}."
            )
        notes.append(f"{unknown.sum():,} rows have {found}, and are not scored.")
    return _relabelled(y, classes, cells.by_row(codes, -1)), unknown


def _relabelled(y: pd.Series, labels: Sequence, codes: np.ndarray) -> pd.Series:
    """`y` with each row's label in place of its value, and None where the code is -1."""
    return pd.Series(np.array([*labels, None], object)[codes], y.index, name=y.name, dtype=object)


def _with_targets(
    x: pd.DataFrame, y: pd.Series, task: TaskKind, parser: TableParser, notes: list[str]
) -> LabelledRows:
    """Leaves out the rows that have no target, with a note."""
    if task == "regression" and (code := sentinel(y.to_numpy(float))) is not None and code < 0:
        notes.append(f"In the target, {code:g} was taken as missing.")
        y = y.mask(y == code)
    present = y.notna()
    if not present.any():
        raise DataError(f"The target {y.name!r} is empty in every row. Give rows that have one.")
    if unlabelled := int((~present).sum()):
        rows = "row has no target and is" if unlabelled == 1 else "rows have no target and are"
        first = parser.describe_row(present.idxmin())
        notes.append(f"{unlabelled:,} {rows} left out (the first: {first}).")
    y = y[present].infer_objects()
    return LabelledRows(x[present], y, task, unlabelled, parser.formats, notes)


def _check_learnable(data: LabelledRows) -> None:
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
