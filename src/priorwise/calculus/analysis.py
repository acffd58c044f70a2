"""What the calculus has to say about a penalty."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import sympy

from priorwise.calculus.divergence import Divergence
from priorwise.calculus.families import Family

Verdict = Literal["bayesian", "improper", "tempered", "not-bayesian", "undecided"]
Reason = Literal["grows-too-fast", "too-rough", "depends-on-scale", "not-integrable"]


class Check(NamedTuple):
    """One condition of the theorem. `holds` is None where it was not settled."""

    name: str
    holds: bool | None
    detail: str


@dataclass(frozen=True)
class Analysis:
    penalty: sympy.Expr
    family: Family
    sigma: sympy.Expr | None
    verdict: Verdict
    reason: Reason | None = None
    log_prior: sympy.Expr | None = None
    temperature: sympy.Expr | None = None
    repair_log_prior: sympy.Expr | None = None
    repair: Divergence | None = None
    exact: bool = True
    unique: bool | None = None
    residual: float | None = None
    conditions: tuple[sympy.Basic, ...] = ()
    normaliser: sympy.Expr | None = None
    constant: sympy.Expr | None = None
    checks: tuple[Check, ...] = ()
