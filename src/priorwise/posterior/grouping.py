"""The group of each row, from what a user gives as `by` when calibrating or predicting.

That is a group for each row, or a *rule* that finds them in the inputs: a column's number, or a
function of a batch's inputs. A calibration keeps its rule.
"""

import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.errors import DataError
from priorwise.posterior.conformal import CalibratedRows, check_count


def as_rule(by: Any, columns: Sequence[str]) -> int | Callable | None:
    """The rule that `by` stands for, or None if it is no rule. `columns` are a data frame's."""
    if isinstance(by, str):
        if by not in columns:
            raise DataError(
                f"by={by!r} names no column of the data. Give 'class', a column's name or number, "
                "a function of the inputs, or a group for each row."
            )
        return list(columns).index(by)
    if isinstance(by, numbers.Integral):
        return int(by)
    return by if callable(by) else None


def groups_by_rule(rule: int | Callable, batches: Iterable[Batch]) -> list:
    """Each row's group, from batches of the user's own values."""
    find = rule if callable(rule) else lambda *args, **kwargs: _column(args, rule)
    return [name for batch in batches for name in group_names(find(*batch.args, **batch.kwargs))]


def by_batch(
    rows: CalibratedRows | None, batches: Iterable[Batch]
) -> Iterator[tuple[Batch, CalibratedRows | None]]:
    """Each batch, with the calibration of its own rows."""
    done = 0
    for batch in batches:
        yield batch, rows and rows.select(slice(done, done + batch.rows))
        done += batch.rows
    check_count(rows and rows.groups, done)


def _column(inputs: Sequence[Any], index: int) -> Tensor:
    x = inputs[0] if inputs else None
    if not (isinstance(x, Tensor) and x.ndim == 2 and -x.shape[1] <= index < x.shape[1]):
        raise DataError(
            f"The inputs have no column {index} to group by. Give a function of the inputs as "
            "`by`, or a group for each row."
        )
    return x[:, index].float() if x.is_floating_point() else x[:, index]  # alike in any precision


def group_names(values: Any) -> list:
    """One group for each row, as a number, a text or None, which a file can hold."""
    array = np.asarray(values.tolist() if isinstance(values, Tensor) else values, dtype=object)
    if array.ndim == 0 or array.size != len(array):
        raise DataError(f"by must give one group for each row, and has the shape {array.shape}.")
    return [*map(_name, array.ravel().tolist())]


def _name(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or (isinstance(value, float) and not np.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float) else str(value)
