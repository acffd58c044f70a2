"""The family and the scale that a question is asked in."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from priorwise import calculus
from priorwise._util.checks import number
from priorwise.errors import ObjectiveError
from priorwise.objective.families import Family, MeanField
from priorwise.objective.families.choice import as_family


def read_setting(family: Any, sigma: float | None) -> tuple[calculus.Family, float | None]:
    """`family` is a name, one of `pw.families`, or one of the calculus's."""
    if sigma is not None:
        sigma = number("sigma", sigma, above=0)
    if isinstance(family, str) and family.strip().lower().replace("_", "-") in ("low-rank", "full"):
        family = as_family(family)
    if isinstance(family, Family):
        if sigma and family.sigma and sigma != family.sigma:
            raise ObjectiveError(f"{family!r} already fixes sigma. Leave sigma={sigma:g} out.")
        family, sigma = family.at(None).marginal, sigma or family.sigma
    family = calculus.get_family(family)
    if sigma and not family.has_scale:
        raise ObjectiveError(f"The {family} family has no sigma. Leave sigma out.")
    return family, sigma


def trainable(family: calculus.Family, sigma: float | None = None) -> Family:
    """The family as penalties take it."""
    with contextlib.suppress(ObjectiveError):
        if (named := as_family(str(family))).marginal == family:
            return dataclasses.replace(named, sigma=sigma)
    return _Given(family, sigma=sigma)


@dataclass(frozen=True, repr=False)
class _Given(MeanField):
    given: calculus.Family

    @property
    def marginal(self) -> calculus.Family:
        return self.given

    def __repr__(self) -> str:
        return repr(str(self.given))
