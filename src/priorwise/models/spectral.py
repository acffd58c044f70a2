"""Spectral normalisation at weights that change with every draw.

Torch estimates a matrix's norm from two vectors, which one power iteration moves at each training
step. They cannot follow weights that jump, and in eval mode they do not move at all. So they are
computed afresh for each draw, and the layer's own code then divides by the true norm.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from priorwise._util import compat
from priorwise._util.devices import anywhere
from priorwise.models.precision import at_least_float32

_LANCZOS_STEPS = 24


class SpectralNorms:
    """A replica's spectrally normalised matrices that depend on the parameters in `names`."""

    def __init__(self, replica: nn.Module, names: Collection[str]) -> None:
        changing = {id(p) for name, p in replica.named_parameters() if name in names}
        # Each has its matrix, the axis of its rows, and its left and right vectors.
        self._norms: list[Callable[[], tuple[Tensor, int, Tensor, Tensor]]] = []
        for layer in replica.modules():
            found: list[Any] = [
                functools.partial(_of_hook, layer, hook)
                for hook in compat.forward_pre_hooks(layer)
                if isinstance(hook, SpectralNorm)
            ]
            if isinstance(layer, ParametrizationList):
                places = [i for i, each in enumerate(layer) if compat.spectral_vectors(each)]
                found += [functools.partial(_of_parametrization, layer, i) for i in places]
            if found and changing.intersection(map(id, layer.parameters())):
                self._norms += found

    def __bool__(self) -> bool:
        return bool(self._norms)

    @torch.no_grad()
    def converge(self) -> None:
        """Sets each one's vectors to the top singular vectors of its present matrix."""
        for norm in self._norms:
            weight, axis, left, right = norm()
            matrix = at_least_float32(weight).movedim(axis, 0).reshape(len(left), -1)
            for vector, value in zip((left, right), _top_singular_vectors(matrix), strict=True):
                vector.copy_(value)


def _of_hook(layer: nn.Module, hook: SpectralNorm) -> tuple[Tensor, int, Tensor, Tensor]:
    weight, left, right = (getattr(layer, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
    return weight, hook.dim, left, right


def _of_parametrization(chain: Any, place: int) -> tuple[Any, ...]:
    names = ["original"] if chain.is_tensor else [f"original{i}" for i in range(chain.ntensors)]
    values = [getattr(chain, name) for name in names]
    for earlier in list(chain)[:place]:
        values = [earlier(*values)]
    return values[0], chain[place].dim, *compat.spectral_vectors(chain[place])


def _top_singular_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Exact for a small matrix. For a large one, the best within a Krylov space, as in Lanczos's
    method, since the largest singular values of a noisy matrix lie too close for power iteration.
    """
    matrix = matrix.nan_to_num(0.0, 0.0, 0.0)  # the layer passes a NaN on, where an SVD would raise
    if min(matrix.shape) <= 2 * _LANCZOS_STEPS:
        left, _, right = anywhere(torch.linalg.svd, matrix, full_matrices=False)
        return left[:, 0], right[0]
    basis = matrix.new_zeros(_LANCZOS_STEPS, len(matrix))
    vector = torch.arange(len(matrix), device=matrix.device).square().to(matrix.dtype).cos()
    for row in basis:
        for _ in range(2):  # once leaves too much rounding error
            vector = nn.functional.normalize(vector - basis @ vector @ basis, dim=0, eps=1e-30)
        row.copy_(vector)
        vector = matrix @ (vector @ matrix)
    basis = torch.linalg.qr(basis.T).Q.T  # a matrix of low rank runs out of directions
    left, _, right = anywhere(torch.linalg.svd, basis @ matrix, full_matrices=False)
    return left[:, 0] @ basis, right[0]
