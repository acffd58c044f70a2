"""Removes whole units: the rows of a dense layer, or the channels of a convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise.compression.draft import Draft, Weights
from priorwise.compression.norms import BATCH_NORMS
from priorwise.compression.outside_use import confirmed
from priorwise.compression.structure import WIDTHS, Layer, Reader, find_layers
from priorwise.errors import ModelError
from priorwise.objective.block import Site

_TRIAL_ROWS = 4


def hidden_layers(draft: Draft, names: str | Sequence[str] | None, data: Any) -> list[Layer]:
    """A layer whose role the graph does not show counts as hidden only if it is named.

    Any `data` serve to watch what the model does with its layers.
    """
    found = [own for own in find_layers(draft.skeleton) if not incoming(draft, own).site.positive]
    if names is None:
        layers = [layer for layer in found if layer.known_hidden]
    else:
        named = set().union(*draft.matches(names))
        layers = [layer for layer in found if f"{layer.name}.weight" in named]
    if not layers:
        raise ModelError(
            f"No hidden layer was found{'' if names is None else f' under {names!r}'}. Neurons "
            "belong to a trained, untied nn.Linear or nn.Conv layer that does not give the "
            "output. If forward cannot be traced, list those layers in names=[...]; otherwise "
            "use unit='weights'."
        )
    with forked_rng(0, draft.like.device):
        batch = None if data is None else next(iter(draft.source(data).batches(_TRIAL_ROWS)))
        return confirmed(draft.skeleton, layers, batch)


def incoming(draft: Draft, layer: Layer) -> Weights:
    return draft.weights[f"{layer.name}.weight"]


def unit_scores(draft: Draft, layer: Layer, by: str) -> Tensor:
    """The root mean square of each unit's incoming weights' scores, and -1 once it is removed."""
    weights = incoming(draft, layer)
    each = weights.signal_to_noise if by == "snr" else weights.mean
    scores = each.flatten(1).square().mean(1).sqrt()
    return scores.masked_fill(weights.removed.flatten(1).all(1), -1.0)


@torch.no_grad()
def remove_units(draft: Draft, layer: Layer, kept: Tensor) -> None:
    """All but the `kept` units lose their inputs, so each gives a constant. Where the layer can
    shrink, its readers take those constants over and the units go."""
    weights, module = incoming(draft, layer), _module(draft, layer.name)
    gone = torch.ones(len(weights.mean), dtype=torch.bool, device=kept.device)
    gone[kept] = False
    weights.remove(gone.view(-1, *[1] * (weights.mean.ndim - 1)).expand_as(weights.mean))
    has_bias = module.bias is not None
    constants = draft.weights[f"{layer.name}.bias"].mean if has_bias else torch.zeros_like(gone)
    constants = constants.to(weights.mean)
    if layer.norm:  # so the unit stays at the centre that the norm gave it
        centres = _module(draft, layer.norm).running_mean
        centres.copy_(constants.where(gone, centres))
    for reader in layer.readers:
        _fold(draft, reader, _carry(draft, reader, constants).where(gone, 0.0))
    for name, axis in layer.resized(draft.skeleton):
        # After a flatten, a reader has several columns for each unit.
        size = draft.weights[f"{name}.weight"].mean.shape[1] if axis else len(gone)
        places = torch.arange(size, device=kept.device).view(len(gone), -1)
        _narrow(draft, name, axis, places[kept].flatten())


def _module(draft: Draft, name: str) -> Any:
    return draft.skeleton.get_submodule(name)


def _carry(draft: Draft, reader: Reader, constants: Tensor) -> Tensor:
    """What the reader sees of units with these constant outputs."""
    values = constants.clone()[None]
    for step in reader.steps:
        own: Any = _module(draft, step) if isinstance(step, str) else step
        if type(own) in BATCH_NORMS:  # whose forward would insist on spatial axes
            values = (values - own.running_mean) / (own.running_var + own.eps).sqrt()
            values = values * own.weight + own.bias if own.affine else values
        elif isinstance(own, nn.PReLU):
            values = values.where(values > 0, values * own.weight)
        else:
            values = own(values)
    return values[0].to(constants)


def _fold(draft: Draft, reader: Reader, constants: Tensor) -> None:
    """Exact, but for the border of a convolution that pads with zeros."""
    weights, module = draft.weights[f"{reader.name}.weight"], _module(draft, reader.name)
    shift = weights.mean.reshape(len(weights.mean), len(constants), -1).sum(2) @ constants
    name = f"{reader.name}.bias"
    if module.bias is not None:
        bias = draft.weights[name]
        bias.mean, bias.origin = bias.mean + shift, bias.origin + shift
        module.bias.data = bias.mean.to(module.bias)
    elif reader.norm:
        _module(draft, reader.norm).running_mean -= shift
    elif shift.any():
        module.bias = nn.Parameter(shift.to(module.weight))
        sigma = weights.sigma.flatten(1).amin(1)
        draft.weights[name] = Weights.of(
            Site(name, tuple(shift.shape)), weights.family, shift, sigma
        )


def _narrow(draft: Draft, name: str, axis: int, kept: Tensor) -> None:
    """Keeps these outputs (axis 0) or inputs (axis 1) of a module."""
    module = _module(draft, name)
    for role, parameter in list(module.named_parameters()):
        if parameter.ndim > axis:
            weights = draft.weights[f"{name}.{role}"]
            weights.narrow(axis, kept)
            setattr(module, role, nn.Parameter(weights.mean.to(parameter)))
    for role, buffer in list(module.named_buffers()):
        if buffer.ndim > axis:
            setattr(module, role, buffer.index_select(axis, kept))
    for width in WIDTHS[axis]:
        if hasattr(module, width):
            setattr(module, width, len(kept))
