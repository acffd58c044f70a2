"""One weight's sample and the objective's gradients in its parameters, as elementwise formulas.

SymPy derives them from the family's and the penalty's formulas, and they run on tensors or on SIMD
vectors. Autograd supplies only the loss's gradient in the sampled weight. `fit` and `Variational`
both build their kernels from these.

A weight's parameters are its *location*, which is mu or for a positive weight log(mu), and
log(sigma).
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy

from priorwise.calculus import MU, SIGMA, THETA, Family, Z
from priorwise.formulas import Operations, Program, stabilise
from priorwise.kernels import can_jit
from priorwise.objective.families import MeanField
from priorwise.objective.families.mean_field import inside_unit
from priorwise.objective.penalties import Form
from priorwise.quadrature import features

# A kernel's values are named with these prefixes if they are the penalty's constants, or the
# places where its Monte Carlo term is sharp.
CONSTANT, FEATURE = "value ", "feature "
_MOST_FEATURES = 16
_NEAR = 5.0  # in units of sigma
_HUGE = 1e30


class WeightSample(NamedTuple):
    """One sampled weight, its standard noise, and the gradient of the batch's loss in it."""

    weight: Any
    noise: Any
    grad: Any


class WeightFormulas:
    """The formulas for weights of one mean-field `family`, under the penalty

        closed(mu, sigma) + E[remainder(theta)].

    `features` is the number of places where `remainder` is sharp: see `feature_places`.
    """

    def __init__(
        self,
        family: MeanField,
        positive: bool,
        closed: sympy.Expr,
        remainder: sympy.Expr,
        features: int,
    ) -> None:
        self.family, self.positive = family, positive
        self.closed, self.remainder = closed, remainder
        self.has_scale = family.marginal.has_scale
        self._weight = Program(family.marginal.weight)
        self._weight_grads = _differentiate(family.marginal.weight, positive)
        self._closed_grads = _differentiate(stabilise(closed), positive)
        self._monte_carlo = None
        self.jittable = can_jit(self._closed_grads)
        if remainder != 0:
            self._monte_carlo = _MonteCarloTerm(remainder, family.marginal, features)
            self.jittable &= self._monte_carlo.jittable

    def mu(self, ops: Operations, location: Any) -> Any:
        return ops.exp(location) if self.positive else location

    def weight(self, ops: Operations, mu: Any, sigma: Any, noise: Any) -> Any:
        """The weight that this standard noise gives, such as mu + sigma * noise."""
        return self._weight(ops, {"mu": mu, "sigma": sigma, Z.name: noise})[0]

    def gradients(
        self,
        ops: Operations,
        values: Mapping[str, Any],
        sigma: Any,
        samples: Sequence[WeightSample],
        loss_scale: Any = 1.0,
        noise_variance: float | None = None,
    ) -> tuple[Any, Any]:
        """The gradients of `loss_scale * mean loss + factor * penalty`, in location and log(sigma).

        `values` has the location, the factor, and the penalty's constants and features. Given the
        `noise_variance`, the penalty's gradient in log(sigma) is weighted by the squared noise.
        That has mean 1, and is a control variate for the same weighting in the loss's gradient.
        """
        factor, per_sample = values["factor"], 1 / len(samples)
        symbols = penalty_constants(values)
        symbols.update({"mu": self.mu(ops, values["location"]), "sigma": sigma})
        grad_location, grad_log_sigma = self._closed_grads(ops, symbols)
        grad_location = factor * _zero_at_cusp(ops, grad_location, symbols["mu"])
        grad_log_sigma = factor * grad_log_sigma
        if noise_variance:
            squares = sum([sample.noise * sample.noise for sample in samples])
            grad_log_sigma = grad_log_sigma * (squares * (per_sample / noise_variance))
        for sample in samples:
            symbols.update({"theta": sample.weight, Z.name: sample.noise})
            grad_weight = sample.grad * (loss_scale * per_sample)
            jacobian = self._weight_grads(ops, symbols)
            grad_location = grad_location + grad_weight * jacobian[0]
            grad_log_sigma = grad_log_sigma + grad_weight * jacobian[1]
            if self._monte_carlo is not None:
                estimates = self._monte_carlo.gradients(ops, values, symbols, jacobian)
                grad_location = grad_location + factor * per_sample * estimates[0]
                grad_log_sigma = grad_log_sigma + factor * per_sample * estimates[1]
        return grad_location, grad_log_sigma


# Equal formulas are one object, so the functions that are built on it share their machine code.
cached_formulas = functools.lru_cache(maxsize=128)(WeightFormulas)


class _MonteCarloTerm:
    """Estimates the gradients of E[f(theta)], which has no closed form, from one sample.

    Two estimators are unbiased. The pathwise one, which differentiates f at the sample, has less
    variance where f is smooth. Near a spike or a pole it is rarely huge and mostly 0, which Adam
    would misjudge. There the score-function estimator takes over, since it stays bounded.
    """

    def __init__(self, f: sympy.Expr, family: Family, features: int) -> None:
        f = stabilise(f)
        has_score = not family.multiplicative and family.support == (-sympy.oo, sympy.oo)
        self._features = features if has_score else 0
        self._derivative = Program(f.diff(THETA))
        self.jittable = can_jit(self._derivative)
        if self._features:
            self._f = Program(f)
            self._score = Program(-stabilise(family.log_density).diff(Z))
            self.jittable &= can_jit(self._f, self._score)

    def gradients(
        self,
        ops: Operations,
        values: Mapping[str, Any],
        symbols: Mapping[str, Any],
        jacobian: Sequence[Any],
    ) -> tuple[Any, Any]:
        """`symbols` has the sample, and `jacobian` its derivatives in location and log(sigma)."""
        derivative = _zero_at_pole(ops, self._derivative(ops, symbols)[0])
        if not self._features:
            return derivative * jacobian[0], derivative * jacobian[1]
        mu, sigma, z = symbols["mu"], symbols["sigma"], symbols[Z.name]
        near = ops.abs(mu - values[f"{FEATURE}0"]) < _NEAR * sigma
        for index in range(1, self._features):
            near = near | (ops.abs(mu - values[f"{FEATURE}{index}"]) < _NEAR * sigma)
        (value,) = self._f(ops, symbols)
        # Any baseline keeps the mean. This one is off the feature, where pruned weights sit.
        (baseline,) = self._f(ops, {**symbols, "theta": mu + sigma})
        excess = _zero_at_pole(ops, value - baseline)
        (score,) = self._score(ops, symbols)
        return (
            ops.where(near, excess * score / sigma, derivative * jacobian[0]),
            ops.where(near, excess * (z * score - 1), derivative * jacobian[1]),
        )


def feature_places(forms: Sequence[Form]) -> dict[str, tuple[float, ...]]:
    """The places where the forms' Monte Carlo term has a spike or a pole, by a kernel's names.

    Each has one value per form, which is infinite for a form that has fewer such places.
    """
    if forms[0].remainder == 0:
        return {}
    found = [features(form.remainder, form.values) for form in forms]
    most = max(map(len, found))
    if most > _MOST_FEATURES:
        return {}
    padded = [places + [math.inf] * (most - len(places)) for places in found]
    return {f"{FEATURE}{i}": by_form for i, by_form in enumerate(zip(*padded, strict=True))}


def penalty_constants(values: Mapping[str, Any]) -> dict[str, Any]:
    """The penalty's constants among a kernel's values, by the names that its formulas use."""
    return {
        name.removeprefix(CONSTANT): value
        for name, value in values.items()
        if name.startswith(CONSTANT)
    }


def sample_noise(formulas: Program, ops: Operations, uniform: Callable[[], Any]) -> list[Any]:
    """The values of a family's noise formulas at new uniform numbers."""
    return formulas(ops, {name: inside_unit(ops, uniform()) for name in formulas.inputs})


def _differentiate(formula: sympy.Expr, positive: bool) -> Program:
    """The derivatives in the location and in log(sigma)."""
    in_location = _derivative_in_log(formula, MU) if positive else formula.diff(MU)
    return Program(in_location, _derivative_in_log(formula, SIGMA))


def _derivative_in_log(formula: sympy.Expr, variable: sympy.Symbol) -> sympy.Expr:
    # Term by term, so that the entropy's 1/sigma cancels.
    return sympy.Add(*(variable * term for term in sympy.Add.make_args(formula.diff(variable))))


def _zero_at_cusp(ops: Operations, grad: Any, mu: Any) -> Any:
    """Gives 0 for a gradient such as sqrt(abs(mu))'s, which is 0/0 where biases often start."""
    if isinstance(grad, float):
        return grad
    return ops.where((mu == 0) & ~(ops.abs(grad) < _HUGE), 0.0, grad)


def _zero_at_pole(ops: Operations, value: Any) -> Any:
    """Gives 0 for a value that is not finite. Among billions of samples, a few hit a pole."""
    if isinstance(value, float):
        return value
    return ops.where(ops.abs(value) < _HUGE, value, 0.0)
