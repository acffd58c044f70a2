"""`linearise`: from a trained model, its data and a prior to a block of the linearised family."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.devices import widest_dtype
from priorwise.curvature.exact import exact_part
from priorwise.curvature.jacobians import Jacobians
from priorwise.curvature.kronecker import kronecker_parts
from priorwise.curvature.marginals import MOST_OUTPUTS
from priorwise.curvature.priors import GaussianPrior
from priorwise.curvature.rows import BATCH_SIZE, GaussNewton, weighted_sample
from priorwise.data.sources import DataSource
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.padding import Padding
from priorwise.models.precision import at_least_float32
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Linearised
from priorwise.objective.losses import Loss
from priorwise.objective.spectral import (
    Exact,
    SpectralCovariance,
    joined,
    pieces_of,
)

# Work is counted in multiplications. One core does about 2**34 a second.
_EXACT_WORK, _MOST_EXACT_RANK, _MOST_EXACT_NUMBERS = 2**34, 1_536, 2**24
_FEW_WEIGHTS, _FEW_WEIGHTS_WORK = 1_024, 2**37
_MOST_ROW_WORK = 2**21
_MOST_ASKED_NUMBERS = 2**28  # in an exact basis that the user asked for
_KRONECKER_WORK, _FEWEST_ROWS, _MOST_ROWS = 2**33, 256, 2**15
_EARLIER_PROBES = 64
_PROBES_OF_MANY = 16  # for a row with more outputs, such as its tokens times the vocabulary


def linearise(
    model: nn.Module | Jacobians,
    sites: Sequence[Site],
    loss: Loss,
    learned: Mapping[str, Tensor],
    data: DataSource,
    prior: GaussianPrior,
    factor: float = 1.0,
    family: Linearised | None = None,
    *,
    member: int = 0,
    gather: Callable[[Any], list[Any]] | None = None,
) -> Block:
    """The linearised Gaussian around the model's present weights, over those of `sites`.

    In a loop, pass the model's `Jacobians`, whose trials are then run only once. `member` picks a
    column of the sample weights, and `gather` is as in `weighted_sample`.
    """
    family, sites = family or Linearised(), tuple(sites)
    if isinstance(model, nn.Module):
        model = Jacobians(model, sites, next(data.batches(BATCH_SIZE)))
    mu = torch.cat([at_least_float32(model.weights[site.name]).flatten() for site in sites])
    scale = prior.scale.to(mu, copy=True)
    for name, index, _ in Padding(model.module).rows:
        pieces_of(scale, sites)[name].view(model.weights[name].shape)[index] = 0
    is_exact = _is_exact(family, model, data.rows, prior.earlier)
    rows, probes = _budget(model, data.rows, is_exact)
    batches = weighted_sample(data, family.rows or rows, member, gather)
    matrix = GaussNewton(model, loss, learned, batches, factor)
    if is_exact:
        return family.block(mu, _exact(matrix, scale, prior.earlier))
    return family.block(mu, _kronecker(matrix, scale, prior.earlier, family.rank, probes))


def _is_exact(
    family: Linearised, jacobians: Jacobians, rows: int, earlier: SpectralCovariance | None
) -> bool:
    size = sum(site.size for site in jacobians.sites)
    vectors = min(rows, family.rows or rows) * jacobians.outputs
    if earlier is not None:
        vectors += int(earlier.spectrum()[1] @ (earlier.spectrum()[0] > 0).to(earlier.scale))
    rank = min(size, vectors)
    if family.structure == "exact" and size * rank > _MOST_ASKED_NUMBERS:
        raise ObjectiveError(
            f"An exact curvature of rank {rank:,} over {size:,} weights needs about "
            f"{3 * 8 * size * rank / 2**30:,.0f} GiB of memory. Leave `structure` out, give fewer "
            "`rows`, or make fewer weights random: random='last'."
        )
    if family.structure is not None:
        return family.structure == "exact"
    # A Kronecker block predicts all of a row's outputs at once, and an exact one each in turn.
    is_slow = jacobians.outputs * size * rank > _MOST_ROW_WORK and jacobians.layouts
    if size <= _FEW_WEIGHTS and jacobians.outputs <= _MOST_EXACT_RANK:
        return not (is_slow and vectors * size * rank > _EXACT_WORK)
    is_small = rank <= _MOST_EXACT_RANK and size * rank <= _MOST_EXACT_NUMBERS
    return is_small and vectors * size * rank <= _EXACT_WORK


def _budget(jacobians: Jacobians, rows: int, is_exact: bool) -> tuple[int, int]:
    """How many rows to measure, and along how many directions each. More rows come first."""
    outputs, size = jacobians.outputs, sum(site.size for site in jacobians.sites)
    if is_exact:
        each = outputs * (size * min(size, _FEW_WEIGHTS) + jacobians.work)
        return max(_MOST_EXACT_RANK, _FEW_WEIGHTS_WORK // each), outputs
    passes = _KRONECKER_WORK // jacobians.work
    rows = min(rows, _MOST_ROWS, max(_FEWEST_ROWS, passes))
    probes = outputs if outputs <= MOST_OUTPUTS else _PROBES_OF_MANY
    return rows, max(1, min(probes, passes // rows))


def _exact(
    matrix: GaussNewton, scale: Tensor, earlier: SpectralCovariance | None
) -> SpectralCovariance:
    sites, wide = matrix.jacobians.sites, scale.to(widest_dtype(scale))
    roots: Iterator[Tensor] = (each.dense(sites).flatten(0, 1) * wide for each in matrix.roots())
    if earlier is not None:
        roots = itertools.chain([_root_of(earlier.to(wide))], roots)
    return SpectralCovariance(sites, wide, [exact_part(sites, roots)])


def _root_of(covariance: SpectralCovariance) -> Tensor:
    """Rows whose outer products sum to the covariance's curvature."""
    whole = covariance.parts[0]
    if isinstance(whole, Exact):
        return (whole.basis.vectors * whole.eigenvalues[:-1].sqrt()).T
    return covariance.transformed(torch.diag(torch.ones_like(covariance.scale)), torch.sqrt)


def _kronecker(
    matrix: GaussNewton, scale: Tensor, earlier: SpectralCovariance | None, rank: int, probes: int
) -> SpectralCovariance:
    sites = matrix.jacobians.sites
    scales = pieces_of(scale, sites)
    for layout in matrix.jacobians.layouts:  # a block takes each column's mean precision
        sds = layout.matrix(scales)
        least = sds.amin(0)
        scales |= layout.pieces((least * (least / sds).square().mean(0).rsqrt()).expand_as(sds))
    parts = kronecker_parts(matrix, scales, rank, probes)
    found = SpectralCovariance(sites, joined(scales, sites), parts)
    if earlier is not None:
        _add_earlier(found, earlier.to(scale))
    return found


def _add_earlier(covariance: SpectralCovariance, earlier: SpectralCovariance) -> None:
    """Adds the earlier curvature along each of the new directions, estimated from random probes."""
    generator, like = torch.Generator().manual_seed(0), covariance.scale
    ratio = like / earlier.scale.where(earlier.scale > 0, 1.0)
    for _ in range(_EARLIER_PROBES):
        signs = (
            2 * torch.empty(len(like), device="cpu").bernoulli_(0.5, generator=generator).to(like)
            - 1
        )
        pieces = pieces_of(ratio * earlier.transformed(signs, torch.sqrt), covariance.sites)
        for part in covariance.parts:
            squares = part.pooled(part.coordinates(pieces).square())
            part.eigenvalues.add_(squares / part.counts().clamp(min=1), alpha=1 / _EARLIER_PROBES)
