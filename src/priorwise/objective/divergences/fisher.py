"""The Fisher divergence, which compares the gradients of log-densities."""

import functools
import math

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA
from priorwise.calculus.analysis.expectation import expectation, has_expectation
from priorwise.objective.block import Block, per_weight
from priorwise.objective.divergences.base import DivergencePenalty
from priorwise.objective.divergences.target import Target
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.prior import LINE, LOC, SCALE
from priorwise.quadrature.log_space import Univariate, in_same_variable


class Fisher(DivergencePenalty):
    """The Fisher divergence, E_q[(d/dtheta (log q - log prior))**2] (Hyvarinen, 2005).

    It needs no normaliser, so the prior may be improper. From N(mu, 1) to N(0, 1) it is mu**2:

    >>> Fisher("-theta**2/2")(2.0, 1.0)
    tensor(4., dtype=torch.float64)
    """

    needs_proper_prior = False
    remedy = (
        "It needs both log-densities to have slopes with a finite mean square, so no jump, pole "
        "or sharp cusp. Use family='gaussian' and a smooth prior, or pw.KL(prior)."
    )

    def _closed_form(self, family: Family, target: Target) -> Form | None:
        """By parts, it is the family's information plus E[score**2 + 2 score'] of the prior."""
        marginal, density = family.marginal, target.density
        steep = target.has_pole(lambda prior, x: (prior.score(x) * prior.scale).square().log1p())
        if steep or (not marginal.multiplicative and _information(marginal).is_infinite):
            raise self._infinite_error(family)
        if marginal.multiplicative or density.function or density.support != LINE:
            return None
        closed = _information(marginal) / SIGMA**2
        if (normal := target.normal(logarithmic=False)) and marginal.variance.is_finite:
            loc, scale = normal
            closed += ((MU - LOC) ** 2 + marginal.variance * SIGMA**2) / SCALE**4 - 2 / SCALE**2
            return Form(closed, values={LOC.name: loc, SCALE.name: scale})
        score = density.log_density.diff(THETA)
        # A kink would put a point mass into score', and a mixture's is too spiky to sample.
        if not score.is_rational_function(THETA):
            return None
        remainder = score**2 + 2 * score.diff(THETA)
        if remainder.is_polynomial(THETA) and has_expectation(remainder, marginal, SIGMA):
            mean, remainder = expectation(sympy.expand(remainder), marginal, SIGMA)
            closed += mean
        return Form(closed, remainder, density.values)

    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        q, prior = Univariate.of_family(family.marginal, mu, sigma), target.distribution(rows)
        covered = prior.covers(q)
        q, prior = in_same_variable(q, prior)
        unit = q.scale.detach()

        def log_weight(x: Tensor) -> Tensor:
            # A score in theta is the score in x = log(theta), divided by theta.
            return q.log_density(x) - 2 * x if q.logarithmic else q.log_density(x)

        def squared_gap(x: Tensor) -> Tensor:
            return (unit * (q.score(x) - prior.score(x))) ** 2

        rule = q.cut_at(prior.marks).rule(lambda x: log_weight(x) + squared_gap(x).log1p())
        value = rule.integral(log_weight(rule.x), squared_gap(rule.x)) / unit**2
        return value.where(covered, math.inf)

    def _joint_value(self, q: Block) -> Tensor:
        # A weight's joint score is its marginal score plus independent noise of this variance.
        extra = q.family.covariance(q).precisions() - q.sigma**-2
        exponent = 2 * (q.sigma**2 - q.location)  # log E[theta**-2], for a positive weight
        positive = per_weight([float(site.positive) for site in q.sites], q.sites, q.mu)
        return self._sum_of_marginals(q) + extra @ (positive * exponent).exp()


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _information(family: calculus.Family) -> sympy.Expr:
    """The Fisher information of the family's standard noise: its mean squared score."""
    noise = Univariate.standard(family)
    for end, inward in zip(family.support, (1, -1), strict=True):
        if end.is_finite:  # the density must leave its end faster than a straight line does
            steps = noise.scale.new_tensor([[1e-3, 1e-5]])
            near, nearer = noise.log_density(float(end) + inward * steps)[0]
            if near - nearer < 1.01 * math.log(100):
                return sympy.oo
    found = float(noise.mean(lambda z: noise.score(z) ** 2))
    simple = sympy.Rational(found).limit_denominator(1000)
    return simple if abs(simple - found) < 1e-9 else sympy.Rational(repr(found))
