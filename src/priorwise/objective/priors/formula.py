"""A prior given by its log-density."""

import functools
from collections.abc import Mapping

import sympy

from priorwise import calculus
from priorwise._util.checks import refuse_unknown
from priorwise.calculus import THETA
from priorwise.calculus.deadline import within
from priorwise.calculus.integrability import intervals
from priorwise.calculus.question import read
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import constants_of, is_block
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.priors.base import LINE, Density, Prior

_SECONDS = 5.0


class FormulaPrior(Prior):
    """exp(log_density), which need not be normalised or even integrable.

    With `positive`, it is a density on the positive numbers alone.
    """

    def __init__(
        self,
        log_density: str | sympy.Expr,
        constants: Mapping[str, float] | None = None,
        *,
        positive: bool = False,
        name: str | None = None,
    ) -> None:
        if isinstance(log_density, str):
            log_density = calculus.parse(log_density, variables=("theta",), constants=constants)
        self.log_density: sympy.Expr = read(log_density, ("theta",), constants)
        self.positive = positive
        self._name = name

    def at(self, site: Site | None) -> Density:
        return self._density

    @functools.cached_property
    def _density(self) -> Density:
        if is_block(self.log_density):
            raise ObjectiveError(
                f"The prior {self!r} is about several weights at once. Say what a group is, as "
                "in pw.Grouped(pw.KL(prior), 'rows')."
            )
        refuse_unknown("prior", (symbol.name for symbol in constants_of(self.log_density)))
        return _normalised(self.log_density, self.positive)

    def for_positive_weights(self, site: Site | None) -> Density:
        """A formula such as -theta is a density only there."""
        whole = self.at(site)
        return whole if whole.proper else _normalised(self.log_density, True)

    @property
    def given_formula(self) -> sympy.Expr:
        return self.log_density

    def __repr__(self) -> str:
        return self._name or repr(calculus.to_text(self.log_density))


@functools.lru_cache(maxsize=256)
def _normalised(log_density: sympy.Expr, positive: bool) -> Density:
    log_normaliser = calculus.log_normaliser(log_density, positive)
    low, high = _real_range(log_density)
    support = max(low, 0.0) if positive else low, high
    return Density(log_density - (log_normaliser or 0), {}, log_normaliser is not None, support)


def _real_range(formula: sympy.Expr) -> tuple[float, float]:
    """So that log(theta) - theta counts as a density on the positive numbers."""
    try:
        pieces = [] if formula.is_real else within(_SECONDS, lambda: intervals(formula, THETA))
    except Undecided:
        return LINE
    real = [(float(low), float(high)) for low, high, is_real in pieces if is_real]
    return (real[0][0], real[-1][1]) if real else LINE
