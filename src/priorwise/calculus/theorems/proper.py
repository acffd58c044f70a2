"""A proper prior that is close to an improper one, so that its KL can be trained."""

import contextlib
import functools
from typing import NamedTuple

import sympy

from priorwise.calculus.analysis.normaliser import normalise_over
from priorwise.calculus.analysis.signs import assuming
from priorwise.calculus.formula import blocks
from priorwise.calculus.formula.deadline import Undecided, within
from priorwise.calculus.formula.symbols import THETA, constants_of, norm, variables_of, vector

_SECONDS = 2.0
_TAILS = sympy.Rational(1, 200)  # those of a Gaussian with a standard deviation of 10
_SOFTENING = sympy.Rational(1, 10**6)


class ProperPrior(NamedTuple):
    """A log-prior with a finite integral, and in words what was changed to give it one."""

    log_prior: sympy.Expr
    change: str = ""


@functools.lru_cache(maxsize=64)
def is_proper(log_prior: sympy.Expr, block: tuple[int, ...], positive: bool) -> bool | None:
    """Whether exp(log_prior) has a finite integral, for suitable constants. None if unknown."""
    joint = blocks.in_coordinates(log_prior, list(block))
    with contextlib.suppress(Undecided), assuming(constants_of(joint)):
        return within(_SECONDS, lambda: normalise_over(joint, list(block), positive, False)).proper
    return None


def made_proper(
    log_prior: sympy.Expr, block: tuple[int, ...], positive: bool
) -> ProperPrior | None:
    """The prior with the least change that is shown to make it proper. None if none does.

    An integral diverges far out, which broad tails cure, or at a pole, which must be softened.

    >>> made_proper(-sympy.log(THETA**2), (), False).log_prior
    -log(theta**2 + 1/1000000)
    """
    tails = log_tails(block, positive)
    candidates = {log_prior: "", log_prior + tails: "add tails"}
    softened = _softened(log_prior)
    candidates.setdefault(softened, "soften its pole")
    candidates.setdefault(softened + tails, "add tails and soften its pole")
    found = (
        ProperPrior(*pair) for pair in candidates.items() if is_proper(pair[0], block, positive)
    )
    return next(found, None)


def log_tails(block: tuple[int, ...], positive: bool) -> sympy.Expr:
    """A broad Gaussian's log-density. For positive weights it is in their logarithms."""
    if not positive:
        return -_TAILS * (norm(THETA) if block else THETA) ** 2
    weights = vector(THETA, block) if block else [THETA]
    return -_TAILS * sympy.Add(*(sympy.log(weight) ** 2 for weight in weights))


def _softened(log_prior: sympy.Expr) -> sympy.Expr:
    """The log-prior with a little added to whatever may be 0 under a logarithm or a division."""

    def is_singular(node: sympy.Basic) -> bool:
        if not (node.func is sympy.log or (node.is_Pow and node.exp.is_negative)):
            return False
        return bool(variables_of(node)) and not node.args[0].is_positive

    def softened(node: sympy.Expr) -> sympy.Expr:
        inner, *power = node.args
        if inner.is_nonnegative:
            return node.func(inner + _SOFTENING, *power)
        return (inner**2 + _SOFTENING) ** (power[0] / 2) if power and power[0].is_even else node

    return log_prior.replace(is_singular, softened)
