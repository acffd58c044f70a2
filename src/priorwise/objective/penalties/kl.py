"""The Kullback-Leibler divergence to a prior."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Family
from priorwise.objective.formulas import evaluate
from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.form import Form
from priorwise.objective.priors import Density, as_prior
from priorwise.objective.priors.base import LINE, POSITIVES
from priorwise.objective.quadrature import expectation


class KL(Penalty):
    """KL(q, prior) = E_q[log q - log prior]: the penalty that makes a fit Bayesian.

    `prior` is a log-density in `theta`, a torch distribution or one of `pw.priors`. For the
    Dirac family the entropy is left out, which leaves -log prior(mu).

    >>> KL("-theta**2/2")(1.0, 1.0)
    tensor(0.5000, dtype=torch.float64)
    """

    def __init__(self, prior: Any, constants: Mapping[str, float] | None = None) -> None:
        self.prior = as_prior(prior, constants)

    def density(self, family: calculus.Family, site: Site | None) -> Density:
        """The prior's density, if it covers every weight that the family can draw."""
        positive = family.multiplicative or bool(site and site.positive)
        density = self.prior.for_positive_weights(site) if positive else self.prior.at(site)
        (low, high), needed = density.support, POSITIVES if positive else LINE
        # Outside a model a point has a value of its own; in training nothing keeps it inside.
        if (low > needed[0] or high < needed[1]) and (site or not family.is_point):
            remedy = (
                "Use family='lognormal' or 'gamma', or declare the parameter pw.Positive"
                if (low, high) == POSITIVES
                else "Use a prior with soft edges, such as pw.priors.GeneralisedNormal(8, scale)"
            )
            raise ObjectiveError(
                f"The prior {self.prior!r} has mass only from {low:g} to {high:g}, and weights "
                f"of the {family!r} family go outside, so the KL is infinite. {remedy}."
            )
        return density

    def form(self, family: Family, site: Site | None) -> Form | None:
        density = self.density(family.marginal, site)
        return None if self.prior.is_coupled(site) or density.function else _form(density, family)

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        return self._marginal(mu, sigma, family, None)

    def value(self, q: Block) -> Tensor:
        sums = [self._marginal(m, s, q.family.at(site), site).sum() for site, m, s in q.by_site()]
        # The marginals' KLs, and the dependence on each side (Remark 3 of Wolinski et al.).
        return torch.stack(sums).sum() + q.family.dependence(q) + self.prior.coupling(q)

    def _marginal(self, mu: Tensor, sigma: Tensor, family: Family, site: Site | None) -> Tensor:
        marginal = family.marginal
        density = self.density(marginal, site)
        if density.function:
            Form(sympy.S.Zero, values=density.values).check(family, site)
            entropy = evaluate(marginal.entropy, {"mu": mu, "sigma": sigma}, mu)
            value = -entropy - expectation(density.function, density.values, mu, sigma, marginal)
        else:
            value = _form(density, family)(mu, sigma, family)
        if marginal.is_point and density.support != LINE:
            return value.masked_fill(
                (mu < density.support[0]) | (mu > density.support[1]), torch.inf
            )
        return value

    @property
    def entropy_weight(self) -> float:
        return 1.0

    def is_proper_kl(self, site: Site) -> bool:
        prior = self.prior
        return (prior.for_positive_weights(site) if site.positive else prior.at(site)).proper

    def __repr__(self) -> str:
        return f"KL({self.prior!r})"


def _form(density: Density, family: Family) -> Form:
    highest = family.sigma_bounds[1]
    return Form(*_derived(density.log_density, family.marginal, highest), density.values)


@functools.lru_cache(maxsize=256)
def _derived(
    log_prior: sympy.Expr, family: calculus.Family, highest_sigma: float | None
) -> tuple[sympy.Expr, sympy.Expr]:
    try:
        derived = calculus.kl(log_prior, family)
    except ObjectiveError:
        if highest_sigma is None:
            raise
        calculus.kl(log_prior, family, sigma=highest_sigma)  # it may be finite up to the bound
        return -family.entropy, -log_prior
    return derived.closed, derived.remainder
