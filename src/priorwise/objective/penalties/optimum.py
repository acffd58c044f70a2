"""The scale that a penalty alone prefers, which is where that of an unused weight ends up.

A fit starts its scales from it, and refuses a penalty that sends them to 0 or to infinity.
"""

import contextlib
import dataclasses
import math

import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise._util.randomness import forked_rng
from priorwise.errors import ObjectiveError, PriorwiseError
from priorwise.formulas import evaluate
from priorwise.objective.block import Block, Family, Site
from priorwise.objective.penalties.form import Form
from priorwise.objective.penalties.penalty import Penalty

_GRID_SCALES = 45
_BOUND_AGAINST = {"0": "min_sigma", "infinity": "max_sigma"}


def preferred_sigma(form: Form, family: Family, positive: bool, name: str) -> float:
    """The scale that minimises the penalty, over `mu` too. Refuses 0 and infinity.

    Where the prior differs from weight to weight, the first weight stands for all.
    """
    values = {key: _first_entry(value) for key, value in form.values.items()}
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
        raise _no_optimum_error(name, family, "0", _repair(form, family))
    if at_best[-1] and not at_best[0] and not high and form.sigma_limit.is_infinite:
        raise _no_optimum_error(name, family, "infinity", _repair(form, family))
    return float(sigma[at_best][-1])


def check_function(penalty: Penalty, family: Family, sites: tuple[Site, ...], mu: Tensor) -> None:
    """Refuses a user's function that averages, or whose gradient in sigma never changes sign."""
    for term in dict.fromkeys(t for site in sites for _, t in penalty.at_site(site).terms):
        if term.given_function is not None and _averages(term, family, mu):
            raise ObjectiveError(
                f"{term!r} averages over the weights, so it would count as much as one weight "
                "against a loss that is summed over the rows. Return each weight's cost, or "
                "their sum. For a weaker penalty, lower `factor`."
            )
    has_function = any(term.given_function is not None for _, term in penalty.terms)
    if not family.marginal.has_scale or not has_function:
        return
    extras = family.start_extras(mu)
    grads = []
    for power in range(-8, 7, 2):
        sigma = torch.full_like(mu, 10.0**power, requires_grad=True)
        with torch.enable_grad():
            value = penalty.value(Block(family, sites, mu, sigma, extras))
        grad = torch.autograd.grad(value, sigma, allow_unused=True)[0] if value.grad_fn else None
        grads.append(torch.zeros_like(sigma) if grad is None else grad)
    low, high = family.sigma_bounds
    repair = "pw.explain(function).repair"
    if not low and (torch.stack(grads) >= 0).all():
        raise _no_optimum_error(repr(penalty), family, "0", repair)
    if not high and (torch.stack(grads) < 0).all():
        raise _no_optimum_error(repr(penalty), family, "infinity", repair)


def _averages(penalty: Penalty, family: Family, like: Tensor) -> bool:
    """Whether some of the function is a mean, as it shows on 1, 2 and 4 copies of some weights.

    With k copies a sum and a mean give k * a + b, and the gradient a' + b' / k. A norm does not,
    and a maximum's b' reaches few weights.
    """
    point = torch.stack(
        [torch.linspace(-0.9, 1.3, 32, device="cpu"), torch.linspace(0.1, 0.7, 32, device="cpu")]
    ).to(like)
    values, grads = [], []
    try:
        for copies in (1, 2, 4):
            repeated = point.repeat(1, copies).requires_grad_()
            with torch.enable_grad(), forked_rng(0, like.device):
                value = penalty.each(repeated[0], repeated[1], family).sum()
            values.append(float(value.detach()))
            grads.append(torch.autograd.grad(value, repeated)[0][:, : point.shape[1]])
    except Exception:  # the user's code need not take other sizes
        return False
    first, second = grads[0] - grads[1], grads[1] - grads[2]
    follows = (first.abs() > 1e-3 * grads[0].abs()) & ((first - 2 * second).abs() < first.abs() / 8)
    growth = values[2] - values[1], 2 * (values[1] - values[0])
    is_affine = math.isclose(*growth, abs_tol=0.02 * abs(values[0]))
    return is_affine and bool(follows.any(0).float().mean() > 0.5)


def _first_entry(value: float | Tensor) -> float:
    return float(value.flatten()[0]) if isinstance(value, Tensor) else value


def _grid(form: Form, family: Family) -> tuple[Tensor, Tensor]:
    """The values of `mu` and of `sigma` to search, spread over many orders of magnitude."""
    sizes = torch.logspace(-4, 4, 17, dtype=torch.float64, device="cpu")
    mu = torch.cat([-sizes, sizes.new_tensor([0.0, *form.values.values()]), sizes])
    if not family.marginal.has_scale:
        return mu, mu.new_zeros(1)
    low, high = family.sigma_bounds
    limit = 0.99 * float(evaluate(form.sigma_limit, form.values, mu[0]))
    first, last = map(math.log10, family.sigma_range)
    sigma = torch.logspace(first, last, _GRID_SCALES, dtype=torch.float64, device="cpu")
    return mu, sigma.clamp(low, min(high or math.inf, limit))


def _check_defined(cost: Tensor, mu: Tensor, sigma: Tensor, name: str) -> None:
    """Refuses a penalty that is NaN at ordinary values of `mu` and `sigma`."""
    # Far out, NaN can be mere overflow; at 0 exactly, a removable singularity.
    ordinary = ((mu != 0) & (mu.abs() <= 1))[:, None] & (sigma <= 1) & (sigma >= sigma[-1] * 1e-12)
    undefined = (cost.isnan() & ordinary).nonzero()
    if len(undefined):
        row, column = undefined[-1]
        raise ObjectiveError(
            f"The penalty {name} is not defined at mu = {mu[row]:.3g}, sigma = "
            f"{sigma[column]:.3g}. Weights take both signs, so put abs() or a square under each "
            "log and root."
        )


def _repair(form: Form, family: Family) -> str:
    """The code of a KL to use in the penalty's place."""
    return f"pw.KL({calculus.to_text(_proper_log_prior(form, family))!r})"


def _no_optimum_error(name: str, family: Family, limit: str, repair: str) -> ObjectiveError:
    kind = f"pw.families.{type(family).__name__}"
    return ObjectiveError(
        f"The penalty {name} has no finite optimum for sigma: it lets the scale of a weight that "
        f"the data ignore go to {limit}. Use a proper repair, {repair}, or fix or bound the scale: "
        f"family={kind}(sigma=0.01) or {kind}({_BOUND_AGAINST[limit]}=...)."
    )


def _proper_log_prior(form: Form, family: Family) -> sympy.Expr:
    """The log-prior that `explain` advises in the penalty's place, or else a standard Gaussian."""
    advised = None
    if form.remainder == 0:
        values = {name: _first_entry(value) for name, value in form.values.items()}
        with contextlib.suppress(PriorwiseError):
            advised = calculus.explain(form.closed, family.marginal, None, values).advised_log_prior
    return -(calculus.THETA**2) / 2 if advised is None else advised
