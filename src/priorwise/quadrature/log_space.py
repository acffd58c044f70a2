"""Integrals of products of densities, in log space, which know when they diverge.

A divergence's integrand can peak thousands of standard deviations from both densities, and be far
below float64's range there, so an expectation under the family cannot stand in for it. Everything
here has one row per weight, and every row has the same number of panels.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.formulas import evaluate
from priorwise.quadrature.adaptive import is_gamma, require_density
from priorwise.quadrature.lobatto import ORDER, TOLERANCE, integration_error, lobatto, running_sums

FAR = 1e200  # stands for an infinite end, whose gradient would be NaN
_TINY = 1e-300
_LADDER = (1.7, 2.9, 4.5, 9.0, 18.0, 45.0, 120.0)  # the first edges, in asinh of standard units
_OFF_CENTRE = 0.137  # weights start on the prior's cusp, where a moving edge would spoil gradients
_MOST_ROUNDS = 23
_SPLIT_PER_ROUND = 4
_NEGLIGIBLE = 60.0  # in nats below a row's largest term
_TAIL_MARGIN = 10.0  # in nats: how far below it a convergent integrand has fallen at infinity

Elementwise = Callable[[Tensor], Tensor]


class QuadratureRule(NamedTuple):
    """Nodes `x` and their weights `dx` for each row's integral, and whether it `converges`.

    The `live` nodes are in increasing order. The others are padding, with no weight.
    """

    x: Tensor
    dx: Tensor
    live: Tensor
    converges: Tensor

    def integral(self, log_weight: Tensor, factor: Tensor) -> Tensor:
        """The integral of exp(log_weight) * factor, both given at the nodes."""
        total = (self.dx * log_weight.exp() * factor).sum(1, keepdim=True)
        return total.where(self.converges, math.inf)

    def log_integral(self, log_weight: Tensor) -> Tensor:
        """The logarithm of the integral of exp(log_weight), which is given at the nodes."""
        top = (log_weight + self.dx.log()).detach().amax(1, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
        total = (self.dx * (log_weight - top).clamp(max=300).exp()).sum(1, keepdim=True)
        result = (total.clamp(min=_TINY).log() + top).where(total > 0, -math.inf)
        return result.where(self.converges, math.inf)


@dataclass(frozen=True)
class Univariate:
    """A distribution on the line for each row, with what quadrature needs to know of it.

    `log_density` is that of x, which is theta, or log(theta) if `logarithmic`. `centre` and `scale`
    say roughly where x lies. The support's ends `low` and `high`, and the `marks` at which panels
    are cut, are values of theta. Each tensor has one row per distribution.

    >>> normal = Univariate.standard(calculus.get_family("gaussian"))
    >>> normal.mean(lambda x: x**4)
    tensor([[3.0000]], dtype=torch.float64)
    """

    log_density: Elementwise
    centre: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor
    marks: Tensor
    logarithmic: bool
    known_score: Elementwise | None = None  # used in place of autograd

    @staticmethod
    def of_family(family: calculus.Family, mu: Tensor, sigma: Tensor) -> "Univariate":
        """The family's members for columns of `mu` and `sigma`."""
        require_density(family)
        if is_gamma(family):
            return _gamma(mu, shape=evaluate(1 / family.variance, {"sigma": sigma}, sigma))
        centre = mu.log() if family.multiplicative else mu

        def log_density(x: Tensor) -> Tensor:
            z = (x - centre) / sigma
            return evaluate(family.log_density, {calculus.Z.name: z}, x) - sigma.log()

        def theta(z: float) -> Tensor:
            if z == math.inf:
                return torch.full_like(mu, FAR)
            if z == -math.inf:
                return torch.full_like(mu, 0.0 if family.multiplicative else -FAR)
            return (centre + sigma * z).exp() if family.multiplicative else mu + sigma * z

        low, high = (theta(float(end)) for end in family.support)
        marks = torch.cat([mu[:, :0], *map(theta, _kinks(family))], 1)
        return Univariate(log_density, centre, sigma, low, high, marks, family.multiplicative)

    @staticmethod
    def standard(family: calculus.Family) -> "Univariate":
        """The family's standard noise, in one row."""
        one = torch.ones(1, 1, dtype=torch.float64, device="cpu")
        return Univariate.of_family(dataclasses.replace(family, multiplicative=False), 0 * one, one)

    def theta(self, x: Tensor) -> Tensor:
        return x.exp() if self.logarithmic else x

    def score(self, x: Tensor) -> Tensor:
        """The derivative of the log-density in x, itself differentiable."""
        if self.known_score:
            return self.known_score(x)
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            at = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            height = self.log_density(at) + 0 * at  # a constant density would have no graph
            return torch.autograd.grad(height.sum(), at, create_graph=create_graph)[0]

    def covers(self, other: "Univariate") -> Tensor:
        """Whether each row's support contains the other's."""
        return (self.low <= other.low) & (self.high >= other.high)

    def on_logs(self) -> "Univariate":
        """Its part on the positive numbers, as a density of log(theta)."""
        if self.logarithmic:
            return self
        middle = self.centre.maximum(self.scale)
        return dataclasses.replace(
            self,
            log_density=lambda x: self.log_density(x.exp()) + x,
            centre=middle.log(),
            scale=self.scale / middle,
            logarithmic=True,
            known_score=lambda x: self.score(x.exp()) * x.exp() + 1,
        )

    def cut_at(self, marks: Tensor) -> "Univariate":
        """The same distribution, with panels cut at these further values of theta."""
        return dataclasses.replace(self, marks=torch.cat([self.marks, marks], 1))

    def within(self, other: "Univariate") -> "Univariate":
        """The same density, restricted to the other's support and also cut at its marks."""
        low, high = self.low.maximum(other.low), self.high.minimum(other.high)
        return dataclasses.replace(self.cut_at(other.marks), low=low, high=high)

    def rule(self, log_size: Elementwise) -> QuadratureRule:
        """A rule over the support, for functions of x that are about as large as exp(log_size)."""
        cuts = torch.cat([self.low, self.high, self.marks], 1)
        if self.logarithmic:
            cuts = cuts.clamp(min=_TINY).log().where(cuts > 0, -FAR).where(cuts < FAR, FAR)
        return _Mesh(log_size, self.centre, self.scale, cuts).rule()

    def masses(self, rule: QuadratureRule) -> Tensor:
        """The probability that each of the rule's nodes stands for."""
        return rule.dx * self.log_density(rule.x).exp()

    def mean(self, function: Elementwise) -> Tensor:
        """E[function(x)], or infinity. It is accurate relative to 1 + E[abs(function)]."""
        rule = self.rule(lambda x: self.log_density(x) + function(x).abs().log1p())
        return rule.integral(self.log_density(rule.x), function(rule.x))


def in_same_variable(a: Univariate, b: Univariate) -> tuple[Univariate, Univariate]:
    """Both as densities of log(theta) if either is one, so that they can be compared pointwise."""
    return (a.on_logs(), b.on_logs()) if a.logarithmic or b.logarithmic else (a, b)


@functools.lru_cache(maxsize=64)
def _kinks(family: calculus.Family) -> tuple[float, ...]:
    return () if family.smooth else tuple({0.0, *landmarks(family.log_density, calculus.Z)})


def _gamma(mu: Tensor, shape: Tensor) -> Univariate:
    """The gamma distribution with this mean and shape, as a density of log(theta)."""
    # The textbook formula cancels to nothing at the shapes, up to 1e12, of a sharp posterior.
    stirling = (shape / (2 * math.pi)).log() / 2 - 1 / (12 * shape) + 1 / (360 * shape**3)
    peak = stirling.where(shape > 100, shape * shape.log() - shape - shape.lgamma())

    def log_density(x: Tensor) -> Tensor:
        step = x - mu.log()
        return peak - shape * (step.expm1() - step)

    low, high, no_marks = torch.zeros_like(mu), torch.full_like(mu, FAR), mu[:, :0]
    return Univariate(log_density, mu.log(), shape.rsqrt(), low, high, no_marks, logarithmic=True)


class _Samples(NamedTuple):
    """A log-integrand's samples, by row and panel: the panel's span, and its nodes' values."""

    spans: Tensor
    x: Tensor
    log_height: Tensor
    log_mass: Tensor

    def pick(self, chosen: Tensor) -> "_Samples":
        """The panels whose indices `chosen` lists for each row."""
        rows = torch.arange(len(chosen), device=chosen.device)[:, None]
        return _Samples(*(field[rows, chosen] for field in self))


class _Mesh:
    """Adaptive panels for a function of size exp(log_size), between the first two of the `cuts`.

    The other cuts are places where it may be sharp. Panels are laid out in
    asinh((x - centre) / scale), where a power tail falls exponentially. The two ends of a panel's
    *span* are each an initial edge's index plus a fraction, so that nodes move with the cuts and
    gradients are right across kinks and jumps.
    """

    def __init__(self, log_size: Elementwise, centre: Tensor, scale: Tensor, cuts: Tensor) -> None:
        self._log_size, self._centre, self._scale = log_size, centre, scale
        cuts = ((cuts - centre) / scale).asinh()
        self._low, self._high = cuts[:, :1], cuts[:, 1:2].maximum(cuts[:, :1])
        ladder = cuts.new_tensor([_OFF_CENTRE, *_LADDER, *(-step for step in _LADDER)])
        edges = torch.cat([cuts.clamp(-_LADDER[-1], _LADDER[-1]), ladder.expand(len(cuts), -1)], 1)
        self._edges = edges.clamp(self._low, self._high).sort(1).values

    def rule(self) -> QuadratureRule:
        """Refines without gradients, and then places the chosen nodes again with them."""
        with torch.no_grad():
            spans = torch.arange(self._edges.shape[1], device="cpu").to(self._edges).unfold(0, 2, 1)
            samples = self._sample(spans.expand(len(self._edges), -1, -1))
            converges = self._tails_fall(samples)
            samples = self._refined(samples, converges)
            top, heaviest = samples.log_mass.flatten(1).max(1, keepdim=True)
            harmless = samples.x.flatten(1).gather(1, heaviest)
            live = samples.log_height > (top - _NEGLIGIBLE).where(converges, math.inf)[:, :, None]
            needed = live.any(2).any(0)
            needed[0] |= ~needed.any()
        # Panels that no row needs are dropped, and other idle nodes go where gradients are finite.
        x, dw, jacobian = self._nodes(samples.spans[:, needed])
        live = live[:, needed].flatten(1)
        return QuadratureRule(x.where(live, harmless), dw * jacobian * live, live, converges)

    def _nodes(self, spans: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The nodes in x, their weights in w = asinh((x - centre) / scale), and dx / dw."""
        edges, places = self._edges, spans.flatten(1)
        index = places.long().clamp(max=edges.shape[1] - 2)
        ends = edges.gather(1, index).lerp(edges.gather(1, index + 1), places - index)
        low, high = ends.view(-1, 2).unbind(1)
        w, dw = (part.view(len(ends), -1) for part in lobatto(low, high))
        return self._centre + self._scale * w.sinh(), dw, self._scale * w.cosh()

    def _sample(self, spans: Tensor) -> _Samples:
        x, dw, jacobian = self._nodes(spans)
        log_height = jacobian.log_().add_(self._log_size(x))
        log_height.nan_to_num_(-math.inf, -math.inf, -math.inf)  # overflow, or a node on a pole
        log_mass = dw.log_().add_(log_height)
        shape = len(x), -1, ORDER
        return _Samples(spans, x.view(shape), log_height.view(shape), log_mass.view(shape))

    def _refined(self, first: _Samples, converges: Tensor) -> _Samples:
        """Quarters each row's worst panels until every row is resolved. They come back in order."""
        samples = first
        for _ in range(_MOST_ROUNDS):
            top = samples.log_mass.amax((1, 2), keepdim=True)
            shares = (samples.log_mass - top).exp_().nan_to_num_(0.0)
            error = integration_error(shares) * converges
            if (error <= TOLERANCE * shares.sum((1, 2))[:, None]).all():
                break
            worst, rest = error.argsort(1, descending=True).tensor_split([_SPLIT_PER_ROUND], 1)
            start, end = samples.pick(worst).spans.split(1, 2)
            cuts = start.lerp(end, torch.linspace(0, 1, 5, device="cpu").to(end))
            quarters = self._sample(cuts.unfold(2, 2, 1).flatten(1, 2))
            fields = zip(samples.pick(rest), quarters, strict=True)
            samples = _Samples(*(torch.cat(pair, 1) for pair in fields))
        return first if samples is first else samples.pick(samples.spans.sum(2).argsort(1))

    def _tails_fall(self, samples: _Samples) -> Tensor:
        """Whether, towards each infinite end, the last known heights are small and not rising."""
        log_height, log_mass = samples.log_height.flatten(1), samples.log_mass.flatten(1)
        top, last = log_mass.amax(1, keepdim=True), log_mass.shape[1] - 1
        known = (log_mass > -math.inf).byte()

        def falls(end: Tensor, outermost: Tensor, inwards: int) -> Tensor:
            # Neighbouring panels share a node, so the comparison is with the one before that.
            outer = log_height.gather(1, outermost)
            inner = log_height.gather(1, (outermost + 2 * inwards).clamp(0, last))
            rises = (outer > inner) & inner.isfinite()
            return (end.abs() < _LADDER[-1]) | ((outer < top - _TAIL_MARGIN) & ~rises)

        left = falls(self._low, known.argmax(1, keepdim=True), inwards=1)
        right = falls(self._high, last - known.flip(1).argmax(1, keepdim=True), inwards=-1)
        return top.isinf() | (left & right)


def normal_scores(mass: Tensor) -> Tensor:
    """Phi^-1(F(x)) at a rule's nodes, given their masses. Each tail is summed from its end."""
    below, above = _mass_below(mass), _mass_below(mass.flip(1)).flip(1)
    return torch.special.ndtri(below.minimum(above).clamp(max=0.5)) * (above - below).sign()


def _mass_below(mass: Tensor) -> Tensor:
    panels = mass.reshape(len(mass), -1, ORDER)
    totals = panels.sum(2, keepdim=True)
    before = torch.cat([torch.zeros_like(totals[:, :1]), totals[:, :-1].cumsum(1)], 1)
    # Far out, where panels are too light to be resolved, the interpolant can dip below 0.
    return (before + running_sums(panels)).flatten(1).maximum(mass / 100).clamp(min=_TINY)


def quantiles(x: Tensor, mass: Tensor, scores: Tensor) -> Tensor:
    """Rough quantiles at these normal scores, interpolated between nodes with these masses."""
    known = normal_scores(mass).where(mass > 0, -40.0).cummax(1).values
    x = x.where(mass > 0, x.amin(1, keepdim=True)).cummax(1).values
    wanted = scores.expand(len(x), -1).contiguous()
    after = torch.searchsorted(known, wanted).clamp(1, x.shape[1] - 1)
    start, end = known.gather(1, after - 1), known.gather(1, after)
    share = ((wanted - start) / (end - start)).nan_to_num(0.0).clamp(0, 1)
    return x.gather(1, after - 1).lerp(x.gather(1, after), share)
