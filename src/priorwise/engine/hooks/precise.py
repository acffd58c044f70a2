"""The hooks that take a shallow model's posterior to its exact optimum."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise._util.devices import widest_dtype
from priorwise.data.batches import Batch
from priorwise.engine.gradient_terms import GradientTerm
from priorwise.engine.lbfgs import lbfgs
from priorwise.engine.loop import Hook, Loop, next_multiple
from priorwise.engine.schedules import Budget
from priorwise.engine.step import Step
from priorwise.objective.block import Block

_UNTRUSTED_SHARE = 0.25  # of the steps; until then a reference is too far from the draws to help
_AVERAGED_SHARE = 0.6
_LBFGS_BATCH_SIZE = 2**14
_LARGEST_LBFGS_WORK = 2**27  # multiplications in one pass over the data
_FEWEST_PASSES, _MOST_PASSES = 25, 200
_OUT_OF_PASSES = 1  # SciPy's status


def precise_hooks(step: Step) -> list[Hook]:
    """Those of this module that the job's schedule calls for."""
    job, schedule = step.job, step.job.schedule
    hooks: list[Hook] = []
    if schedule.reference_samples:
        hooks.append(ControlVariates(step))
    if schedule.is_precise and not schedule.langevin:
        hooks.append(IterateAveraging(schedule.budget))
    holds_one_whole_posterior = not job.is_sweep and job.run.processes.mode != "fsdp"
    if schedule.refinement_epoch and holds_one_whole_posterior:
        hooks.append(Refinement(schedule.refinement_epoch))
    return hooks


class ControlVariates(Hook):
    """Removes the noise of small batches from the gradient (SVRG; Johnson and Zhang, 2013).

    Each batch is also run at two fixed sets of weights. The older one's gradient over the whole
    data is known, so its error on this batch is too, and is subtracted from every draw's. The newer
    one collects its own whole gradient, and takes over when the epoch ends.
    """

    name = "control_variates"

    def __init__(self, step: Step) -> None:
        self._budget = step.job.schedule.budget
        self._terms = [*map(_ControlVariate, step.weights, step.gradients)]

    def start(self, loop: Loop) -> None:
        loop.step.gradient_terms += self._terms

    def next_step(self, count: int) -> float:
        return next_multiple(count, self._budget.batches)

    def after_step(self, loop: Loop) -> None:
        trusted = self._budget.progress(loop.step.count) > _UNTRUSTED_SHARE
        for term in self._terms:
            term.renew(self._budget.batches, trusted)

    def state(self) -> list[Tensor]:
        return [tensor for term in self._terms for tensor in term.tensors]

    def restore(self, loop: Loop, state: Sequence[Tensor]) -> None:
        for tensor, saved in zip(self.state(), state, strict=True):
            tensor.copy_(saved)


class _ControlVariate(GradientTerm):
    """For one group's buffers, whose last two samples are the older and the newer reference."""

    def __init__(self, weights: Tensor, gradients: Tensor) -> None:
        self._drawn, self._older, self._newer = weights.tensor_split([-2, -1], dim=1)
        self._grads, self._older_grad, self._newer_grad = gradients.tensor_split([-2, -1], dim=1)
        self._older_mean_grad = torch.zeros_like(self._older_grad)
        self._trust = weights.new_zeros(())
        self.tensors = [self._newer_grad, self._older_mean_grad, self._trust]

    def add(self) -> None:
        self._grads.addcmul_(self._older_mean_grad - self._older_grad, self._trust)
        self._older_grad.zero_()

    def renew(self, batches: int, trusted: bool) -> None:
        self._older.copy_(self._newer)
        self._older_mean_grad.copy_(self._newer_grad / batches)
        self._newer.copy_(self._drawn.mean(1, keepdim=True))
        self._newer_grad.zero_()
        self._trust.fill_(float(trusted))

    def restart(self) -> None:
        for tensor in self.tensors:
            tensor.zero_()


class IterateAveraging(Hook):
    """Ends at a weighted average of the last states, which is steadier than any of them.

    The window tapers, so that part of an epoch at either end cannot favour some examples.
    """

    name = "averaging"

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._means: list[Tensor] = []
        self._total = 0.0

    def next_step(self, count: int) -> float:
        return max(count + 1, math.floor((1 - _AVERAGED_SHARE) * self._budget.steps))

    def after_step(self, loop: Loop) -> None:
        left = (1 - self._budget.progress(loop.step.count)) / _AVERAGED_SHARE
        if (weight := left * (1 - left)) <= 0:
            return
        tensors = [tensor for state in loop.step.states for tensor in state.parameters()]
        self._total += weight
        self._means = self._means or [t.to(widest_dtype(t), copy=True) for t in tensors]
        for mean, tensor in zip(self._means, tensors, strict=True):
            mean.lerp_(tensor.to(mean.dtype), weight / self._total)
            if loop.step.count == self._budget.steps:
                tensor.copy_(mean)

    def state(self) -> list[Any]:
        return [self._total, *self._means]

    def restore(self, loop: Loop, state: Sequence[Any]) -> None:
        self._total, *self._means = state


class Refinement(Hook):
    """Moves the locations straight to their optimum after one epoch, by L-BFGS on fixed draws.

    Adam treats each weight alone, so it crawls along the narrow valleys that uncentred or collinear
    inputs make. L-BFGS learns their direction.
    """

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def after_epoch(self, loop: Loop) -> None:
        data, budget = loop.data, loop.job.schedule.budget
        if loop.epoch != self._epoch:
            return
        if data.rows * loop.job.info.work_per_row * budget.draws > _LARGEST_LBFGS_WORK:
            return
        batches, seen = [], 0
        for batch in data.batches(_LBFGS_BATCH_SIZE):
            batches.append(batch)
            seen += data.rows_of_all_processes(batch)
        passes = min(_MOST_PASSES, budget.steps // (2 * len(batches)))
        if passes < _FEWEST_PASSES:
            return
        objective = _FixedDrawObjective(loop.step, batches, data.rows / seen)
        here = np.zeros(sum(q.size for q in objective.blocks))
        before = objective(here)[0]
        # A valley's floor is so flat that only a failed line search shows its end.
        found = lbfgs(objective, len(here), maxfun=passes, maxcor=30, ftol=0.0, gtol=0.0)
        is_better = objective(found.x)[0] < before
        locations = objective.locations(torch.from_numpy(found.x if is_better else here))
        loop.step.restart(locations, arrived=is_better and found.status != _OUT_OF_PASSES)


class _FixedDrawObjective:
    """The objective and its gradient, as functions of the locations' moves in units of sigma."""

    def __init__(self, step: Step, batches: Sequence[Batch], loss_scale: float) -> None:
        budget = step.job.schedule.budget
        self._step, self._batches, self._loss_weight = step, batches, loss_scale / budget.draws
        self.blocks = [q.member(0) for q in step.blocks()]
        self._noise = [
            q.family.noise(q, budget.draws, None, budget.antithetic) for q in self.blocks
        ]

    def locations(self, moves: Tensor) -> list[Tensor]:
        pairs = zip(self.blocks, moves.split([q.size for q in self.blocks]), strict=True)
        return [q.location + move.to(q.mu) * _move_unit(q) for q, move in pairs]

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        step, moves = self._step, torch.tensor(flat, requires_grad=True, device="cpu")
        penalties, drawn = [], []
        for state, q, noise, location in zip(
            step.states, self.blocks, self._noise, self.locations(moves), strict=True
        ):
            q = dataclasses.replace(q, mu=q.from_location(location))
            penalties.append(step.job.objective.factor * state.group.penalty.value(q))
            drawn.append(q.family.draw(q, noise))
            state.buffers.layout.write(state.buffers.weights[0], drawn[-1].detach())
        step.clear_gradients()
        loss = sum(float(step.backward(batch)) for batch in self._batches)
        grads = [state.buffers.layout.read(state.buffers.gradients[0]) for state in step.states]
        linear = sum((weights * grad).sum() for weights, grad in zip(drawn, grads, strict=True))
        penalty = torch.stack(penalties).sum()
        (gradient,) = torch.autograd.grad(self._loss_weight * linear + penalty, moves)
        value = self._loss_weight * loss + penalty.item()
        if not (math.isfinite(value) and gradient.isfinite().all()):
            return math.inf, np.zeros_like(flat)
        return value, gradient.numpy()


def _move_unit(q: Block) -> Tensor:
    return q.sigma if q.family.marginal.has_scale else 0.01 * (1 + q.location.abs())
