"""E[wave(Y + N)] for a family's noise N, and the inverse of that map."""

import math

import sympy

from priorwise.calculus.families import LAPLACE, LOGISTIC, UNIFORM, Family
from priorwise.calculus.functions import GAMMAS, is_writable
from priorwise.calculus.numerics import real_function
from priorwise.calculus.quadrature import integrate, landmarks
from priorwise.calculus.rationals import looks_rounded, rational
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.symbols import SIGMA, S, Z
from priorwise.calculus.waves import Wave, Y, coefficients

_0, _1 = sympy.S.Zero, sympy.S.One
STEP = sympy.sign(Y)


def smooth(wave: Wave, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    if family.is_gaussian:
        return heat(wave, sigma**2)
    if wave == Wave(wave.power, edge=STEP):
        return _signed_power(wave.power, family, sigma)
    return _apply(wave, _derivatives(wave, wave.power, family, sigma))


def unsmooth(wave: Wave, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """Divides by the moment generating function, differentiated for the powers of Y."""
    if family.is_gaussian:
        return heat(wave, -(sigma**2))
    derivatives = _derivatives(wave, wave.power, family, sigma)
    if derivatives[0] == 0:  # the family erases this frequency, but not Y times it
        higher = _derivatives(wave, wave.power + 1, family, sigma)[1:]
        derivatives = [d / (j + 1) for j, d in enumerate(higher)]
        return _apply(wave, _reciprocal(derivatives), integrated=True)
    return _apply(wave, _reciprocal(derivatives))


def heat(wave: Wave, variance: sympy.Expr) -> sympy.Expr:
    """Gaussian smoothing, which a negative variance undoes. exp(rate) tilts the Gaussian."""
    (c, b, a), (shift, frequency) = coefficients(wave.rate, 2), coefficients(wave.phase, 1)
    spread = sympy.expand(1 - 2 * a * variance)
    exponent = (a * Y**2 + b * Y + (b**2 - frequency**2) * variance / 2) / spread + c
    size = sympy.exp(exponent) / sympy.sqrt(spread)
    mean, variance = (Y + b * variance) / spread, variance / spread
    if wave.edge != 1:
        if frequency != 0:
            raise Undecided("an edge times a wave needs a complex error function")
        return size * _heat_of_edge(wave, variance).xreplace({Y: mean})
    # Moments of a Gaussian whose mean is mean + i*frequency*variance.
    real: list[sympy.Expr] = []
    imaginary: list[sympy.Expr] = []
    for j in range(0, wave.power + 1, 2):
        moment = math.comb(wave.power, j) * math.prod(range(1, j, 2)) * variance ** (j // 2)
        n = wave.power - j
        for i in range(n + 1 if frequency != 0 else 1):
            term = moment * math.comb(n, i) * mean ** (n - i) * (frequency * variance) ** i
            (imaginary if i % 2 else real).append(term * (-1) ** (i // 2))
    phase = frequency * mean + shift
    return size * (sympy.Add(*real) * sympy.cos(phase) - sympy.Add(*imaginary) * sympy.sin(phase))


def _heat_of_edge(wave: Wave, variance: sympy.Expr) -> sympy.Expr:
    """p*erf(u) + q*exp(-u**2), raising the power by Stein's lemma."""
    if wave.edge == STEP:
        u = Y / sympy.sqrt(2 * variance)
    else:
        line = wave.edge.args[0]
        u = line / sympy.sqrt(sympy.expand(1 + 2 * line.diff(Y) ** 2 * variance))
    slope, p, q = u.diff(Y), _1, _0
    for _ in range(wave.power):
        change = q.diff(Y) + 2 * slope * (p / sympy.sqrt(sympy.pi) - u * q)
        p, q = sympy.expand(Y * p + variance * p.diff(Y)), sympy.expand(Y * q + variance * change)
    return p * sympy.erf(u) + q * sympy.exp(-(u**2))


def _signed_power(k: int, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """E[sign(Y + N) * (Y + N)**k]."""
    far = sympy.expand(STEP * smooth(Wave(k), family, sigma))
    far = far.replace(
        lambda n: n.is_Mul and STEP in n.args and n.xreplace({STEP: 1}).has(Y),
        lambda n: n / (STEP * Y) * abs(Y),
    )
    decay = sympy.exp(-abs(Y) / sigma)
    if family == LAPLACE:
        return far + math.factorial(k) * sigma**k * decay * (1 if k % 2 else -STEP)
    if family == UNIFORM:
        near = ((Y + sigma) ** (k + 1) + (Y - sigma) ** (k + 1)) / (2 * sigma * (k + 1))
        return sympy.Piecewise((sympy.expand(near), abs(Y) < sigma), (far, True))
    if family == LOGISTIC and k <= 1:
        return far + 2 * sigma * sympy.log(1 + decay) if k else sympy.tanh(Y / (2 * sigma))
    raise Undecided("this family has no elementary partial moments")


def _derivatives(wave: Wave, order: int, family: Family, sigma: sympy.Expr) -> list[sympy.Expr]:
    """E[N**j * exp(s*N)] for j up to `order`, at the wave's complex frequency s."""
    if wave.edge != 1:
        raise Undecided("an edge has no closed form in this family")
    rate, frequency = coefficients(wave.rate, 1)[1], wave.phase.diff(Y)
    if rate == 0 and frequency == 0 and family.moment:
        values = [family.moment(j) * sigma**j for j in range(order + 1)]
    elif family.mgf is None:
        values = [_by_quadrature(family, sigma, rate, frequency, j) for j in range(order + 1)]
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


def _by_quadrature(
    family: Family, sigma: sympy.Expr, rate: sympy.Expr, frequency: sympy.Expr, power: int
) -> sympy.Expr:
    noise = sigma * Z
    size = noise**power * sympy.exp(rate * noise + family.log_density)
    if (size + frequency).free_symbols - {Z}:
        raise Undecided("the family's characteristic function has no closed form")
    low, high = map(float, family.support)
    marks = landmarks(family.log_density, Z)
    (real, error), (imaginary, other) = (
        integrate(real_function(size * part(frequency * noise), Z), marks, low, high)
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


def _apply(wave: Wave, derivatives: list[sympy.Expr], integrated: bool = False) -> sympy.Expr:
    real, imaginary = [], []
    for j, derivative in enumerate(derivatives):
        n = wave.power - j
        monomial = math.comb(wave.power, j) * (Y ** (n + 1) / (n + 1) if integrated else Y**n)
        a, b = _parts(derivative)
        real.append(a * monomial)
        imaginary.append(b * monomial)
    cosine, sine = sympy.cos(wave.phase), sympy.sin(wave.phase)
    return sympy.exp(wave.rate) * (sympy.Add(*real) * cosine - sympy.Add(*imaginary) * sine)


def _parts(value: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """Real and imaginary parts. A number with no real formula is rounded."""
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
