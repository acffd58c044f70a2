"""A proper log-prior as a torch distribution: one of torch's if it matches, or else one of ours."""

import contextlib
import math
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, MultivariateNormal, constraints

from priorwise.calculus import THETA
from priorwise.calculus.account.priors import candidates
from priorwise.calculus.formula import blocks, symbols
from priorwise.formulas import evaluate
from priorwise.objective.priors import LogDensity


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
    for name, arguments in candidates(log_prior, positive):
        kind = getattr(distributions, name)
        with contextlib.suppress(TypeError, ValueError):  # one is a symbol, or out of range
            return kind(*(torch.tensor(float(x), dtype=torch.float64) for x in arguments))
    return None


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
