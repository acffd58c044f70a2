"""The mean and covariance of each row's outputs under a linearised Gaussian: f(x), and J C J'."""

import torch
from torch import Tensor

from priorwise.curvature.jacobians import Jacobians, RowGradients
from priorwise.curvature.kronecker import factored, whitened_coordinates
from priorwise.data.batches import Batch
from priorwise.objective.spectral import Exact, Part, Pieces, SpectralCovariance, pieces_of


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
        layer, inputs, grads = sides
        by_input = layer.inputs.pooled(layer.inputs.coordinates(inputs).square())
        variances = layer.outputs.per_coordinate(by_input @ variances.T)[:, None]
        coordinates = layer.outputs.coordinates(grads).transpose(0, 1)
    else:
        variances = part.per_coordinate(variances)
        coordinates = whitened_coordinates(part, gradients, scales).transpose(0, 1)
    return (coordinates * variances) @ coordinates.mT
