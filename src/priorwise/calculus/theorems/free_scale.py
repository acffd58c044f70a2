"""Corollary 1: with the scale free, one prior must give the penalty at every scale.

If r(mu, sigma) = T * KL(q, prior) + a constant, then as sigma tends to 0

    T = lim -sigma * dr/dsigma,    log_prior = -lim (r / T + H),

for the entropy H. So there is only one candidate, and the test is to compute its KL and compare.
That avoids a deconvolution, which is ill-posed. For Gaussian noise, a KL also solves the heat
equation, which refutes a penalty without any limit:

    sigma * (sigma * d2r/dmu2 - dr/dsigma) = T.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator

import sympy

from priorwise.calculus.analysis.expectation import (
    expectation,
    has_expectation,
    is_real_everywhere,
    to_additive,
)
from priorwise.calculus.analysis.identity import ConstantValue, constant_value
from priorwise.calculus.analysis.piecewise import has_kinks, switches
from priorwise.calculus.analysis.probes import branch_probes, telling_points
from priorwise.calculus.analysis.quadrature import integrate, landmarks
from priorwise.calculus.analysis.signs import sign, witness
from priorwise.calculus.analysis.small_scale import small_scale_limit
from priorwise.calculus.analysis.smoothing import Y, as_exp_polynomial
from priorwise.calculus.families import Family
from priorwise.calculus.formula.algebra import terms
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.formula.evaluation import FAILURES, real_function
from priorwise.calculus.formula.grammar import is_complex
from priorwise.calculus.formula.printer import to_text
from priorwise.calculus.formula.symbols import MU, SIGMA, THETA, Z, without_constant
from priorwise.calculus.theorems.findings import (
    DIVERGES,
    NO_ENTROPY,
    NO_REAL_VALUE,
    Finding,
    FoundPrior,
    Refusal,
)
from priorwise.calculus.theorems.fixed_scale import invert_exactly, obstacle_to_inversion
from priorwise.calculus.theorems.smoothness import isolated_jump, roughness

_PROBED_SCALES = [sympy.Rational(*ratio) for ratio in ((1, 1), (1, 11), (11, 1), (1009, 1))]
_LONGEST_QUOTE = 120
_QUADRATURE_SHARE = 1e-5  # of a sum, for quadrature to notice a term


def at_free_scale(penalty: sympy.Expr, family: Family) -> Finding:
    """The prior whose KL is the penalty at every scale, or the first condition that fails."""
    try:
        shape, temperature = small_scale_limit(penalty, family.multiplicative)
        finding: Finding = NO_ENTROPY
        if shape is not None:
            finding = _test_candidate(penalty, shape, temperature, family)
    except Undecided:  # with no candidate to compare, the penalty can still be refuted
        by_heat = by_heat_equation(penalty, family) if family.is_gaussian else None
        if refusal := rough_at_some_scale(penalty, family) or by_heat:
            return refusal
        raise
    if isinstance(finding, Refusal) and finding.reason != "depends-on-scale":
        return finding
    if refusal := isolated_jump(to_additive(penalty, MU, family)):
        return refusal
    if isinstance(finding, FoundPrior):
        return finding
    # Condition (iii) fails, but (ii) comes first, and is the reason if it fails too.
    if shape is not None and _is_smoothing_of(shape, penalty, family):
        return finding
    return rough_at_some_scale(penalty, family) or finding


def _is_smoothing_of(shape: sympy.Expr, penalty: sympy.Expr, family: Family) -> bool:
    """Whether the penalty is E_q[shape] plus terms in sigma alone, and so rough at no scale."""
    try:
        closed, rest = expectation(shape.xreplace({MU: THETA}), family, SIGMA, stable=False)
        gap = sympy.expand_mul(penalty - closed).as_independent(MU, as_Add=True)[1]
        change = gap - gap.xreplace({MU: sympy.Rational(5, 13)})
        return rest == 0 and constant_value(change, family.multiplicative) is not None
    except Undecided:
        return False


def candidate_log_prior(shape: sympy.Expr, temperature: sympy.Expr, family: Family) -> sympy.Expr:
    """The log-prior whose KL, times the temperature, tends to `shape` as sigma tends to 0."""
    jacobian = sympy.log(THETA) if family.multiplicative else 0
    parts = terms(shape.xreplace({MU: THETA}), THETA)
    return sympy.Add(*(-coefficient / temperature * term for coefficient, term in parts)) - jacobian


def _test_candidate(
    penalty: sympy.Expr, shape: sympy.Expr, temperature: sympy.Expr | None, family: Family
) -> Finding:
    """Tests the candidate that the small-scale limit names against Conditions (i) and (iii)."""
    usable = temperature is not None and sign(temperature) > 0
    log_prior = candidate_log_prior(shape, temperature if usable else sympy.S.One, family)
    try:
        if family.support[0].is_infinite and not is_real_everywhere(log_prior, family):
            return NO_REAL_VALUE
        if not has_expectation(log_prior, family, SIGMA):
            return DIVERGES
        doubt = None
    except Undecided as error:
        doubt = error
    if not usable:
        return NO_ENTROPY
    finding = compare_with_kl(penalty, log_prior, temperature, family, SIGMA)
    if doubt and isinstance(finding, FoundPrior) and finding.residual is None:
        raise doubt
    return finding


def compare_with_kl(
    penalty: sympy.Expr,
    log_prior: sympy.Expr,
    temperature: sympy.Expr,
    family: Family,
    sigma: sympy.Expr,
) -> Finding:
    """Compares the penalty with temperature * KL(q, exp(log_prior)), up to a constant.

    `sigma` is a number, or the symbol SIGMA for every scale.
    """
    closed, rest = expectation(-log_prior, family, sigma, stable=False)
    gap = penalty - temperature * (closed - family.entropy_at(sigma))
    evidence = None
    if rest == 0:
        offset = constant_value(gap, family.multiplicative, beside=penalty)
    elif sigma == SIGMA and _cannot_match(gap, rest, family):
        offset = None
    else:
        offset, evidence = _constant_by_quadrature(gap, temperature * rest, family, sigma)
    if offset is not None:
        return FoundPrior(log_prior - offset.value / temperature, temperature, offset.residual)
    if rest == 0:
        return scale_mismatch(log_prior, gap)
    detail = f"only small scales agree with the log-prior {_quoted(log_prior)}"
    return Refusal("depends-on-scale", detail, evidence, faulty_part=rest.xreplace({THETA: MU}))


def scale_mismatch(log_prior: sympy.Expr, gap: sympy.Expr) -> Refusal:
    """The refusal of a penalty that exceeds its only candidate's KL by a `gap` that varies."""
    detail = (
        f"small scales call for the log-prior {_quoted(log_prior)}, but the penalty exceeds its "
        f"KL by {_quoted(gap)}"
    )
    return Refusal("depends-on-scale", detail, faulty_part=gap)


def _quoted(expression: sympy.Expr) -> str:
    text = to_text(without_constant(sympy.expand_mul(expression)))
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


def _cannot_match(gap: sympy.Expr, rest: sympy.Expr, family: Family) -> bool:
    """Whether an exact argument shows that `gap` is no multiple of E[rest] plus a constant."""
    if family.is_gaussian and by_heat_equation(gap - sympy.log(SIGMA), family):
        return True
    if sympy.expand_mul(gap).has(SIGMA):
        return False
    line = to_additive(rest, THETA, family).xreplace({THETA: MU})
    return constant_value(line.xreplace({MU: MU + sympy.Rational(5, 7)}) - line) is None


def by_heat_equation(penalty: sympy.Expr, family: Family) -> Refusal | None:
    """Refuses a penalty unless sigma * (sigma * r'' - dr/dsigma) is a positive constant.

    The noise must be Gaussian. A penalty with kinks is not tested.
    """
    line = to_additive(penalty, MU, family)
    if has_kinks(line, MU) or has_kinks(line, SIGMA):
        return None
    temperature = SIGMA * (SIGMA * line.diff(MU, 2) - line.diff(SIGMA))
    try:
        found = constant_value(temperature, beside=temperature)
    except Undecided:
        return None
    if found is None:
        return Refusal(
            "depends-on-scale",
            "it fails the heat equation, which every Gaussian KL solves",
            faulty_part=temperature,
        )
    return None if sign(found.value) > 0 else NO_ENTROPY


def _constant_by_quadrature(
    gap: sympy.Expr, rest: sympy.Expr, family: Family, sigma: sympy.Expr
) -> tuple[ConstantValue | None, float]:
    """The value of gap - E[rest] if it is constant, and its relative variation.

    It is measured on a grid, and then wherever each part of `gap` shows.
    """
    if family.log_density is None or (gap + rest).free_symbols - {MU, SIGMA, THETA}:
        raise Undecided("the candidate's KL has no closed form")
    closed = real_function(gap, MU, SIGMA)
    level, variation, is_precise = None, 1e-16, True
    for mean, scale in _quadrature_points(gap, rest, family, sigma):
        expected, error = _expected_value(rest, family, mean, scale)
        value = closed(mean, scale) - expected
        error += 1e-14 * abs(value)
        if not math.isfinite(value + error):
            is_precise = False
            continue
        if level is None:
            level, first_error, first_size = value, error, abs(expected) + abs(value)
        change, error = abs(value - level), error + first_error
        size = abs(expected) + first_size
        if change > 1e-7 * size + 1e3 * error:
            return None, change / (size + change)
        is_precise &= change + error < 1e-9 * size
        variation = max(variation, change / (size or 1))
    if not is_precise:
        raise Undecided("quadrature cannot tell the penalty from the candidate's KL")
    return ConstantValue(sympy.Float(level), variation), variation


def _quadrature_points(
    gap: sympy.Expr, rest: sympy.Expr, family: Family, sigma: sympy.Expr
) -> Iterator[tuple[float, float]]:
    """A few points (mu, sigma), since each costs an integral. They may end in Undecided."""
    means = [math.pi / 9, -math.sqrt(2), math.e, *(x + 0.11 for x in landmarks(rest, THETA)[:4])]
    scales = (1 / math.e, math.pi / 23, math.sqrt(5)) if sigma == SIGMA else (float(sigma),)
    for mean, scale in itertools.product(means, scales):
        yield abs(mean) if family.multiplicative else mean, scale
    for point in telling_points(gap, family.multiplicative, _QUADRATURE_SHARE):
        mean = float(point[MU])
        yield mean, float(point[SIGMA] if sigma == SIGMA else sigma)
        if sigma == SIGMA and not family.multiplicative and abs(mean) > 10:
            yield mean, abs(mean) / math.e  # a broad term changes only under broad smoothing


def _expected_value(
    function: sympy.Expr, family: Family, mu: float, sigma: float
) -> tuple[float, float]:
    """E_q[function(theta)] by quadrature, and an estimate of its error."""
    value, weight = real_function(function, THETA), real_function(family.weight, MU, SIGMA, Z)
    log_density = real_function(family.log_density, SIGMA, Z)

    def integrand(z: float) -> float:
        log_mass = log_density(sigma, z)
        return math.exp(log_mass) * value(weight(mu, sigma, z)) if log_mass > -600 else 0.0

    marks = [0.0, *landmarks(function, THETA)]
    if not family.multiplicative:
        anchors = [(mark - mu) / sigma for mark in marks]
    elif family.is_gaussian:
        anchors = [math.log(mark / mu) / sigma for mark in marks if mark > 0]
    else:
        anchors = [1.0, *(mark / mu for mark in marks)]
    return integrate(
        integrand, anchors + landmarks(family.log_density, Z), *map(float, family.support)
    )


def rough_at_some_scale(penalty: sympy.Expr, family: Family) -> Refusal | None:
    """A failure of Condition (ii), which must hold at every scale, at one of a few scales."""
    line = to_additive(penalty, MU, family).as_independent(MU, as_Add=True)[1]
    with contextlib.suppress(Undecided):
        monomials = as_exp_polynomial(line.xreplace({MU: Y}))
        if all(monomial.edge == 1 and not monomial.rate.diff(Y).has(Y) for monomial in monomials):
            return None
    special = []
    if any(switch.has(SIGMA) for switch in switches(line)):  # a kink may show only at some scales
        probes = branch_probes(line.xreplace(witness()), positive=False)
        special = [point[SIGMA] for point in probes]
    for sigma in itertools.chain(_PROBED_SCALES, (s for s in special if 1e-6 < s < 1e6)):
        with contextlib.suppress(Undecided, NotImplementedError, *FAILURES):
            if is_complex(penalty.xreplace({SIGMA: sigma})):  # beyond the scales that it allows
                continue
            rest = invert_exactly(line.xreplace({SIGMA: sigma}), family, sigma)[1]
            refusal = obstacle_to_inversion(rest, family, sigma)
            if refusal == DIVERGES:  # it may be through a pole, which the candidate lacks
                refusal = roughness(rest, family, sigma)
            if refusal:
                where = f"at sigma = {float(sigma):.3g}, " if line.has(SIGMA) or sigma != 1 else ""
                return dataclasses.replace(refusal, detail=where + refusal.detail, residual=None)
    return None
