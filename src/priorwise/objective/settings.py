"""Built-in losses and families as plain data, for saved files."""

import dataclasses
from types import ModuleType
from typing import Any

from priorwise.errors import FileError


class Unavailable(FileError):
    """The file names a class that only the user's own code has."""


def describe(choice: Any, catalogue: ModuleType) -> dict[str, Any]:
    """A dataclass of the catalogue by its name and fields, and anything else by name alone."""
    kind = type(choice)
    if getattr(catalogue, kind.__name__, None) is kind and dataclasses.is_dataclass(choice):
        fields = {field.name: getattr(choice, field.name) for field in dataclasses.fields(choice)}
        settings = {
            name: describe(value, catalogue) if dataclasses.is_dataclass(value) else value
            for name, value in fields.items()
        }
        if all(map(_is_data, settings.values())):
            return {"type": kind.__name__, "settings": settings}
    return {"custom": kind.__name__}


def _is_data(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_data, value))
    if isinstance(value, dict):
        return "type" in value
    return value is None or isinstance(value, bool | int | float | str)


def rebuild(description: dict[str, Any], catalogue: ModuleType) -> Any:
    """The inverse of `describe`. Only the catalogue's public dataclasses can be named."""
    if "custom" in description:
        raise Unavailable(description["custom"])
    name = description["type"]
    kind: Any = getattr(catalogue, name) if name in catalogue.__all__ else None
    if not dataclasses.is_dataclass(kind):
        raise FileError(f"This priorwise has no {name!r}. Upgrade priorwise to open the file.")
    settings = {
        key: rebuild(value, catalogue) if isinstance(value, dict) else value
        for key, value in description["settings"].items()
    }
    return kind(**settings)  # type: ignore[operator]


def short_repr(choice: Any) -> str:
    """A dataclass's call, without the fields that are at their defaults."""
    shown = [
        f"{field.name}={getattr(choice, field.name)!r}"
        for field in dataclasses.fields(choice)
        if getattr(choice, field.name) != field.default
    ]
    return f"{type(choice).__name__}({', '.join(shown)})"
