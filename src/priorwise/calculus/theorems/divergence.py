"""From a prior to its penalty, which is Corollary 1 read backwards.

    KL(q, exp(log_prior) / Z) = -H(q) - E_q[log_prior(theta)] + log Z

H is the entropy. `kl` gives the first two terms, and `derive` adds the normaliser Z.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import sympy

from priorwise.calculus.analysis.asymptotics import Asymptotics, X
from priorwise.calculus.analysis.expectation import (
    block_entropy,
    block_expectation,
    expectation,
    has_expectation,
    is_real_everywhere,
    sections,
)
from priorwise.calculus.analysis.normaliser import normalise_over
from priorwise.calculus.analysis.signs import assuming
from priorwise.calculus.families import Family, checked_scale, get_family, require_gaussian
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.algebra import without_floats
from priorwise.calculus.formula.deadline import TIME_LIMIT, Undecided, within
from priorwise.calculus.formula.parser import parse, read
from priorwise.calculus.formula.printer import to_text
from priorwise.calculus.formula.symbols import SIGMA, THETA, constants_of, is_block
from priorwise.calculus.theorems.question import pose, refuse_stand_ins
from priorwise.calculus.theorems.results import Displayable, Divergence, Row, up_to_a_constant
from priorwise.errors import ObjectiveError

_SECONDS = 5.0


@dataclass(frozen=True, repr=False)
class Derivation(Displayable):
    """What `derive` found: the penalty and the normaliser of a prior.

    KL(q, prior) = penalty + log_normaliser, for the prior proportional to exp(log_prior).
    """

    log_prior: sympy.Expr
    family: Family
    penalty: Divergence
    proper: bool | None
    log_normaliser: sympy.Expr | None
    conditions: tuple[sympy.Basic, ...]

    def rows(self) -> list[Row]:
        shown = up_to_a_constant(self.penalty)
        constant = None
        if self.log_normaliser is not None and self.family.entropy_is_known:
            constant = sympy.expand(self.penalty.closed - shown.closed + self.log_normaliser)
            if constant and constant.has(sympy.Float):
                constant = constant.evalf()
        note = "E[...] is an expectation under the posterior, computed by quadrature in training"
        return [
            ("log prior", self.log_prior),
            ("family", self.family.name),
            ("penalty", shown),
            ("constant K", constant),
            ("proper", {True: "yes", False: "no", None: "unknown"}[self.proper]),
            ("provided", self.conditions or None),
            ("note", note if self.penalty.remainder != 0 else None),
        ]


def kl(
    log_prior: str | sympy.Expr,
    family: str | Family = "gaussian",
    *,
    sigma: float | None = None,
    dimension: int | None = None,
    full_covariance: bool = False,
) -> Divergence:
    """KL(q, exp(log_prior)) for q in the family, in closed form as far as there is one.

    The prior is taken as given, not normalised. A `sigma` fixes the scale.

    >>> kl("-theta**4", "uniform").closed
    mu**4 + 2*mu**2*sigma**2 + sigma**4/5 - log(sigma) - log(2)
    """
    family = get_family(family)
    if isinstance(log_prior, str):
        prior = parse(log_prior, ("theta",))
    else:
        prior = without_floats(sympy.S.One * log_prior)
    scale = SIGMA if sigma is None else checked_scale(sigma)
    if full_covariance:
        require_gaussian(family)
    if is_block(prior):
        return block_kl(prior, family, blocks.coordinates(prior, dimension), full_covariance, scale)
    require_expectation(prior, family, scale, prior)
    try:
        closed, rest = within(_SECONDS, lambda: _closed_and_remainder(-prior, family, scale))
    except Undecided:
        closed, rest = sympy.S.Zero, -prior
    return Divergence(closed - family.entropy_at(scale), rest, prior, family)


def block_kl(
    log_prior: sympy.Expr, family: Family, block: list[int], full: bool, sigma: sympy.Expr = SIGMA
) -> Divergence:
    """`kl` over the weights in `block`, with a `full` covariance or independent."""
    function = -blocks.in_coordinates(log_prior, block)
    _require_block_expectation(-function, family, sigma)
    try:
        closed, rest = within(_SECONDS, lambda: block_expectation(function, family, full))
    except Undecided:
        closed, rest = sympy.S.Zero, function
    closed -= block_entropy(family, block, full)
    if sigma != SIGMA:
        closed = blocks.at_scale(blocks.diagonal(closed, block), block, sigma)
    if full:
        closed = blocks.with_variances(closed, block)
    return Divergence(closed, rest, log_prior, family)


def derive(
    log_prior: str | sympy.Expr,
    family: str | Family = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    full_covariance: bool = False,
) -> Derivation:
    """A prior's penalty and normaliser: `kl` and `log_normaliser` at once.

    Names without a value in `constants` stay symbolic.

    >>> derive("-abs(theta)", "laplace").log_normaliser
    log(2)
    """
    family, given = get_family(family), read(log_prior, ("theta",), constants)
    refuse_stand_ins(given, [THETA])
    question = pose(sympy.S.Zero, given, family, sigma, dimension)
    prior, proper, log_normaliser = question.internal_form(given), None, None
    with assuming(constants_of(prior)) as assumptions:
        found = kl(prior, family, sigma=sigma, dimension=dimension, full_covariance=full_covariance)
        with contextlib.suppress(Undecided):
            proper, log_normaliser, _ = within(
                TIME_LIMIT, lambda: normalise_over(prior, question.block, family.multiplicative)
            )
    closed, remainder = question.user_form(found.closed), question.user_form(found.remainder)
    return Derivation(
        given,
        family,
        Divergence(closed, remainder, given, family),
        proper,
        None if log_normaliser is None else question.user_form(log_normaliser),
        question.conditions(assumptions),
    )


def _require_block_expectation(log_prior: sympy.Expr, family: Family, sigma: sympy.Expr) -> None:
    """Refuses a log-prior in `theta[i]` whose KL is seen to diverge."""

    def check() -> None:
        lines = {
            line: part
            for group, part in blocks.by_indices(log_prior).items()
            for line in (sections(part, group, family, sigma) if group else ())
        }
        for line, part in lines.items():
            require_expectation(line, family, sigma, part)

    with contextlib.suppress(Undecided):
        within(_SECONDS, check)


def require_expectation(
    line: sympy.Expr, family: Family, sigma: sympy.Expr, log_prior: sympy.Expr
) -> None:
    """Refuses a log-prior whose KL is seen to diverge. One that is undecided passes.

    `line` is the log-prior itself, or one of its `sections` if it is over a block.
    """

    def check() -> None:
        if not family.is_point and not is_real_everywhere(line, family):
            raise ObjectiveError(
                f"The log-density {to_text(log_prior)} has no value at some weights, where the "
                f"{family} family puts mass, so the KL diverges. For a prior on positive "
                "weights, use the lognormal or gamma family."
            )
        if not has_expectation(line, family, sigma):
            raise ObjectiveError(
                f"The expectation of {to_text(log_prior)} diverges in the {family} family"
                f"{' at some scales' if sigma == SIGMA else ''}. Use a log-density that grows "
                "more slowly, or a family with lighter tails."
            )

    with contextlib.suppress(Undecided):
        within(_SECONDS, check)


def _closed_and_remainder(
    function: sympy.Expr, family: Family, sigma: sympy.Expr
) -> tuple[sympy.Expr, ...]:
    """`expectation`, except that terms that cancel far out stay together for quadrature.

    The horseshoe's do, and would lose their digits if they were computed apart.
    """
    closed, rest = expectation(function, family, sigma)
    if rest != 0 and closed.free_symbols and _cancels(function, rest):
        return sympy.S.Zero, function
    return closed, rest


def _cancels(total: sympy.Expr, part: sympy.Expr) -> bool:
    """Whether the part and the rest of the total have opposite leading terms."""
    asymptotics = Asymptotics()
    try:
        a, b = (asymptotics.tail(f.xreplace({THETA: X})) for f in (part, total - part))
        return asymptotics.compare(a, b) == 0 and sympy.expand(a.coefficient + b.coefficient) == 0
    except Undecided:
        return False
