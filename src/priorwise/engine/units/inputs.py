"""The units of a model's real inputs: which entries share one, and how it folds into a layer."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from priorwise._util.trees import tensors_in
from priorwise.engine.units.probe import Probe
from priorwise.engine.units.statistics import measure, without_shift
from priorwise.models.inspection.dataflow import InputFlow, Layer
from priorwise.models.units import Affine, Fold, Units

_MOST_COLUMNS = 2**14  # more entries than this are pixels, which share their units


def input_units(probe: Probe, key: int | str) -> tuple[Affine, list[Fold]] | None:
    """One input's units and their folds, or None if it is to be left as it is."""
    parts = [part for batch in probe.sample for part in batch.inputs().get(key, ())]
    if not all(_is_real(part) and part.ndim == parts[0].ndim for part in parts):
        return None
    shape, flow = _grouping(probe, key, parts)
    read = {int(mark) for _, marks in flow.readers for mark in marks.unique().tolist()}
    kept = set(flow.treated)
    for layer, marks in flow.readers:
        kept |= set() if probe.is_fresh(layer) else set(map(int, marks.unique().tolist()))
    free = torch.tensor(
        [g in read and g not in kept for g in range(1, math.prod(shape) + 1)], device="cpu"
    )
    if not free.any():
        return None
    weights = [None] * len(parts) if probe.batch.ragged_rows else probe.row_weights
    free, found = free.view(shape), measure(parts, weights, shape, probe.dtype)

    def where_free(affine: Affine) -> Affine:
        return Affine(affine.shift * free, affine.scale.where(free, 1.0), wide=affine.wide)

    # People read the weights of a model without hidden layers, so it is never wrapped.
    is_linear = len(flow.last) == len(flow.layers)
    whole = where_free(found)
    choices = [whole] if is_linear or not whole.wide else []
    choices += [where_free(without_shift(found))] if is_linear or whole.is_mild else []
    for affine in choices:
        if _folds_exactly(probe, key, flow, affine):
            return affine, _folds(probe, flow, affine)
    if is_linear or whole.is_usual:
        return None
    return dataclasses.replace(whole, attached=True), []


def _is_real(x: object) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return is_dense and x.is_floating_point() and x.ndim > 0 and x.numel() > 0  # type: ignore[attr-defined]


def _grouping(probe: Probe, key: int | str, parts: list[Tensor]) -> tuple[tuple, InputFlow]:
    """The finest shape of units under which each feature of the first layers has a single unit.

    That is by column for a dense layer, and by channel for a convolution or along a sequence.
    """
    tried = []
    for shape in _shapes(parts):
        groups = torch.arange(1, math.prod(shape) + 1, device="cpu").view(shape)
        flow = InputFlow(probe.model, key, groups).run(probe.batch)
        if flow.readers and all(_features(*reader) is not None for reader in flow.readers):
            return shape, flow
        tried.append((shape, flow))
    return tried[-1]


def _shapes(parts: list[Tensor]) -> Iterator[tuple[int, ...]]:
    """Each entry, the last axis, the second axis, and the whole. Axes that vary are left out."""
    axes = parts[0].ndim - 1
    lengths = [{part.shape[axis + 1] for part in parts} for axis in range(axes)]
    fixed = [min(each) if len(each) == 1 else 1 for each in lengths]
    shapes = [fixed, fixed[-1:], fixed[:1] + [1] * (axes - 1), []]
    for shape in dict.fromkeys(map(_without_leading_ones, shapes)):
        if math.prod(shape) <= _MOST_COLUMNS:
            yield shape


def _without_leading_ones(shape: list[int]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape[:1] == [1] else tuple(shape)


def _features(layer: Layer, marks: Tensor) -> Tensor | None:
    """The group of each of the layer's input features, unless some feature mixes groups."""
    if marks.ndim < -layer.axis:
        return None
    by_feature = marks.movedim(layer.axis, 0).reshape(marks.shape[layer.axis], -1).long().cpu()
    largest = by_feature.amax(1, keepdim=True)
    return largest[:, 0] if ((by_feature == largest) | (by_feature == 0)).all() else None


def _folds(probe: Probe, flow: InputFlow, affine: Affine) -> list[Fold]:
    """The folds that the first layers would need if they are dense, convolutional or recurrent."""
    one = affine.scale.new_ones(1)
    scales = torch.cat([one, affine.scale.flatten()])
    shifts = torch.cat([0 * one, affine.shift.flatten()])
    folds: dict[str, Fold] = {}
    for layer, marks in flow.readers:
        features = _features(layer, marks)
        if features is None or not layer.matrices or not probe.is_fresh(layer):
            continue
        name = layer.matrices[0]
        outputs, inputs, *kernel = probe.weights[name].shape
        sets = len(features) // inputs  # of a grouped convolution
        if not sets or sets * inputs != len(features) or outputs % sets:
            continue
        groups = features.view(sets, inputs, *[1] * len(kernel))
        groups = groups.repeat_interleave(outputs // sets, 0) if sets > 1 else groups
        fold = Fold(name, probe.bias(layer, outputs), 1 / scales[groups], shifts[groups])
        folds[name] = fold
        if (backward := f"{name}_reverse") in layer.matrices:  # of a recurrent layer
            bias = fold.bias and f"{fold.bias}_reverse"
            folds[backward] = dataclasses.replace(fold, weight=backward, bias=bias)
    return [*folds.values()]


def _folds_exactly(probe: Probe, key: int | str, flow: InputFlow, affine: Affine) -> bool:
    """Whether folded weights give every layer the same result, for any units of this form."""
    moved = (affine.scale != 1) | (affine.shift != 0)
    shift = (1 + torch.rand_like(affine.shift)) * (affine.shift != 0)
    trial = Affine(shift, 1 + (1 + torch.rand_like(affine.scale)) * moved)
    units = Units(folds=tuple(_folds(probe, flow, trial)))
    layers = {layer for layer, _ in flow.readers}
    calls = Counter(name for layer in layers for name in (*layer.matrices, *layer.vectors))
    if flow.added or not units.folds or any(flow.uses[n] != calls[n] for n in units.names):
        return False
    batch = probe.batch.map_input(key, lambda x: torch.randn_like(x).where(moved.to(x.device), x))
    weights = probe.trial_weights(units)
    plain = probe.flow(weights, batch)
    batch = batch.map_input(key, lambda x: trial.shift.to(x) + trial.scale.to(x) * x)
    folded = probe.flow(units.weights(weights), batch)
    results = [
        [*(layer.result for layer in each.layers), *tensors_in(each.output)]
        for each in (plain, folded)
    ]
    return len(results[0]) == len(results[1]) and all(map(probe.agree, *results))
