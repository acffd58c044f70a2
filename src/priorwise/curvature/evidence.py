"""The evidence of a linearised network, as a function of its prior's scale and of the noise.

The likelihood is taken to be a Gaussian around the trained weights, with the measured curvature.
Along an eigenvector of eigenvalue e, where the weights lie d from the prior's centre, it adds

    -(d**2 * e / (1 + s**2 * e) + log(1 + s**2 * e)) / 2

for a prior that is s times as wide. So the weights count only as far as the data determine them.
The usual Laplace evidence counts their whole norm, much of which is the random start that training
never moved, and chooses a prior several times too wide (compare Antoran et al., 2022).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from priorwise.objective.spectral import Part, SpectralCovariance, pieces_of

_BINS_PER_E_FOLD = 8
_BISECTIONS = 24


@dataclass(frozen=True)
class Evidence:
    """Some eigenvalues, with how many directions have each, and the sum of their d**2.

    Its methods take `gain`, which is s**2 times the growth of the curvature, as a tensor.
    """

    eigenvalues: Tensor
    counts: Tensor
    squares: Tensor

    @classmethod
    def of_parts(cls, covariance: SpectralCovariance, offsets: Tensor) -> list[Self]:
        """That of each part, for weights that lie `offsets` from the prior's centre."""
        whitened = (offsets / covariance.scale).where(covariance.scale > 0, 0.0)
        pieces = pieces_of(whitened, covariance.sites)
        return [
            cls._binned(part, part.pooled(part.coordinates(pieces).square()))
            for part in covariance.parts
        ]

    @classmethod
    def _binned(cls, part: Part, squares: Tensor) -> Self:
        """Near eigenvalues are merged, so that a search costs the same for any model."""
        eigenvalues, counts, squares = (
            each.flatten().cpu().double() for each in (part.eigenvalues, part.counts(), squares)
        )
        kept = eigenvalues * counts > 0
        bins = (eigenvalues[kept].log() * _BINS_PER_E_FOLD).round().unique(return_inverse=True)[1]
        totals, counts, squares = (
            torch.bincount(bins, each[kept]).double()
            for each in (eigenvalues * counts, counts, squares)
        )
        return cls(totals / counts, counts, squares)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """That of all these parts together."""
        fields = ((part.eigenvalues, part.counts, part.squares) for part in parts)
        return cls(*map(torch.cat, zip(*fields, strict=True)))

    def log(self, gain: Tensor, curvature: Tensor | float = 1.0) -> Tensor:
        """The log evidence less the log-likelihood, with the curvature so many times as large."""
        stretched = gain[..., None] * self.eigenvalues
        misfit = (self.eigenvalues / (1 + stretched)) @ self.squares
        return -(curvature * misfit + stretched.log1p() @ self.counts) / 2

    def sampled_share(self, gain: Tensor, targets: float) -> Tensor:
        """The share of this curvature that so many targets provide, if they are drawn at random.

        A Kronecker block spreads a few rows' curvature over all its directions, so it would seem
        to determine more of them than there are targets. The share m solves
        m = 1 - (effective parameters at m times the curvature) / targets (Marchenko and Pastur).
        """
        stretched = gain[..., None] * self.eigenvalues
        low, high = torch.full_like(gain, -80.0), torch.zeros_like(gain)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            determined = (1 - 1 / (1 + middle.exp()[..., None] * stretched)) @ self.counts
            too_large = middle.exp() > 1 - determined / targets
            low, high = low.where(too_large, middle), middle.where(too_large, high)
        return ((low + high) / 2).exp()

    def memorised(self, gain: Tensor) -> Tensor:
        """The squared change in the training outputs, summed and in units of the original noise,
        if the weights moved to the linearised network's own posterior mean."""
        return (self.eigenvalues / (1 + gain[..., None] * self.eigenvalues) ** 2) @ self.squares
