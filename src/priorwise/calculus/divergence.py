"""From a prior to its penalty."""

import contextlib
from dataclasses import dataclass

import sympy

from priorwise.calculus.convergence import has_expectation, is_real_everywhere
from priorwise.calculus.expectation import expectation
from priorwise.calculus.families import Family, get_family
from priorwise.calculus.printer import to_text
from priorwise.calculus.rationals import without_floats
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import SIGMA
from priorwise.errors import ObjectiveError


@dataclass(frozen=True)
class Divergence:
    """KL(q, exp(log_prior)) = closed + E_q[remainder(theta)], for q in the family."""

    closed: sympy.Expr
    remainder: sympy.Expr
    log_prior: sympy.Expr
    family: Family


def kl(log_prior: sympy.Expr, family: str | Family = "gaussian") -> Divergence:
    family, log_prior = get_family(family), without_floats(log_prior)
    with contextlib.suppress(Undecided):
        if not family.is_point and not is_real_everywhere(log_prior, family):
            raise ObjectiveError(f"{to_text(log_prior)} is not real for every theta.")
        if not has_expectation(log_prior, family, SIGMA):
            raise ObjectiveError(f"The expectation of {to_text(log_prior)} diverges.")
    closed, remainder = expectation(-log_prior, family, SIGMA)
    return Divergence(closed - family.entropy, remainder, log_prior, family)
