"""The calibration gap: the NLL that a posterior meets on held-out rows, against what it expects."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.data.folds import HeldOut
from priorwise.engine.step import Step
from priorwise.engine.validation import measure_at_draws
from priorwise.objective.losses.loss import Likelihood

_DRAWS = 8
_WORST_NLL = 12.5  # nats, as of a residual of 5 sd, so that no one row decides


class Calibration(NamedTuple):
    """The NLL `met` and `expected`, summed over the targets. Calibrated, they are equal."""

    met: float
    expected: float
    variance: float  # of `met`, over samples of so many rows
    targets: int


def calibration(step: Step, batches: Sequence[Batch], folds: HeldOut | None = None) -> Calibration:
    """For labels, the NLL and the entropy. For numbers, half the squared z-score, and a half.

    The members predict as a mixture, or with `folds` each predicts the rows of its own.
    """
    likelihood = step.job.objective.loss.likelihood
    assert likelihood is not None
    draws = _DRAWS if folds else math.ceil(_DRAWS / len(step.factors))
    measure = _probabilities if likelihood.predicts_labels else _residuals
    found = measure_at_draws(
        step, batches, functools.partial(measure, likelihood), draws, step.count
    )
    if folds:
        rows = torch.arange(folds.rows, device=found.device)
        found = (
            found.unflatten(2, (folds.rows, -1))[folds.folds, :, rows].transpose(0, 1).flatten(1)
        )
    else:
        found = found.flatten(0, 1)
    if likelihood.predicts_labels:
        classes = likelihood.class_count(step.job.info.output)
        probs = found.mean(0).view(-1, 1 + classes)
        met, expected = -probs[:, 0].log(), torch.special.entr(probs[:, 1:]).sum(1)
    else:
        residuals, noise = found.unflatten(1, (-1, 2)).unbind(2)
        spread = residuals.var(0) if len(found) > 1 else 0.0
        # Part of a squared residual is only the error of a mean of so few draws.
        met = (residuals.mean(0).square() - spread / len(found)) / (noise.mean(0) + spread) / 2
        expected = torch.full_like(met, 0.5)
    met = met.clamp(max=_WORST_NLL)
    if folds:
        weight = (folds.weight / folds.weight.mean()).repeat_interleave(len(met) // folds.rows)
        met, expected = weight * met, weight * expected
    excess = met - expected * met.sum() / expected.sum().clamp(min=1e-12)
    return Calibration(
        float(met.sum()), float(expected.sum()), float(excess.square().sum()), met.numel()
    )


def _probabilities(
    likelihood: Likelihood, output: Any, target: Tensor, **learned: Tensor
) -> Tensor:
    """The probability of each label, then of every class. Padding is certain, and has none."""
    distribution: Any
    distribution, observed = likelihood.read(output, target, **learned)
    probs, counted = likelihood.class_probs(distribution), likelihood.counted(observed)
    probs = probs if counted is None else probs * counted[..., None]
    of_label = likelihood.log_densities(distribution, observed).exp()
    return torch.cat([of_label[..., None], probs], -1).flatten()


def _residuals(likelihood: Likelihood, output: Any, target: Tensor, **learned: Tensor) -> Tensor:
    """Each target's residual, and its noise's variance."""
    distribution: Any
    distribution, observed = likelihood.read(output, target, **learned)
    return torch.stack([observed - distribution.loc, distribution.variance], -1).flatten()
