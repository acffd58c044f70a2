"""Compares a pilot's candidates, each of which is a factor with one trained copy for each fold."""

import math
from collections.abc import Sequence

from torch import Tensor

from priorwise.data.folds import HeldOut, isolation
from priorwise.data.sources import DataSource
from priorwise.engine.default_posterior.spread import Calibrator, Copies, Copy, Spread
from priorwise.engine.objective import LOSS_PREFIX, without_prefix
from priorwise.engine.snapshot import Snapshot

# The lead in nats by which smoothing must beat interpolation.
_LEAD_WITH_SIGNAL, _LEAD_WITHOUT_SIGNAL = 1.0, 25.0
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


def best_candidate(
    calibrator: Calibrator, candidates: Sequence[tuple[int, Copies]], held_out: HeldOut
) -> tuple[int, Spread]:
    """The first candidate, unless a later one has lower NLLs by more than their standard error."""
    found = [(index, *calibrator.spread(copies, held_out)) for index, copies in candidates]
    best = found[0]
    for other in found[1:]:
        gains = best[2] - other[2]
        if gains.mean() > gains.std(correction=0) / math.sqrt(len(gains)):
            best = other
    return best[:2]


def is_worth_interpolating(calibrator: Calibrator, data: DataSource) -> bool:
    """Whether rows lie so far apart that those held out show the errors far from the data, too.

    Denser rows cannot vouch for a gap, where only a smoothed network's covariance is wide enough.
    """
    return calibrator.suits_interpolants and isolation(data) > _SCATTERED


def smooth_or_exact(
    calibrator: Calibrator, smoothing: Copies, interpolating: Copies, held_out: HeldOut
) -> tuple[int, Spread] | None:
    """Whether the rows are noisy (0) or exact (1), with the spread, if the evidence is finite.

    Where smoothing finds not clearly more than a constant, the rows are either mere noise, or a function
    that is too rough for so few of them. Little tells the two apart, and nothing can be predicted
    in either. But a search for a rough function's optimum needs its values to be believed, so
    then smoothing needs a far greater lead.
    """
    if not (exact := calibrator.interpolant_spread(interpolating, held_out)):
        return None
    smooth, gain = calibrator.spread(smoothing, held_out), calibrator.gain(smoothing, held_out)
    lead = _total(exact[1] - smooth[1], held_out) / smooth[0].repetition
    has_signal = gain is None or gain.is_clear
    is_noisy = lead > (_LEAD_WITH_SIGNAL if has_signal else _LEAD_WITHOUT_SIGNAL)
    return (0, smooth[0]) if is_noisy else (1, exact[0])


def _total(nlls: Tensor, rows: HeldOut) -> float:
    """The sum of NLLs that were weighted relative to the rows' mean weight."""
    return float(nlls.sum() * rows.weight.mean())
