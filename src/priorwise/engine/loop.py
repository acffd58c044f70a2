"""Epochs: validation, callbacks, checkpoints, divergence and signals."""

import contextlib
import functools
import itertools
import math
import signal
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.randomness import Generators, derive_seed, forked_rng
from priorwise._util.trees import to_device
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.callbacks import Callback, State, asks_to_stop
from priorwise.engine.checkpoints import Checkpoints
from priorwise.engine.fingerprint import difference, fingerprint
from priorwise.engine.job import Job
from priorwise.engine.leap import leap
from priorwise.engine.progress import Report
from priorwise.engine.selection import Best
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.threads import fewest_threads
from priorwise.engine.trace import Trace
from priorwise.engine.validation import row_scores
from priorwise.errors import DataError, DivergenceError, FileError, ObjectiveError
from priorwise.posterior.contents import Epoch
from priorwise.results import Posterior

_MOST_SCORED_EPOCHS = 100  # beyond this many epochs, only every few are scored
_STEPS_BETWEEN_LOOKS = 32  # looking at the loss makes an accelerator wait
_SETTLING_BATCHES = 50


class Loop:
    """Trains a job, and keeps in `best` one entry for its posterior or for each of its rivals."""

    def __init__(
        self,
        job: Job,
        validation: DataSource | None,
        callbacks: Sequence[Callback] = (),
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._job, self._validation = job, validation
        self._callbacks, self._checkpoints = callbacks, checkpoints
        self._generators = Generators(job.step.factors.device, job.data.generators)
        self._trace, self._note = Trace(), ""
        self._epoch, self._batches_done = 0, 0  # whole epochs, and batches of the next
        self._total: Any = 0.0  # of this epoch's losses
        self._rows = 0.0
        self._epoch_start: dict[str, Any] | None = None  # the generators' state
        if checkpoints or job.team.size > 1:
            self._fingerprint = fingerprint(job, validation)
            self._require_one_job()
        start = job.step.snapshot()
        self.best = [
            Best(job.recipe, self._own(start, index), record.factor, steered=bool(job.tuner))
            for index, record in enumerate(job.records)
        ]
        if not self._resume():
            self._vet_validation()
            self._save()  # a path that cannot be written is found before any training

    def _own(self, snapshot: Snapshot, index: int) -> Snapshot:
        return snapshot.member(index) if len(self._job.records) > 1 else snapshot

    def _require_one_job(self) -> None:
        first, *others = self._job.team.gather(self._fingerprint)
        for rank, other in enumerate(others, 1):
            if problem := difference(first, other):
                raise ObjectiveError(
                    f"Rank {rank} was given another job than rank 0: {problem}. Give every rank "
                    "the same arguments and all the data, or a DataLoader with a "
                    "DistributedSampler. For separate fits, pass distributed=False."
                )

    def _vet_validation(self) -> None:
        scores = self._scores()
        if scores is not None and not (finite := scores.isfinite().any(0)).all():
            raise DataError(
                f"The loss on row {int((~finite).nonzero()[0])} of the validation data "
                "is NaN or infinite before any training. Drop that row, or mend the model."
            )

    def run(self, report: Report) -> None:
        job, checkpoints = self._job, self._checkpoints
        stride = math.ceil(job.epochs / _MOST_SCORED_EPOCHS)
        try:
            signals = checkpoints.deferring_signals() if checkpoints else contextlib.nullcontext()
            with signals, fewest_threads(job):
                while self._epoch < job.epochs and any(not best.ending for best in self.best):
                    loss = self._train_epoch(report)
                    self._between_epochs()
                    if (job.epochs - self._epoch) % stride == 0:
                        self._score(loss)
                        report(job.step.count, self._note)
                self._end("completed")
                self._save()
        except KeyboardInterrupt:
            self._interrupted()
        except ValueError as error:
            # Torch's distributions raise at a NaN, rather than pass it on.
            if "to satisfy the constraint" not in str(error):
                raise
            raise self._diverged(self._epoch + 1) from error
        finally:
            self._release_rows()
            for callback in self._callbacks:
                getattr(callback, "close", int)()
            if checkpoints and checkpoints.signal == signal.SIGTERM:
                signal.raise_signal(signal.SIGTERM)  # to whichever handler was there before

    def _release_rows(self) -> None:
        tuner = self._job.tuner
        if tuner and tuner.rows_left_out:
            if self.best[0].ending in ("stopped", "interrupted"):
                warnings.warn(
                    f"The fit ended before it had trained on the {tuner.rows_left_out} rows that "
                    "factor='auto' holds out at first. Pass `validation`, or a number as `factor`.",
                    stacklevel=4,
                )
            tuner.release()  # for the evidence bound

    def _end(self, ending: str) -> None:
        for best in self.best:
            best.ending = best.ending or ending

    def _batches(self) -> Iterator[Batch]:
        """The rest of the epoch. A resumed one shuffles as it did, and skips what was done."""
        job, generators = self._job, self._generators
        job.data.set_epoch(self._epoch)
        batches = job.data.batches(job.batch_size, shuffle=True)
        if self._batches_done and self._epoch_start:
            now = generators.state()
            generators.restore(self._epoch_start)
            for _ in itertools.islice(batches, self._batches_done):
                pass
            generators.restore(now)
        elif self._checkpoints:
            self._epoch_start = generators.state()
        return batches

    def _train_epoch(self, report: Report) -> Tensor:
        """Returns the mean loss, of each rival."""
        job, step = self._job, self._job.step
        per_row = job.recipe.draws * (job.members or 1)
        for batch in self._batches():
            try:
                loss = step(batch)
            except ValueError as error:
                if batch.rows == 1:
                    error.add_note("This batch has one row. Try a DataLoader with drop_last=True.")
                raise
            rows: float = job.data.rows_of_all_processes(batch)
            rows *= 1 - job.tuner.rows_left_out / job.data.rows if job.tuner else 1
            self._total, self._rows = self._total + loss, self._rows + rows
            self._batches_done += 1
            look = step.count % _STEPS_BETWEEN_LOOKS == 0
            if (look or isinstance(loss, float)) and not (job.rivals or math.isfinite(self._total)):
                raise self._diverged(self._epoch + 1)
            if look:
                report(step.count, self._note)
                for callback in self._callbacks if job.team.rank == 0 else ():
                    if hasattr(callback, "after_steps"):
                        with forked_rng(derive_seed(job.seed, step.count), step.factors.device):
                            callback.after_steps(step.count, float(loss) / (rows * per_row))
            if job.tuner:
                job.tuner.after_step(step)
            if self._checkpoints:
                self._save_if_due(self._checkpoints)
        mean = torch.as_tensor(self._total / (self._rows * per_row), dtype=torch.float64)
        self._epoch, self._batches_done, self._total, self._rows = self._epoch + 1, 0, 0.0, 0
        return mean.view(-1)

    def _between_epochs(self) -> None:
        job = self._job
        if self._epoch == job.leap_epoch:
            leap(job)
        if self._epoch == job.epochs and job.recipe.sampled_weights and list(job.model.buffers()):
            # Langevin particles never come to rest, so a batch norm's statistics lag behind them.
            passes = (job.data.batches(job.batch_size, shuffle=True) for _ in itertools.count())
            for batch in itertools.islice(itertools.chain.from_iterable(passes), _SETTLING_BATCHES):
                job.step.backward(batch)
            job.step.clear_gradients()

    def _scores(self) -> Tensor | None:
        job = self._job
        if self._validation is None:
            return None
        return row_scores(job.step, self._validation, bool(job.members))

    def _score(self, losses: Tensor) -> None:
        job, snapshot = self._job, self._job.step.snapshot()
        sound = (snapshot.is_finite().cpu() & losses.isfinite().cpu()).tolist()
        if not (job.rivals or all(sound)):
            raise self._diverged(self._epoch)
        scores = self._scores()
        factors = [job.tuner.factor] if job.tuner else [record.factor for record in job.records]
        for index, best in enumerate(self.best):
            best.ending = best.ending or (None if sound[index] else "diverged")
            if not best.ending:
                own = None if scores is None else scores[index]
                score = None if own is None else float(own.mean())
                epoch = Epoch(self._epoch, float(losses[index]), score)
                best.consider(
                    epoch, own, factors[index], functools.partial(self._own, snapshot, index)
                )
        if job.recipe.is_sampling(job.step.count):
            self._trace.add(job.posterior(snapshot).particles)
        self._note = f"epoch {self._epoch}/{job.epochs}"
        if not job.rivals:
            self._announce(epoch, snapshot, factors[0])

    def _announce(self, epoch: Epoch, snapshot: Snapshot, factor: float) -> None:
        job, best = self._job, self.best[0]
        self._note += f"  loss {epoch.loss:.4f}"
        self._note += "" if epoch.validation is None else f"  validation {epoch.validation:.4f}"
        if not self._callbacks:
            return
        state = State(
            *(epoch.epoch, job.epochs, job.step.count, epoch.loss, epoch.validation),
            *(
                best.epoch,
                sum(past.epoch > best.epoch for past in best.history),
                factor,
                job.team.rank,
            ),
            functools.partial(job.posterior, snapshot, factor=factor, best_epoch=epoch.epoch),
        )
        # Watching must not change the fit.
        with forked_rng(derive_seed(job.seed, epoch.epoch), job.step.factors.device):
            answers = [callback(state) for callback in self._callbacks]
        if job.team.largest(any(map(asks_to_stop, answers)))[0] and self._epoch < job.epochs:
            self._end("stopped")

    def _save_if_due(self, checkpoints: Checkpoints) -> None:
        job = self._job
        due, arrived = job.team.largest(checkpoints.is_due(job.step.count), checkpoints.signal)
        if due or arrived:
            self._save()
        if arrived == signal.SIGINT:
            raise KeyboardInterrupt
        if arrived:
            checkpoints.signal = arrived
            raise SystemExit(128 + arrived)

    def _save(self) -> None:
        if not self._checkpoints:
            return
        job = self._job
        own = {
            "step": job.step.state(),
            "now": self._generators.state(),
            "start": self._epoch_start,
        }
        state = {
            "ranks": job.team.gather_at_first(own, alike=["step"] * job.step.is_replicated),
            "position": [self._epoch, self._batches_done, self._total, self._rows],
            "best": [best.state() for best in self.best],
            "trace": self._trace.records,
            "tuner": job.tuner and job.tuner.state(),
        }
        with job.team.first_only() as first:
            if first:
                self._checkpoints.write(job.seed, self._fingerprint, state)

    def _resume(self) -> bool:
        job, checkpoints = self._job, self._checkpoints
        header = checkpoints and checkpoints.header()
        if len(set(job.team.gather(header is None))) > 1:
            raise FileError(
                "Only some ranks see the checkpoint. Put it in a folder that all share."
            )
        if not (checkpoints and header):
            return False
        if problem := difference(header["fingerprint"], self._fingerprint):
            raise FileError(
                f"{checkpoints.path} is the checkpoint of another job: {problem}. Give the "
                "arguments that it was started with, or another path."
            )
        with checkpoints.reading():
            self._restore(checkpoints.state(header))
        return True

    def _restore(self, state: Mapping[str, Any]) -> None:
        job, device = self._job, self._job.step.factors.device
        own = state["ranks"][0] | state["ranks"][job.team.rank % len(state["ranks"])]
        job.step.restore(own["step"])
        self._generators.restore(own["now"])
        self._epoch_start = own["start"]
        self._epoch, self._batches_done, self._total, self._rows = to_device(
            state["position"], device
        )
        for best, saved in zip(self.best, state["best"], strict=True):
            best.restore(saved)
            if best.ending == "stopped":  # this run's callbacks decide afresh
                best.ending = None
        self._trace.records = to_device(state["trace"], device)
        if job.tuner:
            job.tuner.restore(state["tuner"], job.step)

    def _diverged(self, epoch: int) -> DivergenceError:
        names = self._job.step.snapshot().not_finite()
        cause = (
            f"the gradient of {', '.join(map(repr, names[:3]))}"
            f"{f' and {len(names) - 3} more' if len(names) > 3 else ''} was not finite"
            if names
            else "the loss was not finite"
        )
        self._end("diverged")
        return DivergenceError(
            f"Training diverged in epoch {epoch}, by step {self._job.step.count}: {cause}. "
            "Standardise the data, lower `lr`, or check the model and the penalty for a log, root "
            "or division that can fail. This error's `posterior` holds the last good state, "
            f"from epoch {self.best[0].epoch}.",
            self.posterior(),
        )

    def _interrupted(self) -> None:
        job, best = self._job, self.best[0]
        epoch = min(job.epochs, self._epoch + 1)
        nothing_scored = self._validation is None or not best.history
        # Other processes may be anywhere in their step, so nothing is asked of them.
        if nothing_scored and not job.rivals and job.team.size == 1:
            snapshot = job.step.snapshot()
            if snapshot.is_finite().all():
                best.snapshot, best.epoch = snapshot, epoch
        returned = (
            "each best posterior so far" if job.rivals else f"the posterior from epoch {best.epoch}"
        )
        warnings.warn(
            f"Interrupted in epoch {epoch} of {job.epochs}. Returning {returned}.", stacklevel=4
        )
        self._end("interrupted")

    def posterior(self, index: int = 0, elbo: float | None = None) -> Posterior:
        best = self.best[index]
        posterior = self._job.posterior(
            best.snapshot,
            index,
            self._trace.paths(),
            factor=best.factor,
            best_epoch=best.epoch,
            history=tuple(best.history),
            ending=best.ending,
            elbo=elbo,
        )
        diagnostics = posterior.diagnostics
        # A network's particles never mix, and are not meant to; its summary says so.
        if self._job.recipe.plain and diagnostics and not diagnostics.mixed:
            warnings.warn(f"The particles are {diagnostics}. Raise `epochs`.", stacklevel=3)
        return posterior
