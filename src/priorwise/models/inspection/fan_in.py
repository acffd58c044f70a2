"""The fan-in prior of each parameter: the centre and sd that would suit its initialisation.

Torch's layers are told by their types. Any other layer is told by running it on made-up inputs.
"""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.randomness import forked_rng
from priorwise._util.runtime import uncompiled
from priorwise.models.statistical import Model

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm),
    *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LayerNorm, nn.GroupNorm, nn.RMSNorm),
)
_BY_ROWS = (nn.Linear, nn.Bilinear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)
_NORM_SCALE_SD = 0.5
_ROWS = 5


class _Kind(NamedTuple):
    """What a layer is, as far as its prior depends on it."""

    norm_scale: str | None = None  # the role of a normalisation's scale
    is_table: bool = False  # whose input is one-hot
    inputs_first: bool = False  # a dense layer that stores its matrix as (in, out), as GPT-2's do


def fan_in_priors(model: nn.Module) -> dict[str, tuple[float, float]]:
    """The centre and sd for each parameter. Of tied layers' priors, the narrowest holds."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    priors: dict[str, tuple[float, float]] = {}
    for module in model.modules():
        own = {role: p for role, p in module.named_parameters(recurse=False) if p.numel()}
        kind = _kind(module, own)
        for role, parameter in own.items():
            name, prior = names[id(parameter)], _prior(module, kind, role, parameter)
            priors[name] = min(prior, priors.get(name, prior), key=lambda pair: pair[1])
    return priors


def _prior(module: nn.Module, kind: _Kind, role: str, parameter: Tensor) -> tuple[float, float]:
    if role == kind.norm_scale:
        # A few layers hold their scale as an offset from 1, or start a branch switched off.
        return (1.0 if parameter.any() else 0.0), _NORM_SCALE_SD
    is_matrix = parameter.ndim > 1 and ("weight" in role or role.startswith("original"))
    if not is_matrix or kind.is_table:
        return 0.0, 1.0
    fan_in = float(math.prod(parameter.shape[1:]))
    if isinstance(module, _TRANSPOSED):
        taps = math.prod(module.kernel_size) / math.prod(module.stride)
        fan_in = max(taps, 1.0) * module.in_channels / module.groups
    elif kind.inputs_first:
        fan_in = parameter.shape[0]
    return 0.0, fan_in**-0.5


def _kind(module: nn.Module, own: Mapping[str, Tensor]) -> _Kind:
    if isinstance(module, _NORMS):
        return _Kind(norm_scale="weight")
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return _Kind(is_table=True)
    is_known = isinstance(module, (*_BY_ROWS, *_TRANSPOSED, Model))
    is_trained = any(parameter.requires_grad for parameter in own.values())
    if is_known or not is_trained or len([*module.parameters()]) > len(own):
        return _Kind()
    like = next(iter(own.values()))
    with torch.no_grad(), forked_rng(0, like.device), uncompiled(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        matrices = [p for p in own.values() if sum(length > 1 for length in p.shape) > 1]
        if not matrices:
            return _Kind(norm_scale=_norm_scale(module, own))
        if len(matrices) > 1 or matrices[0].ndim > 2:
            return _Kind()
        rows, columns = matrices[0].shape
        found = _output(module, torch.zeros(_ROWS, 1, dtype=torch.long, device=like.device))
        if found is not None and found.shape[-1] == columns:
            return _Kind(is_table=True)
        found = _output(module, like.new_ones(_ROWS, rows))
        return _Kind(inputs_first=found is not None and found.shape == (_ROWS, columns))


def _output(module: nn.Module, x: Tensor, changed: str | None = None) -> Tensor | None:
    """A copy's output in training mode, with 1 added to one parameter. None if it fails."""
    try:
        layer = copy.deepcopy(module).train()
        if changed:
            getattr(layer, changed).add_(1)
        output = layer(x.clone())
    except Exception:  # a made-up input need not suit the user's code in any way
        return None
    return output.float() if isinstance(output, Tensor) and output.ndim else None


def _norm_scale(module: nn.Module, own: Mapping[str, Tensor]) -> str | None:
    """If the layer's output ignores the size of its input, the parameter that multiplies it."""
    like = max(own.values(), key=Tensor.numel)
    for shape in ((), (3,), (3, 3)):  # of what follows the features
        x = torch.randn(_ROWS, like.numel(), *shape, device="cpu").to(like)
        for role in own:
            before, after, large = (
                _output(module, *given) for given in ((x,), (x, role), (8 * x, role))
            )
            if before is None or after is None or large is None or after.shape != x.shape:
                break
            multiplies = (after - before).std(0).mean() > 0.1
            if multiplies and (large - after).norm() < 0.05 * after.norm():
                return role
    return None
