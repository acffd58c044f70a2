"""SciPy's L-BFGS, for a function that torch computes."""

from collections.abc import Callable
from typing import Any

import numpy as np


def lbfgs(
    value_and_slope: Callable[[np.ndarray], tuple[float, np.ndarray]],
    size: int,
    **options: float,
) -> Any:
    """SciPy's result, from a start at 0."""
    from scipy.optimize import minimize  # slow to import, and most fits never need it
    from threadpoolctl import threadpool_limits

    # Between calls its BLAS threads would spin, on the cores that torch needs.
    with threadpool_limits(1, user_api="blas"):
        return minimize(
            value_and_slope,
            np.zeros(size),
            jac=True,
            method="L-BFGS-B",
            options=options,
        )
