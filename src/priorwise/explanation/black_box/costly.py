"""The verdict on a divergence that has no closed form, where every value costs an integral.

The divergence's own prior says where to look, so a few points do the work of a search.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.calculus.deadline import within
from priorwise.calculus.finding import Refusal
from priorwise.calculus.free_scale import NO_ENTROPY
from priorwise.calculus.rationals import rational
from priorwise.calculus.signs import Undecided
from priorwise.calculus.symbols import without_constant
from priorwise.errors import PriorwiseError
from priorwise.explanation.black_box.case import Case
from priorwise.explanation.black_box.commutation import both_orders, entropy_of
from priorwise.explanation.black_box.numerical import ILL_POSED
from priorwise.explanation.results import Explanation
from priorwise.explanation.setting import trainable
from priorwise.explanation.symbolic import log_prior_of
from priorwise.objective.divergences import Gamma, Renyi
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.penalties import KL, Penalty

_PRECISION = 1e-8  # of a divergence's own quadrature


@torch.no_grad()
def audit_divergence(
    penalty: Penalty,
    divergence: Divergence,
    family: calculus.Family,
    sigma: float | None,
    time_limit: float,
) -> Explanation:
    """Explains a penalty of which `divergence` is a term."""
    case, each = Case(family, sigma), functools.partial(penalty.each, family=trainable(family))
    if sigma is not None:
        return Explanation(case.undecided(ILL_POSED).analysis, function=each)
    law = divergence.first_prior(trainable(family))
    mu = law.theta(law.centre + law.scale * law.scale.new_tensor([0.3, -1.1, 1.7]))[0]
    unit = min(float(law.scale), 1.0) if family.multiplicative else float(law.scale)
    try:
        refusal = within(time_limit, lambda: _refute(each, mu, unit, family))
    except Undecided as doubt:
        return Explanation(case.undecided(doubt).analysis, function=each)
    analysis = case.refused(refusal)
    if (log_prior := _repair(penalty, family)) is not None:
        with contextlib.suppress(PriorwiseError):
            repair = calculus.kl(log_prior, family)
            analysis = dataclasses.replace(analysis, repair=repair, repair_log_prior=log_prior)
    return Explanation(analysis, function=each)


@torch.no_grad()
def _refute(
    penalty: Callable[[Tensor, Tensor], Tensor], mu: Tensor, unit: float, family: calculus.Family
) -> Refusal:
    """Reads the temperature off tiny scales, then at ordinary ones. A KL has only one."""
    entropy = entropy_of(family)
    tiny = torch.broadcast_tensors(mu[:, None], unit * mu.new_tensor([1e-3, 1e-4, 1e-5]))
    values = penalty(*tiny)
    slopes = -values.diff() / entropy(*tiny).diff()
    if slopes.isfinite().all():
        temperature = slopes.median()
        if not ((slopes - temperature).abs() < 0.2 * temperature).all():
            return dataclasses.replace(NO_ENTROPY, residual=1.0)
        sigma = unit * mu.new_tensor([0.3, 0.2, 0.1])
        own, per_unit = (both_orders(f, mu, sigma, family, _PRECISION) for f in (penalty, entropy))
        readings = own.diff() / per_unit.diff() / temperature
        if (spread := float((readings - readings.T).nan_to_num(0, 0, 0).max())) > 1e-3:
            return Refusal("depends-on-scale", "each point has a temperature of its own", spread)
    elif values.isposinf().all():
        return dataclasses.replace(NO_ENTROPY, residual=1.0)
    raise Undecided("the few values that there is time for do not tell it from a KL")


def _repair(penalty: Penalty, family: calculus.Family) -> sympy.Expr | None:
    """For KL, Renyi and Gamma, whose limits as sigma tends to 0 are multiples of log-densities."""
    log_weight = sympy.log(calculus.THETA) if family.multiplicative else 0
    total = -log_weight
    for weight, term in penalty.terms:
        if not isinstance(term, KL | Renyi | Gamma):
            return None
        if (log_prior := log_prior_of(KL(term.prior), family)) is None:
            return None
        order = 1 if isinstance(term, KL) else rational(term.order)
        power = order if isinstance(term, Gamma) else 1
        total += rational(weight) * (power * log_prior + log_weight) / order
    return without_constant(sympy.expand_mul(total, deep=False))
