"""The joint mean and covariance of a model's outputs over small sets of rows."""

import torch
from torch import Tensor

from priorwise._util.devices import as_float64
from priorwise.curvature import Jacobians
from priorwise.data.batches import Batch
from priorwise.objective.spectral import SpectralCovariance, pieces_of
from priorwise.posterior.base import BasePosterior
from priorwise.posterior.linearised import centres_of

_MOST_NUMBERS = 2**23  # in the Jacobians of the sets that are taken together


class JointModel:
    """A posterior's outputs as a Gaussian over each set of rows, in the user's units.

    It is exact for a linearised posterior. Any other gives the moments of `samples` fixed draws.
    Where the model also predicts its noise, only the locations count as outputs.
    """

    def __init__(self, posterior: BasePosterior, samples: int) -> None:
        self._posterior, self._samples, loss = posterior, samples, posterior.loss
        self._has_scales = loss.is_location_scale and not loss.output_in_target_units
        self._centres = centres_of(posterior.contents) if posterior.contents.is_linearised else []
        self._jacobians: list[Jacobians] = []

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For inputs as (set, row, column), the means as (set, row, output) and their covariances.

        Those are (set, row and output, row and output). Both are in float64, and differentiable.
        """
        if not self._centres:
            outputs = as_float64(self._posterior.predict(x.flatten(0, 1), self._samples).outputs)
            return _moments(self.locations(outputs.reshape(len(outputs), *x.shape[:2], -1)))
        sets = max(1, _MOST_NUMBERS // (x.shape[1] * self._centres[0].block.size))
        means, covariances = zip(*map(self._linearised, x.split(sets)), strict=True)
        return torch.cat(means), torch.cat(covariances)

    def locations(self, values: Tensor) -> Tensor:
        """The outputs that count, of those along the last axis."""
        return values.chunk(2, -1)[0] if self._has_scales else values

    def _linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        posterior, like = self._posterior, self._centres[0].block.mu
        batch = posterior.units.for_prediction(Batch((x.flatten(0, 1),), {}), like.dtype)
        batch = batch.map(lambda tensor: tensor.to(like.device))
        self._jacobians = self._jacobians or [
            Jacobians(posterior.contents.model, centre.block.sites, batch, centre.weights)
            for centre in self._centres
        ]
        means, within = [], []
        for jacobians, centre in zip(self._jacobians, self._centres, strict=True):
            mean, root = _mean_and_root(jacobians, SpectralCovariance.of(centre.block), batch)
            mean, root = self.locations(as_float64(mean)), self.locations(as_float64(root))
            if target := posterior.units.target:
                shift, scale = (each.flatten().to(mean) for each in (target.shift, target.scale))
                mean, root = shift + scale * mean, scale * root
            root = root.reshape(len(root), len(x), -1).permute(1, 2, 0)
            means.append(mean.view(*x.shape[:2], -1))
            within.append(root @ root.mT)
        mean, between = _moments(torch.stack(means))
        return mean, between + torch.stack(within).mean(0)


def _mean_and_root(
    jacobians: Jacobians, covariance: SpectralCovariance, batch: Batch
) -> tuple[Tensor, Tensor]:
    """The outputs as (row, output), and a root of their covariance as (direction, row, output)."""
    is_wanted = batch.requires_grad and torch.is_grad_enabled()
    gradients = jacobians.gradients(batch, differentiable=is_wanted)
    pieces = pieces_of(gradients.dense(covariance.sites) * covariance.scale, covariance.sites)
    roots = [
        part.coordinates(pieces) * part.per_coordinate((1 + part.eigenvalues).rsqrt())
        for part in covariance.parts
    ]
    return gradients.output.reshape(batch.rows, -1), torch.cat(roots, -1).permute(2, 1, 0)


def _moments(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of (draw, set, row, output)."""
    mean = draws.mean(0)
    deviations = (draws - mean).flatten(2).permute(1, 2, 0)
    return mean, deviations @ deviations.mT / len(draws)
