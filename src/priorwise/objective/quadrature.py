"""E[f(theta)] under a family, where it has no closed form."""

from collections.abc import Mapping

import numpy as np
import sympy
import torch
from torch import Tensor

from priorwise import calculus
from priorwise.objective.formulas import evaluate


def expectation(
    integrand: sympy.Expr,
    values: Mapping[str, float | Tensor],
    mu: Tensor,
    sigma: Tensor,
    family: calculus.Family,
) -> Tensor:
    nodes, weights = np.polynomial.hermite_e.hermegauss(96)
    total = torch.zeros_like(mu)
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        theta = mu + sigma * node
        total = total + weight * evaluate(integrand, {**values, "theta": theta}, theta)
    return total
