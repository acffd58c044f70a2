"""What a route through the calculus concludes about one penalty."""

from dataclasses import dataclass
from typing import Literal

import sympy

Reason = Literal["grows-too-fast", "too-rough", "depends-on-scale", "not-integrable"]


@dataclass(frozen=True)
class Prior:
    """penalty = temperature * KL(q, exp(log_prior)), additive constant included."""

    log_prior: sympy.Expr
    temperature: sympy.Expr = sympy.S.One
    residual: float | None = None  # None when the identity is proved


@dataclass(frozen=True)
class Refusal:
    reason: Reason
    detail: str
    residual: float | None = None  # the size of the evidence, when that is only numerical
    culprit: sympy.Expr = sympy.S.Zero  # the refusal stands unless constants make this constant


Finding = Prior | Refusal

DIVERGES = Refusal("grows-too-fast", "the only candidate for a log-prior has no expectation")
