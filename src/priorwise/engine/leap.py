"""Moves a plain model's locations straight to their optimum, by L-BFGS on fixed draws.

Adam treats each weight alone, so it crawls along the narrow valleys that uncentred or collinear
inputs make. L-BFGS learns their direction.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.engine.job import Job
from priorwise.engine.lbfgs import lbfgs
from priorwise.engine.step import Step
from priorwise.objective.block import Block

_BATCH_SIZE = 2**14
_LARGEST_WORK = 2**27  # multiplications in one pass over the data
_FEWEST_PASSES, _MOST_PASSES = 25, 200
_OUT_OF_PASSES = 1  # SciPy's status


def leap(job: Job) -> None:
    if job.data.rows * job.work_per_row * job.recipe.draws > _LARGEST_WORK:
        return
    batches, seen = [], 0
    for batch in job.data.batches(_BATCH_SIZE):
        batches.append(batch)
        seen += job.data.rows_of_all_processes(batch)
    passes = min(_MOST_PASSES, job.recipe.steps // (2 * len(batches)))
    if passes < _FEWEST_PASSES:
        return
    objective = _Objective(job.step, batches, job.factor, job.data.rows / seen)
    here = np.zeros(sum(q.size for q in objective.blocks))
    before = objective(here)[0]
    # A valley's floor is so flat that only a failed line search shows its end.
    found = lbfgs(objective, len(here), maxfun=passes, maxcor=30, ftol=0.0, gtol=0.0)
    better = objective(found.x)[0] < before
    locations = objective.locations(torch.from_numpy(found.x if better else here))
    job.step.restart(locations, arrived=better and found.status != _OUT_OF_PASSES)


class _Objective:
    """Of the locations' moves, in units of their scales."""

    def __init__(self, step: Step, batches: Sequence[Batch], factor: float, scale: float) -> None:
        self._step, self._batches, self._factor = step, batches, factor
        self.blocks = step.blocks(0)
        buffers = step.groups[0].buffers
        draws = buffers.weights.shape[1]
        self._noise = [q.family.noise(q, draws, None, buffers.antithetic) for q in self.blocks]
        self._loss_weight = scale / draws

    def locations(self, moves: Tensor) -> list[Tensor]:
        pieces = moves.split([q.size for q in self.blocks])
        return [
            q.location + m.to(q.mu) * _scale(q) for q, m in zip(self.blocks, pieces, strict=True)
        ]

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        moves, groups = torch.tensor(flat, requires_grad=True), self._step.groups
        penalties, drawn = [], []
        for group, q, noise, location in zip(
            groups, self.blocks, self._noise, self.locations(moves), strict=True
        ):
            q = dataclasses.replace(q, mu=q.from_location(location))
            penalties.append(self._factor * group.part.penalty.value(q))
            drawn.append(q.family.draw(q, noise))
            group.buffers.layout.write(group.buffers.weights[0], drawn[-1].detach())
        self._step.clear_gradients()
        loss = sum(float(self._step.backward(batch)) for batch in self._batches)
        pulls = [group.buffers.layout.read(group.buffers.gradients[0]) for group in groups]
        linear = sum((weights * pull).sum() for weights, pull in zip(drawn, pulls, strict=True))
        penalty = torch.stack(penalties).sum()
        (slope,) = torch.autograd.grad(self._loss_weight * linear + penalty, moves)
        value = self._loss_weight * loss + penalty.item()
        if not (math.isfinite(value) and slope.isfinite().all()):
            return math.inf, np.zeros_like(flat)
        return value, slope.numpy()


def _scale(q: Block) -> Tensor:
    return q.sigma if q.family.marginal.has_scale else 0.01 * (1 + q.location.abs())
