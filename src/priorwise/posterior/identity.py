"""Tells whether a model is the one that a file was written for, since files hold no code.

A model is described by its tensors and layers, and by its behaviour: what it returns for made-up
inputs. Behaviour sees into the user's own `forward`, and ignores what its classes are called.
"""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.archive import raw_bytes
from priorwise._util.randomness import forked_rng
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import tensors_in
from priorwise.data.sketch import Sketch, fixed_numbers, made_up_batch
from priorwise.models.precision import Precision, at_least_float32, without_autograd
from priorwise.models.replica import forward, replicate, reset_to_eval

_MOST_OUTPUTS = 64
_TF32_ROUNDING = 2**-10  # to which a GPU may round float32's products
_MARGIN = 8  # over the change that rounding is seen to make
_EXCUSED_SHARE = 1 / 8  # of the outputs, since rounding may tip a row over a threshold
_DO_NOTHING_IN_EVAL = ("Identity", "Dropout", "AlphaDropout", "FeatureAlphaDropout")


def model_identity(model: nn.Module, trained: Collection[str]) -> dict[str, Any]:
    """What predictions depend on besides the saved tensors, as plain data."""
    parameters = dict(model.named_parameters())
    tensors = parameters | saved_buffers(model)
    frozen = {name: p.detach() for name, p in parameters.items() if name not in trained}
    return {
        "shapes": {name: list(tensor.shape) for name, tensor in tensors.items()},
        "frozen": {name: _checksum(p) for name, p in frozen.items()},
        "rounded": {n: _checksum(p.bfloat16()) for n, p in frozen.items() if p.is_floating_point()},
        # Users rename their classes, so only torch's layers are compared.
        "layers": {name: type(layer).__name__ for name, layer in torch_layers(model).items()},
    }


def torch_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose classes are torch's own, by name."""
    layers = model.named_modules()
    return {n: m for n, m in layers if type(m).__module__.startswith("torch.nn.modules.")}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a file, as they do in a state dict."""
    persistent = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in persistent}


def _checksum(tensor: Tensor) -> int:
    # As float32, so that a model moved to float64 is still the same model.
    kind = torch.complex64 if tensor.is_complex() else torch.float32
    return zlib.crc32(raw_bytes(tensor.detach().to("cpu", kind).to_dense()))


def model_difference(saved: Mapping[str, Any], given: Mapping[str, Any]) -> str | None:
    """The first way in which the `given` model's identity differs from the saved one, if any."""
    for name, shape in saved["shapes"].items():
        if name not in given["shapes"]:
            return f"the file has {name!r}, which this model lacks"
        if given["shapes"][name] != shape:
            here = tuple(given["shapes"][name])
            return f"{name!r} has shape {tuple(shape)} in the file but {here} in this model"
    for name in given["shapes"].keys() - saved["shapes"].keys():
        return f"this model has {name!r}, which the file lacks"
    for name, kind in saved["layers"].items():
        if given["layers"].get(name, kind) != kind:
            return f"layer {name!r} was a {kind} but here is a {given['layers'][name]}"
    rounded = saved.get("rounded", {})
    for name, checksum in saved["frozen"].items():
        # One of the two may be the other in bfloat16.
        is_rounded = checksum == given["rounded"].get(name)
        if not is_rounded and given["frozen"][name] not in (checksum, rounded.get(name)):
            return f"the frozen parameter {name!r}, which files do not hold, has other values"
    return None


def layer_difference(saved: Mapping[str, Any], model: nn.Module) -> str | None:
    """A layer that a Sequential has gained or lost, which tells models of unknown behaviour."""
    modules, given = dict(model.named_modules()), torch_layers(model)
    added = {n: type(layer).__name__ for n, layer in given.items() if n not in saved["layers"]}
    lost = {name: kind for name, kind in saved["layers"].items() if name not in modules}
    for name, kind in (added | lost).items():
        in_sequence = name and saved["layers"].get(name.rpartition(".")[0]) == "Sequential"
        if in_sequence and not kind.startswith(_DO_NOTHING_IN_EVAL):
            return f"only {'this model' if name in added else 'the file'} has the {kind} {name!r}"
    return None


def behaviour(
    model: nn.Module, weights: Mapping[str, Tensor], sketch: Sketch | None
) -> dict[str, Any] | None:
    """Some of the model's outputs at `weights`, for inputs like the sketched ones, as plain data.

    It is None if the model cannot take made-up inputs, or if it answers at random.
    """
    if sketch is None:
        return None
    try:
        outputs, again = (_outputs(model, weights, sketch, seed=seed) for seed in (0, 1))
    except Exception:  # nothing in a model may keep its posterior from being saved
        return None
    if not (outputs.isfinite().any() and outputs.allclose(again, atol=0, equal_nan=True)):
        return None
    return {"inputs": sketch, "outputs": outputs.tolist(), "rounding": _rounding(model)}


def behaviour_difference(
    saved: Mapping[str, Any], model: nn.Module, weights: Mapping[str, Tensor]
) -> str | None:
    """How the model departs from a saved `behaviour`, by more than rounding can explain."""
    expected = torch.tensor(saved["outputs"], dtype=torch.float64, device="cpu")
    rounding, sketch = max(saved["rounding"], _rounding(model)), saved["inputs"]
    try:
        found = _outputs(model, weights, sketch)
    except Exception as error:
        return f"this one fails on inputs like those of the fit ({error})"
    if found.shape != expected.shape:
        return "this one's output has another shape"
    finite = expected.isfinite()
    gaps = (found - expected)[finite].abs().nan_to_num(torch.inf)
    # Rounding at the end goes by the size of an output, and rounding within by the spread of all.
    within = max(rounding, _TF32_ROUNDING) * expected[finite].std(correction=0)
    tolerance = _MARGIN * (rounding * expected[finite].abs() + within)
    if (gaps > tolerance).double().mean() <= _EXCUSED_SHARE:
        return None
    # Some models magnify rounding, which shows when their weights are rounded otherwise.
    shaken = {n: w * (1 + rounding * fixed_numbers(w.shape).to(w)) for n, w in weights.items()}
    change = (_outputs(model, shaken, sketch) - found)[finite].nan_to_num(0, 0, 0)
    tolerance += _MARGIN * change.square().mean().sqrt()
    if (gaps > tolerance).double().mean() <= _EXCUSED_SHARE:
        return None
    worst = int(gaps.argmax())
    return (
        f"with the same weights and inputs that one returned {expected[finite][worst]:.6g} where "
        f"this one returns {found[finite][worst]:.6g}, so its forward, a layer's setting or an "
        "attribute differs"
    )


def _outputs(
    model: nn.Module, weights: Mapping[str, Tensor], sketch: Sketch, seed: int = 0
) -> Tensor:
    """A few numbers from all over the output."""
    like = at_least_float32(next(iter(weights.values())).new_empty(0))
    with without_autograd(like.device), forked_rng(seed, like.device), uncompiled():
        replica = reset_to_eval(replicate(model, {n: w.clone() for n, w in weights.items()}))
        output = forward(replica, made_up_batch(sketch, like), Precision.of(model))
        flat = torch.cat([tensor.flatten().cpu().double() for tensor in tensors_in(output)])
    count = min(len(flat), _MOST_OUTPUTS)
    return flat[torch.arange(count, device="cpu") * (len(flat) - 1) // max(1, count - 1)]


def _rounding(model: nn.Module) -> float:
    """The relative error of the model's coarsest numbers, or of a GPU's products."""
    floats = [p for p in model.parameters() if p.is_floating_point()]
    coarsest = max(torch.finfo(p.dtype).eps for p in floats)
    return coarsest if floats[0].is_cpu else max(coarsest, _TF32_ROUNDING)
