"""Repairs: the KL that agrees, as sigma tends to 0, with a penalty that is not a KL."""

import collections
import dataclasses

import sympy

from priorwise import calculus
from priorwise.calculus.formula.algebra import rational
from priorwise.calculus.formula.symbols import without_constant
from priorwise.errors import PriorwiseError
from priorwise.explanation.distributions import recognise
from priorwise.explanation.setting import log_jacobian, log_prior_formula
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.priors.from_torch import describe_distribution
from priorwise.objective.priors.prior import FormulaPrior


class Repair(KL):
    """A KL that also knows its formula in the family that it was derived for.

    >>> Repair(calculus.kl("-theta**2/2", "gaussian"), calculus.get_family("gaussian")).formula
    '(mu**2 + sigma**2)/2 - log(sigma)'
    """

    def __init__(self, divergence: calculus.Divergence, family: calculus.Family) -> None:
        log_prior, positive = divergence.log_prior, family.multiplicative
        known = recognise(log_prior, positive)
        name = describe_distribution(known) if known else None
        super().__init__(FormulaPrior(log_prior, positive=positive, name=name))
        self.divergence = divergence

    @property
    def formula(self) -> str:
        """Its value up to a constant, with E[...] around what has no closed form."""
        closed = _factored_text(without_constant(self.divergence.closed))
        if self.divergence.remainder == 0:
            return closed
        return f"{closed} + E[{calculus.to_text(self.divergence.remainder)}]"

    def __str__(self) -> str:
        return f"{self!r}, shown as {self.formula}"


def with_repair(
    analysis: calculus.Analysis, log_prior: sympy.Expr | None
) -> calculus.Analysis | None:
    """The analysis with the KL to this prior as its repair. None if there is no such KL."""
    if log_prior is None:
        return None
    try:
        repair = calculus.kl(log_prior, analysis.family)
    except PriorwiseError:
        return None
    return dataclasses.replace(analysis, repair=repair, repair_log_prior=log_prior)


def repair_log_prior(penalty: Penalty, family: calculus.Family) -> sympy.Expr | None:
    """The log-prior of the repair of a sum of divergences, from each one's `sharp_limit`.

    None unless every term tends to a multiple of its log-prior, as KL, Renyi and Gamma do.
    """
    total = -log_jacobian(family)
    for weight, term in penalty.terms:
        if term.sharp_limit is None or term.named_prior is None:
            return None
        log_prior = log_prior_formula(KL(term.named_prior), family)
        if log_prior is None:
            return None
        power, order = term.sharp_limit
        total += rational(weight) * (power * log_prior + log_jacobian(family)) / order
    return without_constant(sympy.expand_mul(total, deep=False))


def _factored_text(formula: sympy.Expr) -> str:
    """A sum as text, with a shared coefficient written once, as in (mu**2 + sigma**2)/2."""
    by_coefficient = collections.defaultdict(list)
    for term in sympy.Add.make_args(formula):
        coefficient, rest = term.as_coeff_Mul()
        by_coefficient[coefficient].append(rest)
    terms = []
    for coefficient, parts in by_coefficient.items():
        if len(parts) > 1 and abs(coefficient) != 1:
            terms.append(sympy.Mul(coefficient, sympy.Add(*parts), evaluate=False))
        else:
            terms += [coefficient * part for part in parts]
    texts = sorted(map(calculus.to_text, terms), key=lambda text: (text[0] == "-", text))
    return " + ".join(texts).replace(" + -", " - ")
