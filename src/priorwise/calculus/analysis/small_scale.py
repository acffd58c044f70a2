"""The limit of a penalty as sigma tends to 0.

Smoothing then does nothing, so up to a constant

    T * KL(q, prior)  ->  -T * log(sigma) - T * log prior(mu).

That names the only possible temperature T and prior without any deconvolution.
"""

import contextlib
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.asymptotics import LOGARITHM, Asymptotics, X
from priorwise.calculus.analysis.piecewise import by_interval, has_kinks, join_pieces
from priorwise.calculus.analysis.signs import Sign, witness
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import collect_terms, terms
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.evaluation import FAILURES, significant
from priorwise.calculus.formula.grammar import GAMMAS, NON_REAL_ATOMS
from priorwise.calculus.formula.symbols import MU, SIGMA

_POSITIVE_MU = sympy.Dummy("mu", positive=True)
_SERIES_SECONDS = 1.5
_STIRLING_ORDER = 8


class SmallScaleLimit(NamedTuple):
    """How a penalty behaves as sigma tends to 0.

    penalty = shape(mu) - temperature * log(sigma) + (something in sigma alone) + o(1).
    """

    shape: sympy.Expr | None  # None if the dependence on mu has no limit
    temperature: sympy.Expr | None  # None if the penalty diverges in any other way


def small_scale_limit(penalty: sympy.Expr, positive: bool = False) -> SmallScaleLimit:
    """Expands the penalty at sigma = 0, for every `mu` or only the `positive` ones."""
    mu = _POSITIVE_MU if positive else MU
    steady, varying = sympy.S.Zero, sympy.S.Zero
    for coefficient, term in terms(penalty, MU, SIGMA):
        if term.has(SIGMA):
            varying += coefficient * term.xreplace({MU: mu, SIGMA: 1 / X})
        else:
            steady += coefficient * term

    def expand(decide: Sign) -> sympy.Expr:
        asymptotics = Asymptotics(decide)
        return sympy.Tuple(*_expansion(asymptotics.beyond_kinks(varying, mu), asymptotics, mu))

    parts = by_interval(expand, mu)
    divergences = [part.formula[1] for part in parts]
    if any(d.has(mu) or sympy.expand(d - divergences[0]) != 0 for d in divergences):
        return SmallScaleLimit(None, None)
    finite_parts = [part._replace(formula=part.formula[0]) for part in parts]
    shape = steady + join_pieces(finite_parts, mu).xreplace({mu: MU})
    temperature = sympy.expand(divergences[0] / sympy.log(X))
    found = SmallScaleLimit(shape, None if temperature.has(X) else temperature)
    if varying != 0 and not _is_approached(penalty, found, positive):
        raise Undecided("the limit as sigma tends to 0 is not borne out by numbers")
    return found


def _is_approached(penalty: sympy.Expr, found: SmallScaleLimit, positive: bool) -> bool:
    """Whether values in many digits confirm the limit, on which every refusal rests."""
    error = penalty - found.shape
    if found.temperature is None:
        error -= error.xreplace({MU: sympy.Rational(5, 13)})
    else:
        error += found.temperature * sympy.log(SIGMA)
    value = significant(error.xreplace(witness()), 200)
    for mean in (sympy.Rational(3, 11), sympy.Rational(40 if positive else -40, 13)):
        with contextlib.suppress(KeyError, *FAILURES):
            near, nearer = (abs(value({MU: mean, SIGMA: sigma})) for sigma in (1e-12, 1e-24))
            if nearer and nearer > 0.9999 * near:
                return False
    return True


def _expansion(
    expression: sympy.Expr, asymptotics: Asymptotics, mu: sympy.Symbol
) -> tuple[sympy.Expr, sympy.Expr]:
    """The constant term of the expansion in X = 1/sigma, and the terms that diverge."""
    easy, hard = _easy_terms(_stirling(expression, asymptotics), asymptotics)
    if hard != 0:
        more, hard = _easy_terms(sympy.expand_mul(hard), asymptotics)
        easy += more
    if hard != 0:
        easy += _hard_terms(hard, asymptotics, mu)
    constant, divergent = sympy.expand_mul(easy).as_independent(X, as_Add=True)
    if divergent.has(mu):  # unless the dependence is only apparent
        coefficients = collect_terms(divergent, X)
        divergent = sympy.Add(*(algebra.simplify(c) * term for term, c in coefficients.items()))
    return constant, divergent


def _easy_terms(expression: sympy.Expr, asymptotics: Asymptotics) -> tuple[sympy.Expr, sympy.Expr]:
    """Expands the terms whose leading order settles them, and hands back the others."""
    easy, hard = [], []
    for coefficient, term in terms(expression, X):
        try:
            easy.append(coefficient * _easy_term(term, asymptotics))
        except Undecided:
            hard.append(coefficient * term)
    return sympy.Add(*easy), sympy.Add(*hard)


def _easy_term(term: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """The part of a term that does not tend to 0, if its leading order settles that."""
    lead = asymptotics.leading(term)
    order = asymptotics.compare(lead)
    if order < 0:
        return sympy.S.Zero
    if order == 0 and not lead.coefficient.has(X):
        return lead.coefficient
    if term == X ** lead.powers[0] * sympy.log(X) ** lead.powers[1]:
        return term
    if term.func is sympy.log:
        inner = asymptotics.leading(term.args[0])
        if inner.rate == 0 and not inner.coefficient.has(X) and not any(inner.powers[1:]):
            return sympy.log(inner.coefficient) + inner.powers[0] * sympy.log(X)
    raise Undecided("the term needs more than its leading order")


def _hard_terms(total: sympy.Expr, asymptotics: Asymptotics, mu: sympy.Symbol) -> sympy.Expr:
    """Expands terms that diverge one by one, and may cancel, as a series in sigma."""
    try:
        lead = asymptotics.leading(total)
        if lead.rate != 0 and asymptotics.compare(lead, LOGARITHM) > 0:
            if not total.has(mu) or lead.rate.has(mu) or lead.coefficient.has(mu):
                return total  # exponentially large: no series is needed to see that
            raise NotImplementedError
    except Undecided:
        pass
    total = _saturated(sympy.powsimp(total, combine="exp"), asymptotics)
    if has_kinks(total, X) or any(
        asymptotics.compare(asymptotics.leading(call.args[0])) > 0
        for call in total.atoms(sympy.sin, sympy.cos, sympy.tan)
    ):
        raise Undecided("the penalty oscillates as sigma tends to 0")
    in_sigma = total.xreplace({X: 1 / SIGMA})
    series = within(_SERIES_SECONDS, lambda: sympy.series(in_sigma, SIGMA, 0, 1))
    easy, hard = _easy_terms(sympy.expand(series.removeO().xreplace({SIGMA: 1 / X})), asymptotics)
    if hard != 0 or easy.has(sympy.nan, sympy.zoo, sympy.oo, sympy.I):
        raise Undecided("the penalty has no known expansion as sigma tends to 0")
    return easy


def _saturated(total: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """The sum without what is smaller than every power, which a power series cannot express."""

    def settle(call: sympy.Expr) -> sympy.Expr:
        lead = asymptotics.leading(call.args[0])
        if asymptotics.compare(lead, LOGARITHM) <= 0:
            return call
        value = call.func(asymptotics.sign(lead) * sympy.oo)
        return value if value.is_finite else call

    saturating = (sympy.exp, sympy.erf, sympy.erfc, sympy.tanh)
    try:
        settled = total.replace(lambda n: n.func in saturating and n.has(X), settle)
        leads = map(asymptotics.leading, total.atoms(sympy.exp, sympy.cosh, sympy.sinh))
        magnified = any(lead.rate != 0 and asymptotics.compare(lead) > 0 for lead in leads)
    except Undecided:
        return total
    return total if magnified or settled.has(*NON_REAL_ATOMS) else settled


def _stirling(expression: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """Replaces gamma functions of large arguments, as in the Gamma family, by Stirling's series."""
    u = sympy.Dummy(positive=True)

    def expand(call: sympy.Expr) -> sympy.Expr:
        shift, large = sympy.expand(call.args[-1]).as_independent(X, as_Add=True)
        lead = asymptotics.leading(large)
        if asymptotics.compare(lead) <= 0 or asymptotics.sign(lead) < 0:
            return call
        series = (u + shift - sympy.S.Half) * sympy.log(u) - u + sympy.log(2 * sympy.pi) / 2
        for n in range(2, _STIRLING_ORDER):
            series += (-1) ** n * sympy.bernoulli(n, shift) / (n * (n - 1) * u ** (n - 1))
        if call.func is sympy.polygamma:
            series = series.diff(u, call.args[0] + 1)
        series = sympy.expand(series.xreplace({u: large}))
        return sympy.exp(series) if call.func is sympy.gamma else series

    if not expression.has(*GAMMAS):
        return expression
    expanded = expression.replace(lambda n: n.func in GAMMAS and n.has(X), expand)
    return sympy.powsimp(sympy.expand(expanded), combine="exp")
