# TEMPORARY-SHIM (a class, not only imports: delete this file once engine/ uses choose_runner)
from typing import Any

from priorwise.models.runners import LoopRunner, Runner, choose_runner
from priorwise.models.runners.dense import StackedDenseRunner
from priorwise.models.runners.loop import VmapRunner


class Members:
    def __init__(self, model: Any, weights: Any, gradients: Any = None, autocast: Any = None):
        self._given, self._autocast = (model, weights, gradients), autocast
        self._use(LoopRunner(model, weights, gradients, autocast))

    def _use(self, runner: Runner) -> None:
        self.stack, self.backward, self.replica = runner.outputs, runner.backward, runner.replica
        self.batched = isinstance(runner, VmapRunner | StackedDenseRunner)
        self.by_hand = not runner.runs_user_code

    def batch_if_faster(self, batch: Any, output_fn: Any) -> None:
        self._use(choose_runner(*self._given, batch, output_fn, self._autocast))
