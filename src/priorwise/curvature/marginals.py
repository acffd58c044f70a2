"""The mean and covariance of each row's outputs under a linearised Gaussian: f(x), and J C J'."""

import torch
from torch import Tensor

from priorwise.curvature.jacobians import Jacobians, RowGradients
from priorwise.curvature.kronecker import factored, whitened_coordinates
from priorwise.data.batches import Batch
from priorwise.objective.spectral import Exact, Part, Pieces, SpectralCovariance, pieces_of

MOST_OUTPUTS = 128  # of one row, for which it is worth a backward pass each


def output_moments(
    jacobians: Jacobians, covariance: SpectralCovariance, batch: Batch, differentiable: bool = False
) -> tuple[Tensor, Tensor]:
    """The output at the mean weights, and its covariance as (row, output, output)."""
    scales = pieces_of(covariance.scale, covariance.sites)
    dense = isinstance(covariance.parts[0], Exact)
    outputs, matrices = [], []
    for chunk in jacobians.chunks(batch, jacobians.outputs, dense):
        gradients = jacobians.gradients(chunk, differentiable=differentiable)
        first, *rest = (_share(part, gradients, scales) for part in covariance.parts)
        outputs.append(gradients.output)
        matrices.append(sum(rest, first))
    return torch.cat(outputs), torch.cat(matrices)


def _share(part: Part, gradients: RowGradients, scales: Pieces) -> Tensor:
    """What one part of the weights adds to each row's covariance."""
    variances = 1 / (1 + part.eigenvalues)
    if sides := factored(part, gradients, scales):
        layer, by_input, grads = sides
        variances = (by_input @ variances.T)[:, None]
        along = (grads @ layer.outputs.vectors).transpose(0, 1)
        if layer.outputs.is_complete:
            return _weighted_gram(along, variances[..., :-1])
        # Every direction has the remainder's variance, and those of the basis differ from that.
        grads, rest = grads.transpose(0, 1), variances[..., -1:]
        return _weighted_gram(along, variances[..., :-1] - rest).addcmul(rest, grads @ grads.mT)
    coordinates = whitened_coordinates(part, gradients, scales).transpose(0, 1)
    return _weighted_gram(coordinates, part.per_coordinate(variances))


def _weighted_gram(vectors: Tensor, weights: Tensor) -> Tensor:
    return (vectors * weights) @ vectors.mT
