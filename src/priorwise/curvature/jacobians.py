"""Each row's derivatives of a model's output in its weights, for any module.

There are three ways. The reference is a backward pass for each row. The others are taken where a
trial shows that they agree with it: a layer's inputs and output gradients, and for the other
parameters one batched pass in which each row has its own copy of them.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.runtime import uncompiled, warnings_as_errors
from priorwise.curvature.layers import Layer, LayerGradients, candidate_layers
from priorwise.data.batches import Batch
from priorwise.errors import ModelError
from priorwise.models.linearised import (
    IgnoringGradientHooks,
    call_with,
    plain_kernels,
    with_true_derivatives,
)
from priorwise.models.precision import Precision, at_least_float32, without_autograd
from priorwise.models.reach import Reach
from priorwise.models.replica import allow_backward, call, refresh, replicate, reset_to_eval, unwrap
from priorwise.models.state import SavedState
from priorwise.objective.block import Site
from priorwise.objective.losses.loss import single_tensor
from priorwise.objective.spectral import LayerLayout, joined

# From the output to the directions to differentiate it along, as (direction, *output.shape).
Directions = Callable[[Tensor], Tensor]
_TRIAL_ROWS = 3
_MOST_NUMBERS = {True: 2**21, False: 2**26}  # for one chunk of rows, on a CPU and elsewhere
_FAILURES = (RuntimeError, ValueError, TypeError, IndexError, KeyError, AssertionError, Warning)


def each_output(output: Tensor) -> Tensor:
    """The `Directions` that pick each of a row's outputs in turn."""
    size = output[0].numel()
    units = torch.diag(output.new_ones(size)).view(size, 1, *output.shape[1:])
    return units.expand(size, *output.shape)


@dataclass(frozen=True)
class RowGradients:
    """For some rows, the gradient of each row's output along each of some directions.

    `layers` holds them as factors, and `others` as (direction, row, weight), by name. Those of a
    positive parameter are in its logarithm.
    """

    output: Tensor
    layers: Mapping[LayerLayout, LayerGradients]
    others: Mapping[str, Tensor]

    def pieces(self, sites: Sequence[Site]) -> dict[str, Tensor]:
        """The gradients in these parameters, each as (direction, row, weight)."""
        names, found = {site.name for site in sites}, dict(self.others)
        for layout, factors in self.layers.items():
            if any(site.name in names for site in layout.sites):
                found |= layout.pieces(factors.matrices())
        return {site.name: found[site.name] for site in sites}

    def dense(self, sites: Sequence[Site]) -> Tensor:
        """The same joined, as (direction, row, weight)."""
        return joined(self.pieces(sites), sites)


class Jacobians:
    """A private copy of a model in eval mode, which gives derivatives in the weights of `sites`.

    Making one runs the trials, on a few rows of `batch`. So keep it, and `load` other weights.

    Attributes:
        module: the copy.
        layouts: the layers whose gradients come as factors.
        outputs: the number of outputs of a row of `batch`.
        work: a rough count of the multiplications for one row and one direction.
    """

    def __init__(
        self,
        model: nn.Module,
        sites: Sequence[Site],
        batch: Batch,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.sites = tuple(sites)
        given = dict(model.named_parameters()) | dict(weights or {})
        self._device = given[self.sites[0].name].device
        with self._differentiating():
            names = {site.name for site in sites} | set(weights or ())
            self.module = replicate(model, {name: given[name].detach().clone() for name in names})
            self._tensors = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            for parameter in self.module.parameters():
                parameter.requires_grad_(False)
            self._leaves = {s.name: self._tensors[s.name].requires_grad_() for s in self.sites}
            self._reach = Reach(with_true_derivatives(self.module))
            self._settle(names)
            self._precision = Precision.of(self.module)
            self._choose(batch.unlabelled().map(Tensor.detach))

    @property
    def weights(self) -> dict[str, Tensor]:
        """The present values of the parameters of `sites`."""
        return {name: leaf.detach() for name, leaf in self._leaves.items()}

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Moves the copy to these values of parameters or buffers."""
        if self._state:
            self._state.restore()
        for name, value in weights.items():
            if name in self._leaves or not isinstance(self._tensors[name], nn.Parameter):
                self._tensors[name].copy_(value)
            else:  # its memory may be the original's
                self._tensors[name].data = value.to(self._tensors[name], copy=True)
        self._settle(weights)

    def _settle(self, changed: Collection[str]) -> None:
        """Brings the copy up to date with new weights, as the state that each pass starts from."""
        refresh(allow_backward(reset_to_eval(self.module)), changed)
        self._state = SavedState(self.module) if self._reach.has_user_code else None

    def _new_pass(self) -> contextlib.AbstractContextManager:
        """A context for a forward pass that meets no cache, and registers no gradient hook."""
        if self._state:
            self._state.restore()
        has_hooks = "register_hook" in self._reach.names
        return IgnoringGradientHooks() if has_hooks else contextlib.nullcontext()

    @torch.no_grad()
    def output(self, batch: Batch) -> Tensor:
        """The output at the present weights."""
        return self._forward(batch.unlabelled())[0]

    def gradients(
        self, batch: Batch, directions: Directions = each_output, differentiable: bool = False
    ) -> RowGradients:
        """The gradients for all the rows at once. Use `chunks` to bound their memory.

        If `differentiable`, they and the output keep their graph, back to the batch's inputs.
        """
        batch = batch.unlabelled()
        with self._differentiating(), plain_kernels(differentiable):
            output, calls = self._forward(batch, self._layers)
            along = directions(output.detach())
            layers = self._of_layers(self._layers, calls, output, along, batch.rows, differentiable)
            others = self._of_others(batch, output, along, differentiable) if self._others else {}
            for site in self._others:
                if site.positive:
                    value = self._leaves[site.name].detach().view(-1)
                    others[site.name] = others[site.name] * value
        return RowGradients(output if differentiable else output.detach(), layers, others)

    def chunks(self, batch: Batch, directions: int, dense: bool = True) -> list[Batch]:
        """The batch in pieces whose gradients fit a bounded memory, as factors unless `dense`."""
        if not self._separable:
            return [batch]
        numbers = directions * (self._numbers + dense * sum(site.size for site in self.sites))
        rows = max(1, _MOST_NUMBERS[self._device.type == "cpu"] // (numbers + self._inputs))
        return batch.split(rows)

    def matrix(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The output, and its whole Jacobian as (row, output, weight)."""
        found = [self.gradients(chunk) for chunk in self.chunks(batch, self.outputs)]
        matrices = [each.dense(self.sites).transpose(0, 1) for each in found]
        return torch.cat([each.output for each in found]), torch.cat(matrices)

    @contextlib.contextmanager
    def _differentiating(self) -> Iterator[None]:
        with without_autograd(self._device), torch.enable_grad(), uncompiled():
            yield

    def _forward(
        self, batch: Batch, layers: Sequence[Layer] = ()
    ) -> tuple[Tensor, list[list[tuple[Tensor, Tensor]]]]:
        """The output, and for each layer the input and the output of each of its calls."""

        def record(calls: list, module: nn.Module, args: tuple, output: Any) -> Any:
            if args and isinstance(output, Tensor) and output.requires_grad:
                calls.append((args[0], output))
                return output.clone()  # the next layer may work in place
            return output

        calls: list[list[tuple[Tensor, Tensor]]] = [[] for _ in layers]
        with self._new_pass(), contextlib.ExitStack() as hooks:
            for layer, seen in zip(layers, calls, strict=True):
                hook = functools.partial(record, seen)
                hooks.enter_context(layer.module.register_forward_hook(hook, prepend=True))
            output = call(self.module, batch.map(Tensor.clone), self._precision)
        output = single_tensor(output, "a linearised posterior")
        if output.numel() % batch.rows:
            raise ModelError(
                f"For {batch.rows} rows the model's output has shape {tuple(output.shape)}, which "
                "cannot be linearised row by row. Have it return one row for each."
            )
        return output, calls

    def _of_layers(
        self,
        layers: Sequence[Layer],
        calls: Sequence[Sequence[tuple[Tensor, Tensor]]],
        output: Tensor,
        along: Tensor,
        rows: int,
        differentiable: bool = False,
    ) -> dict[LayerLayout, LayerGradients]:
        grads = iter(
            _backward(output, [y for each in calls for _, y in each], along, differentiable)
        )
        found = {}
        for layer, each in zip(layers, calls, strict=True):
            pairs = [(x if differentiable else x.detach(), next(grads)) for x, _ in each]
            if pairs:
                found[layer.layout] = layer.gradients(pairs, rows)
            else:  # these rows took another branch
                units, inputs = layer.layout.shape
                nothing = (
                    output.new_zeros(rows, 1, inputs),
                    along.new_zeros(len(along), rows, 1, units),
                )
                found[layer.layout] = LayerGradients(*nothing)
        return found

    def _of_others(
        self, batch: Batch, output: Tensor, along: Tensor, differentiable: bool
    ) -> dict[str, Tensor]:
        names, by_row = (
            [site.name for site in self._others],
            along.reshape(len(along), batch.rows, -1),
        )
        can_be_cut = self._separable and not batch.ragged_rows
        if self._batched and can_be_cut:
            with contextlib.suppress(*_FAILURES):  # whatever vmap cannot do, the loop can
                return self._by_vmap(batch, by_row, names, differentiable)
        rows = []
        for row in range(batch.rows):
            if can_be_cut:
                alone = self._forward(batch.select(slice(row, row + 1)))[0]
                rows.append(self._of_one_row(alone, by_row[:, [row]], 0, names, differentiable))
            else:
                rows.append(self._of_one_row(output, by_row, row, names, differentiable))
        return {name: torch.stack([each[name] for each in rows], 1) for name in names}

    def _of_one_row(
        self,
        output: Tensor,
        by_row: Tensor,
        row: int,
        names: Sequence[str],
        differentiable: bool = False,
    ) -> dict[str, Tensor]:
        """The reference: one row's gradients, each as (direction, weight)."""
        own = output.reshape(by_row.shape[1:])[row]
        grads = _backward(own, [self._leaves[n] for n in names], by_row[:, row], differentiable)
        return {
            n: at_least_float32(g.reshape(len(g), -1)) for n, g in zip(names, grads, strict=True)
        }

    def _by_vmap(
        self, batch: Batch, by_row: Tensor, names: Sequence[str], differentiable: bool = False
    ) -> dict[str, Tensor]:
        def one_row(weights: dict[str, Tensor], args: tuple, kwargs: dict) -> Tensor:
            row = Batch(args, kwargs).map(lambda tensor: tensor[None].clone())
            function = functools.partial(call_with, self.module, weights)
            return unwrap(self._precision.call(function, row.args, row.kwargs), row).flatten()

        leaves = {name: self._leaves[name].detach() for name in names}
        copies = {n: w.expand(batch.rows, *w.shape).requires_grad_() for n, w in leaves.items()}
        # vmap warns where it falls back to a loop.
        with self._new_pass(), warnings_as_errors(), plain_kernels(True):
            output = torch.vmap(one_row)(copies, batch.args, batch.kwargs)
            grads = _backward(output, [*copies.values()], by_row, differentiable)
        flat = (at_least_float32(grad.reshape(len(grad), batch.rows, -1)) for grad in grads)
        return dict(zip(names, flat, strict=True))

    # The trials.

    def _choose(self, batch: Batch) -> None:
        few = batch
        if not batch.ragged_rows:
            few = batch.map(lambda t: t[torch.arange(_TRIAL_ROWS, device=t.device) % batch.rows])
        self._separable = not batch.ragged_rows and self._is_separable(batch, few)
        trial = few if self._separable else batch
        candidates = candidate_layers(self.module, self.sites)
        output, calls = self._forward(trial, candidates)
        generator = torch.Generator().manual_seed(0)
        along = torch.randn(1, *output.shape, generator=generator, device="cpu").to(output)
        by_row, row = along.reshape(1, trial.rows, -1), min(1, trial.rows - 1)
        expected = self._of_one_row(output, by_row, row, [*self._leaves])
        grads = iter(_backward(output, [y for each in calls for _, y in each], along, False))

        def agrees(found: Mapping[str, Tensor]) -> bool:
            return all(self._close(found[name][:, row], expected[name]) for name in found)

        self._layers: list[Layer] = []
        self._numbers = self._inputs = 0  # that a row takes: for each direction, and for all
        self.work = sum(parameter.numel() for parameter in self.module.parameters())
        for candidate, each in zip(candidates, calls, strict=True):
            pairs = [(x.detach(), next(grads)) for x, _ in each]
            if not self._separable and any(len(x) != trial.rows for x, _ in pairs):
                continue  # the next batch may divide its positions otherwise
            for layer in (candidate, dataclasses.replace(candidate, row_axis=1)) if pairs else ():
                with contextlib.suppress(*_FAILURES):
                    factors = layer.gradients(pairs, trial.rows)
                    if agrees(layer.layout.pieces(factors.matrices())):
                        self._keep(layer, factors)
                        break
        self.layouts = [layer.layout for layer in self._layers]
        covered = {site for layout in self.layouts for site in layout.sites}
        self._others = [site for site in self.sites if site not in covered]
        self._numbers += sum(site.size for site in self._others)
        self.outputs, self._batched = by_row.shape[-1], False
        self._numbers += self.outputs
        if self._others and self._separable:
            with contextlib.suppress(*_FAILURES):
                self._batched = agrees(self._by_vmap(few, by_row, [s.name for s in self._others]))

    def _keep(self, layer: Layer, factors: LayerGradients) -> None:
        positions, (units, inputs) = factors.inputs.shape[1], layer.layout.shape
        self._layers.append(layer)
        self._numbers += positions * units + (units * inputs if positions > 1 else 0)
        self._inputs += positions * inputs
        self.work += (positions - 1) * units * inputs

    @torch.no_grad()
    def _is_separable(self, batch: Batch, few: Batch) -> bool:
        """Whether a row's output is the same alone. In a graph network, for one, it is not."""
        try:
            together = self._forward(few)[0].reshape(few.rows, -1)
            alone = [self._forward(few.select(slice(row, row + 1)))[0] for row in range(few.rows)]
            return self._close(torch.stack([each.flatten() for each in alone]), together)
        except _FAILURES:
            self._forward(batch)  # explains a batch that the model cannot take at all
            return False

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        tolerance = (1e-3 if expected.is_cpu else 1e-2) if self._precision.is_plain else 0.1
        found, expected = (each.nan_to_num(0.0, 0.0, 0.0) for each in (found, expected))
        error = (found - expected).abs().max() if found.shape == expected.shape else torch.inf
        return bool(error <= tolerance * expected.abs().max())


def _backward(
    output: Tensor, inputs: Sequence[Tensor], along: Tensor, differentiable: bool
) -> list[Tensor]:
    """The gradient in each of `inputs` along each direction, stacked. An unused input's is 0."""
    if not (inputs and output.requires_grad):
        return [each.new_zeros(len(along), *each.shape) for each in inputs]
    options = {"retain_graph": True, "create_graph": differentiable, "materialize_grads": True}
    grads = [torch.autograd.grad(output, inputs, each, **options) for each in along]
    return [torch.stack(each) for each in zip(*grads, strict=True)]
