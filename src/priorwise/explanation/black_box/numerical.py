"""The verdict that a function's values support, with the prior or the repair that goes with it."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA, Analysis
from priorwise.calculus.analysis.probes import telling_points
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.deadline import Undecided
from priorwise.calculus.theorems import results
from priorwise.calculus.theorems.findings import ISOLATED_JUMP, NO_ENTROPY, Refusal
from priorwise.calculus.theorems.question import Question, pose
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box.commutation import CommutationResult, commutation_test
from priorwise.explanation.black_box.limit import (
    Curve,
    Limit,
    converged_limits,
    find_kink,
    fit_formula,
    grows_too_fast,
)
from priorwise.explanation.black_box.probe import Probe, ordinary_points, weight_grid
from priorwise.explanation.repair import with_repair
from priorwise.explanation.setting import log_jacobian
from priorwise.formulas import evaluate
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.priors import LogDensity
from priorwise.objective.priors.prior import FunctionPrior

ILL_POSED = "at one scale, values alone cannot show that an inverse exists"
_ELSEWHERE = "its values are a KL's, except where its own constants point"
_UNKNOWN_PENALTY = sympy.Function("r")(MU, SIGMA)  # what the account shows in place of a formula


class AuditResult(NamedTuple):
    """An analysis, with the prior or the repair for which it has no formula."""

    analysis: Analysis
    prior: LogDensity | None = None
    repair: Penalty | None = None


@dataclass(frozen=True)
class AuditCase:
    """The family and scale of an audit. Its methods write up each verdict as the calculus would.

    `limit_hint` is a guess, in theta, at the penalty's limit as sigma tends to 0. `formula` is the
    traced one, whose constants say where else to look.
    """

    family: calculus.Family
    sigma: float | None
    limit_hint: sympy.Expr | None = None
    formula: sympy.Expr | None = None

    @property
    def _question(self) -> Question:
        return pose(sympy.S.Zero, sympy.S.Zero, self.family, self.sigma, None)

    def undecided(self, doubt: Exception | str) -> Analysis:
        question = self._question
        sigma = question.sigma if self.family.has_scale else None
        checks = results.checks_of_doubt(question, str(doubt))
        return Analysis(
            _UNKNOWN_PENALTY, self.family, sigma, "undecided", exact=False, checks=checks
        )

    def refused(self, refusal: Refusal) -> Analysis:
        return dataclasses.replace(
            self.undecided(""),
            verdict="not-bayesian",
            reason=refusal.reason,
            residual=refusal.residual,
            checks=results.checks_of_refusal(self._question, refusal),
        )

    def accepted(
        self, log_prior: Curve, temperature: float, residual: float, proper: bool | None
    ) -> AuditResult:
        """The result for a KL to a prior that is known only as a function."""
        analysis = dataclasses.replace(
            self.undecided(""),
            **results.verdict_fields(proper, tempered=temperature != 1),
            temperature=rational(temperature),
            unique=self.sigma is None or self.family.invertible,
            residual=residual,
            proper=proper,
            checks=results.checks_of_prior(self._question, False, proper),
        )
        prior = LogDensity(log_prior, positive=self.family.multiplicative) if proper else None
        return AuditResult(analysis, prior)


def judge_by_values(probe: Probe, case: AuditCase) -> AuditResult:
    """The verdict that the function's values support. Raises Undecided if they support none."""
    if case.family.is_point:
        return _judge_for_points(probe, case)
    if not case.family.has_scale:
        return _judge_as_polynomial(probe, case, sigma=1.0)
    if not case.family.multiplicative and _jumps_at_zero(probe, case.sigma or 1.0):
        return _refuse(probe, case, dataclasses.replace(ISOLATED_JUMP, residual=1.0))
    if case.sigma is None:
        return _judge_at_free_scale(probe, case)
    return _judge_at_fixed_scale(probe, case, case.sigma)


def _judge_for_points(probe: Probe, case: AuditCase) -> AuditResult:
    """For point estimates, any penalty is minus a log-prior."""
    limit = Limit(probe, case.family, sigma=0.0, temperature=1.0)
    if limit(ordinary_points(case.family, 64)[0]).isnan().any():
        raise Undecided("the function has no value at some ordinary weights")
    return _accept(limit, case, probe.precision)


def _judge_at_free_scale(probe: Probe, case: AuditCase) -> AuditResult:
    """It is a multiple of a KL if every point measures the same positive temperature."""
    test = commutation_test(probe, case.family)
    if test.temperature is None:
        mu, sigma = test.worst_point
        detail = f"no one prior fits; the test fails most at mu = {mu:.3g}, sigma = {sigma:.3g}"
        return _refuse(
            probe, case, _diagnose(probe, case, detail, test.residual, [sigma, 1.0, 0.1])
        )
    if test.is_kl:
        _require_whole_formula(probe, case)
        return _accept(_verified_limit(probe, case, test), case, test.residual)
    values = probe(*ordinary_points(case.family, 64))
    spread = float((values - values.nanmedian()).abs().nanmedian())
    if not test.is_nonzero and values.any() and test.uncertainty > min(1e-5 * spread, 1e-3):
        raise Undecided("any term in log(sigma) is lost in the function's rounding error")
    return _refuse(probe, case, _diagnose(probe, case, NO_ENTROPY.detail, 1.0, [1.0]))


def _judge_at_fixed_scale(probe: Probe, case: AuditCase, sigma: float) -> AuditResult:
    """It takes a kink, a polynomial, or a function that is a KL at every scale to decide.

    Deconvolution is ill-posed, so a small residual at one scale never settles it.
    """
    if refusal := _too_rough(probe, case, [sigma]):
        return _refuse(probe, case, refusal)
    with contextlib.suppress(Undecided):
        return _judge_as_polynomial(probe, case, sigma)
    test = commutation_test(probe, case.family)
    if not test.is_kl:
        raise Undecided(ILL_POSED)
    _require_whole_formula(probe, case)
    limit = dataclasses.replace(_verified_limit(probe, case, test), temperature=1.0)
    return _accept(limit, case, test.residual)


def _judge_as_polynomial(probe: Probe, case: AuditCase, sigma: float) -> AuditResult:
    """The calculus's verdict on a polynomial that has the function's values at this scale."""
    theta = weight_grid(case.family)
    error = probe.error(theta, sigma)
    formula = fit_formula(theta, probe(theta, sigma), error)
    if formula is None:
        raise Undecided(ILL_POSED)
    if case.formula is not None:
        traced = case.formula.xreplace({SIGMA: rational(sigma)})
        theta = _telling(traced, probe, case)[0]
        gaps = probe(theta, sigma) - evaluate(formula, {"theta": theta}, theta)
        rounding = 100 * probe.error(theta, sigma)
        if ((gaps - gaps[:1]).abs() > rounding + rounding[:1]).any():
            raise Undecided(_ELSEWHERE)
    analysis = calculus.analyse(formula.xreplace({THETA: MU}), case.family, case.sigma)
    return _as_evidence(analysis, probe.precision)


def _telling(formula: sympy.Expr, probe: Probe, case: AuditCase) -> tuple[torch.Tensor, ...]:
    """The means and scales at which each part of a formula shows above the function's rounding."""
    share = max(1e-6, 1e3 * probe.precision)
    points = telling_points(formula, case.family.multiplicative, share)
    return tuple(
        torch.tensor([float(point[x]) for point in points], dtype=torch.float64)
        for x in (MU, SIGMA)
    )


def _require_whole_formula(probe: Probe, case: AuditCase) -> None:
    """Raises Undecided unless the test also passes wherever a part of the traced formula shows."""
    if case.formula is not None:
        again = commutation_test(probe, case.family, also_at=_telling(case.formula, probe, case))
        if not again.is_kl:
            raise Undecided(_ELSEWHERE)


def _accept(limit: Limit, case: AuditCase, residual: float) -> AuditResult:
    """The result for a KL to this limit: by its formula if one fits, or else by its values."""
    if (log_prior := _limit_formula(limit, case)) is not None:
        with contextlib.suppress(PriorwiseError):
            analysis = calculus.analyse_kl(
                log_prior, case.family, case.sigma, temperature=limit.temperature
            )
            return _as_evidence(analysis, residual)
    return case.accepted(limit, limit.temperature, residual, limit.is_proper())


def _refuse(probe: Probe, case: AuditCase, refusal: Refusal) -> AuditResult:
    """The result for a function that is no KL, with a repair if it has a limit."""
    analysis = case.refused(refusal)
    limit = next(converged_limits(probe, case.family, temperature=1.0), None)
    if limit is None or refusal.reason == "grows-too-fast":
        return AuditResult(analysis)
    if repaired := with_repair(analysis, _limit_formula(limit, case)):
        return AuditResult(repaired)
    positive = case.family.multiplicative
    if limit.is_proper():
        return AuditResult(analysis, repair=KL(LogDensity(limit, positive=positive)))
    return AuditResult(analysis, repair=KL(FunctionPrior(limit, positive)))


def _as_evidence(analysis: Analysis, residual: float) -> AuditResult:
    """The analysis of a fitted formula, less what it cannot claim for the function itself."""
    return AuditResult(
        dataclasses.replace(
            analysis,
            penalty=_UNKNOWN_PENALTY,
            remainder=sympy.S.Zero,
            constant=None,
            exact=False,
            residual=residual,
        )
    )


def _verified_limit(probe: Probe, case: AuditCase, test: CommutationResult) -> Limit:
    """A log-prior whose KL, at the measured temperature, gives the function back."""
    for limit in converged_limits(probe, case.family, test.rounded_temperature()):
        if limit.reproduces_penalty():
            return limit
    raise Undecided("its scales agree, but it tends to no log-prior as sigma tends to 0")


def _limit_formula(limit: Limit, case: AuditCase) -> sympy.Expr | None:
    """A formula for the limit: the case's hint, or a polynomial."""
    theta = weight_grid(case.family)
    values, error = limit(theta), limit.error(theta)
    if case.limit_hint is None:
        return fit_formula(theta, values, error)
    guess = -case.limit_hint / rational(limit.temperature) - log_jacobian(case.family)
    rounding = 1e-7 * (values - values[len(theta) // 2]).abs()  # of the hint's constants
    return fit_formula(theta, values, error + rounding, guess)


def _jumps_at_zero(probe: Probe, sigma: float) -> bool:
    """Whether it jumps at mu = 0 alone, as a count of nonzeros does. No integral shows that."""
    mu = sigma * torch.tensor([0.0, -1e-30, 1e-30, -1e-15, 1e-15], dtype=torch.float64)
    values = probe(mu, sigma)
    jumps = (values[1:] - values[0]).abs()
    return bool(jumps.min() > 0.999 * jumps.max() + 100 * probe.error(mu, sigma).max())


def _too_rough(probe: Probe, case: AuditCase, scales: Sequence[float]) -> Refusal | None:
    """The refusal of a function that has a kink or a jump at one of these scales."""
    for sigma in scales:
        if (mu := find_kink(probe, sigma, case.family)) is not None:
            return Refusal("too-rough", f"it has a kink or a jump at mu = {mu:.6g}", 1.0)
    return None


def _diagnose(
    probe: Probe, case: AuditCase, detail: str, residual: float, scales: Sequence[float]
) -> Refusal:
    """The first of the theorem's conditions that fails, for a function known to be no KL."""
    refusal = _too_rough(probe, case, scales) or Refusal("depends-on-scale", detail)
    if grows_too_fast(functools.partial(probe, sigma=1e-3), case.family):
        refusal = Refusal("grows-too-fast", "its limit as sigma tends to 0 has no expectation")
    return dataclasses.replace(refusal, residual=residual)
