"""The Kullback-Leibler divergence to a prior, and to several priors within one correlated block."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.devices import widest_dtype
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Family, Site, per_weight
from priorwise.objective.penalties.form import Form, check_shapes
from priorwise.objective.penalties.own import OwnPriors
from priorwise.objective.penalties.penalty import Penalty
from priorwise.objective.priors import as_prior
from priorwise.objective.priors.prior import (
    LINE,
    LOC,
    NORMAL,
    POSITIVES,
    SCALE,
    Density,
    Prior,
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
        low, high = density.support
        lowest_weight, highest_weight = POSITIVES if positive else LINE
        covered = low <= lowest_weight and high >= highest_weight
        # Outside a model a point stays where it is given. In training nothing keeps it inside.
        if not covered and (site or not family.is_point):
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
        if self.prior.is_coupled(site) or density.function:
            return None
        return _form(density, family)

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        return _marginal_kl(self.density(family.marginal, None), mu, sigma, family)

    def value(self, q: Block) -> Tensor:
        # The marginals' KLs, and the dependence on each side (Remark 3 of Wolinski et al.).
        return self.value_on(q, q.sites) + q.family.dependence(q)

    def value_on(self, q: Block, sites: Sequence[Site]) -> Tensor:
        """The part of the value that belongs to these sites. It omits the dependence within `q`."""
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
            density = _pooled_density([densities[site] for site in pool], pool, mu)
            total = total + _marginal_kl(density, mu, sigma, families[pool[0]]).sum()
        return torch.as_tensor(total)

    @property
    def entropy_weight(self) -> float:
        return 1.0

    @property
    def kl_prior(self) -> Prior:
        return self.prior

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return sympy.S.One, sympy.S.One

    def is_proper_kl(self, site: Site) -> bool:
        prior = self.prior
        return (prior.for_positive_weights(site) if site.positive else prior.at(site)).proper

    def __repr__(self) -> str:
        return f"KL({self.prior!r})"


def _pooled_density(densities: list[Density], sites: list[Site], mu: Tensor) -> Density:
    """One density for the sites' joined weights. Only normal ones may differ from each other."""
    first = densities[0]
    if len(sites) == 1 or (first.identity and all(d.identity == first.identity for d in densities)):
        return first
    like = mu.new_empty(0, dtype=widest_dtype(mu))
    loc = per_weight([density.values[LOC.name] for density in densities], sites, like)
    scale = per_weight([density.values[SCALE.name] for density in densities], sites, like)
    return normal(loc, scale)


def _marginal_kl(density: Density, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
    """The KL of each weight's marginal to `density`."""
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
    _, highest_sigma = family.sigma_bounds
    closed, remainder = _derived_kl(density.log_density, family.marginal, highest_sigma)
    return Form(closed, remainder, density.values)


@functools.lru_cache(maxsize=256)
def _derived_kl(
    log_prior: sympy.Expr, family: calculus.Family, highest_sigma: float | None
) -> tuple[sympy.Expr, sympy.Expr]:
    """The KL as a closed form and a remainder. Refuses one that is infinite at allowed scales."""
    try:
        derived = calculus.kl(log_prior, family)
    except ObjectiveError:
        if highest_sigma is None:
            raise
        calculus.kl(log_prior, family, sigma=highest_sigma)  # it may be finite up to the bound
        return -family.entropy, -log_prior
    return derived.closed, derived.remainder


class ByName(Penalty):
    """The penalty on a correlated block whose parameters each have a different one, by name.

    KLs to priors on different parameters join into one KL, to the product of those priors.
    """

    def __init__(self, penalties: Mapping[str, Penalty]) -> None:
        self.penalties = dict(penalties)
        terms = [term for penalty in penalties.values() for _, term in penalty.terms]
        weights = {penalty.entropy_weight for penalty in penalties.values()}
        joint = (term for term in terms if term.sees_dependence or term.entropy_weight)
        if len(weights) > 1 or not all(isinstance(term, KL | OwnPriors) for term in joint):
            raise ObjectiveError(
                f"The correlated parameters {', '.join(penalties)} have penalties that do not "
                "join into one. Give them the same penalty, or ungrouped KLs of equal weight."
            )
        self._entropy_weight = weights.pop()

    def value(self, q: Block) -> Tensor:
        sites_of: dict[Penalty, list[Site]] = {}
        for site in q.sites:
            sites_of.setdefault(self.penalties[site.name], []).append(site)
        values = [
            weight * _value_on(term, q, sites)
            for penalty, sites in sites_of.items()
            for weight, term in penalty.terms
        ]
        return torch.stack(values).sum() + self._entropy_weight * q.family.dependence(q)

    @property
    def has_barrier(self) -> bool:
        return any(penalty.has_barrier for penalty in self.penalties.values())

    @property
    def sees_dependence(self) -> bool:
        return self._entropy_weight > 0

    def at_site(self, site: Site) -> Penalty:
        return self.penalties[site.name]

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return sympy.S.One, sympy.S.One

    def is_proper_kl(self, site: Site) -> bool:
        return self.penalties[site.name].is_proper_kl(site)

    def __repr__(self) -> str:
        return repr(self.penalties)


def _value_on(term: Penalty, q: Block, sites: list[Site]) -> Tensor:
    """A term's value on some sites of `q`, without the dependence within `q`."""
    if isinstance(term, KL):  # its prior may correlate the weights, so it needs their covariance
        return term.value_on(q, sites)
    places = q.places(sites)
    return term.value(Block(q.family.at(None), tuple(sites), q.mu[places], q.sigma[places]))
