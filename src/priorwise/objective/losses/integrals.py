"""The integral of a density to the power 1 + c, which the robust losses need."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as d
from torch.nn import functional

from priorwise.formulas.tensors import widest_dtype
from priorwise.objective.losses.constants import constant
from priorwise.objective.losses.densities import (
    LogRatePoisson,
    SharedStudentT,
    poisson_log_mass,
    student_log_area,
)

_NODES = 64
_POISSON_REACH = 8  # sds on either side of the rate


@functools.singledispatch
def log_power_integral(p: d.Distribution, c: float) -> Tensor:
    """Its log, in the batch shape. It raises NotImplementedError if there is no sure way.

    Without a closed form it is a sum over a finite support, or E[p**c] over the quantiles.
    """
    if p.has_enumerate_support:
        return ((1 + c) * p.log_prob(p.enumerate_support())).logsumexp(0)
    if p.event_shape:
        raise NotImplementedError
    like = _a_parameter(p)
    levels, log_weights = (
        constant(values, like).view(-1, *[1] * len(p.batch_shape)) for values in _quantile_rule()
    )
    return (c * p.log_prob(p.icdf(levels)) + log_weights).logsumexp(0)


def _a_parameter(p: d.Distribution) -> Tensor:
    for value in vars(p).values():
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
        if isinstance(value, d.Distribution):
            return _a_parameter(value)
    raise NotImplementedError


@functools.cache
def _quantile_rule() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Gauss-Legendre on (0, 1), crowded toward both ends, where the integrand is not smooth."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    t = (nodes + 1) / 2
    return tuple((t**2 * (3 - 2 * t)).tolist()), tuple(np.log(3 * t * (1 - t) * weights).tolist())


@log_power_integral.register
def _independent(p: d.Independent, c: float) -> Tensor:
    return log_power_integral(p.base_dist, c).reshape(*p.batch_shape, -1).sum(-1)


@log_power_integral.register
def _categorical(p: d.Categorical, c: float) -> Tensor:
    return ((1 + c) * p.logits).logsumexp(-1)


@log_power_integral.register
def _bernoulli(p: d.Bernoulli, c: float) -> Tensor:
    return (1 + c) * functional.logsigmoid(p.logits) - functional.logsigmoid((1 + c) * p.logits)


@log_power_integral.register(d.Normal)
@log_power_integral.register(d.MultivariateNormal)
@log_power_integral.register(d.LowRankMultivariateNormal)
def _normal(p: d.Distribution, c: float) -> Tensor:
    return -c * p.entropy() + p.event_shape.numel() * (c - math.log1p(c)) / 2


@log_power_integral.register(d.Laplace)
@log_power_integral.register(d.Exponential)
def _exponential_tails(p: d.Distribution, c: float) -> Tensor:
    return -c * p.entropy() + c - math.log1p(c)


@log_power_integral.register(d.StudentT)
@log_power_integral.register(SharedStudentT)
def _student(p: Any, c: float) -> Tensor:
    standard = student_log_area(p.df, 1 + c) - (1 + c) * student_log_area(p.df, 1.0)
    return standard.to(p.scale.dtype) - c * p.scale.log()


@log_power_integral.register
def _gamma(p: d.Gamma, c: float) -> Tensor:
    shape = (1 + c) * p.concentration - c  # the integral is infinite unless this is positive
    ratio = torch.lgamma(shape.clamp(min=0)) - (1 + c) * torch.lgamma(p.concentration)
    return ratio + c * p.rate.log() - shape * math.log1p(c)


@log_power_integral.register
def _poisson(p: d.Poisson, c: float) -> Tensor:
    """A sum over a fixed number of counts. Where they must skip some, the terms vary so
    smoothly that the error is exponentially small, as with the trapezoid rule."""
    log_rate = p.log_rate if isinstance(p, LogRatePoisson) else p.rate.log()
    log_rate = log_rate.to(widest_dtype(log_rate))[..., None]
    rate = log_rate.detach().exp()
    reach = _POISSON_REACH * (rate.sqrt() + 1)
    first = (rate - reach).clamp(min=0).floor()
    stride = ((rate + reach - first) / _NODES).ceil()
    counts = first + stride * torch.arange(_NODES, device=rate.device)
    terms = (1 + c) * poisson_log_mass(counts, log_rate) + stride.log()
    return terms.logsumexp(-1).to(p.rate.dtype)
