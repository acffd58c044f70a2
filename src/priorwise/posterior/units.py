"""A posterior's spreads in the user's units. Its blocks stay in those that it was trained in.

A fold mixes a layer's weights into its biases, so it correlates weights that were independent.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise._util.devices import as_float64
from priorwise.models.units import Units
from priorwise.objective.block import Block, per_weight
from priorwise.objective.families import FullCovariance, Gaussian, Linearised
from priorwise.objective.priors.per_parameter import FittedPrior
from priorwise.objective.spectral import SpectralCovariance
from priorwise.posterior import moments
from priorwise.posterior.sampler import draw_weights

_MOST_COVARIED = 2_048  # weights; with more, correlated ones are drawn
_DRAWS, _DRAWS_AT_ONCE = 256, 8


def stds(blocks: Sequence[Block], units: Units) -> dict[str, Tensor]:
    """Each parameter's standard deviation, by name."""
    found = {name: each for q in blocks for name, each in q.split(moments.std(q)).items()}
    variances = units.variances({name: as_float64(found[name]) ** 2 for name in units.names})
    for fold in units.folds:
        names = [name for name in (fold.weight, fold.bias) if name]
        holders = _holders(blocks, names)
        is_independent = not any(q.members or q.family.is_joint for q in holders)
        if fold.bias and fold.centre.any() and not is_independent:
            variances[fold.bias] = _bias_variance(holders, units, fold.weight, fold.bias)
    return found | {name: each.sqrt().to(found[name]) for name, each in variances.items()}


def covariance(blocks: Sequence[Block], units: Units, names: Sequence[str]) -> Tensor:
    """The covariance matrix of these parameters, flattened and joined in this order."""
    units = _concerning(units, names)
    more = [name for name in units.names if name not in names]
    matrix = moments.covariance(blocks, [*names, *more])
    if not units.folds:
        return matrix
    shapes = {site.name: site.shape for q in blocks for site in q.sites}
    sizes = {name: torch.Size(shapes[name]).numel() for name in [*names, *more]}

    def folded(rows: Tensor) -> Tensor:
        pieces = zip(sizes, rows.split([*sizes.values()], 1), strict=True)
        found = units.deviations({n: piece.reshape(-1, *shapes[n]) for n, piece in pieces})
        return torch.cat([found[name].reshape(len(rows), -1) for name in names], 1)

    return folded(folded(as_float64(matrix)).T).to(matrix)


def folded_blocks(blocks: Sequence[Block], units: Units) -> list[Block]:
    """Blocks of the user's own weights, with the same means and standard deviations.

    A small correlated block keeps its whole covariance. Any other has independent weights.
    """
    if not units.folds:
        return [*blocks]
    blocks = [unlinearised(q) if q.size > _MOST_COVARIED else q for q in blocks]
    means = units.weights({n: m for q in blocks for n, m in q.split(moments.mean(q)).items()})
    sds = stds(blocks, units)

    def folded(q: Block) -> Block:
        names = [site.name for site in q.sites]
        if not set(names) & set(units.names):
            return q
        mu, sd = (torch.cat([each[name].flatten() for name in names]) for each in (means, sds))
        if q.family.is_joint and q.size <= _MOST_COVARIED:
            wide = [each.in_float64() for each in blocks]
            lower, failed = torch.linalg.cholesky_ex(covariance(wide, units, names))
            if not failed:
                extras = {"cholesky": (lower / lower.norm(dim=1, keepdim=True)).to(mu)}
                return Block(FullCovariance(), q.sites, mu, sd, extras)
        if q.members or q.family.is_joint:
            return Block(Gaussian(), q.sites, mu, sd)
        variance = float(q.family.marginal.variance) if q.family.marginal.has_scale else 1.0
        return Block(q.family, q.sites, mu, sd / variance**0.5, q.extras)

    return [*map(folded, blocks)]


def unlinearised(q: Block) -> Block:
    """A linearised block as independent weights, whose draws the real network can take."""
    if q.members or not q.family.is_linearised:
        return q
    return Block(Gaussian(), q.sites, q.mu, q.family.independent_scales(q))


def unwidened(q: Block) -> Block:
    """A linearised block, with a prior that is no wider than the one it was trained under.

    The wider one holds only for the linearised network. Real weights that strayed so far would
    forget the earlier rows.
    """
    if not q.family.is_linearised:
        return q
    covariance = SpectralCovariance.of(q)
    ratios = covariance.scale / per_weight([site.spread for site in q.sites], q.sites, q.mu)
    gain = float(ratios.median())
    return Linearised().block(q.mu, covariance.rescaled(1 / gain)) if gain > 1.001 else q


class EarlierPosterior(FittedPrior):
    """A posterior that had units, as a prior on the user's own weights.

    A fit that has no other penalty goes on in the same `units`, with the exact prior `as_trained`.
    """

    def __init__(self, blocks: Sequence[Block], units: Units) -> None:
        super().__init__(folded_blocks(blocks, units))
        self.as_trained, self.units = FittedPrior(blocks), units


def _holders(blocks: Sequence[Block], names: Sequence[str]) -> list[Block]:
    return [q for q in blocks if any(site.name in names for site in q.sites)]


def _concerning(units: Units, names: Sequence[str]) -> Units:
    """The folds that change any of these parameters."""
    folds = tuple(fold for fold in units.folds if fold.weight in names or fold.bias in names)
    return dataclasses.replace(units, folds=folds)


def _bias_variance(blocks: Sequence[Block], units: Units, weight: str, bias: str) -> Tensor:
    """The variances of a bias that has taken in weights with which it is correlated."""
    size = sum(site.size for q in blocks for site in q.sites if site.name in (weight, bias))
    if size <= _MOST_COVARIED:
        return covariance([q.in_float64() for q in blocks], units, [bias]).diagonal()
    device, members = blocks[0].mu.device, blocks[0].members or 1
    generator, units = torch.Generator(device).manual_seed(0), _concerning(units, [bias])
    has_spread = any(q.family.marginal.has_scale for q in blocks)
    turns = torch.arange(members * (-(-_DRAWS // members) if has_spread else 1), device=device)
    draw = functools.partial(draw_weights, blocks, generator=generator)
    draws = [units.deviations(draw(each % members))[bias] for each in turns.split(_DRAWS_AT_ONCE)]
    return as_float64(torch.cat(draws)).var(0, correction=0)
