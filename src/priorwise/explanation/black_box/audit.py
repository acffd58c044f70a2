"""The three audits: of a torch function, of KLs to priors given as code, and of a divergence."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, Analysis, Check
from priorwise.calculus.formula.deadline import Deadline, Undecided, within
from priorwise.calculus.formula.symbols import without_constant
from priorwise.calculus.theorems.findings import NO_ENTROPY, Refusal
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box.commutation import entropy_of, smooth_in_both_orders
from priorwise.explanation.black_box.limit import is_integrable
from priorwise.explanation.black_box.numerical import (
    ILL_POSED,
    AuditCase,
    AuditResult,
    judge_by_values,
)
from priorwise.explanation.black_box.probe import FLOAT64_EPS, Probe
from priorwise.explanation.black_box.tracing import trace_formula
from priorwise.explanation.repair import repair_log_prior, with_repair
from priorwise.explanation.results import Explanation
from priorwise.explanation.setting import log_jacobian, trainable
from priorwise.objective.penalties import Penalty
from priorwise.quadrature.integrand import value_at

T = TypeVar("T")

_DIVERGENCE_PRECISION = 1e-8  # of a value that comes from quadrature
_AVERAGED = Check(
    "as a sum",
    False,
    "it averages over its input, and the verdict is on one weight's term; "
    "a mean over n weights divides the temperature by n",
)


def audit_function(
    function: Callable[..., Any], family: calculus.Family, sigma: float | None, time_limit: float
) -> Explanation:
    """Explains a torch function r(mu, sigma), by its traced formula and by its values.

    The result is never marked exact.
    """
    case = AuditCase(family, sigma)
    deadline = Deadline(time_limit)

    def in_time(work: Callable[..., T], *arguments: Any) -> T:
        return within(deadline.left, torch.no_grad()(lambda: work(*arguments)))

    with torch.random.fork_rng([]):  # the function may draw random numbers
        try:
            probe = in_time(Probe, function, family)
            traced = in_time(trace_formula, probe, family)
        except Undecided as doubt:
            return Explanation(case.undecided(doubt))
        symbolic = None
        if traced is not None:
            formula, residual = traced
            seconds = min(time_limit / 2, calculus.TIME_LIMIT)
            symbolic = _analyse_traced(formula, residual, case, seconds)
        if symbolic is not None and symbolic.repair_log_prior is not None:
            hint = -symbolic.repair_log_prior - log_jacobian(family)
            case = dataclasses.replace(case, limit_hint=hint)
        try:
            if symbolic is not None and symbolic.verdict != "bayesian":  # values may overrule it
                case = dataclasses.replace(case, formula=symbolic.penalty)
            result = in_time(judge_by_values, probe, case)
        except Undecided as doubt:
            result = AuditResult(case.undecided(doubt))
    if symbolic is not None:
        result = _reconcile(result, symbolic, case)
    analysis = result.analysis
    if probe.averaged:
        analysis = dataclasses.replace(analysis, checks=(*analysis.checks, _AVERAGED))
    return Explanation(analysis, result.prior, result.repair, probe)


def _analyse_traced(
    formula: sympy.Expr, residual: float, case: AuditCase, seconds: float
) -> Analysis | None:
    """The calculus's analysis of a traced formula, marked as evidence. None if it is refused."""
    if case.family.is_point:
        formula = formula.xreplace({SIGMA: 0})
    try:
        analysis = calculus.analyse(formula, case.family, case.sigma, time_limit=seconds)
    except PriorwiseError:
        return None
    residual = max(residual, analysis.residual or FLOAT64_EPS)
    return dataclasses.replace(analysis, exact=False, residual=residual)


def _reconcile(numerical: AuditResult, symbolic: Analysis, case: AuditCase) -> AuditResult:
    """One result from both routes.

    The formula decides, unless its verdict may hang on a rounded constant, or the values refute it.
    """
    verdict = numerical.analysis.verdict
    if verdict == symbolic.verdict != "undecided":
        residual = max(symbolic.residual or 0.0, numerical.analysis.residual or 0.0)
        repair = None if symbolic.repair else numerical.repair
        return AuditResult(dataclasses.replace(symbolic, residual=residual), repair=repair)
    needs_exact_constants = symbolic.verdict in ("not-bayesian", "tempered")
    is_fragile = needs_exact_constants and _has_rounded_constant(symbolic.penalty)
    if symbolic.verdict == "undecided" or is_fragile:
        result = numerical
    elif verdict == "not-bayesian":
        result = AuditResult(case.undecided("its formula is a KL, but its values are not"))
    else:
        return AuditResult(symbolic)
    return result._replace(analysis=dataclasses.replace(result.analysis, penalty=symbolic.penalty))


def _has_rounded_constant(formula: sympy.Expr) -> bool:
    """Whether a number that matters has more digits than anyone types."""
    varying = without_constant(sympy.expand_mul(formula))
    return varying.has(MU, SIGMA) and any(
        number.q > 10**4 and float(f"{float(number):.6g}") != float(number)
        for number in varying.atoms(sympy.Rational)
    )


def audit_kls(
    terms: Sequence[tuple[float, Any]], family: calculus.Family, sigma: float | None
) -> Explanation:
    """Explains a weighted sum of KLs, which is a KL to the weighted product of their priors."""
    densities = [(weight, kl.density(family, None)) for weight, kl in terms]
    total = sum(weight for weight, _ in terms)
    temperature = total if family.has_scale and sigma is None else 1.0

    def log_prior(theta: Tensor) -> Tensor:
        parts = [w * value_at(density.integrand, density.values, theta) for w, density in densities]
        if family.multiplicative:  # the entropy of a scale family holds log(mu)
            parts.append((total - temperature) * theta.log())
        return torch.stack(parts).sum(0) / temperature

    # By Hölder's inequality, a geometric mean of proper densities is proper.
    surely_proper = total == temperature and all(density.proper for _, density in densities)
    proper = surely_proper or is_integrable(log_prior, family.multiplicative)
    result = AuditCase(family, sigma).accepted(log_prior, temperature, FLOAT64_EPS, proper)
    return Explanation(result.analysis, result.prior)


@torch.no_grad()
def audit_divergence(
    penalty: Penalty, family: calculus.Family, sigma: float | None, time_limit: float
) -> Explanation:
    """Explains a penalty that holds a divergence with no closed form.

    Each value costs an integral. The divergence's prior says where to look, so that a few points
    do the work of a search.
    """
    case = AuditCase(family, sigma)
    each = functools.partial(penalty.each, family=trainable(family))
    if sigma is not None:
        return Explanation(case.undecided(ILL_POSED), function=each)
    divergence: Any = next(term for _, term in penalty.terms if term.is_divergence)
    prior = divergence.first_prior(trainable(family))
    mu = prior.theta(prior.centre + prior.scale * prior.scale.new_tensor([0.3, -1.1, 1.7]))[0]
    scale = min(float(prior.scale), 1.0) if family.multiplicative else float(prior.scale)
    try:
        refusal = within(time_limit, lambda: _refute(each, mu, scale, family))
    except Undecided as doubt:
        return Explanation(case.undecided(doubt), function=each)
    analysis = case.refused(refusal)
    repaired = with_repair(analysis, repair_log_prior(penalty, family))
    return Explanation(repaired or analysis, function=each)


@torch.no_grad()
def _refute(
    penalty: Callable[[Tensor, Tensor], Tensor], mu: Tensor, scale: float, family: calculus.Family
) -> Refusal:
    """Shows that the penalty has no one temperature, as a KL would, or else raises Undecided.

    It measures the temperature at tiny sigmas first, and then at ordinary ones.
    """
    entropy = entropy_of(family)
    tiny = torch.broadcast_tensors(mu[:, None], scale * mu.new_tensor([1e-3, 1e-4, 1e-5]))
    values = penalty(*tiny)
    estimates = -values.diff() / entropy(*tiny).diff()
    if estimates.isfinite().all():
        temperature = estimates.median()
        if not ((estimates - temperature).abs() < 0.2 * temperature).all():
            return dataclasses.replace(NO_ENTROPY, residual=1.0)
        sigma = scale * mu.new_tensor([0.3, 0.2, 0.1])
        of_penalty = smooth_in_both_orders(penalty, mu, sigma, family, _DIVERGENCE_PRECISION)
        of_entropy = smooth_in_both_orders(entropy, mu, sigma, family, _DIVERGENCE_PRECISION)
        ratios = of_penalty.diff() / of_entropy.diff() / temperature
        if (spread := float((ratios - ratios.T).nan_to_num(0, 0, 0).max())) > 1e-3:
            return Refusal("depends-on-scale", "each point has a temperature of its own", spread)
    elif values.isposinf().all():
        return dataclasses.replace(NO_ENTROPY, residual=1.0)
    raise Undecided("the few values that there is time for do not tell it from a KL")
