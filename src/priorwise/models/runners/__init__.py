"""The ways to run a model at several samples of its weights, behind one interface.

Start with `base.py` for the interface, and `loop.py` for the reference that the others must agree
with. `choose_runner` picks the fastest way to train. Prediction's runners are in `replay.py`.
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
from priorwise.models.runners.compiled_runner import CompiledRunner
from priorwise.models.runners.dense import DenseRunner, StackedDenseRunner
from priorwise.models.runners.loop import LoopRunner, VmapRunner
from priorwise.models.runners.replay import FixedRunner, TapeRunner

__all__ = [
    "CompiledRunner",
    "DenseRunner",
    "FixedRunner",
    "ForwardRunner",
    "LoopRunner",
    "LossFn",
    "OutputFn",
    "RowLoss",
    "Runner",
    "StackedDenseRunner",
    "TapeRunner",
    "ValueAndGrad",
    "VmapRunner",
    "choose_runner",
]
