"""Penalties on groups of weights, such as the group lasso and its repair."""

import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import count, refuse_unknown
from priorwise.calculus import MU, SIGMA, THETA, blocks, symbols
from priorwise.calculus.block_expectation import block_entropy
from priorwise.calculus.convergence import radial_section
from priorwise.calculus.divergence import require_expectation
from priorwise.calculus.rationals import rational
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Family
from priorwise.objective.penalties.base import Formula, Penalty, as_penalty
from priorwise.objective.penalties.form import Form, require_scale
from priorwise.objective.penalties.kl import KL
from priorwise.objective.priors.formula import FormulaPrior
from priorwise.quadrature.groups import group_expectation, named_entries


class Grouped(Penalty):
    """A formula in `mu[i]`, `sigma[i]` or `norm(mu)`, or a KL to one in `theta`, on each group.

    A group is one of a parameter's "rows" (a unit's inputs, or a whole filter), one of its
    "columns", or so many consecutive weights. In a vector such as a bias, each entry is a row.

    >>> Grouped("norm(mu)", "rows")(torch.tensor([[3.0, 4.0], [0.0, 1.0]]), family="dirac")
    tensor([5., 1.])
    """

    def __init__(
        self,
        penalty: Any,
        groups: Literal["rows", "columns"] | int = "rows",
        constants: Mapping[str, float] | None = None,
    ) -> None:
        is_formula = isinstance(penalty, str | sympy.Expr)
        self.penalty = Formula(penalty, constants) if is_formula else as_penalty(penalty)
        if groups not in ("rows", "columns"):
            if isinstance(groups, str):
                raise ObjectiveError(f"groups must be 'rows', 'columns' or a size, not {groups!r}.")
            groups = count("A group's size", groups)
        self.groups = groups
        self._formula = self._log_prior = sympy.S.Zero
        self._temperature = 0.0
        for weight, term in self.penalty.terms:
            if isinstance(term, Formula) and symbols.is_block(term.expression):
                self._formula += weight * term.expression if weight != 1 else term.expression
            elif isinstance(term, KL) and _is_on_blocks(term.prior):
                self._log_prior += sympy.Rational(repr(weight)) * term.prior.log_density  # type: ignore[attr-defined]
                self._temperature += weight
            else:
                raise ObjectiveError(
                    f"{term!r} is not a formula in a group, such as 'norm(mu)', 'mu[0]*mu[1]' or "
                    "pw.KL('-norm(theta)'). Add it outside: pw.Grouped(...) + penalty."
                )
        self._both = sympy.Tuple(self._formula, self._log_prior)
        blocks.coordinates(self._both)  # refuses a bare mu beside mu[0]
        if blocks.has_covariance(self._formula):
            raise ObjectiveError(
                "A formula in Sigma cannot be trained. Write it in sigma[i], or use the KL to "
                "the prior that pw.explain finds for it."
            )
        refuse_unknown("penalty", (symbol.name for symbol in symbols.constants_of(self._both)))

    def form(self, family: Family, site: Site | None) -> Form | None:
        """None, but this is where a fit learns early that the groups do not suit it."""
        self._check(family)
        if site:
            self._grouped(torch.empty(site.shape, device="meta"), repr(site.name))
        return None

    def value(self, q: Block) -> Tensor:
        if self._log_prior != 0 and q.extras:
            raise ObjectiveError(
                f"{self!r} needs independent weights, and {q.family!r} correlates them. "
                "Use family='gaussian'."
            )
        sums = [self.each(mu, sigma, q.family.at(site)).sum() for site, mu, sigma in q.by_site()]
        return torch.stack(sums).sum()

    def each(self, mu: Tensor, sigma: Tensor, family: Family) -> Tensor:
        """The penalty on each group of one parameter."""
        marginal = family.marginal
        self._check(family)
        mu, sigma = self._grouped(mu, "mu"), self._grouped(sigma, "sigma")
        closed, remainder = _split(self._log_prior, marginal, mu.shape[1], family.sigma_bounds[1])
        closed += self._formula
        entries = named_entries(closed, MU, mu) | named_entries(closed, SIGMA, sigma)
        total = evaluate(closed, entries, mu[:, 0])
        if self._temperature:
            entropy = evaluate(marginal.entropy, {"mu": mu, "sigma": sigma}, mu).sum(1)
            total = total - self._temperature * entropy
        if remainder != 0:
            total = total + group_expectation(remainder, mu, sigma, marginal)
        return total

    @property
    def entropy_weight(self) -> float:
        return self.penalty.entropy_weight

    @property
    def sees_dependence(self) -> bool:
        return False

    @property
    def grouping(self) -> tuple[Penalty, Any]:
        return self.penalty, self.groups

    def _check(self, family: Family) -> None:
        if symbols.indices(self._formula, "sigma") or self._formula.has(symbols.norm(SIGMA)):
            require_scale(family)

    def _grouped(self, weights: Tensor, name: str) -> Tensor:
        """One row per group."""
        shape = tuple(weights.shape)
        if isinstance(self.groups, int):
            if math.prod(shape) % self.groups:
                raise ObjectiveError(
                    f"{name} has shape {shape}, which does not divide into groups of "
                    f"{self.groups}. Choose the parameters with penalty={{pattern: ...}}."
                )
            rows = weights.reshape(-1, self.groups)
        else:
            matrix = weights if weights.ndim > 1 else weights.reshape(-1, 1)
            rows = (matrix.transpose(0, 1) if self.groups == "columns" else matrix).flatten(1)
        needed = max(symbols.indices(self._both), default=-1) + 1
        if needed > rows.shape[1] or (
            needed < rows.shape[1] and not self._both.has(*symbols.NORMS)
        ):
            raise ObjectiveError(
                f"The penalty is about {needed} weights, and the groups of {name} have "
                f"{rows.shape[1]}. Use pw.Grouped(penalty, {needed}), where that divides them."
            )
        return rows

    def __repr__(self) -> str:
        return f"Grouped({self.penalty!r}, {self.groups!r})"


def _is_on_blocks(prior: object) -> bool:
    return isinstance(prior, FormulaPrior) and symbols.is_block(prior.log_density)


@functools.lru_cache(maxsize=64)
def _split(
    log_prior: sympy.Expr, family: calculus.Family, size: int, highest_sigma: float | None
) -> tuple[sympy.Expr, sympy.Expr]:
    """E[-log_prior] as a closed form and a remainder. Norms stay whole, whatever their size."""
    indexed, whole = sympy.expand_mul(-log_prior).as_independent(symbols.norm(THETA), as_Add=True)
    if whole != 0 and not symbols.indices(whole) and not family.multiplicative:
        line = radial_section(whole, symbols.norm(THETA), size)
        scale = SIGMA if highest_sigma is None else rational(highest_sigma)
        require_expectation(line, family, scale, -whole)
    if not symbols.indices(indexed):
        return indexed, whole
    derived = calculus.kl(-indexed, family)
    entropy = block_entropy(family, symbols.indices(indexed), False)
    return derived.closed + entropy, derived.remainder + whole
