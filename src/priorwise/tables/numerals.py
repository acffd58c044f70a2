"""Numbers as people write them, read under each decimal mark."""

import re

import numpy as np
import pandas as pd

from priorwise.tables.cells import Cells, matches

TRUTHS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_PLAIN = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_LAKHS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_CURRENCY = "[$€£¥₹]"
# A word must stand apart from the digits unless it is a common unit, or codes like 12B would pass.
_UNIT = rf"{_CURRENCY}|%|°[CF]?|[kmc]?[gm]| [A-Za-zμ][A-Za-z/]{{0,7}}[23]?"
_WITH_UNIT = rf"^([-+(]?)({_CURRENCY}?) ?([-+(]?[\d.,' ]*\d) ??({_UNIT})?(\)?)$"


def read_numbers(cells: Cells, known: str) -> tuple[dict[str, np.ndarray], str]:
    """Each cell's value under "." and under ",", NaN where it has none; and the column's unit.

    The unit that is `known` from training counts however few of the cells have it.
    """
    text, unit = cells.text.copy(), ""
    if matches(text, _PLAIN).all():  # the usual case, at a fraction of the cost
        point = text.astype("float64[pyarrow]").to_numpy(float)
        grouped = matches(text, r"-?[1-9]\d{0,2}\.\d{3}") & np.isnan(cells.stored)
        whole = ~text.str.contains(".", regex=False).to_numpy(bool) | ~np.isnan(cells.stored)
        comma = np.where(grouped, (point * 1000).round(), np.where(whole, point, np.nan))
        return {".": point, ",": comma}, unit
    if (unusual := ~matches(text, r"-?[\d.,]+")).any():
        text[unusual], unit = _bare(text[unusual], cells.counts[unusual], cells.counts.sum(), known)
    stored = ~np.isnan(cells.stored)
    return {mark: np.where(stored, cells.stored, _values(text, mark)) for mark in ".,"}, unit


def singular(unit: str) -> str:
    return re.sub("([a-z]{2})s$", r"\1", unit)


def _bare(text: pd.Series, counts: np.ndarray, rows: int, known: str) -> tuple[pd.Series, str]:
    """Without the column's unit, and with accountants' negatives given a leading sign."""
    unit = ""
    if (fitting := matches(text, _WITH_UNIT)).any():
        units = text[fitting].str.replace(_WITH_UNIT, r"\2\4", regex=True).str.strip().str.lower()
        tally = pd.Series(counts[fitting]).groupby(units.to_numpy(object)).sum()
        tally = tally.drop("", errors="ignore")
        kinds = tally.groupby(singular).sum()
        # Among plain numbers, the odd "2 million" must not pass for 2.
        shared = kinds.max() > max(0.9 * kinds.sum(), rows / 2)
        if shared or (len(tally) == 1 and tally.index[0] in _CURRENCY):
            unit = tally.idxmax()
        elif singular(known) in kinds:
            unit = known
        if unit:
            fitting = fitting.copy()
            fitting[fitting] = units.isin([u for u in tally.index if singular(u) == singular(unit)])
            text = text.mask(fitting, text.str.replace(_WITH_UNIT, r"\1\3\5", regex=True))
    text = text.str.lower().replace(TRUTHS)
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    text = text.str.replace(r"^(.*\d)-$", r"-\1", regex=True)
    return text.str.replace("^\N{EN DASH}", "-", regex=True), unit


def _values(text: pd.Series, mark: str) -> np.ndarray:
    group = "[, ']" if mark == "." else "[. ']"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+" + (f"|{_LAKHS}" if mark == "." else "")
    ungrouped = rf"(?:\d+(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    readable = matches(text, rf"[-+]?(?:{ungrouped}|(?:{grouped})(?:[{mark}]\d*)?|inf|infinity)")
    plain = text[readable].str.replace(group, "", regex=True).str.replace(",", ".")
    values = np.full(len(text), np.nan)
    values[readable] = plain.astype("float64[pyarrow]").to_numpy(float)
    return values
