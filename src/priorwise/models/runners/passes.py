"""Runs a model at many draws of its weights, computing once whatever they do not affect."""

import contextlib
import random
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode

from priorwise._util.trees import tree_leaves
from priorwise.data.batches import Batch
from priorwise.models.precision import Precision
from priorwise.models.replica import call, replicate, uncompiled
from priorwise.models.runners.base import OutputFn
from priorwise.models.runners.recorder import Recorder, memory_of
from priorwise.models.runners.tape import Tape

# Each pair is for a CPU and for other devices.
_MOST_VECTORISED_WORK = {True: 2**20, False: 2**40}  # one draw's weights times rows
_MOST_VECTORISED_NUMBERS = {True: 2**19, False: 2**26}  # in one result, over the draws
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class Drawn:
    """One copy of `model`, which runs at any row of `weights`. They are read in place.

    For the names in `mirrored`, draws 2k and 2k + 1 have the same sum for every k.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Tensor], mirrored: Collection[str]):
        self.weights = list(weights.values())
        self.mirrored = {index for index, name in enumerate(weights) if name in mirrored}
        self._replica = replicate(model, {name: each[0] for name, each in weights.items()})
        for parameter in self._replica.parameters():
            parameter.requires_grad_(False)
        self._precision = Precision.of(model)
        own = dict(self._replica.named_parameters()) | dict(self._replica.named_buffers())
        self._moving = [own[name] for name in weights]
        places = {tensor.data_ptr() for tensor in self._moving}
        self._states = [(vars(layer), _copied(vars(layer))) for layer in self._replica.modules()]
        kept = tree_leaves([state for _, state in self._states])
        self._fixed = {memory_of(part) for part in kept if isinstance(part, Tensor)}
        # A record would see neither a generator's state nor what TorchScript does with weights.
        self._opaque = any(isinstance(part, _GENERATORS) for part in kept) or any(
            isinstance(layer, torch.jit.ScriptModule)
            and any(parameter.data_ptr() in places for parameter in layer.parameters())
            for layer in self._replica.modules()
        )
        self._compiled = any(
            type(m).__module__.startswith("torch._dynamo") or vars(m).get("_compiled_call_impl")
            for m in self._replica.modules()
        )
        self.vectorises: bool | None = None

    def row(self, row: int) -> list[Tensor]:
        return [each[row] for each in self.weights]

    def run(self, batch: Batch, row: int) -> Any:
        self._move_to(row)
        # Under any mode torch's transformers compute as they do in training and in a record.
        return self._call(batch.map(Tensor.clone), BaseTorchFunctionMode())

    def record(self, batch: Batch) -> tuple[Any, Tape | None]:
        """The output at the first row, and a tape for the others if one can be trusted."""
        if self._opaque:
            return self.run(batch, 0), None
        self._move_to(0)
        own, device = batch.map(Tensor.clone), self.weights[0].device
        recorder = Recorder(self._moving, self._fixed, [tensor for _, tensor in own.named()])
        before = _random_state(device)
        output = self._call(own, recorder)
        # Noise of the model's own, such as dropout that stays on, must be fresh for each draw.
        tape = recorder.tape(output, self.mirrored) if _random_state(device) == before else None
        if tape and recorder.doubtful and not self._agrees(tape, batch):
            tape = None
        return output, tape

    def _agrees(self, tape: Tape, batch: Batch) -> bool:
        row = min(1, len(self.weights[0]) - 1)
        with contextlib.suppress(Exception):
            torch.testing.assert_close(
                tape.replay(self.row(row)), self.run(batch, row), rtol=0, atol=0
            )
            return True
        return False

    def _move_to(self, row: int) -> None:
        for tensor, value in zip(self._moving, self.row(row), strict=True):
            tensor.data = value

    def _call(self, batch: Batch, mode: TorchFunctionMode) -> Any:
        try:
            with uncompiled() if self._compiled else contextlib.nullcontext(), mode:
                return call(self._replica, batch, self._precision)
        finally:  # what a layer keeps from one draw must not reach the next
            for attributes, state in self._states:
                attributes.clear()
                attributes.update(_copied(state))


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: v.copy() if type(v) in (dict, list) else v for k, v in attributes.items()}


def _random_state(device: torch.device) -> tuple:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    legacy: Any = np.random.get_state()
    words = [state.numpy().tobytes() for state in states] + [legacy[1].tobytes()]
    return random.getstate(), words, legacy[2:]


class Passes:
    """The passes over one batch. The model runs once, and the other draws replay its tape."""

    def __init__(self, drawn: Drawn, batch: Batch, finish: OutputFn) -> None:
        self._drawn, self._batch, self._finish = drawn, batch, finish
        output, self._tape = drawn.record(batch)
        # A copy, since the output may be a view of weights that the next round overwrites.
        self.first = finish(output, {}).clone()
        on_cpu = drawn.weights[0].is_cpu
        work = batch.rows * sum(each[0].numel() for each in drawn.weights)
        self._together = 0
        if self._tape and (work <= _MOST_VECTORISED_WORK[on_cpu] or batch.rows < 8):
            self._together = _MOST_VECTORISED_NUMBERS[on_cpu] // max(1, self._tape.largest)

    def stack(self, rows: range, first_draw: int) -> Tensor:
        """`finish` of the output at these rows of the weights. Row 0 holds `first_draw`."""
        if min(self._together, len(rows)) > 2 and self._drawn.vectorises is not False:
            try:
                return self._vectorised(rows, first_draw)
            except Exception:  # whatever vmap cannot do, the loop can
                self._drawn.vectorises = False
        return torch.stack([self._one(row, first_draw + row) for row in rows])

    def _one(self, row: int, draw: int) -> Tensor:
        if draw == 0:
            return self.first
        if self._tape:
            # If these weights take another branch, or fail, the model itself has the last word.
            with contextlib.suppress(Exception):
                return self._finish(self._tape.replay(self._drawn.row(row), draw), {})
        return self._finish(self._drawn.run(self._batch, row), {})

    def _vectorised(self, rows: range, first_draw: int) -> Tensor:
        drawn, tape = self._drawn, self._tape
        assert tape is not None
        replay = torch.vmap(lambda *weights: self._finish(tape.replay(weights), {}))
        spans = [slice(s, min(s + self._together, rows.stop)) for s in rows[:: self._together]]
        if drawn.vectorises:
            return torch.cat([replay(*(each[span] for each in drawn.weights)) for span in spans])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap's own loop
            drawn.vectorises = True
            results = self._vectorised(rows, first_draw)
        if not torch.allclose(results[0], self._one(rows[0], first_draw + rows[0]), 1e-2, 1e-3):
            raise ArithmeticError("vmap disagrees with the loop")
        return results
