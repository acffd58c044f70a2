"""The ways to run a model at several samples of its weights, behind one interface.

Start with `base.py` for the interface, and `loop.py` for the reference that the others must agree
with. `choose_runner` picks the fastest way to train. Prediction uses a `TapeRunner`.
"""

from priorwise.models.runners.base import (
    ForwardRunner,
    LossFn,
    OutputFn,
    RowLoss,
    Runner,
    ValueAndGrad,
)
from priorwise.models.runners.choice import choose_runner
from priorwise.models.runners.dense import DenseRunner, StackedDenseRunner
from priorwise.models.runners.loop import LoopRunner, VmapRunner

__all__ = [
    "DenseRunner",
    "ForwardRunner",
    "LoopRunner",
    "LossFn",
    "OutputFn",
    "RowLoss",
    "Runner",
    "StackedDenseRunner",
    "ValueAndGrad",
    "VmapRunner",
    "choose_runner",
]
