"""Adaptive panels for many weights at once, graded towards the integrand's features."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from priorwise.quadrature.integrand import Integrand, Values, rows_of, value_at
from priorwise.quadrature.noise import Noise
from priorwise.quadrature.rule import TOLERANCE, lobatto, unresolved_mass
from priorwise.quadrature.sharpness import sharp_places

_MOST_ROUNDS = 40
_MOST_ACTIVE = 256  # panels of one weight that are split in one round
_NEAR = 0.4  # in t: within this of a feature, panels are graded


class Nodes(NamedTuple):
    """One row per panel. `owner` is its weight, and `height` the integrand at `theta`."""

    owner: Tensor
    t: Tensor
    dt: Tensor
    theta: Tensor
    height: Tensor

    def rows(self, index: Tensor) -> "Nodes":
        return Nodes(*(part[index] for part in self))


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

    def rows(self, index: Tensor) -> "_Panels":
        return _Panels(*(part[index] for part in self))


@torch.no_grad()
def place_nodes(
    integrand: Integrand, values: Values, mu: Tensor, scale: Tensor, noise: Noise, precision: float
) -> tuple[Nodes, Tensor, Tensor]:
    """The nodes, whether the integrand is sharp at each weight, and whether they fall short."""
    edges = noise.edges(scale)
    panels, sharp = _first_panels(*sharp_places(integrand, values, mu), edges, mu, scale, noise)
    reach = edges[:, [0, -1]]
    accepted, doubtful = [], torch.zeros_like(sharp)
    for round_ in range(_MOST_ROUNDS):
        nodes = _nodes(panels, integrand, values, scale, noise)
        owner = nodes.owner
        mass = nodes.dt * noise.log_density(nodes.t, scale[owner, None]).exp()
        if round_ == 0:
            level, allowed = _level_and_tolerance(nodes, mass, mu, scale, noise, precision)
        terms = mass * (nodes.height - level[owner, None])
        split = unresolved_mass(terms) > allowed[owner]
        crowded = torch.bincount(owner[split], minlength=len(mu)) > _MOST_ACTIVE
        crowded |= round_ == _MOST_ROUNDS - 1
        overflowed = (nodes.dt[:, 1:-1] == 0).any(1) & ~panels.graded
        doubtful[owner[(split & crowded[owner]) | overflowed]] = True
        split &= ~crowded[owner]
        sharp[owner[split]] = True
        tails = _longer_tails(nodes, terms, allowed, reach, mu, noise)
        if not (tails or split.any()):
            accepted.append(nodes)
            break
        accepted.append(nodes.rows(~split))
        panels = _Panels(*map(torch.cat, zip(*_halves(panels.rows(split)), *tails, strict=True)))
    else:
        doubtful[panels.owner] = True
    return Nodes(*map(torch.cat, zip(*accepted, strict=True))), sharp, doubtful


def _first_panels(
    places: Tensor, widths: Tensor, edges: Tensor, mu: Tensor, scale: Tensor, noise: Noise
) -> tuple[_Panels, Tensor]:
    first, last = edges[:, :1], edges[:, -1:]
    marks = noise.step(mu[:, None], places) / scale[:, None]
    narrow = noise.step(places, places + widths).abs() < 4 * scale[:, None]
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
    nearest, graded = distances.argmin(1), distances.amin(1) < _NEAR  # min would wake every thread
    anchor = marks[owner, nearest].where(graded, 0.0)
    origin = torch.cat([places, mu[:, None]], 1)[owner, nearest].where(graded, mu[owner])
    low, high = (
        torch.where(graded, (t - anchor).sign() * (t - anchor).abs() ** 0.25, t)
        for t in (low, high)
    )
    return _Panels(owner, low, high, graded, anchor, origin), matters.any(1)


def _nodes(
    panels: _Panels, integrand: Integrand, values: Values, scale: Tensor, noise: Noise
) -> Nodes:
    offset, dt = lobatto(panels.low, panels.high)
    cube = offset[panels.graded].abs() ** 3
    offset[panels.graded] *= cube
    dt[panels.graded] *= 4 * cube
    theta = noise.move(panels.origin[:, None], scale[panels.owner, None] * offset)
    t = panels.anchor[:, None] + offset
    height = value_at(integrand, rows_of(values, panels.owner), theta)
    if not height.sum().isfinite():  # a node on a pole, or an overflow where there is no mass
        mass = dt * noise.log_density(t, scale[panels.owner, None]).exp()
        ignored = ~height.isfinite() & ((dt < 1e-10) | (mass < 1e-30))
        height, dt = height.masked_fill(ignored, 0.0), dt.masked_fill(ignored, 0.0)
    return Nodes(panels.owner, t, dt, theta, height)


def _level_and_tolerance(
    nodes: Nodes, mass: Tensor, mu: Tensor, scale: Tensor, noise: Noise, precision: float
) -> tuple[Tensor, Tensor]:
    """Each weight's rough mean, and the error allowed: a share of the spread, or rounding."""
    total = sum_by_owner(mass, nodes.owner, len(mu))
    level = sum_by_owner(mass * nodes.height, nodes.owner, len(mu)) / total
    spread = sum_by_owner(
        mass * (nodes.height - level[nodes.owner, None]).abs(), nodes.owner, len(mu)
    )
    coarseness = (1.0 if noise.family.multiplicative else mu.abs()) / scale
    rounding = 20 * precision * (total * (1 + level.abs()) + spread * coarseness)
    # Past a spread of 1 the tolerance grows slowly, so that a narrow feature still counts.
    return level, TOLERANCE * torch.minimum(spread, spread.sqrt()) + 1e-12 * spread + rounding


def sum_by_owner(terms: Tensor, owner: Tensor, count: int) -> Tensor:
    """Unlike index_add, index_put adds in a fixed order on a GPU."""
    return terms.new_zeros(count).index_put((owner,), terms.sum(1), accumulate=True)


def _halves(panels: _Panels) -> tuple[_Panels, _Panels]:
    middle = (panels.low + panels.high) / 2
    return panels._replace(high=middle), panels._replace(low=middle)


def _longer_tails(
    nodes: Nodes, terms: Tensor, allowed: Tensor, reach: Tensor, mu: Tensor, noise: Noise
) -> list[_Panels]:
    """One more panel wherever the integrand outgrows the density. It moves `reach` on."""
    panels = []
    for side in (0, -1):
        if math.isfinite(noise.ends[side]):
            continue
        t = nodes.t[:, side]
        outermost = (t / reach[nodes.owner, side]) > 1 - 1e-9
        beyond = (terms[:, side] / nodes.dt[:, side] * t).abs()
        if (short := outermost & (beyond > 0.01 * allowed[nodes.owner])).any():
            owner = nodes.owner[short].unique()
            start = reach[owner, side]
            reach[owner, side] = 2.5 * start
            low, high = (2.5 * start, start) if side == 0 else (start, 2.5 * start)
            plain = torch.zeros_like(owner, dtype=torch.bool)
            panels.append(_Panels(owner, low, high, plain, torch.zeros_like(start), mu[owner]))
    return panels
