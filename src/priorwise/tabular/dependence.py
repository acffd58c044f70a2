"""How a table's rows depend on each other: the groups that they come in, and their order in time.

A random split of such rows flatters a model, since a held-out row has relatives in training.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse.csgraph import connected_components
from sklearn.neighbors import radius_neighbors_graph

from priorwise.data.folds import near_copies
from priorwise.errors import DataError
from priorwise.tables import Encoded, Schema
from priorwise.tables.cells import Cells, label_codes, label_counts
from priorwise.tables.names import is_named_as_id, locate, may_number_groups
from priorwise.tables.notation import as_seconds
from priorwise.tables.parser import TableParser
from priorwise.tabular.features import Features

_FEWEST_GROUPS, _MANY_LEVELS = 8, 20
_FEWEST_TIMES = 5
_TRIED_ROWS, _MOST_DISTANCES = 200, 4 * 10**9
_PROJECTIONS = 16
_CLUSTERED = 2 / 3  # of the rows; by chance, fewer than half seem to have a near copy
_REACH = 2.0  # times the usual distance between two rows of a group
_DAY = 86_400


@dataclass(frozen=True)
class Dependence:
    """Each row's group, numbered from 0, and its time, or None where the rows have no such thing.

    A row with no time has NaN. The columns that they came from, if any, are named.
    """

    group: np.ndarray | None = None
    time: np.ndarray | None = None
    group_column: str | None = None
    time_column: str | None = None

    @classmethod
    def find(
        cls, table: Any, schema: Schema, inputs: Encoded, y: np.ndarray, groups: Any, time: Any
    ) -> "Dependence":
        """What `groups` and `time` say: a column's name, a value for each row, or False for none.

        Where they are None, the table is searched.
        """
        frame = pd.DataFrame(table).set_axis([column.name for column in schema.columns], axis=1)
        groups = _id_column(frame, schema, inputs) if groups is None else groups
        time = _date_column(schema, inputs) if time is None else time
        found = cls()
        if groups is None:
            found = cls(_clusters(inputs, y))
        elif groups is not False:
            name, values = _named(frame, groups, "to group by")
            found = cls(_numbered(values), group_column=name)
        if time is not None and time is not False:
            name, values = _named(frame, time, "to order by")
            places = schema.number_places(name)
            times = inputs.numbers[:, places[0]] if places else _as_times(values)
            if len(np.unique(times[~np.isnan(times)])) < 2:
                raise DataError("The rows all have one time. Give other times, or none.")
            found = replace(found, time=times, time_column=name)
        return found


def _named(frame: pd.DataFrame, given: Any, purpose: str) -> tuple[str | None, pd.Series]:
    if not isinstance(given, str):
        return None, pd.Series(given)
    name = frame.columns[locate([given], list(frame.columns), purpose)[0]]
    return name, frame[name]


def _numbered(values: pd.Series) -> np.ndarray:
    """Each row's group. A row with none is a group of its own."""
    cells = Cells.of(values)
    labels = list(label_counts(cells).index) if len(cells.text) else []
    if len(labels) < 2:
        raise DataError("The rows are all in one group. Give two or more groups, or none.")
    group = cells.by_row(label_codes(cells, labels), -1)
    group[group < 0] = len(labels) + np.arange((group < 0).sum())
    return group


def _as_times(values: pd.Series) -> np.ndarray:
    parsed = TableParser().parse(values.to_frame("time"))["time"]
    if parsed.dtype.kind not in "Mf":
        raise DataError(f"The time holds {values.iloc[0]!r}. Give dates or numbers.")
    return as_seconds(parsed) / _DAY if parsed.dtype.kind == "M" else parsed.to_numpy()


def _id_column(frame: pd.DataFrame, schema: Schema, inputs: Encoded) -> str | None:
    """The column of repeated ids that has the most of them.

    It is named as an id, or else it has many levels and each has its own value of some number.
    """
    sizes = {}
    for column in schema.columns:
        named, is_text = is_named_as_id(column.name), column.format.kind == "text"
        if not (named or is_text or may_number_groups(column.name)):
            continue
        cells = Cells.of(frame[column.name])
        levels, repeated = len(cells.text), cells.counts[cells.counts > 1].sum()
        if levels < _FEWEST_GROUPS or repeated < len(frame) / 2:
            continue
        others = np.delete(inputs.numbers, schema.number_places(column.name), axis=1)
        if named or (levels > _MANY_LEVELS and _fixes_a_number(cells.index, others)):
            sizes[column.name] = levels
    return max(sizes, key=sizes.__getitem__, default=None)


def _fixes_a_number(group: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether some column is constant in each group, and differs enough to tell groups apart."""
    within = pd.DataFrame(numbers[group >= 0]).groupby(group[group >= 0])
    low, high = within.min(), within.max()
    return bool((~(low < high).any() & (low.nunique() >= _FEWEST_GROUPS)).any())


def _date_column(schema: Schema, inputs: Encoded) -> str | None:
    """The column of dates that runs latest, since earlier ones are such as dates of birth."""
    ends = {}
    for column in schema.columns:
        if column.role == "date":
            days = np.unique(inputs.numbers[:, schema.number_places(column.name)[0]])
            days = days[~np.isnan(days)]
            if len(days) >= _FEWEST_TIMES and not 0 <= days[0] <= days[-1] <= 1:  # times of day
                ends[column.name] = days[-1]
    return max(ends, key=ends.__getitem__, default=None)


def _clusters(inputs: Encoded, y: np.ndarray) -> np.ndarray | None:
    """Each row's set of near copies, if most rows have one.

    Rows that are alike because their columns have few values are independent, and new rows will
    be like them again. Such rows are still alike once each column is shuffled.
    """
    if inputs.numbers.shape[1] < 2:
        return None
    cells = np.column_stack([*inputs, pd.factorize(y, sort=True)[0]])
    keys = pd.util.hash_pandas_object(pd.DataFrame(cells), index=False).to_numpy()
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    distinct, generator = inputs.take(first), np.random.default_rng(0)  # in no order of the user's

    def search(rows: Encoded, leaders: int) -> np.ndarray:
        order = torch.arange(min(leaders, len(first)), device="cpu")
        points = torch.from_numpy(_coordinates(rows))
        return near_copies(points, torch.zeros_like(points), order, None).numpy()

    def clustered(rows: Encoded) -> float:
        group = search(rows, _TRIED_ROWS)
        return float((np.bincount(group)[group[:_TRIED_ROWS]] > 1).mean())

    if clustered(distinct) < _CLUSTERED:
        return None
    if clustered(Encoded(*(generator.permuted(part, axis=0) for part in distinct))) > 0.5:
        return None
    group = _joined(search(distinct, _MOST_DISTANCES // len(first)), _coordinates(distinct))
    count, values = group.max() + 1, pd.DataFrame(distinct.numbers).nunique().max()
    return group[copy_of] if _FEWEST_GROUPS <= count <= 4 * values else None


def _joined(leader: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The groups, numbered from 0, with those joined that lie within a usual group's reach.

    A group that has a close neighbour shows no clear gap, and would be left in pieces.
    """
    leaders, group = np.unique(leader, return_inverse=True)
    distances = np.linalg.norm(points - points[leader], axis=1)[leader != np.arange(len(leader))]
    reach = _REACH * float(np.median(distances))
    return connected_components(radius_neighbors_graph(points[leaders], reach))[1][group]


def _coordinates(inputs: Encoded) -> np.ndarray:
    """A few random projections of the scaled numbers and the categories' indicators."""
    generator = np.random.default_rng(0)
    scaled = Features.learn(inputs, generator).matrix(inputs)[:, : inputs.numbers.shape[1]]
    side = max(scaled.shape[1], _PROJECTIONS)  # with fewer numbers, their distances are exact
    axes = np.linalg.qr(generator.normal(size=(side, _PROJECTIONS)))[0]
    found = scaled @ axes[: scaled.shape[1]] * np.sqrt(side)
    for codes in inputs.categories.T:
        found += generator.normal(size=(np.ptp(codes) + 1, _PROJECTIONS))[codes - codes.min()]
    return found
