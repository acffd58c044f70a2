"""The expectation E_q[f(theta)]: whether it is finite, and its closed form.

`expectation` and `block_expectation` split f into terms and apply `smoothing.py` to each. The terms
with no closed form are handed back, for quadrature. They assume that the expectation is finite,
which `has_expectation` decides from the tails and the poles of f.

These terms have closed forms:

- polynomials, in every family that has the moments;
- polynomials times sines, in the Gaussian, Laplace, logistic, uniform and odd Student-t families;
- polynomials times exponentials, in the Gaussian and uniform families, in the Gumbel if they decay
  to the right, and in the Laplace and logistic at a small fixed scale;
- those times Gaussian bumps, polynomials times `erf`, and any of these terms in one linear form of
  several weights, in the Gaussian family;
- piecewise polynomials, in the Gaussian, Laplace and uniform families, and in the logistic if the
  pieces are linear;
- powers of `theta` and its logarithm, in the log-normal family, and whole ones in the Gamma.
"""

import itertools
from collections.abc import Callable

import sympy

from priorwise.calculus.analysis.asymptotics import Asymptotics, X
from priorwise.calculus.analysis.integrability import converges, intervals, paths_to_ends
from priorwise.calculus.analysis.piecewise import has_kinks, pieces
from priorwise.calculus.analysis.signs import sign
from priorwise.calculus.analysis.smoothing import STEP, Y, as_exp_polynomial, centre, smooth
from priorwise.calculus.families import Family
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.algebra import terms
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.grammar import is_writable
from priorwise.calculus.formula.symbols import (
    DETERMINANT,
    MU,
    SIGMA,
    THETA,
    Z,
    at_coordinate,
    covariance,
    indexed,
    indices,
    vector,
)

_LOG_WEIGHT = sympy.Dummy("w", real=True)
_MOST_AXES = 4


def to_additive(expression: sympy.Expr, x: sympy.Symbol, family: Family) -> sympy.Expr:
    """The expression in the variable to which the noise is added, which is again called x.

    That is x itself in a location family, and log(x) in a multiplicative one.
    """
    if not family.multiplicative:
        return expression
    return sympy.expand_log(expression.xreplace({x: sympy.exp(x)}))


def from_additive(expression: sympy.Expr, x: sympy.Symbol, family: Family) -> sympy.Expr:
    """The inverse of `to_additive`."""
    if not family.multiplicative:
        return expression

    def split(argument: sympy.Expr) -> sympy.Expr:
        argument = sympy.expand_mul(argument)
        power = argument.coeff(_LOG_WEIGHT)
        if power.has(_LOG_WEIGHT):
            return sympy.exp(argument)
        return x**power * sympy.exp(sympy.expand_mul(argument - power * _LOG_WEIGHT))

    in_logs = expression.xreplace({x: _LOG_WEIGHT}).replace(sympy.exp, split)
    return in_logs.xreplace({_LOG_WEIGHT: sympy.log(x)})


def expectation(
    function: sympy.Expr, family: Family, sigma: sympy.Expr, stable: bool = True
) -> tuple[sympy.Expr, sympy.Expr]:
    """(closed, rest) with E[function] = closed + E[rest]. The expectation must be finite.

    With `stable`, closed forms that overflow in floating point are left in `rest`.
    """
    if family.is_point:
        return function.xreplace({THETA: MU}), sympy.S.Zero
    closed, rest = [], []
    for coefficient, term in terms(function, THETA):
        try:
            value = _term_expectation(to_additive(term, THETA, family), family, sigma, stable)
            closed.append(coefficient * from_additive(value, MU, family))
        except Undecided:
            rest.append(coefficient * term)
    return sympy.Add(*closed), sympy.Add(*rest)


def _term_expectation(
    term: sympy.Expr, family: Family, sigma: sympy.Expr, stable: bool
) -> sympy.Expr:
    """The expectation of one term, in the additive variable.

    A function with kinks is the mean of its outer pieces, plus a signed half-jump at each kink.
    """
    if not term.has(THETA):
        return term
    if not has_kinks(term, THETA):
        parts = [(term, centre(term, THETA), sympy.S.One)]
    else:
        cut = pieces(term, THETA)
        parts = [((cut[0].formula + cut[-1].formula) / 2, centre(term, THETA), sympy.S.One)]
        parts += [((b.formula - a.formula) / 2, b.low, STEP) for a, b in itertools.pairwise(cut)]
    total = []
    for formula, origin, edge in parts:
        monomials = as_exp_polynomial(formula.xreplace({THETA: Y + origin}))
        for monomial, coefficient in monomials.items():
            if edge != 1 and (monomial.edge != 1 or (stable and monomial.rate != 0)):
                raise Undecided("no stable closed form")
            value = smooth(monomial._replace(edge=monomial.edge * edge), family, sigma)
            total.append(coefficient * value.xreplace({Y: MU - origin}))
    result = sympy.Add(*total)
    overflows = any(
        call.has(sympy.loggamma) and call.has(SIGMA) for call in result.atoms(sympy.exp)
    )
    if not is_writable(result) or (stable and overflows):
        raise Undecided("no real closed form")
    return without_overflow(result) if stable else result


def without_overflow(expression: sympy.Expr) -> sympy.Expr:
    """Rewrites division by sinh, as in the logistic family, so that it cannot overflow."""
    for power in expression.atoms(sympy.Pow):
        if power.base.func is sympy.sinh and power.exp.is_negative:
            x = power.base.args[0]
            if x.is_positive:
                sinh = sympy.exp(x) / (1 + 1 / sympy.tanh(x))
                swap = {sympy.sinh(x): sinh, sympy.cosh(x): sinh / sympy.tanh(x)}
                expression = expression.xreplace(swap)
    return expression


def block_entropy(family: Family, block: list[int], full: bool) -> sympy.Expr:
    """The entropy H(q) of a block, with a `full` covariance or independent weights."""
    if full:
        return sympy.log(DETERMINANT) / 2 + len(block) * family.entropy_at(1)
    return sympy.Add(*(at_coordinate(family.entropy, index) for index in block))


def block_expectation(
    function: sympy.Expr, family: Family, full: bool, stable: bool = True
) -> tuple[sympy.Expr, sympy.Expr]:
    """(closed, rest) with E[function] = closed + E[rest], in `mu[i]`, `sigma[i]` and `Sigma`."""
    closed, rest = [], []
    for block, group in blocks.by_indices(function).items():
        weights = vector(THETA, block)
        for coefficient, term in terms(group, *weights) if block else [(group, sympy.S.One)]:
            try:
                value = _block_term_expectation(term, block, family, full, stable)
                closed.append(coefficient * value)
            except Undecided:
                rest.append(coefficient * term)
    return sympy.Add(*closed), sympy.Add(*rest)


def _block_term_expectation(
    term: sympy.Expr, block: tuple[int, ...], family: Family, full: bool, stable: bool
) -> sympy.Expr:
    """The expectation of one term, as a ridge function if it is one, or else weight by weight."""

    def over_one_weight(function: sympy.Expr, sigma: sympy.Expr) -> sympy.Expr:
        if not has_expectation(function, family, SIGMA):
            raise Undecided("the expectation diverges")
        closed, rest = expectation(function, family, sigma, stable)
        if rest != 0:
            raise Undecided("no closed form")
        return closed

    if len(block) > 1 and family.is_gaussian and not family.multiplicative:
        for line in term.atoms(sympy.Add):  # one linear form of Gaussians is one Gaussian
            ridge = term.xreplace({line: THETA})
            if indices(ridge) or indices(line.diff(indexed(THETA, block[0]))):
                continue
            slopes = {i: line.diff(indexed(THETA, i)) for i in block}
            if indices(sympy.Tuple(*slopes.values())):
                continue
            pairs = itertools.product(block, block) if full else zip(block, block, strict=True)
            variance = sum(slopes[i] * slopes[j] * blocks.covariance_entry(i, j) for i, j in pairs)
            mean = line.xreplace({indexed(THETA, i): indexed(MU, i) for i in block})
            return over_one_weight(ridge, SIGMA).xreplace({MU: mean, SIGMA: sympy.sqrt(variance)})
    if full:
        term = correlated(term, THETA, 1)
    return coordinatewise(term, THETA, MU, lambda f, i: over_one_weight(f, indexed(SIGMA, i)))


def coordinatewise(
    function: sympy.Expr,
    source: sympy.Symbol,
    target: sympy.Symbol,
    step: Callable[[sympy.Expr, int], sympy.Expr],
) -> sympy.Expr:
    """Applies to each coordinate in turn a map from formulas in `source` to ones in `target`."""
    for index in indices(function, source.name):
        function = step(function.xreplace({indexed(source, index): source}), index)
        function = function.xreplace({target: indexed(target, index)})
    return function


def correlated(function: sympy.Expr, variable: sympy.Symbol, direction: int) -> sympy.Expr:
    """Adds (`direction` 1) or removes (-1) what correlations do to a polynomial's expectation.

    That is the operator exp(direction * the sum over i < j of Sigma[i, j] d_i d_j).
    """
    block = indices(function, variable.name)
    if len(block) > 1 and not function.is_polynomial(*vector(variable, block)):
        raise Undecided("correlations have a closed form only for polynomials")
    for i, j in itertools.combinations(block, 2):
        term, order = function, 0
        while (term := term.diff(indexed(variable, i), indexed(variable, j))) != 0:
            order += 1
            term *= direction * covariance(i, j) / order
            function += term
    return function


def is_real_everywhere(function: sympy.Expr, family: Family) -> bool:
    """Whether the function of theta has a value wherever the family can put mass."""
    function = to_additive(function, THETA, family)
    if function.has(sympy.tan, sympy.gamma):  # real wherever they are finite
        parts = terms(function, THETA)
        function = sympy.Add(*(c * f for c, f in parts if not _has_infinitely_many_poles(f)))
    return all(real for _, _, real in intervals(function, THETA))


def has_expectation(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """Whether E_q[function(theta)] is finite at every mean. Raises Undecided if it cannot tell.

    A `sigma` that is the symbol SIGMA stands for every scale.
    """
    if family.is_point:
        return True
    function = to_additive(function, THETA, family)
    if function.is_polynomial(THETA) and family.moment:
        return not family.moment(int(max(0, sympy.degree(function, THETA)))).is_infinite
    try:
        return _is_finite(function, family, sigma)
    except Undecided:  # a bound on every term will do, even where their leading parts cancel
        parts = [term for _, term in terms(sympy.expand_mul(function), THETA)]
        poles = [term for term in parts if term.has(sympy.tan, sympy.gamma)]
        if len(poles) == 1 and _has_infinitely_many_poles(poles[0]):
            return False
        if len(parts) > 1 and all(_is_finite(term, family, sigma) for term in parts):
            return True
        raise


def _has_infinitely_many_poles(term: sympy.Expr) -> bool:
    """Whether the term is the tangent or the gamma function of a linear form."""
    return term.func in (sympy.tan, sympy.gamma) and bool(term.args[0].diff(THETA).is_number)


def sections(
    function: sympy.Expr, block: tuple[int, ...], family: Family, sigma: sympy.Expr
) -> set[sympy.Expr]:
    """Formulas in theta whose expectations are finite if that of a function of the block is.

    They are the function along lines in general position, by Fubini's theorem. Only a Gaussian's
    tails are alike in all directions, so the other families get lines along the axes.
    """
    weights = vector(THETA, block)
    if len(block) == 1:
        return {function.xreplace({weights[0]: THETA})}
    if function.is_polynomial(*weights) and family.is_gaussian:
        return set()
    radius = sympy.Dummy(positive=True)
    radial = None if family.multiplicative else blocks.as_radial(function, weights, radius)
    if radial is not None:
        return {radial_section(radial, radius, len(block))}
    held = {weight: sympy.Rational(3 + 2 * k, 7 + 4 * k) for k, weight in enumerate(weights)}
    lines = [held | {weight: THETA} for weight in weights[:_MOST_AXES]]
    if family.is_gaussian and not family.multiplicative and sigma == SIGMA:
        for side in (1, -1):
            slopes = [side**k * sympy.Rational(5 + k, 5) for k in range(len(weights))]
            lines.append({w: held[w] + s * THETA for w, s in zip(weights, slopes, strict=True)})
    return {function.xreplace(line) for line in lines}


def radial_section(function: sympy.Expr, radius: sympy.Symbol, size: int) -> sympy.Expr:
    """The `sections` formula of a function of the norm of `size` weights.

    The area of a shell weakens its pole at 0, if it has one.
    """
    if function.xreplace({radius: sympy.S.Zero}).has(sympy.zoo):
        function *= sympy.Min(radius, 1) ** (size - 1)
    return function.xreplace({radius: abs(THETA)})


def _is_finite(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> bool:
    """Whether both tails and every pole of the function are integrable against q."""
    if not all(_tail_is_finite(function, family, sigma, side) for side in (1, -1)):
        return False
    for low, high, real in intervals(function, THETA):
        for path, log_jacobian in paths_to_ends(low, high):
            if real and log_jacobian != 0:
                rate, power = _rate_and_power(function.xreplace({THETA: path}))
                if not converges(rate + power * sympy.log(X) + log_jacobian):
                    return False
    return True


def _rate_and_power(expression: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The rate and the power of X in the expression's leading term."""
    lead = Asymptotics().tail(expression)
    return (lead.rate, lead.powers[0]) if lead.coefficient != 0 else (-X, sympy.S.Zero)


def _tail_is_finite(function: sympy.Expr, family: Family, sigma: sympy.Expr, side: int) -> bool:
    """Whether the function times q's density is integrable towards side * infinity."""
    end = family.support[1] if side > 0 else family.support[0]
    if not family.multiplicative and end.is_finite:
        return True
    rate, power = _rate_and_power(function.xreplace({THETA: side * X}))
    if rate != 0 and sign(Asymptotics().leading(rate).coefficient, prefer=-1) < 0:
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
    log_magnitude = rate.xreplace({X: stretch * X}) + power * sympy.log(X)
    return converges(log_magnitude + family.log_density.xreplace({Z: side * X}))


def _slower_than_exponential(rate: sympy.Expr) -> bool:
    asymptotics = Asymptotics()
    return rate == 0 or asymptotics.compare(asymptotics.leading(rate * sympy.exp(-X))) < 0
