"""The modules that 0.3.0's pickles name and that no longer exist, made up on demand.

Each format's `PICKLED_CLASSES` maps a dotted name in 0.3.0, less "priorwise.", to today's. A class
that is gone maps to None and is read as a `Remains`, from which its owner's `__setstate__` takes
what it needs. Later pickles name no private class: see `_util.pickling`.
"""

import functools
import pkgutil
import types
from importlib.machinery import ModuleSpec
from typing import Any, Self

from priorwise.migrations import objective, posterior, table_model, variational

_HOMES = {
    f"priorwise.{old}": new and f"priorwise.{new}"
    for owner in (objective, posterior, table_model, variational)
    for old, new in owner.PICKLED_CLASSES.items()
}


class Remains:
    """What a pickle held of an object whose class is gone, under that class's name.

    It has the object's attributes, and as `arguments` those of its constructor or named tuple.
    """

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        return self


def spec_for(name: str) -> ModuleSpec | None:
    """How to import `name`, if it or a module within it held a pickled class."""
    if not any(old.startswith(f"{name}.") for old in _HOMES):
        return None
    return ModuleSpec(name, _Loader(), is_package=True)  # type: ignore[arg-type]


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_find_class, module.__name__)


@functools.cache
def _find_class(module: str, name: str) -> Any:
    if (old := f"{module}.{name}") not in _HOMES:
        raise AttributeError(f"{old} does not exist. Only pickles of 0.3.0 may name {module}.")
    home = _HOMES[old]
    return pkgutil.resolve_name(home) if home else type(name, (Remains,), {})
