"""A penalty as sigma tends to 0.

Smoothing then does nothing, so T * KL tends to -T * (log(sigma) + log_prior(mu)). That names the
only possible temperature and prior without any deconvolution.
"""

from typing import NamedTuple

import sympy

from priorwise.calculus.deadline import within
from priorwise.calculus.growth import LOGARITHM, Asymptotics, X
from priorwise.calculus.pieces import by_interval, has_kinks, joined
from priorwise.calculus.signs import Sign, Undecided
from priorwise.calculus.symbols import MU, SIGMA
from priorwise.calculus.waves import terms

_POSITIVE_MU = sympy.Dummy("mu", positive=True)
_SERIES_SECONDS = 1.5
_STIRLING_TERMS = 4


class SmallScale(NamedTuple):
    """penalty = shape(mu) - temperature * log(sigma) + (something in sigma alone) + o(1)."""

    shape: sympy.Expr | None  # None if the dependence on mu has no limit
    temperature: sympy.Expr | None  # None if the penalty diverges in any other way


def small_scale(penalty: sympy.Expr, positive: bool = False) -> SmallScale:
    mu = _POSITIVE_MU if positive else MU
    steady, varying = sympy.S.Zero, sympy.S.Zero
    for size, term in terms(penalty, MU, SIGMA):
        if term.has(SIGMA):
            varying += size * term.xreplace({MU: mu, SIGMA: 1 / X})
        else:
            steady += size * term

    def expand(decide: Sign) -> sympy.Expr:
        asymptotics = Asymptotics(decide)
        return sympy.Tuple(*_expansion(asymptotics.smooth(varying, mu), asymptotics, mu))

    parts = by_interval(expand, mu)
    divergences = [part.formula[1] for part in parts]
    if any(d.has(mu) or sympy.expand(d - divergences[0]) != 0 for d in divergences):
        return SmallScale(None, None)
    shape = steady + joined([p._replace(formula=p.formula[0]) for p in parts], mu).xreplace(
        {mu: MU}
    )
    temperature = sympy.expand(divergences[0] / sympy.log(X))
    return SmallScale(shape, None if temperature.has(X) else temperature)


def _expansion(
    expression: sympy.Expr, asymptotics: Asymptotics, mu: sympy.Symbol
) -> tuple[sympy.Expr, sympy.Expr]:
    """The constant term, and the terms that diverge."""
    plain, hard = _easy_terms(_stirling(expression, asymptotics), asymptotics)
    if hard != 0:
        more, hard = _easy_terms(sympy.expand_mul(hard), asymptotics)
        plain += more
    if hard != 0:
        plain += _hard_terms(hard, asymptotics, mu)
    constant, divergent = sympy.expand_mul(plain).as_independent(X, as_Add=True)
    if divergent.has(mu):  # unless the dependence is only apparent
        sizes: dict[sympy.Expr, sympy.Expr] = {}
        for size, term in terms(divergent, X):
            sizes[term] = sizes.get(term, sympy.S.Zero) + size
        divergent = sympy.Add(*(sympy.simplify(size) * term for term, size in sizes.items()))
    return constant, divergent


def _easy_terms(expression: sympy.Expr, asymptotics: Asymptotics) -> tuple[sympy.Expr, sympy.Expr]:
    """Expands the terms whose leading order settles them, and hands back the others."""
    plain, hard = [], []
    for size, term in terms(expression, X):
        try:
            plain.append(size * _easy_term(term, asymptotics))
        except Undecided:
            hard.append(size * term)
    return sympy.Add(*plain), sympy.Add(*hard)


def _easy_term(term: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    lead = asymptotics.leading(term)
    order = asymptotics.compare(lead)
    if order < 0:
        return sympy.S.Zero
    if order == 0 and not lead.size.has(X):
        return lead.size
    if term == X ** lead.powers[0] * sympy.log(X) ** lead.powers[1]:
        return term
    if term.func is sympy.log:
        inner = asymptotics.leading(term.args[0])
        if inner.rate == 0 and not inner.size.has(X) and not any(inner.powers[1:]):
            return sympy.log(inner.size) + inner.powers[0] * sympy.log(X)
    raise Undecided("the term needs more than its leading order")


def _hard_terms(total: sympy.Expr, asymptotics: Asymptotics, mu: sympy.Symbol) -> sympy.Expr:
    """A series, for terms that diverge one by one and may cancel."""
    try:
        lead = asymptotics.leading(total)
        if lead.rate != 0 and asymptotics.compare(lead, LOGARITHM) > 0:
            if not total.has(mu) or lead.rate.has(mu) or lead.size.has(mu):
                return total  # exponentially large: no series is needed to see that
            raise NotImplementedError
    except Undecided:
        pass
    total = _saturated(total, asymptotics)
    if has_kinks(total, X) or any(
        asymptotics.compare(asymptotics.leading(call.args[0])) > 0
        for call in total.atoms(sympy.sin, sympy.cos, sympy.tan)
    ):
        raise Undecided("the penalty oscillates as sigma tends to 0")
    in_sigma = total.xreplace({X: 1 / SIGMA})
    series = within(_SERIES_SECONDS, lambda: sympy.series(in_sigma, SIGMA, 0, 1))
    plain, hard = _easy_terms(sympy.expand(series.removeO().xreplace({SIGMA: 1 / X})), asymptotics)
    if hard != 0 or plain.has(sympy.nan, sympy.zoo, sympy.oo, sympy.I):
        raise Undecided("the penalty has no known expansion as sigma tends to 0")
    return plain


def _saturated(total: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """Without what is smaller than every power, which a power series cannot express."""

    def settle(call: sympy.Expr) -> sympy.Expr:
        lead = asymptotics.leading(call.args[0])
        if asymptotics.compare(lead, LOGARITHM) <= 0:
            return call
        value = call.func(asymptotics.sign(lead) * sympy.oo)
        return value if value.is_finite else call

    saturating = (sympy.exp, sympy.erf, sympy.erfc, sympy.tanh)
    try:
        settled = total.replace(lambda n: n.func in saturating and n.has(X), settle)
    except Undecided:
        return total
    calls = settled.atoms(sympy.exp, sympy.cosh, sympy.sinh)
    magnified = any(asymptotics.leading(call).rate != 0 for call in calls)
    return total if magnified or settled.has(sympy.zoo, sympy.nan, sympy.oo) else settled


def _stirling(expression: sympy.Expr, asymptotics: Asymptotics) -> sympy.Expr:
    """Gamma functions of large arguments, as in the Gamma family's entropy, by Stirling's series."""
    u = sympy.Dummy(positive=True)

    def expand(call: sympy.Expr) -> sympy.Expr:
        lead = asymptotics.leading(call.args[-1])
        if asymptotics.compare(lead) <= 0 or asymptotics.sign(lead) < 0:
            return call
        series = (u - sympy.S.Half) * sympy.log(u) - u + sympy.log(2 * sympy.pi) / 2
        for n in range(2, 2 * _STIRLING_TERMS + 1, 2):
            series += sympy.bernoulli(n) / (n * (n - 1) * u ** (n - 1))
        if call.func is sympy.polygamma:
            series = sympy.expand(series.diff(u, call.args[0] + 1))
        series = series.xreplace({u: call.args[-1]})
        return sympy.exp(series) if call.func is sympy.gamma else series

    gammas = (sympy.gamma, sympy.loggamma, sympy.polygamma)
    return expression.replace(lambda n: n.func in gammas and n.has(X), expand)
