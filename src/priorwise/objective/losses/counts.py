"""The likelihoods of counts that vary more than a Poisson's, or are more often 0."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, constraints
from torch.nn.functional import logsigmoid

from priorwise._util.checks import number
from priorwise.errors import ModelError, ObjectiveError
from priorwise.formulas import Operations
from priorwise.formulas.matrices import Matrices, Matrix, constant
from priorwise.formulas.stirling import HALF_LOG_TAU, remainder
from priorwise.objective.distributions import LogMeanNegativeBinomial, cdf
from priorwise.objective.losses.discrete import Poisson
from priorwise.objective.losses.loss import Likelihood, LossAndGrads, ValueAndGrad, single_tensor

_FROM_INPUT = "input"


@dataclass(frozen=True, repr=False)
class NegativeBinomial(Likelihood):
    """The loss for counts of mean m = exp(output) and variance m + m**2 / concentration.

    With no `concentration`, one is learned.

    >>> NegativeBinomial(1.0)(torch.zeros(1), torch.zeros(1))
    tensor([0.6931])
    """

    concentration: float | None = None
    is_elementwise = True
    has_log_link = True

    def __post_init__(self) -> None:
        if self.concentration is not None:
            checked = number("concentration", self.concentration, above=0)
            object.__setattr__(self, "concentration", checked)

    @property
    def takes_concentration(self) -> bool:  # type: ignore[override]
        return self.concentration is None

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        fixed = self.concentration
        log_count = learned["log_concentration"] if fixed is None else constant(fixed, output).log()
        return LogMeanNegativeBinomial(output, log_count)

    @property
    def value_and_grad(self) -> ValueAndGrad:
        return functools.partial(_value_and_grad, self.concentration)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        Poisson().start(output, target)
        return {} if self.concentration else {"log_concentration": output.new_zeros(())}

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, Normal]:
        return {name: Normal(torch.ones_like(like), 2.0) for name, like in learned.items()}

    def check_targets(self, output: Any, target: Tensor) -> None:
        Poisson().check_targets(output, target)


def _value_and_grad(
    concentration: float | None,
    ops: Matrices,
    output: Matrix,
    target: Matrix,
    loss_params: Mapping[str, Matrix],
) -> LossAndGrads:
    (log_size,) = [ops.constant(math.log(concentration))] if concentration else loss_params.values()
    terms, grad, in_log_size = ops.map(_negative_binomial_terms, output, target, log_size)
    return terms, grad, dict.fromkeys(loss_params, in_log_size)


def _negative_binomial_terms(ops: Operations, log_mean: Any, count: Any, log_size: Any) -> tuple:
    """The term, and its gradients in the logarithms of the mean and of the concentration."""
    size, logit, some = ops.exp(log_size), log_mean - log_size, ops.maximum(count, 1.0)
    (of_size, size_slope), (of_total, total_slope) = (
        remainder(ops, each) for each in (size, size + count)
    )
    growth = ops.log1p(count / size)
    excess = ops.logaddexp(logit, 0.0) - growth
    of_count = count * (ops.logaddexp(-logit, 0.0) - ops.log1p(size / some)) + growth / 2
    of_count += ops.log(some) / 2 + HALF_LOG_TAU + remainder(ops, some)[0] + (of_size - of_total)
    grad = size * ops.sigmoid(logit) - count * ops.sigmoid(-logit)
    in_log_size = size * (excess + (size_slope - total_slope)) - count / (size + count) / 2 - grad
    return size * excess + ops.where(count > 0, of_count, 0.0), grad, in_log_size


class ExtraZeros(Distribution):
    """A count that is 0 with the probability sigmoid(logits), and otherwise follows `base`."""

    support = constraints.nonnegative_integer

    def __init__(self, base: Distribution, logits: Tensor) -> None:
        super().__init__(base.batch_shape, validate_args=False)
        self.base, self.logits = base, logits.expand(base.batch_shape)

    @property
    def mean(self) -> Tensor:
        return torch.sigmoid(-self.logits) * self.base.mean

    @property
    def variance(self) -> Tensor:
        spread = self.base.variance + self.logits.sigmoid() * self.base.mean.square()
        return torch.sigmoid(-self.logits) * spread

    def log_prob(self, value: Tensor) -> Tensor:
        drawn = logsigmoid(-self.logits) + self.base.log_prob(value)
        return torch.logaddexp(drawn, logsigmoid(self.logits)).where(value == 0, drawn)

    def cdf(self, value: Tensor) -> Tensor:
        return self.logits.sigmoid() + torch.sigmoid(-self.logits) * cdf(self.base, value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        drawn = self.base.sample(sample_shape)
        return drawn * (torch.rand_like(drawn) >= self.logits.sigmoid())

    def __repr__(self) -> str:
        return f"ExtraZeros({self.base!r})"


@dataclass(frozen=True, repr=False)
class ZeroInflated(Likelihood):
    """The loss for counts that are 0 with some `probability`, and otherwise follow `counts`.

    A number fixes the probability, and None learns one. With "input", the output's last axis holds
    the log-means and then as many logits of an extra zero.

    >>> ZeroInflated(probability=0.5)(torch.zeros(1), torch.zeros(1))
    tensor([0.3799])
    """

    counts: Likelihood = field(default=Poisson())
    probability: Any = None
    has_log_link = True

    def __post_init__(self) -> None:
        if not isinstance(self.counts, Poisson | NegativeBinomial):
            raise ObjectiveError(
                f"ZeroInflated takes Poisson() or NegativeBinomial(), not {self.counts!r}."
            )
        if self.probability not in (None, _FROM_INPUT):
            checked = number("probability", self.probability, above=0, below=1)
            object.__setattr__(self, "probability", checked)

    @property
    def takes_concentration(self) -> bool:  # type: ignore[override]
        return self.counts.takes_concentration

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        if self.probability == _FROM_INPUT:
            output, logits = output.chunk(2, -1)
        elif self.probability is None:
            logits = learned["logit_zero"]
        else:
            logits = constant(math.log(self.probability / (1 - self.probability)), output)
        return ExtraZeros(self.counts.distribution(output, **learned), logits)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if self.probability == _FROM_INPUT and (output.ndim < 2 or output.shape[-1] % 2):
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but {self!r} needs two "
                "outputs per target: the log-means, then the logits. Double the last layer."
            )
        own = {"logit_zero": output.new_full((), -1.0)} if self.probability is None else {}
        return self.counts.start(output, target) | own

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, Normal]:
        priors = self.counts.weak_priors(targets, learned)
        if (like := learned.get("logit_zero")) is not None:
            priors["logit_zero"] = Normal(torch.zeros_like(like), 1.7)  # nearly uniform
        return priors

    def check_targets(self, output: Any, target: Tensor) -> None:
        self.counts.check_targets(output, target)
