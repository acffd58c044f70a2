"""What torch's distributions lack: accuracy in float32, cdfs, and integrals of their powers."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as d
from torch.distributions import constraints
from torch.nn import functional

from priorwise._util.devices import widest_dtype
from priorwise.formulas.matrices import constant

_NODES = 64
_POISSON_SDS = 8  # how far on either side of the rate a sum over counts goes


def elementwise(distribution: d.Distribution) -> d.Distribution:
    """The distribution inside any `Independent` wrappers, which only sum its log-densities."""
    while isinstance(distribution, d.Independent):
        distribution = distribution.base_dist
    return distribution


def support_of(distribution: d.Distribution) -> constraints.Constraint:
    """The distribution's support, or the real line if it declares none."""
    try:
        return distribution.support or constraints.real
    except NotImplementedError:
        return constraints.real


class LogRatePoisson(d.Poisson):
    """A Poisson given by its log-rate, so that a rate which underflows still has a gradient."""

    def __init__(self, log_rate: Tensor) -> None:
        super().__init__(log_rate.exp(), validate_args=False)
        self.log_rate = log_rate

    def log_prob(self, value: Tensor) -> Tensor:
        wide = widest_dtype(self.rate)
        return _poisson_log_mass(value.to(wide), self.log_rate.to(wide)).to(self.rate.dtype)


def _poisson_log_mass(count: Tensor, log_rate: Tensor) -> Tensor:
    """log P(count). Its terms grow as count * log(count) and nearly cancel, so use a wide dtype."""
    return count * log_rate - log_rate.exp() - torch.lgamma(count + 1)


class LogMeanNegativeBinomial(d.NegativeBinomial):
    """Torch's distribution, with a `log_prob` that rounding cannot spoil.

    Torch's is off by whole nats at a large concentration, and an optimiser finds those errors.
    """

    def __init__(self, log_mean: Tensor, log_size: Tensor) -> None:
        super().__init__(log_size.exp(), logits=log_mean - log_size, validate_args=False)
        self.log_mean, self.log_size = log_mean, log_size

    def log_prob(self, value: Tensor) -> Tensor:
        wide = widest_dtype(self.log_mean)
        log_size = self.log_size.to(wide).clamp(max=math.log(_largest_shape(wide)))
        size, count, logit = log_size.exp(), value.to(wide), self.log_mean.to(wide) - log_size
        ways = torch.lgamma(size + count) - torch.lgamma(size) - torch.lgamma(count + 1)
        odds = size * functional.logsigmoid(-logit) + count * functional.logsigmoid(logit)
        return (ways + odds).to(self.log_mean.dtype)


def _largest_shape(dtype: torch.dtype) -> float:
    """The concentration or degrees of freedom beyond which only rounding changes a density."""
    return torch.finfo(dtype).eps ** -0.5


class SharedStudentT(d.Distribution):
    """Student's t with one `df` for all elements, whose normaliser stays accurate at large `df`.

    Its `mean` is its centre, even where df <= 1.
    """

    support = constraints.real

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc.shape, validate_args=False)
        self.df, self.loc, self.scale = df, loc, scale.expand_as(loc)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * self.df / (self.df - 2).clamp(min=0)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        log_area = _student_log_area(self.df, 1.0).to(z.dtype)
        return -(self.df + 1) / 2 * torch.log1p(z.square() / self.df) - self.scale.log() - log_area

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return d.StudentT(self.df, self.loc, self.scale).sample(sample_shape)

    def __repr__(self) -> str:
        return f"StudentT(df={self.df}, shape={tuple(self.batch_shape)})"


def _student_log_area(df: Tensor, power: float) -> Tensor:
    """The log of the integral of (1 + z**2 / df)**(-power * (df + 1) / 2), in a wide dtype."""
    df = df.to(widest_dtype(df))
    df = df.clamp(max=_largest_shape(df.dtype))
    exponent = power * (df + 1) / 2
    return (math.pi * df).log() / 2 + torch.lgamma(exponent - 0.5) - torch.lgamma(exponent)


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
        return _cdf_in_support(distribution, value)
    possible = _possible_value(distribution, support).to(value)
    found = _cdf_in_support(distribution, value.where(inside, possible))
    return found.where(inside, (value > possible).to(found.dtype))


def _possible_value(distribution: d.Distribution, support: Any) -> Tensor:
    """Any value in the support, to stand in for those outside it."""
    if support.is_discrete:
        return torch.as_tensor(getattr(support, "lower_bound", 0))
    support = getattr(support, "base_constraint", support)  # a mixture's is its components'
    return d.transform_to(support)(torch.zeros((), device="cpu"))


@functools.singledispatch
def _cdf_in_support(distribution: d.Distribution, value: Tensor) -> Tensor:
    return distribution.cdf(value)


@_cdf_in_support.register
def _transformed_cdf(p: d.TransformedDistribution, value: Tensor) -> Tensor:
    if type(p).cdf is not d.TransformedDistribution.cdf:
        return p.cdf(value)
    # Torch's cdf raises where rounding takes a far value out of the base's support.
    sign: Any = 1
    for transform in reversed(p.transforms):
        value, sign = transform.inv(value), sign * transform.sign
    return 0.5 + sign * (cdf(p.base_dist, value) - 0.5)


@_cdf_in_support.register(d.StudentT)
@_cdf_in_support.register(SharedStudentT)
def _student_cdf(t: Any, value: Tensor) -> Tensor:
    return _by_scipy("stdtr", t.df, (value - t.loc) / t.scale)


@_cdf_in_support.register
def _poisson_cdf(p: d.Poisson, value: Tensor) -> Tensor:
    return _by_scipy("pdtr", value, p.rate)


@_cdf_in_support.register
def _negative_binomial_cdf(p: d.NegativeBinomial, value: Tensor) -> Tensor:
    return _by_scipy("betainc", p.total_count, value + 1, torch.sigmoid(-p.logits))


@_cdf_in_support.register
def _binomial_cdf(p: d.Binomial, value: Tensor) -> Tensor:
    below = _by_scipy("betainc", p.total_count - value, value + 1, torch.sigmoid(-p.logits))
    return below.where(value < p.total_count, 1.0)


@_cdf_in_support.register
def _geometric_cdf(p: d.Geometric, value: Tensor) -> Tensor:
    return -torch.expm1((value + 1) * torch.log1p(-p.probs))


@_cdf_in_support.register
def _beta_cdf(p: d.Beta, value: Tensor) -> Tensor:
    return _by_scipy("betainc", p.concentration1, p.concentration0, value)


def _by_scipy(name: str, *arguments: Tensor) -> Tensor:
    from scipy import special  # slow to import, and most fits never need it

    function = getattr(special, name)
    result = function(*(argument.detach().cpu().double().numpy() for argument in arguments))
    return torch.as_tensor(result).to(arguments[-1])


@functools.singledispatch
def log_power_integral(p: d.Distribution, c: float) -> Tensor:
    """The log of the integral of p**(1 + c), in the batch shape, which the robust losses need.

    Without a closed form it is a sum over a finite support, or E[p**c] over the quantiles.
    It raises NotImplementedError if neither applies.
    """
    if p.has_enumerate_support:
        return ((1 + c) * p.log_prob(p.enumerate_support())).logsumexp(0)
    if p.event_shape:
        raise NotImplementedError
    like = _any_parameter(p)
    levels, log_weights = (
        constant(values, like).view(-1, *[1] * len(p.batch_shape)) for values in _quantile_rule()
    )
    log_powers = c * p.log_prob(p.icdf(levels))
    return (log_powers + log_weights).logsumexp(0).masked_fill(_has_pole(log_powers), math.inf)


def _has_pole(log_powers: Tensor) -> Tensor:
    """Whether p**c grows as fast as 1/u toward either end, which a finite sum would not show."""
    levels, outer, inner = _quantile_rule()[0], 2, 6  # further out, float32 cannot tell u from 1
    rises = (log_powers[outer] - log_powers[inner], log_powers[~outer] - log_powers[~inner])
    return torch.maximum(*rises) >= 0.999 * math.log(levels[inner] / levels[outer])


def _any_parameter(p: d.Distribution) -> Tensor:
    """One of the distribution's tensors, for its dtype and device."""
    for value in vars(p).values():
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
        if isinstance(value, d.Distribution):
            return _any_parameter(value)
    raise NotImplementedError


@functools.cache
def _quantile_rule() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Gauss-Legendre nodes and log-weights on (0, 1), crowded toward the ends, where p**c bends."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    t = (nodes + 1) / 2
    return tuple((t**2 * (3 - 2 * t)).tolist()), tuple(np.log(3 * t * (1 - t) * weights).tolist())


@log_power_integral.register
def _independent_integral(p: d.Independent, c: float) -> Tensor:
    return log_power_integral(p.base_dist, c).reshape(*p.batch_shape, -1).sum(-1)


@log_power_integral.register
def _categorical_integral(p: d.Categorical, c: float) -> Tensor:
    return ((1 + c) * p.logits).logsumexp(-1)


@log_power_integral.register
def _bernoulli_integral(p: d.Bernoulli, c: float) -> Tensor:
    return (1 + c) * functional.logsigmoid(p.logits) - functional.logsigmoid((1 + c) * p.logits)


@log_power_integral.register(d.Normal)
@log_power_integral.register(d.MultivariateNormal)
@log_power_integral.register(d.LowRankMultivariateNormal)
def _normal_integral(p: d.Distribution, c: float) -> Tensor:
    return -c * p.entropy() + p.event_shape.numel() * (c - math.log1p(c)) / 2


@log_power_integral.register(d.Laplace)
@log_power_integral.register(d.Exponential)
def _exponential_tails_integral(p: d.Distribution, c: float) -> Tensor:
    return -c * p.entropy() + c - math.log1p(c)


@log_power_integral.register(d.StudentT)
@log_power_integral.register(SharedStudentT)
def _student_integral(p: Any, c: float) -> Tensor:
    standard = _student_log_area(p.df, 1 + c) - (1 + c) * _student_log_area(p.df, 1.0)
    return standard.to(p.scale.dtype) - c * p.scale.log()


@log_power_integral.register
def _gamma_integral(p: d.Gamma, c: float) -> Tensor:
    shape = (1 + c) * p.concentration - c  # the integral is infinite unless this is positive
    ratio = torch.lgamma(shape.clamp(min=0)) - (1 + c) * torch.lgamma(p.concentration)
    return ratio + c * p.rate.log() - shape * math.log1p(c)


@log_power_integral.register
def _poisson_integral(p: d.Poisson, c: float) -> Tensor:
    """A sum over a fixed number of counts.

    Where it must skip some, the terms vary so smoothly that the error is exponentially small, as
    with the trapezoid rule.
    """
    log_rate = p.log_rate if isinstance(p, LogRatePoisson) else p.rate.log()
    log_rate = log_rate.to(widest_dtype(log_rate))[..., None]
    rate = log_rate.detach().exp()
    half_width = _POISSON_SDS * (rate.sqrt() + 1)
    first = (rate - half_width).clamp(min=0).floor()
    stride = ((rate + half_width - first) / _NODES).ceil()
    counts = first + stride * torch.arange(_NODES, device=rate.device)
    terms = (1 + c) * _poisson_log_mass(counts, log_rate) + stride.log()
    return terms.logsumexp(-1).to(p.rate.dtype)
