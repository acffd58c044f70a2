"""Smoothing by a family's noise N, and its inverse, on exponential polynomials.

Smoothing takes f to E[f(y + N)]. Exponentials are its eigenfunctions:

    E[exp(s*(y + N))] = M(s) * exp(s*y),    for the moment generating function M.

So it multiplies by M(s), its inverse divides by M(s), and differentiating in s gives the rule for
y**k * exp(s*y). Sines and cosines are complex s. For Gaussian noise, smoothing is the heat flow,
which also acts exactly on Gaussian bumps and error functions.
"""

import collections
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.quadrature import integrate, landmarks
from priorwise.calculus.analysis.signs import sign
from priorwise.calculus.families import LAPLACE, LOGISTIC, UNIFORM, Family, gaussian_moment
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import (
    is_natural_power,
    linear_parts,
    looks_rounded,
    rational,
)
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import real_function
from priorwise.calculus.formula.grammar import GAMMAS, is_writable
from priorwise.calculus.formula.symbols import SIGMA, S, Z, indices

Y = sympy.Dummy("y", real=True)
_0, _1 = sympy.S.Zero, sympy.S.One
STEP = sympy.sign(Y)
_MOST_MONOMIALS = 400


class ExpMonomial(NamedTuple):
    """The function Y**power * exp(rate) * cos(phase) * edge.

    `rate` is at most quadratic in Y, `phase` is linear, and `edge` is 1, an erf or a sign.
    """

    power: int = 0
    rate: sympy.Expr = _0
    phase: sympy.Expr = _0
    edge: sympy.Expr = _1


ExpPolynomial = dict[ExpMonomial, sympy.Expr]  # each monomial's coefficient


def centre(function: sympy.Expr, x: sympy.Symbol) -> sympy.Expr:
    """The c for which the function is best written in x - c, so that nothing cancels."""
    lines = linear_parts(function, x)
    if len(lines) != 1 or function.xreplace({lines[0]: Y}).has(x):
        return _0
    slope = lines[0].diff(x)
    # Dividing by another weight would turn a polynomial in it into a fraction.
    return _0 if indices(slope) else algebra.cancel(-lines[0].xreplace({x: 0}) / slope)


def coefficients_in_y(polynomial: sympy.Expr, degree: int) -> list[sympy.Expr]:
    """The coefficients, from the constant upwards, of a polynomial in Y of at most this degree."""
    if not polynomial.is_polynomial(Y):
        raise Undecided("not an exponential polynomial")
    found = []
    for k in range(degree + 1):
        found.append(polynomial.xreplace({Y: _0}))
        polynomial = polynomial.diff(Y) / (k + 1)
    if sympy.expand(polynomial) != 0:
        raise Undecided("not an exponential polynomial")
    return found


def as_exp_polynomial(node: sympy.Expr) -> ExpPolynomial:
    """The expression in Y as a sum of `ExpMonomial`s. Raises Undecided if it is not one."""
    if not node.has(Y):
        return {ExpMonomial(): node}
    if node == Y:
        return {ExpMonomial(power=1): _1}
    if node.is_Add:
        return _collected(pair for term in node.args for pair in as_exp_polynomial(term).items())
    if node.is_Mul:
        return functools.reduce(_product, map(as_exp_polynomial, node.args))
    if is_natural_power(node):
        return functools.reduce(_product, [as_exp_polynomial(node.base)] * int(node.exp))
    if node.is_Pow and node.base.is_positive and not node.base.has(Y):
        return _exponential(node.exp * sympy.log(node.base))
    argument = node.args[0]
    if node.func is sympy.exp:
        return _exponential(argument)
    if node.func in (sympy.sinh, sympy.cosh):
        odd = -1 if node.func is sympy.sinh else 1
        return as_exp_polynomial((sympy.exp(argument) + odd * sympy.exp(-argument)) / 2)
    if node.func in (sympy.sin, sympy.cos, sympy.erf, sympy.erfc):
        shift, slope = coefficients_in_y(argument, 1)
        line = slope * Y + shift
        if node.func is sympy.erf:
            return {ExpMonomial(edge=sympy.erf(line, evaluate=False)): _1}
        if node.func is sympy.erfc:
            return {ExpMonomial(): _1, ExpMonomial(edge=sympy.erf(line, evaluate=False)): -_1}
        phase = line - sympy.pi / 2 if node.func is sympy.sin else line
        return dict([_with_phase(ExpMonomial(), phase, _1)])
    raise Undecided("not an exponential polynomial")


def _exponential(argument: sympy.Expr) -> ExpPolynomial:
    c, b, a = coefficients_in_y(argument, 2)
    return {ExpMonomial(rate=a * Y**2 + b * Y + c): _1}


def _with_phase(
    monomial: ExpMonomial, phase: sympy.Expr, coefficient: sympy.Expr
) -> tuple[ExpMonomial, sympy.Expr]:
    """A monomial times cos(phase), and its coefficient. The frequency is made positive."""
    if not phase.has(Y):
        return monomial, coefficient * sympy.cos(phase)
    backwards = phase.diff(Y).could_extract_minus_sign()
    return monomial._replace(phase=-phase if backwards else phase), coefficient


def _product(left: ExpPolynomial, right: ExpPolynomial) -> ExpPolynomial:
    """The product of two exponential polynomials, by 2 cos(a) cos(b) = cos(a + b) + cos(a - b)."""
    pairs = []
    for a, p in left.items():
        for b, q in right.items():
            if a.edge != 1 and b.edge != 1:
                raise Undecided("a product of error functions")
            monomial = ExpMonomial(a.power + b.power, a.rate + b.rate, edge=a.edge * b.edge)
            if a.phase == 0 or b.phase == 0:
                pairs.append((monomial._replace(phase=a.phase + b.phase), p * q))
            else:
                pairs += [_with_phase(monomial, a.phase + s * b.phase, p * q / 2) for s in (1, -1)]
    return _collected(iter(pairs))


def _collected(pairs: Iterator[tuple[ExpMonomial, sympy.Expr]]) -> ExpPolynomial:
    sums = collections.defaultdict(list)
    for monomial, coefficient in pairs:
        sums[monomial].append(coefficient)
    if len(sums) > _MOST_MONOMIALS:
        raise Undecided("too many terms")
    totals = {monomial: sympy.Add(*coefficients) for monomial, coefficients in sums.items()}
    return {monomial: total for monomial, total in totals.items() if total != 0}


def smooth(monomial: ExpMonomial, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """E[monomial(Y + N)], for the family's noise N at the scale `sigma`."""
    if family.is_gaussian:
        return heat_flow(monomial, sigma**2)
    if monomial == ExpMonomial(monomial.power, edge=STEP):
        return _signed_power(monomial.power, family, sigma)
    return _apply_multiplier(monomial, _mgf_derivatives(monomial, monomial.power, family, sigma))


def unsmooth(monomial: ExpMonomial, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """The f with E[f(Y + N)] = monomial(Y)."""
    if family.is_gaussian:
        return heat_flow(monomial, -(sigma**2))
    derivatives = _mgf_derivatives(monomial, monomial.power, family, sigma)
    if derivatives[0] == 0:  # the family erases this frequency, but not Y times it
        higher = _mgf_derivatives(monomial, monomial.power + 1, family, sigma)[1:]
        derivatives = [d / (j + 1) for j, d in enumerate(higher)]
        return _apply_multiplier(monomial, _reciprocal(derivatives), integrated=True)
    return _apply_multiplier(monomial, _reciprocal(derivatives))


def heat_flow(monomial: ExpMonomial, variance: sympy.Expr) -> sympy.Expr:
    """The monomial smoothed by Gaussian noise of this variance. A negative variance undoes it.

    The factor exp(rate) tilts the Gaussian, which gives it another mean and variance.
    """
    c, b, a = coefficients_in_y(monomial.rate, 2)
    shift, frequency = coefficients_in_y(monomial.phase, 1)
    spread = sympy.expand(1 - 2 * a * variance)
    exponent = (a * Y**2 + b * Y + (b**2 - frequency**2) * variance / 2) / spread + c
    envelope = sympy.exp(exponent) / sympy.sqrt(spread)
    mean, variance = (Y + b * variance) / spread, variance / spread
    if monomial.edge != 1:
        if frequency != 0:
            raise Undecided("an edge times a wave needs a complex error function")
        return envelope * _heat_flow_of_step(monomial, variance).xreplace({Y: mean})
    # Moments of a Gaussian whose mean is mean + i*frequency*variance.
    real: list[sympy.Expr] = []
    imaginary: list[sympy.Expr] = []
    for j in range(0, monomial.power + 1, 2):
        moment = math.comb(monomial.power, j) * gaussian_moment(j) * variance ** (j // 2)
        n = monomial.power - j
        for i in range(n + 1 if frequency != 0 else 1):
            term = moment * math.comb(n, i) * mean ** (n - i) * (frequency * variance) ** i
            (imaginary if i % 2 else real).append(term * (-1) ** (i // 2))
    phase = frequency * mean + shift
    return envelope * _real_part(real, imaginary, phase)


def _heat_flow_of_step(monomial: ExpMonomial, variance: sympy.Expr) -> sympy.Expr:
    """Y**power * edge after the heat flow, which is p*erf(u) + q*exp(-u**2).

    Stein's lemma raises the power one step at a time.
    """
    if monomial.edge == STEP:
        u = Y / sympy.sqrt(2 * variance)
    else:
        line = monomial.edge.args[0]
        u = line / sympy.sqrt(sympy.expand(1 + 2 * line.diff(Y) ** 2 * variance))
    slope, p, q = u.diff(Y), _1, _0
    for _ in range(monomial.power):
        change = q.diff(Y) + 2 * slope * (p / sympy.sqrt(sympy.pi) - u * q)
        p, q = sympy.expand(Y * p + variance * p.diff(Y)), sympy.expand(Y * q + variance * change)
    return p * sympy.erf(u) + q * sympy.exp(-(u**2))


def _signed_power(k: int, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """E[sign(Y + N) * (Y + N)**k]."""
    outer = sympy.expand(STEP * smooth(ExpMonomial(k), family, sigma))
    outer = outer.replace(
        lambda n: n.is_Mul and STEP in n.args and n.xreplace({STEP: 1}).has(Y),
        lambda n: n / (STEP * Y) * abs(Y),
    )
    decay = sympy.exp(-abs(Y) / sigma)
    if family == LAPLACE:
        return outer + math.factorial(k) * sigma**k * decay * (1 if k % 2 else -STEP)
    if family == UNIFORM:
        inner = ((Y + sigma) ** (k + 1) + (Y - sigma) ** (k + 1)) / (2 * sigma * (k + 1))
        return sympy.Piecewise((sympy.expand(inner), abs(Y) < sigma), (outer, True))
    if family == LOGISTIC and k <= 1:
        return outer + 2 * sigma * sympy.log(1 + decay) if k else sympy.tanh(Y / (2 * sigma))
    raise Undecided("this family has no elementary partial moments")


def _mgf_derivatives(
    monomial: ExpMonomial, order: int, family: Family, sigma: sympy.Expr
) -> list[sympy.Expr]:
    """E[N**j * exp(s*N)] for j up to `order`, at the monomial's complex frequency s."""
    if monomial.edge != 1:
        raise Undecided("an edge has no closed form in this family")
    rate, frequency = coefficients_in_y(monomial.rate, 1)[1], monomial.phase.diff(Y)
    if rate == 0 and frequency == 0 and family.moment:
        values = [family.moment(j) * sigma**j for j in range(order + 1)]
    elif family.mgf is None:
        values = [_mgf_by_quadrature(family, sigma, rate, frequency, j) for j in range(order + 1)]
    else:
        mgf = family.mgf.xreplace({SIGMA: sigma})
        one_sided = mgf.has(sympy.I)  # written for positive frequencies
        if rate != 0 and (one_sided or family.log_density is None):
            raise Undecided("the family has no known exponential moments")
        if one_sided and sign(frequency) < 0:
            raise Undecided("the frequency is negative")
        point = {S: rate + sympy.I * frequency}
        values = [mgf.diff(S, j).xreplace(point) for j in range(order + 1)]
        if family.multiplicative:
            values = [_gamma_ratio(value) for value in values]
    if any(value.has(sympy.oo, sympy.zoo, sympy.nan) for value in values):
        raise Undecided("a moment is infinite")
    return values


def _gamma_ratio(value: sympy.Expr) -> sympy.Expr:
    """Ratios of gamma functions as polynomials where they are, else through their logarithms."""
    value = value.replace(sympy.gamma, lambda u: sympy.expand_func(sympy.gamma(u)))
    value = value.replace(sympy.gamma, lambda u: sympy.exp(sympy.loggamma(u)))
    return sympy.powsimp(sympy.expand_mul(value), combine="exp", deep=True)


def _mgf_by_quadrature(
    family: Family, sigma: sympy.Expr, rate: sympy.Expr, frequency: sympy.Expr, power: int
) -> sympy.Expr:
    """E[N**power * exp((rate + i*frequency) * N)], for a family that has only a density."""
    noise = sigma * Z
    envelope = noise**power * sympy.exp(rate * noise + family.log_density)
    if (envelope + frequency).free_symbols - {Z}:
        raise Undecided("the family's characteristic function has no closed form")
    low, high = map(float, family.support)
    marks = landmarks(family.log_density, Z)
    (real, error), (imaginary, other) = (
        integrate(real_function(envelope * part(frequency * noise), Z), marks, low, high)
        for part in (sympy.cos, sympy.sin)
    )
    if not error + other + 1e-15 < 1e-9 * math.hypot(real, imaginary) + (1e-12 if power else 0):
        raise Undecided("the family's characteristic function is too small to divide by")
    return rational(round(real, 15)) + sympy.I * rational(round(imaginary, 15))


def _reciprocal(derivatives: list[sympy.Expr]) -> list[sympy.Expr]:
    """The derivatives of 1/f from those of f, by Leibniz's rule."""
    inverse = [1 / derivatives[0]]
    for n in range(1, len(derivatives)):
        known = (math.comb(n, j) * derivatives[j] * inverse[n - j] for j in range(1, n + 1))
        inverse.append(sympy.expand_mul(-sympy.Add(*known) * inverse[0], deep=False))
    return inverse


def _apply_multiplier(
    monomial: ExpMonomial, derivatives: list[sympy.Expr], integrated: bool = False
) -> sympy.Expr:
    """Multiplies the monomial's transform by a function that has these derivatives at its s.

    With `integrated`, each power of Y is integrated once, which divides by a simple zero at s.
    """
    real, imaginary = [], []
    for j, derivative in enumerate(derivatives):
        n = monomial.power - j
        power_of_y = math.comb(monomial.power, j) * (Y ** (n + 1) / (n + 1) if integrated else Y**n)
        a, b = _real_and_imaginary(derivative)
        real.append(a * power_of_y)
        imaginary.append(b * power_of_y)
    return sympy.exp(monomial.rate) * _real_part(real, imaginary, monomial.phase)


def _real_part(
    real: list[sympy.Expr], imaginary: list[sympy.Expr], phase: sympy.Expr
) -> sympy.Expr:
    """The real part of (sum(real) + i*sum(imaginary)) * exp(i*phase)."""
    return sympy.Add(*real) * sympy.cos(phase) - sympy.Add(*imaginary) * sympy.sin(phase)


def _real_and_imaginary(value: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The real and imaginary parts of the value. A number with no real formula is rounded."""
    rounded = value.is_number and looks_rounded(value)
    if is_writable(value) and not rounded:
        return value, _0
    if rounded or (value.is_number and value.has(*GAMMAS, sympy.besselk)):
        real, imaginary = value.evalf(20, chop=True).as_real_imag()
        return rational(float(real)), rational(float(imaginary))
    if not value.has(*GAMMAS, sympy.besselk):
        real, imaginary = value.as_real_imag()
        if is_writable(real) and is_writable(imaginary):
            return real, imaginary
    raise Undecided("the family's characteristic function has no real closed form")
