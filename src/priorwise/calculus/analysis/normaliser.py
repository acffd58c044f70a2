"""Whether a prior is proper, and the logarithm of its normaliser Z = integral of exp(log_prior).

Over one weight, `integrability.py` decides whether Z is finite, and Z is a closed form or a
quadrature. A block splits into independent factors. A factor that depends only on the norm is again
an integral over one variable, and any other is tried against a few sufficient conditions.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.asymptotics import X
from priorwise.calculus.analysis.integrability import (
    converges,
    is_bounded,
    is_integrable,
    singular_points,
)
from priorwise.calculus.analysis.probes import LEAST_SHARE, telling_points
from priorwise.calculus.analysis.quadrature import integrate, landmarks
from priorwise.calculus.analysis.signs import assuming, sign
from priorwise.calculus.analysis.singularities import vanishing_parts
from priorwise.calculus.formula import algebra, blocks
from priorwise.calculus.formula.algebra import linear_parts, terms, without_floats
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.evaluation import real_function
from priorwise.calculus.formula.grammar import is_complex, loggamma
from priorwise.calculus.formula.printer import to_text
from priorwise.calculus.formula.symbols import (
    MU,
    THETA,
    as_scalar,
    constants_of,
    indices,
    is_block,
    vector,
)
from priorwise.errors import ObjectiveError

_POSITIVE_THETA = sympy.Symbol("theta", positive=True)
_MOST_MODES = 6
_SECONDS = 20.0


class Normalisation(NamedTuple):
    """Whether exp(log_prior) has a finite integral, and that integral's logarithm."""

    proper: bool
    log_integral: sympy.Expr | None = None  # None also where it is finite but unknown
    exact: bool = True  # whether `proper` is proved


def log_normaliser(
    log_prior: sympy.Expr, positive: bool = False, dimension: int | None = None
) -> sympy.Expr | None:
    """The logarithm of the integral of exp(log_prior), or None if that is infinite.

    The integral runs over the `theta` at which `log_prior` is real, or only the positive ones.

    >>> log_normaliser(-abs(THETA))
    log(2)
    """
    log_prior = without_floats(sympy.S.One * log_prior)
    block = blocks.coordinates(log_prior, dimension) if is_block(log_prior) else []

    def work() -> Normalisation:
        with assuming(constants_of(log_prior)):
            return normalise_over(blocks.in_coordinates(log_prior, block), block, positive)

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
    """Integrates exp(log_prior) over one weight, or over a block in coordinates.

    It raises Undecided if it cannot tell whether the prior is proper. Without `value`, no time is
    spent on quadrature.
    """
    if not block:
        return _of_one_weight(log_prior, positive, value)
    if indices(log_prior) != block:  # flat along some weight
        return Normalisation(proper=False)
    constant, groups = blocks.components(log_prior)
    of_one_weight = functools.cache(lambda part: _of_one_weight(part, positive, value))
    parts = [
        of_one_weight(as_scalar(part, *group))
        if len(group) == 1
        else _of_block(part, group, positive)
        for group, part in groups.items()
    ]
    if improper := next((part for part in parts if not part.proper), None):
        return improper
    logs = [part.log_integral for part in parts]
    total = None if None in logs else constant + sympy.Add(*logs)
    return Normalisation(True, total, all(part.exact for part in parts))


def _of_one_weight(log_density: sympy.Expr, positive: bool, value: bool = True) -> Normalisation:
    x = _POSITIVE_THETA if positive else THETA
    log_density, exact = log_density.xreplace({THETA: x}), True
    try:
        proper = is_integrable(log_density, x)
    except Undecided:
        if log_density.free_symbols != {x}:
            raise
        proper, exact = _seems_integrable(log_density, x), False
    return Normalisation(proper, log_integral(log_density, x) if proper and value else None, exact)


def _of_block(log_density: sympy.Expr, block: tuple[int, ...], positive: bool) -> Normalisation:
    """For one factor that couples several weights: in polar coordinates, if it is radial."""
    if positive:
        raise Undecided("coupled priors on positive weights are not covered")
    weights = vector(THETA, block)
    if (radial := blocks.as_radial(log_density, weights, _POSITIVE_THETA)) is not None:
        half = sympy.Rational(len(block), 2)
        sphere = sympy.log(2) + half * sympy.log(sympy.pi) - loggamma(half)
        shell = radial + sphere + (len(block) - 1) * sympy.log(_POSITIVE_THETA)
        return _of_one_weight(shell, positive=True)
    return _of_coupled_weights(log_density, weights)


def log_integral(log_density: sympy.Expr, x: sympy.Symbol) -> sympy.Expr | None:
    """The log-integral of an integrable density: a closed form, a Float, or None if symbolic."""
    constant, shape = sympy.expand_mul(log_density, deep=False).as_independent(x, as_Add=True)
    try:
        closed = _closed_form(shape, x)
    except Undecided:
        closed = None
    if closed is not None:
        return constant + closed
    if shape.free_symbols != {x}:
        return None
    return constant + sympy.Float(_log_integral_by_quadrature(shape, x))


def _closed_form(shape: sympy.Expr, x: sympy.Symbol) -> sympy.Expr | None:
    """The log-integral, if it is a Gaussian, Gamma-function or Beta-function integral."""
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
    """The log-integral over y > 0 of y**(k - 1) times exp(-a*y**p) or (b + a*y**p)**-n."""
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


def _log_integral_by_quadrature(shape: sympy.Expr, x: sympy.Symbol) -> float:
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
    """Whether the integral is finite by numerical evidence, if that is far from borderline."""
    # The tails are judged from 1e20 to 1e40, so every part must have shown itself well before.
    telling = telling_points(log_density.xreplace({x: MU}), bool(x.is_positive), LEAST_SHARE)
    if any(abs(point[MU]) > 1e12 for point in telling):
        raise Undecided("part of the prior acts only very far out")
    value, sides = real_function(log_density, x), (1,) if x.is_positive else (1, -1)
    far = [[value(side * 10.0**k) for k in range(20, 41)] for side in sides]
    slopes = [[(b - a) / math.log(10) for a, b in itertools.pairwise(tail)] for tail in far]
    if any(all(slope > -0.9 for slope in tail) for tail in slopes):
        return False
    near = [value(side * (k + 0.37) / 50) for k in range(1000) for side in sides]
    if all(map(math.isfinite, near)) and not _may_have_pole(log_density, x):
        steady = not any(call.has(x) for call in log_density.atoms(sympy.sin, sympy.cos))
        if steady and all(slope < -1.1 for tail in slopes for slope in tail):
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


def _of_coupled_weights(log_density: sympy.Expr, weights: list[sympy.Symbol]) -> Normalisation:
    """Whether exp(log_density) has a finite integral over several weights that it couples."""
    parts = [c * term for c, term in terms(log_density, *weights) if not is_bounded(term, weights)]
    core = sympy.Add(*parts)  # bounded terms change the integral, but not whether it is finite
    if not _have_full_rank(_linear_forms(core, weights), weights):
        return Normalisation(proper=False)  # it is flat along some direction
    if core.is_polynomial(*weights):
        polynomial = sympy.Poly(core, *weights)
        if polynomial.total_degree() <= 2:
            if not log_density.is_polynomial(*weights):
                return Normalisation(proper=_gaussian_integral(core, weights) is not None)
            value = _gaussian_integral(log_density, weights)
            return Normalisation(value is not None, value)
        if _is_dominated(polynomial):
            return Normalisation(proper=True)
    # What a shift or a scaling of all the weights leaves unchanged has an infinite integral.
    for moved in ({w: w + X for w in weights}, {w: w * X for w in weights}):
        if sympy.expand(sympy.factor_terms(core.xreplace(moved)) - sympy.factor_terms(core)) == 0:
            return Normalisation(proper=False)
    if _has_integrable_bound(parts, weights):
        return Normalisation(proper=True)
    if core.is_polynomial(*weights) and core.free_symbols == set(weights):
        return _by_top_degree(polynomial)
    raise Undecided("whether the coupled prior has a finite integral is unknown")


def _gaussian_integral(quadratic: sympy.Expr, weights: list[sympy.Symbol]) -> sympy.Expr | None:
    """The log-integral of exp(quadratic), or None if it is infinite.

    The weights are integrated out one by one. A positive definite form has positive pivots.
    """
    total, quadratic = sympy.S.Zero, sympy.expand(quadratic)
    for weight in weights:
        rest, with_weight = quadratic.as_independent(weight, as_Add=True)
        a, b = algebra.cancel(-with_weight.coeff(weight, 2)), with_weight.coeff(weight, 1)
        if sign(a) <= 0:
            return None
        total += sympy.log(sympy.pi / a) / 2
        quadratic = rest + sympy.expand(b**2 / (4 * a))
    return total + quadratic


def _is_dominated(polynomial: sympy.Poly) -> bool:
    """Whether pure even powers outgrow every term that can be positive, by Young's inequality."""
    monomials = dict(polynomial.terms())
    degrees = []
    for axis in range(len(polynomial.gens)):
        pure = max((m for m in monomials if m[axis] == sum(m) > 0), default=None)
        if pure is None or sum(pure) % 2 or sign(monomials[pure], prefer=-1) >= 0:
            return False
        degrees.append(sum(pure))
    return all(
        sum(map(sympy.Rational, powers, degrees)) < 1
        or (not any(power % 2 for power in powers) and sign(coefficient, prefer=-1) < 0)
        for powers, coefficient in monomials.items()
    )


def _is_linear(node: sympy.Expr, weights: list[sympy.Symbol]) -> bool:
    present = node.free_symbols.intersection(weights)
    if not (present and node.is_polynomial(*present)):
        return False
    return not any(node.diff(weight).has(*present) for weight in present)


def _linear_forms(node: sympy.Basic, weights: list[sympy.Symbol]) -> set[sympy.Expr]:
    """The linear forms through which alone the node depends on the weights."""
    if isinstance(node, sympy.Expr) and _is_linear(node, weights):
        return {node}
    return set().union(*(_linear_forms(argument, weights) for argument in node.args))


def _have_full_rank(forms: set[sympy.Expr], weights: list[sympy.Symbol]) -> bool:
    """Whether no direction leaves all of these linear forms unchanged."""
    slopes = sympy.linear_eq_to_matrix([sympy.expand(form) for form in forms], weights)[0]
    return bool(forms) and slopes.to_DM().rank() == len(weights)


def _confined(shape: sympy.Expr, weights: list[sympy.Symbol]) -> set[sympy.Expr]:
    """Linear forms for each of which the shape, which is never negative, outgrows some power."""
    if shape.func is sympy.Abs or (shape.is_Pow and shape.exp.is_positive):
        if _is_linear(shape.args[0], weights):
            return {shape.args[0]}
        parts = shape.args[:1]
    elif shape.is_Mul:
        coefficient, rest = shape.as_independent(*weights, as_Add=False)
        parts = (rest,) if coefficient != 1 and sign(coefficient) > 0 else ()
    else:
        parts = shape.args if shape.is_Add or shape.func is sympy.Max else ()
    if not all(part.is_nonnegative for part in parts):
        return set()
    return set().union(*(_confined(part, weights) for part in parts))


def _has_integrable_bound(parts: list[sympy.Expr], weights: list[sympy.Symbol]) -> bool:
    """Whether some terms confine the weights in every direction, and the rest only help."""
    ridges: dict[sympy.Expr, list[sympy.Expr]] = {weight: [] for weight in weights}
    others: list[sympy.Expr] = []
    forms = set()
    for part in parts:
        present = part.free_symbols.intersection(weights)
        through = present if len(present) == 1 else _linear_forms(part, weights)
        if len(through) == 1:
            ridges.setdefault(through.pop(), []).append(part)
        else:
            others.append(part)
    for form, along in ridges.items():
        line = sympy.Add(*along).xreplace({form: THETA})
        # There may be more ridges than weights, so each must be bounded as well.
        bounded = form in weights or not (line.has(*weights) or singular_points(line, THETA))
        if bounded and is_integrable(line, THETA):
            forms.add(form)
        else:
            others += along
    for part in others:
        coefficient, shape = part.as_independent(*weights, as_Add=False)
        if not (shape.is_nonnegative and sign(coefficient, prefer=-1) < 0):
            return False
        forms |= _confined(shape, weights)
    return _have_full_rank(forms, weights)


def _by_top_degree(polynomial: sympy.Poly) -> Normalisation:
    """Decides by the sign of the highest-degree part's maximum on the unit sphere.

    The maximum comes from a random search, so only a positive one is a proof.
    """
    degree, weights = polynomial.total_degree(), polynomial.gens
    top = {m: c for m, c in polynomial.terms() if sum(m) == degree}
    form = real_function(sympy.Poly.from_dict(top, *weights).as_expr(), *weights)
    scale, draw = float(max(map(abs, top.values()))), random.Random(0)

    def height(point: list[float]) -> float:
        return form(*point) / scale / sum(x * x for x in point) ** (degree / 2)

    starts = sorted(([draw.gauss(0, 1) for _ in weights] for _ in range(400)), key=height)
    highest = -1.0
    for point in starts[-8:]:
        for step in range(400):
            point = max(point, [x + draw.gauss(0, 0.97**step) for x in point], key=height)
        highest = max(highest, height(point))
    if abs(highest) < 1e-5:
        raise Undecided("the prior's leading terms vanish along some direction")
    return Normalisation(proper=highest < 0, exact=highest > 0)
