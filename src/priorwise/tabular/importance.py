"""How much each column matters: the rise in the held-out loss when its cells are shuffled."""

from collections.abc import Callable

import numpy as np

_FEWEST_ROWS, _MOST_ROWS = 64, 2_000
_WORK = 2**21  # rows times the square of the columns, as the first layers' cost grows
_CELLS_AT_ONCE, _ROWS_AT_ONCE = 2**22, 8_192


def permutation_importances(
    costs: Callable[[np.ndarray, np.ndarray], np.ndarray],
    matrix: np.ndarray,
    weight: np.ndarray,
    owners: np.ndarray,
    columns: int,
    worth: Callable[[np.ndarray], float],
) -> list[list[float]]:
    """Each of the table's `columns`' share of the rises, and the standard errors of those.

    `costs(x, rows)` are the losses of those rows if their inputs were x. `owners` has the table's
    column for each of the matrix's. `worth` is as `Rows.independent_share`.
    """
    width = matrix.shape[1]
    rows = np.arange(min(len(matrix), int(np.clip(_WORK // width**2, _FEWEST_ROWS, _MOST_ROWS))))
    # The rows are in a random order, so each can borrow its neighbour's cells.
    x, weight = matrix[rows], weight[rows] / weight[rows].sum()
    borrowed, usual = np.roll(x, 1, 0), costs(x, rows)
    used, rises = np.unique(owners), np.zeros((columns, len(x)))
    step = max(1, min(_CELLS_AT_ONCE // x.size, _ROWS_AT_ONCE // len(x)))
    for some in (used[start : start + step] for start in range(0, len(used), step)):
        shuffled = np.where(owners == some[:, None, None], borrowed, x).reshape(-1, width)
        rises[some] = costs(shuffled, np.tile(rows, len(some))).reshape(len(some), -1) - usual
    means = rises @ weight
    total = means.clip(min=0).sum() or 1.0
    shares = means.clip(min=0) / total
    # The delta method for a ratio, since the total comes from the same rows.
    rises -= means[:, None]
    influences = (rises - shares[:, None] * rises[means > 0].sum(0)) / total
    errors = np.sqrt(influences**2 @ weight**2 / [*map(worth, influences)])
    return [shares.tolist(), errors.tolist()]
