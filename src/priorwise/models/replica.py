"""Replicas, which are private copies of the user's module, and how to call one on a batch.

The original is never changed.
"""

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError, PriorwiseError
from priorwise.models.fast_cpu import remove_fast_layers
from priorwise.models.precision import Precision, at_least_float32

_TRAINABLE_TOGETHER = ({torch.float32, torch.bfloat16}, {torch.float64})
# Calling it returns None. Unlike a function of ours, it leaves no private name in a pickle.
do_nothing = type(None)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that get a posterior. A tied one appears once, under its first name."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    found = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if any(nn.parameter.is_lazy(p) for p in found.values()):
        raise ModelError("The model has lazy layers. Call it once on a batch to give them shapes.")
    found = {name: p for name, p in found.items() if p.numel()}
    if not found:
        raise ModelError("The model has no trainable parameter. Set requires_grad on at least one.")
    kinds = {(p.dtype, p.device) for p in found.values()}
    dtypes, devices = map(set, zip(*kinds, strict=True))
    if len(devices) > 1 or not any(dtypes <= allowed for allowed in _TRAINABLE_TOGETHER):
        listed = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
        raise ModelError(
            f"The trainable parameters are {listed}. They must be float32 or bfloat16, or all "
            "float64, on one device: call model.to(device, torch.float32)."
        )
    return found


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """Every name of each trainable parameter."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return {name: names[id(parameter)] for name, parameter in trainable(model).items()}


def replicate(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A copy whose named parameters and buffers share memory with `weights`.

    Ties survive, other buffers are copied, and the other parameters are shared with `model`.
    A bfloat16 parameter stays so: a wider weight is rounded into a copy.
    """
    weights = dict(weights)
    for name, parameter in model.named_parameters():
        if name in weights and parameter.dtype == torch.bfloat16:
            weights[name] = weights[name].to(parameter.dtype)
    stand_ins: dict[int, Any] = {}
    rewritten = {id(p) for m in model.modules() if _rewrites(m) for p in m.parameters(False)}
    for name, parameter in model.named_parameters():
        source = weights.get(name, parameter)
        source = source.clone() if id(source) in rewritten else source
        stand_ins[id(parameter)] = nn.Parameter(source.detach(), requires_grad=name in weights)
    stand_ins |= {id(b): weights[name] for name, b in model.named_buffers() if name in weights}
    for module in model.modules():
        # Results that a module keeps from its last pass cannot be copied with their graph.
        for value in itertools.chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                stand_ins[id(value)] = value.detach().clone()
            elif isinstance(value, Tensor) and value.layout != torch.strided:
                stand_ins.setdefault(id(value), value.clone())  # deepcopy fails on compressed ones
    try:
        with torch.no_grad():  # or TorchScript's copies would lead back to the originals
            replica = copy.deepcopy(model, stand_ins)
    except Exception as error:
        raise ModelError(
            f"The model cannot be copied ({error}), and priorwise trains a copy. Remove the "
            "attribute that copy.deepcopy fails on, such as an open file or a lock."
        ) from error
    for name, parameter in replica.named_parameters():
        # TorchScript modules copy themselves without consulting the stand-ins.
        parameter.requires_grad_(name in weights)
        if name in weights and parameter.data_ptr() != weights[name].data_ptr():
            parameter.data = weights[name].detach()
    remove_fast_layers(replica)
    for module in replica.modules():
        if isinstance(module, nn.RNNBase):  # it would move the weights out of our memory
            module.flatten_parameters = do_nothing  # type: ignore[method-assign]
    return replica


def _rewrites(layer: nn.Module) -> bool:
    """Whether the layer may change even its frozen weights.

    An embedding with a max_norm does, and so does an adapter that merges into them for eval mode.
    """
    return bool(getattr(layer, "max_norm", None)) or type(layer).train is not nn.Module.train


def reset_to_eval(replica: nn.Module) -> nn.Module:
    """Sets eval mode by way of training mode, where layers drop what they have cached."""
    return replica.train().eval()


def allow_backward(replica: nn.Module) -> nn.Module:
    """Makes a replica in eval mode differentiable, which cuDNN's recurrent layers are not.

    In training mode without dropout they compute the same.
    """
    for layer in replica.modules():
        if isinstance(layer, nn.RNNBase) and not layer.training:
            layer.training, layer.dropout = True, 0.0
    return replica


def unwrap(output: Any, batch: Batch) -> Any:
    """A model's output as a loss takes it: the logits, in at least float32, with a row axis."""
    if isinstance(output, Tensor):
        if output.shape[:1] != (1,) and batch.rows == 1:  # a squeeze() took the row axis
            output = output[None]
        return at_least_float32(output)
    output = logits_of(output)
    return at_least_float32(output) if isinstance(output, Tensor) else output


def logits_of(output: Any) -> Any:
    """The logits of a Hugging Face output. Any other output is returned as it is."""
    if isinstance(output, tuple) and len(output) == 1:
        return output[0]
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def forward(model: Callable[..., Any], batch: Batch, precision: Precision) -> Any:
    """Calls the model on a batch, and unwraps its output."""
    return unwrap(precision.call(model, batch.args, batch.kwargs), batch)


def call(model: nn.Module, batch: Batch, precision: Precision | None = None) -> Any:
    """`forward` for data that the model has not seen before, which explains a mismatch."""
    try:
        return forward(model, batch, precision or Precision.of(model))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError | PriorwiseError):
            raise
        inputs = batch._replace(target=None, weight=None).named()
        given = "; ".join(f"{name} of shape {tuple(t.shape)} and {t.dtype}" for name, t in inputs)
        raise DataError(
            f"The model fails on a batch with {given or 'no input'}: {error}. "
            "Check the data's shape against the model's, and cast integer features to float."
        ) from error
