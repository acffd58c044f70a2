"""Moves weights onto the grid of the cosine prior (Wolinski et al., Section 5.5)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise._util.checks import count, number
from priorwise._util.patterns import assign
from priorwise.compression.draft import Draft, Weights, require_spread
from priorwise.compression.pruning import prune_weights, share
from priorwise.compression.report import Compressed, Reporter
from priorwise.compression.retraining import Retraining
from priorwise.errors import ObjectiveError
from priorwise.models.replica import aliases
from priorwise.posterior import BasePosterior

_MOST_BITS = 16
_STEPS_TRIED, _FINEST_SHARE = 48, 0.02  # of the step that would clip nothing


class _Stage(NamedTuple):
    epochs: float  # as a share
    held: float  # the share of the weights, nearest first, that is on the grid for good
    strength: float  # of the cosine on the others, in nats


# A weight far wider than the step does not feel the cosine, so the prior alone cannot finish.
_STAGES = (
    _Stage(4, 0.0, 1.0),
    _Stage(4, 0.5, 3.0),
    _Stage(5, 0.8, 10.0),
    _Stage(5, 0.95, 30.0),
    _Stage(2, 1.0, 0.0),
)


@dataclass(frozen=True)
class _Grid:
    """`step` times the signed integers of `bits` bits, or times any integer."""

    step: float
    bits: int | None

    def nearest(self, values: Tensor) -> Tensor:
        codes = (values / self.step).round()
        if self.bits:
            codes = codes.clamp(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1)
        return codes * self.step


@torch.inference_mode(False)
def quantize(
    posterior: BasePosterior,
    bits: int | None = None,
    data: Any = None,
    *,
    step: float | Mapping[str, float] | None = None,
    keep: float | None = None,
    names: str | Sequence[str] | None = None,
    validation: Any = None,
    **retraining: Any,
) -> Compressed:
    """A plain model whose weights are small integers times one step per parameter, and a report.

    Args:
        bits: from 2 to 16. The integers run from -2**(bits - 1) to 2**(bits - 1) - 1.
        data: training data. With them, it retrains under the periodic prior; without, it rounds.
        step: the grid's spacing, or a dict of them by name pattern. By default each parameter
            gets the one that moves its weights by the fewest standard deviations.
        keep: first prunes by signal-to-noise ratio to this share, with as many epochs again.
        names, validation, retraining: as for `prune`.
    """
    if bits is None and step is None:
        raise ObjectiveError("Give bits, such as 4, or the grid's step.")
    if bits is not None and count("bits", bits, least=2) > _MOST_BITS:
        raise ObjectiveError(
            f"bits must be {_MOST_BITS} or fewer, not {bits}. Keep floats instead."
        )
    kept = None if keep is None else share(keep)
    draft = Draft(posterior)
    training, chosen = Retraining(draft, data, retraining), draft.choose(names)
    steps = _given_steps(draft, chosen, step, needed=bits is None)
    reporter = Reporter(draft, data, validation)
    if kept:
        require_spread(chosen.values(), "Leave out keep")
        prune_weights(chosen, lambda scores: round(kept * len(scores)), "snr", training)
    grids = {
        name: _Grid(steps.get(name) or _best_step(own, bits or _MOST_BITS), bits)
        for name, own in chosen.items()
    }
    draft.steps = {name: grid.step for name, grid in grids.items()}
    for index, epochs in training.stages([stage.epochs for stage in _STAGES]):
        for name, own in chosen.items():
            _hold_nearest(own, grids[name], _STAGES[index].held)
        training.run(epochs, chosen, _STAGES[index].strength)
    training.finish()
    method = f"{'Pruned and quantised' if kept else 'Quantised'}{f' to {bits} bits' * bool(bits)}"
    return reporter.result(method, chosen, training.spent)


def _given_steps(
    draft: Draft, chosen: Mapping[str, Weights], step: Any, needed: bool
) -> dict[str, float]:
    patterns = step if isinstance(step, Mapping) else {} if step is None else {"*": step}
    given = {pattern: number("step", own, above=0) for pattern, own in patterns.items()}
    steps = assign(
        given, {name: own for name, own in aliases(draft.skeleton).items() if name in chosen}
    )
    for name, own in chosen.items():
        if needed and name not in steps:
            raise ObjectiveError(f"{name!r} has no step. Give it one, or give bits.")
        largest = float(own.mean.abs().max())
        if 0 < largest <= steps.get(name, 0.0) / 2:
            raise ObjectiveError(
                f"A step of {steps[name]:g} would round all of {name!r} to 0, as its largest "
                f"weight is {largest:.3g}. Give a smaller step, or only bits."
            )
        if needed and largest / steps[name] >= 2 ** (_MOST_BITS - 1) - 1:
            raise ObjectiveError(
                f"A step of {steps[name]:g} would take over {_MOST_BITS} bits for {name!r}, whose "
                f"largest weight is {largest:.3g}. Give a larger step."
            )
    return steps


def _best_step(weights: Weights, bits: int) -> float:
    """To second order, moving a weight costs the square of the distance in its own sds."""
    mean, sigma = weights.mean[~weights.removed], weights.sigma[~weights.removed]
    precision = sigma.where(sigma > 0, sigma.max()) ** -2 if weights.has_spread else 1.0
    widest = float(mean.abs().max()) / (2 ** (bits - 1) - 1) or weights.site.spread
    steps = widest * torch.logspace(0, math.log10(_FINEST_SHARE), _STEPS_TRIED)

    def cost(step: float) -> float:
        return float(((_Grid(step, bits).nearest(mean) - mean).square() * precision).sum())

    return min(steps.tolist(), key=cost)


def _hold_nearest(weights: Weights, grid: _Grid, held: float) -> None:
    """Weights beyond the grid's ends are held at once, as the cosine would not bring them in."""
    nearest = grid.nearest(weights.mean)
    lost = weights.vital(weights.mean.abs()) & (nearest == 0)
    nearest = (grid.step * weights.mean.sign()).where(lost, nearest)
    distance = (nearest - weights.mean).abs()
    which = weights.held | (distance > grid.step / 2)
    live = distance.masked_fill(which, 0.0)[~weights.removed]
    if wanted := round(held * len(live)):
        which = which | (distance <= live.kthvalue(wanted).values)
    weights.hold(which, nearest)
