"""The fast path for multilayer perceptrons: forward and backward passes written out by hand.

For small networks the overheads of autograd and vmap would be most of the step. `mlp.py`
recognises the models that it suits.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.data.batches import Batch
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
from priorwise.models.runners.loop import LoopRunner

Layers = list[tuple[str, nn.Module]]  # each with the prefix of its parameters' names

ACTIVATIONS = compat.activation_gradients()


class Stack(Protocol):
    """A network at given weights that differentiates itself, without autograd."""

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and the activations that `backward` needs. Neither changes `x`."""

    def backward(self, grad: Tensor, activations: list[Tensor]) -> None:
        """Adds to the weights' gradients, given the gradient in the output."""


class _Layer(NamedTuple):
    """A layer with its tensors, of which an activation has none."""

    module: Any
    weight: Any = None
    bias: Tensor | None = None
    weight_grad: Any = None
    bias_grad: Tensor | None = None


class DenseStack:
    """A `Stack` of linear layers and activations at one sample. Results are (row, feature)."""

    def __init__(self, layers: Layers, weights: Weights, gradients: Weights) -> None:
        self._layers: list[_Layer] = []
        for prefix, module in layers:
            names = (f"{prefix}weight", f"{prefix}bias") if type(module) is nn.Linear else ()
            self._layers.append(
                _Layer(module, *map(weights.get, names), *map(gradients.get, names))
            )
        self._first_linear = [type(module) for _, module in layers].index(nn.Linear)

    def forward(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        activations = [self._transposed(x if x.ndim == 2 else x.flatten(1))]
        after_linear = False
        for module, weight, bias, _, _ in self._layers:
            hidden = activations[-1]
            if weight is not None:
                hidden = self._linear(hidden, weight, bias)
            elif type(module) is nn.ReLU:  # its gradient needs only its output
                hidden = hidden.relu_() if after_linear else hidden.relu()
            else:
                hidden = module.forward(hidden.clone() if vars(module).get("inplace") else hidden)
            activations.append(hidden)
            after_linear = weight is not None
        return self._transposed(activations[-1]), activations

    def backward(self, grad: Tensor, activations: list[Tensor]) -> None:
        grad = self._transposed(grad)
        for index in range(len(self._layers) - 1, self._first_linear - 1, -1):
            layer, x = self._layers[index], activations[index]
            if layer.weight is None:
                module = layer.module
                grad = ACTIVATIONS[type(module)](module, grad, x, activations[index + 1])
                continue
            self._add_gradients(grad, x, layer)
            if index > self._first_linear:
                grad = self._input_grad(grad, layer.weight)

    def _transposed(self, values: Tensor) -> Tensor:
        """Converts between the callers' layout and the one inside, in either direction."""
        return values

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return fast_cpu.linear(x, weight, bias)

    def _input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return fast_cpu.mm(grad, weight)

    def _add_gradients(self, grad: Tensor, x: Tensor, layer: _Layer) -> None:
        fast_cpu.addmm_(layer.weight_grad, grad.T, x)
        if layer.bias_grad is not None:
            layer.bias_grad.add_(grad.sum(0))


class BatchedDenseStack(DenseStack):
    """The same at several samples at once. Results are (sample, row, feature).

    Inside, the rows go last, so that the weights are multiplied as they are stored.
    """

    def _transposed(self, values: Tensor) -> Tensor:
        return values.mT

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim == 2:  # the samples share their input, so one product serves all
            hidden = fast_cpu.mm(weight.flatten(0, 1), x).view(*weight.shape[:2], -1)
        else:
            hidden = torch.bmm(weight, x)
        return hidden if bias is None else hidden.add_(bias.unsqueeze(2))

    def _input_grad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(weight.mT, grad)

    def _add_gradients(self, grad: Tensor, x: Tensor, layer: _Layer) -> None:
        total = layer.weight_grad
        if x.ndim == 2:
            total.add_(fast_cpu.mm(grad.flatten(0, 1), x.T).view(total.shape))
        else:
            total.add_(torch.bmm(grad, x.mT))
        if layer.bias_grad is not None:
            layer.bias_grad.add_(grad.sum(2))


class MLP(ABC):
    """What the fast path needs to know of a model: how to build it as a `Stack`.

    `mlp.as_mlp` works that out for ordinary modules. A module that does more, such as preparing
    its inputs, can take the fast path by deriving from this class too.
    """

    head: nn.Module | None = None  # a last layer without weights, which autograd differentiates
    squeezes = False  # whether a single output then loses its axis

    @abstractmethod
    def stack(self, kind: type[DenseStack], weights: Weights, gradients: Weights) -> Stack:
        """The model at these weights, which have a leading axis if `kind` is the batched one."""


class _Span(NamedTuple):
    """The samples that run as one stack, with their loss parameters and those ones' gradients."""

    samples: int | slice
    stack: Stack
    loss_params: dict[str, Tensor]
    loss_grads: dict[str, Tensor]


class DenseRunner(Runner):
    """Runs an MLP as one `DenseStack` for each sample, with no call of the model's `forward`."""

    runs_user_code = False
    _STACK = DenseStack

    def __init__(
        self,
        model: nn.Module,
        mlp: MLP,
        weights: Weights,
        gradients: Weights | None = None,
        spans: Sequence[int | slice] = (),
    ) -> None:
        self._loop = LoopRunner(model, weights, gradients)  # its copies hold the buffers
        self._samples = count_samples(weights)
        self._head, self._squeezes = mlp.head, mlp.squeezes
        loss_names = loss_parameter_names(model, weights)
        self._spans: list[_Span] = []
        for samples in spans or range(self._samples):
            values, grads = select(weights, samples), select(gradients or {}, samples)
            stack = mlp.stack(self._STACK, values, grads)
            loss_params = {name: values[name] for name in loss_names}
            loss_grads = {name: grads[name] for name in loss_names if grads}
            self._spans.append(_Span(samples, stack, loss_params, loss_grads))

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.stack(self._outputs_by_span(batch, output_fn))

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        weights = None if batch.weight is None else weights_by_sample(batch.weight, self._samples)
        sums = []
        for samples, stack, loss_params, loss_grads in self._spans:
            output, activations = stack.forward(*batch.args)
            weight = None if weights is None else weights[samples]
            if value_and_grad and self._head is None:
                total, grad, grads = value_and_grad(output, batch.target, loss_params, weight)
            else:
                row_loss = RowLoss(loss, batch, summed=False)
                total, grad, grads = self._autograd(row_loss, output, loss_params, weight)
            stack.backward(grad, activations)
            for name, buffer in loss_grads.items():
                buffer.add_(grads[name].view_as(buffer))
            sums.append(total)
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def replica(self, sample: int) -> nn.Module:
        return self._loop.replica(sample)

    def replicas(self) -> list[nn.Module]:
        return self._loop.replicas()

    def without_shortcuts(self) -> Runner:
        return self._loop

    def _outputs_by_span(self, batch: Batch, output_fn: OutputFn) -> list[Tensor]:
        return [
            self._apply(output_fn, span.stack.forward(*batch.args)[0], span.loss_params)
            for span in self._spans
        ]

    def _autograd(
        self, loss: RowLoss, output: Tensor, loss_params: Weights, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """What a `ValueAndGrad` gives, for a head and a loss that have no manual gradient."""
        output = output.detach().requires_grad_()
        leaves = {name: value.detach().requires_grad_() for name, value in loss_params.items()}
        copy = output.clone(memory_format=torch.contiguous_format)  # a loss may work in place
        losses = self._apply(loss, copy, leaves)
        sums = (losses if weight is None else losses * weight).sum(-1)
        total = sums.sum() if sums.ndim else sums
        inputs = [output, *leaves.values()]
        grad, *grads = torch.autograd.grad(total, inputs, materialize_grads=True)
        return sums.detach(), grad, dict(zip(leaves, grads, strict=True))

    def _apply(self, output_fn: OutputFn, output: Tensor, loss_params: dict[str, Tensor]) -> Tensor:
        """`output_fn` of the model's output, given the stack's."""
        return output_fn(self._model_output(output), loss_params)

    def _model_output(self, output: Tensor) -> Tensor:
        if self._head is not None:
            output = self._head.forward(output)
        if self._squeezes:
            output = output.squeeze(-1)
        return output.contiguous()  # a loss may take a view of it


class StackedDenseRunner(DenseRunner):
    """Runs an MLP as one `BatchedDenseStack` for each of `spans`, which must be slices."""

    _STACK = BatchedDenseStack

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
        output = span.stack.forward(*batch.args)[0]
        output[1:].mul_(0.5).add_(0.25)
        return self._apply(output_fn, output, span.loss_params)[0]

    def _apply(self, output_fn: OutputFn, output: Tensor, loss_params: dict[str, Tensor]) -> Tensor:
        output = self._model_output(output)
        if not loss_params and isinstance(output_fn, RowLoss):
            return output_fn.of_stacked(output)
        return torch.vmap(output_fn, randomness="different")(output, loss_params)
