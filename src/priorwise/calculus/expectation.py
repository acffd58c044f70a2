"""E_q[f(theta)] in closed form, for as many of f's terms as have one."""

import itertools

import sympy

from priorwise.calculus.families import Family
from priorwise.calculus.functions import is_writable
from priorwise.calculus.pieces import has_kinks, pieces
from priorwise.calculus.signs import Undecided
from priorwise.calculus.smoothing import STEP, smooth
from priorwise.calculus.symbols import MU, SIGMA, THETA
from priorwise.calculus.waves import Y, centre, decompose, terms

LOG_WEIGHT = sympy.Dummy("w", real=True)


def on_the_line(expression: sympy.Expr, x: sympy.Symbol, family: Family) -> sympy.Expr:
    """The expression in the variable to which the noise is added, which is again called x."""
    if not family.multiplicative:
        return expression
    return sympy.expand_log(expression.xreplace({x: sympy.exp(x)}))


def off_the_line(expression: sympy.Expr, x: sympy.Symbol, family: Family) -> sympy.Expr:
    """The inverse of `on_the_line`."""
    if not family.multiplicative:
        return expression

    def split(argument: sympy.Expr) -> sympy.Expr:
        argument = sympy.expand_mul(argument)
        power = argument.coeff(LOG_WEIGHT)
        if power.has(LOG_WEIGHT):
            return sympy.exp(argument)
        return x**power * sympy.exp(sympy.expand_mul(argument - power * LOG_WEIGHT))

    in_logs = expression.xreplace({x: LOG_WEIGHT}).replace(sympy.exp, split)
    return in_logs.xreplace({LOG_WEIGHT: sympy.log(x)})


def expectation(
    function: sympy.Expr, family: Family, sigma: sympy.Expr, stable: bool = True
) -> tuple[sympy.Expr, sympy.Expr]:
    """(closed, rest) with E[function] = closed + E[rest]. The expectation must be finite.

    With `stable`, closed forms that overflow in floating point are left in `rest`.
    """
    if family.is_point:
        return function.xreplace({THETA: MU}), sympy.S.Zero
    closed, rest = [], []
    for coefficient, term in terms(function, THETA):
        try:
            value = _of_term(on_the_line(term, THETA, family), family, sigma, stable)
            closed.append(coefficient * off_the_line(value, MU, family))
        except Undecided:
            rest.append(coefficient * term)
    return sympy.Add(*closed), sympy.Add(*rest)


def _of_term(term: sympy.Expr, family: Family, sigma: sympy.Expr, stable: bool) -> sympy.Expr:
    """A function with kinks is the mean of its outer pieces plus a signed half-jump at each."""
    if not term.has(THETA):
        return term
    if not has_kinks(term, THETA):
        parts = [(term, centre(term, THETA), sympy.S.One)]
    else:
        cut = pieces(term, THETA)
        parts = [((cut[0].formula + cut[-1].formula) / 2, centre(term, THETA), sympy.S.One)]
        parts += [((b.formula - a.formula) / 2, b.low, STEP) for a, b in itertools.pairwise(cut)]
    total = []
    for formula, origin, edge in parts:
        for wave, size in decompose(formula.xreplace({THETA: Y + origin})).items():
            if edge != 1 and (wave.edge != 1 or (stable and wave.rate != 0)):
                raise Undecided("no stable closed form")
            value = smooth(wave._replace(edge=wave.edge * edge), family, sigma)
            total.append(size * value.xreplace({Y: MU - origin}))
    result = sympy.Add(*total)
    overflows = any(
        call.has(sympy.loggamma) and call.has(SIGMA) for call in result.atoms(sympy.exp)
    )
    if not is_writable(result) or (stable and overflows):
        raise Undecided("no real closed form")
    return without_overflow(result) if stable else result


def without_overflow(expression: sympy.Expr) -> sympy.Expr:
    """Division by sinh, as in the logistic family, in terms that decay instead of overflowing."""
    for power in expression.atoms(sympy.Pow):
        if power.base.func is sympy.sinh and power.exp.is_negative:
            x = power.base.args[0]
            if x.is_positive:
                sinh = sympy.exp(x) / (1 + 1 / sympy.tanh(x))
                swap = {sympy.sinh(x): sinh, sympy.cosh(x): sinh / sympy.tanh(x)}
                expression = expression.xreplace(swap)
    return expression
