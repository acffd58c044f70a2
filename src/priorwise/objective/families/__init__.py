"""Families: the distributions that a posterior may be.

`Family`, in `objective.block`, says how to add one. `mean_field` holds those with independent
weights, `correlated` the multivariate Gaussians, and `linearised` the one that a curvature gives.
"""

import re
from typing import Any

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Family
from priorwise.objective.families.correlated import Correlated, FullCovariance, LowRank
from priorwise.objective.families.linearised import Linearised
from priorwise.objective.families.mean_field import (
    Dirac,
    FromDensity,
    Gamma,
    Gaussian,
    Gumbel,
    Laplace,
    Logistic,
    LogNormal,
    MeanField,
    Particles,
    StudentT,
    Uniform,
)
from priorwise.objective.families.sampled import Sampled

__all__ = [
    "Correlated",
    "Dirac",
    "Family",
    "FromDensity",
    "FullCovariance",
    "Gamma",
    "Gaussian",
    "Gumbel",
    "Laplace",
    "Linearised",
    "LogNormal",
    "Logistic",
    "LowRank",
    "MeanField",
    "Particles",
    "Sampled",
    "StudentT",
    "Uniform",
]

_BY_NAME: dict[str, type[Family]] = {
    "gaussian": Gaussian,
    "dirac": Dirac,
    "laplace": Laplace,
    "logistic": Logistic,
    "uniform": Uniform,
    "gumbel": Gumbel,
    "student-t": StudentT,
    "lognormal": LogNormal,
    "gamma": Gamma,
    "low-rank": LowRank,
    "full": FullCovariance,
    "linearised": Linearised,
}


def as_family(given: Any) -> Family:
    """The `Family` that a user's `family` argument stands for."""
    if isinstance(given, Family):
        return given
    name = given.strip().lower().replace("_", "-") if isinstance(given, str) else ""
    if name in _BY_NAME:
        return _BY_NAME[name]()
    if match := re.fullmatch(r"student-t\((\d+\.?\d*)\)", name):
        return StudentT(float(match[1]))
    raise ObjectiveError(
        f"{given!r} is not a family. Use one of {', '.join(map(repr, _BY_NAME))}, "
        "or an object such as pw.families.Gaussian(sigma=0.1)."
    )
