"""What a theorem concludes about a penalty: the prior that it found, or why there is none.

The third outcome is the exception `Undecided`. With symbolic constants a refusal holds only for
some of their values, since `lambda*abs(mu)` has no kink at lambda = 0, and `record_conditions`
states which.
"""

from dataclasses import dataclass
from typing import Literal

import sympy

from priorwise.calculus.analysis.piecewise import KINKS
from priorwise.calculus.analysis.signs import require, witness
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import as_sides, collect_terms
from priorwise.calculus.formula.grammar import is_writable
from priorwise.calculus.formula.symbols import SIGMA, constants_of, has_scale, variables_of

Reason = Literal["grows-too-fast", "too-rough", "depends-on-scale", "not-integrable"]


@dataclass(frozen=True)
class FoundPrior:
    """A prior with penalty = temperature * KL(q, exp(log_prior)), additive constant included."""

    log_prior: sympy.Expr
    temperature: sympy.Expr = sympy.S.One
    residual: float | None = None  # None when the identity is proved


@dataclass(frozen=True)
class Refusal:
    """The condition that a penalty fails, so that it has no prior, and how it fails it."""

    reason: Reason
    detail: str
    residual: float | None = None  # the size of the evidence, when that is only numerical
    # The refusal stands unless the symbolic constants make this part constant.
    faulty_part: sympy.Expr = sympy.S.Zero


Finding = FoundPrior | Refusal

# Refusals that several theorems share.
DIVERGES = Refusal("grows-too-fast", "the only candidate for a log-prior has no expectation")
NO_ENTROPY = Refusal(
    "depends-on-scale",
    "as sigma tends to 0 every KL grows like -log(sigma), and this penalty does not",
)
NO_REAL_VALUE = Refusal("too-rough", "it has no real value at some means")
ISOLATED_JUMP = Refusal("too-rough", "it jumps at a single point, and every KL is continuous")


def record_conditions(penalty: sympy.Expr, refusal: Refusal) -> None:
    """Records the conditions under which the constants leave the penalty's fault in place."""
    if not constants_of(penalty):
        return
    faulty_part = refusal.faulty_part
    if refusal.reason == "too-rough":  # which a whole power would not be
        for power in _symbolic_powers(penalty):
            halves = 2 if power.base.func is sympy.Abs else 1
            require(sympy.Ne(sympy.sin(sympy.pi * power.exp / halves), 0))
        powers = _symbolic_powers(faulty_part)
        faulty_part = faulty_part.xreplace({p: p.base ** p.exp.xreplace(witness()) for p in powers})
    if faulty_part != 0:
        _require_variation(faulty_part)
        return
    # No part was singled out, so any term may be at fault.
    for term, coefficient in collect_terms(penalty, *variables_of(penalty)).items():
        if term != 1 and (refusal.reason != "depends-on-scale" or has_scale(term)):
            require(_nonzero(coefficient))


def _symbolic_powers(formula: sympy.Expr) -> list[sympy.Expr]:
    """The powers of a variable whose exponent is a symbolic constant, such as abs(mu)**p."""
    powers = (p for p in sympy.ordered(formula.atoms(sympy.Pow)) if constants_of(p.exp))
    return [p for p in powers if variables_of(p.base) and not variables_of(p.exp)]


def _require_variation(expression: sympy.Expr) -> None:
    """Records the condition on the constants under which the expression is not constant."""
    constants = constants_of(expression)
    if not constants:
        return
    variables = variables_of(expression)
    coefficients = collect_terms(sympy.expand(expression), *variables)
    coefficients.pop(sympy.S.One, None)
    for order in range(1, 5):  # functions that hold constants may coincide, but not their series
        if len(coefficients) <= 1 or not any(term.has(*constants) for term in coefficients):
            require(sympy.Or(*map(_nonzero, coefficients.values())) if coefficients else sympy.true)
            return
        derivative = expression.diff(SIGMA, order).xreplace({SIGMA: 0})
        if is_writable(derivative) and not expression.has(*KINKS) and sympy.expand(derivative) != 0:
            coefficients = collect_terms(sympy.expand(derivative), *variables)
    require(sympy.Ne(expression.as_independent(*variables, as_Add=True)[1], 0, evaluate=False))


def _nonzero(expression: sympy.Expr) -> sympy.Basic:
    """The condition that the expression is not 0, stated for each factor of its numerator."""
    conditions = []
    numerator = sympy.together(expression).as_numer_denom()[0]
    for factor in sympy.Mul.make_args(algebra.factor(numerator)):
        base = factor.base if factor.is_Pow else factor
        conditions.append(sympy.Ne(*as_sides(base)).canonical)
    return sympy.And(*conditions)
