"""Epochs: validation, the best posterior so far, divergence and Ctrl-C."""

import dataclasses
import math
import warnings
from typing import Any

import torch

from priorwise.errors import DivergenceError
from priorwise.network.sources import Source
from priorwise.posterior import Posterior
from priorwise.posterior.record import Epoch
from priorwise.training.evidence import evidence_bound
from priorwise.training.job import Job
from priorwise.training.progress import Report, progress_report
from priorwise.training.trace import Trace

_MOST_CHECKPOINTS = 100  # beyond this many epochs, only every few are scored
_STEPS_BETWEEN_LOOKS = 32  # looking at the loss makes an accelerator wait
_VALIDATION_DRAWS = 4


class Loop:
    def __init__(self, job: Job, validation: Source | None) -> None:
        self._job, self._validation = job, validation
        self._history: list[Epoch] = []
        self._best = job.posterior()
        self._best_epoch, self._best_score = 0, math.inf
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
            total, rows = total + step(batch), rows + batch.rows
            look = step.count % _STEPS_BETWEEN_LOOKS == 0
            if (look or isinstance(total, float)) and not math.isfinite(total):
                raise self._diverged()
            if look:
                report(step.count, self._note)
        return total / (rows * job.recipe.draws * (job.members or 1))

    def _checkpoint(self, loss: float) -> None:
        if self._not_finite() or not math.isfinite(loss):
            raise self._diverged()
        current, score = self._job.posterior(), None
        self._note = f"epoch {self._epoch}/{self._job.epochs}  loss {float(loss):.4f}"
        if self._validation is not None:
            score = current.score(
                self._validation, max(_VALIDATION_DRAWS, min(self._job.members or 1, 32))
            )
            self._note += f"  validation {score:.4f}"
        self._history.append(Epoch(self._epoch, float(loss), score))
        recipe = self._job.recipe
        if recipe.is_sampling(self._job.step.count):
            self._trace.add(current.particles)
        # Picking among a sampler's states would change the distribution that they follow.
        if score is None or score <= self._best_score or recipe.sampled_weights:
            self._best, self._best_epoch = current, self._epoch
            self._best_score = math.inf if score is None else score

    def _not_finite(self) -> list[str]:
        return [
            site.name
            for block in self._job.step.blocks()
            if not torch.isfinite(block.mu.sum() + block.sigma.sum())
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
        if nothing_scored and not self._not_finite():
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
