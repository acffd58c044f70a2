"""Many steps in one call to machine code: batches, passes, updates and draws, with no Python."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.data.indexed import IndexedBatches, selected
from priorwise.engine.update import FusedState, GroupState, Rates
from priorwise.formulas.matrices import multiplied
from priorwise.kernels import JitKernel, Moving, Recorder, Stage, padded
from priorwise.models.runners import CompiledRunner
from priorwise.models.runners.compiled import Columns, CompiledPass
from priorwise.models.runners.mlp import TracedMLP

_MOST_PREPARED = 2**26  # numbers of the first layer's input that are kept for all the rows


def are_compiled(states: Sequence[GroupState]) -> bool:
    """Whether every group's update is machine code."""
    return all(isinstance(s, FusedState) and isinstance(s.kernel, JitKernel) for s in states)


class CompiledSteps:
    """Does what a `Step` does with the same runner and states.

    `key(count, index)` is that of a state's noise at a step. With `stops`, a loss that is not
    finite ends a call before its update.
    """

    def __init__(
        self,
        runner: CompiledRunner,
        states: Sequence[Any],
        rates: Tensor,
        key: Callable[[int, int], int],
        stops: bool,
    ) -> None:
        self.runner, self._states, self._rates, self._stops = runner, states, rates, stops
        self._keys = [Moving(key(0, index), number=len(states)) for index in range(len(states))]
        self._compiled: tuple[tuple, CompiledPass] | None = None
        self._prepared: tuple[Tensor, Tensor | None] | None = None
        self._pass: tuple[IndexedBatches, Columns | None] | None = None

    def take(
        self, batches: IndexedBatches, most: float, count: int, rates: Callable[[int], Rates]
    ) -> np.ndarray:
        """Up to `most` steps, from number `count`. Returns their losses as (step, sample)."""
        whole = self._whole(batches)
        first = whole or self._selected(batches, batches.order[:1])
        passes = self._passes(first.widths, padded(batches.largest))
        steps = int(min(most, passes.most_steps, batches.count - batches.done))
        data, order, bounds = whole, batches.order, batches.bounds(0, steps)
        if data is None:
            data = self._selected(batches, order[bounds[0] : bounds[-1]])
            order, bounds = torch.arange(len(data.x), device="cpu"), [b - bounds[0] for b in bounds]
        self._table[:steps] = [*map(rates, range(count, count + steps))]
        sums = passes(data, order, bounds, count)
        if self._stops and not (is_finite := np.isfinite(sums)).all():
            sums = sums[: is_finite.all(1).argmin() + 1]
        batches.done += len(sums)
        return sums

    def _whole(self, batches: IndexedBatches) -> Columns | None:
        """All the rows, made once for each pass, unless their inputs would need a large copy."""
        if self._pass is None or self._pass[0] is not batches:
            x = self._inputs(*batches.rows.args)
            self._pass = batches, None if x is None else Columns.of(x, batches.rows)
        return self._pass[1]

    def _inputs(self, x: Tensor) -> Tensor | None:
        mlp = self.runner.mlp
        if isinstance(mlp, TracedMLP):  # never a copy, since a callback may write to the data
            return mlp.prepare(x) if x.is_contiguous() else None
        if self._prepared is None or self._prepared[0] is not x:
            is_small = len(x) * mlp.prepare(x[:1]).shape[1] <= _MOST_PREPARED
            self._prepared = x, mlp.prepare(x) if is_small else None
        return self._prepared[1]

    def _selected(self, batches: IndexedBatches, numbers: Tensor) -> Columns:
        rows = selected(batches.rows, numbers, numbers.device)
        return Columns.of(self.runner.mlp.prepare(*rows.args), rows)

    def _passes(self, widths: tuple[int, int, int], rows: int) -> CompiledPass:
        if self._compiled is None or self._compiled[0] != (widths, rows):
            passes = self.runner.compile(widths, rows, self._record_update, self._stops)
            self._compiled = (widths, rows), passes
        return self._compiled[1]

    def _record_update(self, ops: Recorder, most_steps: int) -> None:
        table = self._rates.new_zeros(most_steps, len(self._rates))
        self._table = table.numpy()
        ops.begin(Stage())
        ops.copy(ops.view(self._rates[None]), ops.stepping(ops.view(table), "step", 1))
        for state in self._states:
            if state.group.shared:
                _record_mean(ops, state.buffers.gradients.flatten(1))
        ops.begin(Stage(shares_calls=True))
        for state, key in zip(self._states, self._keys, strict=True):
            ops.run(state.kernel, key)


def _record_mean(ops: Recorder, by_member: Tensor) -> None:
    """Gives every row the mean of them all."""
    rows = dataclasses.replace(ops.view(by_member), is_padded=True)  # as every flat buffer is
    ops.map(multiplied, ops.column_sums(rows), ops.constant(1 / len(by_member)), into=[rows])
