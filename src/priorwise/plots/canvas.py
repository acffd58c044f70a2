"""What the figures share: colours, the axes to draw on, and arrays."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from priorwise.errors import DataError

BLUE, ORANGE, GREY = "#1f5fa8", "#d9701a", "#666666"
PALETTE = (BLUE, ORANGE, "#2a8c55", "#b5323c", "#7b54a3", "#8a6a45", "#c455a0", "#1a9aa8")


def canvas(ax: Axes | None, size: tuple[float, float] = (5.6, 3.8)) -> tuple[Figure, Axes]:
    """The caller's axes, or new ones, with the figure that holds them."""
    if ax is None:
        ax = Figure(figsize=size, layout="constrained").subplots()
    ax.spines[["top", "right"]].set_visible(False)
    return ax.figure.figure, ax


def expect(given: Any, attribute: str, wanted: str) -> None:
    """Refuses a first argument of the wrong kind.

    It tests for an attribute, since the estimators' predictions are of another class.
    """
    if not hasattr(given, attribute):
        raise DataError(f"This plot takes {wanted} first, not a {type(given).__name__}.")


def as_array(values: Any) -> np.ndarray:
    """Numbers as floats, from a tensor on any device or from anything that NumPy reads."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    return np.asarray(values, dtype=float)
