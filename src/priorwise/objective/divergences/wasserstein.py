"""The squared 2-Wasserstein distance."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.devices import anywhere
from priorwise.calculus import MU, SIGMA, U, Z
from priorwise.formulas import evaluate
from priorwise.objective.block import Block
from priorwise.objective.covariance import Cholesky, Covariance
from priorwise.objective.divergences.base import FLOOR, DivergencePenalty
from priorwise.objective.divergences.target import Target, is_finite
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.prior import LOC, SCALE
from priorwise.quadrature.adaptive import is_gamma
from priorwise.quadrature.log_space import FAR, Univariate, normal_scores

_EDGE = 1e-15  # the distance from 1 of the last probability that float64 can tell from it
_LOG_STEP = 0.5  # the trapezoid rule's error is about exp(-pi**2 / step)


class Wasserstein(DivergencePenalty):
    """The squared 2-Wasserstein distance (Villani, 2009).

    It is the least E[(theta - theta')**2] over all couplings of q with the prior. It stays finite
    as `sigma` goes to 0, and for the Dirac family it is weight decay. From N(mu, sigma**2) to
    N(0, 1) it is mu**2 + (sigma - 1)**2:

    >>> Wasserstein("-theta**2/2")(2.0, 0.5)
    tensor(4.2500, dtype=torch.float64)
    """

    compares_densities = False
    remedy = (
        "It needs the prior and the family to have a finite variance. Use lighter tails, or "
        "pw.MMD(prior), which is finite for any two distributions."
    )

    def _closed_form(self, family: Family, target: Target) -> Form | None:
        """In one dimension quantiles pair up, so any location-scale family gives a quadratic."""
        marginal = family.marginal
        mean, sd = target.moments()
        if not is_finite(sd) or marginal.variance.is_infinite:
            raise self._infinite_error(family)
        if marginal.multiplicative:
            return None
        closed = (MU - LOC) ** 2
        if marginal.is_point:
            return Form(closed + SCALE**2, values={LOC.name: mean, SCALE.name: sd})
        closed += marginal.variance * (SIGMA - SCALE) ** 2
        if marginal.is_gaussian and target.normal(logarithmic=False):
            return Form(closed, values={LOC.name: mean, SCALE.name: sd})

        def best_sigma(rows: Tensor) -> Tensor:
            """The coefficient of the prior's quantiles regressed on the noise's."""
            theta, mass, scores = _ordered_nodes(target.distribution(rows))
            centred = theta - target.column(mean)[rows]
            products = mass * centred * _noise_quantiles(marginal, scores)
            return products.sum(1, keepdim=True) / float(marginal.variance)

        scale = target.map_rows(best_sigma)
        floor = sd**2 - float(marginal.variance) * scale**2
        return Form(closed + FLOOR, values={LOC.name: mean, SCALE.name: scale, FLOOR.name: floor})

    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        """Expands the square, since only the cross term needs the coupling and it decays faster."""
        distinct, index = rows.unique(return_inverse=True)
        theta, mass, scores = (
            part[index] for part in _ordered_nodes(target.distribution(distinct))
        )
        q = Block(family, (), mu, sigma)
        if is_gamma(family.marginal):
            coupled = family.draw(q, torch.special.ndtr(scores).clamp(1e-300, 1 - _EDGE))
        else:
            at = {"mu": mu, "sigma": sigma, Z.name: _noise_quantiles(family.marginal, scores)}
            coupled = evaluate(family.marginal.weight, at, theta)
        cross = (mass * theta * (theta - 2 * coupled)).sum(1, keepdim=True)
        return family.mean(q) ** 2 + family.std(q) ** 2 + cross

    def _joint_value(self, q: Block) -> Tensor:
        """Between Gaussians, correlations enter only through trace(sqrt(scale @ cov @ scale))."""
        _, scale = self._normal_prior(q, on_logs=False)
        cov = q.family.covariance(q)
        product = type(cov)(cov.diagonal * scale**2, cov.factor * scale[:, None])
        return self._sum_of_marginals(q) - 2 * _root_trace_excess(product)


@torch.no_grad()
def _ordered_nodes(distribution: Univariate) -> tuple[Tensor, Tensor, Tensor]:
    """Values of theta in order, their masses, and their normal scores."""
    if not distribution.logarithmic:  # at a finite end, the scores run off to infinity
        steps = distribution.scale * 5.0 ** -torch.arange(1, 13, device="cpu").to(
            distribution.scale
        )
        if distribution.low.max() > -FAR:
            distribution = distribution.cut_at(distribution.low + steps)
        if distribution.high.min() < FAR:
            distribution = distribution.cut_at(distribution.high - steps)
    centre = distribution.theta(distribution.centre)
    unit = distribution.theta(distribution.centre + distribution.scale) - centre

    def log_size(x: Tensor) -> Tensor:  # of the second moment's integrand
        return (
            distribution.log_density(x) + ((distribution.theta(x) - centre) / unit).square().log1p()
        )

    rule = distribution.rule(log_size)
    mass = distribution.masses(rule)
    return distribution.theta(rule.x), mass, normal_scores(mass).where(mass > 0, 0.0)


def _noise_quantiles(family: calculus.Family, scores: Tensor) -> Tensor:
    """The family's standard noise at these normal scores."""
    if family.is_gaussian:
        return scores
    if family.quantile is not None:
        level = torch.special.ndtr(scores).clamp(_EDGE, 1 - _EDGE)
        return evaluate(family.quantile, {U.name: level}, level)
    spline = _quantile_spline(family)
    inside = scores.cpu().clamp(spline.x[0], spline.x[-1]).numpy()
    return torch.from_numpy(spline(inside)).sinh().to(scores)


@functools.lru_cache(maxsize=16)
def _quantile_spline(family: calculus.Family) -> Any:
    """A spline from a normal score to asinh of the noise, for a family with no quantile formula."""
    from scipy.interpolate import CubicSpline

    cuts = torch.linspace(-12, 12, 49, dtype=torch.float64, device="cpu").sinh()[None]
    z, mass, scores = _ordered_nodes(Univariate.standard(family).cut_at(cuts))
    z, scores = z[mass > 0], scores[mass > 0]
    rising = scores[1:] > scores.cummax(0).values[:-1] + 1e-6  # panels share their end nodes
    return CubicSpline(scores[1:][rising].numpy(), z[1:][rising].asinh().numpy())


def _root_trace_excess(matrix: Covariance) -> Tensor:
    """trace(sqrt(matrix)) less that of its diagonal, with finite gradients at equal eigenvalues."""
    variances = matrix.variances()
    if isinstance(matrix, Cholesky):
        return anywhere(torch.linalg.svdvals, matrix.factor).sum() - variances.sqrt().sum()
    # The integral of log(1 + x / t**2) over t > 0 is pi * sqrt(x), and a low-rank determinant
    # is cheap.
    low, high = (round(math.log(x.item()) / 2) for x in (matrix.diagonal.min(), variances.sum()))
    t = torch.arange(low - 20, high + 8, _LOG_STEP, device="cpu").to(variances).exp()
    rank = matrix.factor.shape[1]
    outer = (matrix.factor[:, :, None] * matrix.factor[:, None, :]).flatten(1)
    inverse = 1 / (matrix.diagonal + t[:, None] ** 2)
    inner = (inverse @ outer).view(-1, rank, rank) + torch.eye(rank, device="cpu").to(t)
    independent = (inverse * matrix.factor.square().sum(1)).log1p().sum(1)
    return _LOG_STEP / math.pi * t @ (inner.logdet() - independent)
