"""Whether an expression is constant: refuted by values in many digits, or proved by algebra.

Every comparison of a penalty with a KL ends here. A few values refute most differences. What
survives is brought to a normal form, and if that does not prove it constant, it is sampled at many
more points and reported with its residual, provided that every part of it shows at one of them.
"""

import collections
import contextlib
import itertools
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.expectation import without_overflow
from priorwise.calculus.analysis.piecewise import KINKS, pieces
from priorwise.calculus.analysis.probes import DIGITS, LEAST_SHARE, sample_points, telling_points
from priorwise.calculus.analysis.signs import require
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import looks_rounded
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.evaluation import FAILURES, precise
from priorwise.calculus.formula.symbols import MU, SIGMA, constants_of, variables_of

_ROUNDING = 1e-9  # the relative mismatch that long decimals may account for
_PROOF_SECONDS = 1.0
_FIRST_LOOK = 6  # points, which refute most candidates before any algebra is spent on them


class ConstantValue(NamedTuple):
    """The value of an expression that is constant, and how well that is established."""

    value: sympy.Expr
    residual: float | None = None  # None when it is proved


def constant_value(
    expression: sympy.Expr, positive: bool = False, beside: sympy.Expr | None = None
) -> ConstantValue | None:
    """The expression's value if it is the same at every mean and scale, and otherwise None.

    With `positive`, only positive means count. A mismatch that is mere rounding next to the
    terms of `beside` is forgiven, if long decimals can account for it. Raises Undecided if values
    show no difference but may have missed one.
    """
    variables = variables_of(expression)
    if not variables:
        return ConstantValue(expression)
    value, rest = sympy.expand_mul(expression).as_independent(*variables, as_Add=True)
    if rest == 0:
        return ConstantValue(value)
    tolerance = _ROUNDING if beside is not None and looks_rounded(rest + beside) else 0
    if _sampled(rest, positive, beside, _FIRST_LOOK)[1] > tolerance:
        return None
    with contextlib.suppress(Undecided):
        reduced = within(_PROOF_SECONDS, lambda: _reduced(rest, variables, positive))
        offset, rest = reduced.as_independent(*variables, as_Add=True)
        value += offset
    if rest == 0:
        return ConstantValue(value)
    level, mismatch = _sampled(rest, positive, beside)
    if mismatch > tolerance:
        return None
    if mismatch:  # what is forgiven must not be a whole term of the penalty
        telling_points(beside, positive, 100 * tolerance, among=sympy.Tuple(rest, beside))
    else:
        telling_points(rest, positive, LEAST_SHARE, among=sympy.Tuple(rest, beside or 0))
    for constant in constants_of(rest):  # only positive values were tried
        require(constant > 0)
    return ConstantValue(value + level, mismatch or 10.0**-DIGITS)


def _sampled(
    expression: sympy.Expr, positive: bool, beside: sympy.Expr | None, most: int | None = None
) -> tuple[sympy.Expr, float]:
    """The expression's first value, and its largest relative departure from that.

    It tries at `most` so many points, and measures departures against the terms of `beside`.
    """
    first, second = precise(expression, DIGITS, 1), precise(expression, DIGITS, 2)
    magnitudes = [precise(term, DIGITS) for term in sympy.Add.make_args(beside or sympy.S.One)]
    start, worst, usable = None, 0.0, 0
    points = sample_points(sympy.Tuple(expression, beside or 0), positive)
    for point in itertools.islice(points, most):
        try:
            a, b = first(point), second(point)
            if a.imag or a != a:
                continue
            if start is None:
                start = (a, b)
            change, again = a - start[0], b - start[1]
            usable += 1
            if abs(change - again) < 1e-9 * abs(change):  # both agree, so it is no rounding error
                magnitude = sum(abs(term(point)) for term in magnitudes) + abs(change)
                worst = max(worst, float(abs(change) / magnitude), 1e-300)
        except FAILURES:
            continue
        if worst > _ROUNDING:
            break
    if start is None and most:
        return sympy.S.Zero, 0.0
    if start is None or (usable < 5 and not (worst or most)):
        raise Undecided("the formula has too few real values")
    return sympy.Float(float(start[0])) if abs(start[0]) > 1e-30 else sympy.S.Zero, worst


def _reduced(expression: sympy.Expr, variables: list[sympy.Symbol], positive: bool) -> sympy.Expr:
    """A normal form in which the usual identities have cancelled."""
    if positive and MU in variables:
        mu = sympy.Dummy(positive=True)
        return _reduced(expression.xreplace({MU: mu}), [mu, SIGMA], False).xreplace({mu: MU})
    expression = sympy.expand(without_overflow(expression))
    if expression.has(*KINKS) and variables in ([MU], [MU, SIGMA]):
        forms = {_normal_form(piece.formula, variables) for piece in pieces(expression, MU)}
        return forms.pop() if len(forms) == 1 else expression
    return _normal_form(expression, variables) if expression.has(*variables) else expression


def _normal_form(expression: sympy.Expr, variables: list[sympy.Symbol]) -> sympy.Expr:
    """Collects the terms by the calls in them, and writes trigonometry as exponentials."""
    if expression.has(sympy.Piecewise):  # SymPy's algebra would rewrite its conditions
        return expression
    coefficients = collections.defaultdict(list)
    for term in sympy.Add.make_args(
        sympy.expand(expression.replace(sympy.erfc, lambda u: 1 - sympy.erf(u)))
    ):
        for part in sympy.Add.make_args(_with_canonical_arguments(term)):
            calls = [f for f in sympy.Mul.make_args(part) if f.atoms(sympy.Function)]
            coefficients[sympy.Mul(*calls)].append(part / sympy.Mul(*calls))
    form = sympy.Add(*(algebra.cancel(sympy.Add(*s)) * calls for calls, s in coefficients.items()))
    if form.has(*variables):
        trigonometric = [sympy.sin, sympy.cos, sympy.tan, sympy.sinh, sympy.cosh, sympy.tanh]
        form = sympy.expand(form.rewrite(trigonometric, sympy.exp))
    if form.has(*variables):
        constant, rest = form.as_independent(*variables, as_Add=True)
        form = constant + algebra.cancel(rest)
    return expression if form.has(sympy.I) else form


def _with_canonical_arguments(term: sympy.Expr) -> sympy.Expr:
    """The term with the arguments of its calls factored, so that equal calls look alike."""
    term = sympy.powsimp(sympy.factor_terms(term), combine="exp")
    term = term.replace(
        lambda n: n.is_Pow and not n.exp.is_Integer, lambda n: algebra.factor(n.base) ** n.exp
    )
    for function in (sympy.log, sympy.exp, sympy.erf, sympy.sin, sympy.cos):
        term = term.replace(function, lambda u, f=function: f(algebra.factor(u)))
    return sympy.expand_log(term)
