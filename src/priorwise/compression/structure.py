"""Finds a model's hidden layers, and what reads each one's units, from its torch.fx graph."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from priorwise.compression.norms import BATCH_NORMS
from priorwise.compression.tracing import is_hooked, leaks, traced_parts
from priorwise.models.replica import aliases, replicate

# The attributes that count a module's outputs (axis 0), and its inputs (axis 1).
WIDTHS = (
    ("out_features", "out_channels", "num_features", "num_parameters"),
    ("in_features", "in_channels"),
)
_SPATIAL_AXES = {nn.Linear: 0, nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
_POINTWISE_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_INERT_MODULES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_POINTWISE_NAMES = {
    *("relu", "relu_", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("tanh", "sigmoid", "softplus", "softsign", "hardtanh", "hardswish", "hardsigmoid"),
    *("sin", "cos", "exp", "abs", "square", "neg", "add", "sub", "mul", "truediv", "pow"),
}
_INERT_NAMES = {"contiguous", "dropout", "dropout1d", "dropout2d", "dropout3d"}
_POOLS = {
    pool: axes
    for axes in (1, 2, 3)
    for kind in ("max", "avg")
    for pool in (
        getattr(nn, f"{kind.title()}Pool{axes}d"),
        getattr(nn, f"Adaptive{kind.title()}Pool{axes}d"),
        getattr(functional, f"{kind}_pool{axes}d"),
        getattr(functional, f"adaptive_{kind}_pool{axes}d"),
    )
}

Step = str | Callable[[Tensor], Tensor]  # a module's name, or a function of each value alone


@dataclass(frozen=True)
class Reader:
    """A layer that reads units through `steps`. `norm` is a batch norm that alone reads it."""

    name: str
    steps: tuple[Step, ...]
    norm: str | None = None


@dataclass(frozen=True)
class Layer:
    """A dense or convolutional layer that is not known to give the model's output.

    It can shrink only if it has `readers`. `norm` is a batch norm that alone reads it.
    `part` is the traced module that holds them all.
    """

    name: str
    known_hidden: bool = False
    readers: tuple[Reader, ...] = ()
    norm: str | None = None
    part: str = ""

    def resized(self, model: nn.Module) -> list[tuple[str, int]]:
        """Each module that shrinks with it, and whether in its outputs (0) or its inputs (1)."""
        steps = {step for reader in self.readers for step in reader.steps if isinstance(step, str)}
        between = [name for name in sorted(steps) if _is_per_unit(model.get_submodule(name))]
        outputs = [(name, 0) for name in (self.name, *between) if self.readers]
        return outputs + [(reader.name, 1) for reader in self.readers]


def _is_per_unit(module: nn.Module) -> bool:
    has_slopes = isinstance(module, nn.PReLU) and module.num_parameters > 1
    return has_slopes or isinstance(module, BATCH_NORMS)


def find_layers(model: nn.Module) -> list[Layer]:
    own = {name for name, names in aliases(model).items() if len(names) == 1}
    found: dict[str, Layer | None] = {
        name: Layer(name)
        for name, module in model.named_modules()
        if type(module) in _SPATIAL_AXES and name and _is_own(name, module, own)
    }
    for part in traced_parts(replicate(model, {})):
        graphs = [_Graph(model, part.name, graph, own) for graph in part.graphs]
        found |= _agreed(graphs, found, part.sealed)
    for name, module in model.named_modules():
        if type(module) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
            first, second = (f"{name}.linear{index}".lstrip(".") for index in (1, 2))
            if _is_pointwise(module.activation) and first in found and second in found:
                readers = () if leaks(module) else (Reader(second, (module.activation,)),)
                found[first] = Layer(first, True, readers, part=name)
    return [layer for layer in found.values() if layer]


def _agreed(
    graphs: list["_Graph"], candidates: Collection[str], sealed: bool
) -> dict[str, Layer | None]:
    """A layer shrinks if each graph allows it, and no graph feeds its readers anything else."""
    views = [graph.layers(candidates) for graph in graphs]
    found: dict[str, Layer | None] = dict.fromkeys(name for view in views for name in view)
    for name in found:
        layers = [layer for view in views if (layer := view.get(name))]
        if len(layers) < sum(name in view for view in views):
            continue
        readers = {own.name: own for layer in reversed(layers) for own in layer.readers}
        shrinks = sealed and all(layer.readers for layer in layers)
        shrinks &= all(
            graph.uses.keys() & readers
            == {own.name for own in (view.get(name) or Layer(name)).readers}
            for graph, view in zip(graphs, views, strict=True)
        )
        found[name] = replace(layers[0], readers=tuple(readers.values()) if shrinks else ())
    return found


def _is_own(name: str, module: nn.Module, own: Collection[str]) -> bool:
    """Whether its parameters are all trained and untied, and its weight is not derived."""
    roles = [role for role, _ in module.named_parameters()]
    return set(roles) <= {"weight", "bias"} and all(f"{name}.{role}" in own for role in roles)


def _is_pointwise(step: Any) -> bool:
    home = getattr(step, "__module__", None) or ""
    known = home.startswith(("torch", "_operator")) and _name_of(step) in _POINTWISE_NAMES
    return known or type(step) in _POINTWISE_MODULES


def _name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


class _Graph:
    def __init__(self, model: nn.Module, part: str, graph: fx.Graph, own: Collection[str]):
        self._model, self._part, self._own = model, part, own
        self._prefix = prefix = f"{part}." if part else ""
        self._nodes = list(graph.nodes)
        self.uses = Counter(
            prefix + (node.target if node.op == "call_module" else node.target.rpartition(".")[0])
            for node in self._nodes
            if node.op in ("call_module", "get_attr")
        )
        self._exposed: set[fx.Node] = set()  # those that reach the output past every matrix
        for node in reversed(self._nodes):
            passed_on = (u in self._exposed and not self._has_matrix(u) for u in _users(node))
            if node.op == "output" or any(passed_on):
                self._exposed.add(node)

    def layers(self, candidates: Collection[str]) -> dict[str, Layer | None]:
        """None for a layer that must keep its units."""
        found: dict[str, Layer | None] = {}
        for node in self._nodes:
            name = self._name(node)
            if name not in candidates:
                continue
            exposed = node in self._exposed
            if self.uses[name] > 1 or (exposed and not self._prefix):
                found[name] = None
                continue
            layer = self._module(node)
            readers = self._readers(node, layer, _SPATIAL_AXES[type(layer)], ())
            readers = readers if readers and getattr(layer, "groups", 1) == 1 else []
            found[name] = Layer(
                name, not exposed, tuple(readers), self._norm_after(node), self._part
            )
        return found

    def _name(self, node: fx.Node) -> str:
        return f"{self._prefix}{node.target}" if node.op == "call_module" else ""

    def _module(self, node: fx.Node) -> Any:
        return self._model.get_submodule(self._name(node)) if self._name(node) else None

    def _has_matrix(self, node: fx.Node) -> bool:
        return bool(self._name(node)) and any(p.ndim > 1 for p in self._module(node).parameters())

    def _is_hooked(self, node: fx.Node) -> bool:
        module = self._module(node)
        return module is not None and is_hooked(module)

    def _works_in_place(self, node: fx.Node) -> bool:
        asked = node.kwargs.get("inplace") or getattr(self._module(node), "inplace", False)
        return bool(asked) or (node.op != "call_module" and _name_of(node.target).endswith("_"))

    def _can_change(self, node: fx.Node) -> bool:
        name = self._name(node)
        return self.uses[name] == 1 and _is_own(name, self._module(node), self._own)

    def _norm_after(self, node: fx.Node) -> str | None:
        users, units = _users(node), len(self._module(node).weight)
        norm: Any = self._module(users[0]) if len(users) == 1 else None
        fits = type(norm) in BATCH_NORMS and norm.num_features == units and norm.track_running_stats
        return self._name(users[0]) if fits and self._can_change(users[0]) else None

    def _readers(
        self, node: fx.Node, layer: Any, axes: int, steps: tuple[Step, ...]
    ) -> list[Reader] | None:
        """None if anything mixes the units or counts on their number. `axes` are spatial."""
        readers, users = [], _users(node, rows_only=True)
        # The graph shows neither what a hook does, nor what others see of a change in place.
        if any(map(self._is_hooked, [node, *users])) or (
            len(users) > 1 and any(map(self._works_in_place, users))
        ):
            return None
        for user in users:
            values = [each for each in user.all_input_nodes if not _is_rows(each)]
            if values != [node] or not user.args:
                return None
            if type(self._module(user)) in _SPATIAL_AXES:
                if not self._reads(user, layer, axes):
                    return None
                readers.append(Reader(self._name(user), steps, self._norm_after(user)))
                continue
            passage = self._through(user, len(layer.weight), axes)
            further = passage and self._readers(user, layer, passage[0], steps + passage[1])
            if not further:
                return None
            readers += further
        return readers

    def _reads(self, user: fx.Node, layer: Any, axes: int) -> bool:
        reader, units = self._module(user), len(layer.weight)
        places, odd = divmod(reader.weight.shape[1], units)
        flattened = _SPATIAL_AXES[type(layer)] > axes
        return (
            _SPATIAL_AXES[type(reader)] == axes
            and getattr(reader, "groups", 1) == 1
            and (not odd and (places == 1 or flattened))
            and self._can_change(user)
        )

    def _through(self, user: fx.Node, units: int, axes: int) -> tuple[int, tuple[Step, ...]] | None:
        """The spatial axes left after an operation that keeps units apart, and what it does to a
        constant."""
        module, called = self._module(user), _name_of(user.target)
        if type(module) in (*BATCH_NORMS, nn.PReLU):
            shared = type(module) is nn.PReLU and module.num_parameters == 1
            width = getattr(module, "num_features", None) or module.num_parameters
            tracks = getattr(module, "track_running_stats", True)
            fits = shared or (width == units and tracks and self._can_change(user))
            return (axes, (self._name(user),)) if fits else None
        if _is_pointwise(module):
            return axes, (self._name(user),)
        kind = user.target if module is None else type(module)
        if kind in _INERT_MODULES or _POOLS.get(kind) == axes:
            return axes, ()
        if _flattens(user, module):
            return 0, ()
        if module is not None or user.op == "output":
            return None
        if called in _INERT_NAMES:
            return axes, ()
        if called in ("mean", "amax") and _covers_space(user, axes):
            return (axes if _argument(user, 2, "keepdim", False) else 0), ()
        method = user.op == "call_method" and called in _POINTWISE_NAMES
        if (method or _is_pointwise(user.target)) and len(user.all_input_nodes) == 1:
            return axes, (functools.partial(_apply, user),)
        return None


def _apply(node: fx.Node, values: Tensor) -> Tensor:
    function: Any = (
        getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    )
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: values)
    return function(*args, **kwargs)


def _argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def _is_shape(node: Any) -> bool:
    if not isinstance(node, fx.Node):
        return False
    return node.target == "size" or (node.target is getattr and node.args[1] == "shape")


def _is_rows(node: Any) -> bool:
    """Whether it is x.size(0) or x.shape[0]."""
    if _is_shape(node):
        return node.target == "size" and _argument(node, 1, "dim") == 0
    is_item = isinstance(node, fx.Node) and node.target is operator.getitem
    return is_item and _is_shape(node.args[0]) and node.args[1] == 0


def _users(node: fx.Node, rows_only: bool = False) -> list[fx.Node]:
    """Without those that read only its shape, or with `rows_only` only its number of rows."""

    def harmless(user: fx.Node) -> bool:
        whole = user.target is getattr or _argument(user, 1, "dim") is None
        return not rows_only or _is_rows(user) or (whole and all(map(_is_rows, user.users)))

    return [user for user in node.users if not (_is_shape(user) and harmless(user))]


def _flattens(node: fx.Node, module: Any) -> bool:
    if module is not None:
        return type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1)
    if _name_of(node.target) == "flatten":
        return (_argument(node, 1, "start_dim"), _argument(node, 2, "end_dim", -1)) == (1, -1)
    shape: Any = node.args[1:]
    shape = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    is_reshape = _name_of(node.target) in ("view", "reshape") and len(shape) == 2
    return is_reshape and _is_rows(shape[0]) and shape[1] == -1


def _covers_space(node: fx.Node, axes: int) -> bool:
    given = _argument(node, 1, "dim")
    dims = given if isinstance(given, tuple | list) else [given]
    whole = all(isinstance(dim, int) for dim in dims)
    return whole and sorted(dim % (axes + 2) for dim in dims) == list(range(2, axes + 2))
