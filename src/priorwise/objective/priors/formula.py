"""A prior given by its log-density."""

import functools
from collections.abc import Mapping

import sympy

from priorwise import calculus
from priorwise.objective.block import Site
from priorwise.objective.priors.base import Density, Prior


class FormulaPrior(Prior):
    """exp(log_density), which need not be normalised or even integrable."""

    def __init__(
        self, log_density: str | sympy.Expr, constants: Mapping[str, float] | None = None
    ) -> None:
        if isinstance(log_density, str):
            log_density = calculus.parse(log_density, variables=("theta",), constants=constants)
        self.log_density: sympy.Expr = log_density

    @functools.cached_property
    def _density(self) -> Density:
        log_normaliser = calculus.log_normaliser(self.log_density)
        if log_normaliser is None:
            return Density(self.log_density, proper=False)
        return Density(self.log_density - log_normaliser)

    def at(self, site: Site | None) -> Density:
        return self._density

    def __repr__(self) -> str:
        return repr(calculus.to_text(self.log_density))
