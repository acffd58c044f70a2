"""Priors made wider or narrower: by stretching the weight, or by a power of the density."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.engine.groups import ParameterGroup
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.penalties import ByName
from priorwise.objective.penalties.penalty import Penalty, Sum
from priorwise.objective.priors.prior import LOC, SCALE, Density, Prior, normal

_STRETCH = sympy.Symbol("prior scale", positive=True)


def penalties_of(parts: Sequence[ParameterGroup]) -> dict[Site, Penalty]:
    """Each parameter's whole penalty, with the defaults filled in."""
    found = {}
    for part in parts:
        whole = Sum(*part.penalty.terms, *part.repulsions) if part.repulsions else part.penalty
        for site in part.sites:
            found[site] = whole.penalties[site.name] if isinstance(whole, ByName) else whole
    return found


def is_normal(density: Density) -> bool:
    return density.log_density == normal(0.0, 1.0).log_density


@dataclass(frozen=True, repr=False)
class Stretched(Prior):
    """`prior`, `scale` times as wide about its centre. That of a positive weight is left alone."""

    prior: Prior
    scale: float

    def at(self, site: Site | None) -> Density:
        if self.prior.is_coupled(site):
            raise ObjectiveError(
                f"{self.prior!r} correlates the weights, so prior_scales cannot widen it. "
                "Sweep the factor alone."
            )
        own = self.prior.at(site)
        if is_normal(own):  # which divergences have closed forms for
            return normal(own.values[LOC.name], self.scale * own.values[SCALE.name])
        centre = LOC if LOC.name in own.values else sympy.S.Zero
        values = {**own.values, _STRETCH.name: self.scale}
        if function := own.function:

            def stretched(theta: Tensor, **given: Any) -> Tensor:
                del given[_STRETCH.name]
                middle = given.get(LOC.name, 0.0)
                return function(middle + (theta - middle) / self.scale, **given) - math.log(
                    self.scale
                )

            return dataclasses.replace(own, values=values, function=stretched)
        formula = own.log_density.xreplace({THETA: centre + (THETA - centre) / _STRETCH})
        return dataclasses.replace(own, values=values, log_density=formula - sympy.log(_STRETCH))

    def for_positive_weights(self, site: Site | None) -> Density:
        return self.prior.for_positive_weights(site)

    def __repr__(self) -> str:
        return f"{self.prior!r}{f' widened {self.scale:.4g} times' * (self.scale != 1)}"


def stretched(penalties: Mapping[Site, Penalty], scale: float) -> dict[str, Penalty]:
    """By name, each with its prior `scale` times as wide."""
    made: dict[Penalty, Penalty] = {}  # parameters that shared a penalty still do
    for penalty in dict.fromkeys(penalties.values()):
        terms = [(weight, _with_wider_prior(term, scale)) for weight, term in penalty.terms]
        made[penalty] = terms[0][1] if terms[0][0] == len(terms) == 1 else Sum(*terms)
    return {site.name: made[penalty] for site, penalty in penalties.items()}


def _with_wider_prior(term: Any, scale: float) -> Penalty:
    if not isinstance(getattr(term, "prior", None), Prior):
        raise ObjectiveError(
            f"{term!r} names no prior for prior_scales to widen. Write it as pw.KL(prior), which "
            "pw.explain finds, or sweep the factor alone."
        )
    term = copy.copy(term)
    term.prior = Stretched(term.prior, scale)
    return term
