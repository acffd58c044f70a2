"""From what a user passes as `family` to a Family."""

import re
from typing import Any

from priorwise.errors import ObjectiveError
from priorwise.objective import families
from priorwise.objective.families.base import Family

_BY_NAME: dict[str, type[Family]] = {
    "gaussian": families.Gaussian,
    "dirac": families.Dirac,
    "laplace": families.Laplace,
    "logistic": families.Logistic,
    "uniform": families.Uniform,
    "gumbel": families.Gumbel,
    "student-t": families.StudentT,
    "lognormal": families.LogNormal,
    "gamma": families.Gamma,
    "low-rank": families.LowRank,
    "full": families.FullCovariance,
}


def as_family(given: Any) -> Family:
    if isinstance(given, Family):
        return given
    name = given.strip().lower().replace("_", "-") if isinstance(given, str) else ""
    if name in _BY_NAME:
        return _BY_NAME[name]()
    if match := re.fullmatch(r"student-t\((\d+\.?\d*)\)", name):
        return families.StudentT(float(match[1]))
    raise ObjectiveError(
        f"{given!r} is not a family. Use one of {', '.join(map(repr, _BY_NAME))}, "
        "or an object such as pw.families.Gaussian(sigma=0.1)."
    )
