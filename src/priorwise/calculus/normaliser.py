"""The logarithm of the integral of exp(log_prior)."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import sympy

from priorwise.calculus.blocks import as_radial, components, coordinates, in_coordinates
from priorwise.calculus.deadline import within
from priorwise.calculus.functions import is_complex, loggamma
from priorwise.calculus.growth import X
from priorwise.calculus.integrability import converges, is_integrable
from priorwise.calculus.joint_integral import joint_integral
from priorwise.calculus.numerics import real_function
from priorwise.calculus.printer import to_text
from priorwise.calculus.quadrature import integrate, landmarks
from priorwise.calculus.rationals import without_floats
from priorwise.calculus.signs import Undecided, assuming, sign
from priorwise.calculus.singularities import vanishing_parts
from priorwise.calculus.symbols import THETA, as_scalar, constants_of, indexed, indices, is_block
from priorwise.calculus.waves import linear_parts
from priorwise.errors import ObjectiveError

POSITIVE_THETA = sympy.Symbol("theta", positive=True)
_MOST_MODES = 6
_SECONDS = 20.0


class Normalisation(NamedTuple):
    proper: bool
    log_integral: sympy.Expr | None = None  # None also where it is finite but unknown
    exact: bool = True  # whether `proper` is proved


def log_normaliser(
    log_prior: sympy.Expr, positive: bool = False, dimension: int | None = None
) -> sympy.Expr | None:
    """log of the integral of exp(log_prior), or None if it is infinite.

    The integral runs over the `theta` at which `log_prior` is real, or only the positive ones.

    >>> log_normaliser(-abs(THETA))
    log(2)
    """
    log_prior = without_floats(sympy.S.One * log_prior)
    block = coordinates(log_prior, dimension) if is_block(log_prior) else []

    def work() -> Normalisation:
        with assuming(constants_of(log_prior)):
            return normalise_over(in_coordinates(log_prior, block), block, positive)

    try:
        found = within(_SECONDS, work)
    except Undecided as error:
        raise ObjectiveError(f"{to_text(log_prior)} cannot be normalised: {error}.") from None
    if found.proper and found.log_integral is None:
        raise ObjectiveError(f"The normaliser of {to_text(log_prior)} has no known value.")
    return found.log_integral


def normalise_over(
    log_prior: sympy.Expr, block: list[int], positive: bool, value: bool = True
) -> Normalisation:
    """For one weight or a block. Raises Undecided if it cannot tell whether it is proper.

    Without `value`, no time is spent on quadrature.
    """
    if not block:
        return _of_one_weight(log_prior, positive, value)
    if indices(log_prior) != block:  # flat along some weight
        return Normalisation(proper=False)
    constant, groups = components(log_prior)
    one = functools.cache(lambda part: _of_one_weight(part, positive, value))
    parts = [
        one(as_scalar(part, *own)) if len(own) == 1 else _of_block(part, own, positive)
        for own, part in groups.items()
    ]
    if improper := next((part for part in parts if not part.proper), None):
        return improper
    logs = [part.log_integral for part in parts]
    total = None if None in logs else constant + sympy.Add(*logs)
    return Normalisation(True, total, all(part.exact for part in parts))


def _of_one_weight(log_density: sympy.Expr, positive: bool, value: bool = True) -> Normalisation:
    x = POSITIVE_THETA if positive else THETA
    log_density, exact = log_density.xreplace({THETA: x}), True
    try:
        proper = is_integrable(log_density, x)
    except Undecided:
        if log_density.free_symbols != {x}:
            raise
        proper, exact = _seems_integrable(log_density, x), False
    return Normalisation(proper, log_integral(log_density, x) if proper and value else None, exact)


def _of_block(log_density: sympy.Expr, block: tuple[int, ...], positive: bool) -> Normalisation:
    if positive:
        raise Undecided("coupled priors on positive weights are not covered")
    weights = [indexed(THETA, index) for index in block]
    if (radial := as_radial(log_density, weights, POSITIVE_THETA)) is not None:
        half = sympy.Rational(len(block), 2)
        sphere = sympy.log(2) + half * sympy.log(sympy.pi) - loggamma(half)
        shell = radial + sphere + (len(block) - 1) * sympy.log(POSITIVE_THETA)
        return _of_one_weight(shell, positive=True)
    return Normalisation(*joint_integral(log_density, weights))


def log_integral(log_density: sympy.Expr, x: sympy.Symbol) -> sympy.Expr | None:
    """For an integrable density: a closed form, else a Float, else None if symbols remain."""
    constant, shape = sympy.expand_mul(log_density, deep=False).as_independent(x, as_Add=True)
    try:
        closed = _closed_form(shape, x)
    except Undecided:
        closed = None
    if closed is not None:
        return constant + closed
    return constant + sympy.Float(_by_quadrature(shape, x)) if shape.free_symbols == {x} else None


def _closed_form(shape: sympy.Expr, x: sympy.Symbol) -> sympy.Expr | None:
    """Gaussian, Gamma-function and Beta-function integrals."""
    if not x.is_positive and shape.is_polynomial(x) and sympy.degree(shape, x) == 2:
        a, b, c = sympy.Poly(-shape, x).all_coeffs()
        return sympy.log(sympy.pi / a) / 2 + sympy.expand(b**2 / (4 * a) - c)
    y = sympy.Dummy(positive=True)
    centres = [-n.subs(x, 0) / n.diff(x) for n in linear_parts(shape, x)]
    centre = centres[0] if centres and not x.is_positive else 0
    directions = (1,) if x.is_positive else (1, -1)
    sides = [sympy.expand(shape.xreplace({x: centre + s * y})) for s in directions]
    sides = [side for side in sides if not is_complex(side)]
    halves = [_half_line(side, y) for side in set(sides)]
    if None in halves or not halves:
        return None
    if len(halves) == 1:
        return sympy.log(len(sides)) + halves[0]
    return sympy.log(sympy.Add(*map(sympy.exp, halves)))


def _half_line(shape: sympy.Expr, y: sympy.Symbol) -> sympy.Expr | None:
    """y**(k - 1) times exp(-a*y**p) or (b + a*y**p)**-n."""
    constant, shape = shape.as_independent(y, as_Add=True)
    k = 1 + shape.coeff(sympy.log(y))
    if k.has(y):
        return None
    factor, rest = sympy.expand(shape - (k - 1) * sympy.log(y)).as_independent(y, as_Add=False)
    b, monomial = (rest.args[0] if rest.func is sympy.log else rest).as_independent(y, as_Add=True)
    a, p = monomial.as_coeff_exponent(y)
    if a.has(y) or p == 0 or sign(p) < 0:
        return None
    common = constant + loggamma(k / p) - sympy.log(p)
    if rest.func is not sympy.log:
        return common - k / p * sympy.log(-factor * a)
    if b == 0 or sign(a) < 0 or sign(b) < 0 or (factor.is_number and abs(factor) > 100):
        return None
    beta = loggamma(-factor - k / p) - loggamma(-factor)
    return common + beta + factor * sympy.log(b) + k / p * sympy.log(b / a)


def _by_quadrature(shape: sympy.Expr, x: sympy.Symbol) -> float:
    log_density = real_function(shape, x)
    marks = landmarks(shape, x)
    anchors = [*marks, *_modes(log_density, [0.0, *marks], x.is_positive)]
    # Next to an anchor rather than on it, where the density may be infinite.
    nearby = (log_density(a + d * (1 + abs(a))) for a in anchors for d in (1e-11, -1e-11))
    peak = max(value for value in nearby if math.isfinite(value))

    def density(point: float) -> float:
        value = log_density(point)
        return 0.0 if math.isnan(value) else math.exp(min(value - peak, 700))

    return peak + math.log(integrate(density, anchors, 0.0 if x.is_positive else -math.inf)[0])


def _modes(function: Callable[[float], float], centres: list[float], positive: bool) -> list[float]:
    """The highest local maxima on a geometric grid, sharpened by ternary search."""

    def height(point: float) -> float:
        value = function(point)
        return value if math.isfinite(value) else -math.inf

    steps = [s * 10 ** (k / 12) for k in range(-72, 97) for s in (1, -1)]
    grid = sorted({c + step for c in centres for step in steps if not positive or c + step > 0})
    heights = [height(point) for point in grid]
    peaks = [i for i in range(1, len(grid) - 1) if heights[i - 1] < heights[i] >= heights[i + 1]]
    modes = []
    for i in sorted(peaks, key=lambda i: -heights[i])[:_MOST_MODES]:
        low, high = grid[i - 1], grid[i + 1]
        for _ in range(60):
            a, b = (2 * low + high) / 3, (low + 2 * high) / 3
            low, high = (a, high) if height(a) < height(b) else (low, b)
        modes.append(next((c for c in centres if abs(c - low) < 1e-6), low))
    return modes or [grid[heights.index(max(heights))]]


def _seems_integrable(log_density: sympy.Expr, x: sympy.Symbol) -> bool:
    """Numerical evidence, accepted only where it is far from the edge."""
    value, sides = real_function(log_density, x), (1,) if x.is_positive else (1, -1)
    far = [[value(side * 10.0**k) for k in range(20, 41)] for side in sides]
    slopes = [[(b - a) / math.log(10) for a, b in itertools.pairwise(tail)] for tail in far]
    if any(all(slope > -0.9 for slope in tail) for tail in slopes):
        return False
    near = [value(side * (k + 0.37) / 50) for k in range(1000) for side in sides]
    if all(map(math.isfinite, near)) and not _may_have_pole(log_density, x):
        calm = not any(call.has(x) for call in log_density.atoms(sympy.sin, sympy.cos))
        if calm and all(slope < -1.1 for tail in slopes for slope in tail):
            return True
        if all(converges(log_density.subs(x, side * X)) for side in sides):
            return True
    raise Undecided("whether the prior has a finite integral is unknown")


def _may_have_pole(log_density: sympy.Expr, x: sympy.Symbol) -> bool:
    """Whether something under a logarithm or a fraction bar dips to zero, however briefly."""
    for part in vanishing_parts(log_density, x):
        if not part.is_positive:
            depth = real_function(-sympy.log(abs(part)), x)
            for dip in _modes(depth, [0.0, *landmarks(part, x)], x.is_positive):
                if not depth(dip) < depth(dip + 1e-3 * (1 + abs(dip))) + 3:
                    return True
    return False
