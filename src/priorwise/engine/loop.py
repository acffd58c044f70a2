"""The training loop: epochs of steps, validation, and the `Hook`s that do everything else."""

import contextlib
import dataclasses
import functools
import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from priorwise._util.compat import is_constraint_error
from priorwise._util.randomness import Generators
from priorwise._util.trees import to_device
from priorwise.data.batches import Batch
from priorwise.engine.epoch import epoch_batches, take_epochs, take_steps
from priorwise.engine.objective import without_prefix
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Step
from priorwise.engine.validation import Best, row_scores
from priorwise.errors import DataError, DivergenceError, warn
from priorwise.models.replica import call, replicate
from priorwise.posterior.contents import Contents, Epoch

P = TypeVar("P")
STEPS_BETWEEN_READINGS = 32  # reading the loss makes an accelerator wait
_MOST_SCORED_EPOCHS = 100  # beyond this many epochs, only every few are scored


class Hook:
    """Something that only some fits do. A subclass overrides the moments that it needs.

    The loop calls its hooks in their order. To add one, list it in `hooks.choice.default_hooks`.
    """

    name = ""  # under which a checkpoint holds its `state`; without one, it has none

    def start(self, loop: "Loop") -> None:
        """Called once, before the first step and before a checkpoint is restored."""

    def running(self, loop: "Loop") -> contextlib.AbstractContextManager:
        """A context around all the epochs. Later hooks' contexts enclose earlier ones'."""
        return contextlib.nullcontext()

    def next_step(self, count: int) -> float:
        """The first step after `count` at which `after_step` is wanted.

        A small model's step takes microseconds, so hooks are scheduled rather than polled.
        """
        return math.inf

    def after_step(self, loop: "Loop") -> None:
        """Called after each step that `next_step` has asked for."""

    def after_epoch(self, loop: "Loop") -> None:
        """Called after each epoch, before it is scored."""

    def after_score(self, loop: "Loop", snapshot: Snapshot) -> None:
        """Called after each scored epoch, which is the last entry of each `loop.best`'s history."""

    def preview(self, contents: Contents) -> Contents:
        """Returns what a callback is shown in place of the posterior so far."""
        return contents

    def finalise(self, loop: "Loop", index: int, contents: Contents) -> Contents:
        """Returns what the fit returns in place of posterior number `index`."""
        return contents

    def fingerprint(self) -> dict[str, Any]:
        """What sets this job apart from one without the hook, when a checkpoint is compared."""
        return {}

    def state(self) -> Any:
        """Nested lists and dicts of numbers and tensors, for a checkpoint."""

    def restore(self, loop: "Loop", state: Any) -> None:
        """The inverse of `state`."""


def next_multiple(count: int, of: int) -> int:
    """The `next_step` of a hook that wants every so many steps."""
    return (count // of + 1) * of


class Loop(Generic[P]):
    """Runs a step over the epochs. `wrap` turns a posterior's contents into what the user gets.

    Attributes:
        data: the rows to train on. A hook may replace them in `start`.
        counted_share: the share of those rows that have any weight.
        factors: the present factor of each of the job's posteriors.
        best: the history and best state of each.
        epoch: the number of finished epochs.
    """

    def __init__(self, step: Step, hooks: Sequence[Hook], wrap: Callable[[Contents], P]) -> None:
        job = self.job = step.job
        self.step, self.hooks, self._wrap = step, hooks, wrap
        self._standardisation = job.run.standardisation
        self.data, self.counted_share = job.data.training, 1.0
        self.factors = [objective.factor for objective in job.objectives]
        self.epoch, self.epochs = 0, job.schedule.budget.epochs
        self.interrupted = self._has_begun = self._is_adopted = False
        self._on_leaving = contextlib.ExitStack()
        self._diverged: DivergenceError | None = None
        self._batches_done = 0  # in the present epoch
        self._total: Any = 0.0  # of its losses
        self._rows = 0.0
        self._last_batch: tuple[Any, float] = (0.0, 1.0)  # its loss and rows
        self._samples_per_row = job.schedule.budget.draws * (job.objective.members or 1)
        self._generators = Generators(step.factors.device, self.data.generators)
        self._epoch_start: dict[str, Any] | None = None  # the generators' state
        start = step.snapshot()
        self.best = [
            Best(job.schedule, self._part(start, index), factor)
            for index, factor in enumerate(self.factors)
        ]

    def run(self) -> list[P]:
        """Trains, and returns a posterior for each of the job's objectives.

        An error that ends the training keeps its type, and gains the `posterior` so far.
        """
        with self._on_leaving:
            try:
                with contextlib.ExitStack() as stack:
                    try:
                        self._start(stack)
                        self._train()
                    except KeyboardInterrupt:
                        if not self._has_begun:
                            raise
                        self._on_interrupt()
                return [self.result(index) for index in range(len(self.best))]
            except Exception as error:
                if (self.step.count or self._is_adopted) and error is not self._diverged:
                    self._on_failure(error)
                raise

    def _start(self, stack: contextlib.ExitStack) -> None:
        for hook in self.hooks:
            hook.start(self)
        self.check_validation()
        for hook in reversed(self.hooks):
            stack.enter_context(hook.running(self))
        self._has_begun = True

    def adopt(self, snapshot: Snapshot) -> None:
        """Takes what a hook has trained in `start` as the posterior so far, before it raises."""
        self.best[0].snapshot = snapshot
        self._has_begun = self._is_adopted = True

    def _train(self) -> None:
        stride = math.ceil(self.epochs / _MOST_SCORED_EPOCHS)
        self._due = [hook.next_step(self.step.count) for hook in self.hooks]
        self._next_due = min(self._due, default=math.inf)
        watches_epochs = any(type(hook).after_epoch is not Hook.after_epoch for hook in self.hooks)
        while self.epoch < self.epochs and not all(best.ending for best in self.best):
            if not (watches_epochs or self._batches_done):
                self._train_unscored((self.epochs - self.epoch - 1) % stride)
            losses = self._train_epoch()
            for hook in self.hooks:
                hook.after_epoch(self)
            if (self.epochs - self.epoch) % stride == 0:
                self._score(losses)
        self.step.drop_graphs()  # what follows may need their memory
        self.end("completed")

    def _train_unscored(self, epochs: int) -> None:
        """Takes as many of these epochs at once as it can before a hook is due."""
        losses = take_epochs(
            self.step, self.data, min(epochs, self._next_due - self.step.count - 1)
        )
        self.epoch += len(losses)
        if losses and not (self.job.is_sweep or math.isfinite(losses[-1])):
            raise self._divergence(self.epoch)

    def _train_epoch(self) -> Tensor:
        """Returns each posterior's mean loss."""
        step, data, may_diverge_alone = self.step, self.data, self.job.is_sweep
        batches, previous = self._remaining_batches()
        with self._refusing_nan():
            for losses, rows in take_steps(step, data, batches, lambda: self._next_due, previous):
                for loss, count in zip(losses, rows, strict=True):
                    counted = count * self.counted_share
                    self._total, self._rows = self._total + loss, self._rows + counted
                self._batches_done += len(losses)
                readable = isinstance(loss, float) or step.count % STEPS_BETWEEN_READINGS == 0
                if readable and not (may_diverge_alone or math.isfinite(self._total)):
                    raise self._divergence(self.epoch + 1)
                if step.count >= self._next_due:
                    self._last_batch = loss, counted
                    self._call_due_hooks()
        mean = self._total / (self._rows * self._samples_per_row)
        self.epoch, self._batches_done, self._total, self._rows = self.epoch + 1, 0, 0.0, 0
        mean = mean.cpu() if isinstance(mean, Tensor) else mean
        return torch.as_tensor(mean, dtype=torch.float64, device="cpu").view(-1)

    def _remaining_batches(self) -> tuple[Iterator[Batch], Batch | None]:
        """The rest of the epoch, and the batch before it.

        A resumed epoch shuffles as it did, and skips what was done.
        """
        previous = None
        batches = epoch_batches(self.step, self.data, self.epoch)
        if self._batches_done and self._epoch_start:
            now = self._generators.state()
            self._generators.restore(self._epoch_start)
            for batch in itertools.islice(batches, self._batches_done):
                previous = batch
            self._generators.restore(now)
        elif self.job.run.checkpoint:
            self._epoch_start = self._generators.state()
        return batches, previous

    def _call_due_hooks(self) -> None:
        count = self.step.count
        for index, hook in enumerate(self.hooks):
            if count >= self._due[index]:
                hook.after_step(self)
                self._due[index] = hook.next_step(count)
        self._next_due = min(self._due)

    @property
    def batch_loss(self) -> float:
        """In `after_step`, the last batch's mean loss. Reading it makes an accelerator wait."""
        loss, rows = self._last_batch
        return self._standardisation.training_loss(float(loss) / (rows * self._samples_per_row))

    def end(self, ending: str) -> None:
        """Stops the training of every posterior that has no other ending yet."""
        for best in self.best:
            best.ending = best.ending or ending

    # Validation.

    def check_validation(self) -> None:
        """Finds what is wrong with the validation data before any training."""
        job, source = self.job, self.job.data.validation
        if source is None:
            return
        loss = job.objective.loss
        source.check_targets(lambda target: loss.check_targets(job.info.output, target))
        if self.step.count:  # a resumed fit has checked the rest
            return
        with torch.no_grad():  # explains inputs that do not suit the model
            batch = next(source.batches(job.schedule.budget.batch_size))
            call(replicate(self.step.model, {}).eval(), batch)
        finite = row_scores(self.step, source).isfinite().any(0)
        if not finite.all():
            raise DataError(
                f"The loss on row {int((~finite).nonzero()[0])} of the validation data "
                "is NaN or infinite before any training. Drop that row, or mend the model."
            )

    def _score(self, losses: Tensor) -> None:
        snapshot, source = self.step.snapshot(), self.job.data.validation
        is_finite = (snapshot.is_finite().cpu() & losses.isfinite().cpu()).tolist()
        if not (self.job.is_sweep or all(is_finite)):
            raise self._divergence(self.epoch)
        units = self._standardisation
        with self._refusing_nan():
            all_scores = None if source is None else row_scores(self.step, source)
        for index, best in enumerate(self.best):
            best.ending = best.ending or (None if is_finite[index] else "diverged")
            if not best.ending:
                scores = None if all_scores is None else all_scores[index]
                score = None if scores is None else units.validation_loss(float(scores.mean()))
                epoch = Epoch(self.epoch, units.training_loss(float(losses[index])), score)
                part = functools.partial(self._part, snapshot, index)
                best.consider(epoch, scores, self.factors[index], part)
        for hook in self.hooks:
            hook.after_score(self, snapshot)

    def _part(self, snapshot: Snapshot, index: int) -> Snapshot:
        """The members that make up one of the job's posteriors."""
        return snapshot.member(index) if self.job.is_sweep else snapshot

    # Results.

    def result(self, index: int, failed: bool = False) -> P:
        """One of the job's posteriors, at its best epoch.

        Once training has `failed`, a hook that cannot finish it is passed over.
        """
        best = self.best[index]
        contents = self.contents(
            best.snapshot,
            index,
            factor=best.factor,
            best_epoch=best.epoch,
            history=tuple(best.history),
            ending=best.ending,
        )
        # After a failure other processes may be anywhere, so nothing is asked of them.
        for hook in () if failed and self.job.run.processes.size > 1 else self.hooks:
            with contextlib.suppress(Exception) if failed else contextlib.nullcontext():
                contents = hook.finalise(self, index, contents)
        return self.wrap(contents)

    def wrap(self, contents: Contents) -> P:
        """What the user gets for these contents, which are those of standardised data."""
        return self._wrap(self._standardisation.undone(contents))

    def contents(self, snapshot: Snapshot, index: int = 0, **facts: Any) -> Contents:
        """A posterior from its snapshot. `facts` go into its record."""
        objective, padding = self.job.objective, self.job.info.padding
        blocks, loss_params = list(snapshot.blocks), {}
        if objective.loss_params:
            last = blocks.pop().member(0)
            loss_params = without_prefix(last.split(last.mu))
        for q in blocks:
            padding.restore(q.split(q.mu))
            padding.restore(q.split(q.sigma), scale=0.0)
        return Contents(
            model=replicate(self.step.trained_model(), snapshot.buffers[0]),
            blocks=blocks if objective.members else [q.member(0) for q in blocks],
            loss=objective.loss,
            learned=loss_params,
            record=dataclasses.replace(self.job.record(index), **facts),
            member_buffers=snapshot.differing_buffers(),
        )

    @contextlib.contextmanager
    def _refusing_nan(self) -> Iterator[None]:
        """Torch's distributions raise at a NaN in the model or the loss, rather than pass it on."""
        try:
            yield
        except ValueError as error:
            if is_constraint_error(error):
                raise self._divergence(min(self.epochs, self.epoch + 1)) from error
            raise

    def _divergence(self, epoch: int) -> DivergenceError:
        names = self.step.snapshot().not_finite()
        cause = "the loss was not finite"
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            cause = f"the gradient of {', '.join(map(repr, names[:3]))}{more} was not finite"
        self.end("diverged")
        self._diverged = DivergenceError(
            f"Training diverged in epoch {epoch}, by step {self.step.count}: {cause}. "
            f"{self.job.objective.loss.divergence_hint}"
            "Standardise the data, lower `lr`, or check the model and the penalty for a log, root "
            "or division that can fail. This error's `posterior` holds the last good state, "
            f"from epoch {self.best[0].epoch}.",
            self.result(0),
        )
        return self._diverged

    def _keep_present_state(self) -> None:
        """Takes the present state for the best, unless validation has chosen one."""
        job, best = self.job, self.best[0]
        nothing_scored = not self._is_adopted and (job.data.validation is None or not best.history)
        # Other processes may be anywhere in their step, so nothing is asked of them.
        if nothing_scored and not (job.is_sweep or best.ending) and job.run.processes.size == 1:
            snapshot = self.step.snapshot()
            if snapshot.is_finite().all():
                best.snapshot, best.factor = snapshot, self.factors[0]
                best.epoch = min(self.epochs, self.epoch + bool(self._batches_done))

    def _on_failure(self, error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            traceback.clear_frames(error.__traceback__)  # they hold the failed pass's tensors
        # Whatever else goes wrong here, the first error is the one to report.
        with contextlib.suppress(Exception):
            self._keep_present_state()
        self.end("failed")
        with contextlib.suppress(Exception):
            found = [self.result(index, failed=True) for index in range(len(self.best))]
            vars(error).update(posterior=found[0], posteriors=found)
            error.add_note(f"This error's `posterior` holds the fit at epoch {self.best[0].epoch}.")

    def _on_interrupt(self) -> None:
        job, best, epoch = self.job, self.best[0], min(self.epochs, self.epoch + 1)
        self._keep_present_state()
        kept = f"the posterior from epoch {best.epoch}"
        kept = "each best posterior so far" if job.is_sweep else kept
        warn(f"Interrupted in epoch {epoch} of {self.epochs}. Returning {kept}.")
        self.interrupted = True
        self.end("interrupted")

    # Checkpoints.

    def state(self) -> dict[str, Any]:
        """All that it takes to resume. Every process must call it, and the first gets it all."""
        local = {
            "step": self.step.state(),
            "hooks": {hook.name: hook.state() for hook in self.hooks if hook.name},
            "now": self._generators.state(),
            "start": self._epoch_start,
        }
        alike = ["step", "hooks"] if self.step.is_replicated else []
        return {
            "ranks": self.job.run.processes.gather_at_first(local, alike),
            "position": [self.epoch, self._batches_done, self._total, self._rows],
            "best": [best.state() for best in self.best],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        ranks, device = state["ranks"], self.step.factors.device
        local = ranks[0] | ranks[self.job.run.processes.rank % len(ranks)]
        self.step.restore(local["step"])
        self._on_leaving.enter_context(self._generators.preserved())  # they are the caller's
        self._generators.restore(local["now"])
        self._epoch_start = local["start"]
        position = to_device(state["position"], device)
        self.epoch, self._batches_done, self._total, self._rows = position
        for best, saved in zip(self.best, state["best"], strict=True):
            best.restore(saved)
            if best.ending == "stopped":  # this run's callbacks decide afresh
                best.ending = None
        for hook in self.hooks:
            if hook.name:
                hook.restore(self, to_device(local["hooks"][hook.name], device))
