"""A model's hidden layers, and the layers that consume each one's neurons.

A layer can shrink only if every path from it keeps its neurons apart until it ends in a dense or
convolutional layer. Any operation that is not known to do so stops it from shrinking.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from priorwise._util import compat
from priorwise.compression import graphs
from priorwise.models.replica import aliases, replicate

OUTPUTS, INPUTS = 0, 1  # the axes of a weight
WIDTH_ATTRIBUTES = {
    OUTPUTS: ("out_features", "out_channels", "num_features", "num_parameters"),
    INPUTS: ("in_features", "in_channels"),
}
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_SPATIAL_AXES = {nn.Linear: 0, nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
_POINTWISE_MODULES = (
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_POINTWISE_NAMES = {
    *("relu", "relu_", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish"),
    *("tanh", "sigmoid", "softplus", "softsign", "hardtanh", "hardswish", "hardsigmoid"),
    *("sin", "cos", "exp", "abs", "square", "neg", "add", "sub", "mul", "truediv", "pow"),
}
# In eval mode, these give their input back.
_IDENTITY_MODULES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_IDENTITY_NAMES = {"contiguous", "dropout", "dropout1d", "dropout2d", "dropout3d"}
_POOLED_AXES = {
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

# The operations between two layers that change a constant: modules by name, and functions.
OpPath = tuple[str | Callable[[Tensor], Tensor], ...]


@dataclass(frozen=True)
class Consumer:
    """A layer whose inputs are a hidden layer's neurons, after the operations in `path`.

    `norm` names a batch norm that is the only user of the consumer's output.
    """

    name: str
    path: OpPath
    norm: str | None = None


@dataclass(frozen=True)
class HiddenLayer:
    """A dense or convolutional layer that is not known to give the model's output.

    It can shrink only if it has `consumers`. `norm` names a batch norm that is the only user of
    its output, and `scope` the traced module that holds them all.
    """

    name: str
    known_hidden: bool = False
    consumers: tuple[Consumer, ...] = ()
    norm: str | None = None
    scope: str = ""

    @property
    def weight_name(self) -> str:
        return f"{self.name}.weight"

    def resized(self, model: nn.Module) -> list[tuple[str, int]]:
        """Each module that shrinks with it, and whether in its OUTPUTS or its INPUTS."""
        if not self.consumers:
            return []
        on_paths = {op for each in self.consumers for op in each.path if isinstance(op, str)}
        between = [name for name in sorted(on_paths) if _is_per_neuron(model.get_submodule(name))]
        producers = [(name, OUTPUTS) for name in (self.name, *between)]
        return producers + [(consumer.name, INPUTS) for consumer in self.consumers]


def find_layers(model: nn.Module) -> list[HiddenLayer]:
    """The trained, untied dense and convolutional layers that may be hidden."""
    untied = {name for name, names in aliases(model).items() if len(names) == 1}
    found: dict[str, HiddenLayer | None] = {
        name: HiddenLayer(name)
        for name, module in model.named_modules()
        if type(module) in _SPATIAL_AXES and name and _is_resizable(name, module, untied)
    }
    for traced in graphs.traced_modules(replicate(model, {})):
        branches = [_Dataflow(model, traced.name, graph, untied) for graph in traced.graphs]
        found |= _agreed_layers(branches, found, traced.complete)
    # torch.fx leaves torch's transformer layers whole, but their feed-forward block is known.
    for name, module in model.named_modules():
        if type(module) in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer):
            first, second = (f"{name}.linear{index}".lstrip(".") for index in (1, 2))
            if _is_pointwise(module.activation) and first in found and second in found:
                consumer = Consumer(second, (module.activation,))
                consumers = () if graphs.may_leak(module) else (consumer,)
                found[first] = HiddenLayer(first, True, consumers, scope=name)
    return [layer for layer in found.values() if layer]


def _agreed_layers(
    branches: list["_Dataflow"], candidates: Collection[str], complete: bool
) -> dict[str, HiddenLayer | None]:
    """What all of a module's branches allow for each layer. None is for one that is not hidden.

    A layer shrinks if every branch allows it, and no branch feeds its consumers anything else.
    """
    views = [branch.layers(candidates) for branch in branches]
    agreed: dict[str, HiddenLayer | None] = dict.fromkeys(name for view in views for name in view)
    for name in agreed:
        layers = [layer for view in views if (layer := view.get(name))]
        if len(layers) < sum(name in view for view in views):
            continue
        consumers = {each.name: each for layer in reversed(layers) for each in layer.consumers}
        shrinks = complete and all(layer.consumers for layer in layers)
        for branch, view in zip(branches, views, strict=True):
            in_branch = view.get(name) or HiddenLayer(name)
            if branch.uses.keys() & consumers != {each.name for each in in_branch.consumers}:
                shrinks = False
        agreed[name] = replace(layers[0], consumers=tuple(consumers.values()) if shrinks else ())
    return agreed


class _Dataflow:
    """One graph of a traced module, read for where each layer's neurons go.

    `uses` counts how often the graph calls each module, or reads one of its attributes.
    """

    def __init__(
        self, model: nn.Module, scope: str, graph: fx.Graph, untied: Collection[str]
    ) -> None:
        self._model, self._scope, self._untied = model, scope, untied
        self._prefix = f"{scope}." if scope else ""
        self._nodes = list(graph.nodes)
        self.uses: Counter[str] = Counter()
        for node in self._nodes:
            if node.op == "call_module":
                self.uses[self._name(node)] += 1
            elif node.op == "get_attr":
                self.uses[self._prefix + node.target.rpartition(".")[0]] += 1
        self._outputs: set[fx.Node] = set()  # nodes that reach the output through no other matrix
        for node in reversed(self._nodes):
            users = (user for user in graphs.value_users(node) if user in self._outputs)
            if node.op == "output" or not all(map(self._has_matrix, users)):
                self._outputs.add(node)

    def layers(self, candidates: Collection[str]) -> dict[str, HiddenLayer | None]:
        """The candidates that this graph calls. None is for one that must keep its neurons."""
        found: dict[str, HiddenLayer | None] = {}
        for node in self._nodes:
            name = self._name(node)
            if name not in candidates:
                continue
            is_output = node in self._outputs
            if self.uses[name] > 1 or (is_output and not self._scope):
                found[name] = None
                continue
            layer = self._module(node)
            consumers = None
            if getattr(layer, "groups", 1) == 1:
                consumers = self._consumers(node, layer, _SPATIAL_AXES[type(layer)], path=())
            found[name] = HiddenLayer(
                name,
                known_hidden=not is_output,
                consumers=tuple(consumers or ()),
                norm=self._norm_after(node),
                scope=self._scope,
            )
        return found

    def _consumers(
        self, node: fx.Node, layer: Any, spatial_axes: int, path: OpPath
    ) -> list[Consumer] | None:
        """The layers that `node` leads to. None if anything mixes the neurons or counts them."""
        users = graphs.width_users(node)
        # The graph shows neither what a hook does, nor what others see of a change in place.
        if any(map(self._is_hooked, [node, *users])):
            return None
        if len(users) > 1 and any(map(self._works_in_place, users)):
            return None
        consumers = []
        for user in users:
            inputs = [each for each in user.all_input_nodes if not graphs.is_batch_size(each)]
            if inputs != [node] or not user.args:
                return None
            if type(self._module(user)) in _SPATIAL_AXES:
                if not self._can_drop_inputs(user, layer, spatial_axes):
                    return None
                consumers.append(Consumer(self._name(user), path, self._norm_after(user)))
                continue
            effect = self._effect(user, len(layer.weight), spatial_axes)
            if effect is None:
                return None
            axes_left, ops = effect
            further = self._consumers(user, layer, axes_left, path + ops)
            if not further:
                return None
            consumers += further
        return consumers

    def _can_drop_inputs(self, user: fx.Node, layer: Any, spatial_axes: int) -> bool:
        """Whether the layer that `user` calls has separate columns for each neuron of `layer`."""
        consumer = self._module(user)
        columns, left_over = divmod(consumer.weight.shape[1], len(layer.weight))
        flattened = _SPATIAL_AXES[type(layer)] > spatial_axes
        return (
            _SPATIAL_AXES[type(consumer)] == spatial_axes
            and getattr(consumer, "groups", 1) == 1
            and not left_over
            and (columns == 1 or flattened)
            and self._can_resize(user)
        )

    def _effect(self, user: fx.Node, width: int, spatial_axes: int) -> tuple[int, OpPath] | None:
        """The spatial axes left after an operation, and what it does to a constant.

        None unless it is known to keep the neurons apart.
        """
        module, called = self._module(user), graphs.name_of(user.target)
        is_shared_prelu = type(module) is nn.PReLU and module.num_parameters == 1
        if is_shared_prelu or _is_pointwise(module):
            return spatial_axes, (self._name(user),)
        if type(module) in (*BATCH_NORMS, nn.PReLU):
            size = getattr(module, "num_features", None) or module.num_parameters
            tracks = getattr(module, "track_running_stats", True)
            fits = size == width and tracks and self._can_resize(user)
            return (spatial_axes, (self._name(user),)) if fits else None
        kind = user.target if module is None else type(module)
        if kind in _IDENTITY_MODULES or _POOLED_AXES.get(kind) == spatial_axes:
            return spatial_axes, ()
        if graphs.flattens(user, module):
            return 0, ()
        if module is not None or user.op == "output":
            return None
        if called in _IDENTITY_NAMES:
            return spatial_axes, ()
        if called in ("mean", "amax") and graphs.reduces_space(user, spatial_axes):
            keepdim = graphs.argument(user, 2, "keepdim", False)
            return (spatial_axes if keepdim else 0), ()
        is_pointwise_method = user.op == "call_method" and called in _POINTWISE_NAMES
        if (is_pointwise_method or _is_pointwise(user.target)) and len(user.all_input_nodes) == 1:
            return spatial_axes, (functools.partial(_run_node, user),)
        return None

    def _norm_after(self, node: fx.Node) -> str | None:
        """The name of a resizable batch norm that is the only user of this layer's output."""
        users = graphs.value_users(node)
        norm: Any = self._module(users[0]) if len(users) == 1 else None
        if type(norm) not in BATCH_NORMS or not self._can_resize(users[0]):
            return None
        fits = norm.num_features == len(self._module(node).weight) and norm.track_running_stats
        return self._name(users[0]) if fits else None

    def _name(self, node: fx.Node) -> str:
        """The full name of the module that the node calls, or "" if it calls none."""
        return f"{self._prefix}{node.target}" if node.op == "call_module" else ""

    def _module(self, node: fx.Node) -> Any:
        return self._model.get_submodule(self._name(node)) if self._name(node) else None

    def _has_matrix(self, node: fx.Node) -> bool:
        module = self._module(node)
        return module is not None and any(p.ndim > 1 for p in module.parameters())

    def _is_hooked(self, node: fx.Node) -> bool:
        module = self._module(node)
        return module is not None and compat.has_forward_hooks(module)

    def _works_in_place(self, node: fx.Node) -> bool:
        if node.kwargs.get("inplace") or getattr(self._module(node), "inplace", False):
            return True
        return node.op != "call_module" and graphs.name_of(node.target).endswith("_")

    def _can_resize(self, node: fx.Node) -> bool:
        name = self._name(node)
        return self.uses[name] == 1 and _is_resizable(name, self._module(node), self._untied)


def _is_resizable(name: str, module: nn.Module, untied: Collection[str]) -> bool:
    """Whether a module's parameters are all trained and untied, and its weight is not derived."""
    roles = [role for role, _ in module.named_parameters()]
    return set(roles) <= {"weight", "bias"} and all(f"{name}.{role}" in untied for role in roles)


def _is_per_neuron(module: nn.Module) -> bool:
    """Whether a module between two layers holds numbers for each neuron."""
    if isinstance(module, nn.PReLU):
        return module.num_parameters > 1
    return isinstance(module, BATCH_NORMS)


def _is_pointwise(op: Any) -> bool:
    """Whether a module or function is known to act on each value alone."""
    is_builtin = (getattr(op, "__module__", None) or "").startswith(("torch", "_operator"))
    return (is_builtin and graphs.name_of(op) in _POINTWISE_NAMES) or type(op) in _POINTWISE_MODULES


def _run_node(node: fx.Node, values: Tensor) -> Tensor:
    """Calls a node's function or method, with `values` as its one tensor input."""
    function: Any = node.target
    if isinstance(function, str):
        function = getattr(torch.Tensor, function)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: values)
    return function(*args, **kwargs)
