"""The hook that trains under a penalty on the function."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.curvature import Jacobians, prior_of
from priorwise.curvature.rows import GaussNewton, weighted_sample
from priorwise.data.batches import Batch
from priorwise.engine.function_space.context import Context, Inputs, between, sampler
from priorwise.engine.function_space.covariance import covariance_under, with_matching_width
from priorwise.engine.function_space.evidence import Evidence
from priorwise.engine.function_space.mean import (
    Network,
    QuadraticTerm,
    Refinement,
    affordable_steps,
    spread_first_layer,
)
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.job import Job
from priorwise.engine.loop import Hook, Loop
from priorwise.engine.objective import LOSS_PREFIX, without_prefix
from priorwise.engine.step import Step
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.losses import single_tensor
from priorwise.objective.spectral import joined
from priorwise.posterior.contents import Contents

# Inputs for one output: to read, for the evidence and the guide, and the context's two parts.
_READ_ROWS, _EVIDENCE_ROWS, _GUIDE_ROWS = 4_096, 400, 1_536
_CONTEXT_ROWS, _OTHER_POINTS = 512, 256
_CURVATURE_ROWS = 1_024
_GUIDED_SHARE = 0.8  # of the epochs, unless Gauss-Newton steps will follow them
_ROOM = 10.0  # with a nugget of only its own misfit, a network would gain by shrinking its output
_TRIAL_POINTS, _FEWEST_POINTS = 256, 32
_MOST_NUMBERS, _MOST_RANK, _MOST_WORK = 2**26, 3_072, 2**36  # of the curvature's root


class ProcessPrior(Hook):
    """Adds a `FunctionKL` to each step, and in the end to the linearised Gaussian's precision.

    From a random start, the penalty would hold the network at the process's mean, since every way
    out leads through rough functions. So a *guide* first pulls it to the best of all functions.
    """

    name = "process_prior"

    def __init__(self, job: Job) -> None:
        assert job.objective.function is not None
        self._job, self._term, loss = job, job.objective.function, job.objective.loss
        if job.is_sweep or job.run.processes.size > 1:
            raise ObjectiveError(
                "FunctionKL trains one posterior in one process. Use pw.fit, and under torchrun "
                "pass distributed=False."
            )
        if loss.is_location_scale and not loss.output_in_target_units:
            raise ObjectiveError(
                f"{loss!r} reads scales from the output, which a process on the targets does not "
                "describe. Beside FunctionKL, use a loss with one noise: pw.losses.Gaussian()."
            )
        self._misfit: Tensor | None = None  # known once the guide has ended
        units = job.run.standardisation.units
        self._inputs = Inputs(job.info.batch, next(iter(units.inputs.values()), None))
        self._outputs = single_tensor(job.info.output, "FunctionKL")[0].numel()
        self._random = [group for group in job.objective.groups if group.linearised]
        self._size = sum(site.size for group in self._random for site in group.sites)
        vectors = min(_MOST_RANK, _MOST_NUMBERS // max(1, self._size))
        self._most_rows = vectors // self._outputs  # of the context and the data together
        if self._random and self._most_rows < 3 * _FEWEST_POINTS:
            raise ObjectiveError(
                f"FunctionKL needs an exact curvature, and {self._size:,} weights with "
                f"{self._outputs} outputs are too many. Make fewer random, as with random='last', "
                "or use family='dirac'."
            )

    def start(self, loop: Loop) -> None:
        job, step = self._job, loop.step
        if self._random:  # refuses a penalty that gives no Gaussian
            _prior_sds(self._random, job.info.weights)
        with forked_rng(derive_seed(job.run.seed, 2), step.factors.device):
            learned = self._choose_prior(step.factors)
            start = {} if job.info.is_warm else spread_first_layer(job.info, self._context.batch)
        start = _means(_own(step)) | start | {LOSS_PREFIX + n: v for n, v in learned.items()}
        blocks = [dataclasses.replace(q, mu=_flat(start, q.sites, q.mu)) for q in _own(step)]
        step.restart([q.location[None] for q in blocks], arrived=False)
        self._gradient = QuadraticTerm(step, self._guide, holds_noise=bool(learned))
        step.gradient_terms.append(self._gradient)
        self._steps = self._gauss_newton_steps()
        self._guided_epochs = math.ceil(loop.epochs * (1 if self._steps else _GUIDED_SHARE))

    def _gauss_newton_steps(self) -> int:
        job = self._job
        sites = job.objective.sites
        is_plain = job.objective.factor and not any(site.positive for site in sites)
        if not is_plain or job.info.fine_tuning:
            return 0
        try:
            _prior_sds(job.objective.groups, job.info.weights)
        except ObjectiveError:  # a penalty that is not quadratic is left to Adam
            return 0
        vectors = (job.data.training.rows + len(self._context.x)) * self._outputs
        return affordable_steps(vectors, sum(site.size for site in sites))

    def _choose_prior(self, like: Tensor) -> dict[str, Tensor]:
        """Settles the process and the context. Returns the noise that goes with them, if any."""
        job, given = self._job, self._term.penalty
        batches = weighted_sample(job.data.training, _READ_ROWS)
        weight = torch.cat([batch.weight for batch in batches]).cpu().double()  # type: ignore[misc]
        weight *= len(weight) / job.data.training.rows
        order = torch.randperm(len(weight), device="cpu")
        order = order[weight[order] > 0]
        x = torch.cat([*map(self._inputs.flat, batches)])[order]
        target = torch.cat([batch.target for batch in batches]).cpu()[order]
        target = target.double() if target.is_floating_point() else target

        def evidence(rows: int, strength: float) -> Evidence:
            rows = max(_FEWEST_POINTS, int(rows / self._outputs ** (1 / 3)))
            some = x[:rows], target[:rows], weight[order][:rows] / strength
            units = job.run.standardisation.units.target
            return Evidence(job.objective.loss, *some, job.info.output, units)

        self._prior, learned = evidence(_EVIDENCE_ROWS, 1.0).best(given.process)
        share = min(1.0, self._most_rows / 2 / (_CONTEXT_ROWS + _OTHER_POINTS))
        rows, others = (max(_FEWEST_POINTS, int(share * n)) for n in (_CONTEXT_ROWS, _OTHER_POINTS))
        draw = sampler(given.context, x)
        points = torch.cat([x[:rows], draw(others)]).unique(dim=0)
        self._context = Context(self._prior, points, self._inputs.batch(points), like)
        strength = self._term.weight * job.objective.factor or 1.0
        values, noise = evidence(_GUIDE_ROWS, strength).optimum(self._prior, learned, points)
        self._guide = self._context.guide(
            values, noise / max(1, job.data.training.rows / len(points))
        )
        self._trial = between(points, min(others, _TRIAL_POINTS))
        return learned

    def after_epoch(self, loop: Loop) -> None:
        if loop.epoch == self._guided_epochs:
            self._refine(loop.step)
            weights = _means(_own(loop.step)[: len(self._job.objective.groups)])
            with torch.no_grad():
                output = Network(loop.step)(weights, self._context.batch)
            self._release(self._context.misfit(output, self._guide))
            self._refine(loop.step)

    def _release(self, misfit: Tensor) -> None:
        """Replaces the guide by the penalty, with room for what the network cannot represent."""
        self._misfit = misfit
        self._gradient.pull = self._context.with_nugget(_ROOM * misfit).norm(self._term.weight)

    def _refine(self, step: Step) -> None:
        """Takes the Gauss-Newton steps, if any, and clears Adam's averages."""
        job, blocks = self._job, _own(step)
        groups, locations = job.objective.groups, [q.location for q in blocks]
        if self._steps:
            weights, sites = _means(blocks), [site for group in groups for site in group.sites]
            learned = without_prefix({name: weights[name] for name in job.objective.loss_params})
            batches = weighted_sample(job.data.training, job.data.training.rows)
            data = self._curvature(Jacobians(step.model, sites, job.info.batch), learned, batches)
            refinement = Refinement(step, self._gradient.pull, data, _prior_sds(groups, weights))
            mu = refinement.run(torch.cat(locations[: len(groups)]), self._steps)
            locations[: len(groups)] = mu.split([q.size for q in blocks[: len(groups)]])
        step.restart([each[None] for each in locations], arrived=False)

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        given = self._term.penalty.process
        penalty = contents.record.penalty.replace(repr(given), repr(self._prior.process))
        record = dataclasses.replace(contents.record, penalty=penalty)
        contents = dataclasses.replace(contents, record=record)
        if not self._random or record.ending in ("diverged", "failed"):
            return contents
        family, weights = self._random[0].linearised, _means(contents.blocks)
        assert family is not None
        sites = [site for group in self._random for site in group.sites]
        jacobians = Jacobians(contents.model, sites, self._job.info.batch, weights)
        rows = max(_FEWEST_POINTS, min(_CURVATURE_ROWS, self._most_rows - len(self._context.x)))
        if self._size <= _MOST_RANK:  # then the rows' outer products are summed as they come
            rows = max(rows, _MOST_WORK // (self._outputs * self._size**2))
        batches = weighted_sample(self._job.data.training, family.rows or rows)
        learned = _with_enough_noise(contents, jacobians, batches)
        data, scale = (
            self._curvature(jacobians, learned, batches),
            _prior_sds(self._random, weights),
        )
        misfit = self._context.misfit(jacobians.output(self._context.batch), self._guide)
        context = self._context.with_nugget(misfit)
        covariance = covariance_under(context.norm(self._term.weight), data, scale)
        if self._term.is_alone:
            trial = self._trial, self._inputs.batch(self._trial)
            covariance = with_matching_width(covariance, jacobians, context, *trial)
        mu = torch.cat([weights[site.name].flatten() for site in sites])
        points = [q for q in contents.blocks if q.sites[0] not in sites]
        blocks = [family.block(mu, covariance), *points]
        return dataclasses.replace(contents, blocks=blocks, learned=learned)

    def _curvature(
        self, jacobians: Jacobians, learned: Mapping[str, Tensor], batches: list[Batch]
    ) -> GaussNewton:
        objective = self._job.objective
        return GaussNewton(jacobians, objective.loss, learned, batches, objective.factor)

    def fingerprint(self) -> dict[str, object]:
        return {"context's values": float(self._trial.sum())}

    def state(self) -> dict[str, Any]:
        return {"misfit": self._misfit}

    def restore(self, loop: Loop, state: Mapping[str, Any]) -> None:
        if state["misfit"] is not None:
            self._release(state["misfit"].cpu())


def _own(step: Step) -> list[Block]:
    return [q.member(0) for q in step.blocks()]


def _means(blocks: Sequence[Block]) -> dict[str, Tensor]:
    return {name: mu for q in blocks for name, mu in q.split(q.mu).items()}


def _flat(values: Mapping[str, Tensor], sites: Sequence[Site], like: Tensor) -> Tensor:
    return joined({name: each.to(like).flatten() for name, each in values.items()}, sites)


def _prior_sds(groups: Sequence[ParameterGroup], weights: Mapping[str, Tensor]) -> Tensor:
    like = weights[groups[0].sites[0].name]
    prior = prior_of([(g.penalty, g.sites, _flat(weights, g.sites, like)) for g in groups])
    if prior.earlier is not None:
        raise ObjectiveError(
            "Beside FunctionKL, a prior on the weights must treat them as independent, as "
            "pw.KL(pw.FanIn()) does."
        )
    return prior.scale


def _with_enough_noise(
    contents: Contents, jacobians: Jacobians, batches: Sequence[Batch]
) -> dict[str, Tensor]:
    """The loss's parameters, with at least the noise that the network's own errors show."""
    learned = dict(contents.learned)
    if contents.loss.learns_noise:
        counted = torch.cat([batch.weight for batch in batches]) > 0  # type: ignore[misc]
        output = torch.cat([*map(jacobians.output, batches)])[counted]
        shown = contents.loss.start(output, torch.cat([b.target for b in batches])[counted])
        learned["log_noise"] = learned["log_noise"].maximum(shown["log_noise"].to(output))
    return learned
