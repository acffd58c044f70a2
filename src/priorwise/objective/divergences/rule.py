"""Adaptive quadrature in log space, one row per weight, which knows when an integral diverges.

A divergence's integrand can peak thousands of standard deviations from both densities, and be
far below float64's range there, so an expectation under the family cannot stand in for it. The
two share the rule on one panel and its error test, in `quadrature/rule.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.quadrature.rule import ORDER, TOLERANCE, lobatto, unresolved_mass

FAR = 1e200  # stands for an infinite end, whose gradient would be NaN
_LADDER = (1.7, 2.9, 4.5, 9.0, 18.0, 45.0, 120.0)  # in asinh of standard units
_OFF_CENTRE = 0.137  # weights start on the prior's cusp, where a moving edge would spoil slopes
_MOST_SPLITS = 23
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

    def nodes(spans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # A span's ends are a first panel's number plus a fraction, so they move with its edges.
        places = spans.flatten(1)
        panel = places.long().clamp(max=edges.shape[1] - 2)
        ends = edges.gather(1, panel).lerp(edges.gather(1, panel + 1), places - panel)
        w, dw = (part.view(len(ends), -1) for part in lobatto(*ends.view(-1, 2).unbind(1)))
        return centre + scale * w.sinh(), dw, scale * w.cosh()

    def sampled(spans: Tensor) -> _Panels:
        x, dw, stretch = nodes(spans)
        # What is not finite is overflow, or a node on a pole.
        height = stretch.log_().add_(log_size(x)).nan_to_num_(-math.inf, -math.inf, -math.inf)
        parts = x, height, dw.log_().add_(height)
        return _Panels(spans, *(part.view(len(x), -1, ORDER) for part in parts))

    with torch.no_grad():
        first = torch.arange(edges.shape[1]).to(edges).unfold(0, 2, 1)
        panels = sampled(first.expand(len(edges), -1, -1))
        converges = _tails_fall(panels, low, high)
        panels = _refined(panels, sampled, converges)
        top, best = panels.terms.flatten(1).max(1, keepdim=True)
        harmless = panels.x.flatten(1).gather(1, best)
        live = panels.height > (top - _NEGLIGIBLE).where(converges, math.inf)[:, :, None]
        needed = live.any(2).any(0)
        needed[0] |= ~needed.any()
    # Panels that no row needs are dropped, and other idle nodes go where slopes are finite.
    x, dw, stretch = nodes(panels.spans[:, needed])
    live = live[:, needed].flatten(1)
    return Rule(x.where(live, harmless), dw * stretch * live, live, converges)


class _Panels(NamedTuple):
    """By row and panel: its two ends, and at its nodes x, the log-integrand and the log-mass."""

    spans: Tensor
    x: Tensor
    height: Tensor
    terms: Tensor

    def pick(self, chosen: Tensor) -> "_Panels":
        rows = torch.arange(len(chosen), device=chosen.device)[:, None]
        return _Panels(*(part[rows, chosen] for part in self))


def _refined(panels: _Panels, sampled: Callable[[Tensor], _Panels], converges: Tensor) -> _Panels:
    """Quarters each row's worst panels until every row is resolved. They come back in order."""
    first = panels
    for _ in range(_MOST_SPLITS):
        top = panels.terms.amax((1, 2), keepdim=True)
        shares = (panels.terms - top).exp_().nan_to_num_(0.0)
        error = unresolved_mass(shares) * converges
        if (error <= TOLERANCE * shares.sum((1, 2))[:, None]).all():
            break
        worst, rest = error.argsort(1, descending=True).tensor_split([_SPLIT_PER_ROUND], 1)
        start, end = panels.pick(worst).spans.split(1, 2)
        quarters = start.lerp(end, torch.linspace(0, 1, 5).to(end)).unfold(2, 2, 1).flatten(1, 2)
        pairs = zip(panels.pick(rest), sampled(quarters), strict=True)
        panels = _Panels(*(torch.cat(pair, 1) for pair in pairs))
    return panels if panels is first else panels.pick(panels.spans.sum(2).argsort(1))


def _tails_fall(panels: _Panels, low: Tensor, high: Tensor) -> Tensor:
    """Whether, towards each infinite end, the last known heights are small and not rising."""
    height, terms = panels.height.flatten(1), panels.terms.flatten(1)
    top, seen, last = terms.amax(1, keepdim=True), (terms > -math.inf).byte(), terms.shape[1] - 1
    lowest, highest = seen.argmax(1, keepdim=True), last - seen.flip(1).argmax(1, keepdim=True)
    sides = []
    # Neighbouring panels share a node, so the comparison is with the one before that.
    for end, outermost, inwards in ((low, lowest, 2), (high, highest, -2)):
        outer, inner = (height.gather(1, (outermost + k).clamp(0, last)) for k in (0, inwards))
        rises = (outer > inner) & inner.isfinite()
        sides.append((end.abs() < _LADDER[-1]) | ((outer < top - _TAIL_MARGIN) & ~rises))
    return top.isinf() | (sides[0] & sides[1])
