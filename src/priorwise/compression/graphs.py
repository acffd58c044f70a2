"""A model's torch.fx graphs, traced along every branch, and what their nodes do."""

import inspect
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx, nn

from priorwise._util import compat
from priorwise._util.trees import tree_leaves

_MOST_BRANCHES = 64


class TracedModule(NamedTuple):
    """A module that could be traced, with one graph for each way that it may run.

    If it is `complete`, the graphs show every use of the values inside it.
    """

    name: str
    graphs: list[fx.Graph]
    complete: bool


def traced_modules(module: nn.Module, name: str = "") -> Iterator[TracedModule]:
    """The largest submodules that can be traced. Give a copy, as a forward may keep its proxies."""
    if next(module.children(), None) is None:
        return
    try:
        graphs = [fx.Tracer().trace(module.eval(), fixed) for fixed in _concrete_args(module)]
    except Exception:  # a forward that branches on its input can fail in any way
        for child_name, child in module.named_children():
            yield from traced_modules(child, f"{name}.{child_name}".lstrip("."))
        return
    in_training, complete = trace_branches(module.train())  # which may have auxiliary heads
    if complete and name:
        complete = not may_leak(module)
    yield TracedModule(name, graphs + in_training, complete)


def may_leak(module: nn.Module) -> bool:
    """Whether a hook, or an attribute that a trace has set, could hand its inner values out."""
    hooked = any(
        compat.has_forward_hooks(inner) for inner in module.modules() if inner is not module
    )
    attributes = tree_leaves([vars(inner) for inner in module.modules()])
    return hooked or any(isinstance(value, fx.Proxy) for value in attributes)


def trace_branches(module: nn.Module) -> tuple[list[fx.Graph], bool]:
    """A graph for each outcome of the forward's tests on tensors, and whether none was missed."""
    graphs: list[fx.Graph] = []
    complete = True
    for fixed in _concrete_args(module):
        pending: list[list[bool]] = [[]]
        traced_before = len(graphs)
        for _ in range(_MOST_BRANCHES):
            if not pending:
                break
            tracer = _BranchingTracer(pending)
            try:
                graphs.append(tracer.trace(module, fixed))
            except (AssertionError, ValueError):  # the model's checks of its inputs
                continue
            except Exception:
                complete = False
        if pending or len(graphs) == traced_before:
            complete = False
    return graphs, complete


def _concrete_args(module: nn.Module) -> list[dict[str, None] | None]:
    """The arguments to fix in order to trace a forward without its optional inputs, then with."""
    inputs = inspect.signature(module.forward).parameters.values()
    optional = {each.name: None for each in inputs if each.default is None}
    return [optional, None] if optional else [None]


class _BranchingTracer(fx.Tracer):
    """A tracer that follows one branch, given as the answers to the forward's tests on tensors.

    It takes the last of the `pending` branches. At a test beyond those answers it takes True,
    and leaves the False branch pending.
    """

    def __init__(self, pending: list[list[bool]]) -> None:
        super().__init__()
        self._pending = pending
        self._answers = pending.pop()
        self._asked = 0

    def to_bool(self, obj: fx.Proxy) -> bool:
        if self._asked == _MOST_BRANCHES:  # as in a loop that runs until a tensor converges
            raise fx.proxy.TraceError("too many tests")
        if self._asked == len(self._answers):
            self._pending.append([*self._answers, False])
            self._answers.append(True)
        self._asked += 1
        return self._answers[self._asked - 1]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _SizedProxy(node, self)


class _SizedProxy(fx.Proxy):
    """A proxy that passes for a number, so that len(x) and range(x.size(1)) do not end a trace."""

    def __index__(self) -> int:
        return 2

    __len__ = __index__


def name_of(target: Any) -> str:
    """The name of the method or function that a node calls."""
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    """An argument of the node's call, whether it was given by position or by name."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def value_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that use its values, and not only its shape."""
    return [user for user in node.users if not _is_shape(user)]


def width_users(node: fx.Node) -> list[fx.Node]:
    """The nodes that would notice a change of its width: all but those that read its batch size."""

    def reads_only_batch_size(user: fx.Node) -> bool:
        if not _is_shape(user):
            return False
        is_whole_shape = user.target is getattr or argument(user, 1, "dim") is None
        return is_batch_size(user) or (is_whole_shape and all(map(is_batch_size, user.users)))

    return [user for user in node.users if not reads_only_batch_size(user)]


def is_batch_size(node: Any) -> bool:
    """Whether it is x.size(0) or x.shape[0]."""
    if _is_shape(node):
        return node.target == "size" and argument(node, 1, "dim") == 0
    is_item = isinstance(node, fx.Node) and node.target is operator.getitem
    return is_item and _is_shape(node.args[0]) and node.args[1] == 0


def _is_shape(node: Any) -> bool:
    """Whether it is x.size(...) or x.shape."""
    if not isinstance(node, fx.Node):
        return False
    return node.target == "size" or (node.target is getattr and node.args[1] == "shape")


def flattens(node: fx.Node, module: nn.Module | None) -> bool:
    """Whether the node, or the `module` that it calls, merges every axis but the batch's."""
    if module is not None:
        return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
    if name_of(node.target) == "flatten":
        return (argument(node, 1, "start_dim"), argument(node, 2, "end_dim", -1)) == (1, -1)
    if name_of(node.target) not in ("view", "reshape"):
        return False
    shape: Any = node.args[1:]
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = shape[0]
    return len(shape) == 2 and is_batch_size(shape[0]) and shape[1] == -1


def reduces_space(node: fx.Node, spatial_axes: int) -> bool:
    """Whether a reduction runs over all the spatial axes, and over no other."""
    given = argument(node, 1, "dim")
    dims = given if isinstance(given, tuple | list) else [given]
    if not all(isinstance(dim, int) for dim in dims):
        return False
    ndim = spatial_axes + 2
    return sorted(dim % ndim for dim in dims) == list(range(2, ndim))
