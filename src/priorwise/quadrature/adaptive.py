"""E[f(theta)] under a family for many weights at once, on panels that adapt to each weight.

Panels are laid out in the family's standard coordinate t, graded towards the features of f, and
halved until they are resolved. All weights' panels lie in one flat list, each with the index of
the weight that is its `owner`, so one hard weight does not make work for the others.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.quadrature.integrand import (
    EPSILON,
    Integrand,
    Values,
    features_by_weight,
    rows_of,
    value_at,
)
from priorwise.quadrature.lobatto import ORDER, TOLERANCE, integration_error, lobatto

_LARGEST_LOG = 300.0  # a weight's square must fit float64
_NEGLIGIBLE = math.log(2e-13)  # a tail's log-mass
_GROWTH = 2.5  # of a tail's panel over the one before it
_MOST_ROUNDS = 40
_MOST_ACTIVE = 256  # panels of one weight that are split in one round
_NEAR = 0.4  # in t: within this of a feature, panels are graded


class StandardNoise:
    """A family as the density of a standard coordinate t, with panels that resolve that density.

    A weight is theta = mu + scale * t, or mu * exp(scale * t) in a scale family.
    """

    def __init__(self, family: calculus.Family) -> None:
        self.family = family
        self.ends = (float(family.support[0]), float(family.support[1]))

    def scale(self, sigma: Tensor) -> Tensor:
        return sigma

    def log_density(self, t: Tensor, scale: Tensor) -> Tensor:
        """The log-density of t, up to a constant."""
        return evaluate(self.family.log_density, {calculus.Z.name: t}, t)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        """The weight that lies `step` = scale * t from `theta`."""
        if self.family.multiplicative:
            return theta * step.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()
        return theta + step

    def step(self, start: Tensor, end: Tensor) -> Tensor:
        """The step that `move` would take from `start` to `end`."""
        return (end / start).log() if self.family.multiplicative else end - start

    def edges(self, scale: Tensor) -> Tensor:
        """The panels' edges in t, in one row per weight."""
        return self._edges.to(scale).expand(len(scale), -1)

    @functools.cached_property
    def _edges(self) -> Tensor:
        distances = 8 * _GROWTH ** torch.arange(-1, 60, dtype=torch.float64, device="cpu")
        edges = [distances.new_tensor([0.0, *landmarks(self.family.log_density, calculus.Z)])]
        for side in (distances, -distances):
            matters = self.log_density(side, distances) + distances.log() > _NEGLIGIBLE
            edges.append(side[: int(matters.sum()) + 1])
        found = torch.cat(edges).clamp(*self.ends).unique()
        for _ in range(12):
            t, weights = lobatto(found[:-1], found[1:])
            rough = integration_error(weights * self.log_density(t, distances).exp()) > 2e-9
            found = torch.cat([found, (found[:-1] + found[1:])[rough] / 2]).unique()
        return found


class _GammaNoise(StandardNoise):
    """The gamma family, with t = log(z) / sd(z), which is nearly normal for a large shape."""

    def __init__(self, family: calculus.Family) -> None:
        self.family = family
        self.ends = (-math.inf, math.inf)

    def scale(self, sigma: Tensor) -> Tensor:
        return evaluate(self.family.variance**0.5, {"sigma": sigma}, sigma)

    def log_density(self, t: Tensor, scale: Tensor) -> Tensor:
        x = (scale * t).clamp(max=_LARGEST_LOG)
        series = t**2 * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720))))
        return -torch.where(x.abs() < 0.01, series, (x.expm1() - x) / scale**2)

    def edges(self, scale: Tensor) -> Tensor:
        scale, level = scale[:, None], scale.new_tensor([2.5, 5.0, 8.0])
        left = -level * (1 + level * scale / 2)
        right = (-left * scale).log1p() / scale
        shoulder = torch.maximum(scale.new_tensor([-4.0, -24.0]) / scale, left[:, -1:])
        return torch.cat([left, shoulder, torch.zeros_like(scale), right], 1).sort(1).values


def is_gamma(family: calculus.Family) -> bool:
    """Whether it is the gamma family, the only one in which `sigma` shapes the noise itself."""
    return family.weight == calculus.MU * calculus.Z


def require_density(family: calculus.Family) -> None:
    if family.log_density is None:
        raise ObjectiveError(
            f"The family {family!r} has no density to integrate against. Define it by its "
            "density, or use a prior whose penalty has a closed form."
        )


@functools.lru_cache(maxsize=64)
def noise_of(family: calculus.Family) -> StandardNoise:
    require_density(family)
    return _GammaNoise(family) if is_gamma(family) else StandardNoise(family)


def adaptive_mean(
    integrand: Integrand,
    values: Values,
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
    *,
    precision: float = EPSILON,
    strict: bool = False,
) -> Tensor:
    """E[f] for a vector of weights, each tensor in `values` being a column. See `expectation`.

    Where f is smooth on the scale of sigma, the gradient is pathwise: the nodes move with the
    weight and f is differentiated. Where it is sharp, they stay put and the density is
    differentiated. That score-function gradient is right across jumps and poles, but would lose
    digits if f hardly varied.
    """
    noise = noise_of(family)
    integral = _Integral(integrand, values, mu, noise.scale(sigma), noise)
    nodes, sharp, doubtful = integral.place_nodes(precision)
    at_sharp, parts = sharp[nodes.owner], []
    if not at_sharp.all() or not len(at_sharp):
        parts.append(integral.pathwise_terms(nodes.rows(~at_sharp)))
    if at_sharp.any():
        parts.append(integral.score_terms(nodes.rows(at_sharp)))
    if sharp.any() and any(map(math.isfinite, noise.ends)):
        parts.append(integral.boundary_terms(sharp.nonzero()[:, 0]))
    masses = [_sum_by_owner(mass, owner, len(mu)) for owner, mass, _ in parts]
    sums = [_sum_by_owner(mass * height, owner, len(mu)) for owner, mass, height in parts]
    mean = torch.stack(sums).sum(0) / torch.stack(masses).sum(0)
    return mean.masked_fill(doubtful, math.nan) if strict else mean


class _Panels(NamedTuple):
    """Intervals in u, where t = `anchor` + u, or `anchor` + u * |u|**3 if `graded`.

    The fourth power turns a cusp or a logarithmic pole at the anchor into a nearly smooth
    function, and puts nodes into a spike that is 1e-8 of the panel wide. `origin` is the
    anchor in theta, kept apart so that rounding does not move a node across it.
    """

    owner: Tensor
    low: Tensor
    high: Tensor
    graded: Tensor
    anchor: Tensor
    origin: Tensor

    def halves(self, chosen: Tensor) -> list["_Panels"]:
        """The lower and the upper halves of the chosen panels."""
        panels = _Panels(*(field[chosen] for field in self))
        middle = (panels.low + panels.high) / 2
        return [panels._replace(high=middle), panels._replace(low=middle)]


class _Nodes(NamedTuple):
    """The nodes `t` and their weights `dt`, a row per panel. `height` is f at their `theta`."""

    owner: Tensor
    t: Tensor
    dt: Tensor
    theta: Tensor
    height: Tensor

    def rows(self, chosen: Tensor) -> "_Nodes":
        return _Nodes(*(field[chosen] for field in self))


class _Terms(NamedTuple):
    """Rows of the sum: E[f] is each owner's total of mass * height, over its total mass."""

    owner: Tensor
    mass: Tensor
    height: Tensor


@dataclass(frozen=True)
class _Integral:
    """One integrand under a vector of weights: where its nodes go, and the terms that they give."""

    integrand: Integrand
    values: Values
    mu: Tensor
    scale: Tensor
    noise: StandardNoise

    @torch.no_grad()
    def place_nodes(self, precision: float) -> tuple[_Nodes, Tensor, Tensor]:
        """The nodes, and two masks of weights: where f is sharp, and where it is not resolved."""
        edges = self.noise.edges(self.scale)
        panels, sharp = self._first_panels(edges)
        extent = edges[:, [0, -1]]
        accepted, doubtful = [], torch.zeros_like(sharp)
        for round_ in range(_MOST_ROUNDS):
            nodes = self._nodes(panels)
            owner = nodes.owner
            mass = self._mass(owner, nodes.t, nodes.dt)
            if round_ == 0:
                rough_mean, tolerance = self._mean_and_tolerance(nodes, mass, precision)
            terms = mass * (nodes.height - rough_mean[owner, None])
            split = integration_error(terms) > tolerance[owner]
            given_up = torch.bincount(owner[split], minlength=len(self.mu)) > _MOST_ACTIVE
            given_up |= round_ == _MOST_ROUNDS - 1
            overflowed = (nodes.dt[:, 1:-1] == 0).any(1) & ~panels.graded
            doubtful[owner[(split & given_up[owner]) | overflowed]] = True
            split &= ~given_up[owner]
            sharp[owner[split]] = True
            tails = self._extend_tails(nodes, terms, tolerance, extent)
            if not (tails or split.any()):
                accepted.append(nodes)
                break
            accepted.append(nodes.rows(~split))
            panels = _Panels(*_concatenated(panels.halves(split) + tails))
        else:
            doubtful[panels.owner] = True
        return _Nodes(*_concatenated(accepted)), sharp, doubtful

    def _first_panels(self, edges: Tensor) -> tuple[_Panels, Tensor]:
        """The family's panels cut at the narrow features, and a mask of the weights with any."""
        mu, scale, noise = self.mu, self.scale[:, None], self.noise
        places, widths = features_by_weight(self.integrand, self.values, mu)
        first, last = edges[:, :1], edges[:, -1:]
        marks = noise.step(mu[:, None], places) / scale
        narrow = noise.step(places, places + widths).abs() < 4 * scale
        matters = narrow & (marks > first - _NEAR) & (marks < last + _NEAR)
        # The extra column stands for no feature, so that every panel has a nearest one.
        marks = torch.cat([marks.where(matters, math.inf), torch.full_like(first, math.inf)], 1)

        ordered = marks.sort(1).values
        between = (ordered[:, 1:] + ordered[:, :-1]) / 2
        between = between.where(ordered.diff() < 2 * _NEAR, math.inf)
        cuts = torch.cat([edges, marks, marks - _NEAR, marks + _NEAR, between], 1)
        cuts = cuts.clamp(first, last).sort(1).values
        owner, column = (cuts.diff() > 0).nonzero(as_tuple=True)
        low, high = cuts[owner, column], cuts[owner, column + 1]

        distances = (marks[owner] - (low + high)[:, None] / 2).abs()
        nearest = distances.argmin(1)  # `min` would give the distance too, but wake every thread
        graded = distances.amin(1) < _NEAR
        anchor = marks[owner, nearest].where(graded, 0.0)
        origin = torch.cat([places, mu[:, None]], 1)[owner, nearest].where(graded, mu[owner])
        low, high = (
            torch.where(graded, (t - anchor).sign() * (t - anchor).abs() ** 0.25, t)
            for t in (low, high)
        )
        return _Panels(owner, low, high, graded, anchor, origin), matters.any(1)

    def _nodes(self, panels: _Panels) -> _Nodes:
        offset, dt = lobatto(panels.low, panels.high)
        cube = offset[panels.graded].abs() ** 3
        offset[panels.graded] *= cube
        dt[panels.graded] *= 4 * cube
        theta = self.noise.move(panels.origin[:, None], self.scale[panels.owner, None] * offset)
        t = panels.anchor[:, None] + offset
        height = self._height(panels.owner, theta)
        if not height.sum().isfinite():  # a node on a pole, or an overflow where there is no mass
            negligible = (dt < 1e-10) | (self._mass(panels.owner, t, dt) < 1e-30)
            ignored = ~height.isfinite() & negligible
            height, dt = height.masked_fill(ignored, 0.0), dt.masked_fill(ignored, 0.0)
        return _Nodes(panels.owner, t, dt, theta, height)

    def _mean_and_tolerance(
        self, nodes: _Nodes, mass: Tensor, precision: float
    ) -> tuple[Tensor, Tensor]:
        """Each weight's rough mean, and the error allowed: a share of the spread, or rounding."""
        owner, count = nodes.owner, len(self.mu)
        total = _sum_by_owner(mass, owner, count)
        mean = _sum_by_owner(mass * nodes.height, owner, count) / total
        spread = _sum_by_owner(mass * (nodes.height - mean[owner, None]).abs(), owner, count)
        coarseness = (1.0 if self.noise.family.multiplicative else self.mu.abs()) / self.scale
        rounding = 20 * precision * (total * (1 + mean.abs()) + spread * coarseness)
        # Past a spread of 1 the tolerance grows slowly, so that a narrow feature still counts.
        return mean, TOLERANCE * torch.minimum(spread, spread.sqrt()) + 1e-12 * spread + rounding

    def _extend_tails(
        self, nodes: _Nodes, terms: Tensor, tolerance: Tensor, extent: Tensor
    ) -> list[_Panels]:
        """One more panel wherever f outgrows the density. It widens `extent`, the range in t."""
        panels = []
        for side in (0, -1):
            if math.isfinite(self.noise.ends[side]):
                continue
            t = nodes.t[:, side]
            outermost = (t / extent[nodes.owner, side]) > 1 - 1e-9
            beyond = (terms[:, side] / nodes.dt[:, side] * t).abs()
            if (short := outermost & (beyond > 0.01 * tolerance[nodes.owner])).any():
                owner = nodes.owner[short].unique()
                start = extent[owner, side]
                end = extent[owner, side] = _GROWTH * start
                low, high = (end, start) if side == 0 else (start, end)
                graded, anchor = torch.zeros_like(owner, dtype=torch.bool), torch.zeros_like(start)
                panels.append(_Panels(owner, low, high, graded, anchor, self.mu[owner]))
        return panels

    def pathwise_terms(self, nodes: _Nodes) -> _Terms:
        """Terms whose nodes move with the weight, so that the gradient flows through f."""
        owner, height = nodes.owner, nodes.height
        if torch.is_grad_enabled():
            t = nodes.t.masked_fill(nodes.dt == 0, 0.0)
            theta = self.noise.move(self.mu[owner, None], self.scale[owner, None] * t)
            height = self._height(owner, theta)
        return _Terms(owner, self._mass(owner, nodes.t, nodes.dt), height)

    def score_terms(self, nodes: _Nodes) -> _Terms:
        """Terms whose nodes stay put in theta, so that the gradient flows through the density."""
        owner, height = nodes.owner, nodes.height
        if any(isinstance(v, Tensor) and v.requires_grad for v in self.values.values()):
            theta = nodes.theta.where(nodes.dt > 0, nodes.theta[:, ORDER // 2, None])
            height = self._height(owner, theta)
        t = self._at_fixed_theta(nodes.t, self.mu[owner, None], self.scale[owner, None])
        # The Jacobian is the same for all of a weight's nodes, so normalising takes care of it.
        return _Terms(owner, self._mass(owner, t, nodes.dt), height)

    def boundary_terms(self, owner: Tensor) -> _Terms:
        """Terms of value 0, whose gradient is the mass that the support's moving ends sweep up."""
        mu, scale, noise = self.mu[owner, None], self.scale[owner, None], self.noise
        ends = mu.new_tensor([end for end in noise.ends if math.isfinite(end)]).expand(len(mu), -1)
        outwards = torch.where(ends == noise.ends[0], -1.0, 1.0)
        with torch.no_grad():
            height = self._height(owner, noise.move(mu, scale * ends))
            density = noise.log_density(ends, scale).exp().nan_to_num(0.0, 0.0)
        swept = outwards * (ends - self._at_fixed_theta(ends, mu, scale))
        return _Terms(owner, density * swept, height.nan_to_num(0.0, 0.0, 0.0))

    def _at_fixed_theta(self, t: Tensor, mu: Tensor, scale: Tensor) -> Tensor:
        """The same values of t, but as a function of `mu` and `scale` with theta held still."""
        return torch.addcmul(self.noise.step(mu, mu.detach()) / scale, scale.detach() / scale, t)

    def _height(self, owner: Tensor, theta: Tensor) -> Tensor:
        return value_at(self.integrand, rows_of(self.values, owner), theta)

    def _mass(self, owner: Tensor, t: Tensor, dt: Tensor) -> Tensor:
        return dt * self.noise.log_density(t, self.scale[owner, None]).exp()


def _sum_by_owner(terms: Tensor, owner: Tensor, count: int) -> Tensor:
    # Unlike index_add, index_put adds in a fixed order on a GPU.
    return terms.new_zeros(count).index_put((owner,), terms.sum(1), accumulate=True)


def _concatenated(groups: list[_Panels] | list[_Nodes]) -> list[Tensor]:
    return [torch.cat(field) for field in zip(*groups, strict=True)]
