"""The verdict that a black box's values support."""

import contextlib
import dataclasses
import functools

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, THETA, Analysis
from priorwise.calculus.finding import Refusal
from priorwise.calculus.free_scale import NO_ENTROPY
from priorwise.calculus.rationals import rational
from priorwise.calculus.roughness import LONE_POINT
from priorwise.calculus.signs import Undecided
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box import points, shape
from priorwise.explanation.black_box.case import UNWRITTEN, Case, Found
from priorwise.explanation.black_box.commutation import Outcome, commutation_test
from priorwise.explanation.black_box.limit import Limit, limits
from priorwise.explanation.black_box.probe import Probe
from priorwise.objective.penalties import KL
from priorwise.objective.priors import LogDensity
from priorwise.objective.priors.function import FunctionPrior

ILL_POSED = "at one scale, values alone cannot show that an inverse exists"


def by_values(probe: Probe, case: Case) -> Found:
    """Raises Undecided if they support none."""
    if not case.family.has_scale:
        return _without_scale(probe, case)
    if not case.family.multiplicative and _jumps_at_zero(probe, case.sigma or 1.0):
        return _refusal(probe, case, dataclasses.replace(LONE_POINT, residual=1.0))
    if case.sigma is None:
        return _at_free_scale(probe, case)
    return _at_fixed_scale(probe, case, case.sigma)


def _jumps_at_zero(probe: Probe, sigma: float) -> bool:
    """As a count of the weights that are not 0 does. No integral would show it."""
    mu = sigma * torch.tensor([0.0, -1e-30, 1e-30, -1e-15, 1e-15], dtype=torch.float64)
    values = probe(mu, sigma)
    gaps, error = (values[1:] - values[0]).abs(), probe.error(mu, torch.full_like(mu, sigma))
    return bool(gaps.min() > 0.999 * gaps.max() + 100 * error.max())


def _without_scale(probe: Probe, case: Case) -> Found:
    if not case.family.is_point:
        return _by_polynomial(probe, case, 1.0)
    limit = Limit(probe, case.family, 0.0, 1.0)
    if limit(points.ordinary(case.family, 64)[0]).isnan().any():
        raise Undecided("the function has no value at some ordinary weights")
    return _accepted(limit, case, probe.precision)


def _at_free_scale(probe: Probe, case: Case) -> Found:
    outcome = commutation_test(probe, case.family)
    temperature = outcome.temperature
    if temperature is None:
        mu, sigma = outcome.where
        detail = f"no one prior fits; the test fails most at mu = {mu:.3g}, sigma = {sigma:.3g}"
        return _refused(probe, case, detail, outcome.residual, [sigma, 1.0, 0.1])
    if outcome.is_kl:
        return _accepted(_confirmed(probe, case, _rounded(outcome)), case, outcome.residual)
    values = probe(*points.ordinary(case.family, 64))
    varies = float((values - values.nanmedian()).abs().nanmedian())
    if not outcome.is_resolved and values.any() and outcome.uncertainty > min(1e-5 * varies, 1e-3):
        raise Undecided("any term in log(sigma) is lost in the function's rounding error")
    return _refused(probe, case, NO_ENTROPY.detail, 1.0, [1.0])


def _at_fixed_scale(probe: Probe, case: Case, sigma: float) -> Found:
    """Deconvolution is ill-posed, so a small residual alone never settles it."""
    if refusal := _obstacle(probe, case, [sigma]):
        return _refusal(probe, case, refusal)
    with contextlib.suppress(Undecided):
        return _by_polynomial(probe, case, sigma)
    outcome = commutation_test(probe, case.family)
    if not outcome.is_kl:
        raise Undecided(ILL_POSED)
    limit = dataclasses.replace(_confirmed(probe, case, _rounded(outcome)), temperature=1.0)
    return _accepted(limit, case, outcome.residual)


def _by_polynomial(probe: Probe, case: Case, sigma: float) -> Found:
    theta = points.line(case.family)
    error = probe.error(theta, torch.full_like(theta, sigma))
    formula = shape.as_formula(theta, probe(theta, sigma), error)
    if formula is None:
        raise Undecided(ILL_POSED)
    found = calculus.analyse(formula.xreplace({THETA: MU}), case.family, case.sigma)
    return Found(_as_evidence(found, probe.precision))


def _rounded(outcome: Outcome) -> float:
    """The temperature, in the fewest digits that the measurement allows."""
    measured = outcome.temperature or 0.0
    if 3 * outcome.uncertainty > max(abs(measured - 1), 0.01):
        raise Undecided("rounding error hides whether the temperature is 1")
    allowed = 3 * outcome.uncertainty + 1e-7 * measured
    shortest = (float(f"{measured:.{digits}g}") for digits in range(1, 18))
    return next(short for short in shortest if abs(short - measured) <= allowed)


def _confirmed(probe: Probe, case: Case, temperature: float) -> Limit:
    for limit in limits(probe, case.family, temperature):
        if limit.gives_the_penalty_back():
            return limit
    raise Undecided("its scales agree, but it tends to no log-prior as sigma tends to 0")


def _formula_of(limit: Limit, case: Case) -> sympy.Expr | None:
    theta = points.line(case.family)
    log_weight = sympy.log(THETA) if case.family.multiplicative else 0
    hints = [-hint / rational(limit.temperature) - log_weight for hint in case.hints]
    values = limit(theta)
    rounding = 1e-7 * (values - values[len(theta) // 2]).abs() * bool(hints)
    return shape.as_formula(theta, values, limit.error(theta) + rounding, hints)


def _accepted(limit: Limit, case: Case, residual: float) -> Found:
    if (log_prior := _formula_of(limit, case)) is not None:
        with contextlib.suppress(PriorwiseError):
            found = calculus.analyse_kl(
                log_prior, case.family, case.sigma, temperature=limit.temperature
            )
            return Found(_as_evidence(found, residual))
    proper = limit.is_proper()
    return case.with_prior(limit, limit.temperature, residual, proper)


def _as_evidence(found: Analysis, residual: float) -> Analysis:
    return dataclasses.replace(
        found,
        penalty=UNWRITTEN,
        remainder=sympy.S.Zero,
        constant=None,
        exact=False,
        residual=residual,
    )


def _obstacle(probe: Probe, case: Case, scales: list[float]) -> Refusal | None:
    for sigma in scales:
        curve = functools.partial(probe, sigma=sigma)

        def error(theta: Tensor, sigma: float = sigma) -> Tensor:
            return probe.error(theta, torch.full_like(theta, sigma))

        if (place := shape.roughness(curve, error, sigma, case.family)) is not None:
            return Refusal("too-rough", f"it has a kink or a jump at mu = {place:.6g}", 1.0)
    return None


def _refused(probe: Probe, case: Case, detail: str, residual: float, scales: list[float]) -> Found:
    """The verdict is settled. This looks for the first reason that holds."""
    refusal = _obstacle(probe, case, scales) or Refusal("depends-on-scale", detail)
    if shape.outgrows(functools.partial(probe, sigma=1e-3), case.family):
        refusal = Refusal("grows-too-fast", "its limit as sigma tends to 0 has no expectation")
    return _refusal(probe, case, dataclasses.replace(refusal, residual=residual))


def _refusal(probe: Probe, case: Case, refusal: Refusal) -> Found:
    analysis = case.refused(refusal)
    limit = next(limits(probe, case.family, 1.0), None)
    if limit is None or refusal.reason == "grows-too-fast":
        return Found(analysis)
    if (log_prior := _formula_of(limit, case)) is not None:
        with contextlib.suppress(PriorwiseError):
            repair = calculus.kl(log_prior, case.family)
            return Found(dataclasses.replace(analysis, repair=repair, repair_log_prior=log_prior))
    positive = case.family.multiplicative
    if limit.is_proper():
        return Found(analysis, repair=KL(LogDensity(limit, positive=positive)))
    return Found(analysis, repair=KL(FunctionPrior(limit, positive)))
