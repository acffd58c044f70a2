"""A data frame's column names, since a model sees only their order."""

from collections.abc import Sequence
from typing import Any

from priorwise.errors import DataError


def column_names(data: Any) -> tuple[str, ...]:
    """Of `data` or its first part, if that is a data frame."""
    first = data[0] if isinstance(data, tuple | list) and data else data
    return tuple(map(str, getattr(first, "columns", ())))


def check_columns(data: Any, fitted: Sequence[str]) -> None:
    given = column_names(data)
    if given and fitted and given != tuple(fitted):
        raise DataError(
            f"The fit had the columns {list(fitted)}, and these are {list(given)}. "
            "Select the same ones in the same order."
        )
