"""Fits again when a network's default fit has collapsed to a constant, or much of the way.

A constant is often a local optimum: the penalty switches units off before they are of any use.
It is also the right answer for targets that are only noise. Training without a penalty, judged on
rows that it has not seen, tells the two apart.
"""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.engine.hooks.baseline import fixed_sample, gain_over_constant
from priorwise.engine.loop import Loop
from priorwise.engine.run import Data, Run, Standardisation
from priorwise.errors import DivergenceError
from priorwise.models.inspection.info import ModelInfo
from priorwise.posterior import BasePosterior

P = TypeVar("P", bound=BasePosterior)
_FEWEST_STEPS = 500  # a shorter fit may only be unfinished
_MOST_NUMBERS, _MOST_ROWS, _PARTS = 2**24, 8_192, 5  # one part in so many is held out
_FACTOR_RATIO, _MOST_RETRIES = 0.2, 4
_ENOUGH = 0.9  # of plain training's gain
_STRAINED = 2.5  # prior sds; a deep sigmoid network's weights need 4, and a ReLU network's under 2


def train_or_recover(loop: Loop[P], make_loop: Callable[[Run, Data], Loop[P]]) -> P:
    """The fit, or if it collapsed though there is something to learn, one with a lower factor.

    Callbacks and checkpoints belong to the first attempt alone.
    """
    run, rows = loop.job.run, loop.job.data
    (first,) = loop.run()
    is_suspect = first.record.beats_constant is False or _is_strained(loop.job.info)
    if not (is_suspect and _may_retry(loop, first)):
        return first
    width = sum(tensor.numel() for _, tensor in loop.job.info.batch.named())
    most = min(_MOST_ROWS, _MOST_NUMBERS * loop.job.info.batch.rows // width)
    sample = fixed_sample(loop.job, rows.training, most)
    steps, factor = loop.job.schedule.budget.steps, loop.job.objective.factor

    def gain(posterior: P) -> float:
        found = gain_over_constant(posterior.standardised().contents, sample)
        return found.mean if found and found.is_clear else 0.0

    best, most_gained = first, gain(first)
    with contextlib.suppress(DivergenceError):
        wanted = _ENOUGH * _plain_gain(run, sample, steps, make_loop)
        for _ in range(_MOST_RETRIES):
            if most_gained >= wanted:
                break
            factor = float(f"{factor * _FACTOR_RATIO:.2g}")
            (again,) = make_loop(_changed(run, factor=factor), rows).run()
            if again.record.ending != "completed":
                break
            # The sample was trained on, so only rows that the fit held out can show overfitting.
            if again.record.beats_constant is not False and (gained := gain(again)) > most_gained:
                best, most_gained = again, gained
    return best


def _is_strained(info: ModelInfo) -> bool:
    """Whether a signal gets through only at weights that the prior all but rules out."""
    sizes = [
        float(info.restored_weights[site.name].std()) / site.spread
        for site in info.sites
        if site.name in info.restored_weights and len(site.shape) > 1
    ]
    return bool(sizes) and statistics.median(sizes) > _STRAINED


def _may_retry(loop: Loop, posterior: BasePosterior) -> bool:
    """Whether the factor was ours to choose, and the fit had its chance."""
    job, options = loop.job, loop.job.run.options
    is_default = options.penalty is None and options.factor in (None, "auto")
    had_time = job.schedule.budget.steps >= _FEWEST_STEPS and posterior.record.ending == "completed"
    return is_default and had_time and job.info.depth > 1 and job.run.processes.size == 1


def _changed(run: Run, **changes: object) -> Run:
    options = dataclasses.replace(run.options, callbacks=(), **changes)  # type: ignore[arg-type]
    return dataclasses.replace(run, options=options, checkpoint=None)


def _plain_gain(
    run: Run, sample: list[Batch], steps: int, make_loop: Callable[[Run, Data], Loop[P]]
) -> float:
    """What unpenalised training gains over a constant on held-out rows, or 0 if nothing clear."""
    size = min(sample[0].rows, math.ceil(sum(batch.rows for batch in sample) / _PARTS))
    parts = [part for batch in sample for part in batch.split(size)]
    held = parts[::_PARTS]
    kept = [part for index, part in enumerate(parts) if index % _PARTS]
    if not kept:
        return 0.0
    plain = _changed(
        dataclasses.replace(run, standardisation=Standardisation(), shows_progress=False),
        family="dirac",
        factor=0,
        members=None,
        start=None,
        epochs=math.ceil(steps / len(kept)),
    )
    like = run.like
    (posterior,) = make_loop(plain, Data(_Batches(kept, like), _Batches(held, like))).run()
    gain = gain_over_constant(posterior.contents, held)
    is_learned = gain is not None and gain.is_clear and posterior.record.ending == "completed"
    return gain.mean if gain and is_learned else 0.0


class _Batches(DataSource):
    """Batches that have been read and checked. A row's weight is its mean over any members."""

    def __init__(self, batches: Sequence[Batch], like: Tensor) -> None:
        self.like = like
        self._batches = [
            b if b.weight is None else b._replace(weight=b.weight.view(b.rows, -1).mean(1))
            for b in batches
        ]

    @property
    def rows(self) -> int:
        return sum(batch.rows for batch in self._batches)

    def epoch(self, size: int) -> tuple[int, int]:
        return len(self._batches), self.rows

    def batches(self, size: int, shuffle: bool = False) -> Iterator[Batch]:
        order = torch.randperm if shuffle else torch.arange
        return (self._batches[i].map(Tensor.clone) for i in order(len(self._batches)).tolist())

    def check_targets(self, check: Callable[[Tensor], None]) -> None:
        return
