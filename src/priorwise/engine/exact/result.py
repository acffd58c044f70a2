"""What each method finds, and the posterior that is made of it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.engine.exact.target import Target
from priorwise.engine.hooks.baseline import compared
from priorwise.engine.objective import LOSS_PREFIX, without_prefix
from priorwise.models.replica import replicate
from priorwise.objective.block import Block, Family, Site, map_positive
from priorwise.objective.families import FullCovariance, Sampled
from priorwise.posterior.contents import Contents, Epoch

CHAINS, DRAWS = 4, 4_096  # for independent draws, which are laid out as chains too
_MOST_KEPT = 2**20  # numbers of the data


@dataclass(frozen=True)
class Answer:
    """A posterior: a Gaussian `block`, or else `draws` of every parameter.

    Attributes:
        method: how it was found, in words.
        draws: by name and as (chain, draw, ...). They include any random parameters of the loss.
        points: the loss's other parameters.
        free_energy: the objective over the temperature. At the minimiser it is -log Z.
        loss: the expected sum of the losses.
        divergent: the share of transitions that diverged, if Markov chains made the draws.
    """

    method: str
    block: Block | None
    draws: Mapping[str, Tensor]
    free_energy: float
    loss: float
    points: Mapping[str, Tensor] = field(default_factory=dict)
    divergent: float | None = None


def flattened(values: Mapping[str, Tensor], sites: tuple[Site, ...], axes: int) -> Tensor:
    """The sites' values, joined along a last axis after so many leading ones."""
    leading = values[sites[0].name].shape[:axes]
    return torch.cat([values[site.name].reshape(*leading, -1) for site in sites], -1)


def gaussian_block(target: Target, location: Tensor, root: Tensor) -> Block:
    """The Gaussian with the covariance root.T @ root, in which positive weights are logarithms."""
    sites, like, sigma = target.sites, target.job.run.like, root.norm(dim=0)
    upper = torch.linalg.qr(root / sigma, mode="r").R
    lower = upper.T * upper.diagonal().sign()
    family: Family = target.job.objective.groups[0].family
    family = family if isinstance(family, FullCovariance) else FullCovariance()
    mu = map_positive(torch.exp, location, sites)
    return Block(family, sites, mu.to(like), sigma.to(like), {"cholesky": lower.to(like)})


def contents_of(answer: Answer, target: Target) -> Contents:
    """The posterior as the user gets it, in their own units."""
    job, sites, like = target.job, target.sites, target.job.run.like
    objective, units = job.objective, job.run.standardisation
    of_loss = {n: each.to(like) for n, each in answer.draws.items() if n.startswith(LOSS_PREFIX)}
    learned = {name: _typical(name, each) for name, each in without_prefix(of_loss).items()}
    learned |= {name: each.to(like) for name, each in without_prefix(answer.points).items()}
    block, trace, divergent = answer.block, dict[str, Tensor](), answer.divergent
    if objective.particles:
        block, trace = _particles(answer, objective.groups[0].family, sites, like)
        divergent = divergent or 0.0  # particles always have diagnostics
    elif block is None:
        block = Sampled().block(sites, flattened(answer.draws, sites, 2), like)
    # The KL is the free energy less the loss's part of it.
    elbo = -answer.free_energy - answer.loss * (1 - 1 / target.temperature)
    has_elbo = target.has_evidence and math.isfinite(elbo)
    record = dataclasses.replace(
        job.record(0),
        epochs=1,
        best_epoch=1,
        history=(Epoch(1, units.training_loss(answer.loss / job.data.training.rows), None),),
        elbo=elbo if has_elbo else None,
        method=answer.method,
        divergent=divergent,
    )
    model = replicate(job.info.model, {})
    contents = Contents(model, [block], objective.loss, learned, record, trace=trace)
    contents = units.undone(compared(job, contents))
    paths = units.units.learned(without_prefix(of_loss))
    trace = {**contents.trace, **{LOSS_PREFIX + name: each for name, each in paths.items()}}
    return dataclasses.replace(contents, trace=trace, data=_kept_data(target))


def _kept_data(target: Target) -> list[Batch]:
    """The data with the targets in the user's units again, if they are small."""
    run, batch = target.job.run, target.batches[0]
    if len(target.batches) > 1 or sum(t.numel() for _, t in batch.named()) > _MOST_KEPT:
        return []
    if affine := run.standardisation.units.target:
        y = batch.target
        batch = batch._replace(target=affine.shift.to(y) + affine.scale.to(y) * y)
    batch = batch._replace(weight=None).cast(run.like.dtype)
    return [batch.map(lambda tensor: tensor.to(run.like.device, copy=True))]


def _typical(name: str, draws: Tensor) -> Tensor:
    """The value that predictions use. A noise's gives a new observation the right variance."""
    draws = draws.flatten(0, 1)
    if name == "log_noise":
        return ((2 * draws).logsumexp(0) - math.log(len(draws))) / 2
    return draws.mean(0)


def _particles(
    answer: Answer, family: Family, sites: tuple[Site, ...], like: Tensor
) -> tuple[Block, dict[str, Tensor]]:
    """The particles, and the chains that they are taken from at even intervals."""
    count = family.particles or 1
    if (q := answer.block) is None:
        draws = flattened(answer.draws, sites, 2).to(like)
    else:
        noise = q.family.noise(q, max(DRAWS, CHAINS * count), None, False)
        draws = q.family.draw(q, noise).unflatten(0, (CHAINS, -1))
    pooled = draws.flatten(0, 1)
    mu = pooled[torch.arange(count, device=like.device) * len(pooled) // count]
    block = Block(family, sites, mu, torch.zeros_like(mu))
    return block, block.split(draws[:, : DRAWS // CHAINS] if q else draws)
