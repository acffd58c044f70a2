"""The question asked of a black box, and an answer to it that may have no formula."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import sympy

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, Analysis, account
from priorwise.calculus.analysis import on_prior
from priorwise.calculus.finding import Refusal
from priorwise.calculus.question import Question, pose
from priorwise.calculus.rationals import rational
from priorwise.explanation.black_box import shape
from priorwise.objective.penalties import Penalty
from priorwise.objective.priors import LogDensity

UNWRITTEN = sympy.Function("r")(MU, SIGMA)


@dataclass(frozen=True)
class Found:
    """An analysis, with the prior and the repair for which it has no formula."""

    analysis: Analysis
    prior: LogDensity | None = None
    repair: Penalty | None = None


@dataclass(frozen=True)
class Case:
    """`hints` are formulas for the limit of the penalty as sigma tends to 0, in theta."""

    family: calculus.Family
    sigma: float | None
    hints: Sequence[sympy.Expr] = ()

    @property
    def question(self) -> Question:
        return pose(sympy.S.Zero, sympy.S.Zero, self.family, self.sigma, None)

    def undecided(self, doubt: Exception | str) -> Found:
        scale = self.question.sigma if self.family.has_scale else None
        checks = account.of_doubt(self.question, str(doubt))
        return Found(
            Analysis(UNWRITTEN, self.family, scale, "undecided", exact=False, checks=checks)
        )

    def refused(self, refusal: Refusal) -> Analysis:
        return dataclasses.replace(
            self.undecided("").analysis,
            verdict="not-bayesian",
            reason=refusal.reason,
            residual=refusal.residual,
            checks=account.of_refusal(self.question, refusal),
        )

    def with_prior(
        self, log_prior: shape.Curve, temperature: float, residual: float, proper: bool | None
    ) -> Found:
        analysis = dataclasses.replace(
            self.undecided("").analysis,
            **on_prior(proper, temperature != 1),
            temperature=rational(temperature),
            unique=self.sigma is None or self.family.invertible,
            residual=residual,
            proper=proper,
            checks=account.of_prior(self.question, False, proper),
        )
        positive = self.family.multiplicative
        return Found(analysis, LogDensity(log_prior, positive=positive) if proper else None)
