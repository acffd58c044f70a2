"""The divergences built from J(a, b), the integral of q**a * prior**b."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.calculus.rationals import rational
from priorwise.errors import ObjectiveError
from priorwise.objective.block import Block
from priorwise.objective.divergences import overlaps
from priorwise.objective.divergences.base import Divergence
from priorwise.objective.divergences.gap import centres
from priorwise.objective.divergences.target import Target
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form
from priorwise.objective.priors.base import SCALE

_0, _1 = sympy.S.Zero, sympy.S.One
_Term = tuple[sympy.Expr, sympy.Expr, sympy.Expr]  # a weight, and the powers a and b


class _Powers(Divergence):
    """The sum of weight * log J(a, b) over some terms, or else of weight * (J(a, b) - 1)."""

    order_name: str
    in_logs: bool

    def __init__(self, prior: Any, order: float, constants: Mapping[str, float] | None) -> None:
        super().__init__(prior, constants)
        name, self.order = self.order_name, number(self.order_name, order)
        if self.order == 1:
            raise ObjectiveError(f"At {name}=1, {type(self).__name__} is the KL. Use pw.KL(prior).")
        if self.order <= 0:
            limit = ", or pw.ReverseKL(prior) for the limit at 0" * (name == "alpha")
            raise ObjectiveError(f"{name} must be above 0, not {order!r}. Use 0.5 or 2{limit}.")
        k = rational(self.order)
        self._parts: tuple[_Term, ...]
        if name == "alpha":
            self._parts = ((1 / (k * (k - 1)), k, 1 - k),)
            better = "below 1"
        else:
            self._parts = ((1 / (k * (k - 1)), k, _0), (1 / k, _0, k), (-1 / (k - 1), _1, k - 1))
            better = "above 1" if k < 1 else "nearer 1"
        self.remedy = (
            "A power of the prior has no finite integral, alone or against the family's tails. "
            f"Take {name} {better}, or a prior that has no pole and whose support and tails "
            "contain the family's."
        )

    def _closed(self, family: Family, target: Target) -> Form | None:
        logarithmic = family.marginal.multiplicative
        normal = target.normal(logarithmic)
        if normal is None or not family.marginal.is_gaussian:
            if any(_power_has_pole(target, float(b)) for _, _, b in self._parts):
                raise self._infinite(family)
            return None
        own, prior, values = centres(*normal, logarithmic)
        closed, limit = _0, sympy.oo
        for weight, a, b in self._parts:
            log_j = overlaps.normal_overlap(a, b, own, prior, logarithmic)
            closed += weight * (log_j if self.in_logs else sympy.exp(log_j) - 1)
            limit = sympy.Min(limit, overlaps.normal_limit(a, b))
        # A fractional power of the scale would cost a log and an exp per weight and step.
        for power in sympy.ordered(closed.atoms(sympy.Pow)):
            if power.base == SCALE and not (2 * power.exp).is_Integer:
                name = f"scale_power_{len(values)}"
                values[name] = values[SCALE.name] ** float(power.exp)
                closed = closed.xreplace({power: sympy.Symbol(name, positive=True)})
        return Form(closed, values=values, sigma_limit=limit)

    def _integrated(
        self, family: Family, target: Target, rows: Tensor, mu: Tensor, sigma: Tensor
    ) -> Tensor:
        at = family.marginal, target, rows, mu, sigma
        return self._combined(
            [overlaps.integrated_overlap(float(a), float(b), *at) for _, a, b in self._parts]
        )

    def _joint(self, q: Block) -> Tensor:
        loc, scale = self._normal_prior(q, on_logs=self.order_name == "alpha")
        pair = q.location - loc, q.family.covariance(q), scale**2
        return self._combined(
            [overlaps.joint_overlap(float(a), float(b), *pair) for _, a, b in self._parts]
        )

    def _combined(self, logs: Sequence[Tensor]) -> Tensor:
        log_j = torch.stack(list(logs), -1)
        weights = log_j.new_tensor([float(weight) for weight, _, _ in self._parts])
        total = (weights * (log_j if self.in_logs else log_j.expm1())).sum(-1)
        return total.masked_fill(log_j.isposinf().any(-1), math.inf)

    @property
    def sees_dependence(self) -> bool:
        return self.in_logs  # J multiplies over independent weights, so only log J adds

    def _settings(self) -> str:
        return f", {self.order_name}={self.order:g}"


def _power_has_pole(target: Target, power: float) -> bool:
    return target.has_pole(lambda law, x: power * law.log_density(x))


class Renyi(_Powers):
    """log J(alpha, 1 - alpha) / (alpha (alpha - 1)), as scaled by Knoblauch et al. (2022).

    Below 1 it gives wider posteriors than the KL, and above 1 narrower ones.

    >>> Renyi("-theta**2/2", alpha=2)(1.0, 1.0)
    tensor(0.5000, dtype=torch.float64)
    """

    order_name, in_logs = "alpha", True

    def __init__(
        self, prior: Any, alpha: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, alpha, constants)

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return _1, rational(self.order)


class Alpha(_Powers):
    """(J(alpha, 1 - alpha) - 1) / (alpha (alpha - 1)), summed over single weights.

    Below 1 it is bounded, so it lets go of a weight that the data pull far away.
    """

    order_name, in_logs = "alpha", False

    def __init__(
        self, prior: Any, alpha: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, alpha, constants)


class Beta(_Powers):
    """J(b, 0) / (b (b - 1)) + J(0, b) / b - J(1, b - 1) / (b - 1), summed over single weights.

    This is the density power divergence, with b = `beta`. Above 1 it is bounded in `mu`.
    """

    order_name, in_logs = "beta", False

    def __init__(
        self, prior: Any, beta: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, beta, constants)


class Gamma(_Powers):
    """`Beta`'s expression with log J for J, which makes it add over independent weights."""

    order_name, in_logs = "gamma", True

    def __init__(
        self, prior: Any, gamma: float, constants: Mapping[str, float] | None = None
    ) -> None:
        super().__init__(prior, gamma, constants)

    @property
    def sharp_limit(self) -> tuple[sympy.Rational, sympy.Rational]:
        return rational(self.order), rational(self.order)
