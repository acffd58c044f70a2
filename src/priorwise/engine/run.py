"""What `fit` and `sweep` both do with their arguments, before and after training."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from priorwise._util.checks import count
from priorwise._util.randomness import forked_rng
from priorwise.data.batches import check_columns, column_names
from priorwise.data.sources import as_source
from priorwise.engine.callbacks import as_callbacks
from priorwise.engine.checkpoints import Checkpoints
from priorwise.engine.evidence import evidence_bound
from priorwise.engine.job import Job, Rival
from priorwise.engine.loop import Loop
from priorwise.engine.options import Options
from priorwise.engine.processes.shares import share_of
from priorwise.engine.processes.team import Team
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.models.replica import call, replicate, trainable
from priorwise.results import Posterior


class Run:
    """`options` holds every keyword of `fit`. With `apart`, ranks do not share their jobs."""

    def __init__(
        self, model: nn.Module, data: Any, options: Mapping[str, Any], apart: bool = False
    ) -> None:
        like = at_least_float32(next(iter(trainable(model).values())).detach())
        self._device = like.device
        self.team = Team.join(options["distributed"], like.device, "members" if apart else "ddp")
        self._crew = Team() if apart and self.team.mode == "members" else self.team
        self.ranks_apart = self.team.size // self._crew.size
        self.progress = options["progress"] and self.team.rank == 0
        self.callbacks = as_callbacks(options["callbacks"])
        self.checkpoints = _checkpoints(options)
        names = {field.name for field in dataclasses.fields(Options)} & options.keys()
        given: dict[str, Any] = {name: options[name] for name in names} | {
            "seed": self._seed(options["seed"])
        }
        self.choices = Options(**given, columns=column_names(data))
        self.validation, self.interrupted = None, False
        with self.isolated():
            self._model = self.team.first_model(model)
            whole = as_source(data, like, "the data", weight=options["sample_weight"])
            self._data = share_of(whole, self._crew)
            if options["validation"] is not None:
                check_columns(options["validation"], self.choices.columns)
                held_out = as_source(options["validation"], like, "the validation data")
                self.validation = share_of(held_out, self._crew)
        if self.ranks_apart > 1:
            share_of(whole, self.team)  # refuses data that are already split

    def _seed(self, given: Any) -> int:
        if given is not None:
            return count("seed", given, least=0)
        header = self.checkpoints and self.checkpoints.header()
        return self.team.agreed(lambda: header["seed"] if header else int(torch.randint(2**31, ())))

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Whatever mode the caller is in, and without a trace in the caller's generators."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            no_autocast(self._device),
            forked_rng(self.choices.seed, self._device),
        ):
            yield

    def job(self, rivals: Sequence[Rival] = ()) -> Job:
        job = Job(self._model, self._data, self.choices, rivals, self._crew, self.validation)
        if self.validation:
            job.vet(self.validation)
            with torch.no_grad():  # explains inputs that do not suit the model
                call(replicate(job.model, {}).eval(), next(self.validation.batches(job.batch_size)))
        weight = job.first.weight
        if weight is not None and weight.ndim == 2 and weight.shape[1] != job.members:
            raise DataError(
                f"sample_weight has a row for each of {weight.shape[1]} members, but the fit has "
                f"{job.members or 1}. Set `members`, or give one number per example."
            )
        return job

    def result(self, job: Job, loop: Loop, index: int = 0) -> Posterior:
        best, elbo = loop.best[index], None
        self.interrupted |= best.ending == "interrupted"
        if best.ending in ("completed", "stopped") and not self.interrupted:
            try:
                elbo = evidence_bound(job, best.snapshot, index)
            except KeyboardInterrupt:
                self.interrupted = True
        return loop.posterior(index, elbo)


def _checkpoints(options: Mapping[str, Any]) -> Checkpoints | None:
    path, every, resume = (options[name] for name in ("checkpoint", "checkpoint_every", "resume"))
    if not isinstance(resume, bool) or (path is None and (resume or every is not None)):
        raise ObjectiveError("To write or resume checkpoints, pass checkpoint=path, resume=True.")
    return None if path is None else Checkpoints(path, every, resume)
