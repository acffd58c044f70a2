"""From what a user passes as a prior to a Prior."""

from collections.abc import Mapping
from typing import Any

import sympy
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal

from priorwise.errors import ObjectiveError
from priorwise.objective.priors.base import Prior
from priorwise.objective.priors.distribution import DistributionPrior
from priorwise.objective.priors.formula import FormulaPrior
from priorwise.objective.priors.joint import JointNormal


def as_prior(given: Any, constants: Mapping[str, float] | None = None) -> Prior:
    """A formula in `theta` or a torch distribution as a `Prior`."""
    if isinstance(given, Prior):
        return given
    if isinstance(given, str | sympy.Expr):
        return FormulaPrior(given, constants)
    if isinstance(given, MultivariateNormal | LowRankMultivariateNormal):
        return JointNormal(given)
    if isinstance(given, Distribution):
        return DistributionPrior(given)
    if hasattr(given, "as_prior"):
        raise ObjectiveError("To use a posterior as a prior, write pw.KL(posterior.as_prior()).")
    raise ObjectiveError(
        f"{given!r} is not a prior. Give a log-density such as '-abs(theta)/0.1', "
        "a torch distribution, or pw.FanIn()."
    )
