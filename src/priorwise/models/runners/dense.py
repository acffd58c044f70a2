"""The runners that take a multilayer perceptron's pass, from `chain.py`, on tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.data.batches import Batch
from priorwise.formulas.matrices import TensorMatrices
from priorwise.models import fast_cpu
from priorwise.models.runners.base import (
    LossFn,
    OutputFn,
    RowLoss,
    Runner,
    ValueAndGrad,
    Weights,
    count_samples,
    loss_parameter_names,
    select,
    weights_by_sample,
)
from priorwise.models.runners.chain import MLP, ChainPass, DenseOperations
from priorwise.models.runners.loop import LoopRunner

ACTIVATIONS = compat.activation_gradients()


class _TensorOperations(TensorMatrices, DenseOperations):
    """Activations by torch's own kernels."""

    def activate(
        self, layer: nn.Module, x: Tensor, is_spare: bool
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if type(layer) is nn.ReLU:  # its gradient needs only its output
            y = x.relu_() if is_spare else x.relu()
        else:
            y = layer.forward(x.clone() if vars(layer).get("inplace") else x)
        return y, lambda grad: ACTIVATIONS[type(layer)](layer, grad, x, y)


class _OneSample(_TensorOperations):
    """Products at one sample. In memory a batch is (row, feature), as torch's layers have it."""

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is None:
            return fast_cpu.mm(right.T, left.T).T
        return fast_cpu.linear(right.T, left, bias[:, 0]).T

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        fast_cpu.addmm_(total, left, right)


class _SeveralSamples(_TensorOperations):
    """Products at several samples at once."""

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        if right.ndim == 2:  # the samples share their input, so one product serves all
            found = fast_cpu.mm(left.flatten(0, 1), right).view(*left.shape[:2], -1)
        else:
            found = torch.bmm(left, right)
        return found if bias is None else found.add_(bias)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        total.add_(self.product(left, right))


def output_at(mlp: MLP, weights: Weights, x: Tensor) -> Tensor:
    """The last layer's output, as (row, feature), at weights that have no axis for samples."""
    stacked = {name: each[None] for name, each in weights.items()}
    return _Span.of(mlp, 0, stacked).output(mlp.prepare(x).T)


class _Span(NamedTuple):
    """The samples that run as one pass, with their loss parameters and those ones' gradients."""

    samples: int | slice
    passes: ChainPass
    loss_params: dict[str, Tensor]
    loss_grads: dict[str, Tensor]

    @classmethod
    def of(
        cls,
        mlp: MLP,
        samples: int | slice,
        weights: Weights,
        gradients: Weights | None = None,
        loss_names: Sequence[str] = (),
    ) -> "_Span":
        kind = _OneSample if isinstance(samples, int) else _SeveralSamples
        ops = kind(samples, next(iter(weights.values())))
        passes = ChainPass(mlp, ops, weights, gradients, loss_names)
        values, grads = (
            select({name: each[name] for name in loss_names if each}, samples)
            for each in (weights, gradients or {})
        )
        return cls(samples, passes, values, grads)

    def output(self, x: Tensor) -> Tensor:
        return self.passes.forward(x)[0].mT


class DenseRunner(Runner):
    """Runs an MLP's pass for each sample, with no call of the model's `forward`."""

    runs_user_code = False

    def __init__(
        self,
        model: nn.Module,
        mlp: MLP,
        weights: Weights,
        gradients: Weights | None = None,
        spans: Sequence[int | slice] = (),
    ) -> None:
        self._loop = LoopRunner(model, weights, gradients)  # its copies hold the buffers
        self._mlp, self._samples = mlp, count_samples(weights)
        loss_names = loss_parameter_names(model, weights)
        self._spans = [
            _Span.of(mlp, samples, weights, gradients, loss_names)
            for samples in spans or range(self._samples)
        ]

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.stack(self._outputs_by_span(batch, output_fn))

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        weights = None if batch.weight is None else weights_by_sample(batch.weight, self._samples)
        x, sums = self._input(batch), []
        for span in self._spans:
            weight = None if weights is None else weights[span.samples]
            if value_and_grad and self._mlp.head is None:
                target = batch.target.reshape(batch.rows, -1).T.to(x.dtype)
                weight = None if weight is None else weight.unsqueeze(-2)
                terms = span.passes.add_loss_gradients(x, target, weight, value_and_grad)
                sums.append(terms.sum((-2, -1)))
            else:
                sums.append(self._autograd(span, x, RowLoss(loss, batch, summed=False), weight))
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def replica(self, sample: int) -> nn.Module:
        return self._loop.replica(sample)

    def replicas(self) -> list[nn.Module]:
        return self._loop.replicas()

    def without_shortcuts(self) -> Runner:
        return self._loop

    def _input(self, batch: Batch) -> Tensor:
        return self._mlp.prepare(*batch.args).T

    def _outputs_by_span(self, batch: Batch, output_fn: OutputFn) -> list[Tensor]:
        x = self._input(batch)
        return [self._apply(output_fn, span.output(x), span.loss_params) for span in self._spans]

    def _autograd(self, span: _Span, x: Tensor, loss: RowLoss, weight: Tensor | None) -> Tensor:
        """One span's passes, with autograd between them for the head and the loss."""
        output, kept = span.passes.forward(x)
        output = output.mT.detach().requires_grad_()
        leaves = {name: each.detach().requires_grad_() for name, each in span.loss_params.items()}
        copy = output.clone(memory_format=torch.contiguous_format)  # a loss may work in place
        losses = self._apply(loss, copy, leaves)
        sums = (losses if weight is None else losses * weight).sum(-1)
        total = sums.sum() if sums.ndim else sums
        grad, *grads = torch.autograd.grad(
            total, [output, *leaves.values()], materialize_grads=True
        )
        span.passes.backward(grad.mT, kept)
        for buffer, each in zip(span.loss_grads.values(), grads, strict=True):
            buffer.add_(each)
        return sums.detach()

    def _apply(self, output_fn: OutputFn, output: Tensor, loss_params: dict[str, Tensor]) -> Tensor:
        """`output_fn` of the model's output, given the stack's."""
        return output_fn(self._model_output(output), loss_params)

    def _model_output(self, output: Tensor) -> Tensor:
        if self._mlp.head is not None:
            output = self._mlp.head.forward(output)
        if self._mlp.squeezes:
            output = output.squeeze(-1)
        return output.contiguous()  # a loss may take a view of it


class StackedDenseRunner(DenseRunner):
    """Runs an MLP in one batched pass for each of `spans`, which must be slices."""

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.cat(self._outputs_by_span(batch, output_fn))

    def replica(self, sample: int) -> nn.Module:
        return self._loop.replica(0)

    def replicas(self) -> list[nn.Module]:
        return [self.replica(0)]

    def trial_output(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        """The first sample's result, while the others' outputs are disturbed.

        It is right only if `output_fn` keeps rows apart. Undisturbed, samples that start out alike
        would hide a loss that does not.
        """
        span = self._spans[0]
        output = span.output(self._input(batch))
        output[1:].mul_(0.5).add_(0.25)
        return self._apply(output_fn, output, span.loss_params)[0]

    def _apply(self, output_fn: OutputFn, output: Tensor, loss_params: dict[str, Tensor]) -> Tensor:
        output = self._model_output(output)
        if not loss_params and isinstance(output_fn, RowLoss):
            return output_fn.of_stacked(output)
        return torch.vmap(output_fn, randomness="different")(output, loss_params)
