"""The Kullback-Leibler divergence to a prior."""

import functools
from collections.abc import Mapping
from typing import Any

import sympy
from torch import Tensor

from priorwise import calculus
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Family
from priorwise.objective.penalties.base import Penalty
from priorwise.objective.penalties.form import Form
from priorwise.objective.priors import as_prior


class KL(Penalty):
    """KL(q, prior) = E_q[log q - log prior]: the penalty that makes a fit Bayesian.

    `prior` is a log-density in `theta`, a torch distribution or `FanIn()`. For the Dirac
    family the entropy is left out, which leaves -log prior(mu).

    >>> KL("-theta**2/2")(1.0, 1.0)
    tensor(0.5000, dtype=torch.float64)
    """

    def __init__(self, prior: Any, constants: Mapping[str, float] | None = None) -> None:
        self.prior = as_prior(prior, constants)

    def form(self, family: Family, site: Site | None) -> Form | None:
        return None if self.prior.is_coupled(site) else self._per_weight(family, site)

    def _per_weight(self, family: Family, site: Site | None) -> Form:
        density = self.prior.at(site)
        return Form(*_derived(density.log_density, family.marginal), density.values)

    def value(self, q: Block) -> Tensor:
        # The marginals' KLs, and the dependence on each side (Remark 3 of Wolinski et al.).
        return super().value(q) + q.family.dependence(q) + self.prior.coupling(q)

    def is_proper_kl(self, site: Site) -> bool:
        return self.prior.at(site).proper

    def __repr__(self) -> str:
        return f"KL({self.prior!r})"


@functools.lru_cache(maxsize=256)
def _derived(log_prior: sympy.Expr, family: calculus.Family) -> tuple[sympy.Expr, sympy.Expr]:
    derived = calculus.kl(log_prior, family)
    return derived.closed, derived.remainder
