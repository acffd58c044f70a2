"""Epochs: validation, the best posterior so far, divergence and Ctrl-C."""

import dataclasses
import itertools
import math
import warnings
from typing import Any

from torch import Tensor

from priorwise.errors import DataError, DivergenceError
from priorwise.network.sources import Source
from priorwise.posterior import Posterior
from priorwise.posterior.record import Epoch
from priorwise.training.evidence import evidence_bound
from priorwise.training.job import Job
from priorwise.training.leap import leap
from priorwise.training.progress import Report, progress_report
from priorwise.training.trace import Trace

_MOST_CHECKPOINTS = 100  # beyond this many epochs, only every few are scored
_STEPS_BETWEEN_LOOKS = 32  # looking at the loss makes an accelerator wait
_VALIDATION_DRAWS, _MOST_VALIDATION_DRAWS = 4, 32
_SETTLING_BATCHES = 50
_LUCK = 4.0  # standard errors


class Loop:
    def __init__(self, job: Job, validation: Source | None) -> None:
        self._job, self._validation = job, validation
        self._history: list[Epoch] = []
        self._best = job.posterior()
        self._best_epoch = 0
        self._best_scores: Tensor | None = None
        scores = self._scores(self._best)
        if scores is not None and not scores.isfinite().all():
            raise DataError(
                f"The loss on row {int((~scores.isfinite()).nonzero()[0])} of the validation data "
                "is NaN or infinite before any training. Drop that row, or mend the model."
            )
        self._epoch = 0
        self._note = ""
        self._trace = Trace()

    def run(self, progress: bool) -> Posterior:
        job = self._job
        stride = math.ceil(job.epochs / _MOST_CHECKPOINTS)
        try:
            with progress_report(job.recipe.steps, progress and job.epochs > 0) as report:
                for self._epoch in range(1, job.epochs + 1):
                    loss = self._train_epoch(report)
                    self._between_epochs()
                    if (job.epochs - self._epoch) % stride == 0:
                        self._checkpoint(loss)
                        report(job.step.count, self._note)
            return self._result("completed", evidence_bound(job, self._best))
        except KeyboardInterrupt:
            return self._interrupted()

    def _train_epoch(self, report: Report) -> float:
        job, step = self._job, self._job.step
        total: Any = 0.0
        rows = 0
        for batch in job.data.batches(job.batch_size, shuffle=True):
            try:
                total, rows = total + step(batch), rows + batch.rows
            except ValueError as error:
                if batch.rows == 1:
                    error.add_note("This batch has one row. Try a DataLoader with drop_last=True.")
                raise
            look = step.count % _STEPS_BETWEEN_LOOKS == 0
            if (look or isinstance(total, float)) and not math.isfinite(total):
                raise self._diverged()
            if look:
                report(step.count, self._note)
        return total / (rows * job.recipe.draws * (job.members or 1))

    def _between_epochs(self) -> None:
        job = self._job
        if self._epoch == job.recipe.leap_epoch(job.random) and not job.members:
            leap(job)
        if self._epoch == job.epochs and job.recipe.sampled_weights and list(job.model.buffers()):
            # Langevin particles never come to rest, so a batch norm's statistics lag behind them.
            passes = (job.data.batches(job.batch_size, shuffle=True) for _ in itertools.count())
            for batch in itertools.islice(itertools.chain.from_iterable(passes), _SETTLING_BATCHES):
                job.step.backward(batch)

    def _checkpoint(self, loss: float) -> None:
        job = self._job
        if not (job.step.is_finite and math.isfinite(loss)):
            raise self._diverged()
        current = job.posterior()
        scores = self._scores(current)
        score = None if scores is None else float(scores.mean())
        self._note = f"epoch {self._epoch}/{job.epochs}  loss {float(loss):.4f}"
        self._note += "" if score is None else f"  validation {score:.4f}"
        self._history.append(Epoch(self._epoch, float(loss), score))
        if job.recipe.is_sampling(job.step.count):
            self._trace.add(current.particles)
        if self._replaces_best(scores):
            self._best, self._best_epoch, self._best_scores = current, self._epoch, scores

    def _scores(self, posterior: Posterior) -> Tensor | None:
        if self._validation is None:
            return None
        draws = max(_VALIDATION_DRAWS, min(self._job.members or 1, _MOST_VALIDATION_DRAWS))
        return posterior.row_scores(self._validation, draws)

    def _replaces_best(self, scores: Tensor | None) -> bool:
        recipe = self._job.recipe
        # Picking among a sampler's states would change the distribution that they follow.
        if scores is None or self._best_scores is None or recipe.sampled_weights:
            return True
        worse = (scores - self._best_scores.nan_to_num(math.inf, math.inf)).double()
        if recipe.plain and self._epoch == recipe.epochs and len(worse) > 1:
            # The search's noisy states can score better by luck, and the last one is exact.
            return bool(
                worse.mean() <= _LUCK * worse.std() / math.sqrt(len(worse)) or worse.mean() <= 0
            )
        return bool(worse.mean() <= 0)

    def _not_finite(self) -> list[str]:
        return [
            site.name
            for block in self._job.step.blocks()
            for site, mu, sigma in block.by_site()
            if not (mu.isfinite().all() and sigma.isfinite().all())
        ]

    def _diverged(self) -> DivergenceError:
        names = self._not_finite()
        cause = (
            f"the gradient of {', '.join(map(repr, names[:3]))}"
            f"{f' and {len(names) - 3} more' if len(names) > 3 else ''} was not finite"
            if names
            else "the loss was not finite"
        )
        return DivergenceError(
            f"Training diverged in epoch {self._epoch}, by step {self._job.step.count}: {cause}. "
            "Standardise the data, lower `lr`, or check the model and the penalty for a log, root "
            "or division that can fail. This error's `posterior` holds the last good state, "
            f"from epoch {self._best_epoch}.",
            self._result("diverged"),
        )

    def _interrupted(self) -> Posterior:
        nothing_scored = self._validation is None or not self._history
        if nothing_scored and self._job.step.is_finite:
            self._best, self._best_epoch = self._job.posterior(), self._epoch
        warnings.warn(
            f"Interrupted in epoch {self._epoch} of {self._job.epochs}. "
            f"Returning the posterior from epoch {self._best_epoch}.",
            stacklevel=4,
        )
        return self._result("interrupted")

    def _result(self, ending: str, elbo: float | None = None) -> Posterior:
        contents, history = self._best.contents, tuple(self._history)
        record = dataclasses.replace(
            contents.record, best_epoch=self._best_epoch, history=history, ending=ending, elbo=elbo
        )
        posterior = Posterior(
            dataclasses.replace(contents, record=record, trace=self._trace.paths())
        )
        diagnostics = posterior.diagnostics
        # A network's particles never mix, and are not meant to; its summary says so.
        if self._job.recipe.plain and diagnostics and not diagnostics.mixed:
            warnings.warn(f"The particles are {diagnostics}. Raise `epochs`.", stacklevel=4)
        return posterior
