"""The KL that stands in for a penalty that is not one."""

import collections

import sympy

from priorwise import calculus
from priorwise.calculus.symbols import without_constant
from priorwise.explanation.recognise import recognise
from priorwise.objective.penalties import KL
from priorwise.objective.priors.distribution import describe
from priorwise.objective.priors.formula import FormulaPrior


class Repair(KL):
    """A KL that also knows its formula in the family that it was derived for."""

    def __init__(self, divergence: calculus.Divergence, family: calculus.Family) -> None:
        log_prior, positive = divergence.log_prior, family.multiplicative
        super().__init__(
            FormulaPrior(log_prior, positive=positive, name=_name(log_prior, positive))
        )
        self.divergence = divergence

    @property
    def formula(self) -> str:
        """Its value up to a constant, with E[...] around what has no closed form."""
        closed = _gathered(without_constant(self.divergence.closed))
        rest = self.divergence.remainder
        return closed + (f" + E[{calculus.to_text(rest)}]" if rest != 0 else "")

    def __str__(self) -> str:
        return f"{self!r}, shown as {self.formula}"


def _name(log_prior: sympy.Expr, positive: bool) -> str | None:
    known = recognise(log_prior, positive)
    return describe(known) if known else None


def _gathered(formula: sympy.Expr) -> str:
    """With a shared coefficient written once, as in (mu**2 + sigma**2)/2."""
    groups = collections.defaultdict(list)
    for term in sympy.Add.make_args(formula):
        size, rest = term.as_coeff_Mul()
        groups[size].append(rest)
    terms = []
    for size, parts in groups.items():
        if len(parts) > 1 and abs(size) != 1:
            terms.append(sympy.Mul(size, sympy.Add(*parts), evaluate=False))
        else:
            terms += [size * part for part in parts]
    texts = sorted(map(calculus.to_text, terms), key=lambda text: (text[0] == "-", text))
    return " + ".join(texts).replace(" + -", " - ")
