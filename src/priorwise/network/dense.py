"""Many members of a plain stack of dense layers, as batched matrix products.

For small networks, vmap's own overhead would be half of the step.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus)


class DenseStack:
    def __init__(self, model: nn.Module) -> None:
        self._layers = [("", model)]
        if type(model) is nn.Sequential:
            everything = model.named_modules(remove_duplicate=False)
            self._layers = [(f"{name}.", layer) for name, layer in everything if name]
        self._model = model

    def suits(self, weights: Mapping[str, Tensor], inputs: tuple[Tensor, ...]) -> bool:
        """Subclasses, hooks, ties and frozen layers are left to the general path."""
        hooked = any(
            value and name.endswith("hooks")
            for module in self._model.modules()
            for name, value in vars(module).items()
            if isinstance(value, dict)
        )
        names = [name for name, _ in self._model.named_parameters(remove_duplicate=False)]
        return (
            [x.ndim for x in inputs] == [2]
            and all(type(layer) in (nn.Linear, *_ELEMENTWISE) for _, layer in self._layers)
            and all(name in weights for name in names)
            and not hooked
        )

    def __call__(self, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs, as (member, row, feature). Inside, rows go last, as weights are stored."""
        hidden = x.T
        for prefix, layer in self._layers:
            if type(layer) is not nn.Linear:
                hidden = layer(hidden)
                continue
            weight, bias = weights[prefix + "weight"], weights.get(prefix + "bias")
            if hidden.ndim == 2:  # the members share their input, so one product serves all
                hidden = (weight.flatten(0, 1) @ hidden).view(*weight.shape[:2], -1)
            else:
                hidden = torch.bmm(weight, hidden)
            hidden = hidden if bias is None else hidden + bias[:, :, None]
        return hidden.mT
