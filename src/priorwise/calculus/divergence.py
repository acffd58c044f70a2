"""From a prior to its penalty."""

import contextlib
from dataclasses import dataclass

import sympy

from priorwise.calculus import blocks
from priorwise.calculus.block_expectation import block_entropy, block_expectation
from priorwise.calculus.convergence import has_expectation, is_real_everywhere, sections
from priorwise.calculus.deadline import within
from priorwise.calculus.expectation import expectation
from priorwise.calculus.families import GAUSSIAN, Family, get_family
from priorwise.calculus.growth import Asymptotics, X
from priorwise.calculus.parser import parse
from priorwise.calculus.printer import to_text
from priorwise.calculus.rationals import fixed_scale, without_floats
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import SIGMA, THETA, indexed, is_block
from priorwise.errors import ObjectiveError

_SECONDS = 5.0


@dataclass(frozen=True)
class Divergence:
    """The penalty closed + E_q[remainder(theta)]. From `kl`, it is KL(q, exp(log_prior))."""

    closed: sympy.Expr
    remainder: sympy.Expr = sympy.S.Zero
    log_prior: sympy.Expr | None = None
    family: Family | None = None

    def __str__(self) -> str:
        return to_text(self.closed) + (f" + E[{to_text(self.remainder)}]" if self.remainder else "")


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
    text = isinstance(log_prior, str)
    prior = parse(log_prior, ("theta",)) if text else without_floats(sympy.S.One * log_prior)
    scale = SIGMA if sigma is None else fixed_scale(sigma)
    if full_covariance:
        require_gaussian(family)
    if is_block(prior):
        return block_kl(prior, family, blocks.coordinates(prior, dimension), full_covariance, scale)
    require_expectation(prior, family, scale, prior)
    try:
        closed, rest = within(_SECONDS, lambda: _split(-prior, family, scale))
    except Undecided:
        closed, rest = sympy.S.Zero, -prior
    return Divergence(closed - family.entropy.xreplace({SIGMA: scale}), rest, prior, family)


def require_gaussian(family: Family) -> None:
    if family != GAUSSIAN:
        raise ObjectiveError(
            f"Only the gaussian family has a covariance Sigma, and this is {family}."
        )


def _require_block_expectation(log_prior: sympy.Expr, family: Family, sigma: sympy.Expr) -> None:
    """Refuses a log-prior in `theta[i]` whose KL is seen to diverge."""

    def check() -> None:
        lines = {
            line: part
            for own, part in blocks.by_indices(log_prior).items()
            for line in (sections(part, own, family, sigma) if own else ())
        }
        for line, part in lines.items():
            require_expectation(line, family, sigma, part)

    with contextlib.suppress(Undecided):
        within(_SECONDS, check)


def require_expectation(
    line: sympy.Expr, family: Family, sigma: sympy.Expr, log_prior: sympy.Expr
) -> None:
    """`line` is the log-prior, or a section of it."""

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


def _split(function: sympy.Expr, family: Family, sigma: sympy.Expr) -> tuple[sympy.Expr, ...]:
    """Terms that cancel far out, as the horseshoe's do, stay together for quadrature."""
    closed, rest = expectation(function, family, sigma)
    if rest != 0 and closed.free_symbols and _cancels(function, rest):
        return sympy.S.Zero, function
    return closed, rest


def _cancels(total: sympy.Expr, part: sympy.Expr) -> bool:
    far = Asymptotics()
    try:
        leads = [far.leading(far.smooth(f.xreplace({THETA: X}))) for f in (part, total - part)]
        return far.compare(*leads) == 0 and sympy.expand(leads[0].size + leads[1].size) == 0
    except Undecided:
        return False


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
        closed = blocks.diagonal(closed, block).xreplace({indexed(SIGMA, i): sigma for i in block})
    closed = blocks.with_variances(closed, block) if full else closed
    return Divergence(closed, rest, log_prior, family)
