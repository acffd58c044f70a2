"""A linear change of coordinates, in which a distribution has no scales and no correlations."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

MOST_DENSE = 1_000  # coordinates for which a whole matrix is affordable
_FEW_DIRECTIONS = 12
_JITTER = 1e-13


@dataclass(frozen=True)
class Whitening:
    """The Gaussian x = centre + scale * S z, for standard normal z, with points as rows.

    S is symmetric. It multiplies the orthonormal columns of `basis` by `stretch`, and leaves all
    other directions as they are.
    """

    centre: Tensor
    scale: Tensor
    basis: Tensor
    stretch: Tensor

    @classmethod
    def diagonal(cls, centre: Tensor, scale: Tensor) -> Self:
        return cls(centre, scale, centre.new_zeros(len(centre), 0), centre.new_zeros(0))

    @classmethod
    def of_root(cls, centre: Tensor, root: Tensor) -> Self:
        """The one whose covariance is root.T @ root."""
        scale = root.norm(dim=0)
        _, stretch, rows = torch.linalg.svd(root / scale, full_matrices=False)
        return cls(centre, scale, rows.T, stretch.clamp(min=_JITTER))

    def at(self, centre: Tensor) -> Self:
        return replace(self, centre=centre)

    def _stretched(self, rows: Tensor, stretch: Tensor) -> Tensor:
        if len(stretch) == len(self.scale):
            return (rows @ self.basis * stretch) @ self.basis.T
        return rows + (rows @ self.basis * (stretch - 1)) @ self.basis.T if len(stretch) else rows

    @functools.cached_property
    def root(self) -> Tensor:
        """The matrix that `moves` multiplies by."""
        identity = torch.diag(torch.ones_like(self.scale))
        return self._stretched(identity, self.stretch) * self.scale

    @property
    def _is_dense(self) -> bool:
        return len(self.scale) <= 2 * len(self.stretch) + 64

    def moves(self, z: Tensor) -> Tensor:
        """Differences between points, from differences in white coordinates."""
        return z @ self.root if self._is_dense else self._stretched(z, self.stretch) * self.scale

    def points(self, z: Tensor) -> Tensor:
        return self.centre + self.moves(z)

    def white(self, points: Tensor) -> Tensor:
        """The inverse of `points`."""
        return self._stretched((points - self.centre) / self.scale, 1 / self.stretch)

    def slopes(self, gradients: Tensor) -> Tensor:
        """Gradients in the white coordinates."""
        if self._is_dense:
            return gradients @ self.root.T
        return self._stretched(gradients * self.scale, self.stretch)

    @property
    def log_volume(self) -> float:
        """The log of the integral of exp(-|z|² / 2) over the points."""
        log_det = float(self.scale.log().sum() + self.stretch.log().sum())
        return log_det + len(self.scale) * math.log(math.tau) / 2

    def noise(self, count: int) -> Tensor:
        return self.centre.new_empty(count, len(self.centre)).normal_()


def misfit(whitening: Whitening, points: Tensor, gradients: Tensor) -> float:
    """How far draws are from white: the Fisher divergence per coordinate, which is 0 at best.

    An overall scale is free, since a sampler's step takes it up.
    """
    spread = whitening.white(points).var(0).mean()
    steepness = whitening.slopes(gradients).var(0).mean()
    return float((spread * steepness).sqrt().nan_to_num(torch.inf)) - 1


def from_draws(points: Tensor, gradients: Tensor) -> list[Whitening]:
    """Whitenings of rising rank that minimise `misfit` (Seyboldt, Carlson and Carpenter).

    Their covariance is the geometric mean of the draws' and the inverse of the gradients'. That is
    exact for a Gaussian from any draws that span it, even if they have yet to spread out.
    """
    centre, size = points.mean(0), points.shape[1]
    x, g = points - centre, gradients - gradients.mean(0)
    scale = (x.std(0) / g.std(0)).sqrt()
    scale = scale.where(scale.isfinite() & (scale > 0), x.std(0).clamp(min=_JITTER))
    x, g = x / scale, g * scale
    found, bases = [Whitening.diagonal(centre, scale)], []
    if min(size, len(x)) > 4 * _FEW_DIRECTIONS:
        leading = [torch.svd_lowrank(each, _FEW_DIRECTIONS)[2] for each in (x, g)]
        bases.append(torch.linalg.qr(torch.cat(leading, 1)).Q)
    if size <= min(MOST_DENSE, len(x) / 2):
        bases.append(torch.diag(torch.ones_like(scale)))
    for basis in bases:
        values, vectors = _spectrum(_gram(g @ basis))
        root, inverse = ((vectors * values**power) @ vectors.T for power in (0.5, -0.5))
        values, vectors = _spectrum(root @ _gram(x @ basis) @ root)
        vectors, stretch, _ = torch.linalg.svd(inverse @ (vectors * values**0.25))
        found.append(Whitening(centre, scale, basis @ vectors, stretch))
    return found


def _gram(rows: Tensor) -> Tensor:
    return rows.T @ rows / len(rows)


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix.nan_to_num(0.0, 0.0, 0.0))
    return values.clamp(min=_JITTER * float(values[-1]) + 1e-100), vectors
