"""What Stirling's formula leaves of the log-gamma function, on any back end.

A likelihood's log-gammas are large and nearly cancel. Written with these remainders, its large
terms cancel on paper, and float32 is enough.
"""

import math
from typing import Any

from priorwise.formulas.program import Operations

HALF_LOG_TAU = math.log(math.tau) / 2
_SHIFT = 8  # the series below is good to 1e-12 from here up
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)  # in 1 / x, 1 / x**3 and so on


def remainder(ops: Operations, x: Any) -> tuple[Any, Any]:
    """loggamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2 for x > 0, and its derivative."""
    is_small = x < _SHIFT
    inverse = 1 / ops.where(is_small, x + _SHIFT, x)
    square = inverse * inverse
    value, slope = 0.0, 0.0
    for power, coefficient in reversed(list(enumerate(_SERIES))):
        value = value * square + coefficient
        slope = slope * square - (2 * power + 1) * coefficient
    # A small x comes back down by gamma(x + 1) = x gamma(x).
    small = ops.minimum(x, _SHIFT)
    product, harmonic = small + 1, 1 / (small + 1)
    for step in range(2, _SHIFT):
        product, harmonic = product * (small + step), harmonic + 1 / (small + step)
    up = small + _SHIFT
    log_up, log_small = ops.log(up), ops.log(small)
    descent = (up - 0.5) * log_up - (small + 0.5) * log_small - _SHIFT - ops.log(product)
    descent_slope = log_up - log_small - 0.5 / up - 0.5 / small - harmonic
    return (
        value * inverse + ops.where(is_small, descent, 0.0),
        slope * square + ops.where(is_small, descent_slope, 0.0),
    )
