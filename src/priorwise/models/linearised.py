"""A network's linearisation in its weights, f(x; mu) + J(x) (w - mu), as a module of its own."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from priorwise._util import compat
from priorwise._util.runtime import uncompiled
from priorwise._util.trees import map_tensors
from priorwise.models.replica import allow_backward, logits_of
from priorwise.models.state import keeping_nothing

# In float64 the quotient is then good to eight digits, and hardly ever straddles a ReLU's kink.
_STEP = 2.0**-27


def call_with(model: nn.Module, weights: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the model with these tensors in place of the parameters or buffers of those names."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    stand_ins = {id(own[name]): weight for name, weight in weights.items()}
    # Each use is named here, since torch's tying corrupts a shared submodule.
    uses = {
        use: stand_ins[id(tensor)]
        for prefix, module in model.named_modules()
        for listed in (module.named_parameters, module.named_buffers)
        for use, tensor in listed(prefix, False, remove_duplicate=False)
        if id(tensor) in stand_ins
    }
    return torch.func.functional_call(model, uses, args, kwargs, tie_weights=False)


def plain_kernels(wanted: bool = True) -> contextlib.AbstractContextManager:
    """A context in which attention avoids the fused kernels, which have only a first derivative."""
    return sdpa_kernel(SDPBackend.MATH) if wanted else contextlib.nullcontext()


def with_true_derivatives(replica: nn.Module) -> nn.Module:
    """Removes its backward hooks, which steer training but are no part of the function."""
    for layer in replica.modules():
        compat.remove_backward_hooks(layer)
    return replica


class IgnoringGradientHooks(TorchFunctionMode):
    """The same for the hooks that a `forward` puts on its activations."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if function is Tensor.register_hook:
            return RemovableHandle(OrderedDict())
        return function(*args, **(kwargs or {}))


class LinearisedModel(nn.Module):
    """The linearisation of `network` around its own weights, evaluated a step away from them.

    `steps` gives w - mu for each parameter that moves. Several of these may share one network.
    """

    def __init__(self, network: nn.Module, steps: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.network, self.names = network, list(steps)
        own = dict(network.named_parameters())
        self.steps = nn.ParameterList(
            nn.Parameter(step.to(own[name].dtype), requires_grad=False)
            for name, step in steps.items()
        )

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        steps = dict(zip(self.names, self.steps, strict=True))
        return linearised_output(self.network, steps, *args, **kwargs)


def linearised_output(
    network: nn.Module, steps: Mapping[str, Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """The output plus its derivative along `steps`, by the first method that the network allows.

    `torch.export` fixes the number of rows under either kind of differentiation, so it gets a
    difference quotient in float64, which consists of ordinary operations.
    """
    if not torch.compiler.is_exporting():
        for method in (_by_forward_mode, _by_two_backward_passes):
            # A cache would keep this step's derivative for the next.
            fresh = keeping_nothing(network)
            with contextlib.suppress(RuntimeError), uncompiled(), plain_kernels(), fresh:
                return method(network, steps, *map_tensors(Tensor.clone, (args, kwargs)))
    return _by_differences(network, steps, args, kwargs)


def _by_forward_mode(
    network: nn.Module, steps: Mapping[str, Tensor], args: tuple, kwargs: dict
) -> Tensor:
    keeps_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    own = dict(network.named_parameters())
    with torch.inference_mode(False), torch.set_grad_enabled(keeps_graph), forward_ad.dual_level():
        duals = {
            name: forward_ad.make_dual(own[name], step.to(own[name]))
            for name, step in steps.items()
        }
        output, change = forward_ad.unpack_dual(
            logits_of(call_with(network, duals, *args, **kwargs))
        )
    return output if change is None else output + change


def _by_two_backward_passes(
    network: nn.Module, steps: Mapping[str, Tensor], args: tuple, kwargs: dict
) -> Tensor:
    """J' u is linear in u, so its own gradient in u, along the steps, is J times them."""
    keeps_graph = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    own = dict(network.named_parameters())
    with torch.inference_mode(False), torch.enable_grad():
        args, kwargs = map_tensors(Tensor.clone, (args, kwargs))  # out of inference mode
        with IgnoringGradientHooks():
            output = logits_of(allow_backward(network)(*args, **kwargs))
        u = torch.zeros_like(output, requires_grad=True)
        weights = [own[name] for name in steps]
        grads = torch.autograd.grad(output, weights, u, create_graph=True, materialize_grads=True)
        along = sum((grad * step).sum() for grad, step in zip(grads, steps.values(), strict=True))
        (change,) = torch.autograd.grad(along, u, create_graph=keeps_graph)  # type: ignore[arg-type]
    return output + change


class _InFloat64(TorchFunctionMode):
    """Turns casts to float32, as in some normalisation layers, into casts to float64."""

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(wide, args), **{k: wide(v) for k, v in (kwargs or {}).items()})


def _by_differences(
    network: nn.Module, steps: Mapping[str, Tensor], args: tuple, kwargs: dict
) -> Tensor:
    def widened(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)

    def output(weights: Mapping[str, Tensor]) -> Tensor:
        wide_args, wide_kwargs = map_tensors(widened, (args, kwargs))
        with _InFloat64():
            return logits_of(call_with(network, weights, *wide_args, **wide_kwargs))

    own = dict(network.named_parameters()) | dict(network.named_buffers())
    centre = {name: widened(tensor) for name, tensor in own.items()}
    moved = centre | {name: centre[name] + _STEP * step.double() for name, step in steps.items()}
    first = output(centre)
    change = (output(moved) - first).where(first.isfinite(), 0.0)  # a masked logit stays masked
    return (first + change / _STEP).to(next(iter(steps.values())).dtype)
