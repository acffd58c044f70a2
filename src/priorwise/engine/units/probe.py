"""A model with some of the user's data, to try out changes of units on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from priorwise.data.batches import Batch
from priorwise.models.inspection.dataflow import Flow, Layer
from priorwise.models.precision import Precision
from priorwise.models.units import Units


@dataclass(frozen=True)
class Probe:
    """What the choice of units rests on.

    Attributes:
        weights: the trainable parameters that were not trained before. Only they may be folded.
        sample: batches of the user's own values, to measure.
        batch: a few rows that the model can take, in its dtype.
        dtype: the one that training uses.
    """

    model: nn.Module
    weights: Mapping[str, Tensor]
    sample: Sequence[Batch]
    batch: Batch
    dtype: torch.dtype

    @property
    def row_weights(self) -> list[Tensor | None]:
        """How much the rows of each batch of the sample count, on average over any members."""
        weights = (batch.weight for batch in self.sample)
        return [w if w is None or w.ndim == 1 else w.mean(1) for w in weights]

    def is_fresh(self, layer: Layer) -> bool:
        """Whether none of the layer's matrices is frozen or pretrained."""
        return all(name in self.weights for name in layer.matrices)

    def bias(self, layer: Layer, units: int) -> str | None:
        """The layer's first vector, if that could be the trainable bias of so many units."""
        name = next(iter(layer.vectors), "")
        return name if name in self.weights and self.weights[name].shape == (units,) else None

    def trial_weights(self, units: Units) -> dict[str, Tensor]:
        """Random values for what is folded, and for the vectors that training would change.

        Zeros would pass any test, and so would a norm or a scale that starts as the identity.
        """
        state = {**self.weights, **dict(self.model.named_buffers())}
        vectors = {n: v for n, v in state.items() if v.ndim <= 1 and v.is_floating_point()}
        moved = {name: vector + 0.3 * torch.rand_like(vector) for name, vector in vectors.items()}
        folded = {name: self.weights[name] for name in units.names}
        return moved | {n: torch.randn_like(w) / w[0].numel() ** 0.5 for n, w in folded.items()}

    def agree(self, first: Tensor, second: Tensor) -> bool:
        """Whether two results are equal but for rounding."""
        tolerance = 1e-3 if first.is_cpu else 1e-2  # a GPU's convolutions round to TF32
        tolerance = tolerance if Precision.of(self.model).is_plain else 0.1
        finite = first.isfinite()  # -inf can be a masked logit
        gap = (first - second)[finite].norm()
        return bool(finite.any() and gap <= tolerance * first[finite].norm())

    def flow(self, weights: Mapping[str, Tensor], batch: Batch) -> Flow:
        """A pass at these weights, in which any randomness of the model's own is the same."""
        with torch.random.fork_rng([]):
            return Flow(self.model, weights).run(batch)

    def output_at(
        self, layers: Sequence[int], values: Callable[[int], Tensor | float], batch: Batch
    ) -> Tensor:
        """The output, when each of these layers' results is replaced by `values` of its place."""

        def replace(index: int, result: Tensor) -> Tensor:
            if index not in layers:
                return result
            return (torch.zeros_like(result) + values(index)).to(result.dtype)

        with torch.random.fork_rng([]):
            return Flow(self.model, replace=replace).run(batch).output
