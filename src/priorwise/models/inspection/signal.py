"""Starting weights under which a deep network's output still depends on its input.

Torch's default initialisation shrinks the signal by more than half in each layer, until the noise
of the weights drowns it. Rescaling layer by layer on a batch (Mishkin and Matas, 2016) suits any
activation, and leaves alone a network whose residual connections or norms carry the signal.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.models.inspection.dataflow import Flow

_ROWS = 64
_LEAST_SHARE = 0.05  # of the first layer's signal, that must reach the last
_SIGNAL = 0.5  # where saturating activations are still nearly linear
_LARGEST_GAIN = 10.0  # a sigmoid needs 7


def restoring_signal(
    model: nn.Module, batch: Batch, fresh: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """New values for some of the `fresh` parameters, or none if the signal gets through."""
    batch = batch.select(slice(_ROWS))
    if batch.rows < 2:
        return {}
    with torch.random.fork_rng([]):
        plain = Flow(model, batch_statistics=True).run(batch)
    if not plain.last:
        return {}
    first, last = plain.layers[0], [plain.layers[index] for index in plain.last]
    arriving = max(_signal(layer.input, layer.axis) for layer in last)
    if not arriving < _LEAST_SHARE * _signal(first.result, first.axis):
        return {}
    restored: dict[str, Tensor] = {}

    def rescaled(index: int, result: Tensor) -> Tensor:
        layer = plain.layers[index] if index < len(plain.layers) else last[0]
        names, signal = [*layer.matrices, *layer.vectors], _signal(result, layer.axis)
        is_simple = len(layer.matrices) == 1 and len(names) <= 2 and not layer.is_lookup
        is_own = all(name in fresh and plain.uses[name] == 1 for name in names)
        if layer in last or not (is_simple and is_own and 0 < signal < _SIGNAL):
            return result
        gain = min(_LARGEST_GAIN, _SIGNAL / signal)
        restored[names[0]] = gain * fresh[names[0]]
        if not layer.vectors:
            return gain * result
        # Each unit keeps its own small bias, and loses the offset that the layers before gave it.
        bias, mean = fresh[names[1]], _by_feature(result, layer.axis).mean(1)
        if bias.shape != mean.shape:
            return gain * result
        restored[names[1]] = gain * (bias - mean) + bias
        return gain * result + (bias - gain * mean).view(-1, *[1] * (-1 - layer.axis)).to(result)

    with torch.random.fork_rng([]):
        Flow(model, replace=rescaled, batch_statistics=True).run(batch)
    return restored


def _by_feature(values: Tensor, axis: int) -> Tensor:
    values = values.detach().to_dense().float().movedim(max(axis, -values.ndim), 0)
    return values.reshape(len(values), -1)


def _signal(values: Tensor, axis: int) -> float:
    """How much a typical feature varies between examples."""
    return float(_by_feature(values, axis).var(1, correction=0).mean().sqrt())
