"""Numbers that stand for a missing value, such as -999."""

import re

import numpy as np

_CODE = re.compile(r"-(9+|\d+00)|99+|-32768|-9+8")
_FEWEST_ROWS, _FEWEST_OTHERS = 3, 8
_GAP_IN_STEPS, _GAP_IN_SDS = 20, 0.5


def sentinel(values: np.ndarray) -> float | None:
    """A column's code for missing: an end of its range that looks like one, recurs and lies apart.

    >>> sentinel(np.append(np.arange(20.0), [-999] * 3)), sentinel(np.arange(-9.0, 20).repeat(3))
    (-999.0, None)
    """
    values = values[~np.isnan(values)]
    for end in (values.min(), values.max()) if len(values) else ():
        if end % 1 or not _CODE.fullmatch(f"{end:.0f}") or (values == end).sum() < _FEWEST_ROWS:
            continue
        others = np.unique(values[values != end])
        if len(others) < _FEWEST_OTHERS:
            continue
        usual = max(
            _GAP_IN_STEPS * np.median(np.diff(others)), _GAP_IN_SDS * values[values != end].std()
        )
        if abs(others - end).min() > usual and not _is_a_cap(end, others):
            return float(end)
    return None


def _is_a_cap(end: float, others: np.ndarray) -> bool:
    """Whether the others' long tail leads up to `end`, which then means "this much or more"."""
    sizes = others[others * end > 0] / end
    return len(sizes) >= _FEWEST_OTHERS and sizes.max() ** 2 > np.median(sizes)
