"""The maximum mean discrepancy under a Gaussian kernel."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.calculus import MU, SIGMA
from priorwise.objective.block import Site, per_weight
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.divergences.law import Law, member
from priorwise.objective.divergences.scores import quantiles
from priorwise.objective.divergences.target import Target, Value
from priorwise.objective.families import Dirac, Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.base import LOC, SCALE
from priorwise.quadrature.chunks import in_chunks

_WIDTH = sympy.Symbol("bandwidth", positive=True)
_REACH = (-8.0, -3.0, 3.0, 8.0)  # in widths: the panels that resolve a Gaussian bump
_PRIOR_POINTS = 256
_MOST_PAIRS = 2**20  # held at once, which also keeps them in cache


class MMD(Divergence):
    """Half the squared maximum mean discrepancy, summed over single weights.

    The kernel is exp(-(theta - theta')**2 / (2 * bandwidth**2)). By default the bandwidth is each
    weight's prior sd or, if that is infinite, half the width of the prior's central 68%.

    >>> MMD("-theta**2/2")(0.0, family="dirac")
    tensor(0.0816, dtype=torch.float64)
    """

    particle_role = "repulsion"
    compares_densities = False

    def __init__(
        self,
        prior: Any,
        bandwidth: float | None = None,
        constants: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(prior, constants)
        self.bandwidth = None if bandwidth is None else number("bandwidth", bandwidth, above=0)

    def _closed(self, family: Family, target: Target) -> Form | None:
        normal = target.normal(False)
        if normal is None or not _is_normal(family):
            return None
        variance = SIGMA**2 if family.marginal.has_scale else sympy.S.Zero

        def mean_kernel(gap: sympy.Expr, variances: sympy.Expr) -> sympy.Expr:
            spread = 1 + variances / _WIDTH**2
            return sympy.exp(-(gap**2) / _WIDTH**2 / spread / 2) / sympy.sqrt(spread)

        closed = mean_kernel(sympy.S.Zero, 2 * variance) + mean_kernel(sympy.S.Zero, 2 * SCALE**2)
        closed = closed / 2 - mean_kernel(MU - LOC, variance + SCALE**2)
        values = {LOC.name: normal[0], SCALE.name: normal[1]}
        if self.bandwidth is None:
            return Form(closed.xreplace({_WIDTH: SCALE}), values=values)
        return Form(closed, values={**values, _WIDTH.name: self.bandwidth})

    def _integrated(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        width, constant = (x.to(mu.device)[rows] for x in _prior_terms(target, self.bandwidth))
        if _is_normal(family):
            variance = sigma**2 * family.marginal.has_scale
            own = _normal_embedding(0 * mu, 2 * variance, width)
            return (own + constant) / 2 - _embedding(target.law(rows), mu, width, variance)

        def own_law(mu: Tensor, sigma: Tensor) -> Law:
            return member(family.marginal, mu, sigma)

        q = own_law(mu, sigma)
        own = _mean_kernel(q, own_law, (mu, sigma), width)
        if normal := target.normal(False):
            loc, scale = (target.column(x).to(mu.device)[rows] for x in normal)
            cross = _embedding(q, loc, width, scale**2)
        else:
            cross = _mean_kernel(q, lambda i: target.law(i[:, 0]), (rows[:, None],), width)
        return (own + constant) / 2 - cross

    def repulsion(self, sites: Sequence[Site], like: Tensor) -> "Repulsion":
        """The force on particles whose rows hold the weights of `sites`, in the dtype of `like`."""
        return Repulsion(self, sites, like)

    def prior_and_width(self, site: Site) -> tuple[Target, Value]:
        """One parameter's prior, and the kernel's width along each of its weights."""
        target = Target(self._density(Dirac(), site))
        return target, _prior_terms(target, self.bandwidth)[0].view(target.shape)

    @property
    def sees_dependence(self) -> bool:
        return False

    def _settings(self) -> str:
        return f", bandwidth={self.bandwidth:g}" if self.bandwidth else ""


def _is_normal(family: Family) -> bool:
    """Counting a point as a Gaussian of no variance."""
    marginal = family.marginal
    return marginal.is_point or (marginal.is_gaussian and not marginal.multiplicative)


@functools.lru_cache(maxsize=256)
def _prior_terms(target: Target, bandwidth: float | None) -> tuple[Tensor, Tensor]:
    """Columns of the kernel's width, and of its mean over two draws from the prior."""
    width = target.column(bandwidth or target.moments()[1])
    if not width.isfinite().all():
        law = target.law(target.rows)
        central = law.theta(law.centre + law.scale) - law.theta(law.centre - law.scale)
        width = width.where(width.isfinite(), central / 2)
    if normal := target.normal(False):
        return width, _normal_embedding(0 * width, 2 * target.column(normal[1]) ** 2, width)
    constant: Value = target.summary(
        lambda rows: _mean_kernel(
            target.law(rows), lambda i: target.law(i[:, 0]), (rows[:, None],), width[rows]
        )
    )
    return width, target.column(constant)


def _normal_embedding(gap: Tensor, variance: Tensor, width: Tensor) -> Tensor:
    """The kernel's mean when the difference of its arguments is N(gap, variance)."""
    spread = width**2 + variance
    return width * spread.rsqrt() * (-(gap**2) / (2 * spread)).exp()


def _embedding(law: Law, at: Tensor, width: Tensor, variance: Tensor) -> Tensor:
    """The kernel's mean between `law` and N(at, variance)."""
    marks = (at + (width**2 + variance).sqrt() * at.new_tensor(_REACH)).detach()
    return law.cut_at(marks).mean(lambda x: _normal_embedding(law.theta(x) - at, variance, width))


def _mean_kernel(
    law: Law, other: Callable[..., Law], columns: tuple[Tensor, ...], width: Tensor
) -> Tensor:
    """The kernel's mean between `law` and `other(*columns)`: an integral at every node."""
    with torch.no_grad():
        second = other(*columns)
        ends = [end for end in (second.low, second.high) if math.log1p(end.abs().max()) < 100]
        sharp = torch.cat([second.theta(second.centre), *ends], 1)
        around = (sharp[:, :, None] + width[:, :, None] * width.new_tensor(_REACH)).flatten(1)
    rule = law.cut_at(torch.cat([second.marks.detach(), around], 1)).rule(law.log_density)
    mass = law.masses(rule)
    matters = rule.live & ((mass > 1e-14) | (rule.dx == 0))  # an empty panel still has a slope

    def inner(*vectors: Tensor) -> Tensor:
        at, width, *own = (vector[:, None] for vector in vectors)
        return _embedding(other(*own), at, width, 0 * width)[:, 0]

    vectors = (x.expand_as(mass)[matters] for x in (law.theta(rule.x), width, *columns))
    heights = torch.zeros_like(mass).masked_scatter(matters, in_chunks(inner, *vectors))
    return (mass * heights).sum(1, keepdim=True)


class Repulsion:
    """For one Gaussian kernel over all the weights of `sites`.

    Its default width along a weight is the prior's sd times the root of the number of weights, so
    that two draws from the prior are about as alike in any dimension.
    """

    def __init__(self, mmd: MMD, sites: Sequence[Site], like: Tensor) -> None:
        targets, widths = zip(*map(mmd.prior_and_width, sites), strict=True)
        self._width = per_weight(widths, sites, like)
        if mmd.bandwidth is None:
            self._width = self._width * math.sqrt(len(self._width))
        normals = [target.normal(False) for target in targets]
        if all(normals):  # the prior's kernel embedding is then one wider Gaussian bump
            loc, scale = (per_weight(own, sites, like) for own in zip(*normals, strict=True))
            self._prior_points, self._prior_width = loc[None], torch.hypot(self._width, scale)
        else:
            points = [
                _stratified(target, site) for target, site in zip(targets, sites, strict=True)
            ]
            self._prior_points, self._prior_width = torch.cat(points, 1).to(like), self._width
        self._prior_height = (self._width / self._prior_width).log().sum().exp()

    def __call__(self, particles: Tensor, others: Tensor | None = None) -> Tensor:
        """Each row's gradient of its mean kernel with the others, less that with the prior."""
        to_prior = _kernel_slope(particles, self._prior_points, self._prior_width)
        others = particles if others is None else others
        return _kernel_slope(particles, others, self._width) - self._prior_height * to_prior


def _kernel_slope(at: Tensor, others: Tensor, width: Tensor) -> Tensor:
    """The gradient in each row of `at` of its mean kernel with the rows of `others`."""
    centre = others.mean(0)  # distances come from products, which would cancel far from 0
    at, others = (at - centre) / width, (others - centre) / width
    halves, slopes = -others.square().sum(1) / 2, []
    for rows in at.split(max(1, _MOST_PAIRS // len(others))):
        kernel = torch.addmm(halves, rows, others.T).sub_(rows.square().sum(1, keepdim=True) / 2)
        kernel.clamp_(-80.0, 0.0).exp_()
        slopes.append(kernel @ others - rows * kernel.sum(1, keepdim=True))
    return torch.cat(slopes) / (len(others) * width)


def _stratified(target: Target, site: Site) -> Tensor:
    """Points that stand for the prior: each weight takes its even quantiles, in its own order."""
    law = target.law(target.rows)
    rule = law.rule(law.log_density)
    levels = (torch.arange(_PRIOR_POINTS, dtype=torch.float64) + 0.5) / _PRIOR_POINTS
    points = law.theta(quantiles(rule.x, law.masses(rule), torch.special.ndtri(levels)))
    rows = target.rows.view(target.shape).expand(site.shape).flatten()
    return points[rows[None], torch.rand(_PRIOR_POINTS, site.size).argsort(0)]
