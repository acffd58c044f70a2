"""What symbolic constants must meet for a refusal to stand."""

import sympy

from priorwise.calculus import algebra
from priorwise.calculus.finding import Refusal
from priorwise.calculus.functions import is_writable
from priorwise.calculus.pieces import KINKS
from priorwise.calculus.signs import require, witness
from priorwise.calculus.symbols import SIGMA, constants_of, has_scale, variables_of
from priorwise.calculus.waves import gathered


def require_fault(penalty: sympy.Expr, refusal: Refusal) -> None:
    """Records the conditions under which the constants leave the penalty's fault in place."""
    if not constants_of(penalty):
        return
    culprit = refusal.culprit
    if refusal.reason == "too-rough":  # which a whole power would not be
        for power in _symbolic_powers(penalty):
            halves = 2 if power.base.func is sympy.Abs else 1
            require(sympy.Ne(sympy.sin(sympy.pi * power.exp / halves), 0))
        powers = _symbolic_powers(culprit)
        culprit = culprit.xreplace({p: p.base ** p.exp.xreplace(witness()) for p in powers})
    if culprit != 0:
        _require_variation(culprit)
        return
    for term, size in gathered(penalty, *variables_of(penalty)).items():  # any may be at fault
        if term != 1 and (refusal.reason != "depends-on-scale" or has_scale(term)):
            require(_nonzero(size))


def _symbolic_powers(formula: sympy.Expr) -> list[sympy.Expr]:
    powers = (p for p in sympy.ordered(formula.atoms(sympy.Pow)) if constants_of(p.exp))
    return [p for p in powers if variables_of(p.base) and not variables_of(p.exp)]


def _require_variation(expression: sympy.Expr) -> None:
    """The expression must not be constant."""
    constants = constants_of(expression)
    if not constants:
        return
    variables = variables_of(expression)
    sizes = gathered(sympy.expand(expression), *variables)
    sizes.pop(sympy.S.One, None)
    for order in range(1, 5):  # functions that hold constants may coincide, but not their series
        if len(sizes) <= 1 or not any(term.has(*constants) for term in sizes):
            require(sympy.Or(*map(_nonzero, sizes.values())) if sizes else sympy.true)
            return
        slope = expression.diff(SIGMA, order).xreplace({SIGMA: 0})
        if is_writable(slope) and not expression.has(*KINKS) and sympy.expand(slope) != 0:
            sizes = gathered(sympy.expand(slope), *variables)
    require(sympy.Ne(expression.as_independent(*variables, as_Add=True)[1], 0, evaluate=False))


def _nonzero(expression: sympy.Expr) -> sympy.Basic:
    conditions = []
    numerator = sympy.together(expression).as_numer_denom()[0]
    for factor in sympy.Mul.make_args(algebra.factor(numerator)):
        base = factor.base if factor.is_Pow else factor
        left = sympy.Add(
            *(t for t in sympy.Add.make_args(base) if not t.could_extract_minus_sign())
        )
        conditions.append(sympy.Ne(left, left - base).canonical)
    return sympy.And(*conditions)
