"""The log-densities of torch's distributions as formulas, with their parameters as values."""

import sympy
import torch
from sympy import exp, log, loggamma, pi
from torch import distributions
from torch.distributions import Distribution

from priorwise.calculus import THETA
from priorwise.objective.priors.base import LINE, LOC, POSITIVES, SCALE, Density, normal

DF, SHAPE, RATE = sympy.symbols("df concentration rate", positive=True)
_MOST_COMPONENTS = 32

_Z = (THETA - LOC) / SCALE
_NORMAL = normal(0, 1).log_density
_CAUCHY = -log(1 + (THETA - LOC) ** 2 / SCALE**2) - log(SCALE) - log(pi)
_GAMMA_CONSTANT = SHAPE * log(RATE) - loggamma(SHAPE)

# Each symbol is named after the attribute that holds its value.
ON_THE_LINE: dict[type[Distribution], sympy.Expr] = {
    distributions.Normal: _NORMAL,
    distributions.Laplace: -abs(THETA - LOC) / SCALE - log(SCALE) - log(2),
    distributions.Cauchy: _CAUCHY,
    distributions.StudentT: -(DF + 1) / 2 * log(1 + (THETA - LOC) ** 2 / (DF * SCALE**2))
    + loggamma((DF + 1) / 2)
    - loggamma(DF / 2)
    - log(DF * pi) / 2
    - log(SCALE),
    distributions.Gumbel: -_Z - exp(-_Z) - log(SCALE),
}
ON_THE_POSITIVES: dict[type[Distribution], sympy.Expr] = {
    distributions.Exponential: log(RATE) - RATE * THETA,
    distributions.Gamma: (SHAPE - 1) * log(THETA) - RATE * THETA + _GAMMA_CONSTANT,
    distributions.InverseGamma: -(SHAPE + 1) * log(THETA) - RATE / THETA + _GAMMA_CONSTANT,
    distributions.LogNormal: _NORMAL.xreplace({THETA: log(THETA)}) - log(THETA),
    distributions.HalfNormal: _NORMAL.xreplace({LOC: 0}) + log(2),
    distributions.HalfCauchy: _CAUCHY.xreplace({LOC: 0}) + log(2),
}


def as_formula(distribution: Distribution) -> Density | None:
    """None if it is not in the catalogue, or overrides the `log_prob` that is."""
    if isinstance(distribution, distributions.Independent):
        return as_formula(distribution.base_dist)
    if type(distribution) is distributions.MixtureSameFamily:
        return _mixture(distribution)
    for table, support in ((ON_THE_LINE, LINE), (ON_THE_POSITIVES, POSITIVES)):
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
