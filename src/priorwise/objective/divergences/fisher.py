"""The Fisher divergence."""

import functools
import math

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA
from priorwise.calculus.convergence import has_expectation
from priorwise.calculus.expectation import expectation
from priorwise.objective.block import Block, per_weight
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.divergences.law import member, on_one_line, standard
from priorwise.objective.divergences.target import Target
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.base import LINE, LOC, SCALE


class Fisher(Divergence):
    """E_q[(d/dtheta (log q - log prior))**2]. It needs no normaliser, so any prior may be improper.

    >>> Fisher("-theta**2/2")(2.0, 1.0)
    tensor(4., dtype=torch.float64)
    """

    needs_proper_prior = False
    remedy = (
        "It needs both log-densities to have slopes with a finite mean square, so no jump, pole "
        "or sharp cusp. Use family='gaussian' and a smooth prior, or pw.KL(prior)."
    )

    def _closed(self, family: Family, target: Target) -> Form | None:
        """By parts, it is the family's information plus E[score**2 + 2 score'] of the prior."""
        marginal, density = family.marginal, target.density
        steep = target.has_pole(lambda law, x: (law.score(x) * law.scale).square().log1p())
        if steep or (not marginal.multiplicative and _information(marginal).is_infinite):
            raise self._infinite(family)
        if marginal.multiplicative or density.function or density.support != LINE:
            return None
        own = _information(marginal) / SIGMA**2
        if (normal := target.normal(False)) and marginal.variance.is_finite:
            closed = ((MU - LOC) ** 2 + marginal.variance * SIGMA**2) / SCALE**4 - 2 / SCALE**2
            return Form(own + closed, values={LOC.name: normal[0], SCALE.name: normal[1]})
        score = density.log_density.diff(THETA)
        # A kink would put a point mass into score', and a mixture's is too spiky to sample.
        if not score.is_rational_function(THETA):
            return None
        rest = score**2 + 2 * score.diff(THETA)
        if rest.is_polynomial(THETA) and has_expectation(rest, marginal, SIGMA):
            closed, rest = expectation(sympy.expand(rest), marginal, SIGMA)
            own += closed
        return Form(own, rest, density.values)

    def _integrated(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        q, prior = member(family.marginal, mu, sigma), target.law(rows)
        covered = prior.covers(q)
        q, prior = on_one_line(q, prior)
        unit = q.scale.detach()

        def log_weight(x: Tensor) -> Tensor:  # a slope in theta is that in log(theta) over theta
            return q.log_density(x) - 2 * q.logarithmic * x

        def square(x: Tensor) -> Tensor:
            return (unit * (q.score(x) - prior.score(x))) ** 2

        rule = q.cut_at(prior.marks).rule(lambda x: log_weight(x) + square(x).log1p())
        value = rule.integral(log_weight(rule.x), square(rule.x)) / unit**2
        return value.where(covered, math.inf)

    def _joint(self, q: Block) -> Tensor:
        # A weight's joint score is its marginal score plus independent noise of this variance.
        extra = q.family.covariance(q).precisions() - q.sigma**-2
        exponent = 2 * (q.sigma**2 - q.location)  # log E[theta**-2], for a positive weight
        positive = per_weight([float(site.positive) for site in q.sites], q.sites, q.mu)
        return self._of_marginals(q) + extra @ (positive * exponent).exp()


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _information(family: calculus.Family) -> sympy.Expr:
    """The mean squared score of the family's standard noise."""
    law = standard(family)
    for end, inward in zip(family.support, (1, -1), strict=True):
        if end.is_finite:  # the density must leave its end faster than a straight line does
            steps = law.scale.new_tensor([[1e-3, 1e-5]])
            near, nearer = law.log_density(float(end) + inward * steps)[0]
            if near - nearer < 1.01 * math.log(100):
                return sympy.oo
    found = float(law.mean(lambda z: law.score(z) ** 2))
    simple = sympy.Rational(found).limit_denominator(1000)
    return simple if abs(simple - found) < 1e-9 else sympy.Rational(repr(found))
