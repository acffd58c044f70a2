"""The support of a prior whose formula is real on only part of the line."""

import dataclasses
import functools

import sympy

from priorwise.calculus import THETA
from priorwise.calculus.deadline import within
from priorwise.calculus.integrability import intervals
from priorwise.calculus.signs import Undecided
from priorwise.objective.priors.base import LINE, Density

_SECONDS = 5.0
_ORDINARY = sympy.Rational(7, 11)


def with_own_support(density: Density) -> Density:
    """So that log(theta) - theta counts as a density on the positive numbers."""
    if density.function or density.support != LINE:
        return density
    return dataclasses.replace(density, support=_real_range(density.log_density))


@functools.lru_cache(maxsize=256)
def _real_range(formula: sympy.Expr) -> tuple[float, float]:
    if formula.is_real:
        return LINE
    # At a scale of exactly 1, a Gamma's log(theta) would drop out.
    formula = formula.xreplace({s: _ORDINARY for s in formula.free_symbols if s.is_positive})
    try:
        real = [piece for piece in within(_SECONDS, lambda: intervals(formula, THETA)) if piece[2]]
    except Undecided:
        return LINE
    if not (real and real[0][0].is_number and real[-1][1].is_number):
        return LINE
    return float(real[0][0]), float(real[-1][1])
