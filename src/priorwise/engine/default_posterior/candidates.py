"""Compares a pilot's candidates, each of which is a factor with one trained copy for each fold."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from priorwise.data.folds import HeldOut, isolation
from priorwise.data.sources import DataSource
from priorwise.engine.default_posterior.spread import Calibrator, Copies, Copy, Spread
from priorwise.engine.objective import LOSS_PREFIX, without_prefix
from priorwise.engine.snapshot import Snapshot

# The lead in nats by which smoothing must beat interpolation.
_LEAD, _LEAD_IF_ROUGH = 1.0, 25.0
INTERPOLATING = 1e-6  # the factor of the candidate that passes through the rows
_SCATTERED = 0.3  # as for 50 random rows in a square, or 10 along a line


def copies_of(snapshot: Snapshot, members: Sequence[int], data: DataSource) -> Copies:
    """These members, one for each fold."""
    each, loss_params = [], {}
    for member in reversed(members):
        blocks = (q.member(member) for q in snapshot.blocks)
        means = {name: mu for q in blocks for name, mu in q.split(q.mu).items()}
        loss_params = {n: means.pop(n) for n in [*means] if n.startswith(LOSS_PREFIX)}
        buffers = snapshot.buffers[member % len(snapshot.buffers)]
        each.append(Copy(means | dict(buffers), data, member))
    return Copies(each[::-1], without_prefix(loss_params))


class Choice(NamedTuple):
    """One of the candidates, by its place among them, with its spread."""

    place: int
    spread: Spread


def best_candidate(
    calibrator: Calibrator, candidates: Mapping[int, Copies], held_out: HeldOut
) -> Choice:
    """The first candidate, unless a later one has lower NLLs by more than their standard error."""
    best, least = None, None
    for place, copies in candidates.items():
        spread, nlls = calibrator.spread(copies, held_out)
        if least is None or (least - nlls).mean() > _standard_error(least - nlls):
            best, least = Choice(place, spread), nlls
    assert best is not None
    return best


def is_worth_interpolating(calibrator: Calibrator, data: DataSource) -> bool:
    """Whether the rows lie far apart, so that a held-out row is as unfamiliar as any new one.

    Among denser rows there may be a gap, of which those held out show nothing. Only a smoothed
    network's covariance is wide enough there.
    """
    return calibrator.suits_interpolants and _SCATTERED < isolation(data) < math.inf


def smooth_or_exact(
    calibrator: Calibrator, smoothing: Copies, interpolating: Copies, held_out: HeldOut
) -> Choice | None:
    """The better of the first candidate and the second, unless the second's evidence fails.

    Where smoothing does not clearly beat a constant, the rows are either mere noise, or a function
    that is too rough for so few of them. Neither can be predicted, so held-out rows hardly tell
    them apart, but a search for the function's optimum needs its values to be believed. Noise is
    symmetric. So if such targets are skewed, smoothing needs a far greater lead.
    """
    if not (found := calibrator.interpolant_spread(interpolating, held_out)):
        return None
    (exact, exact_nlls), (smooth, nlls) = found, calibrator.spread(smoothing, held_out)
    lead = float((exact_nlls - nlls).sum() * held_out.weight.mean()) / smooth.repetition
    gain = calibrator.gain(smoothing, held_out)
    may_be_rough = gain is not None and not gain.is_clear and _is_skewed(held_out.target)
    is_noisy = lead > (_LEAD_IF_ROUGH if may_be_rough else _LEAD)
    return Choice(0, smooth) if is_noisy else Choice(1, exact)


def _standard_error(values: Tensor) -> Tensor:
    return values.std(correction=0) / math.sqrt(len(values))


def _is_skewed(target: Tensor) -> bool:
    """Whether the columns' skewness exceeds its standard error for normal values."""
    rows, values = len(target), target.reshape(len(target), -1).cpu().double()
    scores = (values - values.mean(0)) / values.std(0, correction=0)
    variance = 6 * (rows - 2) / ((rows + 1) * (rows + 3))
    return bool(scores.pow(3).mean(0).square().nanmean() > variance)
