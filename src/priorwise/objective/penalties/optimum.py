"""Where a penalty sends the scale of a weight that the data ignore."""

import dataclasses
import math

import torch
from torch import Tensor

from priorwise import calculus
from priorwise.errors import ObjectiveError, PriorwiseError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Site
from priorwise.objective.families import Family
from priorwise.objective.penalties.base import Function, Penalty
from priorwise.objective.penalties.form import Form

_SCALES = 45
_TO_ZERO, _TO_INFINITY = ("0", "min_sigma"), ("infinity", "max_sigma")


def preferred_sigma(form: Form, family: Family, positive: bool, name: str) -> float:
    """The scale that minimises the penalty, over `mu` too. Refuses 0 and infinity.

    Where the prior differs from weight to weight, the first weight stands for all.
    """
    values = {key: _first(value) for key, value in form.values.items()}
    form = dataclasses.replace(form, values=values)
    mu, sigma = _grid(form, family)
    mu = mu[mu > 0] if positive else mu
    cost = form(mu[:, None].expand(-1, len(sigma)), sigma.expand(len(mu), -1), family)
    _check_defined(cost, mu, sigma, name)
    profile = cost.nan_to_num(math.inf, math.inf, -math.inf).amin(0)
    best = profile.min()
    at_best = profile <= best + 1e-9 * best.abs().nan_to_num(posinf=0)
    low, high = family.sigma_bounds
    if family.marginal.has_scale and at_best[0] and not low:
        raise ObjectiveError(_no_optimum(_repair(form, family), family, name, *_TO_ZERO))
    if at_best[-1] and not at_best[0] and not high and form.sigma_limit.is_infinite:
        raise ObjectiveError(_no_optimum(_repair(form, family), family, name, *_TO_INFINITY))
    return float(sigma[at_best][-1])


def check_function(penalty: Penalty, family: Family, sites: tuple[Site, ...], mu: Tensor) -> None:
    """As `preferred_sigma`, for a penalty with a user's function in it, from its slopes at `mu`."""
    low, high = family.sigma_bounds
    if not family.marginal.has_scale or not any(isinstance(t, Function) for _, t in penalty.terms):
        return
    slopes, extras = [], family.start_extras(mu)
    for power in range(-8, 7, 2):
        sigma = torch.full_like(mu, 10.0**power, requires_grad=True)
        with torch.enable_grad():
            value = penalty.value(Block(family, sites, mu, sigma, extras))
        found = torch.autograd.grad(value, sigma, allow_unused=True)[0] if value.grad_fn else None
        slopes.append(torch.zeros_like(sigma) if found is None else found)
    for bound, wrong, end in ((low, torch.ge, _TO_ZERO), (high, torch.lt, _TO_INFINITY)):
        if not bound and wrong(torch.stack(slopes), 0).all():
            raise ObjectiveError(
                _no_optimum("pw.explain(function).repair", family, repr(penalty), *end)
            )


def _first(value: float | Tensor) -> float:
    return float(value.flatten()[0]) if isinstance(value, Tensor) else value


def _grid(form: Form, family: Family) -> tuple[Tensor, Tensor]:
    sizes = torch.logspace(-4, 4, 17, dtype=torch.float64)
    mu = torch.cat([-sizes, sizes.new_tensor([0.0, *form.values.values()]), sizes])
    if not family.marginal.has_scale:
        return mu, mu.new_zeros(1)
    low, high = family.sigma_bounds
    limit = 0.99 * float(evaluate(form.sigma_limit, form.values, mu[0]))
    first, last = map(math.log10, family.sigma_range)
    sigma = torch.logspace(first, last, _SCALES, dtype=torch.float64)
    return mu, sigma.clamp(low, min(high or math.inf, limit))


def _check_defined(cost: Tensor, mu: Tensor, sigma: Tensor, name: str) -> None:
    # Far out, NaN can be mere overflow; at 0 exactly, a removable singularity.
    ordinary = ((mu != 0) & (mu.abs() <= 1))[:, None] & (sigma <= 1) & (sigma >= sigma[-1] * 1e-12)
    for row, column in (cost.isnan() & ordinary).nonzero()[-1:]:
        raise ObjectiveError(
            f"The penalty {name} is not defined at mu = {mu[row]:.3g}, sigma = "
            f"{sigma[column]:.3g}. Weights take both signs, so put abs() or a square under each "
            "log and root."
        )


def _repair(form: Form, family: Family) -> str:
    return f"pw.KL({_proper_repair(form, family)!r})"


def _no_optimum(repair: str, family: Family, name: str, end: str, bound: str) -> str:
    kind = f"pw.families.{type(family).__name__}"
    return (
        f"The penalty {name} has no finite optimum for sigma: it lets the scale of a weight that "
        f"the data ignore go to {end}. Use a proper repair, "
        f"{repair}, or fix or bound the scale: "
        f"family={kind}(sigma=0.01) or {kind}({bound}=...)."
    )


def _proper_repair(form: Form, family: Family) -> str:
    """The log-prior that the penalty points to, given Gaussian tails if it needs them."""
    tails = -(calculus.THETA**2) / 2
    numbers = {s: form.values[s.name] for s in form.closed.free_symbols if s.name in form.values}
    try:
        analysis = calculus.analyse(form.closed.xreplace(numbers), family.marginal)
    except PriorwiseError:
        return calculus.to_text(tails)
    for found in (analysis.repair_log_prior, analysis.log_prior):
        for candidate in () if found is None or form.remainder != 0 else (found, found + tails):
            if calculus.log_normaliser(candidate) is not None:
                return calculus.to_text(candidate)
    return calculus.to_text(tails)
