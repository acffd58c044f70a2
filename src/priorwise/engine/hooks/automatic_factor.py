"""`factor="auto"`: steers the factor, during training, to where predictions are calibrated.

Too small a factor makes a network overconfident on rows that it has not seen, and too large a one
underconfident. Its NLL is least near the point between. So a rule sets the start, and held-out rows
say which way to go: the validation rows, or else some training rows, which count again in the
last part of the run. In that part the factor is fixed.
"""

import bisect
import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

import torch

from priorwise._util.randomness import forked_rng
from priorwise.engine.hooks.calibration import Calibration, calibration
from priorwise.engine.job import Job
from priorwise.engine.loop import Hook, Loop
from priorwise.engine.step import Step
from priorwise.engine.validation import scoring_batch_size
from priorwise.errors import warn

_FIRST, _LAST = 0.1, 0.6  # the share of the steps done at the first and the last check
_MOST_CHECKS, _STEPS_PER_CHECK, _FEWEST_CHECKS = 24, 100, 4
_WANTED_ROWS, _LARGEST_SHARE, _FEWEST_ROWS = 1_000, 0.2, 20
_ROWS_PER_CHECK, _OUTPUTS_PER_CHECK = 512, 2**21
_PRIOR_NATS = 2.0  # added to both sides, so that a few rows cannot make the ratio wild
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 0.35, 0.5  # of the log factor, per unit of the gap
_HARDEST = 2.0  # nats of entropy for a label
_ROWS_TO_FALL = 40  # in regression, twice as many rows let the factor fall by half
_BEST_EXCESS = 1.1  # in regression, the NLL is least when slightly overconfident
_LOWEST, _CAUTIOUS = 0.1, 4.0  # times the start; a few rows mostly miss the rare, costly mistakes
LAST_EPOCH_MARGIN = 3.0  # earlier epochs had not settled on the factor, nor seen every row


class FactorController:
    """A feedback controller on the logarithm of the factor, for `rows` that are held out.

    Attributes:
        checks: the steps after which `update` is to be given the calibration of a `share` of them.
    """

    def __init__(self, job: Job, rows: int, share: float) -> None:
        self._start = self.factor = job.objective.factor
        self._classifies, self._rows, self._share = job.objective.loss.predicts_labels, rows, share
        self._level, self._levels = 0.0, list[float]()  # logarithms, relative to the start
        self.checks = _checks(job)

    def update(self, found: Calibration, step: int) -> float:
        """The next factor. The last is an average, since it has to serve the rest of the run."""
        checks = self.checks
        if all(map(math.isfinite, found)):  # noise with heavy tails may have no variance
            if self._classifies:
                self._steer_classification(found)
            else:
                self._steer_regression(found, is_late=step >= checks[len(checks) // 2])
        recent = self._levels[-len(checks) // 4 :] if step == checks[-1] else self._levels[-1:]
        self.factor = float(f"{self._start * math.exp(sum(recent) / (len(recent) or 1)):.2g}")
        return self.factor

    def _steer_classification(self, found: Calibration) -> None:
        """Follows the gap either way. The fewer mistakes the rows can show, the more caution."""
        met, expected = found.met + _PRIOR_NATS, found.expected + _PRIOR_NATS
        doubt = _PRIOR_NATS * self._share / expected
        gap = math.log(met / expected) - doubt * (self._level - math.log(_CAUTIOUS))
        gap = max(-1.0, min(1.0, gap))
        # A hard task's ratio barely answers to the factor, and its overfitting is not undone later.
        hardness = min(_HARDEST, found.expected / found.targets)
        haste = (1 + hardness) ** 2 * math.sqrt(_MOST_CHECKS / len(self.checks))
        rise = min(1.0, _INTEGRAL_GAIN * gap * (haste if gap > 0 else 1))
        self._level = self._bounded(self._level + rise)
        self._levels.append(self._bounded(self._level + _PROPORTIONAL_GAIN * gap))

    def _steer_regression(self, found: Calibration, is_late: bool) -> None:
        """Changes the factor only if the gap exceeds its standard error, and lowers it only late.

        A learned noise is too wide while the fit is unfinished, whatever the factor, and one that
        collapses costs far more.
        """
        met, expected = max(found.met, 0) + _PRIOR_NATS, found.expected + _PRIOR_NATS
        excess, error = math.log(met / expected), math.sqrt(found.variance * self._share) / met
        gap = max(0.0, excess - math.log(_BEST_EXCESS) - error)
        if is_late and self._level <= 0:
            gap += min(0.0, excess + error)
        level = self._bounded(self._level + _PROPORTIONAL_GAIN * max(-1.0, min(1.0, gap)))
        self._level = max(level, min(0.0, math.log(_ROWS_TO_FALL / self._rows)))
        self._levels = [self._level]

    def _bounded(self, level: float) -> float:
        """The level, kept so that no posterior is hotter than Bayes."""
        return max(math.log(_LOWEST), min(-math.log(self._start), level))

    def state(self) -> list:
        """What a checkpoint holds."""
        return [self.factor, self._level, self._levels]

    def restore(self, state: Any) -> None:
        """The inverse of `state`."""
        self.factor, self._level, self._levels = state


def _checks(job: Job) -> list[int]:
    """None in a run that is too short to be steered."""
    steps = job.schedule.budget.steps
    count = min(_MOST_CHECKS, steps // _STEPS_PER_CHECK)
    shares = torch.linspace(_FIRST, _LAST, count, device="cpu")
    return (shares * steps).long().tolist() if count >= _FEWEST_CHECKS else []


class AutomaticFactor(Hook):
    """Steers the factor of a posterior whose family the user chose."""

    name = "automatic_factor"

    def __init__(self, job: Job) -> None:
        self._start, self._checks = job.objective.factor, _checks(job)
        data, validation = job.data.training, job.data.validation
        self._data, self._held_out, self._give_back = data, validation, None
        wanted = min(_WANTED_ROWS, int(_LARGEST_SHARE * data.rows))
        enough = validation is not None and validation.rows >= _FEWEST_ROWS
        if not enough and data.in_memory and wanted >= _FEWEST_ROWS and self._checks:
            self._data, self._held_out, self._give_back = data.holding_out(wanted)
        self._rows = self._held_out.rows if self._held_out else 0
        affordable = min(_ROWS_PER_CHECK, _OUTPUTS_PER_CHECK // job.info.output[0].numel())
        self._share = min(self._rows, affordable) / (self._rows or 1)  # of the rows, in one check
        self._controller = FactorController(job, self._rows, self._share)

    @classmethod
    def if_useful(cls, step: Step) -> Self | None:
        """The hook, if the factor is automatic and there are enough rows and steps to steer it."""
        job, objective = step.job, step.job.objective
        if not (objective.factor_is_automatic and job.schedule.can_steer_factor):
            return None
        is_weighted = job.info.batch.weight is not None  # held-out rows are then no fair sample
        if objective.particles or is_weighted or not objective.loss.can_be_calibrated:
            return None
        with forked_rng(job.run.seed, step.factors.device):  # alike for any number of ranks
            hook = cls(job)
        return hook if hook._checks and hook._rows >= _FEWEST_ROWS and hook._share > 0 else None

    def start(self, loop: Loop) -> None:
        loop.data, loop.best[0].margin = self._data, LAST_EPOCH_MARGIN
        if self._give_back:
            loop.counted_share = 1 - self._rows / self._data.rows

    @contextlib.contextmanager
    def running(self, loop: Loop) -> Iterator[None]:
        try:
            yield
        finally:
            if self._give_back and loop.best[0].ending in ("stopped", "interrupted"):
                warn(
                    f"The fit ended before it had trained on the {self._rows} rows that "
                    "factor='auto' holds out at first. Pass `validation`, or a number as `factor`."
                )
            self._release_rows(loop)  # for the evidence bound

    def next_step(self, count: int) -> float:
        index = bisect.bisect_right(self._checks, count)
        return self._checks[index] if index < len(self._checks) else math.inf

    def after_step(self, loop: Loop) -> None:
        step, rows = loop.step, math.ceil(self._share * self._rows)
        assert self._held_out is not None
        found = calibration(step, self._held_out.sample(rows, scoring_batch_size(step)))
        loop.factors[0] = self._controller.update(found, step.count)
        step.factors.fill_(loop.factors[0])
        if step.count == self._checks[-1]:
            self._release_rows(loop)

    def _release_rows(self, loop: Loop) -> None:
        if self._give_back:
            self._give_back()
            self._give_back, loop.counted_share = None, 1.0

    def fingerprint(self) -> dict[str, Any]:
        return {"factor": ["auto", self._start]}

    def state(self) -> list:
        return self._controller.state()

    def restore(self, loop: Loop, state: Any) -> None:
        self._controller.restore(state)
        loop.factors[0] = self._controller.factor
        if loop.step.count >= self._checks[-1]:
            self._release_rows(loop)
