"""The units of real targets, given what the model does between its last layers and its output.

That function, the *link*, is found by putting constants in place of those layers' results.

| The link is | The targets are |
|---|---|
| the identity | standardised |
| unbounded, as when the model scales its output | left if they suit it, else brought to it |
| bounded by 0, as exp and softplus are | only scaled, which keeps the bound |
| bounded in any other way | left |
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.engine.units.probe import Probe
from priorwise.engine.units.statistics import measure, without_shift
from priorwise.models.inspection.dataflow import Flow
from priorwise.models.units import Affine, Fold, Units
from priorwise.objective.losses import Loss
from priorwise.objective.losses.loss import same_when_squeezed

_FAR, _FARTHER = 1e2, 1e4
_SAME = 0.02  # relative; loose enough for 16 bits


class _Link(NamedTuple):
    """By column: whether the output may be shifted and scaled, and its own centre and unit."""

    shifts: Tensor
    scales: Tensor
    centre: Tensor
    unit: Tensor


def target_units(
    probe: Probe, loss: Loss, passes_inputs_on: bool
) -> tuple[Affine, list[Fold]] | None:
    """The targets' units and their folds, or None if they are to be left as they are.

    `passes_inputs_on` tells that standardised inputs may be added to the output.
    """
    flow = probe.flow({}, probe.batch)
    last = [flow.layers[index] for index in flow.last]
    if all(layer.is_lookup for layer in last) or not all(map(probe.is_fresh, last)):
        return None
    search = _Search(probe, flow, has_scales=not loss.output_in_target_units)
    target = probe.batch.target
    if not same_when_squeezed(search.locations(flow.output).shape, target.shape):
        return None  # the loss will say why
    return search.best(loss, passes_inputs_on)


class _Search:
    """The trials of one model's output."""

    def __init__(self, probe: Probe, flow: Flow, has_scales: bool) -> None:
        self._probe, self._flow, self._has_scales = probe, flow, has_scales
        self._shape: tuple[int, ...] = ()

    def locations(self, output: Tensor) -> Tensor:
        return output.chunk(2, -1)[0] if self._has_scales else output

    def best(self, loss: Loss, passes_inputs_on: bool) -> tuple[Affine, list[Fold]] | None:
        probe, self._shape = self._probe, self._columns(loss)
        link = self._link(passes_inputs_on)
        parts = [batch.target for batch in probe.sample]
        inliers = 0.5 if loss.resists_outliers else 0.95
        found = measure(parts, probe.row_weights, self._shape, probe.dtype, inliers=inliers)

        def suited(shifts: Tensor) -> Affine:
            size = torch.where(shifts, found.scale, without_shift(found).scale)
            scale = (size / link.unit).where(link.scales, 1.0)
            return Affine((found.shift - scale * link.centre) * shifts, scale, wide=found.wide)

        whole = suited(link.shifts)
        # In the model's own units, how far the targets are from its output.
        gap = (whole.shift + (whole.scale - 1) * link.centre) / link.unit
        is_usual = Affine(gap, whole.scale).is_usual
        # A sum over a sequence is a scaling too, by a length that other rows need not have.
        is_identity = (link.centre.abs() < _SAME) & (link.unit < len(self._flow.last) + _SAME)
        is_plain = bool(((is_identity & (link.unit > 1 - _SAME)) | ~link.shifts).all())
        if not link.scales.any() or (is_usual and not is_plain):
            return None
        is_linear = len(self._flow.last) == len(self._flow.layers)
        choices = [(whole, False), (whole, True)] if is_linear or not whole.wide else []
        if link.shifts.any():
            choices = choices[:1] if is_plain else []
            if is_linear or (found.is_mild and not link.centre.abs().max() > _SAME):
                choices.append((suited(torch.zeros_like(link.shifts)), False))
        for affine, in_logs in [] if self._has_scales else choices:
            if self._folds_exactly(affine, link, in_logs):
                return affine, self._folds(affine, link, in_logs)
        return None if is_usual else (dataclasses.replace(whole, attached=True), [])

    def _columns(self, loss: Loss) -> tuple[int, ...]:
        """The shape of the units: by column, or along the axis of the last layer's units."""
        output, layer = self.locations(self._flow.output), self._flow.layers[self._flow.last[-1]]
        if output.ndim != self._probe.batch.target.ndim or output.ndim < 2:
            return ()
        axis = -1 if output.ndim == 2 or self._has_scales else layer.axis
        if output.ndim > 2 and not self._has_scales:
            is_units = output.ndim > -axis and output.shape[axis] == layer.result.shape[axis]
            if not is_units or (axis != -1 and loss.fixed_noise is not None):
                return ()
        lengths = {batch.target.shape[axis] for batch in self._probe.sample}
        return (*lengths, *[1] * (-1 - axis)) if len(lengths) == 1 and lengths != {1} else ()

    def _output_at(self, values: Callable[[int], Tensor | float]) -> Tensor:
        """The locations, when each last layer's result is replaced by `values` of its place."""
        return self.locations(self._probe.output_at(self._flow.last, values, self._probe.batch))

    def _link(self, passes_inputs_on: bool) -> _Link:
        def at(value: float) -> Tensor:
            output = self._output_at(lambda _: value).detach().cpu().double()
            if not self._shape:
                return output.reshape(-1, 1)
            return output.movedim(-len(self._shape), -1).reshape(-1, self._shape[0])

        zero, up, down = at(0.0), at(1.0), at(-1.0)
        ends = [at(sign * _FARTHER) for sign in (1, -1)]
        near = [at(sign * _FAR) - zero for sign in (1, -1)]
        rises, falls = (
            (~end.isfinite() | ((end - zero).abs() > 1.5 * step.abs())).any(0)
            for end, step in zip(ends, near, strict=True)
        )
        is_open = rises & falls & ((ends[0] - zero) * (ends[1] - zero) < 0).any(0)
        size, slope = torch.maximum(up.abs(), down.abs()).mean(0), (up - down).abs() / 2
        bound = torch.where(rises & falls, zero, torch.where(rises, ends[1], ends[0]))
        rests_on_zero = (rises | falls) & ~is_open & (bound.abs() < _SAME * size).all(0)
        unit = torch.where(is_open, slope.mean(0), size.where(~(rises & falls), 1.0))
        # An offset or an exposure that comes with each row is in the targets' own units.
        has_offset = (zero.amax(0) - zero.amin(0) > _SAME * unit) & is_open
        is_uniform = slope.amax(0) - slope.amin(0) <= _SAME * unit
        scales = (is_open | rests_on_zero) & (~has_offset | passes_inputs_on) & (unit > 0)
        scales &= unit.isfinite()
        shifts = scales & is_open & is_uniform
        centre = zero.mean(0).where(shifts & ~has_offset, 0.0)
        columns = shifts, scales, centre, unit.where(scales, 1.0)
        return _Link(*(each.view(self._shape) for each in columns))

    def _columns_of_units(self) -> dict[int, Tensor]:
        """For each last layer, the column of the output that each of its units feeds."""
        layers = {index: self._flow.layers[index] for index in self._flow.last}
        sizes = {index: layer.result.shape[layer.axis] for index, layer in layers.items()}
        if not self._shape:
            return {
                index: torch.zeros(size, dtype=torch.long, device="cpu")
                for index, size in sizes.items()
            }
        ones = {
            index: torch.ones(sizes[index], device=layer.result.device, requires_grad=True)
            for index, layer in layers.items()
        }
        output = self._output_at(lambda i: ones[i].view(-1, *[1] * (-1 - layers[i].axis)))
        if not output.requires_grad:  # as in TorchScript; a wrong guess will fail its trial
            return {
                index: torch.arange(size, device="cpu") % self._shape[0]
                for index, size in sizes.items()
            }
        columns = torch.arange(self._shape[0], device="cpu").view(self._shape).to(output)
        total, weighted = (
            torch.autograd.grad(
                each.sum(), [*ones.values()], retain_graph=True, materialize_grads=True
            )
            for each in (output, output * columns)
        )
        return {
            index: (b / a).nan_to_num(0, 0, 0).round().clamp(0, self._shape[0] - 1).long().cpu()
            for index, a, b in zip(layers, total, weighted, strict=True)
        }

    def _folds(self, affine: Affine, link: _Link, in_logs: bool) -> list[Fold]:
        """The last layers' folds. `in_logs` takes the scale into the biases, as for an exp."""
        probe, folds = self._probe, {}
        scale, shift = affine.scale.flatten(), affine.shift.flatten()
        if in_logs:
            scale, shift = torch.ones_like(scale), scale.log()
        found = []
        takers = torch.zeros_like(scale)  # how many layers share each column's shift
        for index, columns in self._columns_of_units().items():
            layer = self._flow.layers[index]
            if not layer.matrices:
                return []
            bias = probe.bias(layer, len(columns))
            takers[columns.unique()] += bias is not None
            found.append((layer, columns, bias))
        # Where the link averages the layers, each must take the whole shift.
        averages = in_logs | (link.unit.flatten() < 1 + _SAME)
        shift = shift / takers.clamp(min=1).where(~averages, 1.0)
        for layer, columns, bias in found:
            name = layer.matrices[0]
            shape = probe.weights[name].shape
            axis = 0 if shape[0] == len(columns) and not layer.is_lookup else 1
            if shape[axis] != len(columns):
                return []
            rows = scale[columns].view([-1 if a == axis else 1 for a in range(len(shape))])
            folds[name] = Fold(name, bias, rows, 0.0, scale[columns], shift[columns])
        return [*folds.values()]

    def _folds_exactly(self, affine: Affine, link: _Link, in_logs: bool) -> bool:
        """Whether folded weights give the output in the user's units, for any of this form."""
        probe = self._probe
        shift = (1 + torch.rand_like(affine.shift)) * (affine.shift != 0) * link.unit
        trial = Affine(shift, 1 + (1 + torch.rand_like(affine.scale)) * link.scales)
        units = Units(target=trial, folds=tuple(self._folds(trial, link, in_logs)))
        last = [self._flow.layers[index] for index in self._flow.last]
        calls = [name for layer in last for name in (*layer.matrices, *layer.vectors)]
        if not units.folds or any(self._flow.uses[n] != calls.count(n) for n in units.names):
            return False
        drawn = probe.trial_weights(units)
        for weights in (drawn, drawn | {name: -drawn[name] for name in units.names}):
            expected = units.outputs(probe.flow(weights, probe.batch).output)
            if not probe.agree(expected, probe.flow(units.weights(weights), probe.batch).output):
                return False
        return True
