"""A proper log-prior, in one weight or in a block, as a torch distribution."""

import math
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal, constraints

from priorwise.calculus import THETA, blocks, symbols
from priorwise.explanation.recognise import recognise
from priorwise.formulas import evaluate
from priorwise.objective.priors import LogDensity


def as_distribution(
    log_prior: sympy.Expr, positive: bool, block: Sequence[int] = ()
) -> Distribution | None:
    """None if constants lack values, or weights are coupled in a way that cannot be sampled."""
    if symbols.constants_of(log_prior):
        return None
    if not block:
        return recognise(log_prior, positive) or LogDensity(log_prior, positive=positive)
    whole = blocks.in_coordinates(log_prior, list(block))
    if not positive and (normal := _normal(whole, block)):
        return normal
    factors = {}
    for own, part in blocks.components(whole)[1].items():
        if len(own) == 1:
            factor = as_distribution(symbols.as_scalar(part, *own), positive)
        else:
            factor = None if positive else _normal(part, own) or _radial(part, own)
        if factor is None:
            return None
        factors[tuple(map(block.index, own))] = factor
    return Product(factors)


def _normal(log_prior: sympy.Expr, block: Sequence[int]) -> Distribution | None:
    weights = [symbols.indexed(THETA, index) for index in block]
    if not log_prior.is_polynomial(*weights):
        return None
    precision = torch.zeros(len(block), len(block), dtype=torch.float64)
    pull = precision[0].clone()
    for term, size in sympy.expand(log_prior).as_coefficients_dict(*weights).items():
        powers = term.as_powers_dict().items()
        match [weights.index(x) for x, power in powers if x != 1 for _ in range(power)]:
            case [i]:
                pull[i] = float(size)
            case [i, j]:
                precision[i, j] -= float(size)
                precision[j, i] -= float(size)
            case [_, _, _, *_]:
                return None
    return MultivariateNormal(torch.linalg.solve(precision, pull), precision_matrix=precision)


def _radial(log_prior: sympy.Expr, block: Sequence[int]) -> Distribution | None:
    profile = blocks.with_norms(log_prior, list(block)).xreplace({symbols.norm(THETA): THETA})
    return None if symbols.indices(profile) else Radial(profile, len(block))


class Radial(Distribution):
    """A vector whose log-density, `profile`, is a formula of its length alone."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, profile: sympy.Expr, size: int) -> None:
        super().__init__(event_shape=torch.Size([size]), validate_args=False)
        self._profile = profile
        self._length = LogDensity(profile + (size - 1) * sympy.log(THETA), positive=True)

    def log_prob(self, value: Tensor) -> Tensor:
        size, length = self.event_shape[0], torch.linalg.vector_norm(value, dim=-1)
        log_sphere = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
        shape = evaluate(self._profile, {"theta": length}, length)
        return shape - self._length.log_normaliser - log_sphere

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        direction = torch.randn(*sample_shape, *self.event_shape, dtype=torch.float64)
        direction /= torch.linalg.vector_norm(direction, dim=-1, keepdim=True)
        return direction * self._length.rsample(sample_shape)[..., None]

    @property
    def mean(self) -> Tensor:
        return (0 * self._length.mean).expand(self.event_shape)

    @property
    def variance(self) -> Tensor:
        square = self._length.variance + self._length.mean**2
        return (square / self.event_shape[0]).expand(self.event_shape)


class Product(Distribution):
    """Independent factors, each over the positions that are its key."""

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, factors: dict[tuple[int, ...], Distribution]) -> None:
        self.factors = factors
        self._order = torch.tensor([i for places in factors for i in places]).argsort()
        super().__init__(event_shape=self._order.shape, validate_args=False)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        pairs = zip(parts, self.factors.values(), strict=True)
        columns = [part if factor.event_shape else part[..., None] for part, factor in pairs]
        return torch.cat(columns, -1)[..., self._order]

    def log_prob(self, value: Tensor) -> Tensor:
        parts = [
            factor.log_prob(value[..., list(places) if factor.event_shape else places[0]])
            for places, factor in self.factors.items()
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
