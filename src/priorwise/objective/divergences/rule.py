"""Adaptive quadrature in log space, one row per weight, which knows when an integral diverges.

A divergence's integrand can peak thousands of standard deviations from both densities, and be
far below float64's range there, so an expectation under the family cannot stand in for it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.objective.quadrature.rule import ORDER, lobatto, unresolved_mass

FAR = 1e200  # stands for an infinite end, whose gradient would be NaN
_LADDER = (1.7, 2.9, 4.5, 9.0, 18.0, 45.0, 120.0)  # in asinh of standard units
_OFF_CENTRE = 0.137  # weights start on the prior's cusp, where a moving edge would spoil slopes
_TOLERANCE = 1e-7  # for a panel's last Legendre terms; a smooth panel's error is far smaller
_MOST_ROUNDS = 24
_SPLIT_PER_ROUND = 4
_NEGLIGIBLE = 60.0  # in nats below a row's largest term
_TAIL_MARGIN = 10.0


class Rule(NamedTuple):
    """Nodes, their weights, and whether each row's integral converges.

    The `live` nodes are in increasing order. The others are padding, with no weight.
    """

    x: Tensor
    dx: Tensor
    live: Tensor
    converges: Tensor

    def integral(self, log_weight: Tensor, factor: Tensor | float = 1.0) -> Tensor:
        """Of exp(log_weight) * factor, both given at the nodes."""
        total = (self.dx * log_weight.exp() * factor).sum(1, keepdim=True)
        return total.where(self.converges, math.inf)

    def log_integral(self, log_weight: Tensor) -> Tensor:
        top = (log_weight + self.dx.log()).detach().amax(1, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
        total = (self.dx * (log_weight - top).clamp(max=300).exp()).sum(1, keepdim=True)
        result = (total.clamp(min=1e-300).log() + top).where(total > 0, -math.inf)
        return result.where(self.converges, math.inf)


def resolve(
    log_size: Callable[[Tensor], Tensor], centre: Tensor, scale: Tensor, cuts: Tensor
) -> Rule:
    """A rule for functions of the size exp(log_size), between the first two columns of `cuts`.

    The other columns are places where the function may be sharp. Panels are laid out in
    asinh((x - centre) / scale), where a power tail falls exponentially. Nodes move with the cuts,
    so gradients are right across kinks and jumps.
    """
    cuts = ((cuts - centre) / scale).asinh()
    low, high = cuts[:, :1], cuts[:, 1:2].maximum(cuts[:, :1])
    ladder = cuts.new_tensor([_OFF_CENTRE, *_LADDER, *(-step for step in _LADDER)])
    edges = torch.cat([cuts.clamp(-_LADDER[-1], _LADDER[-1]), ladder.expand(len(cuts), -1)], 1)
    edges = edges.clamp(low, high).sort(1).values

    def nodes(places: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A place is a panel's number and a fraction of it, so that it moves with both its ends.
        panel = places.long().clamp(max=edges.shape[1] - 2)
        ends = edges.gather(1, panel).lerp(edges.gather(1, panel + 1), places - panel)
        w, dw = (v.view(len(ends), -1) for v in lobatto(*_flat_pairs(ends)))
        return centre + scale * w.sinh(), dw, scale * w.cosh()

    with torch.no_grad():
        places = torch.arange(edges.shape[1]).to(edges).expand(len(edges), -1)
        for round_ in range(_MOST_ROUNDS):
            x, dw, stretch = nodes(places)
            height = log_size(x) + stretch.log()
            known = height.isfinite()  # the rest is overflow, or a node on a pole
            terms = (height + dw.log()).where(known, -math.inf)
            top, best = terms.max(1, keepdim=True)
            if round_ == 0:
                converges = _tails_fall(height, known & (dw > 0), top, low, high)
            shares = (terms - top).exp().nan_to_num(0.0)
            error = unresolved_mass(shares.view(len(x), -1, ORDER)) * converges
            if round_ == _MOST_ROUNDS - 1 or (error <= _TOLERANCE * shares.sum(1)[:, None]).all():
                break
            places = _quartered(places, error.topk(_SPLIT_PER_ROUND).indices)
        live = known & (height > top - _NEGLIGIBLE) & converges
        harmless = x.gather(1, best)
    if torch.is_grad_enabled():
        x, dw, stretch = nodes(places)
    # Panels that no row needs are dropped, and other idle nodes go where slopes are finite.
    needed = live.view(len(x), -1, ORDER).any(2).any(0)
    needed[0] |= ~needed.any()
    kept = needed.repeat_interleave(ORDER)
    x, dx = x.where(live, harmless), dw * stretch * live
    return Rule(x[:, kept], dx[:, kept], live[:, kept], converges)


def _flat_pairs(ends: Tensor) -> tuple[Tensor, Tensor]:
    return ends[:, :-1].flatten(), ends[:, 1:].flatten()


def _quartered(places: Tensor, panels: Tensor) -> Tensor:
    start, end = places.gather(1, panels), places.gather(1, panels + 1)
    inner = [start.lerp(end, share) for share in (0.25, 0.5, 0.75)]
    return torch.cat([places, *inner], 1).sort(1).values


def _tails_fall(height: Tensor, known: Tensor, top: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Whether, towards each infinite end, the last known heights are small and not rising."""
    falls = ~known.any(1, keepdim=True)
    sides = []
    for end, flip in ((low, True), (high, False)):
        own, seen = (height.flip(1), known.flip(1)) if flip else (height, known)
        last = (seen * torch.arange(own.shape[1], device=own.device)).argmax(1, keepdim=True)
        # Neighbouring panels share a node, so the comparison is with the one before that.
        outer, inner = own.gather(1, last), own.gather(1, (last - 2).clamp(min=0))
        sides.append((end.abs() < _LADDER[-1]) | ((outer < top - _TAIL_MARGIN) & ~(outer > inner)))
    return falls | (sides[0] & sides[1])
