"""The question that the theorems are asked: a penalty, a family and a scale, checked together."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import sympy

from priorwise.calculus.analysis.signs import Assumptions, without_implied
from priorwise.calculus.families import Family, checked_scale, get_family, require_gaussian
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.algebra import is_natural_power
from priorwise.calculus.formula.symbols import (
    MU,
    NORMS,
    SIGMA,
    THETA,
    constants_of,
    has_scale,
    is_block,
)
from priorwise.errors import FormulaError, ObjectiveError

_WEIGHT = r"w|x|weights?|params?"
# Names that users write in place of each variable, and what to tell them.
_STAND_INS = {
    MU: (rf"{_WEIGHT}|m|mean|loc", "Write the weight, or its mean, as mu."),
    THETA: (_WEIGHT, "Write the weight as theta."),
    SIGMA: (
        r"(log_?)?(var|variance|std|stddev|sd|scale)|log_?sigma_?2?|sigma_?(2|sq)|rho",
        "Write the standard deviation as sigma, and the log-variance as log(sigma**2).",
    ),
}


@dataclass(frozen=True)
class Question:
    """Is penalty + E_q[remainder] a KL divergence, for q in this family and at this scale?"""

    penalty: sympy.Expr  # as the user gave it
    remainder: sympy.Expr  # in theta; its expectation is part of the penalty
    family: Family
    sigma: sympy.Expr | None  # None when the scale is free; 1 when the family has none
    block: list[int]  # the indices of the weights; empty for a single weight
    full_covariance: bool
    positives: dict[sympy.Symbol, sympy.Symbol]  # constants that only make sense when positive

    def internal_form(self, expression: sympy.Expr) -> sympy.Expr:
        """The expression as the theorems take it: in coordinates, with its positive constants."""
        expression = expression.xreplace(self.positives)
        return blocks.in_coordinates(expression, self.block) if self.block else expression

    def user_form(self, expression: sympy.Expr) -> sympy.Expr:
        """The expression back in the user's symbols, which undoes `internal_form`."""
        if self.penalty.has(*NORMS) or self.remainder.has(*NORMS):
            expression = blocks.with_norms(expression, self.block)
        return expression.xreplace({new: old for old, new in self.positives.items()})

    def conditions(self, assumptions: Assumptions) -> tuple[sympy.Basic, ...]:
        """Everything that was assumed of the symbolic constants."""
        found = [c > 0 for c in self.positives] + [*map(self.user_form, assumptions.conditions)]
        return without_implied(found)


def pose(
    penalty: sympy.Expr,
    remainder: sympy.Expr,
    family: str | Family,
    sigma: float | None,
    dimension: int | None,
) -> Question:
    """Builds the `Question`, and refuses a family, scale or dimension that does not suit it."""
    family, both = get_family(family), sympy.Tuple(penalty, remainder)
    full = blocks.has_covariance(penalty)
    if full:
        require_gaussian(family)
    if not family.has_scale and (has_scale(penalty) or sigma is not None):
        raise ObjectiveError(
            f"The {family} family has no sigma. Leave sigma out, or use a family with a scale."
        )
    block = blocks.coordinates(both, dimension) if is_block(both) else []
    if dimension is not None and not block:
        raise FormulaError("A dimension needs a formula in several weights, such as norm(mu).")
    scale = None if family.has_scale else sympy.S.One
    if sigma is not None:
        scale = checked_scale(sigma)
    return Question(penalty, remainder, family, scale, block, full, positive_constants(both))


def refuse_stand_ins(formula: sympy.Expr, variables: Iterable[sympy.Symbol]) -> None:
    """Refuses a name such as `w` or `logvar` in place of a variable that the formula lacks.

    Taken as a constant, it would give the verdict on another formula than the one that is meant.
    """
    constants = constants_of(formula)
    if not constants or is_block(formula):
        return
    if formula in constants:
        raise FormulaError(
            f"{formula} would be a mere constant. Only explain knows regularisers by name, so "
            "write its formula, such as mu**2/2 for a penalty, or -abs(theta) for a log-prior."
        )
    for variable in (v for v in variables if not formula.has(v)):
        pattern, advice = _STAND_INS[variable]
        for name in (c for c in constants if re.fullmatch(pattern, c.name.lower())):
            if not formula.diff(name).has(MU):  # beside the mean, it belongs to the prior
                raise FormulaError(
                    f"The formula has no {variable}, so {name} would be a mere constant. {advice}"
                )


def positive_constants(formula: sympy.Basic) -> dict[sympy.Symbol, sympy.Symbol]:
    """A positive symbol for each constant that is a divisor, or is under a root or a logarithm."""
    arguments = [call.args[0] for call in formula.atoms(sympy.log)]
    arguments += [term for u in arguments if u.is_Add and u.has(sympy.exp) for term in u.args]
    arguments += [p.base for p in formula.atoms(sympy.Pow) if not is_natural_power(p)]
    # So is a guard, as in log(sigma + eps), since it alone is left as sigma tends to 0.
    arguments += [u.xreplace({SIGMA: 0}) for u in arguments if u.is_Add and u.has(SIGMA)]
    bases = {factor.as_base_exp()[0] for part in arguments for factor in sympy.Mul.make_args(part)}
    chosen = (c for c in constants_of(formula) if c in bases and not c.is_positive)
    return {constant: sympy.Symbol(constant.name, positive=True) for constant in chosen}
