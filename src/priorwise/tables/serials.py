"""Dates that are written as numbers: a spreadsheet's serial days, 20240131, or Unix seconds."""

import numpy as np
import pandas as pd

from priorwise.tables.notation import as_seconds

_DAY, _SERIAL_EPOCH = 86_400, 25_569
# Narrow enough that the three kinds, and counts of days, cannot be mistaken for each other.
_SERIALS, _DIGITS, _SECONDS = (10_000, 73_051), (1900_01_01, 2100_01_01), (1e8, 4.1e9)


def serial_seconds(numbers: np.ndarray) -> np.ndarray:
    """The seconds since 1970 that each number stands for, or NaN.

    >>> serial_seconds(np.array([45292, 20240101, 1704067200, 2024.0])).tolist()
    [1704067200.0, 1704067200.0, 1704067200.0, nan]
    """
    is_serial, is_digits, is_seconds = (
        (low <= numbers) & (numbers < high) for low, high in (_SERIALS, _DIGITS, _SECONDS)
    )
    seconds = np.where(is_seconds, numbers, np.nan)
    seconds[is_serial] = ((numbers[is_serial] - _SERIAL_EPOCH) * _DAY).round()
    if is_digits.any():
        digits = pd.Series(numbers[is_digits].astype(np.int64)).astype(str)
        seconds[is_digits] = as_seconds(pd.to_datetime(digits, format="%Y%m%d", errors="coerce"))
    return seconds
