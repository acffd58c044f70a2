"""Scores held-out rows with the step's own copies of the model."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.step import Measure, Step
from priorwise.objective.block import Block
from priorwise.posterior.metrics import validation_scores
from priorwise.posterior.sampler import is_large_gaussian, normal_noise

_DRAWS = 4
_BYTES_HELD = 2**26
_BATCHES_AT_ONCE, _LARGEST_BATCH = 8, 1024


def row_scores(step: Step, source: DataSource, mixed: bool) -> Tensor:
    """Each row's predictive NLL, or else its expected loss, as (posterior, row).

    The members are one posterior if `mixed`. Every call and every member meets the same noise,
    so that luck does not decide between them.
    """
    draws = math.ceil(_DRAWS / (len(step.factors) if mixed else 1))
    with forked_rng(0, step.factors.device):  # a loader that shuffles does so alike each time
        losses = at_draws(step, source.batches(scoring_batch_size(step)), step.setup.loss, draws, 0)
    return validation_scores(losses.flatten(0, 1)[None] if mixed else losses, step.setup.loss)


def scoring_batch_size(step: Step) -> int:
    size = step.setup.recipe.batch_size
    return max(size, min(_LARGEST_BATCH, _BATCHES_AT_ONCE * size))


def at_draws(
    step: Step, batches: Iterable[Batch], measure: Measure, draws: int, seed: int
) -> Tensor:
    """What `measure` gives for all the rows, as (member, draw, value). They are read once."""
    blocks, slots = [group.block() for group in step.groups], step.setup.recipe.draws
    draws = draws if any(q.family.marginal.has_scale for q in blocks) else 1

    def rounds(held: list[Batch]) -> Iterator[Tensor]:
        generator = torch.Generator(step.factors.device)
        generator.manual_seed(derive_seed(seed, step.scoring_seed))
        streams = [_draws(q, generator) for q in blocks]
        for used in (min(slots, draws - done) for done in range(0, draws, slots)):
            for slot in range(used):
                for group, stream in zip(step.groups, streams, strict=True):
                    group.buffers.layout.write(group.buffers.weights[:, slot], next(stream))
            # A model may work in place on its input.
            yield torch.cat(
                [step.measured(b.map(Tensor.clone), measure)[:, :used] for b in held], 2
            )

    with step.evaluating():
        found = [torch.cat([*rounds(held)], 1) for held in _in_groups(batches)]
    return step.of_all_processes(torch.cat(found, 2))


def _in_groups(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """As many as may be held, since the weights are drawn again for each group."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + sum(tensor.nbytes for _, tensor in batch.named())) >= _BYTES_HELD:
            yield held
            held, size = [], 0
    if held:
        yield held


def _draws(q: Block, generator: torch.Generator) -> Iterator[Tensor]:
    """Weights as (member, weight), in mirrored pairs."""
    while not q.family.marginal.has_scale:
        yield q.mu
    while is_large_gaussian(q):
        noise = normal_noise(q.mu, generator)(q.size)
        yield from (q.mu.addcmul(q.sigma, noise, value=sign) for sign in (1, -1))
    members = [q.member(index) for index in range(len(q.mu))]
    while True:
        for noise in q.family.noise(members[0], 2, generator, True):
            yield torch.cat([q.family.draw(own, noise[None]) for own in members])
