"""The Kullback-Leibler divergence to a prior."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.formulas.tensors import widest_dtype
from priorwise.objective.block import Block, Site, per_weight
from priorwise.objective.families import Family
from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.form import Form, check_shapes
from priorwise.objective.priors import Density, Prior, as_prior
from priorwise.objective.priors.base import (
    LINE,
    LOC,
    NORMAL,
    POSITIVES,
    SCALE,
    density_under,
    normal,
)
from priorwise.quadrature import expectation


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
        density = density_under(self.prior, family, site)
        positive = family.multiplicative or bool(site and site.positive)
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
        return _marginal(self.density(family.marginal, None), mu, sigma, family)

    def value(self, q: Block) -> Tensor:
        # The marginals' KLs, and the dependence on each side (Remark 3 of Wolinski et al.).
        return self.share(q, q.sites) + q.family.dependence(q)

    def share(self, q: Block, sites: Sequence[Site]) -> Tensor:
        """The part of the value that belongs to some sites: all but the dependence within `q`."""
        families = {site: q.family.at(site) for site in sites}
        densities = {site: self.density(families[site].marginal, site) for site in sites}
        for site, density in densities.items():
            check_shapes(density.values, site)

        def key(site: Site) -> Hashable | None:
            density = densities[site]
            shared = NORMAL if density.log_density == NORMAL else density.identity
            return None if shared is None else (shared, families[site])

        total = self.prior.coupling(q, sites)
        for pool, mu, sigma in q.pooled(key, sites):
            density = _side_by_side([densities[site] for site in pool], pool, mu)
            total = total + _marginal(density, mu, sigma, families[pool[0]]).sum()
        return torch.as_tensor(total)

    @property
    def entropy_weight(self) -> float:
        return 1.0

    @property
    def kl_prior(self) -> Prior:
        return self.prior

    def is_proper_kl(self, site: Site) -> bool:
        prior = self.prior
        return (prior.for_positive_weights(site) if site.positive else prior.at(site)).proper

    def __repr__(self) -> str:
        return f"KL({self.prior!r})"


def _side_by_side(densities: list[Density], sites: list[Site], mu: Tensor) -> Density:
    """One density for the sites' joined weights. Only normals can differ from each other."""
    first = densities[0]
    if len(sites) == 1 or (first.identity and all(d.identity == first.identity for d in densities)):
        return first
    like = mu.new_empty(0, dtype=widest_dtype(mu))
    columns = ([density.values[symbol.name] for density in densities] for symbol in (LOC, SCALE))
    return normal(*(per_weight(column, sites, like) for column in columns))


def _marginal(density: Density, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
    marginal = family.marginal
    if density.function:
        entropy = evaluate(marginal.entropy, {"mu": mu, "sigma": sigma}, mu)
        value = -entropy - expectation(density.function, density.values, mu, sigma, marginal)
    else:
        value = _form(density, family)(mu, sigma, family)
    if marginal.is_point and density.support != LINE:
        low, high = density.support
        return value.masked_fill((mu < low) | (mu > high), torch.inf)
    return value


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
