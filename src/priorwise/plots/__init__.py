"""Matplotlib figures of penalties, fits and predictions.

Each function returns its `Figure`. None uses pyplot, so none touches global state, and importing
them does not import torch. Read `canvas` first, for what they share. `analysis` draws a penalty and
its prior, `fits` a posterior and its training, and `predictions` intervals and calibration.
"""

from priorwise.plots.analysis import plot_analysis
from priorwise.plots.fits import plot_history, plot_layers, plot_sweep
from priorwise.plots.predictions import plot_bands, plot_reliability, plot_risk_coverage, plot_roc

__all__ = [
    "plot_analysis",
    "plot_bands",
    "plot_history",
    "plot_layers",
    "plot_reliability",
    "plot_risk_coverage",
    "plot_roc",
    "plot_sweep",
]
