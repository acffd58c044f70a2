"""The KL in the other direction, and the sum of both directions."""

import math

import sympy
import torch
from torch import Tensor

from priorwise.calculus import SIGMA
from priorwise.objective.block import Block, Site, per_weight
from priorwise.objective.divergences.base import FLOOR, DivergencePenalty, normal_symbols
from priorwise.objective.divergences.target import Target, is_finite
from priorwise.objective.families import Family
from priorwise.objective.penalties import KL, Form
from priorwise.objective.priors.prior import SCALE
from priorwise.quadrature.log_space import Univariate, in_same_variable


class ReverseKL(DivergencePenalty):
    """The reverse KL, KL(prior, q) = E_prior[log prior - log q] (Kullback and Leibler, 1951).

    It makes the posterior cover the prior. From N(mu, 1) to N(0, 1) it is mu**2 / 2:

    >>> ReverseKL("-theta**2/2")(1.0, 1.0)
    tensor(0.5000, dtype=torch.float64)
    """

    remedy = (
        "The prior has mass where the family has none, or too little. Use a prior with lighter "
        "tails, a family with heavier ones such as 'student-t', or pw.Renyi(prior, alpha=0.5)."
    )

    def _closed_form(self, family: Family, target: Target) -> Form | None:
        """A Gaussian family sees only the prior's mean and variance."""
        logarithmic = family.marginal.multiplicative
        if not family.marginal.is_gaussian:
            return None
        if logarithmic and target.density.support[0] < 0:
            raise self._infinite_error(family)
        loc, scale = target.moments(logarithmic)
        if not is_finite(scale):
            raise self._infinite_error(family)
        q_mean, prior_mean, values = normal_symbols(loc, scale, logarithmic)
        closed = ((q_mean - prior_mean) ** 2 + SCALE**2) / SIGMA**2 / 2 - sympy.S.Half
        closed += sympy.log(SIGMA) - sympy.log(SCALE)
        if target.normal(logarithmic):
            return Form(closed, values=values)
        # Any other prior adds its divergence from the Gaussian with those moments.
        mu, sigma = target.column(loc), target.column(scale)
        mu = mu.exp() if logarithmic else mu
        floor = target.map_rows(lambda i: self._integrate(family, target, i, mu[i], sigma[i]))
        return Form(closed + FLOOR, values={**values, FLOOR.name: floor})

    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        q, prior = Univariate.of_family(family.marginal, mu, sigma), target.distribution(rows)
        covered = q.covers(prior)
        q, prior = in_same_variable(q, prior)
        # A sharp posterior's log-density bends within a few sigma of its centre.
        steps = q.scale * mu.new_tensor([-30.0, -4.0, 0.0, 4.0, 30.0])
        bends = q.theta(q.centre + (steps.clamp(-100, 100) if q.logarithmic else steps))
        domain = prior.cut_at(torch.cat([q.marks, bends], 1))
        value = domain.mean(lambda x: prior.log_density(x) - q.log_density(x))
        return value.where(covered, math.inf)

    def _joint_value(self, q: Block) -> Tensor:
        """The marginals' value, with the joint Gaussian's cross-entropy in place of theirs."""
        moments = [
            self._plan(q.family.at(site), site).target.moments(site.positive) for site in q.sites
        ]
        loc, scale = zip(*moments, strict=True)
        gap = q.location - per_weight(loc, q.sites, q.mu)
        variances = per_weight(scale, q.sites, q.mu) ** 2
        covariance = q.family.covariance(q)
        joint = covariance.precisions() @ variances + covariance.mahalanobis(gap[:, None])
        independent = ((variances + gap**2) / q.sigma**2).sum()
        return self._sum_of_marginals(q) + (joint - independent) / 2 - q.family.dependence(q)


class Jeffreys(ReverseKL):
    """The symmetric KL, KL(q, prior) + KL(prior, q) (Jeffreys, 1946).

    From N(mu, 1) to N(0, 1) it is mu**2:

    >>> Jeffreys("-theta**2/2")(1.0, 1.0)
    tensor(1., dtype=torch.float64)
    """

    remedy = (
        "Each of the prior and the family must cover the other's support and tails. Use a prior "
        "and a family of like tails, pw.KL(prior), or pw.Renyi(prior, alpha=0.5)."
    )

    @property
    def _forward(self) -> KL:
        return KL(self.prior)

    def form(self, family: Family, site: Site | None) -> Form | None:
        reverse, forward = super().form(family, site), self._forward.form(family, site)
        if reverse is None or forward is None:
            return None
        return reverse + forward

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        return super().each(mu, sigma, family) + self._forward.each(mu, sigma, family)

    def value(self, q: Block) -> Tensor:
        return super().value(q) + self._forward.value(q)
