"""Whether E_q[f(theta)] is finite at every mean, and at one scale or at all of them."""

import sympy

from priorwise.calculus.expectation import on_the_line
from priorwise.calculus.families import Family
from priorwise.calculus.growth import Asymptotics, X
from priorwise.calculus.integrability import approaches, converges, intervals
from priorwise.calculus.signs import Undecided, sign
from priorwise.calculus.symbols import SIGMA, THETA, Z
from priorwise.calculus.waves import terms


def is_real_everywhere(function: sympy.Expr, family: Family) -> bool:
    """Whether the function of theta has a value wherever the family can put mass."""
    function = on_the_line(function, THETA, family)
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
        if len(parts) > 1 and all(_is_finite(term, family, sigma) for term in parts):
            return True
        raise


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
