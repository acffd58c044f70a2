"""How large each dense or convolutional layer's input is. Steps and noise act in proportion."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise.models.replica import uncompiled

_MOST_ROWS = 256
_POWER_ITERATIONS = 4
_SHARED = 0.7  # of a hidden layer's input, per unit


class InputSize(NamedTuple):
    """Root mean squares: of single entries, and along the strongest direction of the rows.

    The second is measured only for a dense layer that no trainable one precedes. Others' inputs
    change in training, and rectified units come to share a direction.
    """

    typical: float
    coherent: float


@contextlib.contextmanager
def watching_inputs(model: nn.Module) -> Iterator[dict[str, InputSize]]:
    """Fills in the sizes, by the name of each trainable layer's weight, as the model runs."""
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    sizes: dict[str, InputSize] = {}

    def watch(layer: Any, args: tuple) -> None:
        name = names.get(id(layer._parameters.get("weight")))
        x = args[0] if args else None
        # Under torch.func, or on a sparse input, there is nothing to read.
        with contextlib.suppress(RuntimeError):
            if name and isinstance(x, Tensor) and x.ndim and x.numel():
                sizes[name] = _size(x, layer)

    kinds = nn.Linear | nn.modules.conv._ConvNd
    hooks = [m.register_forward_pre_hook(watch) for m in model.modules() if isinstance(m, kinds)]
    try:
        with uncompiled():
            yield sizes
    finally:
        for hook in hooks:
            hook.remove()


def _size(x: Tensor, layer: Any) -> InputSize:
    reads_data = isinstance(layer, nn.Linear) and not x.requires_grad
    x = x.detach().float()
    typical = float(x.norm()) / math.sqrt(x.numel())
    if not (reads_data and typical):
        return InputSize(typical, _SHARED * math.sqrt(layer.weight[0].numel()))
    rows = x.reshape(-1, x.shape[-1])
    rows = rows[:: math.ceil(len(rows) / _MOST_ROWS)] / typical
    direction = rows[rows.norm(dim=1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        direction = torch.nn.functional.normalize(rows @ direction @ rows, dim=0)
    return InputSize(typical, typical * float((rows @ direction).square().mean().sqrt()))
