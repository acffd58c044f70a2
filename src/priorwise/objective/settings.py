"""How the objective's objects are shown, saved and pickled: as a public name and its arguments."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Container
from types import ModuleType
from typing import Any, SupportsIndex

from priorwise._util.pickling import reduced
from priorwise.errors import FileError
from priorwise.migrations.objective import current_arguments, current_attributes

_PICKLE_VERSION = 1
# Not saved, since constants have been substituted into the formula that they came with.
_SPENT_ARGUMENTS = {"constants": None}


class PickledByArguments:
    """A base class whose pickles hold a public name and the arguments of a constructor.

    Unpickling and copying call the constructor again, so private attributes and caches are free to
    change. A built-in class keeps each argument in an attribute of the same name. One that only
    translates its arguments for its parent's constructor need not: the parent's are saved instead.
    Any class that this package does not export, such as a user's, is pickled in Python's usual way.
    """

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        package = _exporting_package(type(self))
        if package is None:
            return super().__reduce_ex__(protocol)
        _, names = _constructor(type(self), [*dir(self), *_SPENT_ARGUMENTS])
        arguments = {name: getattr(self, name) for name in names if name not in _SPENT_ARGUMENTS}
        return reduced(self, package, {"version": _PICKLE_VERSION, "arguments": arguments})

    def __setstate__(self, state: Any) -> None:
        if _exporting_package(type(self)) is None:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            attributes = current_attributes(type(self), attributes or {})
            for name, value in (attributes | slots).items():
                object.__setattr__(self, name, value)  # it may be a frozen dataclass
            return
        if state.get("version", 0) > _PICKLE_VERSION:
            raise FileError(
                f"This {type(self).__name__} was pickled by a later priorwise. Upgrade to open it."
            )
        arguments = current_arguments(state) | _SPENT_ARGUMENTS
        constructor, names = _constructor(type(self), arguments)
        call = inspect.signature(constructor).bind_partial(self)
        call.arguments.update({name: arguments[name] for name in names})
        constructor(*call.args, **call.kwargs)


def _exporting_package(kind: type) -> str | None:
    """The module directly under `objective` that has this class by name, if there is one."""
    if not kind.__module__.startswith(f"{__package__}."):
        return None
    package = ".".join(kind.__module__.split(".")[:3])
    return package if getattr(sys.modules[package], kind.__name__, None) is kind else None


def _constructor(kind: type, known: Container[str]) -> tuple[Callable[..., None], list[str]]:
    """The nearest `__init__` whose arguments are all known, and their names."""
    for ancestor in kind.__mro__:
        if "__init__" not in vars(ancestor):
            continue
        constructor = vars(ancestor)["__init__"]
        _, *names = inspect.signature(constructor).parameters
        if all(name in known for name in names):
            return constructor, names
    raise TypeError(f"{kind.__name__} does not keep the arguments of any of its constructors.")


class Unavailable(FileError):
    """A saved file names a class that only the user's code has."""


def describe(choice: Any, catalogue: ModuleType) -> dict[str, Any]:
    """A loss or a family as plain data, for a saved file.

    A dataclass that the module `catalogue` exports is described by its name and fields. Anything
    else is described by its name alone, and the user has to supply it again.
    """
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
    """The object that `describe` described. A file can name only the catalogue's dataclasses."""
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
    """The call that makes a dataclass, without the fields that are at their defaults."""
    shown = [
        f"{field.name}={getattr(choice, field.name)!r}"
        for field in dataclasses.fields(choice)
        if getattr(choice, field.name) != field.default
    ]
    return f"{type(choice).__name__}({', '.join(shown)})"
