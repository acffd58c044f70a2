"""From a penalty to its prior, or to the reason why it has none and a repair."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Mapping

import sympy

from priorwise.calculus import account, blocks
from priorwise.calculus.analysis import Analysis, on_prior
from priorwise.calculus.block_expectation import block_entropy
from priorwise.calculus.convergence import has_expectation
from priorwise.calculus.deadline import OutOfTime, within
from priorwise.calculus.divergence import Divergence, kl
from priorwise.calculus.expectation import on_the_line
from priorwise.calculus.families import Family, get_family
from priorwise.calculus.finding import Finding, Prior, Refusal
from priorwise.calculus.fixed_scale import at_fixed_scale
from priorwise.calculus.free_scale import at_free_scale, by_heat_equation, candidate, verify
from priorwise.calculus.functions import is_complex
from priorwise.calculus.normaliser import Normalisation, normalise_over
from priorwise.calculus.provisos import require_fault
from priorwise.calculus.question import Question, pose, read, refuse_stand_ins
from priorwise.calculus.repair import repair_of
from priorwise.calculus.roughness import at_lone_point
from priorwise.calculus.several_weights import (
    over_block,
    with_covariance,
)
from priorwise.calculus.signs import Undecided, assuming, require, sign
from priorwise.calculus.small_scale import small_scale
from priorwise.calculus.symbols import (
    MU,
    SIGMA,
    constants_of,
    is_block,
    without_constant,
)
from priorwise.calculus.waves import tidy
from priorwise.errors import ObjectiveError

TIME_LIMIT = 4.5
_GRACE = 0.3  # seconds, to write down a prior whose integral used up the limit
_WEIGHTS_PER_LIMIT = 50  # a larger block gets more time in proportion
_SYMBOLIC_SHARE = 0.7  # of the time limit. The rest is for the numerical route and the repair.


def analyse(
    penalty: str | sympy.Expr | Divergence,
    family: str | Family | None = None,
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    time_limit: float = TIME_LIMIT,
) -> Analysis:
    """Whether a penalty is a KL divergence to some prior, and to which.

    The family is Gaussian unless given, or carried by a `Divergence`. A `sigma` fixes the scale.
    Names without a value in `constants` stay symbolic. After `time_limit` seconds, whatever is
    not settled is undecided.

    >>> analyse("mu**4", sigma=1).log_prior
    -theta**4 + 6*theta**2
    """
    given = penalty if isinstance(penalty, Divergence) else Divergence(penalty)
    family = get_family(family or given.family or "gaussian")
    closed = read(given.closed, ("mu", "sigma"), constants)
    remainder = read(given.remainder, ("theta",), constants)
    question = pose(closed, remainder, family, sigma, dimension)
    if isinstance(penalty, str):
        refuse_stand_ins(closed, [MU, SIGMA] if question.sigma is None else [MU])
    return _answer(question, time_limit)


def analyse_kl(
    log_prior: str | sympy.Expr,
    family: str | Family = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    temperature: float | sympy.Expr = 1,
    plus: str | sympy.Expr | Divergence = sympy.S.Zero,
    dimension: int | None = None,
    time_limit: float = TIME_LIMIT,
) -> Analysis:
    """`analyse` for temperature * KL(q, exp(log_prior)) + plus, with or without a closed form.

    >>> analyse_kl("-log(1 + theta**2)", temperature=0.5).verdict
    'tempered'
    """
    family, prior = get_family(family), read(log_prior, ("theta",), constants)
    factor = read(temperature, (), constants)
    extra = plus if isinstance(plus, Divergence) else Divergence(plus)
    closed = read(extra.closed, ("mu", "sigma"), constants)
    remainder = read(extra.remainder, ("theta",), constants)
    entropy = family.entropy
    if is_block(prior):
        block = blocks.coordinates(sympy.Tuple(prior, closed, remainder), dimension)
        entropy = block_entropy(family, block, blocks.has_covariance(closed))
    question = pose(closed - factor * entropy, remainder - factor * prior, family, sigma, dimension)
    written = kl(
        prior, family, sigma=sigma, dimension=dimension, full_covariance=question.full_covariance
    )
    return dataclasses.replace(
        _answer(question, time_limit),
        penalty=closed + factor * written.closed,
        remainder=remainder + factor * written.remainder,
    )


def checked_time_limit(seconds: float) -> float:
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise ObjectiveError(f"The time limit must be a positive number, not {seconds!r}.")
    return seconds


def _answer(question: Question, time_limit: float) -> Analysis:
    time_limit = checked_time_limit(time_limit) * max(1, len(question.block) / _WEIGHTS_PER_LIMIT)
    end = time.monotonic() + time_limit
    penalty, remainder = question.working(question.penalty), question.working(question.remainder)
    blank = Analysis(
        question.penalty,
        question.family,
        question.sigma if question.family.has_scale else None,
        "undecided",
        remainder=question.remainder,
        block=tuple(question.block),
    )
    with assuming(constants_of(sympy.Tuple(penalty, remainder))) as assumptions:
        try:
            finding = _find_in_time(question, penalty, time_limit * _SYMBOLIC_SHARE, end)
            if isinstance(finding, Refusal):
                result = _with_refusal(blank, question, finding, end)
            else:
                finish = functools.partial(_with_prior, blank, question, finding, remainder, end)
                result = within(end + _GRACE - time.monotonic(), finish)
        except Undecided as doubt:
            checks = account.of_doubt(question, str(doubt))
            return dataclasses.replace(blank, exact=False, checks=checks)
    return dataclasses.replace(result, conditions=question.conditions(assumptions))


def _find_in_time(question: Question, penalty: sympy.Expr, seconds: float, end: float) -> Finding:
    try:
        return within(seconds, lambda: _find(question, penalty))
    except OutOfTime:
        if question.family.is_gaussian and question.sigma is None and not question.block:
            left = end - time.monotonic()
            if refusal := within(left, lambda: by_heat_equation(penalty, question.family)):
                return refusal
        raise


def _find(question: Question, penalty: sympy.Expr) -> Finding:
    family, sigma = question.family, question.sigma
    if question.block:
        if question.full_covariance and sigma is None:
            return with_covariance(penalty, family, question.block)
        return over_block(penalty, family, sigma, question.block)
    if sigma is None:
        return at_free_scale(penalty, family)
    fixed = penalty.xreplace({SIGMA: sigma})
    if fixed.has(sympy.zoo, sympy.nan, sympy.oo) or is_complex(fixed):
        raise ObjectiveError(f"The penalty has no finite real value at sigma = {float(sigma):g}.")
    # A formula for every scale may name the prior without deconvolution.
    if penalty.has(SIGMA) and not at_lone_point(on_the_line(fixed, MU, family)):
        with contextlib.suppress(Undecided):
            shape = small_scale(penalty, family.multiplicative).shape
            if shape is not None and isinstance(found := _confirmed(fixed, shape, question), Prior):
                return found
    return at_fixed_scale(fixed, family, sigma)


def _confirmed(penalty: sympy.Expr, shape: sympy.Expr, question: Question) -> Finding | None:
    family, one = question.family, sympy.S.One
    log_prior = candidate(shape, one, family)
    if constants_of(penalty) or not has_expectation(log_prior, family, question.sigma):
        return None
    found = verify(penalty, log_prior, one, family, question.sigma)
    return found if found.residual is None else None


def _with_prior(
    blank: Analysis, question: Question, finding: Prior, remainder: sympy.Expr, end: float
) -> Analysis:
    temperature = finding.temperature
    exact_log_prior = tidy(finding.log_prior - remainder / temperature)
    log_prior = without_constant(exact_log_prior)
    integral = _integral(log_prior, question, end)
    proper = None if integral is None else integral.proper
    tempered = sympy.expand(temperature - 1) != 0 and (
        not temperature.is_number or sign(temperature - 1)
    )
    if tempered:
        require(sympy.Ne(temperature, 1))
    log_normaliser = constant = None
    if integral and integral.log_integral is not None:
        log_normaliser = question.shown(sympy.expand_log(integral.log_integral))
        offset = exact_log_prior - log_prior
        constant = question.shown(sympy.expand(temperature * (offset + integral.log_integral)))
        constant = constant.evalf() if constant.has(sympy.Float) else _with_logs_joined(constant)
    return dataclasses.replace(
        blank,
        **on_prior(proper, bool(tempered)),
        log_prior=question.shown(log_prior),
        temperature=question.shown(temperature) if tempered else sympy.S.One,
        exact=finding.residual is None and integral is not None and integral.exact,
        unique=question.sigma is None or question.family.invertible,
        residual=finding.residual,
        proper=proper,
        log_normaliser=log_normaliser,
        constant=constant if question.family.entropy_is_known else None,
        checks=account.of_prior(question, finding.residual is None, proper),
    )


def _with_logs_joined(constant: sympy.Expr) -> sympy.Expr:
    """So that log(10) - log(2)/2 - log(50)/2 is 0."""
    of_primes = {
        call: sum(k * sympy.log(p) for p, k in sympy.factorint(call.args[0]).items())
        for call in constant.atoms(sympy.log)
        if call.args[0].is_Integer and call.args[0] < 10**12
    }
    return min(constant, sympy.expand_mul(constant.xreplace(of_primes)), key=sympy.count_ops)


def _integral(log_prior: sympy.Expr, question: Question, end: float) -> Normalisation | None:
    """With the normaliser if there is time for it, since the verdict needs only its finiteness."""
    work = functools.partial(
        normalise_over, log_prior, question.block, question.family.multiplicative
    )
    with contextlib.suppress(Undecided):
        try:
            return within(0.8 * (end - time.monotonic()), work)
        except OutOfTime:
            return within(end - time.monotonic(), lambda: work(value=False))
    return None


def _with_refusal(blank: Analysis, question: Question, refusal: Refusal, end: float) -> Analysis:
    repair, penalty = None, question.working(question.penalty)
    with contextlib.suppress(Undecided):
        within(end - time.monotonic(), lambda: require_fault(penalty, refusal))
    with contextlib.suppress(Undecided, ObjectiveError):
        repair = within(end - time.monotonic(), lambda: repair_of(question))
    return dataclasses.replace(
        blank,
        verdict="not-bayesian",
        reason=refusal.reason,
        repair=repair,
        repair_log_prior=repair and repair.log_prior,
        exact=refusal.residual is None,
        residual=refusal.residual,
        checks=account.of_refusal(question, refusal),
    )
