"""Whether exp(f) has a finite integral, for an f that couples several weights."""

import random

import sympy

from priorwise.calculus import algebra
from priorwise.calculus.growth import X
from priorwise.calculus.integrability import is_bounded, is_integrable, singular_points
from priorwise.calculus.numerics import real_function
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.symbols import THETA
from priorwise.calculus.waves import terms

_Answer = tuple[bool, sympy.Expr | None, bool]  # finite?, the integral's logarithm, proved?


def joint_integral(log_density: sympy.Expr, weights: list[sympy.Symbol]) -> _Answer:
    parts = [c * term for c, term in terms(log_density, *weights) if not is_bounded(term, weights)]
    core = sympy.Add(*parts)  # bounded terms change the integral, but not whether it is finite
    if not _span(_forms(core, weights), weights):  # it is flat along some direction
        return False, None, True
    if core.is_polynomial(*weights):
        polynomial = sympy.Poly(core, *weights)
        if polynomial.total_degree() <= 2:
            value = _gaussian(log_density if log_density.is_polynomial(*weights) else core, weights)
            return value is not None, value if log_density.is_polynomial(*weights) else None, True
        if _is_dominated(polynomial):
            return True, None, True
    for moved in ({w: w + X for w in weights}, {w: w * X for w in weights}):
        if sympy.expand(sympy.factor_terms(core.xreplace(moved)) - sympy.factor_terms(core)) == 0:
            return False, None, True
    if _has_integrable_bound(parts, weights):
        return True, None, True
    if core.is_polynomial(*weights) and core.free_symbols == set(weights):
        return _by_top_degree(polynomial)
    raise Undecided("whether the coupled prior has a finite integral is unknown")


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


def _is_linear(node: sympy.Expr, weights: list[sympy.Symbol]) -> bool:
    own = node.free_symbols.intersection(weights)
    plain = own and node.is_polynomial(*own)
    return bool(plain) and not any(node.diff(weight).has(*own) for weight in own)


def _forms(node: sympy.Basic, weights: list[sympy.Symbol]) -> set[sympy.Expr]:
    """The linear forms through which alone it depends on the weights."""
    if isinstance(node, sympy.Expr) and _is_linear(node, weights):
        return {node}
    return set().union(*(_forms(argument, weights) for argument in node.args))


def _span(forms: set[sympy.Expr], weights: list[sympy.Symbol]) -> bool:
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
        size, rest = shape.as_independent(*weights, as_Add=False)
        parts = (rest,) if size != 1 and sign(size) > 0 else ()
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
        own = part.free_symbols.intersection(weights)
        through = own if len(own) == 1 else _forms(part, weights)
        (ridges.setdefault(through.pop(), []) if len(through) == 1 else others).append(part)
    for form, along in ridges.items():
        line = sympy.Add(*along).xreplace({form: THETA})
        # There may be more ridges than weights, so each must be bounded as well.
        bounded = form in weights or not (line.has(*weights) or singular_points(line, THETA))
        if bounded and is_integrable(line, THETA):
            forms.add(form)
        else:
            others += along
    for part in others:
        size, shape = part.as_independent(*weights, as_Add=False)
        if not (shape.is_nonnegative and sign(size, prefer=-1) < 0):
            return False
        forms |= _confined(shape, weights)
    return _span(forms, weights)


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
