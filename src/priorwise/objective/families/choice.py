"""From what a user passes as `family` to a Family."""

from typing import Any

from priorwise.errors import ObjectiveError
from priorwise.objective.families.base import Family
from priorwise.objective.families.mean_field import Dirac, Gaussian

_BY_NAME: dict[str, type[Family]] = {"gaussian": Gaussian, "dirac": Dirac}


def as_family(given: Any) -> Family:
    if isinstance(given, Family):
        return given
    if isinstance(given, str) and given.lower() in _BY_NAME:
        return _BY_NAME[given.lower()]()
    raise ObjectiveError(
        f"{given!r} is not a family. Use one of {', '.join(map(repr, _BY_NAME))}, "
        "or an object such as pw.families.Gaussian(sigma=0.1)."
    )
