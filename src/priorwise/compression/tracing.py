"""Runs a model's Python code with torch.fx's stand-ins for tensors, so without any data."""

import inspect
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx, nn

from priorwise._util.trees import tree_leaves

_MOST_WAYS = 64


class Part(NamedTuple):
    """A traced module, with a graph of each way that it may run.

    If it is `sealed`, the graphs show everything that uses the values inside it.
    """

    name: str
    graphs: list[fx.Graph]
    sealed: bool


def traced_parts(module: nn.Module, name: str = "") -> Iterator[Part]:
    """The largest that can be traced. Give a copy, since a forward may keep the stand-ins."""
    if not any(True for _ in module.children()):
        return
    try:
        graphs = [fx.Tracer().trace(module.eval(), fixed) for fixed in _optional_inputs(module)]
    except Exception:  # a forward that branches on its input can fail in any way
        for own, child in module.named_children():
            yield from traced_parts(child, f"{name}.{own}".lstrip("."))
        return
    in_training, complete = every_way(module.train())  # which may have heads of its own
    yield Part(name, graphs + in_training, complete and not (name and leaks(module)))


def leaks(module: nn.Module) -> bool:
    """Whether a hook, or an attribute that a trace has set, could hand its inner values out."""
    hooked = any(is_hooked(inner) for inner in module.modules() if inner is not module)
    kept = tree_leaves([vars(inner) for inner in module.modules()])
    return hooked or any(isinstance(value, fx.Proxy) for value in kept)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def every_way(module: nn.Module) -> tuple[list[fx.Graph], bool]:
    """A graph for each way through the tests on tensors, and whether all could be followed."""
    graphs, complete = list[fx.Graph](), True
    for fixed in _optional_inputs(module):
        waiting, before = [list[bool]()], len(graphs)
        for _ in range(_MOST_WAYS):
            if not waiting:
                break
            tracer = _Forking(waiting)
            try:
                graphs.append(tracer.trace(module, fixed))
            except (AssertionError, ValueError):  # the model's own checks of its inputs
                continue
            except Exception:
                complete = False
        complete &= not waiting and len(graphs) > before
    return graphs, complete


def _optional_inputs(module: nn.Module) -> list[dict[str, None] | None]:
    """What to fix in order to trace it without them, and with them."""
    inputs = inspect.signature(module.forward).parameters.values()
    optional = {each.name: None for each in inputs if each.default is None}
    return [optional, None] if optional else [None]


class _Forking(fx.Tracer):
    """Gives tests the last `waiting` list of answers. Past its end, it leaves a fork waiting."""

    def __init__(self, waiting: list[list[bool]]) -> None:
        super().__init__()
        self._waiting, self._answers, self._asked = waiting, waiting.pop(), 0

    def to_bool(self, obj: fx.Proxy) -> bool:
        if self._asked == _MOST_WAYS:  # as in a loop that runs until a tensor converges
            raise fx.proxy.TraceError("too many tests")
        if self._asked == len(self._answers):
            self._waiting.append([*self._answers, False])
            self._answers.append(True)
        self._asked += 1
        return self._answers[self._asked - 1]

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Countable(node, self)


class _Countable(fx.Proxy):
    """Passes for a number, so that len(x) and range(x.size(1)) do not end the trace."""

    def __index__(self) -> int:
        return 2

    __len__ = __index__
