"""Theorem 1: at one scale, the log-prior is a deconvolution of the penalty.

For q the distribution of mu + N, and its entropy H, the penalty r is a KL exactly when

    r(mu) + H = -E[log_prior(mu + N)],    so    log_prior = -F^-1[F[r + H] / phi],

where F is the Fourier transform and phi the characteristic function of N. The inverse is linear
(Lemma 1), so each term is inverted separately. Exponential polynomials invert exactly. What is left
is refused if it is too rough, or else inverted by a rule of its family, or else numerically.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import sympy

from priorwise.calculus.analysis.expectation import (
    expectation,
    from_additive,
    has_expectation,
    is_real_everywhere,
    to_additive,
)
from priorwise.calculus.analysis.identity import constant_value
from priorwise.calculus.analysis.piecewise import (
    Piece,
    has_kinks,
    in_order,
    join_pieces,
    jump,
    pieces,
    without_removable_kinks,
)
from priorwise.calculus.analysis.probes import telling_points
from priorwise.calculus.analysis.quadrature import landmarks
from priorwise.calculus.analysis.signs import sign
from priorwise.calculus.analysis.singularities import singularity_within, vanishing_parts
from priorwise.calculus.analysis.small_scale import small_scale_limit
from priorwise.calculus.analysis.smoothing import (
    ExpMonomial,
    ExpPolynomial,
    Y,
    as_exp_polynomial,
    centre,
    coefficients_in_y,
    heat_flow,
    unsmooth,
)
from priorwise.calculus.families import GAUSSIAN, LAPLACE, UNIFORM, Family
from priorwise.calculus.formula import algebra
from priorwise.calculus.formula.algebra import looks_rounded, rational, terms
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import array_function, real_function
from priorwise.calculus.formula.symbols import MU, SIGMA, THETA, Z
from priorwise.calculus.theorems.findings import (
    DIVERGES,
    NO_REAL_VALUE,
    Finding,
    FoundPrior,
    Refusal,
)
from priorwise.calculus.theorems.smoothness import excess_growth, isolated_jump, roughness

_TOLERANCE = 1e-5  # on the relative residual of a numerical inverse
_NARROW = Refusal(
    "too-rough", "it has a bump or a step narrower than the posterior, which smoothing cannot make"
)
_POINT_MASS = Refusal("too-rough", "its inverse holds a Dirac mass, so it is not a function")
# Copies on each side, and their spacing in standard deviations of the noise.
_FILTERS = ((2, 1 / 2), (4, 1 / 2), (7, 1 / 2), (12, 1 / 2), (12, 1 / 4), (20, 1 / 5))


def at_fixed_scale(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> Finding:
    """The prior whose KL is the penalty at this `sigma`, or why there is none.

    The penalty's only variable is `mu`.
    """
    cross_entropy = penalty + family.entropy_at(sigma)
    if family.is_point:
        return FoundPrior(-cross_entropy.xreplace({MU: THETA}))
    line = to_additive(cross_entropy, MU, family)
    if refusal := isolated_jump(line):
        return refusal
    line = without_removable_kinks(line, MU)
    inverse, rest = invert_exactly(line, family, sigma)
    if refusal := obstacle_to_inversion(rest, family, sigma):
        return refusal
    residual = None
    if family == UNIFORM and has_kinks(rest, MU):
        inverse += _invert_uniform(pieces(rest, MU), sigma)
    elif rest != 0:
        try:
            inverse += _inverse_of_rest(rest, family, sigma)
        except Undecided:
            more, rest = invert_exactly(sympy.expand_mul(rest), family, sigma)
            approximate, residual = invert_numerically(rest, family, sigma)
            inverse += more + approximate
    log_prior = -from_additive(inverse, MU, family).xreplace({MU: THETA})
    if residual is None and not has_expectation(log_prior, family, sigma):
        return DIVERGES
    return FoundPrior(log_prior, residual=residual)


def invert_exactly(
    function: sympy.Expr, family: Family, sigma: sympy.Expr
) -> tuple[sympy.Expr, sympy.Expr]:
    """(f, rest) with function = E[f(mu + N)] + rest: f inverts the exponential polynomials."""
    inverse, rest = [], []
    for coefficient, term in terms(function, MU):
        try:
            origin = centre(term, MU)
            monomials = as_exp_polynomial(term.xreplace({MU: Y + origin}))
            if family.is_gaussian and any(_compare_width(m, sigma) <= 0 for m in monomials):
                raise Undecided("too narrow for the formula")
            if not family.is_gaussian and _diverges(term, family, sigma):
                raise Undecided("beyond the family's moments")
            value = sympy.Add(*(c * unsmooth(m, family, sigma) for m, c in monomials.items()))
            inverse.append(coefficient * value.xreplace({Y: MU - origin}))
        except Undecided:
            rest.append(coefficient * term)
    return sympy.Add(*inverse), sympy.Add(*rest)


def obstacle_to_inversion(rest: sympy.Expr, family: Family, sigma: sympy.Expr) -> Refusal | None:
    """A reason why what `invert_exactly` left over is the smoothing of no function, if any."""
    if rest == 0:
        return None
    diverges = _diverges(rest, family, sigma)
    if diverges and not family.is_gaussian:
        return DIVERGES
    with contextlib.suppress(Undecided):
        unbounded = family.multiplicative or family.support[0].is_infinite
        if unbounded and not is_real_everywhere(rest.xreplace({MU: THETA}), GAUSSIAN):
            return NO_REAL_VALUE
    if family.is_gaussian:
        with contextlib.suppress(Undecided):
            inverse = _inverse_of_narrow(rest, sigma)
            return inverse if isinstance(inverse, Refusal) else None
    refusal = roughness(rest, family, sigma)
    return DIVERGES if refusal and diverges else refusal


def _diverges(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """Whether the function of the additive variable is known to have no expectation."""
    try:
        of_theta = from_additive(function, MU, family).xreplace({MU: THETA})
        return not has_expectation(of_theta, family, sigma)
    except Undecided:
        return False


def _compare_width(monomial: ExpMonomial, sigma: sympy.Expr) -> int:
    """1, 0 or -1 as the monomial's features are wider than the Gaussian, as wide, or narrower."""
    steepness = monomial.edge.args[0].diff(Y) ** 2 if monomial.edge != 1 else 0
    margin = algebra.factor(1 + 2 * (coefficients_in_y(monomial.rate, 2)[2] - steepness) * sigma**2)
    rounded = margin.is_number and looks_rounded(margin + monomial.rate + steepness)
    if rounded and 0 < abs(margin) < 1e-9:
        raise NotImplementedError("rounding decides the verdict")
    return sign(margin)


def _inverse_of_narrow(rest: sympy.Expr, sigma: sympy.Expr) -> sympy.Expr | Refusal:
    """The Gaussian inverse of bumps and steps that are no wider than the noise.

    Narrower ones have none. Those exactly as wide come from kinks, so it undoes all of the
    smoothing but a part that then tends to 0.
    """
    monomials: ExpPolynomial = as_exp_polynomial(rest.xreplace({MU: Y}))
    narrower = {m: c for m, c in monomials.items() if _compare_width(m, sigma) < 0}
    narrow = sympy.Add(*(c * heat_flow(m, sympy.S.Zero) for m, c in narrower.items()))
    if constant_value(narrow.xreplace({Y: MU})) is None:
        return dataclasses.replace(_NARROW, faulty_part=narrow.xreplace({Y: MU}))
    nearly = sympy.Add(*(c * heat_flow(m, SIGMA**2 - sigma**2) for m, c in monomials.items()))
    limit = small_scale_limit(nearly.xreplace({Y: MU}))
    if limit.shape is None or limit.temperature != 0:
        return _POINT_MASS
    again, left_over = expectation(limit.shape.xreplace({MU: THETA}), GAUSSIAN, sigma, stable=False)
    if left_over != 0:
        raise Undecided("the candidate's expectation has no closed form")
    if (gap := constant_value(rest - again)) is None:
        return dataclasses.replace(_POINT_MASS, faulty_part=rest - again)
    return limit.shape + gap.value


def _inverse_of_rest(rest: sympy.Expr, family: Family, sigma: sympy.Expr) -> sympy.Expr:
    """A closed inverse by a rule that only the Gaussian or the Laplace family has."""
    if family.is_gaussian and not isinstance(found := _inverse_of_narrow(rest, sigma), Refusal):
        return found
    if family == LAPLACE:  # its inverse is the operator 1 - sigma**2 * d2/dmu2
        parts = pieces(rest, MU)
        _require_continuous(parts, orders=2)
        inverses = [
            part._replace(formula=part.formula - sigma**2 * _second_derivative(part.formula))
            for part in parts
        ]
        return join_pieces(inverses, MU)
    raise Undecided("no closed form")


def _second_derivative(formula: sympy.Expr) -> sympy.Expr:
    def simplified(derivative: sympy.Expr) -> sympy.Expr:
        hyperbolic = derivative.has(sympy.sinh, sympy.cosh)
        return algebra.simplify(derivative) if hyperbolic else algebra.factor(derivative)

    return sympy.Add(*(c * simplified(term.diff(MU, 2)) for c, term in terms(formula, MU)))


def _require_continuous(parts: list[Piece], orders: int) -> None:
    """Raises Undecided unless the pieces join smoothly at all values of the constants.

    `roughness` has seen no jump at one choice of them.
    """
    for left, right in itertools.pairwise(parts):
        for order in range(orders):
            gap = jump(left, right, MU, order)
            if gap.free_symbols and algebra.simplify(gap) != 0:
                raise Undecided("smoothness depends on the constants")


def _invert_uniform(parts: list[Piece], sigma: sympy.Expr) -> sympy.Expr:
    """The inverse for uniform noise: it solves f(mu + sigma) - f(mu - sigma) = 2 sigma r'(mu).

    From left to right, each change in r repeats every 2 sigma. Unless the repeats cancel, f is an
    endless staircase.
    """
    _require_continuous(parts, orders=1)
    formula, rest = invert_exactly(parts[0].formula, UNIFORM, sigma)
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
        repeat = point + 2 * sigma
        changes[repeat] = changes.get(repeat, 0) + change.xreplace({MU: MU - 2 * sigma})
    else:
        if rest == 0:
            return join_pieces([*result, Piece(low, sympy.oo, formula)], MU)
    raise Undecided("its inverse, such as an endless staircase, has no formula")


def invert_numerically(
    penalty: sympy.Expr, family: Family, sigma: sympy.Expr
) -> tuple[sympy.Expr, float]:
    """An f in mu with E[f(mu + N)] close to the penalty, and the relative residual.

    f is a weighted sum of shifted copies of the penalty, fitted by regularised least squares. So it
    is again a formula, holds on the whole line, and has the right tails.
    """
    if not _has_smooth_inverse(penalty, family, sigma):
        raise Undecided("its inverse has no closed form, and may not exist")
    import numpy as np

    value = array_function(penalty, MU)
    deviation = float(sigma * sympy.sqrt(family.variance))
    marks = np.array([0.0, *landmarks(penalty, MU)[:3]])[:, None]
    offsets = np.sinh(np.linspace(-4, 4, 81)) * max(1, float(sigma)) / 2
    fitted, held_out = (marks + offsets + 0.0123).ravel(), (marks + 1.07 * offsets - 0.031).ravel()
    telling = telling_points(penalty, False, 10 * _TOLERANCE)
    held_out = np.append(held_out, [float(point[MU]) for point in telling])
    for n, fraction in _FILTERS:
        spacing = rational(float(f"{deviation * fraction:.2g}"))
        steps = np.arange(-n, n + 1)
        shifts = steps * float(spacing)
        design = _smoothed_values(value, fitted[:, None] + shifts, family, sigma, 161)
        # The weights must undo the smoothing of every quadratic exactly.
        moments = np.vander(steps, 3, increasing=True).T
        wanted = [1, 0, -float(family.variance * sigma**2 / spacing**2)]
        start, free = np.linalg.lstsq(moments, wanted)[0], np.linalg.svd(moments)[2][3:].T
        if not np.isfinite(design).all():
            break
        error = value(fitted) - design @ start
        weights = start + free @ np.linalg.lstsq(design @ free, error, rcond=1e-9)[0]
        held_out_design = _smoothed_values(value, held_out[:, None] + shifts, family, sigma, 301)
        # Relative to what smoothing changes, so that doing nothing cannot pass.
        change = np.abs(held_out_design[:, n] - value(held_out))
        typical = np.quantile(change, 0.75)
        mismatch = np.abs(held_out_design @ weights - value(held_out))
        residual = float(np.max(mismatch / (change + typical)))
        if residual < _TOLERANCE:
            exact = {k: rational(w) for k, w in enumerate(weights.round(12), -n) if k}
            exact[0] = 1 - sum(exact.values())
            copies = (w * penalty.xreplace({MU: MU + k * spacing}) for k, w in exact.items())
            return sympy.Add(*copies), residual
    raise Undecided("numerical deconvolution left too large a residual")


def _has_smooth_inverse(penalty: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """Whether the penalty is smoother than the family. If not, a small residual is no proof."""
    if penalty.free_symbols != {MU} or has_kinks(penalty, MU) or family.log_density is None:
        return False
    if not family.variance.is_finite or (family.multiplicative and not family.is_gaussian):
        return False
    if family.is_gaussian and not (
        all(part.is_polynomial(MU) for part in vanishing_parts(penalty, MU))
        and all(call.args[-1].is_polynomial(MU) for call in penalty.atoms(sympy.Function))
        and excess_growth(penalty, family, sigma) < 0.99
    ):
        return False
    if family.analytic_width == 0 and family.invertible is not False:
        return False
    width = 1.01 * float(family.analytic_width * sigma) + 1e-9
    return singularity_within(penalty, MU, width) is None


def _smoothed_values(
    value: Callable[[Any], Any], points: Any, family: Family, sigma: sympy.Expr, nodes: int
) -> Any:
    """E[value(point + N)] at each point, by a fixed rule that is exponentially accurate here."""
    import numpy as np

    low, high = map(float, family.support)
    log_density = real_function(family.log_density, Z)
    if np.isfinite(low) and np.isfinite(high):
        unit, weights = np.polynomial.legendre.leggauss(nodes // 2)
        z = (low + high + (high - low) * unit) / 2
    else:
        u = np.linspace(-1, 1, nodes) * (4 if log_density(60.0) < -50 else 9)
        z, weights = 2 * np.sinh(u), np.cosh(u)
    weights = weights * np.exp([log_density(float(node)) for node in z])
    kept = weights > 1e-30
    return value(points[..., None] + float(sigma) * z[kept]) @ (weights[kept] / weights[kept].sum())
