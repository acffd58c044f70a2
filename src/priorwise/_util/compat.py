"""Everything that priorwise uses of torch that torch does not promise to keep.

No other file names a private part of torch. Each part is looked for once, on import. If a later
torch lacks it, an optimisation is turned off, or its first use raises an error that says what to
do. `tests/test_compat.py` holds both to that, and has a canary for each message and name below.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from priorwise.errors import PriorwiseError


def _unavailable(name: str, *_: Any) -> NoReturn:
    raise PriorwiseError(
        f"This needs torch's private {name}, which torch {torch.__version__} lacks. "
        "Upgrade priorwise, or install an earlier torch."
    )


def _reader(example: object, name: str) -> Callable[[Any], Any]:
    """A function that reads this attribute from objects like the example, or of that class."""
    if hasattr(example, name):
        return operator.attrgetter(name)
    return functools.partial(_unavailable, name)


def _find(path: str) -> Any:
    """What has this dotted name within torch, or None."""
    try:
        return operator.attrgetter(path)(torch)
    except (AttributeError, RuntimeError):
        return None


def _function(path: str) -> Callable[..., Any]:
    return _find(path) or functools.partial(_unavailable, path)


# Modules. The three registries are the live dicts, which may hold None.

_MODULE = nn.Module()
own_parameters: Callable[[nn.Module], dict[str, Any]] = _reader(_MODULE, "_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = _reader(_MODULE, "_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = _reader(_MODULE, "_modules")

# For `isinstance`: the convolutions' base class, or failing that its public subclasses.
CONVOLUTION: Any = _find("nn.modules.conv._ConvNd") or (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
COMPILER_PACKAGE = "torch._dynamo"  # which defines the wrapper that `torch.compile` returns


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether hooks run around the module's forward. If torch does not tell, they may."""
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run before its forward, such as the older kind of weight normalisation."""
    return list(vars(module).get("_forward_pre_hooks", {}).values())


_GLOBAL_HOOKS = [
    table
    for name, table in vars(nn.modules.module).items()
    if name.startswith(("_global_forward", "_global_backward")) and name.endswith("hooks")
]


def has_global_hooks() -> bool:
    """Whether hooks run around every module's passes. If torch does not tell, they may."""
    return not _GLOBAL_HOOKS or any(_GLOBAL_HOOKS)


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether hooks of its own run around its backward pass. If torch does not tell, they may."""
    return any(getattr(module, name, True) for name in ("_backward_hooks", "_backward_pre_hooks"))


def remove_backward_hooks(module: nn.Module) -> None:
    """Removes the hooks around its own backward pass."""
    for name in ("_backward_hooks", "_backward_pre_hooks"):
        vars(module).get(name, {}).clear()


def spectral_vectors(module: nn.Module) -> tuple[Tensor, ...]:
    """The left and right vectors if it is the parametrization `spectral_norm`, or else none."""
    is_spectral = isinstance(module, _find("nn.utils.parametrizations._SpectralNorm") or ())
    return (module._u, module._v) if is_spectral and hasattr(module, "_u") else ()  # type: ignore[return-value]


def is_compiled(module: nn.Module) -> bool:
    """Whether the module came from `torch.compile`, or its own `compile` was called."""
    is_wrapper = type(module).__module__.startswith(COMPILER_PACKAGE)
    return is_wrapper or bool(vars(module).get("_compiled_call_impl"))


def module_state(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """What torch would pickle of a module, as new dicts: its other attributes, and its children."""
    attributes, children = dict(module.__getstate__()), dict(own_children(module))
    del attributes["_modules"]
    return attributes, children


def restore_module(
    module: nn.Module, attributes: Mapping[str, Any], children: Mapping[str, Any]
) -> None:
    """Fills a blank module with what `module_state` gave."""
    nn.Module.__setstate__(module, {**attributes, "_modules": dict(children)})


# Tensors and autograd.

# How often a tensor has been changed in place.
version: Callable[[Tensor], int] = _reader(Tensor, "_version")


def version_or_zero(tensor: Tensor) -> int:
    """The same, or 0 for a tensor of inference mode, whose changes torch does not count."""
    return 0 if tensor.is_inference() else version(tensor)


# The tensor that a view is of, or None.
view_base: Callable[[Tensor], Tensor | None] = _reader(Tensor, "_base")
# A tensor's hooks by their handles, or None: on its gradient, and for once that is in `.grad`.
gradient_hooks: Callable[[Tensor], Any] = _reader(Tensor, "_backward_hooks")
accumulation_hooks: Callable[[Tensor], Any] = _reader(Tensor, "_post_accumulate_grad_hooks")
# In a hook, the node that the backward pass is at.
current_autograd_node: Callable[[], Any] = _function("_C._current_autograd_node")
# In a hook, has a function called when this backward pass ends. DDP and FSDP rely on it too.
call_after_backward: Callable[[Callable[[], None]], None] = _function(
    "autograd.Variable._execution_engine.queue_callback"
)


def is_transform_error(error: RuntimeError) -> bool:
    """Whether torch refused an operation under `torch.func`. It says "vmap" for any transform."""
    return "vmap" in str(error)


def is_constraint_error(error: ValueError) -> bool:
    """Whether one of torch's distributions refused a parameter, such as a NaN."""
    return "to satisfy the constraint" in str(error)


# Whether a distribution, or by default a class of them, checks its arguments.
validates_arguments: Callable[[Any], bool] = _reader(
    torch.distributions.Distribution, "_validate_args"
)


# Operators.


def watching_operators(run: Callable[[Any, tuple, dict[str, Any]], Any]) -> Any:
    """A context in which `run(operator, args, kwargs)` stands in for each of torch's operators.

    It sees them beneath `vmap` and autograd. Without torch's hook, it raises a ValueError.
    """
    base: Any = _function("utils._python_dispatch.TorchDispatchMode")

    class Watcher(base if isinstance(base, type) else base()):  # type: ignore[misc]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # or torch would import the compiler, which takes seconds

        def __torch_dispatch__(
            self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None
        ) -> Any:
            return run(operator, args, kwargs or {})

    return Watcher()


_ONEDNN_SIGNATURE = "(Tensor X, Tensor W, Tensor? B, str attr, Scalar?[] scalars, str? algorithm)"
# What torch.compile calls. The public way, through to_mkldnn, copies twice.
_ONEDNN_LINEAR = "ops.mkldnn._linear_pointwise.default"
_onednn_linear = _function(_ONEDNN_LINEAR)


def has_onednn_linear() -> bool:
    """Whether `onednn_linear`'s operator exists, with the signature that it is called by."""
    schema = getattr(_find(_ONEDNN_LINEAR), "_schema", "")
    return torch.backends.mkldnn.is_available() and _ONEDNN_SIGNATURE in str(schema)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` by oneDNN, without gradients."""
    return _onednn_linear(x, weight, bias, "none", [], "")


# (layer, gradient in its output, input, output) -> gradient in its input.
ActivationGradient = Callable[[Any, Tensor, Tensor, Tensor], Tensor]


def activation_gradients() -> dict[type, ActivationGradient]:
    """The backward pass of each kind of activation layer, by autograd's own operator.

    A kind whose operator is missing, or has other arguments, is left out and so left to autograd.
    """
    gradients: dict[type, ActivationGradient] = {}

    def add(kind: type, name: str, arguments: str, bind: Callable[[Any], Any]) -> None:
        found = _find(f"ops.aten.{name}_backward.default")
        declared = getattr(getattr(found, "_schema", None), "arguments", ())
        if [argument.name for argument in declared] == ["grad_output", *arguments.split()]:
            gradients[kind] = bind(found)

    add(nn.ReLU, "threshold", "self threshold", lambda op: lambda m, g, x, y: op(g, y, 0))
    add(nn.Tanh, "tanh", "output", lambda op: lambda m, g, x, y: op(g, y))
    add(nn.Sigmoid, "sigmoid", "output", lambda op: lambda m, g, x, y: op(g, y))
    add(nn.SiLU, "silu", "self", lambda op: lambda m, g, x, y: op(g, x))
    add(
        nn.GELU,
        "gelu",
        "self approximate",
        lambda op: lambda m, g, x, y: op(g, x, approximate=m.approximate),
    )
    add(
        nn.ELU,
        "elu",
        "alpha scale input_scale is_result self_or_result",
        lambda op: lambda m, g, x, y: op(g, m.alpha, 1, 1, False, x),
    )
    add(
        nn.LeakyReLU,
        "leaky_relu",
        "self negative_slope self_is_result",
        lambda op: lambda m, g, x, y: op(g, x, m.negative_slope, False),
    )
    add(
        nn.Softplus,
        "softplus",
        "self beta threshold",
        lambda op: lambda m, g, x, y: op(g, x, m.beta, m.threshold),
    )
    return gradients
