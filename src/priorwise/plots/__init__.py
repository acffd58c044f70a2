"""Figures. They are built without pyplot, so they touch no global state, and without torch."""

from priorwise.plots.analysis import plot_analysis
from priorwise.plots.curves import plot_history, plot_sweep
from priorwise.plots.layers import plot_layers
from priorwise.plots.predictions import plot_bands, plot_reliability

__all__ = [
    "plot_analysis",
    "plot_bands",
    "plot_history",
    "plot_layers",
    "plot_reliability",
    "plot_sweep",
]
