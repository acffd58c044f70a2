"""Dates and times as people write them, read with the day first and with the month first."""

import warnings

import numpy as np
import pandas as pd

from priorwise.tables.cells import Cells, matches

_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?"
_TIME = rf"(?:(?:T|,? ){_CLOCK}(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))?)?"
_MONTH, _DAY = "(?:0?[1-9]|1[0-2])", r"\d\d?(?:ST|ND|RD|TH)?"
_NAME = (
    "(?:JAN(?:UARY)?|FEB(?:RUARY)?|MAR(?:CH)?|APR(?:IL)?|MAY|JUNE?|JULY?|AUG(?:UST)?"
    r"|SEP(?:T|TEMBER)?|OCT(?:OBER)?|NOV(?:EMBER)?|DEC(?:EMBER)?)\.?"
)
_WEEKDAY = "(?:(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? )?"
_CLEAR = (
    rf"(?:\d{{4}}-(?:{_MONTH}|{_NAME})-\d\d?"
    rf"|{_WEEKDAY}(?:{_DAY}\.?[- /]?{_NAME}|{_NAME}[- /]{_DAY}),?[- /]?\d{{4}}){_TIME}"
)
# Rewritten in this order, so that nothing is left for the parser to guess.
_REWRITES = (
    (r"^(\d{4})[/.](\d\d?)[/.](\d)", r"\1-\2-\3"),
    (r"^(\d{4})[-/](\d\d)$", r"\1-\2-01"),
    (r"^(\d\d)/(\d{4})$", r"\2-\1-01"),
    (rf"^({_NAME})[- ](\d{{4}})$", r"\2-\1-01"),
    (rf"^({_CLOCK})$", r"1970-01-01 \1"),
)
_BEFORE_YEAR = rf"\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|\d\d?[- /]{_NAME}[- /]|{_NAME} \d\d?, "
_YEAR_LAST = r"^(\d\d?)(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)(\d{4})"
_ORDERS = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2"}


def read_dates(cells: Cells) -> dict[str, np.ndarray]:
    """Each cell's seconds since 1970 under "dmy" and under "mdy", NaN where it has none."""
    text = cells.text.str.upper()
    for pattern, rewritten in _REWRITES:
        text = text.str.replace(pattern, rewritten, regex=True)
    for years, century in ((r"69|[7-9]\d", "19"), (r"\d\d", "20")):  # as POSIX has it
        short = rf"^({_BEFORE_YEAR})({years})($|[ T,])"
        text = text.str.replace(short, rf"\1<{century}>\2\3", regex=True)
        text = text.str.replace(f"<{century}>", century)
    clear = _seconds(text)
    open_ = np.isnan(clear)
    readings = {order: clear.copy() for order in _ORDERS}
    for order, rewritten in _ORDERS.items():
        year_first = text[open_].str.replace(_YEAR_LAST, rewritten, regex=True)
        readings[order][open_] = _seconds(year_first)
    return readings


def as_seconds(dates: pd.Series) -> np.ndarray:
    """Times with a zone count in UTC."""
    naive = dates if dates.dt.tz is None else dates.dt.tz_convert(None)
    return (naive.to_numpy("datetime64[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "s")


def as_dates(seconds: np.ndarray) -> np.ndarray:
    return (seconds * 1000).round().astype("datetime64[ms]")


def _seconds(text: pd.Series) -> np.ndarray:
    seconds, readable = np.full(len(text), np.nan), matches(text, _CLEAR)
    if readable.any():
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(text[readable], format="mixed", utc=True, errors="coerce")
        seconds[readable] = as_seconds(dates)
    return seconds
