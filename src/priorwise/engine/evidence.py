"""The evidence lower bound of a finished fit: E_q[log likelihood] - KL(q, prior)."""

import dataclasses
import math

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.job import Job
from priorwise.engine.snapshot import LEARNED, Snapshot
from priorwise.formulas import evaluate
from priorwise.formulas.tensors import widest_dtype
from priorwise.models.runners import RowLoss
from priorwise.objective.block import Block
from priorwise.objective.penalties import Form
from priorwise.posterior.outputs import SampledModel
from priorwise.results import Posterior

_BATCH_SIZE = 1024
_PLAIN_WORK = 2**27  # multiplications spent on a plain model's expectation
_MOST_DRAWS, _MOST_NETWORK_DRAWS = 2**14, 32
_SHARE_OF_TRAINING = 0.02  # of the examples trained on, spent on a network's
_MOST_INTEGRATED_WEIGHTS = 2_000
_CHUNK = 2**16


@torch.no_grad()
def evidence_bound(job: Job, snapshot: Snapshot, index: int) -> float | None:
    """A Monte Carlo estimate, or None unless the loss is a log-likelihood, every weight is
    random and every penalty is a KL to a proper prior. The factor plays no part in it."""
    parts = job.setup.parts[index % len(job.setup.parts)]
    parts = [part for part in parts if not part.sites[0].name.startswith(LEARNED)]
    is_bound = (
        job.loss.is_log_loss
        and not job.members
        and job.team.mode != "fsdp"  # the whole posterior is on the host alone
        and all(
            part.family.marginal.has_scale and all(map(part.penalty.is_proper_kl, part.sites))
            for part in parts
        )
    )
    if not is_bound:
        return None
    posterior = job.posterior(snapshot, index)
    pairs = zip(parts, posterior.blocks, strict=True)
    bound = -_expected_loss(job, posterior) - sum(_divergence(part, q) for part, q in pairs)
    return bound if math.isfinite(bound) else None


def _expected_loss(job: Job, posterior: Posterior) -> float:
    rows, passes = job.data.rows, _SHARE_OF_TRAINING * job.epochs
    count = max(1, min(_MOST_NETWORK_DRAWS, round(passes)))
    # Only in memory is a part of a pass a fair sample.
    wanted = math.inf if job.data.in_memory is None else passes * rows
    if job.recipe.plain:
        count, wanted = max(2, min(_MOST_DRAWS, _PLAIN_WORK // (rows * job.work_per_row))), math.inf
    draws = SampledModel(posterior.contents, count, job.seed, fresh=True)

    def row_losses(output: Tensor, target: Tensor, others: object) -> Tensor:
        return job.loss(output, target, **posterior.learned)

    def mean_loss(batch: Batch) -> float:
        sums = draws(batch, RowLoss(row_losses, batch))
        return float(sums.cpu().double().mean())

    total, seen = 0.0, 0
    size = int(min(_BATCH_SIZE, 8 * job.batch_size, max(job.batch_size, wanted)))
    for batch in job.data.batches(size, shuffle=True):
        total, seen = total + mean_loss(batch), seen + job.data.rows_of_all_processes(batch)
        if seen >= wanted:
            break
    return sum(job.team.gather(total)) * rows / seen


def _divergence(part: ParameterGroup, q: Block) -> float:
    # A padding row has no spread, but no effect either: any stand-in keeps the bound.
    q = dataclasses.replace(q, sigma=q.sigma.where(q.sigma > 0, 1.0))
    if part.forms is None or q.size <= _MOST_INTEGRATED_WEIGHTS:
        return float(part.penalty.value(q.to(widest_dtype(q.mu))))
    sums = map(_sampled_sum, part.forms, q.marginals())
    return float(q.family.dependence(q)) + sum(sums)


def _sampled_sum(form: Form, q: Block) -> float:
    """Over so many weights, one draw of each stands in well for its integral."""
    total, (site,) = 0.0, q.sites
    values = {
        name: value.expand(site.shape).flatten()
        if isinstance(value, Tensor) and value.ndim
        else value
        for name, value in form.values.items()
    }
    for start in range(0, q.size, _CHUNK):
        span = slice(start, start + _CHUNK)
        at = {n: v[span] if isinstance(v, Tensor) and v.ndim else v for n, v in values.items()}
        own = dataclasses.replace(q, mu=q.mu[span], sigma=q.sigma[span])
        at |= {"mu": own.mu, "sigma": own.sigma}
        if form.remainder != 0:
            at["theta"] = own.family.draw(own, own.family.noise(own, 1, None, False))[0]
        total += float(evaluate(form.closed + form.remainder, at, own.mu).sum())
    return total
