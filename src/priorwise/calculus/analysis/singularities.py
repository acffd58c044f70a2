"""Poles, branch points and growth of a formula in the complex plane.

Smoothing by a family makes a function analytic in a strip around the real line, so a singularity
inside that strip shows that a penalty is no smoothing. Candidates are the zeros of denominators and
of the arguments of logarithms and roots. Each is then confirmed by values, since it may cancel, as
in sin(x)/x.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import sympy

from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.formula.algebra import is_natural_power
from priorwise.calculus.formula.evaluation import FAILURES, mp_context, precise, significant
from priorwise.calculus.formula.grammar import GAMMAS

_DIFFERENCE_ORDER = 14
_DIGITS = 250
_MOST_CANDIDATES = 24


def vanishing_parts(expression: sympy.Expr, x: sympy.Symbol) -> set[sympy.Expr]:
    """Expressions whose zeros include all the singularities."""
    parts = set()
    for node in expression.atoms(sympy.Pow, sympy.Function):
        u = node.base if node.is_Pow else node.args[-1]
        if not (isinstance(u, sympy.Expr) and u.has(x)):
            continue
        if (node.is_Pow and not is_natural_power(node)) or node.func in (sympy.log, sympy.expint):
            parts |= set(sympy.Mul.make_args(u))
        elif node.func in GAMMAS:
            parts |= {u, u + 1}
        elif node.func in (sympy.atan, sympy.asinh):
            parts.add(1 + u**2)
        elif node.func in (sympy.tan, sympy.tanh):
            parts.add((sympy.cos if node.func is sympy.tan else sympy.cosh)(u))
    return {part for part in parts if part.has(x) and part.func is not sympy.exp}


def singularity_within(expression: sympy.Expr, x: sympy.Symbol, width: float) -> complex | None:
    """A singularity closer than `width` to the real line, if one is found.

    The formula must have no kinks and no symbolic constants.
    """
    zeros = (z for part in sympy.ordered(vanishing_parts(expression, x)) for z in _zeros(part, x))
    near = itertools.islice((z for z in zeros if abs(z.imag) < width), _MOST_CANDIDATES)
    return next((complex(z) for z in near if _blows_up(expression, x, z)), None)


def _zeros(part: sympy.Expr, x: sympy.Symbol) -> Iterator[Any]:
    """Complex zeros of the part: all of a polynomial's, and those of others that Newton finds."""
    if part.is_Pow and not part.exp.has(x):
        part = part.base
    part = part.as_numer_denom()[0]
    if part.is_polynomial(x):
        polynomial = sympy.Poly(part, x)
        simple = polynomial.sqf_part() if polynomial.domain.is_Exact else polynomial
        coefficients = [precise(c, 60)({}) for c in simple.all_coeffs()]
        mp = mp_context(60)
        try:
            roots = [*map(mp.mpc, mp.polyroots(coefficients, maxsteps=300, extraprec=300))]
        except FAILURES:
            return
        yield from sorted(roots, key=lambda root: round(float(abs(root.imag)), 9))
    else:
        yield from _by_newton(part, x)


def _by_newton(part: sympy.Expr, x: sympy.Symbol) -> Iterator[Any]:
    """Zeros by Newton's method on f/f', whose zeros are simple, from starts scaled to f."""
    value, first, second = (precise(part.diff(x, k), 80) for k in range(3))
    rates = {abs(c) for call in part.atoms(sympy.Function) for c in call.atoms(sympy.Rational) if c}
    units = {1.0, *(1 / float(rate) ** power for rate in rates for power in (1, 0.5))}
    centres = [0.0, *landmarks(part, x)[:2]]
    starts = [
        centre + unit * offset
        for offset in (0.3 + 1.4j, -0.2 + 2.9j, 1.3 + 0.9j, 2.9 + 0.7j, -1.1 + 0.1j)
        for unit in sorted(units, key=lambda unit: abs(math.log(unit)))[:4]
        for centre in centres
    ]
    found: list[Any] = []
    for start in [*_cancellation_points(part, x), *starts][:30]:
        z = mp_context(90).mpc(start)
        try:
            for _ in range(25):
                f, g, h = (function({x: z}) for function in (value, first, second))
                step = f * g / (g * g - f * h) if f else 0
                z -= step
                if abs(z) > 1e3 * (1 + abs(start)) or any(abs(z - old) < 1e-6 for old in found):
                    break
                if abs(step) < 1e-30:
                    found.append(z)
                    yield z
                    break
        except FAILURES:
            continue


def _cancellation_points(part: sympy.Expr, x: sympy.Symbol) -> Iterator[Any]:
    """Points where two exponential terms cancel, as a mixture's spike does against its slab."""
    for a, b in itertools.combinations(sympy.Add.make_args(part), 2):
        coefficient, ratio = sympy.powsimp(-a / b).as_independent(x, as_Add=False)
        if ratio.func is sympy.exp and ratio.args[0].is_polynomial(x):
            yield from _zeros(sympy.expand(ratio.args[0]) + sympy.log(coefficient).evalf(60), x)


def _blows_up(expression: sympy.Expr, x: sympy.Symbol, point: Any) -> bool:
    """Whether a high derivative grows without bound towards the point.

    The derivative is a finite difference, trusted only if perturbing the arithmetic leaves it
    alone.
    """
    n = _DIFFERENCE_ORDER
    value, mp = precise(expression, _DIGITS), mp_context(_DIGITS)
    perturbed = precise(expression, _DIGITS - 20, noise=1)
    direction = mp.mpc(0.8, -0.6 if point.imag > 0 else 0.6)
    derivatives = []
    try:
        for distance in (mp.mpf(10) ** -8, mp.mpf(10) ** -14):
            differences = []
            for function in (value, perturbed):
                mp.dps = _DIGITS + 10
                path = [point + (j + 1) * distance * direction for j in range(n + 1)]
                values = [function({x: p}) for p in path]
                differences.append(
                    sum((-1) ** j * math.comb(n, j) * v for j, v in enumerate(values))
                )
            if not abs(differences[0] - differences[1]) < 1e-3 * abs(differences[0]):
                return False
            derivatives.append(abs(differences[0]) / distance**n)
    except FAILURES:
        return False
    return bool(derivatives[1] > 10 * derivatives[0])


def vertical_growth(expression: sympy.Expr, x: sympy.Symbol, slanted: bool) -> float:
    """The c in |f(a + iy)| ~ exp(c * y**2), the largest over some vertical or slanted lines."""
    function, rates = significant(expression, 150), [0.0]

    def rate(offset: float, slant: float, y: float) -> float:
        value = function({x: complex(offset + slant * y, y)})
        return float(mp_context(30).log(abs(value)) / y**2) if value else 0.0

    slants = (0.0, 0.4, -0.4, 1.0, -1.0, 2.3, -2.3) if slanted else (0.0,)
    for offset, slant in itertools.product((0.0, 0.37, -1.9), slants):
        try:
            rates.append(min(rate(offset, slant, y) for y in (1e6, 1e9)))
        except OverflowError:  # an exponential of an exponential, so nearer points will show it
            for y in (4.0**k for k in range(-5, 10)):
                with contextlib.suppress(OverflowError):
                    if rate(offset, slant, y) * y**2 > 1e15:
                        return math.inf
    return max(rates)
