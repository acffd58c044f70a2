"""A fitted posterior as the prior of the next fit."""

from collections.abc import Sequence

import sympy
from torch import Tensor

from priorwise.calculus import MU, SIGMA, THETA, Z
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Correlated
from priorwise.objective.priors.base import LINE, LOC, POSITIVES, SCALE, Density, Prior, normal
from priorwise.objective.priors.joint import normal_coupling

_MEDIAN = sympy.Symbol("loc", positive=True)


class FittedPrior(Prior):
    """Each parameter's prior is its posterior, found by name, with any correlations."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._homes = {site.name: q for q in blocks for site in q.sites}
        self._densities: dict[Site | None, Density] = {}  # autograd asks at every step

    def _home(self, site: Site | None) -> Block:
        if site is None or site.name not in self._homes:
            missing = "outside a model" if site is None else f"for {site.name!r}"
            raise ObjectiveError(
                f"The earlier posterior has no value {missing}. Use it on its own parameters, "
                "and give the others their own penalty: penalty={pattern: ...}."
            )
        return self._homes[site.name]

    def at(self, site: Site | None) -> Density:
        if site not in self._densities:
            self._densities[site] = self._density(site)
        return self._densities[site]

    def _density(self, site: Site | None) -> Density:
        q = self._home(site)
        own, mu, sigma = next(found for found in q.by_site() if site and found[0].name == site.name)
        family = q.family.at(own).marginal
        sigma = sigma.where(sigma > 0, 1.0)  # an embedding's padding row, which no fit moves
        if site and own.shape != site.shape:
            raise ObjectiveError(
                f"{own.name!r} had shape {own.shape} in the earlier fit, and has {site.shape} "
                "now. Use the same model."
            )
        if family.log_density is None or not family.support[1].is_infinite:
            raise ObjectiveError(
                f"{own.name!r} was fitted with {q.family!r}, which rules out all other values, so "
                "it cannot be a prior. Fit it with 'gaussian', or give it another penalty."
            )
        if site and own.positive and not site.positive:
            raise ObjectiveError(f"{own.name!r} was positive. Give it family='lognormal' again.")
        if family.is_gaussian and not own.positive:
            return normal(mu, sigma)
        (z,) = sympy.solve(family.weight - THETA, Z, check=False)
        log_density = family.log_density.subs(Z, z) + sympy.log(z.diff(THETA))
        log_density = log_density.subs({MU: _MEDIAN if own.positive else LOC, SIGMA: SCALE})
        values, support = {"loc": mu, "scale": sigma}, POSITIVES if own.positive else LINE
        return Density(sympy.expand_log(log_density, force=True), values, support=support)

    def is_coupled(self, site: Site | None) -> bool:
        return isinstance(self._home(site).family, Correlated)

    def coupling(self, q: Block, sites: Sequence[Site]) -> Tensor | float:
        homes = [self._home(site) for site in sites if self.is_coupled(site)]
        return sum(_coupling(q, sites, home) for home in {id(h): h for h in homes}.values())

    def __repr__(self) -> str:
        return "earlier posterior"


def _coupling(q: Block, sites: Sequence[Site], prior: Block) -> Tensor:
    """E_q[log of the prior's marginals - log prior], for a prior that is a correlated Gaussian."""
    kinds = {site.name: site.positive for site in sites}
    for site in prior.sites:
        moments_known = not site.positive or q.family.marginal.is_gaussian or not q.sigma.any()
        if kinds.get(site.name) != site.positive or not moments_known:
            raise ObjectiveError(
                f"The earlier posterior correlates {', '.join(s.name for s in prior.sites)}, so "
                "they must share one penalty and one family again. Use the same family as before."
            )
    order, earlier = q.places(prior.sites), prior.family.covariance(prior)
    return normal_coupling(q, order, prior.location, earlier, (prior.location, earlier.variances()))
