"""What a model's Python can reach: its attributes, and the closures and globals that it names.

Shortcuts use it to find what a pass depends on besides its tensors. Nothing is run. The code of
torch, NumPy and Python's own library is taken on trust, and is not looked into. In any
other installed package the search sees what a method names and goes no further, since from there
it would reach most of the package.
"""

import functools
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from torch import Tensor, nn

from priorwise._util import compat

SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_TRUSTED = sys.stdlib_module_names | {"torch", "numpy", "priorwise"}
_INSTALLED = ("site-packages", "dist-packages")
_MOST_VALUES = 200_000  # nearest first, since a model may refer to a whole data set
_CALLED_IMPLICITLY = ("forward", "__call__", "__getattr__", "__getitem__", "__next__", "backward")


def _package(module_name: Any) -> str:
    return str(module_name).partition(".")[0]


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` that runs none of the value's code, which in a lazy proxy could do anything."""
    return issubclass(type(value), kinds)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """An object's live `__dict__`, unless it is code, a tensor, or such a thing as a logger."""
    kind = type(value)
    if issubclass(kind, type | ModuleType | Tensor):
        return None
    is_data = issubclass(kind, nn.Module | SimpleNamespace) or kind.__name__ == "Namespace"
    if not is_data and _package(kind.__module__) in sys.stdlib_module_names:
        return None
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if type(attributes) is dict else None


def contents_of(value: Any) -> list:
    """What a container holds, read as its built-in class would. Anything else holds nothing."""
    if is_a(value, dict):
        return list((OrderedDict if is_a(value, OrderedDict) else dict).values(value))
    kind: Any = next((each for each in _SEQUENCES if is_a(value, each)), None)
    return list(kind.__iter__(value)) if kind else []


def parts_of(value: Any) -> list:
    """What a container or an object holds directly. An object's is its `__dict__`."""
    attributes = attributes_of(value)
    return contents_of(value) + ([] if attributes is None else [attributes])


def held_by(root: Any) -> Iterator[Any]:
    """The containers, objects and tensors within `root`, each once. A deep copy has its own."""
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if type(value) not in SCALARS and id(value) not in seen:
            seen.add(id(value))
            yield value
            if type(value) is not OrderedDict or value:  # most are empty tables of hooks
                pending += parts_of(value)


class Binding(NamedTuple):
    """A variable, which `read(name)` gives the present value of."""

    read: Callable[[str], Any]
    name: str


class Reach:
    """All that `root` holds, and all that its code names, as it is at present.

    Attributes:
        values: everything that was found, in an order that repeats.
        names: the names and strings in the user's code that may run.
        has_user_code: whether there is any.
        is_complete: whether the search came to its end, rather than its limit.
    """

    def __init__(self, root: Any) -> None:
        self.values: list[Any] = []
        self.names = set(_CALLED_IMPLICITLY)
        self.has_user_code = False
        self._bindings: list[Binding] = []
        self._classes: dict[type, set[str]] = {}  # with the names that were looked up in each
        self._pending, seen = deque([root]), set()
        while self._pending and len(self.values) < _MOST_VALUES:
            value = self._pending.popleft()
            self.values.append(value)
            if type(value) not in SCALARS and id(value) not in seen:
                seen.add(id(value))
                if type(value) is not OrderedDict or value:
                    self._visit(value)
            if not self._pending:
                self._look_in_classes()
        self.is_complete = not self._pending
        self._versions = [
            compat.version_or_zero(each) for each in self.values if is_a(each, Tensor)
        ]

    def is_same(self, other: "Reach") -> bool:
        """Whether nothing was set, added or written to between the two searches."""
        return is_same(self.values, other.values) and self._versions == other._versions

    def bindings(self) -> list[Binding]:
        """The globals, closures and class attributes that the code reads, and its settings."""
        settings = [
            Binding(table.get, name)
            for table in self.values
            if type(table) is dict
            for name in self.names.intersection(table) - {"training"}
            if type(table[name]) in SCALARS
        ]
        return self._bindings + settings

    def _visit(self, value: Any) -> None:
        if is_a(value, FunctionType):
            self._visit_function(value)
        elif is_a(value, MethodType):
            self._pending += value.__self__, value.__func__
        elif is_a(value, BuiltinMethodType):
            self._pending.append(value.__self__)
        elif is_a(value, functools.partial):
            self._pending += value.func, value.args, value.keywords
        elif is_a(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif is_a(value, property):
            self._pending.append(value.fget)
        else:
            self._pending += parts_of(value)
            for kind in (value if is_a(value, type) else type(value)).__mro__:
                if _package(kind.__module__) not in _TRUSTED:
                    self._classes.setdefault(kind, set())

    def _visit_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():  # even in a trusted one, which may be a decorator
            self._bind(functools.partial(_read_cell, cell), "")
        if _package(function.__globals__.get("__name__")) in _TRUSTED:
            return
        self.has_user_code = True
        self._pending += function.__defaults__, function.__kwdefaults__
        names = dict.fromkeys(_names_in(function.__code__))
        self.names.update(names)
        scopes: list[Mapping[str, Any]] = [function.__globals__]
        is_installed = any(folder in function.__code__.co_filename for folder in _INSTALLED)
        for scope in scopes:  # it grows, as for `np.random.rand`
            for name in filter(scope.__contains__, names):
                value = scope[name]
                if not is_installed:
                    self._bind(scope.get, name)
                else:
                    self.values.append(value.__self__ if is_a(value, MethodType) else value)
                if is_a(value, ModuleType) and all(vars(value) is not s for s in scopes):
                    scopes.append(vars(value))

    def _look_in_classes(self) -> None:
        for kind, done in self._classes.items():
            for name in sorted(self.names.intersection(vars(kind)) - done):
                done.add(name)
                self._bind(vars(kind).get, name)

    def _bind(self, read: Callable[[str], Any], name: str) -> None:
        self._bindings.append(Binding(read, name))
        self._pending.append(read(name))


class Watch:
    """Tells whether any of some variables has been set, quickly enough to ask at every step."""

    def __init__(self, bindings: list[Binding]) -> None:
        self._reads, self._names = [b.read for b in bindings], [b.name for b in bindings]
        self._values = list(self._present())

    def has_changed(self) -> bool:
        """Since this was last asked."""
        if all(map(operator.is_, self._present(), self._values)):
            return False
        before, self._values = self._values, list(self._present())
        return not is_same(before, self._values)

    def _present(self) -> Iterator[Any]:
        return map(operator.call, self._reads, self._names)


def is_same(before: list, after: list) -> bool:
    """Whether they hold the very same objects, or equal scalars."""
    return len(before) == len(after) and all(
        old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)
        for old, new in zip(before, after, strict=True)
    )


def _read_cell(cell: Any, _: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
