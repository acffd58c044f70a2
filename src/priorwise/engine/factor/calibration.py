"""How much more a posterior is surprised by held-out rows than it expects to be."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.engine.step import Step
from priorwise.engine.validation import at_draws
from priorwise.objective.losses import Bernoulli, Categorical, Loss
from priorwise.objective.losses.location_scale import LocationScale
from priorwise.objective.losses.loss import Likelihood

_DRAWS = 8
_WORST_SURPRISE = 12.5  # nats, as of a residual of 5 sd, so that no one row decides


class Surprise(NamedTuple):
    """In nats, summed over the targets. They are equal if the predictions are calibrated."""

    met: float
    expected: float
    variance: float  # of `met`, over samples of so many rows
    targets: int


def is_measurable(loss: Loss) -> bool:
    """A noise that is fixed, or a loss that bends it, can be miscalibrated at any factor."""
    learns_noise = isinstance(loss, LocationScale) and loss.noise in (None, "input")
    return loss.is_log_loss and (learns_noise or isinstance(loss, Categorical | Bernoulli))


def surprise(step: Step, batches: list[Batch], output: Tensor) -> Surprise:
    """For labels, the NLL and the entropy. For quantities, half the squared standardised
    residual, and a half. `output` is any batch's, for its shape."""
    likelihood = step.setup.loss
    assert isinstance(likelihood, Likelihood)
    draws = math.ceil(_DRAWS / len(step.factors))
    measure = _probabilities if likelihood.predicts_labels else _residuals
    found = at_draws(
        step, batches, functools.partial(measure, likelihood), draws, step.count
    ).flatten(0, 1)
    if likelihood.predicts_labels:
        classes = output.shape[likelihood.dim] if isinstance(likelihood, Categorical) else 2
        probs = found.mean(0).view(-1, 1 + classes)
        met, expected = -probs[:, 0].log(), torch.special.entr(probs[:, 1:]).sum(1)
    else:
        residuals, noise = found.unflatten(1, (-1, 2)).unbind(2)
        spread = residuals.var(0) if len(found) > 1 else 0.0
        # Part of a squared residual is only the error of a mean of so few draws.
        met = (residuals.mean(0).square() - spread / len(found)) / (noise.mean(0) + spread) / 2
        expected = torch.full_like(met, 0.5)
    met = met.clamp(max=_WORST_SURPRISE)
    excess = met - expected * met.sum() / expected.sum().clamp(min=1e-12)
    return Surprise(
        float(met.sum()), float(expected.sum()), float(excess.square().sum()), met.numel()
    )


def _probabilities(
    likelihood: Likelihood, output: Any, target: Tensor, **learned: Tensor
) -> Tensor:
    """Each label's own, and then every class's. Padding is certain, and has no classes."""
    distribution: Any
    distribution, observed = likelihood.read(output, target, **learned)
    probs, counted = distribution.probs, likelihood.counted(observed)
    probs = torch.stack([1 - probs, probs], -1) if isinstance(likelihood, Bernoulli) else probs
    probs = probs if counted is None else probs * counted[..., None]
    own = likelihood.log_densities(distribution, observed).exp()
    return torch.cat([own[..., None], probs], -1).flatten()


def _residuals(likelihood: Likelihood, output: Any, target: Tensor, **learned: Tensor) -> Tensor:
    """And the noise's variance."""
    distribution: Any
    distribution, observed = likelihood.read(output, target, **learned)
    return torch.stack([observed - distribution.loc, distribution.variance], -1).flatten()
