"""Recognises a linear model with Gaussian noise and priors, and solves it in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

from priorwise.curvature.jacobians import Jacobians
from priorwise.engine.exact.result import CHAINS, DRAWS, Answer, flattened, gaussian_block
from priorwise.engine.exact.target import LOG_NOISE, Target
from priorwise.exact.linear import Regression
from priorwise.exact.whitening import MOST_DENSE, Whitening
from priorwise.models.widening import Widening
from priorwise.objective.block import Block
from priorwise.objective.families import Linearised
from priorwise.objective.losses import Gaussian
from priorwise.objective.spectral import Basis, Exact, SpectralCovariance

_MOST_NUMBERS, _MOST_WORK = 2**28, 2**41  # in the design, and to decompose it
_GAUSSIAN_BELOW = 0.1  # the sd of log(noise), at which the weights' tails are those of a t(50)


class _Piece(NamedTuple):
    """Weights that no other piece's outputs depend on. `log_noise` sums a known noise's logs."""

    places: Tensor
    regression: Regression
    rows: float
    log_noise: float


def solve_conjugate(target: Target) -> Answer | None:
    """The answer, or None unless running the model and the prior shows them to be of this kind."""
    loss, outputs = target.job.objective.loss, target.outputs
    size = sum(site.size for site in target.sites)
    if type(loss) is not Gaussian or not loss.output_in_target_units or len(target.batches) > 1:
        return None
    is_affordable = (
        size * outputs <= _MOST_NUMBERS and size * outputs * min(size, outputs) <= _MOST_WORK
    )
    if not (is_affordable and (prior := _normal_prior(target, size))):
        return None
    if (linear := _design(target, prior)) is None or (pieces := _pieces(target, *linear)) is None:
        return None
    nodes = [piece.regression.nodes(DRAWS) for piece in pieces]
    draws, block = {}, None
    if loss.learns_noise:
        each = [piece.regression.log_noise[at] for piece, at in zip(pieces, nodes, strict=True)]
        shape = target.job.objective.loss_params[LOG_NOISE].shape
        draws[LOG_NOISE] = torch.stack(each, -1).view(CHAINS, -1, *shape)
    if size <= MOST_DENSE and max(p.regression.noise_spread for p in pieces) > _GAUSSIAN_BELOW:
        z = prior.noise(DRAWS)
        for piece, at in zip(pieces, nodes, strict=True):
            z[:, piece.places] = piece.regression.draws(at)
        draws |= _by_name(target, prior.points(z).view(CHAINS, -1, size))
    else:
        block = _gaussian(target, prior, pieces)
    known = sum(piece.log_noise for piece in pieces)
    free_energy = known - sum(piece.regression.log_evidence for piece in pieces)
    expected = known + sum(piece.regression.expected_loss(piece.rows) for piece in pieces)
    return Answer("exact, in closed form", block, draws, free_energy, expected * target.temperature)


def _by_name(target: Target, flat: Tensor) -> dict[str, Tensor]:
    pieces = zip(target.sites, flat.split([site.size for site in target.sites], -1), strict=True)
    return {site.name: each.reshape((*flat.shape[:-1], *site.shape)) for site, each in pieces}


def _normal_prior(target: Target, size: int) -> Whitening | None:
    """The weights' prior, if they are their own coordinates and independent normals."""
    guess = target.prior
    points = guess.points(3 * guess.noise(4))
    values = target.coordinates.at_each(points).values
    if not torch.equal(flattened(values, target.sites, 1), points[:, :size]):
        return None
    gradients = target.prior_energy(points)[1][:, :size]
    scale = guess.scale[:size]
    centres = points[:, :size] - gradients * scale**2
    is_normal = ((centres - centres[0]).abs() <= 1e-6 * scale).all()
    return Whitening.diagonal(centres[0], scale) if is_normal else None


def _design(target: Target, prior: Whitening) -> tuple[Tensor, Tensor] | None:
    """The Jacobian as (row, column, weight) in the prior's sds, and the output at its centre."""
    (batch,) = target.batches

    def output(z: Tensor) -> Tensor:
        with torch.no_grad(), Widening(z.dtype):
            return target.output(_by_name(target, prior.points(z)), batch).reshape(batch.rows, -1)

    first, second = 3 * prior.noise(2)
    base = output(0 * first)
    changes = [output(z) - base for z in (first, second, first - 2 * second)]
    tolerance = 1e-5 * changes[2].norm()
    if not (changes[0] - 2 * changes[1] - changes[2]).norm() <= tolerance:
        return None
    narrow = batch.cast(target.job.run.like.dtype)
    jacobian = Jacobians(target.model, target.sites, narrow).matrix(narrow)[1]
    design = jacobian.to(base).mul_(prior.scale)
    return (design, base) if (design @ first - changes[0]).norm() <= tolerance else None


def _pieces(target: Target, design: Tensor, base: Tensor) -> list[_Piece] | None:
    """One for each learned noise. None if two noises share weights, which couples them."""
    (batch,), loss = target.batches, target.job.objective.loss
    observed = batch.target.to(base).reshape(base.shape)
    weight = torch.ones_like(base[:, 0]) if batch.weight is None else batch.weight
    weight = (weight / target.temperature)[:, None].expand_as(base)
    noise = base.new_tensor(loss.fixed_noise or 1.0)
    noise = noise.expand(batch.rows, *target.job.info.output.shape[1:]).reshape(base.shape)
    factors = weight.sqrt() / noise
    design, residuals = design.mul_(factors[..., None]), (observed - base) * factors
    prior = target.loss_priors.get(LOG_NOISE)
    noises = 1 if prior is None else prior.loc.numel()
    columns = [slice(c, c + 1) for c in range(noises)] if noises > 1 else [slice(None)]
    used = torch.stack([design[:, each].flatten(0, 1).any(0) for each in columns])
    if used.sum(0).max() > 1 or not used.any(1).all():
        return None
    pieces, epsilon = [], torch.finfo(target.job.run.like.dtype).eps
    for index, (own, mask) in enumerate(zip(columns, used, strict=True)):
        places, matrix = mask.nonzero().flatten(), design[:, own].flatten(0, 1)
        count = float(weight[:, own].sum())
        regression = Regression.solve(
            matrix if mask.all() else matrix[:, places],
            residuals[:, own].flatten(),
            count,
            prior and Normal(prior.loc.flatten()[index].to(base), prior.scale.flatten()[index]),
            epsilon * (float(observed[:, own].square().mean().sqrt()) or 1.0),
        )
        pieces.append(
            _Piece(places, regression, count, float((weight * noise.log())[:, own].sum()))
        )
    return pieces


def _gaussian(target: Target, prior: Whitening, pieces: Sequence[_Piece]) -> Block:
    """The Gaussian with the posterior's mean and covariance."""
    size, mean = len(prior.scale), torch.zeros_like(prior.scale)
    untouched = torch.ones_like(mean)
    for piece in pieces:
        mean[piece.places], untouched[piece.places] = piece.regression.mean, 0

    def placed(rows: Tensor, piece: _Piece) -> Tensor:
        if rows.shape[1] == size:
            return rows
        return rows.new_zeros(len(rows), size).index_copy_(1, piece.places, rows)

    if size <= MOST_DENSE:
        roots = [untouched.diag(), *(placed(piece.regression.root(), piece) for piece in pieces)]
        return gaussian_block(target, prior.points(mean), torch.cat(roots) * prior.scale)
    basis = torch.cat([placed(piece.regression.basis.T, piece) for piece in pieces]).T
    variances = [piece.regression.variances_along_basis() for piece in pieces]
    eigenvalues = (1 / torch.cat([*variances, mean.new_ones(1)]) - 1).clamp(min=0)
    part = Exact(target.sites, Basis(basis), eigenvalues)
    covariance = SpectralCovariance(target.sites, prior.scale, [part])
    return Linearised().block(prior.points(mean).to(target.job.run.like), covariance)
