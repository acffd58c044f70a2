"""Which spellings name the same category."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from priorwise.tables.cells import TEXT, Cells

MOST_CLASSES = 1_000
_CODE_LENGTH = 3
_CODE = re.compile(r"\d+(,\d{3})*")
_ANSWERS = {"y": "yes", "true": "yes", "n": "no", "false": "no"}


def common_labels(cells: Cells) -> pd.Series:
    """The count of each category, commonest first, under its commonest spelling."""
    exact = pd.Series(cells.counts).groupby(_plain(cells.text).to_numpy(object)).sum()
    exact = exact.sort_values(ascending=False, kind="stable")
    labels = exact.index.to_series()
    folded = labels.str.lower().str.replace(r"(\w)\.$", r"\1", regex=True)
    # Case is a typist's whim, but for short codes that are common both ways: AA, Aa and aa.
    share = exact / exact.groupby(folded).transform("sum")
    apart = (labels.str.len() <= _CODE_LENGTH) & (share >= 0.1) & (exact >= 5)
    apart &= ~folded.isin(["yes", "no"])
    merged = labels.where(apart, labels.groupby(folded).transform("first"))
    return exact.groupby(merged).sum().sort_values(ascending=False, kind="stable")


def label_codes(cells: Cells, labels: Sequence[str]) -> np.ndarray:
    """Each distinct cell's place among the labels, or -1. The exact spelling goes first."""
    known, text = _plain(pd.Series(labels, dtype=TEXT)), _plain(cells.text)
    exact = {label: place for place, label in enumerate(known)}
    loose = {_loose(label): place for label, place in reversed(exact.items())}
    return np.array([exact.get(t, loose.get(_loose(t), -1)) for t in text], dtype=np.int64)


def _loose(label: str) -> str:
    """A spreadsheet drops a code's leading zeros, and may set off its thousands."""
    if _CODE.fullmatch(label):
        return label.replace(",", "").lstrip("0")
    word = label.lower().removesuffix(".")
    return _ANSWERS.get(word, word)


def _plain(text: pd.Series) -> pd.Series:
    """3, 3.0 and 3,0 are one label, as are 2.5 and 2,5."""
    text = text.str.replace(r"^(-?\d+),(\d\d?)$", r"\1.\2", regex=True)
    return text.str.replace(r"^(-?\d+)\.00?$", r"\1", regex=True)
