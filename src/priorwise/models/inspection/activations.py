"""The gain of a model's activation, found by watching one pass."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from priorwise.data.batches import Batch
from priorwise.errors import ObjectiveError
from priorwise.models.replica import call, replicate

# By the name of the torch function. The gains are those of torch.nn.init.calculate_gain.
_KNOWN = {"relu": "relu", "relu6": "relu", "rnn_relu": "relu", "sigmoid": "sigmoid", "selu": "selu"}
_KNOWN |= dict.fromkeys(("tanh", "rnn_tanh", "lstm", "gru", "lstm_cell", "gru_cell"), "tanh")
_LEAKY = ("leaky_relu", "prelu")
_UNKNOWN = (
    *("celu", "cos", "elu", "erf", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish"),
    *("hardtanh", "log_sigmoid", "mish", "rrelu", "silu", "sin", "softplus", "softshrink"),
    *("softsign", "tanhshrink", "threshold"),
)
_REMEDY = "Give it yourself, as in factor=pw.Heuristic(gain=2**0.5), or use factor='auto'."


class _ActivationCounter(TorchFunctionMode):
    """Counts the numbers that pass through each activation, by its name and gain."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, float | None]] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in _KNOWN or name in _LEAKY or name in _UNKNOWN:
            output = result if isinstance(result, Tensor) else result[0]
            self.counts[name, _gain(name, args, kwargs or {})] += output.numel()
        return result


def _gain(name: str, args: tuple, kwargs: dict[str, Any]) -> float | None:
    if name in _LEAKY:
        slope = args[1] if len(args) > 1 else kwargs.get("negative_slope", 0.01)
        return math.sqrt(2 / (1 + float(torch.as_tensor(slope).detach().square().mean())))
    if name == "hardtanh" and (kwargs.get("min_val"), kwargs.get("max_val")) == (0, 6):  # ReLU6
        name = "relu"
    return float(nn.init.calculate_gain(_KNOWN[name])) if name in _KNOWN else None  # type: ignore[arg-type]


def activation_gain(model: nn.Module, batch: Batch) -> float:
    """The gain of the activation function that most numbers pass through on this batch."""
    # With gradients on, attention layers take the path that shows their activation.
    replica = replicate(model, dict(model.named_parameters())).eval()
    with _ActivationCounter() as watcher:
        call(replica, batch.map(Tensor.clone))
    if not watcher.counts:
        if sum(parameter.ndim > 1 for parameter in model.parameters()) > 1:
            raise ObjectiveError(f"The heuristic needs a gain, and saw no activation. {_REMEDY}")
        return 1.0
    (name, gain), _ = watcher.counts.most_common(1)[0]
    if gain is None:
        raise ObjectiveError(f"The model's activation, {name}, has no known gain. {_REMEDY}")
    return gain
