"""`factor="auto"`: steers the factor, during training, to where predictions are calibrated.

Too small a factor makes a network overconfident on rows that it has not seen, and too large a one
underconfident. Its NLL is least near the point between. So a rule sets the start, and held-out rows
say which way to go: the validation rows, or else some training rows, which count again in the
last part of the run. In that part the factor is fixed.
"""

import math
from typing import Any

import torch
from torch import Tensor

from priorwise.data.sources import DataSource
from priorwise.engine.factor.calibration import Surprise, surprise
from priorwise.engine.recipe import Recipe
from priorwise.engine.step import Step
from priorwise.engine.validation import scoring_batch_size

_FIRST, _LAST = 0.1, 0.6  # the share of the steps done at the first and the last look
_MOST_LOOKS, _STEPS_PER_LOOK, _FEWEST_LOOKS = 24, 100, 4
_WANTED_ROWS, _LARGEST_SHARE, _FEWEST_ROWS = 1_000, 0.2, 20
_ROWS_PER_LOOK, _OUTPUTS_PER_LOOK = 512, 2**21
_PRIOR_NATS = 2.0  # added to both sides, so that a few rows cannot make the ratio wild
_GAIN, _KICK = 0.35, 0.5  # of the log factor, per unit of error: what it keeps, and what it drops
_HARDEST = 2.0  # nats of entropy for a label
_ROWS_TO_FALL = 40  # for quantities, twice as many rows let the factor fall by half
_BEST_EXCESS = 1.1  # for quantities, the NLL is least when slightly overconfident
_LOWEST, _CAUTIOUS = 0.1, 4.0  # times the start; a few rows mostly miss the rare, costly mistakes


class Tuner:
    """`data` is what to train on. Without enough rows or steps, `is_useful` is False."""

    def __init__(
        self,
        data: DataSource,
        validation: DataSource | None,
        output: Tensor,
        recipe: Recipe,
        start: float,
    ) -> None:
        self.factor, self._start = start, start
        self._output, self._labels = output, recipe.labels
        self._level, self._levels = 0.0, list[float]()  # logarithms, relative to the start
        looks = min(_MOST_LOOKS, recipe.steps // _STEPS_PER_LOOK)
        self._looks = (torch.linspace(_FIRST, _LAST, looks) * recipe.steps).long().tolist()
        self.data, self._held_out, self._release = data, validation, None
        wanted = min(_WANTED_ROWS, int(_LARGEST_SHARE * data.rows))
        enough = validation is not None and validation.rows >= _FEWEST_ROWS
        if not enough and data.in_memory and wanted >= _FEWEST_ROWS and looks >= _FEWEST_LOOKS:
            self.data, self._held_out, self._release = data.holding_out(wanted)
        self._rows = rows = self._held_out.rows if self._held_out else 0
        self._share = min(rows, _ROWS_PER_LOOK, _OUTPUTS_PER_LOOK // output[0].numel()) / (
            rows or 1
        )
        self.is_useful = looks >= _FEWEST_LOOKS and rows >= _FEWEST_ROWS and self._share > 0

    def after_step(self, step: Step) -> None:
        if step.count not in self._looks:
            return
        assert self._held_out is not None
        sample = self._held_out.sample(
            math.ceil(self._share * self._rows), scoring_batch_size(step)
        )
        total = surprise(step, sample, self._output)
        if all(map(math.isfinite, total)):  # noise with heavy tails may have no variance
            if self._labels:
                self._follow(total)
            else:
                self._ratchet(total, late=step.count >= self._looks[len(self._looks) // 2])
        recent = self._levels[-1:]
        if step.count == self._looks[-1]:
            recent = self._levels[-len(self._looks) // 4 :]
            self.release()
        self.factor = float(f"{self._start * math.exp(sum(recent) / (len(recent) or 1)):.2g}")
        step.factors.fill_(self.factor)

    def _follow(self, found: Surprise) -> None:
        """Either way. The fewer mistakes the rows can show, the more caution decides."""
        met, expected = found.met + _PRIOR_NATS, found.expected + _PRIOR_NATS
        doubt = _PRIOR_NATS * self._share / expected
        error = math.log(met / expected) - doubt * (self._level - math.log(_CAUTIOUS))
        error = max(-1.0, min(1.0, error))
        # A hard task's ratio barely answers to the factor, and its overfitting is not undone later.
        hardness = min(_HARDEST, found.expected / found.targets)
        haste = (1 + hardness) ** 2 * math.sqrt(_MOST_LOOKS / len(self._looks))
        rise = min(1.0, _GAIN * error * (haste if error > 0 else 1))
        self._level = self._bounded(self._level + rise)
        self._levels.append(self._bounded(self._level + _KICK * error))

    def _ratchet(self, found: Surprise, late: bool) -> None:
        """Only beyond the rows' luck, and more readily up than down. A learned noise is too wide
        while the fit is unfinished, whatever the factor, and one that collapses costs far more."""
        met, expected = max(found.met, 0) + _PRIOR_NATS, found.expected + _PRIOR_NATS
        excess, luck = math.log(met / expected), math.sqrt(found.variance * self._share) / met
        error = max(0.0, excess - math.log(_BEST_EXCESS) - luck)
        if late and self._level <= 0:
            error += min(0.0, excess + luck)
        level = self._bounded(self._level + _KICK * max(-1.0, min(1.0, error)))
        self._level = max(level, min(0.0, math.log(_ROWS_TO_FALL / self._rows)))
        self._levels = [self._level]

    def _bounded(self, level: float) -> float:
        """No posterior is hotter than Bayes."""
        return max(math.log(_LOWEST), min(-math.log(self._start), level))

    def release(self) -> None:
        """Lets the held-out rows count."""
        if self._release:
            self._release()
            self._release = None

    @property
    def rows_left_out(self) -> int:
        """Of the training data, at present."""
        return self._rows if self._release else 0

    def state(self) -> list:
        return [self.factor, self._level, self._levels]

    def restore(self, state: Any, step: Step) -> None:
        self.factor, self._level, self._levels = state
        if step.count >= self._looks[-1]:
            self.release()
