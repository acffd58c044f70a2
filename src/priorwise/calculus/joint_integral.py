"""Whether exp(f) has a finite integral, for an f that couples several weights."""

import random

import sympy

from priorwise.calculus import algebra
from priorwise.calculus.growth import X
from priorwise.calculus.integrability import is_integrable
from priorwise.calculus.numerics import real_function
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.symbols import THETA
from priorwise.calculus.waves import terms

_BOUNDED = (sympy.sin, sympy.cos, sympy.tanh, sympy.erf, sympy.atan, sympy.sign)
_Answer = tuple[bool, sympy.Expr | None, bool]  # finite?, the integral's logarithm, proved?


def joint_integral(log_density: sympy.Expr, weights: list[sympy.Symbol]) -> _Answer:
    parts = [c * term for c, term in terms(log_density, *weights) if not _is_bounded(term, weights)]
    core = sympy.Add(*parts)  # bounded terms change the integral, but not whether it is finite
    if not all(core.has(weight) for weight in weights):
        return False, None, True
    if core.is_polynomial(*weights):
        polynomial = sympy.Poly(core, *weights)
        if polynomial.total_degree() <= 2:
            value = _gaussian(log_density if log_density.is_polynomial(*weights) else core, weights)
            return value is not None, value if log_density.is_polynomial(*weights) else None, True
        if _is_dominated(polynomial):
            return True, None, True
    if sympy.expand(core.xreplace({w: w + X for w in weights}) - core) == 0:
        return False, None, True
    if _has_integrable_bound(parts, weights):
        return True, None, True
    if core.is_polynomial(*weights) and core.free_symbols == set(weights):
        return _by_top_degree(polynomial)
    raise Undecided("whether the coupled prior has a finite integral is unknown")


def _is_bounded(term: sympy.Expr, weights: list[sympy.Symbol]) -> bool:
    if term.is_Mul:
        return all(_is_bounded(factor, weights) for factor in term.args)
    if term.is_Pow and term.exp.is_positive and term.exp.is_number:
        return _is_bounded(term.base, weights)
    decays = term.func is sympy.exp and term.args[0].is_nonpositive
    return bool(decays) or term.func in _BOUNDED or not term.has(*weights)


def _gaussian(quadratic: sympy.Expr, weights: list[sympy.Symbol]) -> sympy.Expr | None:
    """Integrates the weights out one by one. A positive definite form has positive pivots."""
    total, quadratic = sympy.S.Zero, sympy.expand(quadratic)
    for weight in weights:
        rest, own = quadratic.as_independent(weight, as_Add=True)
        a, b = algebra.cancel(-own.coeff(weight, 2)), own.coeff(weight, 1)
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
        or (not any(power % 2 for power in powers) and sign(size, prefer=-1) < 0)
        for powers, size in monomials.items()
    )


def _has_integrable_bound(parts: list[sympy.Expr], weights: list[sympy.Symbol]) -> bool:
    """Whether the terms in one weight are proper alone, and the others only lower the density."""
    own = dict.fromkeys(weights, sympy.S.Zero)
    for part in parts:
        present = part.free_symbols & own.keys()
        size, shape = part.as_independent(*weights, as_Add=False)
        if len(present) == 1:
            own[present.pop()] += part
        elif not (shape.is_nonnegative and sign(size, prefer=-1) < 0):
            return False
    return all(is_integrable(part.xreplace({w: THETA}), THETA) for w, part in own.items())


def _by_top_degree(polynomial: sympy.Poly) -> _Answer:
    """Climbs the highest-degree part over the unit sphere, looking for a way out."""
    degree, weights = polynomial.total_degree(), polynomial.gens
    top = {m: c for m, c in polynomial.terms() if sum(m) == degree}
    form = real_function(sympy.Poly.from_dict(top, *weights).as_expr(), *weights)
    size, draw = float(max(map(abs, top.values()))), random.Random(0)

    def height(point: list[float]) -> float:
        return form(*point) / size / sum(x * x for x in point) ** (degree / 2)

    starts = sorted(([draw.gauss(0, 1) for _ in weights] for _ in range(400)), key=height)
    highest = -1.0
    for point in starts[-8:]:
        for step in range(400):
            point = max(point, [x + draw.gauss(0, 0.97**step) for x in point], key=height)
        highest = max(highest, height(point))
    if abs(highest) < 1e-5:
        raise Undecided("the prior's leading terms vanish along some direction")
    return highest < 0, None, highest > 0
