"""Quantisation: moves weights onto the grid of a periodic prior (Wolinski et al., Section 5.5)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise._util.checks import count, number
from priorwise._util.patterns import assign
from priorwise.compression.pruning import keep_share, prune_weights
from priorwise.compression.report import Compressed, Reporter
from priorwise.compression.retraining import Retraining
from priorwise.compression.working_copy import ParameterState, WorkingCopy, require_scale
from priorwise.errors import ObjectiveError
from priorwise.models.replica import aliases
from priorwise.posterior import BasePosterior

_MOST_BITS = 16
_STEPS_TRIED = 48
_FINEST_STEP = 0.02  # of the step that would clip nothing


class _AnnealingStage(NamedTuple):
    """One round of fixing weights on the grid and retraining the others."""

    epoch_share: float
    fixed_share: float  # of the weights, nearest to the grid first
    strength: float  # of the cosine on the others, in nats


# A weight much wider than the step does not feel the cosine, so the prior alone cannot finish.
_STAGES = (
    _AnnealingStage(4, 0.0, 1.0),
    _AnnealingStage(4, 0.5, 3.0),
    _AnnealingStage(5, 0.8, 10.0),
    _AnnealingStage(5, 0.95, 30.0),
    _AnnealingStage(2, 1.0, 0.0),
)


@dataclass(frozen=True)
class _WeightGrid:
    """The allowed values: `step` times the signed integers of `bits` bits, or any integer."""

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
    """Returns an ordinary model whose weights are small integers times a step, and a report.

    Retraining adds -E_q[strength * cos(2 pi theta / step)] to the penalty, with one step for each
    parameter. Stage by stage, the strength rises and more weights are fixed on the grid.

    Args:
        bits: from 2 to 16. The integers run from `-2**(bits - 1)` to `2**(bits - 1) - 1`.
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
    count_kept = None if keep is None else keep_share(keep)

    work = WorkingCopy(
        posterior, own_weights=retraining.get("penalty") is not None or step is not None
    )
    training = Retraining(work, data, retraining)
    chosen = work.choose(names)
    given_steps = _given_steps(work, chosen, step, required=bits is None)
    reporter = Reporter(work, data, validation)
    if count_kept:
        require_scale(chosen.values(), "Leave out keep")
        prune_weights(chosen, count_kept, "snr", training)
    for name, state in chosen.items():
        work.grid_steps[name] = given_steps.get(name) or _best_step(state, bits or _MOST_BITS)
    for index, epochs in training.stages([stage.epoch_share for stage in _STAGES]):
        stage = _STAGES[index]
        for name, state in chosen.items():
            _fix_nearest(state, _WeightGrid(work.grid_steps[name], bits), stage.fixed_share)
        training.run(epochs, chosen, stage.strength)
    training.finish()

    method = "Pruned and quantised" if count_kept else "Quantised"
    if bits:
        method += f" to {bits} bits"
    return reporter.result(method, chosen, training.epochs_run)


def _given_steps(
    work: WorkingCopy, chosen: Mapping[str, ParameterState], step: Any, required: bool
) -> dict[str, float]:
    """The user's step for each parameter that has one, checked against the size of its weights."""
    if step is None:
        return {}
    patterns = step if isinstance(step, Mapping) else {"*": step}
    steps = assign(
        {pattern: number("step", value, above=0) for pattern, value in patterns.items()},
        {name: names for name, names in aliases(work.template).items() if name in chosen},
    )
    for name, state in chosen.items():
        if required and name not in steps:
            raise ObjectiveError(f"{name!r} has no step. Give it one, or give bits.")
        largest = float(state.mean.abs().max())
        if 0 < largest <= steps.get(name, 0.0) / 2:
            raise ObjectiveError(
                f"A step of {steps[name]:g} would round all of {name!r} to 0, as its largest "
                f"weight is {largest:.3g}. Give a smaller step, or only bits."
            )
        if required and largest / steps[name] >= 2 ** (_MOST_BITS - 1) - 1:
            raise ObjectiveError(
                f"A step of {steps[name]:g} would take over {_MOST_BITS} bits for {name!r}, whose "
                f"largest weight is {largest:.3g}. Give a larger step."
            )
    return steps


def _best_step(state: ParameterState, bits: int) -> float:
    """The step that minimises the sum of (rounding error / sd)**2: the cost, to second order."""
    mean, sigma = state.mean[~state.pruned], state.sigma[~state.pruned]
    precision = sigma.where(sigma > 0, sigma.max()) ** -2 if state.has_scale else 1.0
    widest = float(mean.abs().max()) / (2 ** (bits - 1) - 1) or state.site.spread
    steps = widest * torch.logspace(0, math.log10(_FINEST_STEP), _STEPS_TRIED, device="cpu")

    def cost(step: float) -> float:
        error = _WeightGrid(step, bits).nearest(mean) - mean
        return float((error.square() * precision).sum())

    return min(steps.tolist(), key=cost)


def _fix_nearest(state: ParameterState, grid: _WeightGrid, share: float) -> None:
    """Fixes this share of the weights on the grid, nearest first.

    Weights beyond the grid's ends are fixed at once, as the cosine would not bring them in.
    """
    nearest = grid.nearest(state.mean)
    would_vanish = state.essential(state.mean.abs()) & (nearest == 0)
    nearest = (grid.step * state.mean.sign()).where(would_vanish, nearest)
    distance = (nearest - state.mean).abs()
    mask = state.fixed | (distance > grid.step / 2)
    unpruned = distance.masked_fill(mask, 0.0)[~state.pruned]
    if wanted := round(share * len(unpruned)):
        mask = mask | (distance <= unpruned.kthvalue(wanted).values)
    state.fix(mask, nearest)
