"""Scores held-out rows with the step's own copies of the model."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from priorwise.network.batches import Batch
from priorwise.network.sources import Source
from priorwise.objective.block import Block
from priorwise.training.randomness import mixed as mixed_seed
from priorwise.training.step import Measure, Step

_DRAWS = 4
_BATCHES_AT_ONCE, _LARGEST_BATCH = 8, 1024


def row_scores(step: Step, source: Source, mixed: bool) -> Tensor:
    """Each row's predictive NLL, or else its expected loss, as (posterior, row).

    The members are one posterior if `mixed`. Every call and every member meets the same noise,
    so that luck does not decide between them.
    """
    draws = math.ceil(_DRAWS / (len(step.factors) if mixed else 1))
    losses = at_draws(
        step, lambda: source.batches(scoring_batch_size(step)), step.setup.loss, draws, 0
    )
    losses = losses.flatten(0, 1)[None] if mixed else losses
    if step.setup.loss.is_log_loss:
        return math.log(losses.shape[1]) - (-losses).logsumexp(1)
    return losses.mean(1)


def scoring_batch_size(step: Step) -> int:
    size = step.setup.recipe.batch_size
    return max(size, min(_LARGEST_BATCH, _BATCHES_AT_ONCE * size))


def at_draws(
    step: Step, batches: Callable[[], Iterable[Batch]], measure: Measure, draws: int, seed: int
) -> Tensor:
    """What `measure` gives for all the rows, as (member, draw, value)."""
    recipe, blocks = step.setup.recipe, [group.block() for group in step.groups]
    draws = draws if any(q.family.marginal.has_scale for q in blocks) else 1
    generator = torch.Generator(step.factors.device).manual_seed(
        mixed_seed(seed, step.scoring_seed)
    )
    streams = [_draws(q, generator) for q in blocks]
    rounds = []
    with step.evaluating():
        for done in range(0, draws, recipe.draws):
            slots = min(recipe.draws, draws - done)
            for slot in range(slots):
                for group, stream in zip(step.groups, streams, strict=True):
                    group.wiring.layout.write(group.wiring.weights[:, slot], next(stream))
            passed = [step.measured(batch, measure)[:, :slots] for batch in batches()]
            rounds.append(torch.cat(passed, 2))
    return step.of_all_processes(torch.cat(rounds, 1))


def _draws(q: Block, generator: torch.Generator) -> Iterator[Tensor]:
    """Weights as (member, weight), in mirrored pairs."""
    while not q.family.marginal.has_scale:
        yield q.mu
    members = [q.member(index) for index in range(len(q.mu))]
    while True:
        for noise in q.family.noise(members[0], 2, generator, True):
            yield torch.cat([q.family.draw(own, noise[None]) for own in members])
