"""Embedding rows that stand for padding. Torch hides their gradient, so they must get no noise."""

from collections.abc import Mapping

from torch import Tensor, nn


class Padding:
    """A model's padding rows. `rows` holds each one's parameter name, index and value."""

    def __init__(self, model: nn.Module) -> None:
        names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
        # An output layer that is tied to the embedding trains that row like any other.
        layers = (m for m in model.modules() if not isinstance(m, nn.Embedding))
        for parameter in (p for m in layers for p in m.parameters(recurse=False)):
            names.pop(id(parameter), None)
        self.rows = [
            (names[id(m.weight)], m.padding_idx, m.weight[m.padding_idx].detach().clone())
            for m in model.modules()
            if isinstance(m, nn.Embedding) and m.padding_idx is not None and id(m.weight) in names
        ]

    def restore(self, weights: Mapping[str, Tensor], scale: float = 1.0) -> None:
        """Writes the original rows, times `scale`, into those of `weights` that have one."""
        for name, index, row in self.rows:
            if name in weights:
                weights[name][..., index, :] = scale * row
