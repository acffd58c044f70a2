"""Recognises a model that is a multilayer perceptron, however its class spells it.

A pass on zeros is traced, to find the layers. `purity.py` shows that it stands for every pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from priorwise.models.runners.base import Weights
from priorwise.models.runners.chain import MLP, Linear
from priorwise.models.runners.dense import ACTIVATIONS
from priorwise.models.runners.purity import is_pure, is_unmodified

_TRIAL_ROWS = (7, 11)  # two, to catch whatever depends on their number
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "contiguous")
_HEADS = {"log_softmax": nn.LogSoftmax(-1), "softmax": nn.Softmax(-1)}
# By the name of the function, which takes the same settings as the layer.
_ACTIVATIONS = {kind.__name__.lower().replace("leaky", "leaky_"): kind for kind in ACTIVATIONS}
_FUNCTIONS = frozenset({*_ACTIVATIONS, *_RESHAPES, *_HEADS})
_OTHER_LAYERS = (nn.Linear, nn.Flatten, nn.Identity, nn.Dropout, nn.LogSoftmax, nn.Softmax)


@dataclass
class TracedMLP(MLP):
    """The linear layers and activations that a model was seen to call, in order."""

    layers: list[Linear | nn.Module] = field(default_factory=list)
    head: nn.Module | None = None
    squeezes: bool = False

    def chain(self) -> list[Linear | nn.Module]:
        return self.layers


def as_mlp(model: nn.Module, weights: Weights, inputs: tuple[Tensor, ...]) -> MLP | None:
    """The model as an MLP, or None if it is anything else or has hooks, ties or frozen layers."""
    modules = list(model.modules())
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    eligible = (
        len(inputs) == 1
        and inputs[0].ndim > 1
        and inputs[0].layout == torch.strided
        and all(name in weights for name in names)
        and all(map(is_unmodified, modules))
        and all(_holds_parameters(layer) for layer in modules if type(layer) is nn.Linear)
    )
    if not eligible:
        return None
    if isinstance(model, MLP):
        return model
    known = (*ACTIVATIONS, *_OTHER_LAYERS)
    if not all(type(module) in known or is_pure(module, _FUNCTIONS) for module in modules):
        return None
    first, second = (_trace(model, inputs[0], rows) for rows in _TRIAL_ROWS)
    return first if repr(first) == repr(second) else None


def _holds_parameters(layer: nn.Module) -> bool:
    return all(isinstance(getattr(layer, name), nn.Parameter | None) for name in ("weight", "bias"))


def _trace(model: nn.Module, like: Tensor, rows: int) -> TracedMLP | None:
    try:
        x = like.new_zeros(rows, *like.shape[1:])
        with torch.no_grad(), _Tracer(model, x) as tracer:
            output = model(x)
    except Exception:  # it may need a particular number of rows
        return None
    mlp = tracer.mlp
    if output is None or output is not tracer.latest:
        return None
    if output.shape[:1] != (rows,) or output.ndim > 2:
        return None
    mlp.squeezes = output.ndim == 1
    return mlp if any(isinstance(layer, Linear) for layer in mlp.layers) else None


class _Tracer(TorchFunctionMode):
    """Follows torch's calls for as long as each takes the result of the one before.

    `latest` is that result, or None once a call has broken the chain.
    """

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.mlp, self._rows = TracedMLP(), len(x)
        self.latest: Tensor | None = x
        self._layer_by_weight = {
            id(layer.weight): (f"{name}." if name else "", layer)
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        reads_shape = name in ("size", "dim", "__get__") and isinstance(result, int | torch.Size)
        if not reads_shape:
            follows = bool(args) and args[0] is self.latest
            self.latest = result if follows and self._extend(name, args, kwargs or {}) else None
        return result

    def _extend(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        """Adds a call to the MLP, and tells whether an MLP could have made it."""
        x, *settings = args
        if name in _RESHAPES:
            return not any(isinstance(each, torch.dtype) for each in (*settings, *kwargs.values()))
        if name == "dropout":
            return bool(kwargs["p"] == 0)
        if self.mlp.head is not None:
            return False
        if name in _ACTIVATIONS:
            self.mlp.layers.append(_ACTIVATIONS[name](*settings, **kwargs))
            return True
        if x.ndim != 2 or len(x) != self._rows:
            return False
        if name == "linear":
            prefix, layer = self._layer_by_weight[id(settings[0])]
            bias = settings[1] if len(settings) > 1 else kwargs.get("bias")
            self.mlp.layers.append(
                Linear(f"{prefix}weight", None if bias is None else f"{prefix}bias")
            )
            return bias is layer.bias
        if name in _HEADS and not kwargs.get("dtype") and len(settings) < 2:
            self.mlp.head = _HEADS[name]
            dim = settings[0] if settings else kwargs.get("dim")
            return dim in (1, -1)
        return False
