"""Every likelihood beside its SciPy twin, for the batteries of losses and predictions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as d

from priorwise import losses

ROWS = 5


@dataclass(frozen=True)
class Case:
    """`twin` maps outputs, as an array, to a frozen SciPy distribution."""

    loss: losses.Likelihood
    twin: Callable
    width: int = 2
    learned_values: dict = field(default_factory=dict)
    kind: str = "real"

    def outputs(self, *leading):
        generator = torch.Generator().manual_seed(0)
        shape = (*leading, ROWS, self.width)
        return 0.7 * torch.randn(shape, generator=generator, dtype=torch.float64)

    def learned(self, dtype=torch.float64):
        return {k: torch.tensor(v, dtype=dtype).log() for k, v in self.learned_values.items()}

    def targets(self, output):
        return torch.as_tensor(self.twin(output.numpy()).rvs(random_state=1))

    def log_densities(self, output, target):
        twin = self.twin(output.numpy())
        return (twin.logpdf if self.kind == "real" else twin.logpmf)(np.asarray(target))


class Softmax:
    """SciPy has no categorical distribution over a batch of rows."""

    def __init__(self, logits):
        self._log_probs = special.log_softmax(logits, -1)

    def rvs(self, random_state):
        noise = np.random.default_rng(random_state).gumbel(size=self._log_probs.shape)
        return (self._log_probs + noise).argmax(-1)

    def logpmf(self, labels):
        chosen = np.asarray(labels)[..., None] == np.arange(self._log_probs.shape[-1])
        return special.logsumexp(np.where(chosen, self._log_probs, -np.inf), -1)


def _halves(output):
    return output[..., :2], np.logaddexp(0, output[..., 2:]) + 1e-6


def _from(function, twin, kind="real"):
    return Case(losses.FromDistribution(function), twin, kind=kind)


_NOISE = {"log_noise": [0.5, 2.0]}
BUILT_IN = {
    "categorical": Case(losses.Categorical(), Softmax, 4, kind="label"),
    "bernoulli": Case(
        losses.Bernoulli(), lambda o: stats.bernoulli(special.expit(o)), kind="label"
    ),
    "poisson": Case(losses.Poisson(), lambda o: stats.poisson(np.exp(o)), kind="count"),
    "gaussian-fixed": Case(losses.Gaussian(0.3), lambda o: stats.norm(o, 0.3)),
    "gaussian-columns": Case(losses.Gaussian([0.3, 2]), lambda o: stats.norm(o, [0.3, 2])),
    "gaussian-learned": Case(losses.Gaussian(), lambda o: stats.norm(o, [0.5, 2]), 2, _NOISE),
    "gaussian-input": Case(losses.Gaussian("input"), lambda o: stats.norm(*_halves(o)), 4),
    "laplace-fixed": Case(losses.Laplace(0.3), lambda o: stats.laplace(o, 0.3)),
    "laplace-learned": Case(losses.Laplace(), lambda o: stats.laplace(o, [0.5, 2]), 2, _NOISE),
    "laplace-input": Case(losses.Laplace("input"), lambda o: stats.laplace(*_halves(o)), 4),
    "t-fixed": Case(losses.StudentT(5, 0.3), lambda o: stats.t(5, o, 0.3)),
    "t-learned": Case(
        losses.StudentT(), lambda o: stats.t(6.5, o, [0.5, 2]), 2, _NOISE | {"log_df": 6.5}
    ),
    "t-input": Case(losses.StudentT(7, "input"), lambda o: stats.t(7, *_halves(o)), 4),
}
LIKELIHOODS = BUILT_IN | {
    "gamma": _from(lambda o: d.Gamma(3.0, o.exp()), lambda o: stats.gamma(3, scale=np.exp(-o))),
    "exponential": _from(lambda o: d.Exponential(o.exp()), lambda o: stats.expon(0, np.exp(-o))),
    "gumbel": _from(lambda o: d.Gumbel(o, 0.5), lambda o: stats.gumbel_r(o, 0.5)),
    "log-normal": _from(lambda o: d.LogNormal(o, 0.5), lambda o: stats.lognorm(0.5, 0, np.exp(o))),
    "torch-t": _from(lambda o: d.Independent(d.StudentT(5.0, o), 1), lambda o: stats.t(5, o)),
    "torch-poisson": _from(
        lambda o: d.Poisson(30 * o.exp()), lambda o: stats.poisson(30 * np.exp(o)), "count"
    ),
    "binomial": _from(
        lambda o: d.Binomial(9, logits=o), lambda o: stats.binom(9, special.expit(o)), "count"
    ),
}
WITHOUT_INTEGRAL = {
    "overdispersed": Case(
        losses.NegativeBinomial(),
        lambda o: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(o))),
        learned_values={"log_concentration": 2.5},
        kind="count",
    ),
    "beta": _from(lambda o: d.Beta(1 + o.exp(), 2.0), lambda o: stats.beta(1 + np.exp(o), 2)),
    "negative-binomial": _from(
        lambda o: d.NegativeBinomial(3.0, logits=o),
        lambda o: stats.nbinom(3, special.expit(-o)),
        "count",
    ),
    "geometric": _from(
        lambda o: d.Geometric(logits=o), lambda o: stats.geom(special.expit(o), loc=-1), "count"
    ),
}
EVERY = LIKELIHOODS | WITHOUT_INTEGRAL


def over(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def row_sums(values):
    return np.reshape(values, (len(values), -1)).sum(1)
