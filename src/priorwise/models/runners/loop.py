"""The runners that call the user's `forward` under autograd: in a loop, or batched by vmap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise._util.trees import map_tensors
from priorwise.data.batches import Batch
from priorwise.models.fast_cpu import channels_last, use_fast_layers
from priorwise.models.precision import Precision
from priorwise.models.replica import copy_gradient_hooks, forward, replicate, unwrap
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
from priorwise.models.spectral import SpectralNorms


class _Copy(NamedTuple):
    """A replica at one sample. `rounded` pairs each 16-bit parameter with its float32 source."""

    module: nn.Module
    loss_params: dict[str, Tensor]
    rounded: list[tuple[Tensor, Tensor]]
    norms: SpectralNorms


class LoopRunner(Runner):
    """The reference runner: a copy of the model for each sample, called one after another.

    Each copy's parameters are views of `weights`, and their `.grad`s are views of `gradients`.
    Both are float32 even for a bfloat16 model, which then runs on rounded copies.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        gradients: Weights | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self._model, self._weights, self._gradients = model, weights, gradients or {}
        self._precision = Precision.of(model, autocast)
        self._samples = count_samples(weights)
        self._loss_names = loss_parameter_names(model, weights)
        self._copies: dict[int, _Copy] = {}  # each is made when it is first needed

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.stack([self.output(each, batch, output_fn) for each in range(self._samples)])

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        row_loss, sums = RowLoss(loss, batch, summed=False), []
        weight = None if batch.weight is None else weights_by_sample(batch.weight, self._samples)
        for sample in range(self._samples):
            losses = self.output(sample, batch, row_loss)
            total = (losses if weight is None else losses * weight[sample]).sum(-1)
            (total.sum() if total.ndim else total).backward()
            sums.append(total.detach())
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def output(self, sample: int, batch: Batch, output_fn: OutputFn) -> Tensor:
        """`output_fn` of one sample's output."""
        if sample < self._samples - 1:  # a model may work in place, so only the last gets `batch`
            batch = batch.map(Tensor.clone)
        copy = self._copies.get(sample) or self._make_copy(sample)
        for parameter, weight in copy.rounded:
            parameter.copy_(weight)
        if copy.norms:
            copy.norms.converge()
        return output_fn(self._forward(copy.module, batch), copy.loss_params)

    def replica(self, sample: int) -> nn.Module:
        return (self._copies.get(sample) or self._make_copy(sample)).module

    def replicas(self) -> list[nn.Module]:
        return [self.replica(sample) for sample in range(self._samples)]

    def _forward(self, module: nn.Module, batch: Batch) -> Any:
        return forward(module, batch, self._precision)

    def _make_copy(self, sample: int) -> _Copy:
        weights = select(self._weights, sample)
        module = replicate(self._model, weights)
        loss_params: dict[str, Tensor] = {n: nn.Parameter(weights[n]) for n in self._loss_names}
        leaves = dict(module.named_parameters()) | loss_params
        rounded = [n for n, w in weights.items() if n in leaves and leaves[n].dtype != w.dtype]
        if self._gradients:
            copy_gradient_hooks(self._model, module)
        for name, gradient in select(self._gradients, sample).items():
            # A hook on `.grad` must see only this pass's gradient, and may replace it.
            if name in rounded or compat.accumulation_hooks(leaves[name]):
                leaves[name].register_post_accumulate_grad_hook(_moving_grad_to(gradient))
            else:
                leaves[name].grad = gradient
        pairs = [(leaves[name].data, weights[name]) for name in rounded]
        self._copies[sample] = _Copy(module, loss_params, pairs, SpectralNorms(module, weights))
        return self._copies[sample]


class FastLayersRunner(LoopRunner):
    """The loop on a CPU, with `fast_cpu`'s linear layers and max-pools in each copy."""

    def _make_copy(self, sample: int) -> _Copy:
        copy = super()._make_copy(sample)
        use_fast_layers(copy.module)
        return copy


class ChannelsLastRunner(FastLayersRunner):
    """The same for a convolutional network, whose images it lays out with their channels last."""

    def _forward(self, module: nn.Module, batch: Batch) -> Any:
        output = forward(module, channels_last(batch), self._precision)
        return output.contiguous()  # a loss may take a view of it


class VmapRunner(Runner):
    """Runs each of `spans` of the samples as one batched pass, through one copy of the model."""

    def __init__(
        self,
        model: nn.Module,
        weights: Weights,
        gradients: Weights | None,
        spans: Sequence[slice],
    ) -> None:
        self.loop = LoopRunner(model, weights, gradients)  # its first copy serves every sample
        self.is_batched = True  # until vmap meets something that it cannot do
        self._samples, self._spans = count_samples(weights), spans
        self._loss_names = loss_parameter_names(model, weights)
        self._uses = parameter_uses(model, weights)
        self._chunks: list[dict[str, Tensor]] = []
        for span in spans:
            chunk: dict[str, Tensor] = {
                n: nn.Parameter(w) for n, w in select(weights, span).items()
            }
            for name, gradient in select(gradients or {}, span).items():
                # As .grad, a buffer with gaps between its rows would draw a warning.
                chunk[name].register_post_accumulate_grad_hook(_moving_grad_to(gradient))
            self._chunks.append(chunk)

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.cat([self._run(chunk, batch, output_fn) for chunk in self._chunks])

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        row_loss, sums = RowLoss(loss, batch, summed=False), []
        weight = None if batch.weight is None else weights_by_sample(batch.weight, self._samples)
        for span, chunk in zip(self._spans, self._chunks, strict=True):
            losses = self._run(chunk, batch, row_loss)
            totals = (losses if weight is None else losses * weight[span]).sum(-1)
            totals.sum().backward()
            sums.append(totals.detach())
        return sums[0].view(-1) if len(sums) == 1 else torch.hstack(sums)

    def replica(self, sample: int) -> nn.Module:
        return self.loop.replica(0)

    def replicas(self) -> list[nn.Module]:
        return [self.replica(0)]

    def without_shortcuts(self) -> Runner:
        return self.loop

    def _run(self, chunk: dict[str, Tensor], batch: Batch, output_fn: OutputFn) -> Tensor:
        module = self.loop.replica(0)

        def run_one(weights: dict[str, Tensor]) -> Tensor:
            # A model may work in place, and this pass may have to be made again.
            args, kwargs = map_tensors(Tensor.clone, (batch.args, batch.kwargs))
            # Each use is named here, since torch's tying corrupts a shared submodule.
            parameters = {use: weights[name] for use, name in self._uses.items()}
            output = torch.func.functional_call(module, parameters, args, kwargs, tie_weights=False)
            return output_fn(unwrap(output, batch), {n: weights[n] for n in self._loss_names})

        if self.is_batched:
            try:
                return torch.vmap(run_one, randomness="different")(chunk)
            except RuntimeError:  # as in a branch that the trial did not take
                self.is_batched = False
        return torch.stack([run_one(select(chunk, each)) for each in range(count_samples(chunk))])


def parameter_uses(model: nn.Module, weights: Weights) -> dict[str, str]:
    """For each attribute that holds one of `weights`, that weight's name. Tied ones share it."""
    names = {id(p): name for name, p in model.named_parameters() if name in weights}
    return {
        use: names[id(parameter)]
        for prefix, module in model.named_modules()
        for use, parameter in module.named_parameters(prefix, False, remove_duplicate=False)
        if id(parameter) in names
    }


def _moving_grad_to(buffer: Tensor) -> Callable[[Any], None]:
    """A hook that adds a parameter's gradient to `buffer`, and clears it."""

    def move(parameter: Any) -> None:
        if parameter.grad is not None:
            buffer.add_(parameter.grad)
        parameter.grad = None

    return move
