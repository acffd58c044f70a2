"""The slopes of E_q[f(theta)] where it has no closed form, from the step's own draws.

Two estimates have the exact slopes as their mean. Differentiating f at the draw is the steadier
where f is smooth. Near a spike or a pole, that slope is rarely huge and mostly 0, which Adam
would misjudge; there, f's value times the family's score stays bounded.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from priorwise.calculus import THETA, Family, Z
from priorwise.formulas import Operations, Program, stabilise
from priorwise.objective.penalties import Form
from priorwise.quadrature import features

_MOST_FEATURES = 16
_NEAR = 5.0  # in units of sigma
FINITE = 1e30


def feature_places(forms: Sequence[Form]) -> list[tuple[float, ...]]:
    """The places where f is sharp: for each, one value per form, infinite where it has fewer."""
    if forms[0].remainder == 0:
        return []
    found = [features(form.remainder, form.values) for form in forms]
    most = max(map(len, found))
    if most > _MOST_FEATURES:
        return []
    return list(zip(*(own + [math.inf] * (most - len(own)) for own in found), strict=True))


class Remainder:
    def __init__(self, formula: sympy.Expr, family: Family, places: int) -> None:
        formula = stabilise(formula)
        has_score = not family.multiplicative and family.support == (-sympy.oo, sympy.oo)
        self._places = places if has_score else 0
        self.programs = [Program(formula.diff(THETA))]
        if self._places:
            self.programs += [Program(formula), Program(-stabilise(family.log_density).diff(Z))]

    def slopes(
        self, ops: Operations, now: Mapping[str, Any], at: Mapping[str, Any], chain: Sequence[Any]
    ) -> tuple[Any, Any]:
        """For the draw in `at`, whose own slopes in the location and log(sigma) are `chain`."""
        slope = _finite(ops, self.programs[0](ops, at)[0])
        if not self._places:
            return slope * chain[0], slope * chain[1]
        _, value, score = self.programs
        mu, sigma, z = at["mu"], at["sigma"], at[Z.name]
        near = ops.abs(mu - now["feature 0"]) < _NEAR * sigma
        for index in range(1, self._places):
            near = near | (ops.abs(mu - now[f"feature {index}"]) < _NEAR * sigma)
        # Any baseline keeps the mean. This one is off the feature, where pruned weights sit.
        rise = _finite(ops, value(ops, at)[0] - value(ops, {**at, "theta": mu + sigma})[0])
        (pull,) = score(ops, at)
        return (
            ops.where(near, rise * pull / sigma, slope * chain[0]),
            ops.where(near, rise * (z * pull - 1), slope * chain[1]),
        )


def _finite(ops: Operations, value: Any) -> Any:
    """Among billions of draws, a few land on a pole exactly."""
    return value if isinstance(value, float) else ops.where(ops.abs(value) < FINITE, value, 0.0)
