"""Priors made wider or narrower about their centres, for a sweep's `prior_scales`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor

from priorwise.calculus import THETA
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.penalties.penalty import Penalty, Sum
from priorwise.objective.priors.prior import LOC, SCALE, Density, Prior, normal

_STRETCH = sympy.Symbol("prior scale", positive=True)


def is_normal(density: Density) -> bool:
    """Whether it is a Gaussian, for which the divergences have closed forms."""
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
        density = self.prior.at(site)
        if is_normal(density):
            return normal(density.values[LOC.name], self.scale * density.values[SCALE.name])
        centre = LOC if LOC.name in density.values else sympy.S.Zero
        values = {**density.values, _STRETCH.name: self.scale}
        if function := density.function:

            def stretched(theta: Tensor, **given: Any) -> Tensor:
                del given[_STRETCH.name]
                middle = given.get(LOC.name, 0.0)
                return function(middle + (theta - middle) / self.scale, **given) - math.log(
                    self.scale
                )

            return dataclasses.replace(density, values=values, function=stretched)
        formula = density.log_density.xreplace({THETA: centre + (THETA - centre) / _STRETCH})
        return dataclasses.replace(
            density, values=values, log_density=formula - sympy.log(_STRETCH)
        )

    def for_positive_weights(self, site: Site | None) -> Density:
        return self.prior.for_positive_weights(site)

    def __repr__(self) -> str:
        if self.scale == 1:
            return repr(self.prior)
        return f"{self.prior!r} widened {self.scale:.4g} times"


def with_wider_priors(penalties: Mapping[Site, Penalty], scale: float) -> dict[str, Penalty]:
    """The penalties by parameter name, each with its prior `scale` times as wide."""
    made: dict[Penalty, Penalty] = {}  # parameters that shared a penalty still do
    for penalty in dict.fromkeys(penalties.values()):
        terms = [(weight, _with_wider_prior(term, scale)) for weight, term in penalty.terms]
        is_single = len(terms) == 1 and terms[0][0] == 1
        made[penalty] = terms[0][1] if is_single else Sum(*terms)
    return {site.name: made[penalty] for site, penalty in penalties.items()}


def _with_wider_prior(term: Penalty, scale: float) -> Penalty:
    if term.named_prior is None:
        raise ObjectiveError(
            f"{term!r} names no prior for prior_scales to widen. Write it as pw.KL(prior), which "
            "pw.explain finds, or sweep the factor alone."
        )
    return term.with_prior(Stretched(term.named_prior, scale))
