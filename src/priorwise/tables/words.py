"""Free text and lists as inputs: whether each cell holds each of the column's commonest words."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from priorwise.tables.cells import Cells

_WORD = r"\b[^\W\d_]{2,}\b"  # of letters alone, so that the parts of a hash are none
_MOST_WORDS = 128
_FEWEST_ROWS, _LEAST_SHARE = 10, 0.01  # that have a word, and that lack it


def common_words(cells: Cells) -> tuple[str, ...]:
    """The words that are common enough to learn from, or none if the cells are not phrases."""
    if not cells.text.str.contains("[ ,;|]").any():
        return ()
    words, rows = _words(cells), cells.counts.sum()
    counts = pd.Series(cells.counts[words.index]).groupby(words.to_numpy()).sum()
    fewest = max(_FEWEST_ROWS, _LEAST_SHARE * rows)
    kept = counts[counts.between(fewest, rows - fewest)]
    return tuple(kept.sort_values(ascending=False, kind="stable").index[:_MOST_WORDS])


def indicators(cells: Cells, vocabulary: Sequence[str]) -> list[np.ndarray]:
    """For each word, 1 in the rows that hold it and 0 in the others."""
    words = _words(cells)
    places = pd.Index(vocabulary, dtype=object).get_indexer(words)
    found = np.zeros((len(vocabulary), len(cells.text)))
    found[places[places >= 0], words.index[places >= 0]] = 1
    return [cells.by_row(each, 0) for each in found]


def _words(cells: Cells) -> pd.Series:
    """Each distinct cell's distinct words, indexed by the cell's place."""
    lists = cells.text.astype(object).str.casefold().str.findall(_WORD)
    return lists.map(lambda words: sorted(set(words))).explode().dropna()
