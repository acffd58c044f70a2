"""Decides whether a job is solved outright, and by which method."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from priorwise._util.randomness import forked_rng
from priorwise._util.trees import tensors_in
from priorwise.curvature import MOST_OUTPUTS, prior_of
from priorwise.data.batches import Batch
from priorwise.engine.groups import penalties_of
from priorwise.engine.job import Job
from priorwise.errors import DataError, ObjectiveError, warn
from priorwise.models.inspection.trial import output_is_linear
from priorwise.models.replica import call, replicate, reset_to_eval
from priorwise.models.statistical import Model
from priorwise.objective.families import FullCovariance
from priorwise.posterior import BasePosterior
from priorwise.posterior.contents import Contents

P = TypeVar("P", bound=BasePosterior)
_BATCH_SIZE, _MOST_NUMBERS = 2**14, 2**28  # of the data, which must all be held
_MOST_FULL_WEIGHTS = 500
_MOST_SEARCH_WORK = 4e11  # multiplications, to find the mode
_WORK_PER_OUTPUT, _MOST_DIRECTIONS = 120, 2_000
_VALIDATION_DRAWS = 64


def solved_exactly(job: Job, wrap: Callable[[Contents], P]) -> P | None:
    """The job's posterior, or None if it is to be trained instead.

    That is so for a network, for a family or a penalty that needs gradient steps, for the options
    that are about those steps, and for a model that is too large.
    """
    options = job.run.options
    if not (_has_density(job) and _is_statistical(job) and _is_deterministic(job)):
        return None
    identity = job.objective.factor, job.objective.description, job.objective.sites
    if len(set(job.run.processes.gather(repr(identity)))) > 1:
        return None  # training says how the processes differ
    if options.callbacks or options.checkpoint is not None:
        _warn_of_training(job, "`callbacks` and `checkpoint` follow gradient steps")
        return None
    if (batches := all_rows(job)) is None:
        _warn_of_training(job, "its data are too many to hold, or come in ragged batches")
        return None
    # These are slow to import, and a network needs none of them.
    from priorwise.engine.exact.conjugate import solve_conjugate
    from priorwise.engine.exact.general import solve_full_covariance, solve_general
    from priorwise.engine.exact.result import contents_of
    from priorwise.engine.exact.target import Target

    is_full = isinstance(job.objective.groups[0].family, FullCovariance)
    target = Target(job, batches, integrates=not is_full)
    answer = None if is_full else solve_conjugate(target)
    if answer is None:
        if not is_affordable_to_search(job, target.outputs):
            _warn_of_training(job, "it is too large to solve exactly")
            return None
        answer = solve_full_covariance(target) if is_full else solve_general(target)
    contents = contents_of(answer, target)
    return _checked(wrap(contents), job, wrap)


def is_affordable_to_search(job: Job, outputs: int) -> bool:
    """Whether the mode can be found, if the model gives so many numbers for all the rows."""
    work = job.data.training.rows * job.info.work_per_row + _WORK_PER_OUTPUT * outputs
    return work * (500 + 8 * min(job.info.size, _MOST_DIRECTIONS)) <= _MOST_SEARCH_WORK


def is_linearised_instead(job: Job) -> bool:
    """Whether a model that could not be solved outright is trained to its mode, and linearised.

    That keeps the weights' correlations, without which their sds would be far too small.
    """
    info, objective = job.info, job.objective
    is_open = job.run.options.family is None and job.run.options.init_sigma is None
    is_likelihood = objective.loss.likelihood is not None and isinstance(info.output, torch.Tensor)
    if not (is_open and is_likelihood) or isinstance(info.model, Model) or info.depth > 1:
        return False
    if info.output[0].numel() > MOST_OUTPUTS or job.run.processes.size > 1:
        return False
    if not (_has_density(job) and _is_statistical(job)):
        return False
    groups = objective.groups
    means = [torch.cat([info.weights[site.name].flatten() for site in g.sites]) for g in groups]
    try:
        prior_of([(g.penalty, g.sites, mu) for g, mu in zip(groups, means, strict=True)])
    except ObjectiveError:  # it is not normal
        return False
    return True


def _is_statistical(job: Job) -> bool:
    info = job.info
    if info.fine_tuning or info.random is not None or job.objective.factor_is_automatic:
        return False
    if isinstance(info.model, Model) or info.depth > 1:
        return isinstance(info.model, Model)
    if not any(p.ndim > 1 and not p.requires_grad for p in info.model.parameters()):
        return True
    # A frozen layer may come after the trained one, which is then hidden.
    weights = {name: weight.clone() for name, weight in info.weights.items()}
    with forked_rng(0, job.run.like.device):
        return output_is_linear(reset_to_eval(replicate(info.model, weights)), weights, info.batch)


def _has_density(job: Job) -> bool:
    """Whether the minimiser is a Gibbs distribution, and the family asks for it or is full."""
    objective, options = job.objective, job.run.options
    penalties, groups = penalties_of(objective.groups).values(), objective.groups
    weights = {penalty.entropy_weight for penalty in penalties}
    if len(weights) > 1 or not (objective.factor and weights.pop()):
        return False
    if objective.loss.mixes_draws or objective.function:  # neither is linear in the posterior
        return False
    if options.members or options.start is not None or options.epochs == 0:
        return False
    if job.run.processes.size > 1 and options.distributed not in (None, True):
        return False
    weight = job.info.batch.weight
    if not all(penalty.is_on_points for penalty in penalties) or (
        weight is not None and weight.ndim > 1
    ):
        return False
    if options.family is not None and not job.run.like.is_cpu:
        return False  # an accelerator trains it without waiting for the host
    is_full = len(groups) == 1 and type(groups[0].family) is FullCovariance
    if is_full:
        return job.info.size <= _MOST_FULL_WEIGHTS
    return options.family is None or bool(objective.particles)


@torch.no_grad()
def _is_deterministic(job: Job) -> bool:
    """Whether training mode changes nothing, as it does with dropout or a batch norm."""
    info = job.info
    if info.padding.rows or any(getattr(each, "max_norm", None) for each in info.model.modules()):
        return False

    def output(model: nn.Module) -> list[torch.Tensor]:
        return tensors_in(call(model, info.batch.map(torch.clone)))

    with forked_rng(0, job.run.like.device):
        pair = output(info.training_copy()), output(reset_to_eval(replicate(info.model, {})))
    return all(map(torch.equal, *pair))


def _warn_of_training(job: Job, reason: str) -> None:
    is_mean_field = job.run.options.family is None and not is_linearised_instead(job)
    if is_mean_field and not job.info.priors:
        warn(
            f"This model gets a mean-field posterior, whose sds may be too small, since {reason}. "
            "Give family='full' to train its correlations too, or family='gaussian' to accept that."
        )


def all_rows(job: Job) -> list[Batch] | None:
    """The training data in order, in as few batches as their shapes allow."""
    data, first = job.data.training, job.info.batch
    if data.in_memory is not None:
        return [data.in_memory.map(lambda tensor: tensor.to(data.like.device))]
    is_dense = all(tensor.layout == torch.strided for _, tensor in first.named())
    numbers = sum(tensor.numel() for _, tensor in first.named()) / first.rows * data.rows
    if first.ragged_rows or not is_dense or numbers > _MOST_NUMBERS:
        return None
    own = [batch.map(torch.clone) for batch in data.every_row(_BATCH_SIZE)]
    processes = job.run.processes
    batches = (
        [batch for each in processes.gather(own) for batch in each]
        if processes.splits_data
        else own
    )
    if any(batch.ragged_rows for batch in batches):
        return None
    by_shape: dict[tuple, list[Batch]] = {}
    for batch in batches:
        key = tuple((name, tensor.shape[1:]) for name, tensor in batch.named())
        by_shape.setdefault(key, []).append(batch)
    joined = map(Batch.joined, by_shape.values())
    return [batch.map(lambda tensor: tensor.to(data.like.device)) for batch in joined]


def _checked(posterior: P, job: Job, wrap: Callable[[Contents], P]) -> P:
    """The posterior with its validation score, after a warning if its chains disagree."""
    if job.data.validation is not None:
        loss, output = job.objective.loss, job.info.output
        job.data.validation.check_targets(lambda target: loss.check_targets(output, target))
        scores = posterior.standardised().row_scores(job.data.validation, _VALIDATION_DRAWS)
        if not (finite := scores.isfinite()).all():
            raise DataError(
                f"The loss on row {int((~finite).nonzero()[0])} of the validation data is NaN or "
                "infinite. Drop that row, or mend the model."
            )
        score = job.run.standardisation.validation_loss(float(scores.mean()))
        history = (posterior.history[0]._replace(validation=score),)
        record = dataclasses.replace(posterior.record, history=history)
        posterior = wrap(dataclasses.replace(posterior.contents, record=record))
    if (diagnostics := posterior.diagnostics) and not diagnostics.mixed:
        warn(
            f"The sampler spent its budget, and is {diagnostics}. Do not trust this posterior. "
            "Give proper priors that identify every parameter, or write the model another way."
        )
    return posterior
