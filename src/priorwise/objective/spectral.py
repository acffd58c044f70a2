"""The covariance of a linearised Gaussian, held as the eigenvalues and eigenvectors of a curvature.

    covariance = S (I + G)^-1 S

S is the diagonal matrix of the prior's sds, and G is the data's curvature in units of those sds.
So a weight keeps the prior's variance along the directions in which G is 0. G is block diagonal,
and each `Part` is one block.

Nothing here subtracts what the data explain from the prior's variance. Where they explain nearly
all of it, that difference would be rounding error.
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from priorwise.objective.block import Block, Site
from priorwise.objective.covariance import CovarianceOperator

# Each parameter's share of some vectors, by name: (..., its number of weights).
Pieces = Mapping[str, Tensor]
Product = Callable[[Tensor, Tensor], Tensor]
_MOST_NUMBERS = 2**22  # in one batch of vectors


@dataclass(frozen=True)
class Basis:
    """Orthonormal directions, as the columns of `vectors`. A column of zeros is only padding.

    Each has an eigenvalue, and all that is orthogonal to them, the *remainder*, shares one more.
    """

    vectors: Tensor

    @functools.cached_property
    def is_complete(self) -> bool:
        """Whether there is no remainder."""
        size, rank = self.vectors.shape
        return size == rank and bool(self.vectors.any(0).all())

    def coordinates(self, x: Tensor, times: Product = torch.matmul) -> Tensor:
        """The components of the last axis along the directions, followed by its remainder."""
        along = times(x, self.vectors)
        if self.is_complete:
            return along
        return torch.cat([along, x - times(along, self.vectors.T)], -1)

    def combined(self, coordinates: Tensor) -> Tensor:
        """The transpose of `coordinates`, which is also its inverse."""
        along, rest = coordinates.tensor_split([self.vectors.shape[1]], -1)
        if self.is_complete:
            return along @ self.vectors.T
        return rest + (along - rest @ self.vectors) @ self.vectors.T

    def per_coordinate(self, values: Tensor) -> Tensor:
        """Spreads a value for each eigenvalue, in the last axis, over the coordinates."""
        rest = values[..., -1:].expand(*values.shape[:-1], len(self.vectors))
        return values[..., :-1] if self.is_complete else torch.cat([values[..., :-1], rest], -1)

    def pooled(self, squares: Tensor) -> Tensor:
        """The transpose of `per_coordinate`, which sums over the remainder."""
        along, rest = squares.tensor_split([self.vectors.shape[1]], -1)
        return torch.cat([along, rest.sum(-1, keepdim=True)], -1)

    def shares(self) -> Tensor:
        """How each entry's unit length is split among the eigenvalues, as (entry, eigenvalue)."""
        squares = self.vectors.square()
        rest = (1 - squares.sum(1, keepdim=True)).clamp(min=0)
        return torch.cat([squares, rest * (not self.is_complete)], 1)

    def counts(self) -> Tensor:
        """How many directions have each eigenvalue."""
        counts = self.vectors.any(0).to(self.vectors.dtype)
        return torch.cat([counts, len(self.vectors) - counts.sum(0, keepdim=True)])


class Part(ABC):
    """One block of G, over the weights of `sites`."""

    sites: tuple[Site, ...]
    eigenvalues: Tensor

    @abstractmethod
    def coordinates(self, pieces: Pieces) -> Tensor:
        """Vectors in the eigenbasis, along a last axis. Their lengths are kept."""

    @abstractmethod
    def combined(self, coordinates: Tensor) -> Pieces:
        """The inverse of `coordinates`."""

    @abstractmethod
    def per_coordinate(self, values: Tensor) -> Tensor:
        """Spreads values in the shape of `eigenvalues` over the coordinates."""

    @abstractmethod
    def pooled(self, squares: Tensor) -> Tensor:
        """The transpose of `per_coordinate`, which sums over those that share an eigenvalue."""

    @abstractmethod
    def diagonal(self, values: Tensor) -> Pieces:
        """The diagonal of the matrix that has these values in place of `eigenvalues`."""

    @abstractmethod
    def counts(self) -> Tensor:
        """How many directions have each of `eigenvalues`."""

    @abstractmethod
    def extras(self, names: Sequence[str]) -> dict[str, Tensor]:
        """What a block holds of it. `names` are those of all the block's sites."""


@dataclass(frozen=True)
class Exact(Part):
    """The whole of G, of any rank. The last of `eigenvalues` is the remainder's, and is 0."""

    sites: tuple[Site, ...]
    basis: Basis
    eigenvalues: Tensor

    def coordinates(self, pieces: Pieces) -> Tensor:
        return self.basis.coordinates(joined(pieces, self.sites))

    def combined(self, coordinates: Tensor) -> Pieces:
        return pieces_of(self.basis.combined(coordinates), self.sites)

    def per_coordinate(self, values: Tensor) -> Tensor:
        return self.basis.per_coordinate(values)

    def pooled(self, squares: Tensor) -> Tensor:
        return self.basis.pooled(squares)

    def diagonal(self, values: Tensor) -> Pieces:
        return pieces_of(self.basis.shares() @ values, self.sites)

    def counts(self) -> Tensor:
        return self.basis.counts()

    def extras(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {"basis": self.basis.vectors, "eigenvalues": self.eigenvalues}


class LayerLayout(NamedTuple):
    """A layer's parameters as one matrix: a row for each unit, and the bias as a last column.

    A `transposed` weight is stored as (inputs, units).
    """

    weight: Site
    bias: Site | None = None
    transposed: bool = False

    @property
    def sites(self) -> tuple[Site, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    @property
    def shape(self) -> tuple[int, int]:
        units = self.weight.shape[-1 if self.transposed else 0]
        return units, self.weight.size // units + (self.bias is not None)

    def matrix(self, pieces: Pieces) -> Tensor:
        weight = pieces[self.weight.name].unflatten(-1, (self.weight.shape[0], -1))
        weight = weight.mT if self.transposed else weight
        if self.bias is None:
            return weight
        return torch.cat([weight, pieces[self.bias.name][..., None]], -1)

    def pieces(self, matrix: Tensor) -> dict[str, Tensor]:
        weight = matrix if self.bias is None else matrix[..., :-1]
        found = {self.weight.name: (weight.mT if self.transposed else weight).flatten(-2)}
        return found if self.bias is None else found | {self.bias.name: matrix[..., -1]}


@dataclass(frozen=True)
class Kronecker(Part):
    """A layer's block, whose eigenvectors are outer products of a direction among its `outputs`
    and one among its `inputs`. Each pair has an eigenvalue of its own (George et al., 2018).

    The prior's sd must be the same down each column of the layer's matrix.
    """

    layout: LayerLayout
    outputs: Basis
    inputs: Basis
    eigenvalues: Tensor

    @property
    def sites(self) -> tuple[Site, ...]:  # type: ignore[override]
        return self.layout.sites

    def coordinates(self, pieces: Pieces) -> Tensor:
        by_input = self.inputs.coordinates(self.layout.matrix(pieces))
        return self.outputs.coordinates(by_input.mT).flatten(-2)

    def _as_matrix(self, coordinates: Tensor) -> Tensor:
        size, rank = self.outputs.vectors.shape
        return coordinates.unflatten(-1, (-1, rank if self.outputs.is_complete else rank + size))

    def combined(self, coordinates: Tensor) -> Pieces:
        by_input = self.outputs.combined(self._as_matrix(coordinates))
        return self.layout.pieces(self.inputs.combined(by_input.mT))

    def per_coordinate(self, values: Tensor) -> Tensor:
        return self.outputs.per_coordinate(self.inputs.per_coordinate(values).T).flatten()

    def pooled(self, squares: Tensor) -> Tensor:
        return self.inputs.pooled(self.outputs.pooled(self._as_matrix(squares)).T)

    def diagonal(self, values: Tensor) -> Pieces:
        return self.layout.pieces(self.outputs.shares() @ values @ self.inputs.shares().T)

    def counts(self) -> Tensor:
        return self.outputs.counts().outer(self.inputs.counts())

    def extras(self, names: Sequence[str]) -> dict[str, Tensor]:
        weight, bias, transposed = self.layout
        layout = [-1 if bias is None else names.index(bias.name), int(transposed)]
        return {
            f"{weight.name}/layout": torch.tensor(layout, device=self.eigenvalues.device),
            f"{weight.name}/outputs": self.outputs.vectors,
            f"{weight.name}/inputs": self.inputs.vectors,
            f"{weight.name}/eigenvalues": self.eigenvalues,
        }


@dataclass(frozen=True)
class Diagonal(Part):
    """One parameter's block, reduced to its diagonal."""

    sites: tuple[Site, ...]
    eigenvalues: Tensor

    def coordinates(self, pieces: Pieces) -> Tensor:
        return pieces[self.sites[0].name]

    def combined(self, coordinates: Tensor) -> Pieces:
        return {self.sites[0].name: coordinates}

    def per_coordinate(self, values: Tensor) -> Tensor:
        return values

    def pooled(self, squares: Tensor) -> Tensor:
        return squares

    def diagonal(self, values: Tensor) -> Pieces:
        return self.combined(values)

    def counts(self) -> Tensor:
        return torch.ones_like(self.eigenvalues)

    def extras(self, names: Sequence[str]) -> dict[str, Tensor]:
        return {f"{self.sites[0].name}/eigenvalues": self.eigenvalues}


@dataclass(frozen=True)
class SpectralCovariance(CovarianceOperator):
    """S (I + G)^-1 S, where `scale` is the diagonal of S. A weight of scale 0 is fixed."""

    sites: tuple[Site, ...]
    scale: Tensor
    parts: Sequence[Part]

    @classmethod
    def of(cls, q: Block) -> Self:
        """The covariance of a linearised block, as views of its extras."""
        return cls.from_extras(q.sites, q.extras)

    @classmethod
    def from_extras(cls, sites: tuple[Site, ...], extras: Mapping[str, Tensor]) -> Self:
        """The inverse of `extras`."""
        if "basis" in extras:
            whole = Exact(sites, Basis(extras["basis"]), extras["eigenvalues"])
            return cls(sites, extras["scale"], [whole])
        parts: list[Part] = []
        for site in sites:
            eigenvalues = extras.get(f"{site.name}/eigenvalues")
            if f"{site.name}/layout" in extras and eigenvalues is not None:
                bias, transposed = map(int, extras[f"{site.name}/layout"].tolist())
                layout = LayerLayout(site, None if bias < 0 else sites[bias], bool(transposed))
                bases = (Basis(extras[f"{site.name}/{side}"]) for side in ("outputs", "inputs"))
                parts.append(Kronecker(layout, next(bases), next(bases), eigenvalues))
            elif eigenvalues is not None:
                parts.append(Diagonal((site,), eigenvalues))
        return cls(sites, extras["scale"], parts)

    def extras(self) -> dict[str, Tensor]:
        """What a block holds of it."""
        names = [site.name for site in self.sites]
        found = {key: value for part in self.parts for key, value in part.extras(names).items()}
        return {"scale": self.scale, **found}

    def to(self, like: Tensor) -> Self:
        if (like.dtype, like.device) == (self.scale.dtype, self.scale.device):
            return self
        extras = {
            name: value.to(like if value.is_floating_point() else like.device)
            for name, value in self.extras().items()
        }
        return self.from_extras(self.sites, extras)

    def rescaled(self, prior_scale: float | Sequence[float] = 1.0, curvature: float = 1.0) -> Self:
        """The covariance with the prior's sds, and the data's curvature, so many times as large.

        `prior_scale` is one number, or one for each part.
        """
        each = prior_scale if isinstance(prior_scale, Sequence) else [prior_scale] * len(self.parts)
        scales, parts = pieces_of(self.scale, self.sites), []
        for part, gain in zip(self.parts, each, strict=True):
            scales |= {site.name: gain * scales[site.name] for site in part.sites}
            eigenvalues = curvature * gain**2 * part.eigenvalues
            parts.append(dataclasses.replace(part, eigenvalues=eigenvalues))  # type: ignore[type-var]
        return type(self)(self.sites, joined(scales, self.sites), parts)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues of G, and how many directions have each."""
        eigenvalues = torch.cat([part.eigenvalues.flatten() for part in self.parts])
        return eigenvalues, torch.cat([part.counts().flatten() for part in self.parts])

    def effective_parameters(self) -> float:
        """How many directions the data determine, rather than the prior (MacKay, 1992)."""
        eigenvalues, counts = self.spectrum()
        return float(counts @ (eigenvalues / (1 + eigenvalues)))

    def information(self) -> Tensor:
        """log det(I + G) / 2: what the log evidence pays for the narrowing of the prior."""
        eigenvalues, counts = self.spectrum()
        return counts @ eigenvalues.log1p() / 2

    def transformed(self, vectors: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """function(G) times each vector in the last axis. `function` acts on the eigenvalues."""
        pieces, found = pieces_of(vectors, self.sites), dict[str, Tensor]()
        for part in self.parts:
            gains = part.per_coordinate(function(part.eigenvalues))
            found |= part.combined(part.coordinates(pieces) * gains)
        return joined(found, self.sites)

    def deviations(self, noise: Tensor) -> Tensor:
        """Turns standard normal vectors, in the last axis, into ones of this covariance."""
        return self.scale * self.transformed(noise, lambda values: (1 + values).rsqrt())

    def _diagonal(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        found: dict[str, Tensor] = {}
        for part in self.parts:
            found |= part.diagonal(function(part.eigenvalues))
        return joined(found, self.sites)

    @functools.cached_property
    def _unit(self) -> Tensor:
        """The scales, with 1 standing in for that of a fixed weight."""
        return self.scale.where(self.scale > 0, 1.0)

    @functools.cached_property
    def _relative_precisions(self) -> Tensor:
        return self._diagonal(lambda values: 1 + values)

    @functools.cached_property
    def _relative_variances(self) -> Tensor:
        # A marginal variance is never below the conditional one, whatever the rounding.
        return self._diagonal(lambda v: 1 / (1 + v)).maximum(1 / self._relative_precisions)

    def sds(self) -> Tensor:
        """Each weight's marginal sd."""
        return self.scale * self._relative_variances.sqrt()

    def conditional_sds(self) -> Tensor:
        """Each weight's sd if all the others were known."""
        return self.scale * self._relative_precisions.rsqrt()

    def variances(self) -> Tensor:
        return self._unit.square() * self._relative_variances

    def precisions(self) -> Tensor:
        return self._relative_precisions / self._unit.square()

    def log_det(self) -> Tensor:
        return self._log_det

    @functools.cached_property
    def _log_det(self) -> Tensor:
        return 2 * (self._unit.log().sum() - self.information())

    def mahalanobis(self, columns: Tensor) -> Tensor:
        pieces = pieces_of(columns.T / self._unit, self.sites)
        terms = [
            part.coordinates(pieces).square() @ part.per_coordinate(1 + part.eigenvalues)
            for part in self.parts
        ]
        return torch.stack(terms).sum()

    def among(self, places: Tensor) -> Tensor:
        rows = []
        for some in places.split(math.ceil(_MOST_NUMBERS / len(self.scale))):
            units = self.scale.new_zeros(len(some), len(self.scale)).scatter_(1, some[:, None], 1.0)
            rows.append(self.transformed(units, lambda values: 1 / (1 + values))[:, places])
        matrix, scale = torch.cat(rows), self.scale[places]
        return scale[:, None] * (matrix + matrix.T) / 2 * scale


def pieces_of(vectors: Tensor, sites: Sequence[Site]) -> dict[str, Tensor]:
    """Cuts the last axis into a flat piece for each site."""
    pieces = vectors.split([site.size for site in sites], -1)
    return {site.name: piece for site, piece in zip(sites, pieces, strict=True)}


def joined(pieces: Pieces, sites: Sequence[Site]) -> Tensor:
    """The inverse of `pieces_of`."""
    return torch.cat([pieces[site.name] for site in sites], -1)
