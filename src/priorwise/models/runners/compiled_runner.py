"""The runner that trains a small multilayer perceptron in machine code."""

import functools
import math

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.kernels import CompilationError, padded
from priorwise.models.runners.base import (
    LossFn,
    OutputFn,
    Runner,
    ValueAndGrad,
    Weights,
    loss_parameter_names,
)
from priorwise.models.runners.chain import MLP, ChainPass
from priorwise.models.runners.compiled import Columns, CompiledPass

_KEPT_PASSES = 16


class CompiledRunner(Runner):
    """Takes one loss's gradients by a `CompiledPass`, and leaves all else to a runner on tensors.

    Attributes:
        compile: makes a `CompiledPass` from its arguments after the loss.
    """

    runs_user_code = False

    def __init__(
        self,
        on_tensors: Runner,
        mlp: MLP,
        weights: Weights,
        gradients: Weights,
        value_and_grad: ValueAndGrad,
        example: Batch,
    ) -> None:
        self._on_tensors, self.mlp, self._value_and_grad = on_tensors, mlp, value_and_grad
        self._shapes = _shapes(example)
        names = loss_parameter_names(on_tensors.replica(0), weights)
        chain = functools.partial(
            ChainPass, mlp, weights=weights, gradients=gradients, loss_names=names
        )
        self.compile = functools.partial(CompiledPass, chain, weights, value_and_grad)
        self._pass = functools.lru_cache(_KEPT_PASSES)(self.compile)
        self._works = True

    def suits(self, batch: Batch) -> bool:
        """Whether it is like the first batch. Torch explains what is wrong with any other."""
        return self._works and _shapes(batch) == self._shapes

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        if value_and_grad is self._value_and_grad and self.suits(batch):
            data, rows = Columns.of(self.mlp.prepare(*batch.args), batch), batch.rows
            try:
                passes = self._pass(data.widths, _capacity(rows))
            except CompilationError:
                self._works = False
            else:
                return torch.from_numpy(passes(data, _numbers(rows), (0, rows), 0)[0].copy())
        return self._on_tensors.backward(batch, loss, value_and_grad)

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return self._on_tensors.outputs(batch, output_fn)

    def replica(self, sample: int) -> nn.Module:
        return self._on_tensors.replica(sample)

    def replicas(self) -> list[nn.Module]:
        return self._on_tensors.replicas()

    def without_shortcuts(self) -> Runner:
        return self._on_tensors.without_shortcuts()


def _capacity(rows: int) -> int:
    """One of a few sizes, since a loader's batches may have any: up to a quarter more."""
    unit = 1 << max(0, (rows - 1).bit_length() - 3)
    return padded(unit * math.ceil(rows / unit))


def _shapes(batch: Batch) -> list:
    tensors = *batch.args, batch.target
    return [bool(batch.kwargs), *((t.shape[1:], t.dtype, t.device, t.layout) for t in tensors)]


@functools.lru_cache(_KEPT_PASSES)
def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")
