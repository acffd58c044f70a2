"""A prior's penalty together with its normaliser, as a result to show."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from priorwise.calculus import report
from priorwise.calculus.deadline import within
from priorwise.calculus.divergence import Divergence, kl
from priorwise.calculus.explain import TIME_LIMIT
from priorwise.calculus.families import Family, get_family
from priorwise.calculus.normaliser import normalise_over
from priorwise.calculus.question import pose, read, refuse_stand_ins
from priorwise.calculus.signs import Undecided, assuming
from priorwise.calculus.symbols import THETA, constants_of


@dataclass(frozen=True, repr=False)
class Derivation(report.Report):
    """KL(q, prior) = penalty + log_normaliser, for the prior proportional to exp(log_prior)."""

    log_prior: sympy.Expr
    family: Family
    penalty: Divergence
    proper: bool | None
    log_normaliser: sympy.Expr | None
    conditions: tuple[sympy.Basic, ...]

    def rows(self) -> list[report.Row]:
        shown = report.up_to_a_constant(self.penalty)
        constant = None
        if self.log_normaliser is not None and self.family.entropy_is_known:
            constant = sympy.expand(self.penalty.closed - shown.closed + self.log_normaliser)
        note = "E[...] is an expectation under the posterior, computed by quadrature in training"
        return [
            ("log prior", self.log_prior),
            ("family", self.family.name),
            ("penalty", shown),
            (
                "constant K",
                constant.evalf() if constant and constant.has(sympy.Float) else constant,
            ),
            ("proper", {True: "yes", False: "no", None: "unknown"}[self.proper]),
            ("provided", self.conditions or None),
            ("note", note if self.penalty.remainder != 0 else None),
        ]


def derive(
    log_prior: str | sympy.Expr,
    family: str | Family = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    full_covariance: bool = False,
) -> Derivation:
    """`kl` and `log_normaliser` at once, with any name that has no value kept symbolic."""
    family, given = get_family(family), read(log_prior, ("theta",), constants)
    refuse_stand_ins(given, [THETA])
    question = pose(sympy.S.Zero, given, family, sigma, dimension)
    prior, proper, log_normaliser = question.working(given), None, None
    with assuming(constants_of(prior)) as assumptions:
        found = kl(prior, family, sigma=sigma, dimension=dimension, full_covariance=full_covariance)
        with contextlib.suppress(Undecided):
            proper, log_normaliser, _ = within(
                TIME_LIMIT, lambda: normalise_over(prior, question.block, family.multiplicative)
            )
    return Derivation(
        given,
        family,
        Divergence(question.shown(found.closed), question.shown(found.remainder), given, family),
        proper,
        None if log_normaliser is None else question.shown(log_normaliser),
        question.conditions(assumptions),
    )
