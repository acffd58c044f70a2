"""A Gauss-Newton matrix as a Kronecker block for each layer, and a diagonal for all else.

A first pass finds each layer's main directions, among its inputs and among the gradients in its
outputs. A second measures the curvature along each pair of them (George et al., 2018), which is
more accurate than the product of the two sides' eigenvalues.
"""

import dataclasses

import torch
from torch import Tensor

from priorwise._util.devices import widest_dtype
from priorwise.curvature.exact import check_finite, eigen
from priorwise.curvature.jacobians import RowGradients
from priorwise.curvature.rows import GaussNewton
from priorwise.models import fast_cpu
from priorwise.objective.spectral import (
    Basis,
    Diagonal,
    Exact,
    Kronecker,
    LayerLayout,
    Part,
    Pieces,
    joined,
)

_SKETCH_WIDTH = 2  # times the rank


class _MainDirections:
    """The leading eigenvectors of the second moment of some vectors, which arrive in batches.

    Of a large matrix it keeps only the product with a few random columns (Tropp et al., 2017).
    """

    def __init__(self, size: int, rank: int, like: Tensor) -> None:
        # A remainder costs as much as the directions do, so a few more are better kept.
        self._rank, self._columns = size if size <= 2 * rank else rank, None
        width = _SKETCH_WIDTH * rank
        if size > 2 * width:
            generator = torch.Generator().manual_seed(0)
            self._columns = torch.randn(size, width, generator=generator, device="cpu").to(like)
        width = size if self._columns is None else width
        self._sum = like.new_zeros(size, width, dtype=widest_dtype(like))

    def add(self, vectors: Tensor) -> None:
        flat = vectors.flatten(0, -2)
        self._sum += flat.T @ (flat if self._columns is None else flat @ self._columns)

    def basis(self, like: Tensor) -> Basis:
        if self._columns is None:
            vectors = eigen(self._sum)[1]
        else:
            values, mixes = eigen(self._columns.T.to(self._sum) @ self._sum)
            floor = torch.finfo(like.dtype).eps * values[-1] + torch.finfo(like.dtype).tiny
            span, root = torch.linalg.qr(self._sum @ mixes * (values + floor).rsqrt())
            vectors = span @ eigen(root @ root.T)[1]
        return Basis(vectors[:, -self._rank :].to(like).contiguous())


def kronecker_parts(matrix: GaussNewton, scales: Pieces, rank: int, probes: int) -> list[Part]:
    """The blocks of the matrix, in units of `scales`, which are alike down each layer's columns."""
    jacobians, like = matrix.jacobians, next(iter(scales.values()))
    layers = _with_directions(matrix, scales, rank) if jacobians.layouts else []
    covered = {site for layer in layers for site in layer.sites}
    others = (site for site in jacobians.sites if site not in covered)
    parts: list[Part] = [*layers, *(Diagonal((s,), like.new_zeros(s.size)) for s in others)]
    for gradients in matrix.roots(probes, dense=False):
        for part in parts:
            part.eigenvalues.add_(_squares(part, gradients, scales))
    for part in parts:
        check_finite(part.eigenvalues)
        part.eigenvalues.div_(part.counts().clamp(min=1))
    return parts


def _with_directions(matrix: GaussNewton, scales: Pieces, rank: int) -> list[Kronecker]:
    """Each layer's block, with eigenvalues of 0."""
    like = next(iter(scales.values()))
    sides = {
        layout: [_MainDirections(size, rank, like) for size in layout.shape]
        for layout in matrix.jacobians.layouts
    }
    columns = {layout: column_scales(layout, scales) for layout in sides}
    for gradients in matrix.roots(probes=1, dense=False):
        for layout, (inputs, grads) in gradients.layers.items():
            # Each side counts by the size of the other, so rows with no curvature do not count.
            inputs, grads = inputs * columns[layout], grads[0]
            sides[layout][0].add(grads * inputs.norm(dim=-1, keepdim=True))
            sides[layout][1].add(inputs * grads.norm(dim=-1, keepdim=True))
    layers = []
    for layout, (outputs, inputs_side) in sides.items():
        layer = Kronecker(layout, outputs.basis(like), inputs_side.basis(like), like)
        layers.append(dataclasses.replace(layer, eigenvalues=torch.zeros_like(layer.counts())))
    return layers


def _squares(part: Part, gradients: RowGradients, scales: Pieces) -> Tensor:
    """The gradients' summed squares along the directions of each of the part's eigenvalues."""
    if sides := factored(part, gradients, scales):
        layer, by_input, grads = sides
        return layer.outputs.pooled(layer.outputs.coordinates(grads).square().sum(0)).T @ by_input
    return part.pooled(whitened_coordinates(part, gradients, scales).square().sum((0, 1)))


def column_scales(layout: LayerLayout, scales: Pieces) -> Tensor:
    """The prior's sd in each column of a layer's matrix."""
    weight = scales[layout.weight.name].view(layout.weight.shape[0], -1)
    first = weight[:, 0] if layout.transposed else weight[0]
    return first if layout.bias is None else torch.cat([first, scales[layout.bias.name][:1]])


def factored(
    part: Part, gradients: RowGradients, scales: Pieces
) -> tuple[Kronecker, Tensor, Tensor] | None:
    """For a layer with one position: the part, its inputs' squares by eigenvalue, and its
    output gradients. Their outer products then need never be formed."""
    if not isinstance(part, Kronecker) or part.layout not in gradients.layers:
        return None
    inputs, grads = gradients.layers[part.layout]
    if inputs.shape[1] > 1:
        return None
    sds, x, basis = column_scales(part.layout, scales), inputs[:, 0], part.inputs
    along = (x @ (sds[:, None] * basis.vectors)).square()
    # The remainder by subtraction: its rounding is far below the error of the block's structure.
    rest = (x.square() @ sds.square() - along.sum(1)).clamp(min=0) * (not basis.is_complete)
    return part, torch.cat([along, rest[:, None]], 1), grads[:, :, 0]


def whitened_coordinates(part: Part, gradients: RowGradients, scales: Pieces) -> Tensor:
    """The gradients in units of the prior's sds, in the part's eigenbasis."""
    pieces = gradients.pieces(part.sites)
    pieces = {name: piece * scales[name] for name, piece in pieces.items()}
    if isinstance(part, Exact) and not torch.is_grad_enabled():  # most of a prediction's work
        vectors = joined(pieces, part.sites)
        found = part.basis.coordinates(vectors.flatten(0, 1), fast_cpu.mm)
        return found.unflatten(0, vectors.shape[:2])
    return part.coordinates(pieces)
