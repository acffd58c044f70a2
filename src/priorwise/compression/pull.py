"""The penalty that compresses: it holds some weights in place, and draws the rest to a grid."""

import functools
import math
from collections.abc import Mapping

import sympy
from torch import Tensor

from priorwise import calculus
from priorwise.calculus import MU, SIGMA, THETA
from priorwise.calculus.expectation import expectation
from priorwise.compression.draft import Weights
from priorwise.objective.block import Site
from priorwise.objective.families import Family
from priorwise.objective.penalties import Form, Penalty

# Far below any sd that data can give a weight, yet the gradient's square still fits float32.
_HELD_WITHIN = 1e-4  # of the parameter's size
_GRIP, _HUSH, _STRENGTH, _FREQUENCY = sympy.symbols("grip hush strength frequency", positive=True)
_PLACE = sympy.Symbol("place", real=True)


class Pull(Penalty):
    """A stiff spring on each held weight, and -E[strength * cos(2 pi theta / step)] on the others.

    Added to a KL, the second term tilts its prior into `pw.priors.Periodic`. Springs need no
    change to the model, so they hold in any module and leave its parameters' names as they are.
    """

    def __init__(
        self,
        weights: Mapping[str, Weights],
        factor: float,
        steps: Mapping[str, float],
        strength: float,
    ) -> None:
        self._values: dict[str, dict[str, float | Tensor]] = {}
        for name, own in weights.items():
            stiffness = 1 / (factor * slack(own) ** 2)
            self._values[name] = {
                _GRIP.name: stiffness * own.held.to(own.mean),
                _HUSH.name: stiffness * own.removed.to(own.mean),
                _PLACE.name: own.mean,
            }
            if strength:
                self._values[name][_STRENGTH.name] = strength * (~own.held).to(own.mean)
                self._values[name][_FREQUENCY.name] = 2 * math.pi / steps[name]

    def form(self, family: Family, site: Site | None) -> Form:
        assert site is not None
        values = self._values[site.name]
        return Form(*_formulas(family.marginal, _STRENGTH.name in values), values)


def slack(weights: Weights) -> float:
    """How far a held weight strays, and how wide a removed one is."""
    return _HELD_WITHIN * max(
        float(weights.origin.square().mean().sqrt()), weights.site.spread / 10
    )


@functools.cache
def _formulas(family: calculus.Family, periodic: bool) -> tuple[sympy.Expr, sympy.Expr]:
    springs = (_GRIP * (MU - _PLACE) ** 2 + _HUSH * SIGMA**2 * int(family.has_scale)) / 2
    if not periodic:
        return springs, sympy.S.Zero
    closed, rest = expectation(-_STRENGTH * sympy.cos(_FREQUENCY * THETA), family, SIGMA)
    return springs + closed, rest
