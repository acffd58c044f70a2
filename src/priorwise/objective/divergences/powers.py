"""The divergences built from the overlap J(a, b), which is the integral of q**a * prior**b.

Below the classes, log J is computed in three ways: as a formula for Gaussians, by quadrature, and
for a correlated Gaussian.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from sympy import log
from torch import Tensor

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.calculus import SIGMA
from priorwise.calculus.formula.algebra import rational
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block
from priorwise.objective.covariance import Covariance
from priorwise.objective.divergences.base import DivergencePenalty, normal_symbols
from priorwise.objective.divergences.target import Target
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.prior import SCALE
from priorwise.quadrature.log_space import Univariate, in_same_variable

_ZERO, _ONE = sympy.S.Zero, sympy.S.One
_Part = tuple[sympy.Expr, sympy.Expr, sympy.Expr]  # a coefficient, and the powers a and b


class _PowerDivergence(DivergencePenalty):
    """The sum over some parts of coefficient * log J(a, b), or of coefficient * (J(a, b) - 1)."""

    order_name: str
    in_logs: bool  # whether it sums log J
    _advice_at_zero = ""
    _same_on_logs = False  # whether changing variables from theta to log(theta) keeps its value

    def __init__(self, prior: Any, order: float, constants: Mapping[str, float] | None) -> None:
        super().__init__(prior, constants)
        name, self.order = self.order_name, number(self.order_name, order)
        if self.order == 1:
            raise ObjectiveError(f"At {name}=1, {type(self).__name__} is the KL. Use pw.KL(prior).")
        if self.order <= 0:
            raise ObjectiveError(
                f"{name} must be above 0, not {order!r}. Use 0.5 or 2{self._advice_at_zero}."
            )
        self._parts = self._parts_at(rational(self.order))
        self.remedy = (
            "A power of the prior has no finite integral, alone or against the family's tails. "
            f"Take {name} {self._safer_order()}, or a prior that has no pole and whose support and "
            "tails contain the family's."
        )

    @abstractmethod
    def _parts_at(self, k: sympy.Rational) -> tuple[_Part, ...]:
        """The parts of the sum at the order `k`."""

    @abstractmethod
    def _safer_order(self) -> str:
        """In words, where to move the order if the divergence is infinite."""

    def _closed_form(self, family: Family, target: Target) -> Form | None:
        logarithmic = family.marginal.multiplicative
        normal = target.normal(logarithmic)
        if normal is None or not family.marginal.is_gaussian:
            if any(_power_has_pole(target, float(b)) for _, _, b in self._parts):
                raise self._infinite_error(family)
            return None
        q_mean, prior_mean, values = normal_symbols(*normal, logarithmic)
        closed, sigma_limit = _ZERO, sympy.oo
        for coefficient, a, b in self._parts:
            log_j = _log_overlap_formula(a, b, q_mean, prior_mean, logarithmic)
            closed += coefficient * (log_j if self.in_logs else sympy.exp(log_j) - 1)
            if b < 0:  # q's tails must then outweigh a negative power of the prior
                sigma_limit = sympy.Min(sigma_limit, SCALE * sympy.sqrt(-a / b))
        # A fractional power of the scale would cost a log and an exp per weight and step.
        for power in sympy.ordered(closed.atoms(sympy.Pow)):
            if power.base == SCALE and not (2 * power.exp).is_Integer:
                name = f"scale_power_{len(values)}"
                values[name] = values[SCALE.name] ** float(power.exp)
                closed = closed.xreplace({power: sympy.Symbol(name, positive=True)})
        return Form(closed, values=values, sigma_limit=sigma_limit)

    def _integrate(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        log_overlaps = [
            _log_overlap_by_quadrature(float(a), float(b), family.marginal, target, rows, mu, sigma)
            for _, a, b in self._parts
        ]
        return self._sum_of_parts(log_overlaps)

    def _joint_value(self, q: Block) -> Tensor:
        loc, scale = self._normal_prior(q, on_logs=self._same_on_logs)
        gap, covariance, variances = q.location - loc, q.family.covariance(q), scale**2
        log_overlaps = [
            _joint_log_overlap(float(a), float(b), gap, covariance, variances)
            for _, a, b in self._parts
        ]
        return self._sum_of_parts(log_overlaps)

    def _sum_of_parts(self, log_overlaps: list[Tensor]) -> Tensor:
        log_j = torch.stack(log_overlaps, -1)
        coefficients = log_j.new_tensor([float(coefficient) for coefficient, _, _ in self._parts])
        total = (coefficients * (log_j if self.in_logs else log_j.expm1())).sum(-1)
        return total.masked_fill(log_j.isposinf().any(-1), math.inf)

    @property
    def sees_dependence(self) -> bool:
        return self.in_logs  # J multiplies over independent weights, so only log J adds

    def _repr_arguments(self) -> str:
        return f", {self.order_name}={self.order:g}"


class _AlphaType(_PowerDivergence):
    """A divergence of the single overlap J(alpha, 1 - alpha)."""

    order_name = "alpha"
    _advice_at_zero = ", or pw.ReverseKL(prior) for the limit at 0"
    _same_on_logs = True

    def __init__(
        self, prior: Any, alpha: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, alpha, constants)

    def _parts_at(self, k: sympy.Rational) -> tuple[_Part, ...]:
        return ((1 / (k * (k - 1)), k, 1 - k),)

    def _safer_order(self) -> str:
        return "below 1"


class _BetaType(_PowerDivergence):
    """A divergence of three overlaps: a power of q, a power of the prior, and a cross term."""

    def _parts_at(self, k: sympy.Rational) -> tuple[_Part, ...]:
        return (1 / (k * (k - 1)), k, _ZERO), (1 / k, _ZERO, k), (-1 / (k - 1), _ONE, k - 1)

    def _safer_order(self) -> str:
        return "above 1" if self.order < 1 else "nearer 1"


class Renyi(_AlphaType):
    """The Renyi divergence of order `alpha`, as scaled by Knoblauch et al. (2022).

    It is log(J) / (alpha (alpha - 1)), where J is the integral of q**alpha * prior**(1 - alpha).
    Below 1 it gives wider posteriors than the KL, and above 1 narrower ones. From N(mu, 1) to
    N(0, 1) it is mu**2 / 2 at every order:

    >>> Renyi("-theta**2/2", alpha=2)(1.0, 1.0)
    tensor(0.5000, dtype=torch.float64)
    """

    in_logs = True

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return _ONE, rational(self.order)


class Alpha(_AlphaType):
    """The alpha divergence, summed over single weights (Cichocki and Amari, 2010).

    It is (J - 1) / (alpha (alpha - 1)), where J is the integral of q**alpha * prior**(1 - alpha).
    Below 1 it is bounded, so it lets go of a weight that the data pull far away. At 0.5, from
    N(1, 1) to N(0, 1), it is 4 (1 - exp(-1/8)):

    >>> Alpha("-theta**2/2", alpha=0.5)(1.0, 1.0)
    tensor(0.4700, dtype=torch.float64)
    """

    in_logs = False


class Beta(_BetaType):
    """The density power divergence, summed over single weights (Basu et al., 1998).

    With k = `beta` and J(a, b) the integral of q**a * prior**b, it is

        J(k, 0) / (k (k - 1)) + J(0, k) / k - J(1, k - 1) / (k - 1).

    Above 1 it is bounded in `mu`. At 2 it is half the integral of (q - prior)**2, which from
    N(1, 1) to N(0, 1) is (1 - exp(-1/4)) / (2 sqrt(pi)):

    >>> Beta("-theta**2/2", beta=2)(1.0, 1.0)
    tensor(0.0624, dtype=torch.float64)
    """

    order_name = "beta"
    in_logs = False

    def __init__(
        self, prior: Any, beta: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, beta, constants)


class Gamma(_BetaType):
    """The gamma divergence (Fujisawa and Eguchi, 2008): `Beta` with log J in place of J.

    With k = `gamma` and J(a, b) the integral of q**a * prior**b, it is

        log J(k, 0) / (k (k - 1)) + log J(0, k) / k - log J(1, k - 1) / (k - 1),

    which adds over independent weights. From N(mu, 1) to N(0, 1) it is mu**2 / (2 k):

    >>> Gamma("-theta**2/2", gamma=2)(1.0, 1.0)
    tensor(0.2500, dtype=torch.float64)
    """

    order_name = "gamma"
    in_logs = True

    def __init__(
        self, prior: Any, gamma: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, gamma, constants)

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return rational(self.order), rational(self.order)


def _power_has_pole(target: Target, power: float) -> bool:
    return target.has_pole(lambda prior, x: power * prior.log_density(x))


def _log_overlap_formula(
    a: sympy.Expr, b: sympy.Expr, q_mean: sympy.Expr, prior_mean: sympy.Expr, logarithmic: bool
) -> sympy.Expr:
    """log J(a, b) for N(q_mean, SIGMA**2) and N(prior_mean, SCALE**2), on theta or its log."""
    rest, ratio, gap = 1 - a - b, SIGMA**2 / SCALE**2, q_mean - prior_mean
    blend = a + b * ratio
    result = rest * log(2 * sympy.pi) / 2 + (1 - a) * log(SIGMA) - b * log(SCALE)
    result -= sympy.expand_log(log(blend)) / 2 + a * b * gap**2 / SCALE**2 / blend / 2
    if logarithmic:  # the Jacobians leave theta**rest, whose mean under the product this is
        location = rest * (a * q_mean + b * ratio * prior_mean) / blend
        result += location + rest**2 * SIGMA**2 / blend / 2
    return result


def _log_overlap_by_quadrature(
    a: float,
    b: float,
    family: calculus.Family,
    target: Target,
    rows: Tensor,
    mu: Tensor,
    sigma: Tensor,
) -> Tensor:
    """log J(a, b) for columns of weights and their `rows` of `target`."""
    if a == 0:
        return _log_prior_power(target, b).to(mu.device)[rows]
    if b == 0 and not family.multiplicative:
        return _log_noise_power(family, a) + (1 - a) * sigma.log()
    q = Univariate.of_family(family, mu, sigma)
    if b == 0:
        return _log_integral(q, (a, q))
    prior = target.distribution(rows)
    finite = prior.covers(q) | (b > 0)
    q, prior = in_same_variable(q, prior)
    return _log_integral(q.within(prior), (a, q), (b, prior)).where(finite, math.inf)


@functools.lru_cache(maxsize=256)
def _log_prior_power(target: Target, power: float) -> Tensor:
    """log J(0, power), as a column over all the prior's rows."""

    def of_rows(rows: Tensor) -> Tensor:
        prior = target.distribution(rows)
        return _log_integral(prior, (power, prior))

    return target.column(target.map_rows(of_rows))


@functools.lru_cache(maxsize=64)
@torch.no_grad()
def _log_noise_power(family: calculus.Family, power: float) -> float:
    """log J(power, 0) for the family's standard noise."""
    noise = Univariate.standard(family)
    return float(_log_integral(noise, (power, noise)))


def _log_integral(domain: Univariate, *factors: tuple[float, Univariate]) -> Tensor:
    """The log of the integral over theta of a product of (power, density) factors."""

    def log_size(x: Tensor) -> Tensor:
        logs = [power * density.log_density(x) for power, density in factors]
        if domain.logarithmic:  # each density's Jacobian, and the integral's
            logs.append((1 - sum(power for power, _ in factors)) * x)
        return sum(logs[1:], logs[0])

    rule = domain.rule(log_size)
    return rule.log_integral(log_size(rule.x))


def _joint_log_overlap(
    a: float, b: float, gap: Tensor, cov: Covariance, variances: Tensor
) -> Tensor:
    """log J(a, b) for N(gap, cov) and N(0, diag(variances)), in linear time at a low rank."""
    result = (1 - a - b) * len(gap) * math.log(2 * math.pi) + (1 - b) * variances.log().sum()
    if a == 0:
        return (result - len(gap) * math.log(b)) / 2
    # Woodbury's identity for a * diag(variances) + b * cov, which must be positive definite.
    diagonal = a * variances + b * cov.diagonal
    scaled = cov.factor.T / diagonal
    inner = b * scaled @ cov.factor
    lower, failed = torch.linalg.cholesky_ex(inner + torch.diag(inner.new_ones(len(inner))))
    if failed or not (diagonal > 0).all():
        return gap.new_tensor(math.inf)
    whitened = torch.linalg.solve_triangular(lower, scaled @ gap[:, None], upper=False)
    distance = (gap**2 / diagonal).sum() - b * whitened.square().sum()
    log_det = diagonal.log().sum() + 2 * lower.diagonal().log().sum()
    return (result + (1 - a) * cov.log_det() - log_det - a * b * distance) / 2
