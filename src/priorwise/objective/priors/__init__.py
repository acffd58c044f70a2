"""Priors: a log-density for each weight.

Read `prior` first: its `Prior` says how to add one. Pickles find each class by its name here,
including those that users make only through `as_prior` or `posterior.as_prior()`.
"""

from collections.abc import Mapping
from typing import Any

import sympy
from torch.distributions import Distribution, LowRankMultivariateNormal, MultivariateNormal

from priorwise.errors import ObjectiveError
from priorwise.objective.priors.flat import Flat
from priorwise.objective.priors.from_torch import DistributionPrior, JointNormal
from priorwise.objective.priors.gaussian_process import GaussianProcess
from priorwise.objective.priors.log_density import (
    GeneralisedNormal,
    Horseshoe,
    LogDensity,
    Periodic,
    ScaleMixture,
    SpikeAndSlab,
)
from priorwise.objective.priors.per_parameter import FanIn, Pretrained
from priorwise.objective.priors.per_parameter import FittedPrior as FittedPrior
from priorwise.objective.priors.prior import Density, FormulaPrior, Prior
from priorwise.objective.priors.prior import FunctionPrior as FunctionPrior

__all__ = [
    "Density",
    "FanIn",
    "Flat",
    "GaussianProcess",
    "GeneralisedNormal",
    "Horseshoe",
    "LogDensity",
    "Periodic",
    "Pretrained",
    "Prior",
    "ScaleMixture",
    "SpikeAndSlab",
    "as_prior",
]


def as_prior(given: Any, constants: Mapping[str, float] | None = None) -> Prior:
    """The `Prior` that a formula in `theta` or a torch distribution stands for."""
    if isinstance(given, Prior):
        return given
    if isinstance(given, str | sympy.Expr):
        return FormulaPrior(given, constants)
    if isinstance(given, MultivariateNormal | LowRankMultivariateNormal):
        return JointNormal(given)
    if isinstance(given, Distribution):
        return DistributionPrior(given)
    if isinstance(given, GaussianProcess):
        raise ObjectiveError(
            "A GaussianProcess is a prior on functions. Use pw.FunctionKL(process)."
        )
    if hasattr(given, "as_prior"):
        raise ObjectiveError("To use a posterior as a prior, write pw.KL(posterior.as_prior()).")
    raise ObjectiveError(
        f"{given!r} is not a prior. Give a log-density such as '-abs(theta)/0.1', "
        "a torch distribution, or pw.FanIn()."
    )
