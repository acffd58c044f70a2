"""Replicas, which are private copies of the user's module, and how to call one on a batch.

The original is never changed.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from priorwise._util import compat
from priorwise._util.trees import tensors_in
from priorwise.data.batches import Batch
from priorwise.errors import DataError, ModelError, PriorwiseError
from priorwise.models.fast_cpu import remove_fast_layers
from priorwise.models.precision import Precision, at_least_float32, without_autograd
from priorwise.models.spectral import SpectralNorms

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


def without_ddp(model: nn.Module) -> nn.Module:
    """The model within a `DistributedDataParallel`, whose work a fit does by itself."""
    return model.module if isinstance(model, DistributedDataParallel) else model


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
    try:
        # With gradients, TorchScript's copies would lead back to the originals.
        with torch.no_grad(), _CopyingWithoutGraphs():
            for module in reversed(list(model.modules())):
                if isinstance(module, DistributedDataParallel):
                    stand_ins[id(module)] = _inert_wrapper(copy.deepcopy(module.module, stand_ins))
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
        elif isinstance(module, nn.DataParallel):
            module.device_ids = []
        # In eval mode these would take paths of their own, which differ from what was trained:
        # padded positions become 0, additive masks are read as booleans, and overrides are skipped.
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
    return replica


class _CopyingWithoutGraphs(TorchFunctionMode):
    """Lets `copy.deepcopy` take compressed sparse tensors, and results kept from a pass."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and (
            not args[0].is_leaf or args[0].layout != torch.strided
        ):
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _inert_wrapper(module: nn.Module) -> nn.Module:
    """A wrapper that only calls the module, and keeps its parameters' names as they were."""
    wrapper = nn.DataParallel.__new__(nn.DataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids, wrapper.training = module, [], module.training
    return wrapper


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether anything is registered to see or change its gradient."""
    return bool(compat.gradient_hooks(parameter) or compat.accumulation_hooks(parameter))


def copy_gradient_hooks(model: nn.Module, replica: nn.Module) -> None:
    """Registers the hooks of the model's parameters on the replica's. A copy has none."""
    for name, source in model.named_parameters():
        if has_gradient_hooks(source):
            target = replica.get_parameter(name)
            required = target.requires_grad
            target.requires_grad_()
            for hook in (compat.gradient_hooks(source) or {}).values():
                target.register_hook(hook)
            for hook in (compat.accumulation_hooks(source) or {}).values():
                target.register_post_accumulate_grad_hook(hook)
            target.requires_grad_(required)


@torch.no_grad()
def refresh(replica: nn.Module, names: Collection[str]) -> nn.Module:
    """Updates what torch's reparametrisations derive from the parameters in `names`."""
    SpectralNorms(replica, names).converge()
    for layer in replica.modules():
        for hook in compat.forward_pre_hooks(layer):
            if type(hook).__module__.startswith("torch.nn.utils."):  # each sets a `weight`
                hook(layer, ())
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


def count_rows(model: nn.Module, batch: Batch) -> int:
    """The number of examples in ragged inputs, which is the length of the model's output."""
    with without_autograd(next(model.parameters()).device):
        output = tensors_in(call(replicate(model, {}), batch.map(Tensor.clone)))[0]
    return len(output) if output.ndim else 1


def call(model: nn.Module, batch: Batch, precision: Precision | None = None) -> Any:
    """`forward` for data that the model has not seen before, which explains a mismatch."""
    try:
        return forward(model, batch, precision or Precision.of(model))
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError | PriorwiseError):
            raise
        inputs = batch.unlabelled().named()
        given = "; ".join(f"{name} of shape {tuple(t.shape)} and {t.dtype}" for name, t in inputs)
        raise DataError(
            f"The model fails on a batch with {given or 'no input'}: {error}. "
            "Check the data's shape against the model's, and cast integer features to float."
        ) from error
