"""Solves any model: as a Gaussian where a test shows that to be as good, and else by sampling."""

import dataclasses
import math
from typing import cast

import torch
from torch import Tensor

from priorwise.engine.exact.result import CHAINS, DRAWS, Answer, flattened, gaussian_block
from priorwise.engine.exact.target import Target
from priorwise.engine.hooks.reporting import progress_report
from priorwise.engine.objective import LOSS_PREFIX
from priorwise.errors import ModelError, warn
from priorwise.exact.evidence import log_normaliser
from priorwise.exact.gaussian import best_gaussian, check
from priorwise.exact.modes import Mode, find_modes
from priorwise.exact.sampling import is_affordable, sample
from priorwise.exact.whitening import MOST_DENSE, Whitening
from priorwise.objective.block import map_positive

_WORTH_REFINING, _MOST_REFINED = 0.1, 100  # the variance of the log-weights, and coordinates
_RELIABLE_SHAPE = 0.7
_LOSS_DRAWS, _PROGRESS_STEPS = 256, 1_000


def solve_general(target: Target) -> Answer:
    """The minimiser over all distributions."""
    energy, modes = target.energy, _modes(target)
    can_sample = is_affordable(energy)
    if (len(modes) == 1 and modes[0].is_regular and energy.size <= MOST_DENSE) or not can_sample:
        gaussian = modes[0].whitening
        found = check(energy, gaussian)
        if not found.is_exact and found.variance < _WORTH_REFINING and energy.size <= _MOST_REFINED:
            gaussian = best_gaussian(energy, gaussian)[0]
            found = check(energy, gaussian)
        method = "a Gaussian, which importance sampling confirms"
        if not (found.is_good or can_sample):
            method = f"Laplace's approximation (Pareto k {found.shape:.2f})"
            if found.shape > _RELIABLE_SHAPE or len(modes) > 1 or math.isinf(found.variance):
                warn(f"The data are too many to sample, so the posterior is only {method}.")
        if found.is_good or not can_sample:
            method = "exact, in closed form" if found.is_exact else method
            return _gaussian_answer(
                target, gaussian, gaussian.centre[:0], method, found.free_energy
            )
    return _sampled_answer(target, modes)


def solve_full_covariance(target: Target) -> Answer:
    """The best Gaussian, with the loss's parameters as points."""
    energy, start = target.energy, _modes(target)[0].whitening
    count = sum(each.numel() for each in target.job.objective.loss_params.values())
    gaussian, points = best_gaussian(energy, start, count)
    found = check(energy, gaussian, points)
    method = f"the best Gaussian (Pareto k {0.0 if found.is_exact else found.shape:.2f})"
    return _gaussian_answer(target, gaussian, points, method, found.free_energy)


def _modes(target: Target) -> list[Mode]:
    start = target.coordinates.start
    if target.energy(start[None])[0].isinf():
        raise ModelError(
            "The objective or its gradient is NaN or infinite at the model's starting values. "
            "Start where every prior and every row's likelihood is positive and has a slope."
        )
    return find_modes(target.energy, target.prior, target.outputs)


def _gaussian_answer(
    target: Target, gaussian: Whitening, points: Tensor, method: str, free_energy: float
) -> Answer:
    noise = gaussian.noise(DRAWS // 2)
    flat = gaussian.points(torch.stack([noise, -noise], 1).flatten(0, 1))
    flat = torch.cat([flat, points.expand(DRAWS, -1)], 1)
    values = target.coordinates.at_each(flat).values
    draws = {name: each.unflatten(0, (CHAINS, -1)) for name, each in values.items()}
    of_loss = [name for name in values if name.startswith(LOSS_PREFIX)]
    fixed = {name: draws.pop(name)[0, 0] for name in of_loss} if len(points) else {}
    answer = Answer(method, None, draws, free_energy, _mean_loss(target, flat), fixed)
    located = map_positive(torch.log, flattened(values, target.sites, 1), target.sites)
    size = located.shape[1]
    is_plain = size <= len(gaussian.centre) and torch.allclose(located, flat[:, :size], 1e-9, 1e-12)
    if not is_plain or size > MOST_DENSE:  # it is Gaussian in other coordinates than a block's
        return answer
    block = gaussian_block(target, gaussian.centre[:size], gaussian.root[:, :size])
    return dataclasses.replace(
        answer, block=block, draws={n: draws[n] for n in draws if n in of_loss}
    )


def _sampled_answer(target: Target, modes: list[Mode]) -> Answer:
    job = target.job
    with progress_report(
        _PROGRESS_STEPS, job.run.shows_progress and target.energy.cost > 1e6
    ) as show:

        def report(share: float) -> None:
            show(round(share * _PROGRESS_STEPS), "of the sampler's budget")

        found = sample(target, modes, job.objective.particles or 0, report)
    target, flat = cast(Target, found.target), found.points.flatten(0, 1)
    values = target.coordinates.at_each(flat).values
    chains, length = found.values.shape
    draws = {name: each.unflatten(0, (chains, length)) for name, each in values.items()}
    return Answer(
        f"{chains * length:,} draws by Hamiltonian Monte Carlo, in {chains} chains",
        None,
        draws,
        -log_normaliser(found) if target.has_evidence else math.nan,
        _mean_loss(target, flat[torch.randperm(len(flat), device=flat.device)]),
        divergent=found.divergent,
    )


def _mean_loss(target: Target, points: Tensor) -> float:
    # Only a tempered fit's evidence bound needs it closely.
    points = points[: target.energy.chains if target.temperature == 1 else _LOSS_DRAWS]
    difference = target.energy(points)[0] - target.prior_energy(points)[0]
    return target.temperature * float(difference.mean())
