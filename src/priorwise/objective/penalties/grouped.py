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
from priorwise.calculus import MU, SIGMA, THETA
from priorwise.calculus.analysis.expectation import block_entropy, radial_section
from priorwise.calculus.formula import blocks, symbols
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.theorems.divergence import require_expectation
from priorwise.errors import ObjectiveError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Family, Site
from priorwise.objective.penalties.form import Form, require_scale
from priorwise.objective.penalties.penalty import FormulaPenalty, Penalty, as_penalty
from priorwise.quadrature.expectations import group_expectation, named_entries


class Grouped(Penalty):
    """A penalty on each group of weights, such as the group lasso.

    `penalty` is a formula in `mu[i]`, `sigma[i]` or `norm(mu)`, or a KL to one in `theta`. A group
    is one of a parameter's "rows" (a unit's inputs, or a whole filter), one of its "columns", or so
    many consecutive weights. In a vector such as a bias, each entry is a row.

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
        self.penalty = FormulaPenalty(penalty, constants) if is_formula else as_penalty(penalty)
        if groups not in ("rows", "columns"):
            if isinstance(groups, str):
                raise ObjectiveError(f"groups must be 'rows', 'columns' or a size, not {groups!r}.")
            groups = count("A group's size", groups)
        self.groups = groups
        self._formula = self._log_prior = sympy.S.Zero
        self._temperature = 0.0
        for weight, term in self.penalty.terms:
            formula, prior = term.given_formula, term.kl_prior
            log_prior = None if prior is None else prior.given_formula
            if formula is not None and symbols.is_block(formula):
                self._formula += weight * formula if weight != 1 else formula
            elif log_prior is not None and symbols.is_block(log_prior):
                self._log_prior += sympy.Rational(repr(weight)) * log_prior
                self._temperature += weight
            else:
                raise ObjectiveError(
                    f"{term!r} is not a formula in a group, such as 'norm(mu)', 'mu[0]*mu[1]' or "
                    "pw.KL('-norm(theta)'). Add it outside: pw.Grouped(...) + penalty."
                )
        self._formulas = sympy.Tuple(self._formula, self._log_prior)
        blocks.coordinates(self._formulas)  # refuses a bare mu beside mu[0]
        if blocks.has_covariance(self._formula):
            raise ObjectiveError(
                "A formula in Sigma cannot be trained. Write it in sigma[i], or use the KL to "
                "the prior that pw.explain finds for it."
            )
        refuse_unknown("penalty", (symbol.name for symbol in symbols.constants_of(self._formulas)))

    def form(self, family: Family, site: Site | None) -> Form | None:
        """There is no formula per weight, but a fit asks early, so unsuitable groups fail here."""
        self._check(family)
        if site:
            self._as_groups(torch.empty(site.shape, device="meta"), repr(site.name))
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
        mu, sigma = self._as_groups(mu, "mu"), self._as_groups(sigma, "sigma")
        closed, remainder = _expected_negative_log(
            self._log_prior, marginal, mu.shape[1], family.sigma_bounds[1]
        )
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
    def is_on_points(self) -> bool:
        return self._formula == 0

    @property
    def sees_dependence(self) -> bool:
        return False

    @property
    def grouping(self) -> tuple[Penalty, Any]:
        return self.penalty, self.groups

    def _check(self, family: Family) -> None:
        if symbols.indices(self._formula, "sigma") or self._formula.has(symbols.norm(SIGMA)):
            require_scale(family)

    def _as_groups(self, weights: Tensor, name: str) -> Tensor:
        """The weights as a matrix with one row per group. `name` is for error messages."""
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
        needed = max(symbols.indices(self._formulas), default=-1) + 1
        size = rows.shape[1]
        if needed > size or (needed < size and not self._formulas.has(*symbols.NORMS)):
            raise ObjectiveError(
                f"The penalty is about {needed} weights, and the groups of {name} have "
                f"{size}. Use pw.Grouped(penalty, {needed}), where that divides them."
            )
        return rows

    def __repr__(self) -> str:
        return f"Grouped({self.penalty!r}, {self.groups!r})"


@functools.lru_cache(maxsize=64)
def _expected_negative_log(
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
