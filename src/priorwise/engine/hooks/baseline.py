"""Compares a finished fit with the best constant prediction."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise._util.randomness import Generators, forked_rng
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.job import Job
from priorwise.engine.loop import Hook, Loop
from priorwise.errors import PriorwiseError
from priorwise.models.statistical import Model
from priorwise.objective.losses import Loss
from priorwise.posterior import BasePosterior
from priorwise.posterior.contents import Contents
from priorwise.posterior.outputs import SampledModel

_FEWEST_ROWS, _FEWEST_SAMPLED, _MOST_ROWS, _MOST_OUTPUTS = 20, 256, 1_024, 2**18
_DRAWS = 8
_SMALL_BATCH_WORK = 2**25  # multiplications; a smaller pass is mostly calls from Python
_SHARE_OF_TRAINING = 0.1  # of the examples trained on, spent on the comparison
_STANDARD_ERRORS = 2.0
_SEARCH_STEPS = 25


class Gain(NamedTuple):
    """By how much a row's loss is below a constant's, on average, and its standard error."""

    mean: float
    error: float

    @property
    def is_clear(self) -> bool:
        return self.mean > _STANDARD_ERRORS * self.error


class Baseline(Hook):
    """Records whether the posterior beats a constant, on the validation rows if there are any."""

    def finalise(self, loop: Loop, index: int, contents: Contents) -> Contents:
        is_finished = contents.record.ending in ("completed", "stopped") and not loop.interrupted
        has_verdict = contents.record.beats_constant is not None  # from held-out rows
        if has_verdict or not is_finished or loop.job.run.processes.mode == "fsdp":
            return contents
        try:
            return compared(loop.job, contents, _SHARE_OF_TRAINING * loop.epoch)
        except KeyboardInterrupt:
            loop.interrupted = True
            return contents


def compared(job: Job, contents: Contents, passes: float = math.inf) -> Contents:
    """The contents with their verdict, if so many passes over the data can afford one."""
    output, (training, validation, _) = job.info.output, job.data
    if not isinstance(output, Tensor) or isinstance(job.info.model, Model):  # it may be a constant
        return contents
    source = validation if validation and validation.rows >= _FEWEST_ROWS else training
    rows = int(min(_MOST_ROWS, passes * training.rows / _DRAWS, _MOST_OUTPUTS / output[0].numel()))
    if source.rows < _FEWEST_ROWS or rows < min(source.rows, _FEWEST_SAMPLED):
        return contents
    gain = gain_over_constant(contents, fixed_sample(job, source, rows))
    verdict = job.run.processes.agree_on(gain and gain.is_clear)
    record = dataclasses.replace(contents.record, beats_constant=verdict)
    return dataclasses.replace(contents, record=record)


def fixed_sample(job: Job, source: DataSource, rows: int) -> list[Batch]:
    """Copies of about so many rows. Reading them leaves every generator as it was."""
    device, size = source.like.device, job.schedule.budget.batch_size
    if source.in_memory is not None:
        size = max(size, _SMALL_BATCH_WORK // job.info.work_per_row)
    with Generators(device, source.generators).preserved(), forked_rng(job.run.seed, device):
        return [batch.map(Tensor.clone) for batch in source.sample(rows, size)]


def gain_over_constant(contents: Contents, batches: Sequence[Batch]) -> Gain | None:
    """The gain of the expected loss, or None if a constant cannot be compared with it.

    The spread of the draws counts against the posterior, which makes up for some of the advantage
    that it has on rows that it was trained on.
    """
    posterior = BasePosterior(contents).contents
    # A linearised posterior's spread is that of rows that it has not seen.
    draws = None if contents.blocks[0].family.is_linearised else max(_DRAWS, contents.members or 1)
    try:
        outputs = [*map(SampledModel(posterior, draws, seed=0), batches)]
    except (PriorwiseError, RuntimeError, ValueError):
        return None
    alike = [i for i, each in enumerate(outputs) if each.shape[2:] == outputs[0].shape[2:]]
    output = torch.cat([outputs[index] for index in alike], 1)
    return gain_of(output, [batches[index] for index in alike], contents.loss, contents.learned)


def gain_of(
    output: Tensor,
    batches: Sequence[Batch],
    loss: Loss,
    learned: Mapping[str, Tensor],
    fewest_rows: int = _FEWEST_ROWS,
) -> Gain | None:
    """The same for outputs, by draw, on the rows of these batches."""
    try:
        target = torch.cat([batch.target for batch in batches])
        if loss.is_location_scale:
            gains = _location_gains(loss, output, target)
        else:
            own = torch.stack([loss(each, target, **learned) for each in output]).mean(0)
            gains = _constant_losses(loss, learned, output.mean((0, 1)), target) - own
    except (PriorwiseError, RuntimeError, ValueError):  # as when no constant is a valid output
        return None
    if batches[0].weight is not None:
        weight = torch.cat([batch.weight for batch in batches])  # type: ignore[misc]
        weight = weight.view(len(gains), -1).mean(1)
        gains = (gains * weight / weight[weight > 0].mean())[weight > 0]
    if len(gains) < fewest_rows:
        return None
    gain = Gain(float(gains.mean()), float(gains.std()) / math.sqrt(len(gains)))
    return gain if all(map(math.isfinite, gain)) else None


def _location_gains(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """The share of a constant's squared error that each row saves, or of its absolute error."""
    locations = output if loss.output_in_target_units else output.chunk(2, -1)[0]
    target = target.to(output).reshape(len(target), -1)
    locations = locations.reshape(len(output), *target.shape)
    power, centre = (1, target.median(0).values) if loss.resists_outliers else (2, target.mean(0))
    constant = (target - centre).abs() ** power
    saved = constant - ((target - locations).abs() ** power).mean(0)
    varies = constant.any(0)
    return (saved[:, varies] / constant[:, varies].mean(0)).mean(1)


def _constant_losses(
    loss: Loss, learned: Mapping[str, Tensor], start: Tensor, target: Tensor
) -> Tensor:
    """Each row's loss at the best constant output, as steps by the gradient's sign find it."""

    def losses(constant: Tensor) -> Tensor:
        return loss(constant.expand(len(target), *start.shape), target, **learned)

    # A constant for each position of a sequence or an image would memorise these few rows.
    shared = start.new_zeros(()) if start.ndim > 1 else torch.zeros_like(start)
    steps, last, best = torch.full_like(shared, 0.25), torch.zeros_like(shared), losses(start)
    for _ in range(_SEARCH_STEPS):
        with torch.enable_grad():
            found = losses(start + shared.requires_grad_())
            (gradient,) = torch.autograd.grad(found.sum(), shared)
        best = torch.where(found.sum() < best.sum(), found.detach(), best)
        steps *= torch.where(gradient * last < 0, 0.5, 1.2)
        shared, last = shared.detach() - steps * gradient.sign(), gradient
    return best
