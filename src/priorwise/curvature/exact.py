"""The eigenvectors of a whole Gauss-Newton matrix, from the smaller of its two Gram matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor

from priorwise._util.devices import anywhere
from priorwise.errors import DataError
from priorwise.objective.block import Site
from priorwise.objective.spectral import Basis, Exact

_NEGLIGIBLE = 32  # rounding errors of the largest eigenvalue


def exact_part(sites: tuple[Site, ...], roots: Iterable[Tensor]) -> Exact:
    """The part for the sum of R' R over `roots`, each as (vector, weight) and in a wide dtype.

    The vectors are held only while they are fewer than the weights.
    """
    size = sum(site.size for site in sites)
    held: list[Tensor] = []
    gram = None
    for root in roots:
        held.append(root[root.any(1)])
        if gram is not None or sum(map(len, held)) >= size:
            stacked, held = torch.cat(held), []
            gram = stacked.T @ stacked if gram is None else gram.addmm_(stacked.T, stacked)
    if gram is not None:
        values, vectors = eigen(gram)
    else:
        stacked = torch.cat(held)
        values, left = eigen(stacked @ stacked.T)
        kept = values > _NEGLIGIBLE * torch.finfo(values.dtype).eps * values[-1:]
        values = values[kept]
        vectors = stacked.T @ (left[:, kept] * values.rsqrt())
    if not len(values):  # the data say nothing, and a file holds no empty tensor
        values, vectors = values.new_zeros(1), values.new_zeros(size, 1)
    return Exact(sites, Basis(vectors), torch.cat([values, values.new_zeros(1)]))


def eigen(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a Gram matrix, rising and none negative, and its eigenvectors."""
    check_finite(gram)
    values, vectors = anywhere(torch.linalg.eigh, gram)
    return values.clamp(min=0), vectors


def check_finite(curvature: Tensor) -> None:
    """Refuses a curvature that holds a NaN or an infinity."""
    if not curvature.isfinite().all():
        raise DataError(
            "The curvature of the loss is NaN or infinite at these weights. Check that the model "
            "is trained, and that its output and its gradients are finite on every row."
        )
