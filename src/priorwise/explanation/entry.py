"""`explain` and `solve`: the calculus, for everything that `fit` takes as a penalty."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.calculus.explain import checked_time_limit
from priorwise.errors import ObjectiveError
from priorwise.explanation import results
from priorwise.explanation.black_box import audit, audit_divergence, audit_kls
from priorwise.explanation.results import Explanation
from priorwise.explanation.setting import read_setting, trainable
from priorwise.explanation.symbolic import analyse_penalty
from priorwise.objective.block import Block, Site
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.families import Family
from priorwise.objective.penalties import KL, Penalty
from priorwise.objective.penalties.base import Function, Sum
from priorwise.objective.penalties.blocks import Grouped
from priorwise.objective.priors import FanIn, Prior
from priorwise.objective.priors.distribution import DistributionPrior
from priorwise.objective.priors.joint import JointNormal

_FOR_VALUES = 30.0  # seconds, where there is no formula
_USUAL_FAN_IN = 100


def explain(
    penalty: Any,
    family: Any = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    time_limit: float | None = None,
) -> Explanation:
    """Whether a penalty is a KL divergence to some prior; if so to which, and if not, a repair.

    `penalty` is a formula in `mu` and `sigma`, a `Penalty`, or a torch function `r(mu, sigma)`.
    A `sigma` fixes the scale. Names without a value in `constants` stay symbolic. `dimension` is
    the size of the block that `norm(mu)` is taken over (Wolinski et al., Theorem 1). What is not
    settled in `time_limit` seconds, by default 4.5, or 30 without a formula, is undecided.

    >>> explain("mu**2/2").repair
    KL(Normal(0, 1))
    >>> explain("mu**2/2", sigma=0.5).prior
    Normal(loc: 0.0, scale: 1.0)
    """
    family, sigma = read_setting(family, sigma)
    seconds = calculus.TIME_LIMIT if time_limit is None else checked_time_limit(time_limit)
    options: dict[str, Any] = {
        "constants": constants,
        "dimension": dimension,
        "time_limit": seconds,
    }
    if isinstance(penalty, str | sympy.Expr):
        return Explanation(calculus.analyse(penalty, family, sigma, **options))
    if isinstance(penalty, Distribution | Prior):
        raise ObjectiveError(f"{penalty!r} is a prior. Its penalty is pw.KL(prior).")
    if not callable(penalty):
        raise ObjectiveError(
            f"{penalty!r} is not a penalty. Give a formula such as 'mu**2/2', a function of mu "
            "and sigma, or pw.KL(prior)."
        )
    if isinstance(penalty, Function):
        penalty = penalty.function
    if not isinstance(penalty, Penalty):
        return audit(penalty, family, sigma, time_limit or _FOR_VALUES)
    if isinstance(penalty, Grouped):
        return _of_groups(penalty, family, sigma, options)
    if any(isinstance(getattr(term, "prior", None), FanIn) for _, term in penalty.terms):
        return _of_one_layer(penalty, family, sigma, options | {"time_limit": time_limit})
    if found := analyse_penalty(penalty, family, sigma, **options):
        return Explanation(found, _given_prior(penalty, found))
    kls = [(weight, term) for weight, term in penalty.terms if isinstance(term, KL)]
    if len(kls) == len(penalty.terms):
        product = audit_kls(kls, family, sigma)
        prior = _given_prior(penalty, product.analysis) or product.prior
        each = functools.partial(penalty.each, family=trainable(family))
        return Explanation(product.analysis, prior, function=each)
    costly = next((term for _, term in penalty.terms if isinstance(term, Divergence)), None)
    if costly and family.has_scale:
        return audit_divergence(penalty, costly, family, sigma, time_limit or _FOR_VALUES)
    return audit(_as_function(penalty, trainable(family)), family, sigma, time_limit or _FOR_VALUES)


def _of_one_layer(
    penalty: Penalty, family: calculus.Family, sigma: float | None, options: dict[str, Any]
) -> Explanation:
    """The fan-in prior differs from layer to layer, so one layer stands for all."""
    constants = dict(options["constants"] or {})
    inputs = number("fan_in", constants.pop("fan_in", _USUAL_FAN_IN), above=0)
    terms = []
    for weight, term in penalty.terms:
        if isinstance(term, KL | Divergence) and isinstance(term.prior, FanIn):
            scale = torch.tensor(term.prior.gain / inputs**0.5, dtype=torch.float64)
            term = copy.copy(term)
            term.prior = DistributionPrior(Normal(0 * scale, scale))
        terms.append((weight, term))
    options = {**options, "constants": constants}
    found = explain(Sum(*terms), family, sigma, **options)
    detail = f"this is for a weight of fan-in {inputs:g}; constants={{'fan_in': ...}} picks another"
    checks = (calculus.Check("one layer", True, detail), *found.checks)
    found.analysis = dataclasses.replace(found.analysis, checks=checks)
    return found


def _of_groups(
    penalty: Grouped, family: calculus.Family, sigma: float | None, options: dict[str, Any]
) -> Explanation:
    """The analysis of one group, with a repair that is grouped in the same way."""
    if isinstance(penalty.groups, int) and options["dimension"] is None:
        options = options | {"dimension": penalty.groups}
    found = explain(penalty.penalty, family, sigma, **options)
    return Explanation(
        found.analysis, repair=found.repair and Grouped(found.repair, penalty.groups)
    )


def _as_function(penalty: Penalty, family: Family) -> Callable[[Tensor, Tensor], Tensor]:
    """Each weight's penalty if it can give them, and otherwise their sum."""
    if all(
        type(term).each is not Penalty.each or term.form(family, None) for _, term in penalty.terms
    ):
        return functools.partial(penalty.each, family=family)

    def function(mu: Tensor, sigma: Tensor) -> Tensor:
        return penalty.value(Block(family, (Site("weights", tuple(mu.shape)),), mu, sigma))

    return function


def solve(
    template: str | sympy.Expr,
    family: Any = "gaussian",
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    time_limit: float = calculus.TIME_LIMIT,
) -> results.Solution:
    """What the unknown functions of `sigma` in a penalty must be for it to be a KL.

    >>> solution = solve("a(sigma) + b(sigma)*mu**2/2")
    >>> solution.functions["b"], solution.at(b0=4).prior
    (b0, Normal(loc: 0.0, scale: 0.5))
    """
    marginal, sigma = read_setting(family, None)
    if sigma:
        raise ObjectiveError(f"{family!r} fixes sigma, so no function of it is left to solve for.")
    found = calculus.solve(
        template, marginal, constants, dimension=dimension, time_limit=time_limit
    )
    return results.Solution(found, dimension)


def _given_prior(penalty: Penalty, found: calculus.Analysis) -> Distribution | None:
    """The user's own distribution, if the penalty is a KL to it and that is the answer."""
    (weight, term), *others = penalty.terms
    if others or not found.proper or not isinstance(term, KL) or found.temperature is None:
        return None
    if not isinstance(term.prior, DistributionPrior | JointNormal):
        return None
    if float(found.temperature) != weight:
        return None
    halved = found.family.multiplicative and term.prior.at(None).support[0] < 0
    return None if halved else term.prior.distribution
