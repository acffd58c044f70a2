"""Theorem 1 at one scale: undo the family's smoothing of the penalty."""

import contextlib
import dataclasses
import itertools

import sympy

from priorwise.calculus import algebra
from priorwise.calculus.convergence import has_expectation, is_real_everywhere
from priorwise.calculus.deconvolution import deconvolve
from priorwise.calculus.expectation import expectation, off_the_line, on_the_line
from priorwise.calculus.families import GAUSSIAN, LAPLACE, UNIFORM, Family
from priorwise.calculus.finding import DIVERGES, Finding, Prior, Refusal
from priorwise.calculus.identity import constant_value
from priorwise.calculus.pieces import Piece, has_kinks, in_order, joined, pieces, without_idle_kinks
from priorwise.calculus.rationals import looks_rounded
from priorwise.calculus.roughness import at_lone_point, roughness
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.small_scale import small_scale
from priorwise.calculus.smoothing import heat, unsmooth
from priorwise.calculus.symbols import MU, SIGMA, THETA
from priorwise.calculus.waves import Wave, Waves, Y, centre, coefficients, decompose, terms

_NARROW = Refusal(
    "too-rough", "it has a bump or a step narrower than the posterior, which smoothing cannot make"
)
_POINT_MASS = Refusal("too-rough", "its inverse holds a Dirac mass, so it is not a function")
NOT_REAL = Refusal("too-rough", "it has no real value at some means")


def at_fixed_scale(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> Finding:
    """The penalty may mention `mu` only."""
    cross_entropy = penalty + family.entropy.xreplace({SIGMA: sigma})
    if family.is_point:
        return Prior(-cross_entropy.xreplace({MU: THETA}))
    line = on_the_line(cross_entropy, MU, family)
    if refusal := at_lone_point(line):
        return refusal
    line = without_idle_kinks(line, MU)
    inverse, rest = split_inverse(line, family, sigma)
    if refusal := obstacle(rest, family, sigma):
        return refusal
    residual = None
    if family == UNIFORM and has_kinks(rest, MU):
        inverse += _unboxed(pieces(rest, MU), sigma)
    elif rest != 0:
        try:
            inverse += _inverse_of_rest(rest, family, sigma)
        except Undecided:
            more, rest = split_inverse(sympy.expand_mul(rest), family, sigma)
            approximate, residual = deconvolve(rest, family, sigma)
            inverse += more + approximate
    log_prior = -off_the_line(inverse, MU, family).xreplace({MU: THETA})
    if residual is None and not has_expectation(log_prior, family, sigma):
        return DIVERGES
    return Prior(log_prior, residual=residual)


def split_inverse(
    function: sympy.Expr, family: Family, sigma: sympy.Expr
) -> tuple[sympy.Expr, sympy.Expr]:
    """(f, rest) with function = E[f(mu + N)] + rest: f inverts the exponential polynomials."""
    inverse, rest = [], []
    for size, term in terms(function, MU):
        try:
            origin = centre(term, MU)
            waves = decompose(term.xreplace({MU: Y + origin}))
            if family.is_gaussian and any(_slack(wave, sigma) <= 0 for wave in waves):
                raise Undecided("too narrow for the formula")
            if not family.is_gaussian and _diverges(term, family, sigma):
                raise Undecided("beyond the family's moments")
            value = sympy.Add(*(c * unsmooth(wave, family, sigma) for wave, c in waves.items()))
            inverse.append(size * value.xreplace({Y: MU - origin}))
        except Undecided:
            rest.append(size * term)
    return sympy.Add(*inverse), sympy.Add(*rest)


def obstacle(rest: sympy.Expr, family: Family, sigma: sympy.Expr) -> Refusal | None:
    """A reason why what `split_inverse` left over is the smoothing of no function."""
    if rest == 0:
        return None
    diverges = _diverges(rest, family, sigma)
    if diverges and not family.is_gaussian:
        return DIVERGES
    with contextlib.suppress(Undecided):
        unbounded = family.multiplicative or family.support[0].is_infinite
        if unbounded and not is_real_everywhere(rest.xreplace({MU: THETA}), GAUSSIAN):
            return NOT_REAL
    if family.is_gaussian:
        with contextlib.suppress(Undecided):
            inverse = _inverse_of_narrow(rest, sigma)
            return inverse if isinstance(inverse, Refusal) else None
    refusal = roughness(rest, family, sigma)
    return DIVERGES if refusal and diverges else refusal


def _diverges(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    try:
        candidate = off_the_line(function, MU, family).xreplace({MU: THETA})
        return not has_expectation(candidate, family, sigma)
    except Undecided:
        return False


def _slack(wave: Wave, sigma: sympy.Expr) -> int:
    """1, 0 or -1 as the wave's features are wider than the Gaussian, as wide, or narrower."""
    steepness = wave.edge.args[0].diff(Y) ** 2 if wave.edge != 1 else 0
    slack = algebra.factor(1 + 2 * (coefficients(wave.rate, 2)[2] - steepness) * sigma**2)
    if slack.is_number and looks_rounded(slack + wave.rate + steepness) and 0 < abs(slack) < 1e-9:
        raise NotImplementedError("rounding decides the verdict")
    return sign(slack)


def _inverse_of_narrow(rest: sympy.Expr, sigma: sympy.Expr) -> sympy.Expr | Refusal:
    """Features exactly as wide as the Gaussian come from kinks: undo all but a vanishing part."""
    waves: Waves = decompose(rest.xreplace({MU: Y}))
    narrow = sympy.Add(
        *(c * heat(w, sympy.S.Zero) for w, c in waves.items() if _slack(w, sigma) < 0)
    )
    if constant_value(narrow.xreplace({Y: MU})) is None:
        return dataclasses.replace(_NARROW, culprit=narrow.xreplace({Y: MU}))
    nearly = sympy.Add(*(c * heat(wave, SIGMA**2 - sigma**2) for wave, c in waves.items()))
    limit = small_scale(nearly.xreplace({Y: MU}))
    if limit.shape is None or limit.temperature != 0:
        return _POINT_MASS
    again, left_over = expectation(limit.shape.xreplace({MU: THETA}), GAUSSIAN, sigma, stable=False)
    if left_over != 0:
        raise Undecided("the candidate's expectation has no closed form")
    if (gap := constant_value(rest - again)) is None:
        return dataclasses.replace(_POINT_MASS, culprit=rest - again)
    return limit.shape + gap.value


def _inverse_of_rest(rest: sympy.Expr, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    if family.is_gaussian and not isinstance(found := _inverse_of_narrow(rest, sigma), Refusal):
        return found
    if family == LAPLACE:  # its inverse is a differential operator
        parts = pieces(rest, MU)
        _require_seamless(parts, orders=2)
        return joined(
            [
                p._replace(formula=p.formula - sigma**2 * _second_derivative(p.formula))
                for p in parts
            ],
            MU,
        )
    raise Undecided("no closed form")


def _second_derivative(formula: sympy.Expr) -> sympy.Expr:
    def tidy(derivative: sympy.Expr) -> sympy.Expr:
        hyperbolic = derivative.has(sympy.sinh, sympy.cosh)
        return algebra.simplify(derivative) if hyperbolic else algebra.factor(derivative)

    return sympy.Add(*(size * tidy(term.diff(MU, 2)) for size, term in terms(formula, MU)))


def _require_seamless(parts: list[Piece], orders: int) -> None:
    """`roughness` saw no jump at one choice of the symbolic constants. It must hold at all."""
    for left, right in itertools.pairwise(parts):
        for order in range(orders):
            jump = (right.formula - left.formula).diff(MU, order).xreplace({MU: right.low})
            if jump.free_symbols and algebra.simplify(jump) != 0:
                raise Undecided("smoothness depends on the constants")


def _unboxed(parts: list[Piece], sigma: sympy.Expr) -> sympy.Expr:
    """Solves f(mu + sigma) - f(mu - sigma) = 2 sigma r'(mu) from left to right.

    Each change in r echoes every 2 sigma. Unless the echoes cancel, f is an endless staircase.
    """
    _require_seamless(parts, orders=1)
    formula, rest = split_inverse(parts[0].formula, UNIFORM, sigma)
    changes = {b.low: (b.formula - a.formula).diff(MU) for a, b in itertools.pairwise(parts)}
    result, low = [], -sympy.oo
    while changes and rest == 0:
        point = in_order(changes)[0]
        if (change := sympy.expand(changes.pop(point))) == 0:
            continue
        if sign(parts[-1].low - point) < 0:
            break
        result.append(Piece(low, point + sigma, formula))
        low, formula = point + sigma, formula + 2 * sigma * change.xreplace({MU: MU - sigma})
        echo = point + 2 * sigma
        changes[echo] = changes.get(echo, 0) + change.xreplace({MU: MU - 2 * sigma})
    else:
        if rest == 0:
            return joined([*result, Piece(low, sympy.oo, formula)], MU)
    raise Undecided("its inverse, such as an endless staircase, has no formula")
