"""What the calculus has to say about a penalty."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sympy

from priorwise.calculus import report
from priorwise.calculus.blocks import in_coordinates
from priorwise.calculus.deadline import within
from priorwise.calculus.divergence import Divergence
from priorwise.calculus.families import Family
from priorwise.calculus.finding import Reason
from priorwise.calculus.normaliser import normalise_over
from priorwise.calculus.signs import Undecided, assuming
from priorwise.calculus.symbols import constants_of

Verdict = Literal["bayesian", "improper", "tempered", "not-bayesian", "undecided"]

_FOR_THE_REPAIR = 2.0  # seconds, to tell whether its prior is proper
_NO_TAILS = "infinite; to train with it, add tails to its log prior, such as -theta**2/200"


def on_prior(proper: bool | None, tempered: bool = False) -> dict[str, Any]:
    """The `verdict` and `reason` for a penalty that is a KL to some prior."""
    by_integral = {True: "bayesian", False: "improper", None: "undecided"}
    return {
        "verdict": "tempered" if tempered else by_integral[proper],
        "reason": "not-integrable" if proper is False else None,
    }


class Check(NamedTuple):
    """One condition of the theorem. `holds` is None where it was not settled."""

    name: str
    holds: bool | None
    detail: str


@dataclass(frozen=True, repr=False)
class Analysis(report.Report):
    """penalty + E_q[remainder] + constant = temperature * KL(q, exp(log_prior) / normaliser)."""

    penalty: sympy.Expr
    family: Family
    sigma: sympy.Expr | None  # None when the scale is free, or the family has none
    verdict: Verdict
    reason: Reason | None = None
    log_prior: sympy.Expr | None = None  # in theta, without its additive constant
    temperature: sympy.Expr | None = None
    repair_log_prior: sympy.Expr | None = None
    repair: Divergence | None = None
    exact: bool = True  # whether the verdict is proved
    unique: bool | None = None
    residual: float | None = None  # relative; what numerical evidence measured
    conditions: tuple[sympy.Basic, ...] = ()  # on symbolic constants, for the verdict to hold
    proper: bool | None = None
    log_normaliser: sympy.Expr | None = None
    constant: sympy.Expr | None = None  # the K of Corollary 1
    checks: tuple[Check, ...] = ()
    remainder: sympy.Expr = sympy.S.Zero
    block: tuple[int, ...] = ()  # the indices of the weights; empty for a single weight

    @property
    def normaliser(self) -> sympy.Expr | None:
        """The integral of exp(log_prior), where it is finite and known."""
        return None if self.log_normaliser is None else sympy.exp(self.log_normaliser)

    @functools.cached_property
    def _repair_is_improper(self) -> bool:
        """Then `fit` refuses it. Only the account asks, so a verdict does not wait for this."""
        if self.repair_log_prior is None:
            return False
        block, positive = list(self.block), self.family.multiplicative
        log_prior = in_coordinates(self.repair_log_prior, block)
        work = functools.partial(normalise_over, log_prior, block, positive, value=False)
        with contextlib.suppress(Undecided), assuming(constants_of(log_prior)):
            return not within(_FOR_THE_REPAIR, work).proper
        return False

    def rows(self) -> list[report.Row]:
        scale = "" if self.sigma is None else f", sigma = {float(self.sigma):g}"
        size = f", {len(self.block)} weights" if self.block else ""
        evidence = "proved" if self.exact else "numerical"
        if self.residual is not None:
            evidence += f", relative residual {self.residual:.1e}"
        unique = {True: None, False: "no", None: "unknown"}[self.unique]
        rows: list[report.Row] = [
            ("penalty", Divergence(self.penalty, self.remainder)),
            ("family", f"{self.family}{scale}{size}"),
            ("verdict", self.verdict + (f" ({self.reason})" if self.reason else "")),
            ("provided", self.conditions or None),
            ("temperature", self.temperature if self.verdict == "tempered" else None),
            ("log prior", self.log_prior),
            ("unique", None if self.log_prior is None else unique),
            ("normaliser", self.normaliser),
            ("constant K", self.constant),
            ("repair", self.repair and report.up_to_a_constant(self.repair)),
            ("its log prior", self.repair_log_prior),
            ("its integral", _NO_TAILS if self._repair_is_improper else None),
            ("evidence", None if self.verdict == "undecided" else evidence),
        ]
        marks = {True: "holds", False: "fails", None: "open"}
        return rows + [(c.name, f"{marks[c.holds]}: {c.detail}") for c in self.checks]

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict() | {"normaliser": report.plain(self.normaliser)}
        for name in ("sigma", "temperature"):
            if (value := getattr(self, name)) is not None and value.is_number:
                fields[name] = float(value)
        return fields | {"checks": [check._asdict() for check in self.checks]}
