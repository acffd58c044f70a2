"""A function of theta, given as a formula or as a torch callable."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import sympy
from torch import Tensor

from priorwise.formulas import evaluate

# A callable is elementwise, and gets the values by keyword: f(theta, **values).
Integrand: TypeAlias = sympy.Expr | Callable[..., Tensor]
Values = Mapping[str, float | Tensor]


def value_at(integrand: Integrand, values: Values, theta: Tensor) -> Tensor:
    if isinstance(integrand, sympy.Expr):
        return evaluate(integrand, {**values, "theta": theta}, theta)
    return integrand(theta, **values).to(theta.dtype)


def rows_of(values: Values, index: Tensor | slice) -> dict[str, float | Tensor]:
    """The values of some weights. A tensor has one row per weight, and a number serves all."""
    return {name: v[index] if isinstance(v, Tensor) else v for name, v in values.items()}
