"""Many factors and prior scales as the members of one run."""

import dataclasses
import inspect
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from priorwise._util.checks import number
from priorwise.engine.checkpoints import CheckpointFile
from priorwise.engine.distributed.choice import choose_step
from priorwise.engine.distributed.data import sharded
from priorwise.engine.distributed.processes import Processes
from priorwise.engine.exact.default_priors import with_default_priors
from priorwise.engine.heuristic import Heuristic
from priorwise.engine.hooks.choice import default_hooks
from priorwise.engine.hooks.reporting import Progress, Report, progress_report
from priorwise.engine.job import Job
from priorwise.engine.loop import Loop
from priorwise.engine.objective import bind, with_prior_scale
from priorwise.engine.options import Options
from priorwise.engine.run import Data, Run
from priorwise.engine.schedules import choose_schedule
from priorwise.engine.units.stage import with_units
from priorwise.engine.validation import Best
from priorwise.errors import DataError, DivergenceError, FileError, ObjectiveError, warn
from priorwise.results import Posterior
from priorwise.training.fit import fit
from priorwise.training.swept import Candidate, Sweep

_MOST_MEMBERS = 4_096
_LARGEST_WORK_IN_CACHE = 2**21  # weights times examples; above it, a CPU is faster one by one
_MOST_WEIGHTS_AT_ONCE = 2**27
_USUAL_FACTORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class _Trained(NamedTuple):
    posterior: Posterior
    best: Best
    interrupted: bool = False


def sweep(
    model: nn.Module,
    data: Any,
    factors: Iterable[float] = _USUAL_FACTORS,
    prior_scales: Iterable[float] = (1.0,),
    *,
    validation: Any = None,
    **options: Any,
) -> Sweep:
    """Fits every pair of a factor and a prior scale, and compares them on `validation`.

    A prior scale multiplies the prior's width. Each member starts from the model's weights, sees
    the same batches and keeps its own best epoch. The other options are those of `fit`.
    """
    candidates = _candidates(factors, prior_scales)
    if validation is None:
        raise DataError(
            "A sweep compares its members on held-out rows. Pass validation=(x, y), or let "
            "pw.fit choose with factor='auto'."
        )
    for name, remedy in (("factor", "Pass `factors`"), ("callbacks", "Use them with pw.fit")):
        if name in options:
            raise ObjectiveError(f"A sweep takes no `{name}`. {remedy}.")
    bound = inspect.signature(fit).bind(model, data, validation=validation, **options)
    bound.apply_defaults()
    # The factor is the temperature of a mean-field posterior, unless another family is given.
    given = bound.arguments | {"factor": 1.0, "family": options.get("family") or "gaussian"}
    run = Run.begin(model, Options.among(given), "members")
    # Ranks that do not split the data take whole groups of members, and work apart until the end.
    apart = run.processes if run.processes.mode == "members" else Processes()
    local = dataclasses.replace(run, processes=Processes()) if apart.size > 1 else run
    with run.isolated():
        local = with_units(local, data, run.checkpoint and run.checkpoint.sibling(0))
        rows = local.read(data)
        sharded(rows.training, apart)  # refuses data that are already split
        job = _job(local, rows, [Candidate(1.0)])
        heuristic, steps = _heuristic(job), job.schedule.budget.steps
    size = min(_most_together(job), math.ceil(len(candidates) / apart.size))
    groups = [candidates[start : start + size] for start in range(0, len(candidates), size)]
    if run.checkpoint:
        _claim(run, run.checkpoint)
    meeting = apart.patient_group() if apart.size > 1 else None
    indices = range(apart.rank, len(groups), apart.size)
    results = _train_groups(local, rows, {index: groups[index] for index in indices}, steps)
    if meeting:
        # Only numbers are sent, since a model may not pickle.
        sent = {i: [(m.best.state(), m.posterior.elbo) for m in results[i]] for i in results}
        for theirs in apart.gather(sent, meeting):
            for index in theirs.keys() - results.keys():
                results[index] = _rebuilt(local, rows, groups[index], theirs[index])
    trained = [
        (candidate, member.posterior)
        for index in sorted(results)
        for candidate, member in zip(groups[index], results[index], strict=True)
    ]
    with run.isolated():
        return Sweep(trained, validation, heuristic)


def _candidates(factors: Any, prior_scales: Any) -> list[Candidate]:
    lists = []
    for name, given in (("factors", factors), ("prior_scales", prior_scales)):
        listed = isinstance(given, Iterable) and not isinstance(given, str)
        values = [*itertools.islice(given, _MOST_MEMBERS + 1)] if listed else []
        if not values:
            raise ObjectiveError(f"{name} must list at least one number, such as [0.1, 0.3, 1].")
        lists.append(dict.fromkeys(number(f"Each of {name}", v, above=0) for v in values))
    if len(lists[0]) * len(lists[1]) > _MOST_MEMBERS:
        raise ObjectiveError(f"A sweep has at most {_MOST_MEMBERS:,} members. Use a coarser grid.")
    scales: list = [None] if [*lists[1]] == [1.0] else [*lists[1]]
    return [Candidate(factor, scale) for scale in scales for factor in lists[0]]


def _job(run: Run, rows: Data, candidates: Sequence[Candidate]) -> Job:
    """The stages of `fit`, with one objective for each candidate."""
    info = with_default_priors(run.inspect(rows), run, rows)
    given, objectives = bind(info, run.options, rows), []
    for factor, scale in candidates:
        scaled = given if scale is None else with_prior_scale(given, info, run.options, scale)
        objectives.append(dataclasses.replace(scaled, factor=factor))
    schedule = choose_schedule(info, objectives[0], run.options, rows.training)
    return Job(run, rows, info, objectives, schedule)


def _claim(run: Run, checkpoint: CheckpointFile) -> None:
    """Keeps only the seed at the given path. Each group of members has a file beside it."""
    header = checkpoint.header()
    if header and header["fingerprint"]:
        raise FileError(f"{checkpoint.path} is the checkpoint of a fit. Give another path.")
    with run.processes.first_only() as is_first:
        if is_first and not header:
            checkpoint.write(run.seed, {}, None)


def _heuristic(job: Job) -> float | None:
    """The heuristic's factor. It only marks the plot, so a model without one can be swept."""
    try:
        return Heuristic().factor(job.info, job.objective.groups)
    except ObjectiveError:
        return None


def _most_together(job: Job) -> int:
    """How many candidates may share a step."""
    info, work = job.info, job.info.size * job.schedule.budget.batch_size
    is_large = job.data.training.like.is_cpu and work > _LARGEST_WORK_IN_CACHE
    # An ensemble has members of its own, and the precise search takes one posterior at a time.
    is_alone = job.objective.members or job.schedule.is_precise or job.run.processes.mode == "fsdp"
    return 1 if is_large or is_alone else max(1, _MOST_WEIGHTS_AT_ONCE // info.size)


def _train_groups(
    run: Run, rows: Data, groups: dict[int, list[Candidate]], steps: int
) -> dict[int, list[_Trained]]:
    """Trains one group after another, under one progress bar, until the user interrupts."""
    results: dict[int, list[_Trained]] = {}
    try:
        with progress_report(steps * len(groups), run.shows_progress and steps > 0) as report:
            for index, candidates in groups.items():
                later = _offset(report, steps * len(results))
                results[index] = _train(_numbered(run, index), rows, candidates, later)
                if results[index][-1].interrupted:
                    break
    except KeyboardInterrupt:
        if not results:
            raise
    if len(results) < len(groups):
        warn("Interrupted. The sweep holds only the members that began.")
    return results


def _offset(report: Report, steps: int) -> Report:
    return lambda done, note: report(steps + done, note)


def _numbered(run: Run, index: int) -> Run:
    """The run of one group among several, which has its own checkpoint and no progress bar."""
    checkpoint = run.checkpoint and run.checkpoint.sibling(index)
    return dataclasses.replace(run, checkpoint=checkpoint, shows_progress=False)


def _train(run: Run, rows: Data, candidates: Sequence[Candidate], report: Report) -> list[_Trained]:
    with run.isolated():
        step = choose_step(_job(run, rows, candidates))
        loop = Loop(step, [Progress(report), *default_hooks(step)], Posterior)
        try:
            pairs = zip(loop.run(), loop.best, strict=True)
            return [_Trained(posterior, best, loop.interrupted) for posterior, best in pairs]
        except DivergenceError as error:
            if len(candidates) == 1:
                return [_Trained(error.posterior, loop.best[0])]
    # A loss that raises at one member's NaN stops them all, so each goes alone.
    return [_train(_numbered(run, i), rows, [c], report)[0] for i, c in enumerate(candidates)]


def _rebuilt(
    run: Run, rows: Data, candidates: Sequence[Candidate], sent: Sequence[Any]
) -> list[_Trained]:
    """The posteriors that another rank trained, from each one's best state and evidence bound."""
    with run.isolated():
        loop = Loop(choose_step(_job(run, rows, candidates)), [], lambda contents: contents)
    rebuilt = []
    for index, (best, (state, elbo)) in enumerate(zip(loop.best, sent, strict=True)):
        best.restore(state)
        contents = loop.result(index)
        record = dataclasses.replace(contents.record, elbo=elbo)
        rebuilt.append(_Trained(Posterior(dataclasses.replace(contents, record=record)), best))
    return rebuilt
