"""Minimises a PAC-Bayes bound, as the usual objective with a factor that a hook steers.

Nothing here bears on the certificate's validity. It only proposes means and scales, whose KL and
risk are measured afterwards.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from priorwise.certification.bounds import factor_of_bound
from priorwise.certification.risk import AsPredicted, Risk
from priorwise.certification.rows import as_data
from priorwise.data.batches import Batch
from priorwise.engine.hooks.threads import SingleThread
from priorwise.engine.job import Job
from priorwise.engine.loop import Hook, Loop, next_multiple
from priorwise.engine.objective import bind
from priorwise.engine.options import Options
from priorwise.engine.run import Run
from priorwise.engine.schedules import Schedule
from priorwise.engine.step import Step
from priorwise.engine.validation import measure_at_draws, scoring_batch_size
from priorwise.models.replica import allow_backward, replicate
from priorwise.objective.block import Block, Site
from priorwise.objective.losses import Loss
from priorwise.objective.penalties import KL
from priorwise.objective.priors.per_parameter import FittedPrior
from priorwise.posterior.contents import Contents

_FEWEST_STEPS, _FEWEST_EPOCHS = 300, 3
_CHECKS, _ROWS_PER_CHECK, _DRAWS_PER_CHECK = 10, 1024, 2
_MEAN_STEP, _LOG_SIGMA_STEP = 0.3, 0.1  # the length of a step, over all the weights together


def gaussian_kl(blocks: Sequence[Block], priors: Sequence[Block]) -> float:
    """The KL between independent Gaussians in float64, which a sum of tiny terms needs.

    A weight that the prior holds fixed adds nothing if the posterior leaves it so.
    """
    total = 0.0
    for q, prior in zip(blocks, priors, strict=True):
        mu, centre, sigma, scale = (
            values.cpu().double() for values in (q.location, prior.location, q.sigma, prior.sigma)
        )
        moved = (mu != centre) | (sigma != scale)
        ratio, shift = (sigma / scale)[moved], ((mu - centre) / scale)[moved]
        total += float(((ratio**2 + shift**2 - 1) / 2 - ratio.log()).sum())
    return math.inf if math.isnan(total) else max(total, 0.0)


def minimise_bound(
    prior: Contents,
    rows: Batch,
    risk: Risk,
    surrogate: Loss,
    bound: Callable[[float, float], float],
    batch_size: int | None,
) -> Contents:
    """A posterior near `prior` with a low `bound(risk, kl)` on these rows, in its model's units.

    Only its random weights differ from the prior's. Points, buffers such as a batch norm's, and the
    loss's parameters have no KL to pay with, so they must not learn from these rows.
    """
    random = [q for q in prior.blocks if q.family.marginal.has_scale]
    means = {site.name: mu.clone() for q in random for site, mu, _ in q.by_site()}
    sigmas = {site.name: sigma for q in random for site, _, sigma in q.by_site()}
    options = Options(
        loss=AsPredicted(surrogate, prior),
        penalty=KL(FittedPrior(random)),
        family="gaussian",
        factor=1.0,
        init_sigma=sigmas,
        pretrained=False,
        batch_size=batch_size,
        distributed=False,
        progress=False,
    )
    run = Run.begin(_in_eval_mode(replicate(prior.model, means)), options)
    with run.isolated():
        data = run.read(as_data(rows))
        info = run.inspect(data)
        objective = bind(info, options, data)
        schedule = NearPriorSchedule(info, objective, options, data.training)
        step = Step(Job(run, data, info, [objective], schedule))
        hooks = [SingleThread(), BoundFactor(prior, risk, bound)]
        (trained,) = Loop(step, hooks, lambda contents: contents).run()
    record = dataclasses.replace(
        prior.record, penalty=trained.record.penalty, factor=trained.record.factor, elbo=None
    )
    return dataclasses.replace(prior, blocks=_like(prior.blocks, trained.blocks), record=record)


def _in_eval_mode(replica: nn.Module) -> nn.Module:
    """Training leaves the layers' modes alone if the root is in training mode."""
    allow_backward(replica.eval()).training = True
    return replica


def _like(priors: Sequence[Block], trained: Sequence[Block]) -> list[Block]:
    """The prior's blocks, with the trained values wherever the prior has any spread."""
    found = {site.name: (mu, sigma) for q in trained for site, mu, sigma in q.by_site()}

    def moved(q: Block) -> Block:
        pairs = [found.get(site.name, (mu, sigma)) for site, mu, sigma in q.by_site()]
        mu, sigma = (
            torch.cat([each.flatten() for each in part]) for part in zip(*pairs, strict=True)
        )
        is_free = q.sigma > 0
        return dataclasses.replace(q, mu=mu.where(is_free, q.mu), sigma=sigma.where(is_free, 0.0))

    return [*map(moved, priors)]


class NearPriorSchedule(Schedule):
    """Steps for a posterior that ends a few nats from its prior, however many weights it has.

    So each weight moves in units of its sigma, over the root of their number.
    """

    def _default_epochs(self, batches: int) -> int:
        return max(_FEWEST_EPOCHS, math.ceil(_FEWEST_STEPS / batches))

    def _step_sizes(self, step: int, progress: float, cosine: float) -> tuple[float, ...]:
        share = cosine / math.sqrt(self._info.size)
        return 0.0, 0.0, _MEAN_STEP * share, _LOG_SIGMA_STEP * share, 0.0

    def step_unit(self, site: Site, weight: Tensor) -> float:
        return 1.0


class BoundFactor(Hook):
    """Keeps the factor where a step on the objective is a step on the bound."""

    def __init__(self, prior: Contents, risk: Risk, bound: Callable[[float, float], float]) -> None:
        self._prior, self._risk, self._bound = prior, AsPredicted(risk, prior), bound
        self._risks: list[float] = []

    def start(self, loop: Loop) -> None:
        self._interval = math.ceil(loop.job.schedule.budget.steps / _CHECKS)
        self.after_step(loop)

    def next_step(self, count: int) -> float:
        return next_multiple(count, self._interval)

    def after_step(self, loop: Loop) -> None:
        step, prior = loop.step, self._prior

        batches = loop.data.sample(_ROWS_PER_CHECK, scoring_batch_size(step))
        found = measure_at_draws(step, batches, self._risk, _DRAWS_PER_CHECK, step.count)
        self._risks.append(float(found.mean()))
        recent, least = self._risks[len(self._risks) // 2 :], 1 / (loop.data.rows + 2)
        risk = min(1 - 2 * least, max(least, sum(recent) / len(recent)))
        blocks = _like(prior.blocks, [q.member(0) for q in step.blocks()])
        bound = self._bound(risk, gaussian_kl(blocks, prior.blocks))
        loop.factors[0] = factor_of_bound(risk, min(1 - least, bound))
        step.factors.fill_(loop.factors[0])
