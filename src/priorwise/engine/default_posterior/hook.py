"""The hook that gives a network its default posterior."""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from priorwise._util.compat import is_constraint_error
from priorwise._util.randomness import derive_seed, forked_rng
from priorwise.curvature import GaussianPrior, Jacobians, linearise, prior_of
from priorwise.data.folds import Folds, HeldOut
from priorwise.data.sources import DataSource
from priorwise.engine.default_posterior.candidates import (
    INTERPOLATING,
    best_candidate,
    copies_of,
    is_worth_interpolating,
    smooth_or_exact,
)
from priorwise.engine.default_posterior.spread import Calibrator, Spread, curvature_loss
from priorwise.engine.default_posterior.steering import (
    Setting,
    Steering,
    apply,
)
from priorwise.engine.epoch import epoch_batches, take_epochs, take_steps
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.hooks.automatic_factor import LAST_EPOCH_MARGIN
from priorwise.engine.hooks.reporting import progress_report
from priorwise.engine.hooks.threads import fewest_threads
from priorwise.engine.job import Job
from priorwise.engine.loop import STEPS_BETWEEN_READINGS, Hook, Loop
from priorwise.engine.objective import without_prefix
from priorwise.engine.schedules import choose_schedule
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Step
from priorwise.engine.warm_start import forgetting
from priorwise.errors import ObjectiveError, warn
from priorwise.objective.block import per_weight
from priorwise.objective.families import Linearised
from priorwise.objective.spectral import SpectralCovariance
from priorwise.posterior.contents import Contents

_HELD_OUT_SHARE = 0.8  # of the epochs of a fit without a pilot, after which its fold counts too
_WARM_PILOT_SHARE = 0.5  # of the usual epochs


def default_posterior(step: Step) -> Hook:
    """The hook that the step's plan calls for."""
    plan = step.job.objective.plan
    assert plan is not None
    return AfterPilot(step.job) if plan.folds else SelfChecked(step.job)


class DefaultPosterior(Hook):
    """Steers a fit by held-out rows, and then linearises it with the spread that they chose."""

    name = "default_posterior"

    def __init__(self, job: Job) -> None:
        self._job, self._checks = job, list[int]()
        self._spread: Spread | None = None
        assert job.objective.plan is not None
        self._plan = job.objective.plan
        self._candidates = self._plan.factors or (job.objective.factor,)
        self._interpolates = False  # whether the second candidate does, in place of the plan's
        self._is_resumed = (
            job.run.checkpoint is not None and job.run.checkpoint.header() is not None
        )
        random = job.info.random
        self._groups = [g for g in job.objective.groups if not random or g.sites[0].name in random]
        self._sites = [site for group in self._groups for site in group.sites]
        self._jacobians = Jacobians(job.info.model, self._sites, job.info.batch)
        self._prior, is_gaussian = _prior(job, self._groups)
        self._start_params = without_prefix(job.objective.loss_params)
        loss, rows = job.objective.loss, job.data.training.rows
        self._calibrator = Calibrator(self._jacobians, loss, self._prior, rows)
        # A prior and a noise state the whole posterior. An earlier one was calibrated already.
        is_given = job.run.options.penalty is not None and not self._plan.factors
        is_whole = not job.objective.loss_params or self._prior.earlier is not None
        self._keeps_prior = is_given and is_whole and is_gaussian and self._plan.trains_points
        self._has_nothing_to_choose = self._keeps_prior and not job.objective.loss_params

    def next_step(self, count: int) -> float:
        return _next_check(self._checks, count)

    def _own_spread(self, snapshot: Snapshot, data: DataSource, held_out: HeldOut) -> Spread:
        """The spread of the fit itself, by rows that it has not trained on."""
        return self._calibrator.spread(copies_of(snapshot, [0], data), held_out)[0]

    def _pilot(
        self, loop: Loop, data: DataSource, held_out: HeldOut, folds: int
    ) -> tuple[float, Spread, dict[int, Setting]]:
        """Trains so many copies for each candidate factor, and compares them on `held_out`.

        Returns the best one's factor, its spread, and its settings by the step that they follow.
        """
        job, factors = self._job, self._candidates
        if self._plan.has_few_rows and len(factors) > 1:
            self._interpolates = is_worth_interpolating(self._calibrator, job.data.training)
            factors = (factors[0], INTERPOLATING) if self._interpolates else factors
        if job.info.is_warm and folds == self._plan.folds:
            job = _from_new_weights(job)
        objectives = [dataclasses.replace(job.objective, factor=factor) for factor in factors]
        step = Step(
            dataclasses.replace(job, objectives=[o for o in objectives for _ in range(folds)])
        )
        steering = Steering(step, held_out, factors)
        try:
            paths = _train(step, data, steering)
            index, spread = self._compare(step.snapshot(), data, held_out)
        except (Exception, KeyboardInterrupt) as error:
            if not (isinstance(error, ValueError) and is_constraint_error(error)):  # of a NaN
                self._keep_work(loop, step, error, data, held_out)
                raise
            paths, index, spread = {0: steering.settings}, 0, Spread(loss_params=self._start_params)
        return factors[index], spread, {count: each[index] for count, each in paths.items()}

    def _compare(
        self, snapshot: Snapshot, data: DataSource, held_out: HeldOut
    ) -> tuple[int, Spread]:
        """The number of a pilot's best candidate, and its spread."""
        by_candidate = snapshot.is_finite().view(len(self._candidates), -1)
        folds = by_candidate.shape[1]
        finite = {
            index: copies_of(snapshot, range(index * folds, (index + 1) * folds), data)
            for index, is_finite in enumerate(by_candidate.all(1).tolist())
            if is_finite
        }
        if not finite:  # the fit will probably diverge too, and explain it
            return 0, Spread(loss_params=self._start_params)
        found = None
        if self._interpolates and len(finite) == 2:
            found = smooth_or_exact(self._calibrator, finite[0], finite[1], held_out)
        return found or best_candidate(self._calibrator, finite, held_out)

    def _keep_work(
        self, loop: Loop, pilot: Step, error: BaseException, data: DataSource, held_out: HeldOut
    ) -> None:
        """Makes one copy of a pilot that ended early the posterior so far."""
        snapshot, index = pilot.snapshot(), 0
        if isinstance(error, KeyboardInterrupt):
            index, self._spread = self._compare(snapshot, data, held_out)
        member = index * len(pilot.factors) // len(self._candidates)
        if pilot.count and snapshot.is_finite()[member]:
            loop.adopt(snapshot.member(member))

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        if contents.record.ending in ("diverged", "failed"):  # the data or the weights are at fault
            return contents
        spread = Spread() if self._has_nothing_to_choose else self._final_spread(loop)
        return self._linearised(contents, spread)

    def preview(self, contents: Contents) -> Contents:
        if not self._plan.trains_points:
            return contents
        return self._linearised(contents, self._spread or Spread(loss_params=contents.learned))

    def _linearised(self, contents: Contents, spread: Spread) -> Contents:
        record = dataclasses.replace(contents.record, beats_constant=spread.beats_constant)
        if self._keeps_prior:
            spread = Spread(repetition=self._job.objective.factor, loss_params=spread.loss_params)
        weights = {name: mu for q in contents.blocks for name, mu in q.split(q.mu).items()}
        self._jacobians.load(weights | dict(contents.model.named_buffers()))
        loss, data = curvature_loss(contents.loss), self._job.data.training
        loss_params = contents.learned
        if contents.loss.learns_noise:  # a fit that ended early has larger errors than its pilot
            least = spread.loss_params["log_noise"]
            log_noise = self._calibrator.training_log_noise(data, 0, least).maximum(least)
            loss_params = {**spread.loss_params, "log_noise": log_noise}
        spread = dataclasses.replace(spread, loss_params=loss_params)
        prior = spread.prior(self._prior, self._sites)
        block = linearise(self._jacobians, self._sites, loss, spread.loss_params, data, prior)
        # A 16-bit model holds only a rounded copy of the means.
        mu = torch.cat([weights[site.name].flatten() for site in self._sites])
        block = Linearised().block(mu, spread.of(SpectralCovariance.of(block)))
        points = [q for q in contents.blocks if q.sites[0] not in self._sites]
        return dataclasses.replace(
            contents, blocks=[block, *points], learned=spread.learned(), record=record
        )

    def _final_spread(self, loop: Loop) -> Spread:
        assert self._spread is not None
        return self._spread

    def fingerprint(self) -> dict[str, Any]:
        return {"family": ["the default"]}

    def state(self) -> dict[str, Any]:
        return {"spread": self._spread and self._spread.state()}

    def restore(self, loop: Loop, state: Mapping[str, Any]) -> None:
        self._spread = state["spread"] and Spread(**state["spread"])
        loop.factors[0] = _rounded(float(loop.step.factors[0]))


class AfterPilot(DefaultPosterior):
    """Cross-validates first. The fit then trains on all the rows, with the pilot's settings.

    It replays them step for step, so that it is the twin of the copies that were measured.
    """

    def start(self, loop: Loop) -> None:
        self._settings: list[Setting] = []
        run = self._job.run
        if not (self._is_resumed or self._has_nothing_to_choose):
            with forked_rng(derive_seed(run.seed, 1), loop.step.factors.device):
                self._run_pilot(loop)
            self.after_step(loop)

    def _run_pilot(self, loop: Loop) -> None:
        job, plan = self._job, self._plan
        dealt = Folds(
            job.data.training, plan.folds, plan.fold_rows, job.objective.loss.predicts_labels
        )
        data = dealt.training(repeats=len(self._candidates))
        _, self._spread, path = self._pilot(loop, data, dealt.held_out(), plan.folds)
        if job.info.is_warm:  # its weights go on under the settings that the copies ended with
            path = {0: path[max(path)]}
        self._checks, self._settings = [*path], [*path.values()]

    def after_step(self, loop: Loop) -> None:
        setting = self._settings[self._checks.index(loop.step.count)]
        apply(loop.step, [setting])
        loop.factors[0] = _rounded(setting.factor)

    def state(self) -> dict[str, Any]:
        return super().state() | {"checks": self._checks, "settings": [*map(list, self._settings)]}

    def restore(self, loop: Loop, state: Mapping[str, Any]) -> None:
        super().restore(loop, state)
        self._checks, self._settings = state["checks"], [Setting(*s) for s in state["settings"]]


class SelfChecked(DefaultPosterior):
    """Measures the fit itself: on its validation rows, or on a fold that it trains on only last."""

    def start(self, loop: Loop) -> None:
        job = self._job
        self._holds_out = bool(self._plan.fold_rows)
        with forked_rng(derive_seed(job.run.seed, 1), loop.step.factors.device):
            if self._holds_out:
                dealt = Folds(
                    loop.data, 1, self._plan.fold_rows, job.objective.loss.predicts_labels
                )
                self._held_out, loop.data = dealt.held_out(), dealt.training()
                loop.counted_share = 1 - self._held_out.rows / loop.data.rows
            else:
                loop.check_validation()
                assert job.data.validation is not None
                self._held_out = HeldOut.sample_of(job.data.validation)
            if len(self._candidates) > 1 and not self._is_resumed:
                loop.factors[0] = self._pilot(loop, loop.data, self._held_out, folds=1)[0]
        self._steering = Steering(loop.step, self._held_out, loop.factors[:1])
        self._checks, loop.best[0].margin = self._steering.checks, LAST_EPOCH_MARGIN
        apply(loop.step, self._steering.settings)

    def after_step(self, loop: Loop) -> None:
        self._steering.adjust()
        loop.factors[0] = _rounded(self._steering.settings[0].factor)

    def after_epoch(self, loop: Loop) -> None:
        if self._holds_out and loop.epoch >= math.floor(_HELD_OUT_SHARE * loop.epochs):
            snapshot = loop.step.snapshot()
            if snapshot.is_finite().all():
                self._spread = self._own_spread(snapshot, loop.data, self._held_out)
                self._release(loop)

    def _release(self, loop: Loop) -> None:
        loop.data, loop.counted_share = self._job.data.training, 1.0
        self._holds_out, self._checks = False, []

    def _final_spread(self, loop: Loop) -> Spread:
        if self._holds_out:
            warn(
                f"The fit ended before it had trained on the {self._held_out.rows} rows that it "
                "holds out at first. Pass `validation`, so that it needs none of the training rows."
            )
        return self._spread or self._own_spread(loop.best[0].snapshot, loop.data, self._held_out)

    def state(self) -> dict[str, Any]:
        return super().state() | self._steering.state()

    def restore(self, loop: Loop, state: Mapping[str, Any]) -> None:
        super().restore(loop, state)
        self._steering.restore(state)
        if self._spread:
            self._release(loop)


def _from_new_weights(job: Job) -> Job:
    """The pilot of a warm start. Copies of its weights would know the rows that they hold out."""
    info, options = forgetting(job.info), dataclasses.replace(job.run.options, epochs=None)
    if counts := job.run.standardisation.counts:
        info = dataclasses.replace(info, weights=counts.started(info.weights))
    usual = choose_schedule(info, job.objective, options, job.data.training).budget.epochs
    options = dataclasses.replace(options, epochs=math.ceil(_WARM_PILOT_SHARE * usual))
    schedule = choose_schedule(info, job.objective, options, job.data.training)
    return dataclasses.replace(job, info=info, schedule=schedule)


def _train(step: Step, data: DataSource, steering: Steering) -> dict[int, list[Setting]]:
    """Runs a pilot. Returns the candidates' settings at the start and after each check, by step."""
    budget, checks, paths = step.job.schedule.budget, steering.checks, {0: steering.settings}
    apply(step, steering.settings)

    def due() -> float:
        return _next_check(checks, step.count)

    with progress_report(budget.steps, step.job.run.shows_progress) as report, fewest_threads(step):
        epoch = reported = 0
        while epoch < budget.epochs:
            epoch += len(
                take_epochs(step, data, min(budget.epochs - epoch, due() - step.count) - 1)
            )
            for _ in take_steps(step, data, epoch_batches(step, data, epoch), due):
                if step.count in checks:
                    steering.adjust()
                    paths[step.count] = steering.settings
                if step.count >= reported + STEPS_BETWEEN_READINGS:
                    report(reported := step.count, "cross-validating")
            epoch += 1
    return paths


def _next_check(checks: Sequence[int], count: int) -> float:
    index = bisect.bisect_right(checks, count)
    return checks[index] if index < len(checks) else math.inf


def _prior(job: Job, groups: Sequence[ParameterGroup]) -> tuple[GaussianPrior, bool]:
    """The penalties' Gaussian prior and True, or if they have none the fan-in prior and False."""
    weights, sites = job.info.weights, [site for group in groups for site in group.sites]
    means = [torch.cat([weights[site.name].flatten() for site in g.sites]) for g in groups]
    if job.run.options.penalty is not None:
        try:
            terms = [(g.penalty, g.sites, mu) for g, mu in zip(groups, means, strict=True)]
            return prior_of(terms), True
        except ObjectiveError:
            pass
    return GaussianPrior(per_weight([site.spread for site in sites], sites, means[0])), False


def _rounded(factor: float) -> float:
    return float(f"{factor:.3g}")
