"""A user's family, derived from its density or its characteristic function.

Assumption 1 asks for a smooth density with light tails, whose characteristic function is never 0.
Each part is tested here, and what fails becomes the family's `caveat`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from fractions import Fraction

import sympy

from priorwise.calculus.analysis.asymptotics import LOGARITHM, Asymptotics, X
from priorwise.calculus.analysis.integrability import converges, singular_points
from priorwise.calculus.analysis.piecewise import pieces, zeros_and_poles
from priorwise.calculus.analysis.quadrature import integrate, landmarks
from priorwise.calculus.families import Family
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.evaluation import real_function
from priorwise.calculus.formula.parser import parse
from priorwise.calculus.formula.symbols import SIGMA, S, Z
from priorwise.errors import ObjectiveError

_T = sympy.Symbol("t", positive=True)
_SECONDS = 20.0
_Support = tuple[sympy.Expr, sympy.Expr]


def from_density(density: str, name: str = "own") -> Family:
    """The family theta = mu + sigma * z, for a density in `z`, which is normalised and centred.

    >>> from_density("max(1 - abs(z), 0)").variance
    1/6
    """
    return _checked(functools.partial(_from_density, parse(density, ("z",)), name), density)


def from_characteristic(function: str, name: str = "own") -> Family:
    """The family theta = mu + sigma * z, for a symmetric z's characteristic function in `t`.

    Such a family serves the calculus only, since there is no density to sample or integrate.

    >>> from_characteristic("1/(1 + t**2)**2").variance
    4
    """
    formula = parse(function, ("t",))
    formula = formula.xreplace(dict.fromkeys(formula.free_symbols, _T))
    return _checked(functools.partial(_from_characteristic, formula, name), function)


def _checked(build: Callable[[], Family], text: str) -> Family:
    """Builds a family within the time limit. Whatever is undecided about it is an error."""
    try:
        return within(_SECONDS, build)
    except Undecided as error:
        raise ObjectiveError(f"{text} cannot serve as a family: {error}.") from None


def _from_density(density: sympy.Expr, name: str) -> Family:
    parts = pieces(density, Z)
    present = [part for part in parts if part.formula != 0]
    if not present or len(present) != parts.index(present[-1]) - parts.index(present[0]) + 1:
        raise Undecided("it must be positive on one interval")
    support = (present[0].low, present[-1].high)
    if len(present) == 1:
        density = present[0].formula
    value = real_function(density, Z)
    trial = [*landmarks(density, Z), *(s * 1.3**k for k in range(-20, 30) for s in (1, -1))]
    if not all(value(z) >= 0 for z in trial if support[0] < z < support[1]):
        raise Undecided("it is negative, or not real, at some z")
    log_density = sympy.expand_log(sympy.log(density))
    if not _has_moment(log_density, support, 0):
        raise Undecided("its integral is infinite")
    log_density -= sympy.log(_integral(density, support))
    if _has_moment(log_density, support, 1):
        mean = _integral(Z * sympy.exp(log_density), support)
        log_density = log_density.xreplace({Z: Z + mean})
        support = (support[0] - mean, support[1] - mean)
    moment = functools.partial(_moment_of_density, log_density, support)
    smooth = len(parts) == 1 and not singular_points(density, Z)
    invertible = False if _transform_changes_sign(log_density, support, moment(2)) else None
    return Family(
        name,
        log_density,
        entropy=sympy.log(SIGMA) - _integral(log_density * sympy.exp(log_density), support),
        variance=moment(2),
        mgf=None,
        moment=moment,
        support=support,
        smooth=smooth,
        invertible=invertible,
        caveat=_caveat(smooth, _has_moment(log_density, support, 1000), invertible),
    )


def _caveat(smooth: bool, light: bool, invertible: bool | None) -> str:
    """The ways in which a family falls short of Assumption 1, in words."""
    faults = {
        "its density is not smooth": not smooth,
        "its tails decay only as a power": not light,
        "its characteristic function has zeros": invertible is False,
    }
    return " and ".join(fault for fault, present in faults.items() if present)


def _integral(function: sympy.Expr, support: _Support) -> sympy.Rational:
    """The integral by quadrature. A simple fraction that matches 11 digits is taken as exact."""
    value = real_function(function, Z)

    def integrand(z: float) -> float:
        return 0.0 if math.isnan(height := value(z)) else height  # where the density underflows

    anchors = landmarks(function, Z)
    low, high = map(float, support)
    total, error = integrate(integrand, anchors, low, high)
    magnitude, _ = integrate(lambda z: abs(integrand(z)), anchors, low, high)
    if not error <= 1e-10 * magnitude < math.inf:
        raise Undecided("one of its integrals does not settle")
    simple = Fraction(total).limit_denominator(1000)
    return sympy.Rational(simple) if abs(simple - total) <= 1e-11 * magnitude else rational(total)


def _has_moment(log_density: sympy.Expr, support: _Support, order: int) -> bool:
    """Whether E[|Z|**order] is finite, as far as the tails decide it."""
    sides = (side for side, end in zip((-1, 1), support, strict=True) if end.is_infinite)
    return all(converges(log_density.xreplace({Z: s * X}) + order * sympy.log(X)) for s in sides)


@functools.lru_cache(maxsize=256)
def _moment_of_density(log_density: sympy.Expr, support: _Support, order: int) -> sympy.Expr:
    if not _has_moment(log_density, support, order):
        return sympy.oo
    return _integral(Z**order * sympy.exp(log_density), support) if order else sympy.S.One


def _transform_changes_sign(
    log_density: sympy.Expr, support: _Support, variance: sympy.Expr
) -> bool:
    """Whether a symmetric density's characteristic function is seen to be negative somewhere.

    That function is real and starts at 1, so a negative value shows a zero.
    """
    value = real_function(sympy.exp(log_density), Z)
    trial = (z for z in (0.13, 0.4, 0.9, 2.2) if z < support[1])
    if variance.is_infinite or not all(math.isclose(value(z), value(-z)) for z in trial):
        return False
    for step in range(1, 25):
        t = step / (2 * math.sqrt(variance))
        total, error = integrate(
            lambda z, t=t: value(z) * math.cos(t * z),  # type: ignore[misc]
            landmarks(log_density, Z),
            *map(float, support),
        )
        if total < -1e-9 - 10 * error:
            return True
    return False


def _from_characteristic(function: sympy.Expr, name: str) -> Family:
    import numpy as np

    value = real_function(function, _T)
    if _moment_of_transform(function, 0) != 1:
        raise Undecided("it must be 1 at t = 0")
    for spacing in (0.05, 0.3, 1.7):  # Bochner's theorem
        row = np.array([1.0, *(value(k * spacing) for k in range(1, 40))])
        matrix = row[np.abs(np.subtract.outer(range(40), range(40)))]
        if not np.isfinite(row).all() or np.linalg.eigvalsh(matrix)[0] < -1e-8:
            raise Undecided("it is not positive definite, so no distribution has it")
    asymptotics = Asymptotics()
    tail = asymptotics.tail(function.xreplace({_T: X}))
    if asymptotics.compare(tail) >= 0:
        raise Undecided("it does not tend to 0, so there is no density and no finite entropy")
    try:
        invertible: bool | None = not any(c.is_positive for c in zeros_and_poles(function, _T))
    except Undecided:
        invertible = None
    if any(value(k / 10) < -1e-12 for k in range(1, 400)):
        invertible = False
    moment = functools.partial(_moment_of_transform, function)
    smooth = tail.coefficient == 0 or (tail.rate != 0 and asymptotics.compare(tail, LOGARITHM) < 0)
    family = Family(
        name,
        log_density=None,
        entropy=sympy.log(SIGMA),
        variance=moment(2),
        mgf=function.xreplace({_T: -sympy.I * SIGMA * S}),
        moment=moment,
        smooth=smooth,
        invertible=invertible,
        entropy_is_known=False,
        caveat=_caveat(smooth, bool(moment(8).is_finite), invertible),
    )
    return dataclasses.replace(family, analytic_width=sympy.oo) if family.is_gaussian else family


@functools.lru_cache(maxsize=256)
def _moment_of_transform(function: sympy.Expr, order: int) -> sympy.Expr:
    """E[Z**order] from the characteristic function's series at 0.

    A term in |t|**a, with a not even, makes the moments from order a on infinite.
    """
    series = sympy.expand(sympy.series(pieces(function, _T)[0].formula, _T, 0, order + 1).removeO())
    for term in sympy.Add.make_args(series):
        coefficient, power = term.as_coeff_exponent(_T)
        if coefficient.has(_T) or (power <= order and not (power.is_even and power >= 0)):
            return sympy.oo
    return series.coeff(_T, order) * math.factorial(order) * (-1) ** (order // 2)
