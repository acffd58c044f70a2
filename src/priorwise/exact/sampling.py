"""Tunes many chains together, and runs them until they agree or the budget is spent.

Many chains show within a few transitions what one would take hundreds to: the step that is
accepted, the shape of the distribution, and whether it has been reached.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from priorwise.exact.energy import Energy
from priorwise.exact.hmc import Chains, Jumps, hamiltonian_move, steps_to_turn
from priorwise.exact.modes import Mode
from priorwise.exact.whitening import Whitening, from_draws, misfit
from priorwise.posterior.diagnostics import effective_size, split_rhat

BUDGET = 2e10  # in the nanoseconds of `Energy.cost`
_OVERHEAD = 1e5  # the sampler's own, for each evaluation
_FEWEST_EVALUATIONS = 1_500
_DRAWS, _FEWEST_DRAWS, _MOST_NUMBERS = 4_096, 1_024, 2**23
_CHEAP_SHARE = 0.15  # of the budget, for more than the fewest draws
_EFFECTIVE_SHARE, _RHAT, _DIVERGENT_SHARE = 0.4, 1.014, 0.002  # at which it stops
_FIRST_WINDOW, _WINDOW_GROWTH, _WARM_UP_SHARE = 10, 1.5, 0.3
_MOST_FIRST_STEPS, _MOST_STEPS = 12, 256
# Raised in turn while transitions diverge. The first is for a spike, whose errors no step removes.
_ACCEPTANCES = (0.45, 0.8, 0.9, 0.96, 0.99)
_USEFUL_JUMPS = 0.1  # the share that is accepted


class Target(Protocol):
    """A distribution in coordinates that draws of it may improve."""

    @property
    def energy(self) -> Energy: ...

    def reparameterised(self, points: Tensor) -> tuple[Self, Tensor] | None:
        """The same in clearly better coordinates, and these draws in them, if there are any."""


class Draws(NamedTuple):
    """Draws as (chain, draw, coordinate) in the coordinates of `target`, with their energies.

    `divergent` is the share of transitions that diverged.
    """

    target: Target
    points: Tensor
    values: Tensor
    whitening: Whitening
    divergent: float


class _Window(NamedTuple):
    """The states after some transitions, as (chain, draw, ...)."""

    divergent: float
    points: Tensor
    values: Tensor
    gradients: Tensor


def is_affordable(energy: Energy) -> bool:
    """Whether the shortest useful run takes minutes at most."""
    return _FEWEST_EVALUATIONS * energy.cost <= 10 * BUDGET


def sample(
    target: Target, modes: Sequence[Mode], least: int, report: Callable[[float], None]
) -> Draws:
    """At least so many draws. `report` is told the share of the budget that has been spent."""
    sampler = _Sampler(target, modes, report)
    sampler.warm_up()
    chains, size = sampler.chains.points.shape
    cheap = min(_DRAWS, _MOST_NUMBERS // size, int(_CHEAP_SHARE * chains / sampler.price))
    length = math.ceil(max(_FEWEST_DRAWS, cheap, least) / chains)
    thinning, kept = 1, None
    while True:
        before = sampler.spent
        new = sampler.run(length, thinning)
        price, kept = sampler.spent - before, new if kept is None else _joined(kept, new)
        shortfall = _shortfall(kept.points, _EFFECTIVE_SHARE * chains * length)
        allowed = _DIVERGENT_SHARE if sampler.caution else 4 * _DIVERGENT_SHARE
        diverges = kept.divergent > allowed and sampler.can_be_more_careful
        if not (shortfall > 1 or diverges) or sampler.spent + price > 1:
            return Draws(
                sampler.target, kept.points, kept.values, sampler.whitening, kept.divergent
            )
        if diverges or (shortfall > 4 and kept is new):  # these draws were only more warm-up
            sampler.caution += diverges
            sampler.adapt(kept)
            sampler.run(_FIRST_WINDOW, tunes=True)
            can_double = shortfall > 4 and sampler.spent + 2 * price < 1
            thinning, kept = thinning * (1 + can_double), None
        elif kept.points.shape[1] >= 2 * length and sampler.spent + 2 * price < 1:
            thinning *= 2
            kept = _Window(kept.divergent, *(each[:, 1::2] for each in kept[1:]))


def _joined(first: _Window, second: _Window) -> _Window:
    tensors = (torch.cat(pair, 1) for pair in zip(first[1:], second[1:], strict=True))
    return _Window((first.divergent + second.divergent) / 2, *tensors)


def _shortfall(points: Tensor, wanted: float) -> float:
    """How many times as long the chains should be, to judge both location and spread."""
    both = torch.cat([points, (points - points.mean((0, 1))).abs()], -1)
    # Of many coordinates, the worst is mostly the unluckiest.
    rank = 1 + both.shape[-1] // 200
    effective = float(effective_size(both).kthvalue(rank).values)
    rhat = -float(split_rhat(both).neg().kthvalue(rank).values)
    return max(wanted / max(effective, 1.0), (rhat - 1) / (_RHAT - 1))


class _Sampler:
    """The chains and their tuning. `spent` is a share of the budget."""

    def __init__(
        self, target: Target, modes: Sequence[Mode], report: Callable[[float], None]
    ) -> None:
        self.target, self._modes, self._report = target, [*modes], report
        self.whitening, self.spent = modes[0].whitening, 0.0
        self.caution = int(modes[0].is_regular)
        self.chains = _started(target.energy, modes)
        self._step, self._turning_time = target.energy.size**-0.25, math.pi
        self._most_steps = _MOST_FIRST_STEPS  # long paths are wasted until the whitening is right
        self._jumps: Jumps | None = self._new_jumps()

    @property
    def can_be_more_careful(self) -> bool:
        return self.caution + 1 < len(_ACCEPTANCES)

    def warm_up(self) -> None:
        """Windows that grow, until one shows nothing to improve."""
        length = _FIRST_WINDOW
        self.adapt(self.run(length, tunes=True))
        while self.spent < _WARM_UP_SHARE:
            length = round(length * _WINDOW_GROWTH)
            if not self.adapt(self.run(length, tunes=True)) or length > 200:
                break
        self.run(_FIRST_WINDOW, tunes=True)

    def run(self, length: int, thinning: int = 1, tunes: bool = False) -> _Window:
        """Keeps `length` states, one of every `thinning`. If it `tunes`, the step adapts."""
        energy, states = self.target.energy, []
        diverged, jumped = (torch.zeros_like(self.chains.values) for _ in range(2))
        for index in range(length * thinning):
            # Times that vary cannot resonate, and steps that vary get out of narrow places.
            time = (0.25 + 0.5 * float(torch.rand((), device="cpu"))) * self._turning_time
            steps = max(1, min(self._most_steps, round(time / self._step)))
            step = self._step * (1.15 - torch.rand_like(diverged) ** 3)
            move = hamiltonian_move(energy, self.whitening, self.chains, step[:, None], steps)
            self.chains, diverged = move.chains, diverged + move.diverged
            if tunes:
                gap = float(move.acceptance.mean()) - _ACCEPTANCES[self.caution]
                gain = 0.3 / (1 - _ACCEPTANCES[self.caution]) * (1 - 0.6 * index / length)
                self._step *= math.exp(max(-1.5, gain * gap))
            if self._jumps:
                move = self._jumps(energy, self.chains)
                self.chains, jumped = move.chains, jumped + move.acceptance
            self._spend(steps + bool(self._jumps))
            if (index + 1) % thinning == 0:
                states.append(self.chains)
        if tunes and len(self._modes) < 2 and jumped.mean() < _USEFUL_JUMPS * length:
            self._jumps = None
        stacked = (torch.stack(each, 1) for each in zip(*states, strict=True))
        return _Window(float(diverged.mean()) / (length * thinning), *stacked)

    @property
    def price(self) -> float:
        """The share of the budget that a typical transition takes."""
        return (1 + self._turning_time / self._step / 2) * self._evaluation_price

    @property
    def _evaluation_price(self) -> float:
        return min((self.target.energy.cost + _OVERHEAD) / BUDGET, 1 / _FEWEST_EVALUATIONS)

    def _spend(self, evaluations: int) -> None:
        self.spent += evaluations * self._evaluation_price
        self._report(min(1.0, self.spent))

    def adapt(self, window: _Window) -> bool:
        """Learns from a window's later states. Returns whether much was left to learn."""
        length, size = window.points.shape[1:]
        drift = window.values[:, length // 2].median() - window.values[:, -1].median()
        is_unsettled = bool(drift.abs() > 1 + math.sqrt(size) / 2)
        # A chain that never moved is stuck where it began, so it takes another's place.
        moved = (window.points[:, length // 2] != window.points[:, -1]).any(1)
        if not moved.any():
            return True
        donors = torch.multinomial(moved.float(), len(moved), replacement=True)
        order = torch.arange(len(moved), device=moved.device).where(moved, donors)
        later = slice(length // 3, None, 1 + length // 48)
        points, gradients = window.points[order, later], window.gradients[order, later]
        last, known = self.chains.points[order], [self.whitening]
        if found := self.target.reparameterised(torch.cat([points.flatten(0, 1), last])):
            self.target, self._modes, known = found[0], [], []
            flat, last = found[1].tensor_split([-len(last)])
            points, gradients = flat.view_as(points), self.target.energy(flat)[1].view_as(points)
            self._spend(points.shape[1])
        self.whitening, gain = _best_whitening(points, gradients, known)
        self.chains, self._jumps = Chains.at(self.target.energy, last), self._new_jumps()
        if gain > 2:
            self._step = size**-0.25
            self.run(_FIRST_WINDOW // 2, tunes=True)
        step = torch.full_like(self.chains.values, self._step)[:, None]
        most = self._most_steps = min(_MOST_STEPS, 2 * self._most_steps)
        steps = steps_to_turn(self.target.energy, self.whitening, self.chains, step, 2 * most)
        self._turning_time = max(2.5, (steps - 0.5) * self._step)
        self._spend(steps)
        return is_unsettled or gain > 1.15

    def _new_jumps(self) -> Jumps:
        if len(self._modes) < 2:
            return Jumps([self.whitening], [0.0])
        components = [self.whitening, *(mode.whitening for mode in self._modes)]
        return Jumps(components, [mode.log_mass for mode in (self._modes[0], *self._modes)])


def _best_whitening(
    points: Tensor, gradients: Tensor, known: list[Whitening]
) -> tuple[Whitening, float]:
    """The kind that other chains than it was fitted to find whitest, and its gain on the known."""
    fitted = [each[::2].flatten(0, 1) for each in (points, gradients)]
    held = [each[1::2].flatten(0, 1) for each in (points, gradients)]
    scores = [1 + misfit(each, *held) for each in (*known, *from_draws(*fitted))]
    best = scores.index(min(scores))
    if best < len(known):
        return known[best].at(points.mean((0, 1))), 1.0
    # Twice the draws may afford one more kind, which was not tried.
    chosen = from_draws(points.flatten(0, 1), gradients.flatten(0, 1))[best - len(known)]
    return chosen, scores[0] / scores[best] if known else math.inf


def _started(energy: Energy, modes: Sequence[Mode]) -> Chains:
    """Chains at draws around the peaks, pulled in where the energy rises faster than expected."""
    like, count = modes[0].whitening.centre, energy.chains
    turns = torch.arange(count, device=like.device)
    # Every peak gets some, so that chains which cannot cross will disagree.
    which = (turns % (2 * len(modes))).where(turns % (2 * len(modes)) < len(modes), 0)
    z = modes[0].whitening.noise(count)
    limit = like.new_tensor([mode.value for mode in modes])[which] + z.square().sum(1) + 10
    for _ in range(40):
        each = torch.stack([mode.whitening.points(z) for mode in modes])
        chains = Chains.at(energy, each[which, turns])
        is_far = chains.values > limit
        if not is_far.any():
            break
        z = z.where(~is_far[:, None], 0.6 * z)
    return chains
