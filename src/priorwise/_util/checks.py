"""Checks on the numbers that users pass as settings, or leave out."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from priorwise.errors import ObjectiveError


def number(name: str, value: Any, *, above: float = -math.inf, below: float = math.inf) -> float:
    """`value` as a float, if it is finite and lies strictly between the bounds."""
    try:
        result = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        result = math.nan
    if not above < result < below:
        bounds = [f"above {above:g}"] * (above > -math.inf)
        bounds += [f"below {below:g}"] * (below < math.inf)
        wanted = " ".join(["a finite number", " and ".join(bounds)]).strip()
        raise ObjectiveError(f"{name} must be {wanted}, not {value!r}.")
    return result


def count(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ObjectiveError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def refuse_unknown(owner: str, names: Iterable[str]) -> None:
    """`names` are the constants of a penalty's or a prior's formula that have no value."""
    if name := min(names, default=None):
        raise ObjectiveError(
            f"The {owner}'s constant {name!r} has no value. "
            f"Give it one with constants={{{name!r}: ...}}."
        )
