"""From a penalty to its verdict: its prior, or the reason why it has none and a repair.

A penalty r is Bayesian (Eq. 3) if, for some prior and constant K, every q in the family has

    r(q) + K = KL(q, prior) = -H(q) - E_q[log prior(theta)].

`analyse` decides that in three steps:

1. `pose` checks the penalty, the family and the scale against each other.
2. `_find` applies the theorem that fits: Theorem 1 at a fixed scale, Corollary 1 at a free one,
   and Proposition 1 to several weights. It gives a `FoundPrior` or a `Refusal`.
3. A prior is integrated, which tells `bayesian` from `improper`, and a temperature other than 1
   makes it `tempered`. A refusal is `not-bayesian`, and gets a repair.

If the search raises `Undecided` or runs out of time, the verdict is `undecided`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping

import sympy

from priorwise._util.checks import count
from priorwise.calculus.analysis.expectation import block_entropy, has_expectation, to_additive
from priorwise.calculus.analysis.normaliser import Normalisation, normalise_over
from priorwise.calculus.analysis.signs import assuming, require, sign
from priorwise.calculus.analysis.small_scale import small_scale_limit
from priorwise.calculus.families import Family, get_family
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.algebra import terms
from priorwise.calculus.formula.deadline import (
    TIME_LIMIT,
    Deadline,
    OutOfTime,
    Undecided,
    checked_time_limit,
    within,
)
from priorwise.calculus.formula.grammar import is_complex
from priorwise.calculus.formula.parser import read
from priorwise.calculus.formula.symbols import (
    MU,
    SIGMA,
    THETA,
    constants_of,
    indices,
    is_block,
    variables_of,
    vector,
    without_constant,
)
from priorwise.calculus.theorems.divergence import block_kl, kl
from priorwise.calculus.theorems.findings import Finding, FoundPrior, Refusal, record_conditions
from priorwise.calculus.theorems.fixed_scale import at_fixed_scale
from priorwise.calculus.theorems.free_scale import (
    at_free_scale,
    by_heat_equation,
    candidate_log_prior,
    compare_with_kl,
)
from priorwise.calculus.theorems.question import Question, pose, refuse_stand_ins
from priorwise.calculus.theorems.results import (
    Analysis,
    Divergence,
    checks_of_doubt,
    checks_of_prior,
    checks_of_refusal,
    verdict_fields,
)
from priorwise.calculus.theorems.several_weights import (
    block_candidate,
    coordinate_limits,
    for_block,
    for_full_covariance,
)
from priorwise.calculus.theorems.smoothness import isolated_jump
from priorwise.errors import ObjectiveError

_GRACE = 0.3  # seconds, to write down a prior whose integral used up the limit
_WEIGHTS_PER_LIMIT = 50  # a larger block gets more time in proportion
_SYMBOLIC_SHARE = 0.7  # of the time limit. The rest is for the heat equation and the repair.


def analyse(
    penalty: str | sympy.Expr | Divergence,
    family: str | Family | None = None,
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    rows: int | None = None,
    dimension: int | None = None,
    time_limit: float = TIME_LIMIT,
) -> Analysis:
    """Whether a penalty is a KL divergence to some prior, and to which.

    It looks for a prior, a temperature T and a constant K such that, for every q in the family,

        penalty(mu, sigma) + K = T * KL(q, prior).

    The family is Gaussian unless given, or carried by a `Divergence`. A `sigma` fixes the scale.
    Names without a value in `constants` stay symbolic. A penalty that stood beside a mean loss
    over so many `rows` is first multiplied by their number. After `time_limit` seconds, whatever is
    not settled is undecided.

    >>> analyse("mu**4", sigma=1).log_prior
    -theta**4 + 6*theta**2
    >>> found = analyse("abs(mu)")
    >>> found.verdict, found.reason
    ('not-bayesian', 'too-rough')
    """
    given = penalty if isinstance(penalty, Divergence) else Divergence(penalty)
    family = get_family(family or given.family or "gaussian")
    closed = read(given.closed, ("mu", "sigma"), constants)
    remainder = read(given.remainder, ("theta",), constants)
    times = 1 if rows is None else count("rows", rows)
    question = pose(times * closed, times * remainder, family, sigma, dimension)
    if isinstance(penalty, str):
        refuse_stand_ins(closed, [MU, SIGMA] if question.sigma is None else [MU])
    return _analyse(question, time_limit)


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
    divergence = kl(
        prior, family, sigma=sigma, dimension=dimension, full_covariance=question.full_covariance
    )
    return dataclasses.replace(
        _analyse(question, time_limit),
        penalty=closed + factor * divergence.closed,
        remainder=remainder + factor * divergence.remainder,
    )


def _analyse(question: Question, time_limit: float) -> Analysis:
    """Answers the question within the time limit, and adds what was assumed of its constants."""
    time_limit = checked_time_limit(time_limit) * max(1, len(question.block) / _WEIGHTS_PER_LIMIT)
    end = Deadline(time_limit)
    penalty = question.internal_form(question.penalty)
    remainder = question.internal_form(question.remainder)
    undecided = Analysis(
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
                result = _analysis_of_refusal(undecided, question, finding, end)
            else:
                finish = functools.partial(
                    _analysis_of_prior, undecided, question, finding, remainder, end
                )
                result = within(end.left + _GRACE, finish)
        except Undecided as doubt:
            checks = checks_of_doubt(question, str(doubt))
            return dataclasses.replace(undecided, exact=False, checks=checks)
    return dataclasses.replace(result, conditions=question.conditions(assumptions))


def _find_in_time(
    question: Question, penalty: sympy.Expr, seconds: float, end: Deadline
) -> Finding:
    """`_find` within `seconds`, with the time until `end` for a last attempt to refute."""
    try:
        return within(seconds, lambda: _find(question, penalty))
    except OutOfTime:
        # The heat equation is quick, and may still refute it.
        family = question.family
        applies = family.is_gaussian and question.sigma is None and not question.block
        if applies and (refusal := within(end.left, lambda: by_heat_equation(penalty, family))):
            return refusal
        raise


def _find(question: Question, penalty: sympy.Expr) -> Finding:
    """Applies the theorem that fits the question, to its penalty in internal form."""
    family, sigma = question.family, question.sigma
    if question.block:
        if question.full_covariance and sigma is None:
            return for_full_covariance(penalty, family, question.block)
        return for_block(penalty, family, sigma, question.block)
    if sigma is None:
        return at_free_scale(penalty, family)
    fixed = penalty.xreplace({SIGMA: sigma})
    if fixed.has(sympy.zoo, sympy.nan, sympy.oo) or is_complex(fixed):
        raise ObjectiveError(f"The penalty has no finite real value at sigma = {float(sigma):g}.")
    if penalty.has(SIGMA) and not isolated_jump(to_additive(fixed, MU, family)):
        with contextlib.suppress(Undecided):
            if found := _prior_from_limit(penalty, fixed, family, sigma):
                return found
    return at_fixed_scale(fixed, family, sigma)


def _prior_from_limit(
    penalty: sympy.Expr, fixed: sympy.Expr, family: Family, sigma: sympy.Expr
) -> FoundPrior | None:
    """The prior that the penalty's small-scale limit names, if its KL is exactly `fixed`.

    A penalty written for every scale may so give its prior at `sigma` without a deconvolution.
    """
    shape = small_scale_limit(penalty, family.multiplicative).shape
    if shape is None:
        return None
    log_prior = candidate_log_prior(shape, sympy.S.One, family)
    if constants_of(fixed) or not has_expectation(log_prior, family, sigma):
        return None
    found = compare_with_kl(fixed, log_prior, sympy.S.One, family, sigma)
    return found if isinstance(found, FoundPrior) and found.residual is None else None


def _analysis_of_prior(
    undecided: Analysis,
    question: Question,
    finding: FoundPrior,
    remainder: sympy.Expr,
    end: Deadline,
) -> Analysis:
    """Completes the analysis of a penalty that has a prior: its integral, K and the verdict."""
    temperature = finding.temperature
    exact_log_prior = _tidied(finding.log_prior - remainder / temperature)
    log_prior = without_constant(exact_log_prior)
    integral = _normalisation(log_prior, question, end)
    proper = None if integral is None else integral.proper
    tempered = _differs_from_one(temperature)
    if tempered:
        require(sympy.Ne(temperature, 1))
    log_normaliser = constant = None
    if integral and integral.log_integral is not None:
        log_normaliser = question.user_form(sympy.expand_log(integral.log_integral))
        offset = exact_log_prior - log_prior
        constant = question.user_form(sympy.expand(temperature * (offset + integral.log_integral)))
        constant = constant.evalf() if constant.has(sympy.Float) else _with_logs_joined(constant)
    return dataclasses.replace(
        undecided,
        **verdict_fields(proper, tempered),
        log_prior=question.user_form(log_prior),
        temperature=question.user_form(temperature) if tempered else sympy.S.One,
        exact=finding.residual is None and integral is not None and integral.exact,
        unique=True if question.sigma is None else question.family.invertible,
        residual=finding.residual,
        proper=proper,
        log_normaliser=log_normaliser,
        constant=constant if question.family.entropy_is_known else None,
        checks=checks_of_prior(question, finding.residual is None, proper),
    )


def _differs_from_one(temperature: sympy.Expr) -> bool:
    """Whether the temperature is not 1. A symbolic one is taken not to be."""
    if sympy.expand(temperature - 1) == 0:
        return False
    return not temperature.is_number or sign(temperature - 1) != 0


def _with_logs_joined(constant: sympy.Expr) -> sympy.Expr:
    """The constant with its logarithms combined, so that log(10) - log(2)/2 - log(50)/2 is 0."""
    of_primes = {
        call: sum(k * sympy.log(p) for p, k in sympy.factorint(call.args[0]).items())
        for call in constant.atoms(sympy.log)
        if call.args[0].is_Integer and call.args[0] < 10**12
    }
    return min(constant, sympy.expand_mul(constant.xreplace(of_primes)), key=sympy.count_ops)


def _normalisation(
    log_prior: sympy.Expr, question: Question, end: Deadline
) -> Normalisation | None:
    """Whether the prior is proper, with its normaliser if there is time. None if undecided."""
    work = functools.partial(
        normalise_over, log_prior, question.block, question.family.multiplicative
    )
    with contextlib.suppress(Undecided):
        try:
            return within(0.8 * end.left, work)
        except OutOfTime:
            return within(end.left, lambda: work(value=False))
    return None


def _analysis_of_refusal(
    undecided: Analysis, question: Question, refusal: Refusal, end: Deadline
) -> Analysis:
    """Completes the analysis of a penalty that has no prior, with a repair if there is time."""
    repair, penalty = None, question.internal_form(question.penalty)
    with contextlib.suppress(Undecided):
        within(end.left, lambda: record_conditions(penalty, refusal))
    with contextlib.suppress(Undecided, ObjectiveError):
        repair = within(end.left, lambda: _repair(question))
    return dataclasses.replace(
        undecided,
        verdict="not-bayesian",
        reason=refusal.reason,
        repair=repair,
        repair_log_prior=repair.log_prior if repair else None,
        exact=refusal.residual is None,
        residual=refusal.residual,
        checks=checks_of_refusal(question, refusal),
    )


def _repair(question: Question) -> Divergence | None:
    """The KL that stands in for a penalty that has no prior, if there is one.

    Its dependence on mu tends to the penalty's as sigma tends to 0. So weight decay, mu**2/2, is
    repaired to the KL to a standard Gaussian.
    """
    family, block, one = question.family, question.block, sympy.S.One
    penalty = question.internal_form(question.penalty)
    if block:
        means = vector(MU, block)
        with_means = blocks.diagonal(penalty, block).as_independent(*means, as_Add=True)[1]
        limits = coordinate_limits(with_means, family, block)
        if any(limit.shape is None for limit in limits.values()):
            return None
        log_prior = block_candidate(limits, one, family)
    elif (shape := small_scale_limit(penalty, family.multiplicative).shape) is None:
        return None
    else:
        log_prior = candidate_log_prior(shape, one, family)
    log_prior = without_constant(_tidied(log_prior - question.internal_form(question.remainder)))
    full = question.full_covariance
    found = block_kl(log_prior, family, block, full) if block else kl(log_prior, family)
    closed, rest, log_prior = map(question.user_form, (found.closed, found.remainder, log_prior))
    return Divergence(closed, rest, log_prior, family)


def _tidied(log_prior: sympy.Expr) -> sympy.Expr:
    """The log-prior with like terms collected, and its polynomial expanded if that is shorter."""
    by_term: dict[sympy.Expr, list[sympy.Expr]] = {}
    for summand in sympy.Add.make_args(log_prior):
        for coefficient, term in terms(summand, *(variables_of(summand) or [THETA])):
            by_term.setdefault(term, []).append(coefficient)
    parts = [sympy.expand(sympy.Add(*factors)) * term for term, factors in by_term.items()]
    polynomial = sympy.Add(*(part for part in parts if part.is_polynomial()))
    others = sympy.Add(*(part for part in parts if not part.is_polynomial()))
    if len(polynomial.args) > 1 and not indices(polynomial):
        polynomial = min(polynomial, sympy.expand(polynomial), key=sympy.count_ops)
    return polynomial + others
