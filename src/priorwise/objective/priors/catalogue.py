"""The log-densities of torch's distributions as formulas, with their parameters as values."""

import functools

import sympy
import torch
from sympy import exp, log, loggamma, pi
from torch import distributions
from torch.distributions import Distribution

from priorwise.calculus import THETA
from priorwise.objective.distributions import elementwise
from priorwise.objective.priors.base import LINE, LOC, NORMAL, POSITIVES, SCALE, Density

_MOST_COMPONENTS = 32


@functools.cache
def _formulas() -> dict[tuple[float, float], dict[type[Distribution], sympy.Expr]]:
    """By support. Each symbol is named after the attribute that holds its value."""
    df, shape, rate = sympy.symbols("df concentration rate", positive=True)
    z = (THETA - LOC) / SCALE
    cauchy = -log(1 + (THETA - LOC) ** 2 / SCALE**2) - log(SCALE) - log(pi)
    student_constant = loggamma((df + 1) / 2) - loggamma(df / 2) - log(df * pi) / 2 - log(SCALE)
    student = -(df + 1) / 2 * log(1 + (THETA - LOC) ** 2 / (df * SCALE**2)) + student_constant
    gamma_constant = shape * log(rate) - loggamma(shape)
    return {
        LINE: {
            distributions.Normal: NORMAL,
            distributions.Laplace: -abs(THETA - LOC) / SCALE - log(SCALE) - log(2),
            distributions.Cauchy: cauchy,
            distributions.StudentT: student,
            distributions.Gumbel: -z - exp(-z) - log(SCALE),
        },
        POSITIVES: {
            distributions.Exponential: log(rate) - rate * THETA,
            distributions.Gamma: (shape - 1) * log(THETA) - rate * THETA + gamma_constant,
            distributions.InverseGamma: -(shape + 1) * log(THETA) - rate / THETA + gamma_constant,
            distributions.LogNormal: NORMAL.xreplace({THETA: log(THETA)}) - log(THETA),
            distributions.HalfNormal: NORMAL.xreplace({LOC: 0}) + log(2),
            distributions.HalfCauchy: cauchy.xreplace({LOC: 0}) + log(2),
        },
    }


def as_formula(distribution: Distribution) -> Density | None:
    """None if it is not in the catalogue, or overrides the `log_prob` that is."""
    distribution = elementwise(distribution)
    if type(distribution) is distributions.MixtureSameFamily:
        return _mixture(distribution)
    for support, table in _formulas().items():
        for kind, formula in table.items():
            if isinstance(distribution, kind) and type(distribution).log_prob is kind.log_prob:
                names = sorted(symbol.name for symbol in formula.free_symbols - {THETA})
                values = {name: getattr(distribution, name).detach() for name in names}
                return Density(formula, values, support=support)
    return None


def _mixture(mixture: distributions.MixtureSameFamily) -> Density | None:
    components = mixture.component_distribution
    shared, weights = as_formula(components), mixture.mixture_distribution.probs.detach()
    if shared is None or components.event_shape or weights.shape[-1] > _MOST_COMPONENTS:
        return None
    terms, values = [], {}
    for k in range(weights.shape[-1]):
        own = {
            symbol: sympy.Symbol(f"{symbol.name}_{k}", **symbol.assumptions0)
            for symbol in shared.log_density.free_symbols - {THETA}
        }
        for name, value in shared.values.items():
            values[f"{name}_{k}"] = torch.as_tensor(value).expand(components.batch_shape)[..., k]
        weight = sympy.Symbol(f"weight_{k}", positive=True)
        values[weight.name] = weights[..., k].clamp(min=torch.finfo(weights.dtype).tiny)
        terms.append(weight * exp(shared.log_density.xreplace(own)))
    return Density(log(sympy.Add(*terms)), values, support=shared.support)
