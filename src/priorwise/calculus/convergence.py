"""Whether E_q[f(theta)] is finite at every mean, and at one scale or at all of them."""

import sympy

from priorwise.calculus.blocks import as_radial
from priorwise.calculus.expectation import on_the_line
from priorwise.calculus.families import Family
from priorwise.calculus.growth import Asymptotics, X
from priorwise.calculus.integrability import approaches, converges, intervals
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.symbols import SIGMA, THETA, Z, indexed
from priorwise.calculus.waves import terms

_MOST_AXES = 4


def is_real_everywhere(function: sympy.Expr, family: Family) -> bool:
    """Whether the function of theta has a value wherever the family can put mass."""
    function = on_the_line(function, THETA, family)
    if function.has(sympy.tan, sympy.gamma):  # real wherever they are finite
        parts = terms(function, THETA)
        function = sympy.Add(*(c * term for c, term in parts if not _has_poles_without_end(term)))
    return all(real for _, _, real in intervals(function, THETA))


def has_expectation(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """Raises Undecided if it cannot tell. A `sigma` that is SIGMA stands for every scale."""
    if family.is_point:
        return True
    function = on_the_line(function, THETA, family)
    if function.is_polynomial(THETA) and family.moment:
        return not family.moment(int(max(0, sympy.degree(function, THETA)))).is_infinite
    try:
        return _is_finite(function, family, sigma)
    except Undecided:  # a bound on every term will do, even where their leading parts cancel
        parts = [term for _, term in terms(sympy.expand_mul(function), THETA)]
        poles = [term for term in parts if term.has(sympy.tan, sympy.gamma)]
        if len(poles) == 1 and _has_poles_without_end(poles[0]):
            return False
        if len(parts) > 1 and all(_is_finite(term, family, sigma) for term in parts):
            return True
        raise


def _has_poles_without_end(term: sympy.Expr) -> bool:
    return term.func in (sympy.tan, sympy.gamma) and bool(term.args[0].diff(THETA).is_number)


def sections(
    function: sympy.Expr, block: tuple[int, ...], family: Family, sigma: sympy.Expr
) -> set[sympy.Expr]:
    """Formulas in theta whose expectations are finite if that of a function of the block is.

    They are the function along lines in general position, by Fubini's theorem. Only a Gaussian's
    tails are alike in all directions, so the other families get lines along the axes.
    """
    weights = [indexed(THETA, index) for index in block]
    if len(block) == 1:
        return {function.xreplace({weights[0]: THETA})}
    if function.is_polynomial(*weights) and family.is_gaussian:
        return set()
    radius = sympy.Dummy(positive=True)
    if not family.multiplicative and (radial := as_radial(function, weights, radius)) is not None:
        return {radial_section(radial, radius, len(block))}
    held = {weight: sympy.Rational(3 + 2 * k, 7 + 4 * k) for k, weight in enumerate(weights)}
    lines = [held | {weight: THETA} for weight in weights[:_MOST_AXES]]
    if family.is_gaussian and not family.multiplicative and sigma == SIGMA:
        for side in (1, -1):
            slopes = [side**k * sympy.Rational(5 + k, 5) for k in range(len(weights))]
            lines.append({w: held[w] + s * THETA for w, s in zip(weights, slopes, strict=True)})
    return {function.xreplace(line) for line in lines}


def radial_section(function: sympy.Expr, norm: sympy.Symbol, size: int) -> sympy.Expr:
    """For a function of the norm of `size` weights, whose pole at 0 a shell's area weakens."""
    if function.xreplace({norm: sympy.S.Zero}).has(sympy.zoo):
        function *= sympy.Min(norm, 1) ** (size - 1)
    return function.xreplace({norm: abs(THETA)})


def _is_finite(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    if not all(_tail_is_finite(function, family, sigma, side) for side in (1, -1)):
        return False
    for low, high, real in intervals(function, THETA):
        for path, log_speed in approaches(low, high):
            if real and log_speed != 0:
                rate, power = _size(function.xreplace({THETA: path}))
                if not converges(rate + power * sympy.log(X) + log_speed):
                    return False
    return True


def _size(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    asymptotics = Asymptotics()
    lead = asymptotics.leading(asymptotics.smooth(expression))
    return (lead.rate, lead.powers[0]) if lead.size != 0 else (-X, sympy.S.Zero)


def _tail_is_finite(function: sympy.Expr, family: Family, sigma: sympy.Expr, side: int) -> bool:
    if not family.multiplicative and family.support[side > 0].is_finite:
        return True
    rate, power = _size(function.xreplace({THETA: side * X}))
    if rate != 0 and sign(Asymptotics().leading(rate).size, prefer=-1) < 0:
        return True
    if family.log_density is None:
        order = 0 if power <= 0 else int(power) + 1
        if rate == 0 and family.moment and not family.moment(order).is_infinite:
            return True
        raise Undecided("the family's tails are unknown")
    if family.multiplicative and not family.is_gaussian:  # Gamma, whose noise is log(Z)
        if sigma == SIGMA:  # large scales make both of its tails as heavy as one likes
            return rate == 0 or (side > 0 and _slower_than_exponential(rate))
        noise = (family.log_density + sympy.log(Z)).xreplace({SIGMA: sigma})
        if side > 0 and not _slower_than_exponential(rate):
            return False  # at some mean
        return converges(rate + sympy.expand_log(noise.xreplace({Z: sympy.exp(side * X)})))
    # Every scale is covered by one that grows without bound, but more slowly than any power.
    stretch = sympy.log(X) if sigma == SIGMA else sigma
    log_size = rate.xreplace({X: stretch * X}) + power * sympy.log(X)
    return converges(log_size + family.log_density.xreplace({Z: side * X}))


def _slower_than_exponential(rate: sympy.Expr) -> bool:
    asymptotics = Asymptotics()
    return rate == 0 or asymptotics.compare(asymptotics.leading(rate * sympy.exp(-X))) < 0
