"""Tells whether a saved posterior belongs to a model."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def identity(model: nn.Module, trained: Collection[str]) -> dict[str, Any]:
    """What predictions depend on besides the saved tensors, as plain data."""
    parameters = dict(model.named_parameters())
    return {
        "shapes": {name: list(t.shape) for name, t in (parameters | saved_buffers(model)).items()},
        "frozen": {name: _checksum(p) for name, p in parameters.items() if name not in trained},
        # Users rename their own classes, so only torch's layers are compared.
        "layers": {
            name: type(module).__name__
            for name, module in model.named_modules()
            if type(module).__module__.startswith("torch.nn.modules.")
        },
    }


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    persistent = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _checksum(tensor: Tensor) -> int:
    # As float32, so that a model moved to float64 is still the same model.
    return zlib.crc32(tensor.detach().to("cpu", torch.float32).contiguous().view(-1).numpy().data)


def difference(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """The first way in which a model differs from the one that was saved."""
    for name, shape in saved["shapes"].items():
        if name not in own["shapes"]:
            return f"the file has {name!r}, which this model lacks"
        if own["shapes"][name] != shape:
            here = tuple(own["shapes"][name])
            return f"{name!r} has shape {tuple(shape)} in the file but {here} in this model"
    for name in own["shapes"].keys() - saved["shapes"].keys():
        return f"this model has {name!r}, which the file lacks"
    for name, kind in saved["layers"].items():
        if own["layers"].get(name, kind) != kind:
            return f"layer {name!r} was a {kind} but here is a {own['layers'][name]}"
    for name, checksum in saved["frozen"].items():
        if own["frozen"][name] != checksum:
            return f"the frozen parameter {name!r}, which files do not hold, has other values"
    return None
