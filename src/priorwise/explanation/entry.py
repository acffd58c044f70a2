"""`explain` and `solve`, which choose how each kind of penalty is analysed."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from torch import Tensor
from torch.distributions import Distribution

from priorwise import calculus
from priorwise._util.checks import count, number
from priorwise.calculus.formula.deadline import checked_time_limit
from priorwise.errors import ObjectiveError
from priorwise.explanation.black_box import audit_divergence, audit_function, audit_kls
from priorwise.explanation.results import Explanation, Solution
from priorwise.explanation.setting import analyse_penalty, read_setting, trainable
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Family
from priorwise.objective.penalties import Grouped, Penalty
from priorwise.objective.penalties.penalty import Sum, of_mu_and_sigma
from priorwise.objective.priors import Prior

_AUDIT_TIME_LIMIT = 30.0  # seconds
_DEFAULT_FAN_IN = 100


def explain(
    penalty: Any,
    family: Any = "gaussian",
    sigma: float | None = None,
    constants: Mapping[str, float] | None = None,
    *,
    rows: int | None = None,
    dimension: int | None = None,
    time_limit: float | None = None,
) -> Explanation:
    """Tells whether a penalty is a KL divergence to some prior: if so which, and if not, a repair.

    It looks for a prior, a temperature T and a constant K with r(q) + K = T * KL(q, prior) for
    every q in the family. The penalty is Bayesian if T is 1.

    `penalty` is a name such as "weight decay 1e-4", a formula in `mu` and `sigma`, a `Penalty`, or
    a torch function `r(mu, sigma)`. It is read as standing beside a summed loss; if it stood beside
    a mean loss, give the number of `rows`. A `sigma` fixes the scale. Names without a value in
    `constants` stay symbolic. `dimension` is the size of the block that `norm(mu)` is taken over
    (Wolinski et al., Theorem 1). What is not settled in `time_limit` seconds of processor time, by
    default 4.5, or 30 without a formula, is undecided.

    >>> explain("mu**2/2").repair
    KL(Normal(0, 1))
    >>> explain("mu**2/2", sigma=0.5).prior
    Normal(loc: 0.0, scale: 1.0)
    """
    family, sigma = read_setting(family, sigma)
    seconds = calculus.TIME_LIMIT if time_limit is None else checked_time_limit(time_limit)
    audit_seconds = time_limit or _AUDIT_TIME_LIMIT
    options: dict[str, Any] = {
        "constants": constants,
        "dimension": dimension,
        "time_limit": seconds,
    }
    as_given: dict[str, Any] = options | {"time_limit": time_limit}  # to pass on to `explain`
    if isinstance(penalty, str | sympy.Expr):
        return _from_account(calculus.explain(penalty, family, sigma, rows=rows, **options))
    if isinstance(penalty, Distribution | Prior):
        raise ObjectiveError(f"{penalty!r} is a prior. Its penalty is pw.KL(prior).")
    if not callable(penalty):
        raise ObjectiveError(
            f"{penalty!r} is not a penalty. Give a name such as 'L1', a formula such as "
            "'mu**2/2', a function of mu and sigma, or pw.KL(prior)."
        )
    if isinstance(penalty, Penalty) and penalty.grouping:
        return _explain_one_group(penalty, family, sigma, as_given | {"rows": rows})
    if rows is not None:
        explanation = explain(_times(count("rows", rows), penalty), family, sigma, **as_given)
        explanation.reading = {"row_count": rows}
        return explanation
    if isinstance(penalty, Penalty) and penalty.given_function is not None:
        penalty = penalty.given_function
    if not isinstance(penalty, Penalty):
        return audit_function(penalty, family, sigma, audit_seconds)
    terms = [term for _, term in penalty.terms]
    if any(term.is_on_function for term in terms):
        raise ObjectiveError(
            "FunctionKL is a KL already, to a Gaussian process on the model's outputs. What that "
            "means for a weight depends on the whole network, so there is no prior on one to find."
        )
    if any(map(_depends_on_fan_in, terms)):
        return _explain_one_layer(penalty, family, sigma, as_given)
    if analysis := analyse_penalty(penalty, family, sigma, **options):
        return Explanation(analysis, _given_prior(penalty, analysis))

    # Some term has no formula.
    if all(term.kl_prior is not None for term in terms):
        product = audit_kls(penalty.terms, family, sigma)
        prior = _given_prior(penalty, product.analysis) or product.prior
        each = functools.partial(penalty.each, family=trainable(family))
        return Explanation(product.analysis, prior, function=each)
    if family.has_scale and any(term.is_divergence for term in terms):
        return audit_divergence(penalty, family, sigma, audit_seconds)
    return audit_function(_as_function(penalty, trainable(family)), family, sigma, audit_seconds)


def solve(
    template: str | sympy.Expr,
    family: Any = "gaussian",
    constants: Mapping[str, float] | None = None,
    *,
    dimension: int | None = None,
    time_limit: float = calculus.TIME_LIMIT,
) -> Solution:
    """Finds what the unknown functions of `sigma` in a penalty must be for it to be a KL.

    >>> solution = solve("a(sigma) + b(sigma)*mu**2/2")
    >>> solution.functions["b"], solution.at(b0=4).prior
    (b0, Normal(loc: 0.0, scale: 0.5))
    """
    marginal, sigma = read_setting(family, None)
    if sigma:
        raise ObjectiveError(f"{family!r} fixes sigma, so no function of it is left to solve for.")
    solved = calculus.solve(
        template, marginal, constants, dimension=dimension, time_limit=time_limit
    )
    return Solution(solved, dimension)


def _explain_one_group(
    penalty: Any, family: calculus.Family, sigma: float | None, options: dict[str, Any]
) -> Explanation:
    """Explains a grouped penalty by one of its groups. The repair is grouped in the same way."""
    on_one_group, groups = penalty.grouping
    if isinstance(groups, int) and options["dimension"] is None:
        options = options | {"dimension": groups}
    one = explain(on_one_group, family, sigma, **options)
    repair = None if one.repair is None else Grouped(one.repair, groups)
    explanation = Explanation(one.analysis, repair=repair)
    explanation.reading = {**one.reading, "groups": groups}
    return explanation


def _from_account(account: calculus.Account) -> Explanation:
    """The explanation of a formula or a name. A name says how its repair is grouped."""
    explanation = Explanation(account.analysis)
    groups: Any = account.groups
    if groups and explanation.repair is not None:
        explanation = Explanation(account.analysis, repair=Grouped(explanation.repair, groups))
    asked = ("regulariser", "row_count", "groups", "is_text")
    explanation.reading = {name: getattr(account, name) for name in asked}
    return explanation


def _times(rows: int, penalty: Any) -> Any:
    """A penalty or a function, multiplied by the number of rows."""
    function = penalty.given_function if isinstance(penalty, Penalty) else penalty
    if function is not None:
        of_both = of_mu_and_sigma(function)
        return lambda mu, sigma: rows * of_both(mu, sigma)
    # In floats, rows * (1 / rows) may fall short of 1, which would count as tempering.
    return Sum(*((float(f"{rows * weight:.15g}"), term) for weight, term in penalty.terms))


def _depends_on_fan_in(term: Penalty) -> bool:
    return term.named_prior is not None and term.named_prior.depends_on_fan_in


def _explain_one_layer(
    penalty: Penalty, family: calculus.Family, sigma: float | None, options: dict[str, Any]
) -> Explanation:
    """Explains a penalty whose prior differs from layer to layer, at one stated fan-in."""
    constants = dict(options["constants"] or {})
    fan_in = number("fan_in", constants.pop("fan_in", _DEFAULT_FAN_IN), above=0)
    terms = []
    for weight, term in penalty.terms:
        if term.named_prior is not None and term.named_prior.depends_on_fan_in:
            term = term.with_prior(term.named_prior.for_fan_in(fan_in))
        terms.append((weight, term))
    options = options | {"constants": constants}
    explanation = explain(Sum(*terms), family, sigma, **options)
    detail = f"this is for a weight of fan-in {fan_in:g}; constants={{'fan_in': ...}} picks another"
    checks = (calculus.Check("one layer", True, detail), *explanation.checks)
    explanation.analysis = dataclasses.replace(explanation.analysis, checks=checks)
    return explanation


def _given_prior(penalty: Penalty, analysis: calculus.Analysis) -> Distribution | None:
    """The user's torch distribution, if the penalty is a KL to it and that is also the answer."""
    (weight, term), *others = penalty.terms
    prior = term.kl_prior
    if others or prior is None or prior.given_distribution is None or not analysis.proper:
        return None
    if analysis.temperature is None or float(analysis.temperature) != weight:
        return None
    # Positive weights see only half of a prior on the whole line.
    is_truncated = analysis.family.multiplicative and prior.at(None).support[0] < 0
    return None if is_truncated else prior.given_distribution


def _as_function(penalty: Penalty, family: Family) -> Callable[[Tensor, Tensor], Tensor]:
    """The penalty as r(mu, sigma): each weight's value if it can give them, or else their sum."""
    if penalty.is_separable(family):
        return functools.partial(penalty.each, family=family)

    def total(mu: Tensor, sigma: Tensor) -> Tensor:
        return penalty.value(Block(family, (Site("weights", tuple(mu.shape)),), mu, sigma))

    return total
