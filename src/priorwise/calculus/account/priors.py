"""The common distributions, recognised by their log-densities and named as torch names them."""

from collections.abc import Iterator, Sequence

import sympy
from sympy import log, sqrt

from priorwise.calculus.formula.printer import to_text
from priorwise.calculus.formula.symbols import THETA, variables_of

_MOST_OPERATIONS = 40  # in a formula that may be one of them
_POSITIVE_THETA = sympy.Symbol("theta", positive=True)
Candidate = tuple[str, Sequence[sympy.Expr]]  # a class of torch.distributions, and its arguments


def prior_name(log_prior: sympy.Expr, positive: bool) -> str | None:
    """The distribution that has this log-density, if one does. The prior must be proper.

    >>> prior_name(-2 * abs(THETA - 1), positive=False)
    'Laplace(1, 0.5)'
    """
    for kind, arguments in candidates(log_prior, positive):
        if not any(x.is_real is False for x in arguments):
            texts = (f"{float(x):.6g}" if x.is_number else to_text(x) for x in arguments)
            return f"{kind}({', '.join(texts)})"
    return None


def candidates(log_prior: sympy.Expr, positive: bool) -> Iterator[Candidate]:
    """The distributions whose log-density has this form. Their arguments may be out of range."""
    if variables_of(log_prior) != [THETA] or sympy.count_ops(log_prior) > _MOST_OPERATIONS:
        return iter(())
    if positive:
        log_prior = log_prior.xreplace({THETA: _POSITIVE_THETA})
    expanded = sympy.expand_mul(sympy.expand_log(log_prior))
    _, varying = expanded.as_independent(_POSITIVE_THETA, THETA, as_Add=True)
    return _positive_candidates(varying) if positive else _real_candidates(varying)


def _real_candidates(log_density: sympy.Expr) -> Iterator[Candidate]:
    """The distributions on the line whose log-density has this form."""
    if square := _completed_square(-log_density, THETA):
        a, centre, _ = square
        yield "Normal", (centre, 1 / sqrt(2 * a))
    multiple, call = log_density.as_independent(THETA, as_Add=False)
    if call.func is sympy.Abs and (linear := _coefficients(call.args[0], THETA, degree=1)):
        a, b = linear
        yield "Laplace", (-b / a, -1 / (multiple * abs(a)))
    if call.func is log and (square := _completed_square(call.args[0], THETA)):
        a, centre, least = square
        df = -2 * multiple - 1
        if df == 1:
            yield "Cauchy", (centre, sqrt(least / a))
        yield "StudentT", (df, centre, sqrt(least / (a * df)))
    rate = -log_density.coeff(THETA)
    if rate.is_number and rate != 0:  # -rate * theta - c * exp(-rate * theta)
        c = sympy.powsimp(-(log_density + rate * THETA) * sympy.exp(rate * THETA))
        if c.is_number:
            yield "Gumbel", (log(c) / rate, 1 / rate)


def _positive_candidates(log_density: sympy.Expr) -> Iterator[Candidate]:
    """The distributions on the positive numbers whose log-density has this form."""
    x = _POSITIVE_THETA
    if square := _completed_square(-log_density.xreplace({log(x): THETA}) - THETA, THETA):
        a, centre, _ = square
        yield "LogNormal", (centre, 1 / sqrt(2 * a))
    # The others are power * log(x) + multiple * rest.
    power = log_density.coeff(log(x))
    multiple, rest = (log_density - power * log(x)).as_independent(x, as_Add=False)
    if rest == x and power == 0:
        yield "Exponential", (-multiple,)
    if rest == x:
        yield "Gamma", (power + 1, -multiple)
    if rest == 1 / x:
        yield "InverseGamma", (-power - 1, -multiple)
    if rest == x**2 and power == 0:
        yield "HalfNormal", (1 / sqrt(-2 * multiple),)
    is_inverse = rest.func is log and power == 0 and multiple == -1
    if is_inverse and (square := _completed_square(rest.args[0], x)):
        a, centre, least = square
        if centre == 0:
            yield "HalfCauchy", (sqrt(least / a),)


def _coefficients(formula: sympy.Expr, x: sympy.Symbol, degree: int) -> list[sympy.Expr] | None:
    """Its coefficients, highest power first, if it is a polynomial of exactly this degree."""
    if formula.free_symbols & {THETA, _POSITIVE_THETA} != {x} or not formula.is_polynomial(x):
        return None
    coefficients = sympy.Poly(formula, x).all_coeffs()
    return coefficients if len(coefficients) == degree + 1 else None


def _completed_square(formula: sympy.Expr, x: sympy.Symbol) -> tuple[sympy.Expr, ...] | None:
    """(a, centre, least) with formula = a * (x - centre)**2 + least, if it is a quadratic."""
    if not (coefficients := _coefficients(formula, x, degree=2)):
        return None
    a, b, c = coefficients
    return a, -b / (2 * a), c - b**2 / (4 * a)
