"""Weighs the test on a function's values against the calculus on its traced formula."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA, Analysis, Check
from priorwise.calculus.deadline import within
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import without_constant
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box import shape
from priorwise.explanation.black_box.case import Case, Found
from priorwise.explanation.black_box.numerical import by_values
from priorwise.explanation.black_box.probe import DOUBLE, Probe
from priorwise.explanation.black_box.tracing import trace
from priorwise.explanation.results import Explanation
from priorwise.objective.penalties import KL
from priorwise.quadrature.integrand import value_at

T = TypeVar("T")
_AVERAGED = Check(
    "as a sum",
    False,
    "it averages over its input, and the verdict is on one weight's term; "
    "a mean over n weights divides the temperature by n",
)


def audit(
    function: Callable[..., Any], family: calculus.Family, sigma: float | None, time_limit: float
) -> Explanation:
    """Explains a torch function r(mu, sigma). The result is never marked exact."""
    case, end = Case(family, sigma), time.monotonic() + time_limit

    def in_time(work: Callable[..., T], *arguments: Any) -> T:
        return within(end - time.monotonic(), torch.no_grad()(lambda: work(*arguments)))

    with torch.random.fork_rng([]):  # the function may draw random numbers
        try:
            probe = in_time(Probe, function, family)
            traced = in_time(trace, probe, family)
        except Undecided as doubt:
            return Explanation(case.undecided(doubt).analysis)
        written = traced and _analysed(*traced, case, min(time_limit / 2, calculus.TIME_LIMIT))
        if written and written.repair_log_prior is not None:
            log_weight = sympy.log(THETA) if family.multiplicative else 0
            case = dataclasses.replace(case, hints=[-written.repair_log_prior - log_weight])
        try:
            found = in_time(by_values, probe, case)
        except Undecided as doubt:
            found = case.undecided(doubt)
    if written:
        found = _reconciled(found, written, case)
    checks = (*found.analysis.checks, *[_AVERAGED] * probe.averaged)
    analysis = dataclasses.replace(found.analysis, checks=checks)
    return Explanation(analysis, found.prior, found.repair, probe)


def _analysed(formula: sympy.Expr, residual: float, case: Case, seconds: float) -> Analysis | None:
    if case.family.is_point:
        formula = formula.xreplace({SIGMA: 0})
    try:
        found = calculus.analyse(formula, case.family, case.sigma, time_limit=seconds)
    except PriorwiseError:
        return None
    return dataclasses.replace(found, exact=False, residual=max(residual, found.residual or DOUBLE))


def _reconciled(measured: Found, written: Analysis, case: Case) -> Found:
    """The formula has the last word, unless the verdict may hang on the rounding of a constant."""
    verdict = measured.analysis.verdict
    if verdict == written.verdict != "undecided":
        residual = max(written.residual or 0.0, measured.analysis.residual or 0.0)
        repair = None if written.repair else measured.repair
        return Found(dataclasses.replace(written, residual=residual), repair=repair)
    fragile = written.verdict in ("not-bayesian", "tempered") and _has_rounded(written.penalty)
    if written.verdict == "undecided" or fragile:
        found = measured
    elif verdict == "not-bayesian":
        found = case.undecided("its formula is a KL, but its values are not")
    else:
        return Found(written)
    return dataclasses.replace(
        found, analysis=dataclasses.replace(found.analysis, penalty=written.penalty)
    )


def _has_rounded(formula: sympy.Expr) -> bool:
    """Whether a number that matters has more digits than anyone types."""
    varying = without_constant(sympy.expand_mul(formula))
    return varying.has(MU, SIGMA) and any(
        number.q > 10**4 and float(f"{float(number):.6g}") != float(number)
        for number in varying.atoms(sympy.Rational)
    )


def audit_kls(
    terms: Sequence[tuple[float, KL]], family: calculus.Family, sigma: float | None
) -> Explanation:
    """A sum of KLs is a KL to the weighted product of their priors, formulas or not."""
    densities = [(weight, term.density(family, None)) for weight, term in terms]
    total = sum(weight for weight, _ in terms)
    temperature = total if family.has_scale and sigma is None else 1.0

    def log_prior(theta: Tensor) -> Tensor:
        parts = [w * value_at(density.integrand, density.values, theta) for w, density in densities]
        if family.multiplicative:  # the entropy of a scale family holds log(mu)
            parts.append((total - temperature) * theta.log())
        return torch.stack(parts).sum(0) / temperature

    certain = total == temperature and all(density.proper for _, density in densities)
    proper = certain or shape.is_integrable(log_prior, family.multiplicative)
    found = Case(family, sigma).with_prior(log_prior, temperature, DOUBLE, proper)
    return Explanation(found.analysis, found.prior)
