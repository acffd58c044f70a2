"""The KL that stands in for a penalty that has no prior."""

import sympy

from priorwise.calculus import blocks
from priorwise.calculus.divergence import Divergence, block_kl, kl
from priorwise.calculus.free_scale import candidate
from priorwise.calculus.question import Question
from priorwise.calculus.several_weights import block_candidate, coordinate_limits
from priorwise.calculus.small_scale import small_scale
from priorwise.calculus.symbols import MU, indexed, without_constant
from priorwise.calculus.waves import tidy


def repair_of(question: Question) -> Divergence | None:
    """The KL whose dependence on mu tends to the penalty's as sigma tends to 0."""
    family, block, one = question.family, question.block, sympy.S.One
    penalty = question.working(question.penalty)
    if block:
        means = [indexed(MU, index) for index in block]
        with_means = blocks.diagonal(penalty, block).as_independent(*means, as_Add=True)[1]
        limits = coordinate_limits(with_means, family, block)
        if any(limit.shape is None for limit in limits.values()):
            return None
        log_prior = block_candidate(limits, one, family)
    elif (shape := small_scale(penalty, family.multiplicative).shape) is None:
        return None
    else:
        log_prior = candidate(shape, one, family)
    log_prior = without_constant(tidy(log_prior - question.working(question.remainder)))
    full = question.full_covariance
    found = block_kl(log_prior, family, block, full) if block else kl(log_prior, family)
    closed, rest, log_prior = map(question.shown, (found.closed, found.remainder, log_prior))
    return Divergence(closed, rest, log_prior, family)
