"""Finds columns by name, whatever their order, letter case and spacing."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from priorwise.errors import DataError


def locate(wanted: Sequence[str], present: Sequence[str], purpose: str) -> list[int]:
    """Each wanted column's position. `purpose` says in an error what the columns are for."""
    exact, loose = _positions(present), _positions([name_key(name) for name in present])
    taken = {place for name in wanted for place in exact.get(name, ())}
    found = {
        name: exact.get(name)
        or [place for place in loose.get(name_key(name), ()) if place not in taken]
        for name in wanted
    }
    if absent := [name for name, places in found.items() if not places]:
        used = {place for places in found.values() for place in places}
        others = {name_key(name): name for place, name in enumerate(present) if place not in used}
        if near := difflib.get_close_matches(name_key(absent[0]), others, n=1):
            hint = f"Did you mean {others[near[0]]!r}?"
        else:
            hint = f"The table has {listed(present, 12)}."
        plural = "are no columns" if len(absent) > 1 else "is no column"
        raise DataError(f"There {plural} {listed(absent)} {purpose}. {hint}")
    for name, places in found.items():
        if len(places) > 1:
            raise DataError(f"{len(places)} columns are named {name!r}. Rename or drop the others.")
    return [found[name][0] for name in wanted]


def listed(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more


def name_key(name: str) -> str:
    return re.sub(r"[\s_.\ufeff-]", "", unicodedata.normalize("NFKC", name).casefold())


def _positions(names: Sequence[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        positions.setdefault(name, []).append(place)
    return positions
