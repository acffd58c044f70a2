"""A proper log-prior as a torch distribution: one of torch's if it matches, or else one of ours."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import sympy
import torch
from sympy import log, sqrt
from torch import Tensor, distributions
from torch.distributions import Distribution, MultivariateNormal, constraints

from priorwise.calculus import THETA
from priorwise.calculus.formula import blocks, symbols
from priorwise.formulas import evaluate
from priorwise.objective.priors import LogDensity

_MOST_OPERATIONS = 40  # in a formula that may be one of torch's
_POSITIVE_THETA = sympy.Symbol("theta", positive=True)
_Candidate = tuple[Callable[..., Distribution], Sequence[sympy.Expr]]  # a class and its arguments


def as_distribution(
    log_prior: sympy.Expr, positive: bool, block: Sequence[int] = ()
) -> Distribution | None:
    """The distribution of one weight, or of a `block` of weights, with this log-density.

    None if constants lack values, or if weights are coupled in a way that cannot be sampled.
    """
    if symbols.constants_of(log_prior):
        return None
    if not block:
        return recognise(log_prior, positive) or LogDensity(log_prior, positive=positive)
    joint = blocks.in_coordinates(log_prior, list(block))
    if not positive and (normal := _as_multivariate_normal(joint, block)):
        return normal
    factors = {}
    for indices, part in blocks.components(joint)[1].items():
        if len(indices) == 1:
            factor = as_distribution(symbols.as_scalar(part, *indices), positive)
        elif positive:
            return None
        else:
            factor = _as_multivariate_normal(part, indices) or _as_radial(part, indices)
        if factor is None:
            return None
        factors[tuple(map(block.index, indices))] = factor
    return Product(factors)


def recognise(log_prior: sympy.Expr, positive: bool) -> Distribution | None:
    """The distribution in `torch.distributions` that has this log-density, if there is one.

    >>> recognise(-2 * abs(THETA - 1), positive=False)
    Laplace(loc: 1.0, scale: 0.5)
    """
    if log_prior.free_symbols != {THETA} or sympy.count_ops(log_prior) > _MOST_OPERATIONS:
        return None
    if positive:
        log_prior = log_prior.xreplace({THETA: _POSITIVE_THETA})
    expanded = sympy.expand_mul(sympy.expand_log(log_prior))
    _, varying = expanded.as_independent(_POSITIVE_THETA, THETA, as_Add=True)
    for kind, arguments in _positive_candidates(varying) if positive else _real_candidates(varying):
        with contextlib.suppress(TypeError, ValueError):  # a parameter is out of range
            return kind(*(torch.tensor(float(x), dtype=torch.float64) for x in arguments))
    return None


def _real_candidates(log_density: sympy.Expr) -> Iterator[_Candidate]:
    """The distributions on the line whose log-density has this form."""
    if square := _completed_square(-log_density, THETA):
        a, centre, _ = square
        yield distributions.Normal, (centre, 1 / sqrt(2 * a))
    multiple, call = log_density.as_independent(THETA, as_Add=False)
    if call.func is sympy.Abs and (linear := _coefficients(call.args[0], THETA, degree=1)):
        a, b = linear
        yield distributions.Laplace, (-b / a, -1 / (multiple * abs(a)))
    if call.func is log and (square := _completed_square(call.args[0], THETA)):
        a, centre, least = square
        df = -2 * multiple - 1
        if df == 1:
            yield distributions.Cauchy, (centre, sqrt(least / a))
        yield distributions.StudentT, (df, centre, sqrt(least / (a * df)))
    rate = -log_density.coeff(THETA)
    if rate.is_number and rate != 0:  # -rate * theta - c * exp(-rate * theta)
        c = sympy.powsimp(-(log_density + rate * THETA) * sympy.exp(rate * THETA))
        if c.is_number:
            yield distributions.Gumbel, (log(c) / rate, 1 / rate)


def _positive_candidates(log_density: sympy.Expr) -> Iterator[_Candidate]:
    """The distributions on the positive numbers whose log-density has this form."""
    x = _POSITIVE_THETA
    if square := _completed_square(-log_density.xreplace({log(x): THETA}) - THETA, THETA):
        a, centre, _ = square
        yield distributions.LogNormal, (centre, 1 / sqrt(2 * a))
    # The others are power * log(x) + multiple * rest.
    power = log_density.coeff(log(x))
    multiple, rest = (log_density - power * log(x)).as_independent(x, as_Add=False)
    if rest == x and power == 0:
        yield distributions.Exponential, (-multiple,)
    if rest == x:
        yield distributions.Gamma, (power + 1, -multiple)
    if rest == 1 / x:
        yield distributions.InverseGamma, (-power - 1, -multiple)
    if rest == x**2 and power == 0:
        yield distributions.HalfNormal, (1 / sqrt(-2 * multiple),)
    is_inverse = rest.func is log and power == 0 and multiple == -1
    if is_inverse and (square := _completed_square(rest.args[0], x)):
        a, centre, least = square
        if centre == 0:
            yield distributions.HalfCauchy, (sqrt(least / a),)


def _coefficients(formula: sympy.Expr, x: sympy.Symbol, degree: int) -> list[sympy.Expr] | None:
    """Its coefficients, highest power first, if it is a polynomial of exactly this degree."""
    if formula.free_symbols != {x} or not formula.is_polynomial(x):
        return None
    coefficients = sympy.Poly(formula, x).all_coeffs()
    return coefficients if len(coefficients) == degree + 1 else None


def _completed_square(formula: sympy.Expr, x: sympy.Symbol) -> tuple[sympy.Expr, ...] | None:
    """(a, centre, least) with formula = a * (x - centre)**2 + least, if it is a quadratic."""
    if not (coefficients := _coefficients(formula, x, degree=2)):
        return None
    a, b, c = coefficients
    return a, -b / (2 * a), c - b**2 / (4 * a)


def _as_multivariate_normal(log_prior: sympy.Expr, block: Sequence[int]) -> Distribution | None:
    """The normal whose log-density is linear . theta - theta . precision theta / 2, if it is so."""
    weights = [symbols.indexed(THETA, index) for index in block]
    if not log_prior.is_polynomial(*weights):
        return None
    precision = torch.zeros(len(block), len(block), dtype=torch.float64)
    linear = torch.zeros(len(block), dtype=torch.float64)
    for monomial, coefficient in sympy.expand(log_prior).as_coefficients_dict(*weights).items():
        powers = monomial.as_powers_dict().items()
        match [weights.index(x) for x, power in powers if x != 1 for _ in range(power)]:
            case [i]:
                linear[i] = float(coefficient)
            case [i, j]:
                precision[i, j] -= float(coefficient)
                precision[j, i] -= float(coefficient)
            case [_, _, _, *_]:
                return None
    return MultivariateNormal(torch.linalg.solve(precision, linear), precision_matrix=precision)


def _as_radial(log_prior: sympy.Expr, block: Sequence[int]) -> Distribution | None:
    """The `Radial` with this log-density, if it depends on norm(theta) alone."""
    profile = blocks.with_norms(log_prior, list(block)).xreplace({symbols.norm(THETA): THETA})
    return None if symbols.indices(profile) else Radial(profile, len(block))


class Radial(Distribution):
    """The distribution of a vector whose log-density, `profile`, is a formula of its length."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, profile: sympy.Expr, size: int) -> None:
        super().__init__(event_shape=torch.Size([size]), validate_args=False)
        self._profile = profile
        self._length = LogDensity(profile + (size - 1) * sympy.log(THETA), positive=True)

    def log_prob(self, value: Tensor) -> Tensor:
        size, length = self.event_shape[0], torch.linalg.vector_norm(value, dim=-1)
        log_sphere = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
        unnormalised = evaluate(self._profile, {"theta": length}, length)
        return unnormalised - self._length.log_normaliser - log_sphere

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        direction = torch.randn(*sample_shape, *self.event_shape, dtype=torch.float64)
        direction /= torch.linalg.vector_norm(direction, dim=-1, keepdim=True)
        return direction * self._length.rsample(sample_shape)[..., None]

    @property
    def mean(self) -> Tensor:
        # It is 0 only if the length has a mean, and otherwise NaN.
        return (0 * self._length.mean).expand(self.event_shape)

    @property
    def variance(self) -> Tensor:
        square = self._length.variance + self._length.mean**2
        return (square / self.event_shape[0]).expand(self.event_shape)


class Product(Distribution):
    """The distribution of a vector with independent parts. `factors` maps positions to theirs."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, factors: dict[tuple[int, ...], Distribution]) -> None:
        self.factors = factors
        self._order = torch.tensor([i for indices in factors for i in indices]).argsort()
        super().__init__(event_shape=self._order.shape, validate_args=False)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """One tensor from each factor, as a vector in the order of the positions."""
        pairs = zip(parts, self.factors.values(), strict=True)
        columns = [part if factor.event_shape else part[..., None] for part, factor in pairs]
        return torch.cat(columns, -1)[..., self._order]

    def log_prob(self, value: Tensor) -> Tensor:
        parts = [
            factor.log_prob(value[..., list(indices) if factor.event_shape else indices[0]])
            for indices, factor in self.factors.items()
        ]
        return torch.stack(parts).sum(0)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._joined([f.sample(torch.Size(sample_shape)) for f in self.factors.values()])

    @property
    def mean(self) -> Tensor:
        return self._joined([factor.mean for factor in self.factors.values()])

    @property
    def variance(self) -> Tensor:
        return self._joined([factor.variance for factor in self.factors.values()])
