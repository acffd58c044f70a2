"""The evidence lower bound of a finished fit: E_q[log likelihood] - KL(q, prior)."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from priorwise._util.devices import widest_dtype
from priorwise.data.batches import Batch
from priorwise.engine.groups import ParameterGroup, penalties_of
from priorwise.engine.loop import Hook, Loop
from priorwise.formulas import evaluate
from priorwise.models.runners import RowLoss
from priorwise.models.units import Units
from priorwise.objective.block import Block
from priorwise.objective.penalties import ByName, Form
from priorwise.posterior import BasePosterior
from priorwise.posterior.contents import Contents
from priorwise.posterior.linearised import MarginalModel
from priorwise.posterior.outputs import SampledModel
from priorwise.posterior.prediction.marginal import MarginalOutputs

_BATCH_SIZE = 1024
_SHALLOW_WORK = 2**27  # multiplications spent on a shallow model's expectation
_MOST_DRAWS, _MOST_NETWORK_DRAWS = 2**14, 32
_SHARE_OF_TRAINING = 0.02  # of the examples trained on, spent on a network's
_MOST_INTEGRATED_WEIGHTS = 2_000
_CHUNK = 2**16


class EvidenceBound(Hook):
    """Adds a Monte Carlo estimate of the bound to the record. The factor plays no part in it.

    There is a bound only if the loss is a log-likelihood, every weight is random, and every penalty
    is a KL to a proper prior.
    """

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        job, objective = loop.job, loop.job.objectives[index]
        is_finished = contents.record.ending in ("completed", "stopped") and not loop.interrupted
        is_on_one_device = job.run.processes.mode != "fsdp"
        if not (is_finished and is_on_one_device and objective.loss.is_log_loss):
            return contents
        groups = objective.groups
        if not all(group.penalty.is_proper_kl(site) for group in groups for site in group.sites):
            return contents
        if objective.plan and contents.blocks[0].family.is_linearised:  # the bound is that model's
            groups = _as_one_group(groups, contents.blocks)
        if objective.members or not all(group.family.marginal.has_scale for group in groups):
            return contents
        try:
            with torch.no_grad():
                expected_loss = _expected_loss(loop, BasePosterior(contents).contents)
                bound = -expected_loss - sum(map(_divergence, groups, contents.blocks))
        except KeyboardInterrupt:
            loop.interrupted = True
            return contents
        record = dataclasses.replace(contents.record, elbo=bound if math.isfinite(bound) else None)
        return dataclasses.replace(contents, record=record)


def _as_one_group(
    groups: Sequence[ParameterGroup], blocks: Sequence[Block]
) -> Sequence[ParameterGroup]:
    """The groups that a default posterior's one block has replaced, unless some are points."""
    if len(blocks) > 1:
        return groups
    by_name = {site.name: penalty for site, penalty in penalties_of(groups).items()}
    penalty = groups[0].penalty if len(groups) == 1 else ByName(by_name)
    return [ParameterGroup(blocks[0].family, penalty, blocks[0].sites, None)]


def _expected_loss(loop: Loop, posterior: Contents) -> float:
    """E_q of the loss, summed over all the rows, from as many rows and draws as are affordable."""
    job, data, batch_size = loop.job, loop.data, loop.job.schedule.budget.batch_size
    passes = _SHARE_OF_TRAINING * loop.epochs
    draws = max(1, min(_MOST_NETWORK_DRAWS, round(passes)))
    # Only in memory is a part of a pass a fair sample.
    wanted = math.inf if data.in_memory is None else passes * data.rows
    if job.schedule.is_precise:
        affordable = _SHALLOW_WORK // (data.rows * job.info.work_per_row)
        draws, wanted = max(2, min(_MOST_DRAWS, affordable)), math.inf
    model = SampledModel(posterior, draws, job.run.seed, fresh=True)

    def row_losses(output: Tensor, target: Tensor, loss_params: object) -> Tensor:
        return posterior.loss(output, target, **posterior.learned)

    # A linearised posterior's marginals are exact, but take a backward pass for each output.
    marginals = MarginalModel(posterior) if posterior.blocks[0].family.is_linearised else None
    wanted = min(wanted, _BATCH_SIZE) if marginals and data.in_memory else wanted

    def mean_loss(batch: Batch) -> float:
        if marginals and (found := marginals([batch])):
            nodes = MarginalOutputs(found, posterior.loss, Units(), 0, NotImplemented)
            outputs = nodes.nodes(slice(None), for_moments=False)
            return float(RowLoss(row_losses, batch).of_stacked(outputs).cpu().double().mean())
        return float(model(batch, RowLoss(row_losses, batch)).cpu().double().mean())

    total, seen = 0.0, 0
    size = int(min(_BATCH_SIZE, 8 * batch_size, max(batch_size, wanted)))
    for batch in data.batches(size, shuffle=True):
        total, seen = total + mean_loss(batch), seen + data.rows_of_all_processes(batch)
        if seen >= wanted:
            break
    return sum(job.run.processes.gather(total)) * data.rows / seen


def _divergence(group: ParameterGroup, q: Block) -> float:
    # A padding row has no spread, but no effect either: any stand-in keeps the bound.
    q = dataclasses.replace(q, sigma=q.sigma.where(q.sigma > 0, 1.0))
    if group.forms is None or q.size <= _MOST_INTEGRATED_WEIGHTS:
        return float(group.penalty.value(q.to(widest_dtype(q.mu))))
    sums = map(_sampled_sum, group.forms, q.marginals())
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
        chunk = dataclasses.replace(q, mu=q.mu[span], sigma=q.sigma[span])
        at |= {"mu": chunk.mu, "sigma": chunk.sigma}
        if form.remainder != 0:
            at["theta"] = chunk.family.draw(chunk, chunk.family.noise(chunk, 1, None, False))[0]
        total += float(evaluate(form.closed + form.remainder, at, chunk.mu).sum())
    return total
