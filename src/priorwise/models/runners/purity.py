"""Whether a module's Python does the same at every call and leaves no trace.

Only then may one traced pass stand for all. The bytecode shows it, since code that stores nothing
and names nothing but its layers, its settings and a few of torch's functions can do nothing else.
Opcodes are checked against a list of the harmless ones in CPython 3.11 to 3.14, so a model with
any other, such as one of a later Python, is left to autograd.
"""

import builtins
import dis
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from priorwise._util import compat
from priorwise.models.replica import has_gradient_hooks


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BRANCHES = _names("""
    POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP
""")
_CONTROL = _names("""
    RESUME NOP NOT_TAKEN EXTENDED_ARG POP_TOP COPY SWAP RETURN_VALUE RETURN_CONST
    JUMP_FORWARD JUMP_BACKWARD GET_ITER FOR_ITER END_FOR POP_ITER
""")
_READS_AND_LOCALS = _names("""
    LOAD_CONST LOAD_SMALL_INT LOAD_GLOBAL LOAD_ATTR LOAD_METHOD
    LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_FAST_LOAD_FAST
    LOAD_FAST_BORROW_LOAD_FAST_BORROW STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST
""")
_CALLS = _names("PUSH_NULL PRECALL KW_NAMES CALL CALL_KW CALL_FUNCTION_EX")
_EXPRESSIONS = _names("""
    BINARY_OP BINARY_SUBSCR BINARY_SLICE COMPARE_OP IS_OP CONTAINS_OP TO_BOOL
    UNARY_NOT UNARY_NEGATIVE UNARY_POSITIVE UNARY_INVERT
    BUILD_TUPLE BUILD_LIST BUILD_SLICE LIST_APPEND LIST_EXTEND LIST_TO_TUPLE CALL_INTRINSIC_1
    UNPACK_SEQUENCE UNPACK_EX
""")
_ASSERTIONS = _names("""
    LOAD_ASSERTION_ERROR LOAD_COMMON_CONSTANT RAISE_VARARGS
    FORMAT_VALUE FORMAT_SIMPLE FORMAT_WITH_SPEC CONVERT_VALUE BUILD_STRING
""")
_HARMLESS_OPCODES = _BRANCHES | _CONTROL | _READS_AND_LOCALS | _CALLS | _EXPRESSIONS | _ASSERTIONS

_NAMESPACES = (torch, nn, nn.functional)
_HARMLESS_BUILTINS = (len, range, enumerate, zip)
_SIZES = _names("size shape")
_HARMLESS_NAMES = _SIZES | _names("nn functional dim ndim")
_MACHINERY = ("__call__", "__getattr__", "train", "eval")  # a mode may change its settings
_CONTAINERS = (nn.Sequential, nn.ModuleList)


def is_unmodified(module: nn.Module) -> bool:
    """Whether no hook sees its passes or its gradients, and its `forward` is its class's."""
    hooked = (
        compat.has_global_hooks()
        or compat.has_forward_hooks(module)
        or compat.has_backward_hooks(module)
        or any(map(has_gradient_hooks, module.parameters(recurse=False)))
    )
    return "forward" not in vars(module) and not hooked


def is_pure(module: nn.Module, functions: Collection[str]) -> bool:
    """Whether the module's `forward` is pure, if it may call torch's `functions`.

    Its layers are not looked into.
    """
    kind = type(module)
    if any(getattr(kind, name) is not getattr(nn.Module, name) for name in _MACHINERY):
        return False
    if kind in _CONTAINERS:
        return True
    forward = kind.forward
    if not isinstance(forward, types.FunctionType) or forward.__closure__:
        return False
    code = forward.__code__
    opcodes = {instruction.opname for instruction in dis.get_instructions(code)}
    if not opcodes <= _HARMLESS_OPCODES:
        return False
    if opcodes & _BRANCHES and _SIZES.intersection(code.co_names):
        return False  # it may branch on the number of rows

    callables = [getattr(space, name, None) for space in _NAMESPACES for name in functions]
    harmless = (*_NAMESPACES, *_HARMLESS_BUILTINS, *callables)

    def is_harmless(value: Any) -> bool:
        if value is None or type(value) in (bool, int, float, str):
            return True
        return any(value is other for other in harmless)

    def is_allowed(name: str) -> bool:
        if name == "training" or hasattr(kind, name):
            return False
        # The name may be a global's or an attribute's, so each meaning that it has must do.
        scopes = vars(module), forward.__globals__, vars(builtins)
        meanings = [scope[name] for scope in scopes if name in scope]
        if not meanings:
            return name in functions or name in _HARMLESS_NAMES
        return all(map(is_harmless, meanings))

    defaults = [*(forward.__defaults__ or ()), *(forward.__kwdefaults__ or {}).values()]
    names = [name for name in code.co_names if name not in compat.own_children(module)]
    return all(map(is_harmless, defaults)) and all(map(is_allowed, names))
