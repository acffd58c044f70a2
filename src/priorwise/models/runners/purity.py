"""Whether a module's Python does the same at every call and leaves no trace.

Only then may one watched pass stand for all. The bytecode shows it, since code that stores nothing
and names nothing but its layers, its settings and a few of torch's functions can do nothing else.
"""

import builtins
import dis
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

_NAMESPACES = (torch, nn, nn.functional)
_HARMLESS = (len, range, enumerate, zip)
_SIZES = frozenset({"size", "shape"})
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")
_MACHINERY = ("__call__", "__getattr__", "train", "eval")  # a mode may change its settings
_CONTAINERS = (nn.Sequential, nn.ModuleList)


def is_as_built(module: nn.Module) -> bool:
    """Whether it has no hook, and no `forward` but its class's."""
    own = vars(module)
    return "forward" not in own and not any(own[name] for name in own if name.endswith("hooks"))


def is_pure(module: nn.Module, functions: Collection[str]) -> bool:
    """Of its own `forward`, which may call torch's `functions`. Its layers are not looked into."""
    kind = type(module)
    if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _MACHINERY):
        return False
    if kind in _CONTAINERS:
        return True
    forward = kind.forward
    if not isinstance(forward, types.FunctionType) or forward.__closure__:
        return False
    code = forward.__code__
    operations = [instruction.opname for instruction in dis.get_instructions(code)]
    defaults = [*(forward.__defaults__ or ()), *(forward.__kwdefaults__ or {}).values()]
    offered = [getattr(space, name, None) for space in _NAMESPACES for name in functions]

    def is_harmless(value: Any) -> bool:
        if value is None or type(value) in (bool, int, float, str):
            return True
        return any(value is other for other in (*_NAMESPACES, *_HARMLESS, *offered))

    def is_allowed(name: str) -> bool:
        # The name may be a global's or an attribute's, so each meaning that it has must do.
        scopes = vars(module), forward.__globals__, vars(builtins)
        meanings = [scope[name] for scope in scopes if name in scope]
        if name == "training" or hasattr(kind, name):
            return False
        known = name in functions or name in _SIZES or name in ("nn", "functional", "dim", "ndim")
        return all(map(is_harmless, meanings)) and (known or bool(meanings))

    return (
        not any(operation.startswith(_WRITES) for operation in operations)
        and not any(isinstance(constant, types.CodeType) for constant in code.co_consts)
        and not (_SIZES & {*code.co_names} and any("_IF_" in name for name in operations))
        and all(map(is_harmless, defaults))
        and all(name in module._modules or is_allowed(name) for name in code.co_names)
    )
