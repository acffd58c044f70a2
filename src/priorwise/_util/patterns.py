"""Choices by parameter name: `{"*.bias": a, "encoder": b}`."""

import difflib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from priorwise.errors import ObjectiveError

T = TypeVar("T")


def assign(choices: Mapping[str, T], aliases: Mapping[str, Sequence[str]]) -> dict[str, T]:
    """The choice for each parameter that some pattern matches.

    A pattern is a glob on the parameter's name, or the name of a module that holds it. The
    first match wins, but a pattern that picks part of another's parameters always goes first.
    """
    matched = {
        pattern: {name for name, names in aliases.items() if _matches(pattern, names)}
        for pattern in choices
    }
    winners = {}
    for name in aliases:
        rivals = [pattern for pattern in choices if name in matched[pattern]]
        for pattern in rivals:
            if not any(matched[rival] < matched[pattern] for rival in rivals):
                winners[name] = pattern
                break
    for pattern in choices:
        if not matched[pattern]:
            raise ObjectiveError(_unmatched(pattern, list(aliases)))
        # A catch-all with nothing left to catch is harmless.
        if pattern != "*" and pattern not in winners.values():
            raise ObjectiveError(
                f"Every parameter that {pattern!r} matches is taken by another pattern. "
                "Remove one of them."
            )
    return {name: choices[pattern] for name, pattern in winners.items()}


def select(argument: str, patterns: Any, aliases: Mapping[str, Sequence[str]]) -> set[str]:
    """The parameters that one pattern, or any of a list of them, matches."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, list | tuple | set | frozenset) or not patterns:
        raise ObjectiveError(
            f"{argument} takes a name pattern such as 'encoder' or '*.bias', or a list of them, "
            f"not {patterns!r}."
        )
    return {name for pattern in patterns for name in assign({pattern: True}, aliases)}


def _matches(pattern: str, names: Sequence[str]) -> bool:
    if not isinstance(pattern, str):
        raise ObjectiveError(f"A name pattern must be a string such as '*.bias', not {pattern!r}.")
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names)


def _unmatched(pattern: str, names: list[str]) -> str:
    nearest = difflib.get_close_matches(pattern, names, n=5, cutoff=0.0)
    return (
        f"The pattern {pattern!r} matches no trainable parameter. "
        f"The nearest names are {', '.join(nearest)}; `*` stands for any text."
    )
