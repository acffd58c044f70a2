"""Many factors and prior scales as the members of one run."""

import inspect
import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from priorwise._util.checks import number
from priorwise.engine.checkpoints import Checkpoints
from priorwise.engine.factor.heuristic import Heuristic
from priorwise.engine.job import Job, Rival
from priorwise.engine.loop import Loop
from priorwise.engine.progress import Report, progress_report
from priorwise.engine.run import Run
from priorwise.engine.selection import Best
from priorwise.errors import DataError, DivergenceError, FileError, ObjectiveError
from priorwise.results import Posterior
from priorwise.training.fit import fit
from priorwise.training.swept import Sweep

_MOST_MEMBERS = 4_096
_LARGEST_WORK_IN_CACHE = 2**21  # weights times examples; above it, a CPU is faster one by one
_MOST_WEIGHTS_AT_ONCE = 2**27
_USUAL_FACTORS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class _Trained(NamedTuple):
    posterior: Posterior
    best: Best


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
    rivals = _rivals(factors, prior_scales)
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
    run = Run(model, data, bound.arguments, apart=True)
    with run.isolated():
        single = run.job(rivals[:1])
        heuristic, steps = _heuristic(single), single.recipe.steps
        size = min(_together(single), math.ceil(len(rivals) / run.ranks_apart))
        if run.checkpoints:
            _claim(run, run.checkpoints)
        del single
    groups = [rivals[start : start + size] for start in range(0, len(rivals), size)]
    own = range(run.team.rank % run.ranks_apart, len(groups), run.ranks_apart)
    meeting = run.team.patient_group() if run.ranks_apart > 1 else None
    results: dict[int, list[_Trained]] = {}
    try:
        with progress_report(steps * len(own), run.progress and steps > 0) as report:
            for turn, index in enumerate(own):
                checkpoints = run.checkpoints and run.checkpoints.named(str(index))
                results[index] = _train(
                    run, groups[index], checkpoints, _later(report, turn * steps)
                )
                if run.interrupted:
                    break
    except KeyboardInterrupt:
        if not results:
            raise
    if len(results) < len(own):
        warnings.warn("Interrupted. The sweep holds only the members that began.", stacklevel=2)
    if meeting:
        results |= _of_other_ranks(run, groups, results, meeting)
    trained = [
        (rival, member.posterior)
        for index in sorted(results)
        for rival, member in zip(groups[index], results[index], strict=True)
    ]
    with run.isolated():
        return Sweep(trained, validation, heuristic)


def _rivals(factors: Any, prior_scales: Any) -> list[Rival]:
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
    return [Rival(factor, scale) for scale in scales for factor in lists[0]]


def _claim(run: Run, checkpoints: Checkpoints) -> None:
    """The given path keeps only the seed. Each group of members has a file beside it."""
    header = checkpoints.header()
    if header and header["fingerprint"]:
        raise FileError(f"{checkpoints.path} is the checkpoint of a fit. Give another path.")
    with run.team.first_only() as first:
        if first and not header:
            checkpoints.write(run.choices.seed, {}, None)


def _heuristic(job: Job) -> float | None:
    """Only for marking, so a model that has none can still be swept."""
    try:
        return Heuristic().factor(job.model, job.first, job.given_parts)
    except ObjectiveError:
        return None


def _together(job: Job) -> int:
    """An ensemble has members of its own, and a plain model's exact search takes one at a time."""
    large = job.step.factors.is_cpu and job.size * job.batch_size > _LARGEST_WORK_IN_CACHE
    if job.members or job.recipe.plain or large or job.team.mode == "fsdp":
        return 1
    return max(1, _MOST_WEIGHTS_AT_ONCE // job.size)


def _later(report: Report, steps: int) -> Report:
    return lambda done, note: report(steps + done, note)


def _train(
    run: Run, rivals: Sequence[Rival], checkpoints: Checkpoints | None, report: Report
) -> list[_Trained]:
    with run.isolated():
        job = run.job(rivals)
        loop = Loop(job, run.validation, checkpoints=checkpoints)
        try:
            loop.run(report)
        except DivergenceError as error:
            if len(rivals) == 1:
                return [_Trained(error.posterior, loop.best[0])]
            # A loss that raises at one member's NaN stops them all, so each goes alone.
            return [
                _train(run, [rival], checkpoints and checkpoints.named(str(index)), report)[0]
                for index, rival in enumerate(rivals)
            ]
        return [_Trained(run.result(job, loop, i), best) for i, best in enumerate(loop.best)]


def _of_other_ranks(
    run: Run, groups: Sequence[Sequence[Rival]], own: dict[int, list[_Trained]], meeting: Any
) -> dict[int, list[_Trained]]:
    """Only numbers are sent, since a model may not pickle."""
    sent = {index: [[m.best.state(), m.posterior.elbo] for m in own[index]] for index in own}
    results: dict[int, list[_Trained]] = {}
    for theirs in run.team.gather(sent, meeting):
        for index in theirs.keys() - own.keys():
            with run.isolated():
                loop = Loop(run.job(groups[index]), None)
            results[index] = []
            for place, (state, elbo) in enumerate(theirs[index]):
                loop.best[place].restore(state)
                results[index].append(_Trained(loop.posterior(place, elbo), loop.best[place]))
    return results
