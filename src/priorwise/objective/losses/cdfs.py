"""Distribution functions on the whole real line, including those that torch lacks."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch import distributions as d

from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.losses.densities import SharedStudentT


def cdf(distribution: d.Distribution, value: Tensor) -> Tensor:
    """P(Y <= value) for each element of Y. It raises NotImplementedError if none is known."""
    distribution = elementwise(distribution)
    if isinstance(distribution, d.MultivariateNormal | d.LowRankMultivariateNormal):
        distribution = d.Normal(distribution.mean, distribution.stddev)
    if distribution.event_shape:
        raise NotImplementedError
    support = support_of(distribution)
    value = value.floor() if support.is_discrete else value
    inside = support.check(value)
    if inside.all():
        return _within_support(distribution, value)
    possible = _possible_value(distribution, support).to(value)
    found = _within_support(distribution, value.where(inside, possible))
    return found.where(inside, (value > possible).to(found.dtype))


def _possible_value(distribution: d.Distribution, support: Any) -> Tensor:
    if support.is_discrete:
        return torch.as_tensor(getattr(support, "lower_bound", 0))
    support = getattr(support, "base_constraint", support)  # a mixture's is its components'
    return d.transform_to(support)(torch.zeros(()))


@functools.singledispatch
def _within_support(distribution: d.Distribution, value: Tensor) -> Tensor:
    return distribution.cdf(value)


@_within_support.register
def _transformed(p: d.TransformedDistribution, value: Tensor) -> Tensor:
    if type(p).cdf is not d.TransformedDistribution.cdf:
        return p.cdf(value)
    # Torch's own raises where rounding takes a far value out of the base's support.
    sign: Any = 1
    for transform in reversed(p.transforms):
        value, sign = transform.inv(value), sign * transform.sign
    return 0.5 + sign * (cdf(p.base_dist, value) - 0.5)


@_within_support.register(d.StudentT)
@_within_support.register(SharedStudentT)
def _student(t: Any, value: Tensor) -> Tensor:
    return _by_scipy("stdtr", t.df, (value - t.loc) / t.scale)


@_within_support.register
def _poisson(p: d.Poisson, value: Tensor) -> Tensor:
    return _by_scipy("pdtr", value, p.rate)


@_within_support.register
def _negative_binomial(p: d.NegativeBinomial, value: Tensor) -> Tensor:
    return _by_scipy("betainc", p.total_count, value + 1, torch.sigmoid(-p.logits))


@_within_support.register
def _binomial(p: d.Binomial, value: Tensor) -> Tensor:
    below = _by_scipy("betainc", p.total_count - value, value + 1, torch.sigmoid(-p.logits))
    return below.where(value < p.total_count, 1.0)


@_within_support.register
def _geometric(p: d.Geometric, value: Tensor) -> Tensor:
    return -torch.expm1((value + 1) * torch.log1p(-p.probs))


@_within_support.register
def _beta(p: d.Beta, value: Tensor) -> Tensor:
    return _by_scipy("betainc", p.concentration1, p.concentration0, value)


def _by_scipy(name: str, *arguments: Tensor) -> Tensor:
    from scipy import special  # slow to import, and most fits never need it

    function = getattr(special, name)
    result = function(*(argument.detach().cpu().double().numpy() for argument in arguments))
    return torch.as_tensor(result).to(arguments[-1])
