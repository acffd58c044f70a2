"""What the closed forms share: the centres of a Gaussian family and a prior, as formulas."""

import math

import sympy
from torch import Tensor

from priorwise.calculus import MU
from priorwise.objective.divergences.target import Value
from priorwise.objective.priors.base import LOC, SCALE

FLOOR = sympy.Symbol("floor", real=True)  # the part of a divergence that no member can remove
_MEDIAN = sympy.Symbol("median", positive=True)


def centres(
    loc: Value, scale: Value, logarithmic: bool
) -> tuple[sympy.Expr, sympy.Expr, dict[str, Value]]:
    """The posterior's and the prior's centre, and the constants for them and for `SCALE`.

    The constant is a value of `mu`, which is where the search for the best `sigma` looks.
    """
    if not logarithmic:
        return MU, LOC, {LOC.name: loc, SCALE.name: scale}
    median = loc.exp() if isinstance(loc, Tensor) else math.exp(loc)
    return sympy.log(MU), sympy.log(_MEDIAN), {_MEDIAN.name: median, SCALE.name: scale}
