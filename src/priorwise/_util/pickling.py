"""Pickles that no rename can break: a public class's name, and its versioned state.

Pickles name this module and its `blank`, so both keep their names for good.
"""

import pkgutil
from typing import Any


def reduced(instance: Any, package: str, state: Any) -> tuple[Any, ...]:
    """The answer to `__reduce__` for a class that `package` exports, or for a user's subclass.

    Unpickling passes `state` to the `__setstate__` of a blank instance.
    """
    kind = type(instance)
    is_ours = kind.__module__.startswith("priorwise.")
    return blank, (f"{package}:{kind.__name__}" if is_ours else kind,), state


def blank(kind: Any) -> Any:
    """An instance of a class, or of the one with this public name, that has no state yet."""
    kind = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
    return kind.__new__(kind)
