"""The maximum mean discrepancy under a Gaussian kernel, and the force that it puts on particles."""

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
from priorwise.objective.divergences.base import DivergencePenalty
from priorwise.objective.divergences.target import Target, Value
from priorwise.objective.families import Dirac, Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.prior import LOC, SCALE
from priorwise.quadrature.chunks import in_chunks
from priorwise.quadrature.log_space import Univariate, quantiles

_WIDTH = sympy.Symbol("bandwidth", positive=True)
_BUMP_EDGES = (-8.0, -3.0, 3.0, 8.0)  # in widths: the panels that resolve a Gaussian bump
_PRIOR_POINTS = 256
_MOST_PAIRS = 2**20  # held at once, which also keeps them in cache


class MMD(DivergencePenalty):
    """Half the squared maximum mean discrepancy (Gretton et al., 2012), summed over single weights.

    For independent x, x' from q and y, y' from the prior, it is

        E[k(x, x')] / 2 + E[k(y, y')] / 2 - E[k(x, y)],

    with the kernel k(x, y) = exp(-(x - y)**2 / (2 * bandwidth**2)). By default the bandwidth is
    each weight's prior sd or, if that is infinite, half the width of the prior's central 68%.
    From a point at 0 to N(0, 1) it is 1/2 + 1/(2 sqrt(3)) - 1/sqrt(2):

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

    def _closed_form(self, family: Family, target: Target) -> Form | None:
        normal = target.normal(logarithmic=False)
        if normal is None or not _is_normal(family):
            return None
        variance = SIGMA**2 if family.marginal.has_scale else sympy.S.Zero

        def mean_kernel(gap: sympy.Expr, variances: sympy.Expr) -> sympy.Expr:
            spread = 1 + variances / _WIDTH**2
            return sympy.exp(-(gap**2) / _WIDTH**2 / spread / 2) / sympy.sqrt(spread)

        closed = mean_kernel(sympy.S.Zero, 2 * variance) + mean_kernel(sympy.S.Zero, 2 * SCALE**2)
        closed = closed / 2 - mean_kernel(MU - LOC, variance + SCALE**2)
        loc, scale = normal
        values = {LOC.name: loc, SCALE.name: scale}
        if self.bandwidth is None:
            return Form(closed.xreplace({_WIDTH: SCALE}), values=values)
        return Form(closed, values={**values, _WIDTH.name: self.bandwidth})

    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        terms = _prior_terms(target, self.bandwidth)
        width, within_prior = (column.to(mu.device)[rows] for column in terms)
        if _is_normal(family):
            variance = sigma**2 if family.marginal.has_scale else 0 * sigma**2
            within_q = _normal_embedding(0 * mu, 2 * variance, width)
            cross = _embedding(target.distribution(rows), mu, width, variance)
            return (within_q + within_prior) / 2 - cross
        q_at = functools.partial(Univariate.of_family, family.marginal)
        q = q_at(mu, sigma)
        within_q = _mean_kernel(q, q_at, (mu, sigma), width)
        if normal := target.normal(logarithmic=False):
            loc, scale = (target.column(x).to(mu.device)[rows] for x in normal)
            cross = _embedding(q, loc, width, scale**2)
        else:
            cross = _mean_kernel_with_prior(q, target, rows, width)
        return (within_q + within_prior) / 2 - cross

    def repulsion(self, sites: Sequence[Site], like: Tensor) -> "Repulsion":
        """The force on particles whose rows hold the weights of `sites`, in the dtype of `like`."""
        return Repulsion(self, sites, like)

    def prior_and_width(self, site: Site) -> tuple[Target, Value]:
        """One parameter's prior, and the kernel's width along each of its weights."""
        target = Target(self._density(Dirac(), site))
        width, _ = _prior_terms(target, self.bandwidth)
        return target, width.view(target.shape)

    @property
    def sees_dependence(self) -> bool:
        return False

    def _repr_arguments(self) -> str:
        return f", bandwidth={self.bandwidth:g}" if self.bandwidth else ""


def _is_normal(family: Family) -> bool:
    """Whether its members are Gaussian in theta, counting a point as one of no variance."""
    marginal = family.marginal
    return marginal.is_point or (marginal.is_gaussian and not marginal.multiplicative)


@functools.lru_cache(maxsize=256)
def _prior_terms(target: Target, bandwidth: float | None) -> tuple[Tensor, Tensor]:
    """Columns of the kernel's width, and of its mean over two draws from the prior."""
    width = target.column(bandwidth or target.moments()[1])
    if not width.isfinite().all():
        prior = target.distribution(target.rows)
        central = prior.theta(prior.centre + prior.scale) - prior.theta(prior.centre - prior.scale)
        width = width.where(width.isfinite(), central / 2)
    if normal := target.normal(logarithmic=False):
        return width, _normal_embedding(0 * width, 2 * target.column(normal[1]) ** 2, width)
    within_prior = target.map_rows(
        lambda rows: _mean_kernel_with_prior(target.distribution(rows), target, rows, width[rows])
    )
    return width, target.column(within_prior)


def _normal_embedding(gap: Tensor, variance: Tensor, width: Tensor) -> Tensor:
    """The kernel's mean when the difference of its arguments is N(gap, variance)."""
    spread = width**2 + variance
    return width * spread.rsqrt() * (-(gap**2) / (2 * spread)).exp()


def _embedding(first: Univariate, at: Tensor, width: Tensor, variance: Tensor) -> Tensor:
    """The kernel's mean between `first` and N(at, variance)."""
    marks = (at + (width**2 + variance).sqrt() * at.new_tensor(_BUMP_EDGES)).detach()
    domain = first.cut_at(marks)
    return domain.mean(lambda x: _normal_embedding(first.theta(x) - at, variance, width))


def _mean_kernel_with_prior(
    first: Univariate, target: Target, rows: Tensor, width: Tensor
) -> Tensor:
    return _mean_kernel(first, lambda i: target.distribution(i[:, 0]), (rows[:, None],), width)


def _mean_kernel(
    first: Univariate,
    second_at: Callable[..., Univariate],
    columns: tuple[Tensor, ...],
    width: Tensor,
) -> Tensor:
    """The kernel's mean between `first` and `second_at(*columns)`, as a nested integral.

    The second distribution comes as a function of its parameters, so that it can be rebuilt with
    one row for each node of the outer integral.
    """
    with torch.no_grad():
        second = second_at(*columns)
        ends = [end for end in (second.low, second.high) if math.log1p(end.abs().max()) < 100]
        bumps = torch.cat([second.theta(second.centre), *ends], 1)
        cuts = (bumps[:, :, None] + width[:, :, None] * width.new_tensor(_BUMP_EDGES)).flatten(1)
    rule = first.cut_at(torch.cat([second.marks.detach(), cuts], 1)).rule(first.log_density)
    mass = first.masses(rule)
    matters = rule.live & ((mass > 1e-14) | (rule.dx == 0))  # an empty panel still has a gradient

    def inner_integral(*vectors: Tensor) -> Tensor:
        at, width, *parameters = (vector[:, None] for vector in vectors)
        return _embedding(second_at(*parameters), at, width, 0 * width)[:, 0]

    vectors = (x.expand_as(mass)[matters] for x in (first.theta(rule.x), width, *columns))
    heights = torch.zeros_like(mass).masked_scatter(matters, in_chunks(inner_integral, *vectors))
    return (mass * heights).sum(1, keepdim=True)


class Repulsion:
    """The force that an MMD puts on particles: away from each other, and towards the prior.

    It uses one Gaussian kernel over all the weights of `sites` (Wild et al., 2023). The default
    width along a weight is the prior's sd times the root of the number of weights, so that two
    draws from the prior are about as alike in any dimension.
    """

    def __init__(self, mmd: MMD, sites: Sequence[Site], like: Tensor) -> None:
        targets, widths = zip(*map(mmd.prior_and_width, sites), strict=True)
        self._width = per_weight(widths, sites, like)
        if mmd.bandwidth is None:
            self._width = self._width * math.sqrt(len(self._width))
        normals = [target.normal(logarithmic=False) for target in targets]
        if all(normals):  # the prior's kernel embedding is then one wider Gaussian bump
            loc, scale = (per_weight(x, sites, like) for x in zip(*normals, strict=True))
            self._prior_points, self._prior_width = loc[None], torch.hypot(self._width, scale)
        else:
            points = [
                _stratified_draws(target, site) for target, site in zip(targets, sites, strict=True)
            ]
            self._prior_points, self._prior_width = torch.cat(points, 1).to(like), self._width
        self._prior_height = (self._width / self._prior_width).log().sum().exp()

    def __call__(self, particles: Tensor, others: Tensor | None = None) -> Tensor:
        """Each row's gradient of its mean kernel with the others, less that with the prior."""
        to_prior = _kernel_grad(particles, self._prior_points, self._prior_width)
        others = particles if others is None else others
        return _kernel_grad(particles, others, self._width) - self._prior_height * to_prior


def _kernel_grad(at: Tensor, others: Tensor, width: Tensor) -> Tensor:
    """The gradient in each row of `at` of its mean kernel with the rows of `others`."""
    centre = others.mean(0)  # distances come from products, which would cancel far from 0
    at, others = (at - centre) / width, (others - centre) / width
    half_squares, grads = -others.square().sum(1) / 2, []
    for rows in at.split(max(1, _MOST_PAIRS // len(others))):
        exponent = torch.addmm(half_squares, rows, others.T)
        kernel = exponent.sub_(rows.square().sum(1, keepdim=True) / 2).clamp_(-80.0, 0.0).exp_()
        grads.append(kernel @ others - rows * kernel.sum(1, keepdim=True))
    return torch.cat(grads) / (len(others) * width)


def _stratified_draws(target: Target, site: Site) -> Tensor:
    """A Latin hypercube sample of the prior: each weight takes even quantiles in a random order."""
    prior = target.distribution(target.rows)
    rule = prior.rule(prior.log_density)
    levels = (torch.arange(_PRIOR_POINTS, dtype=torch.float64, device="cpu") + 0.5) / _PRIOR_POINTS
    points = prior.theta(quantiles(rule.x, prior.masses(rule), torch.special.ndtri(levels)))
    rows = target.rows.view(target.shape).expand(site.shape).flatten()
    return points[rows[None], torch.rand(_PRIOR_POINTS, site.size, device="cpu").argsort(0)]
