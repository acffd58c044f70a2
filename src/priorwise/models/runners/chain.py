"""Recognises a model that is one chain of dense layers, however its class spells it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from priorwise.models.runners.dense import ACTIVATIONS, Fronted
from priorwise.models.runners.purity import is_as_built, is_pure

_TRIAL_ROWS = (7, 11)  # two, to catch whatever depends on their number
_RESHAPES = ("flatten", "view", "reshape", "squeeze", "contiguous")
_ENDINGS = {"log_softmax": nn.LogSoftmax(-1), "softmax": nn.Softmax(-1)}
# Each function takes the same settings as its layer.
_LAYERS = {kind.__name__.lower().replace("leaky", "leaky_"): kind for kind in ACTIVATIONS}
_FUNCTIONS = frozenset({*_LAYERS, *_RESHAPES, *_ENDINGS})
_OTHER_LAYERS = (nn.Linear, nn.Flatten, nn.Identity, nn.Dropout, nn.LogSoftmax, nn.Softmax)


@dataclass
class Chain:
    """Each layer with its names' prefix. The `ending`, if any, comes after them, and then a single
    output loses its axis if it is `squeezed`."""

    layers: list[tuple[str, nn.Module]] = field(default_factory=list)
    ending: nn.Module | None = None
    squeezed: bool = False

    def finished(self, output: Tensor) -> Tensor:
        output = output if self.ending is None else self.ending.forward(output)
        return output.squeeze(-1) if self.squeezed else output


def chain_of(
    model: nn.Module, weights: Mapping[str, Tensor], inputs: tuple[Tensor, ...]
) -> Chain | None:
    """None if the model is anything else. Hooks, ties and frozen layers count as that."""
    modules = list(model.modules())
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    suits = (
        len(inputs) == 1
        and inputs[0].ndim > 1
        and inputs[0].layout == torch.strided
        and all(name in weights for name in names)
        and all(map(is_as_built, modules))
        and all(_owns_its_weights(layer) for layer in modules if type(layer) is nn.Linear)
    )
    if suits and isinstance(model, Fronted):
        return Chain(model.dense_layers())
    known = (*ACTIVATIONS, *_OTHER_LAYERS)
    if not (suits and all(type(m) in known or is_pure(m, _FUNCTIONS) for m in modules)):
        return None
    chain, again = (_watched(model, inputs[0], rows) for rows in _TRIAL_ROWS)
    return chain if repr(chain) == repr(again) else None


def _watched(model: nn.Module, like: Tensor, rows: int) -> Chain | None:
    try:
        x = like.new_zeros(rows, *like.shape[1:])
        with torch.no_grad(), _Watcher(model, x) as watcher:
            output = model(x)
    except Exception:  # it may need its own number of rows
        return None
    chain = watcher.chain
    dense = any(type(layer) is nn.Linear for _, layer in chain.layers)
    shape = output.shape if output is watcher.latest else ()
    chain.squeezed = shape == (rows,)
    return chain if dense and shape[:1] == (rows,) and len(shape) <= 2 else None


def _owns_its_weights(layer: nn.Module) -> bool:
    return all(isinstance(getattr(layer, name), nn.Parameter | None) for name in ("weight", "bias"))


class _Watcher(TorchFunctionMode):
    """`latest` is the end of the chain so far, or None once a call has broken it."""

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        super().__init__()
        self.chain, self._rows = Chain(), len(x)
        self.latest: Tensor | None = x
        self._owners = {
            id(layer.weight): (f"{name}." if name else "", layer)
            for name, layer in model.named_modules()
            if type(layer) is nn.Linear
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if not (name in ("size", "dim", "__get__") and isinstance(result, int | torch.Size)):
            follows = bool(args) and args[0] is self.latest
            self.latest = result if follows and self._extend(name, args, kwargs or {}) else None
        return result

    def _extend(self, name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
        x, *settings = args
        if name in _RESHAPES:
            return not any(isinstance(own, torch.dtype) for own in (*settings, *kwargs.values()))
        if name == "dropout":
            return bool(kwargs["p"] == 0)
        by_row = x.ndim == 2 and len(x) == self._rows
        if self.chain.ending is not None:
            return False
        if name in _LAYERS:
            self.chain.layers.append(("", _LAYERS[name](*settings, **kwargs)))
        elif name == "linear" and by_row:
            prefix, layer = self._owners[id(settings[0])]
            self.chain.layers.append((prefix, layer))
            return (settings[1:] or [kwargs.get("bias")])[0] is layer.bias
        elif name in _ENDINGS and by_row and not kwargs.get("dtype") and len(settings) < 2:
            self.chain.ending = _ENDINGS[name]
            return (settings or [kwargs.get("dim")])[0] in (1, -1)
        else:
            return False
        return True
