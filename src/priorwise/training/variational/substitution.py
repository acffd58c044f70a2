"""Weight substitution: makes the model read one sample of its weights, in its forward pass and
again in the backward pass, when a checkpoint inside it recomputes.

A sample only hides the parameters, through entries in their modules' `__dict__`. So optimisers,
`state_dict` and FSDP never see noise.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.training.variational.parameters import VariationalParameter, is_attached

Weights = list[tuple[VariationalParameter, Tensor]]
_Override = tuple[nn.Module, str, Any]  # an attribute that hides what the module has by that name
_DEEPEST_OUTPUT = 4


class SampleNode(torch.autograd.Function):
    """A sample of weights as one node of autograd's graph, from two functions.

    A key can give its noise again, so backward may pass through the node many times, as it does
    from reentrant checkpoints. Under `create_graph`, `gradients` must record its work.
    """

    @staticmethod
    def forward(ctx: Any, weights: Callable, gradients: Callable, *parameters: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sample_gradients = gradients
        return tuple(weights())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        dense = [g.to_dense() if g is not None and g.is_sparse else g for g in grads]
        return None, None, *ctx.sample_gradients(dense)


class Scope:
    """The weights of one pass, or of one sharded `unit` within the pass of the `outer` scope.

    It releases them when it can, lest a kept loss keep them too, and makes the same ones again if
    they are needed. It `is_running` during its pass, forward or backward.
    """

    def __init__(
        self,
        key: int | None,
        make: Callable[[], Weights],
        outer: "Scope | None",
        unit: nn.Module | None,
    ) -> None:
        self.key, self._make, self.outer, self.unit = key, make, outer, unit
        self.is_running = True
        self._weights: Weights | None = make()

    def weights(self) -> Weights:
        if self._weights is None:
            with torch.enable_grad():
                self._weights = self._make()
        return self._weights

    def release(self) -> None:
        self._weights = None


class Substitution:
    """Puts the weights of the current `scope` in place of a model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.scope: Scope | None = None
        self._overrides: list[_Override] = []
        # Bound methods, as torch.compile requires.
        self._listings: list[_Override] = [
            (module, "named_parameters", types.MethodType(_named_weights, module))
            for module in model.modules()
        ]

    def _install(self, scope: Scope | None) -> None:
        overrides = [] if scope is None else self._listings[:]
        for visible in _visible_with(scope):
            for variable, weight in visible.weights():
                for module, role in variable.owners:
                    overrides.append((module, role, weight))
        for module, name, _ in self._overrides:
            module.__dict__.pop(name, None)
        for module, name, value in overrides:
            module.__dict__[name] = value
        self.scope, self._overrides = scope, overrides

    def enter(
        self, key: int | None, make: Callable[[], Weights], unit: nn.Module | None = None
    ) -> Scope:
        """Begins a forward pass at the weights that `make` gives."""
        scope = Scope(key, make, self.scope, unit)
        self._install(scope)
        return scope

    def exit(self, scope: Scope) -> None:
        """Ends a forward pass."""
        scope.is_running = False
        self._install(scope.outer)

    def resume_in_backward(self, scope: Scope, inputs: Any, output: Any) -> None:
        """Arranges for the scope's weights to be in place while backward goes through its pass.

        Autograd takes later operations first. So from the moment that it reaches a pass's output
        until it reaches an earlier pass's, any recomputation belongs to that pass.
        """
        input_nodes = {tensor.grad_fn for tensor in computed_tensors(inputs)}
        for tensor in computed_tensors(output):
            if tensor.grad_fn not in input_nodes:
                tensor.register_hook(functools.partial(self._at_output, scope, input_nodes))

    def _at_output(self, scope: Scope, input_nodes: set[Any], grad: Tensor) -> None:
        self._enter_backward(scope, grad)
        if torch.is_grad_enabled():
            # A second derivative, such as a gradient penalty's, enters the pass at any node.
            # A hook that kept its own node would never be freed, so it asks torch for it.
            for node in nodes_between([compat.current_autograd_node()], input_nodes):
                if node.next_functions and id(scope) not in node.metadata:
                    node.metadata[id(scope)] = True
                    node.register_prehook(functools.partial(self._enter_backward, scope))

    def _enter_backward(self, scope: Scope, grad: Any) -> None:
        if scope not in _visible_with(self.scope):
            scope.is_running = True
            self._switch(scope)
            compat.call_after_backward(_BackwardExit(self, scope))

    def exit_backward(self, scope: Scope) -> None:
        """Ends a backward pass."""
        scope.is_running = False
        if scope in _visible_with(self.scope):
            outer = scope.outer
            while outer is not None and not outer.is_running:
                outer = outer.outer
            self._switch(outer)

    def _switch(self, scope: Scope | None) -> None:
        staying = _visible_with(scope)
        for old in _visible_with(self.scope):
            if old not in staying:
                old.release()
        self._install(scope)


class _BackwardExit:
    """A callback that exits a scope once, even if a failed backward pass drops it uncalled."""

    def __init__(self, substitution: Substitution, scope: Scope) -> None:
        self._pending = [(substitution, scope)]

    def __call__(self) -> None:
        while self._pending:
            Substitution.exit_backward(*self._pending.pop())

    __del__ = __call__


def _visible_with(scope: Scope | None) -> list[Scope]:
    """The scopes whose weights are in place while this one's are, from the outermost in."""
    if scope is None:
        return []
    return [scope] if scope.unit is None else [*_visible_with(scope.outer), scope]


def _named_weights(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters` as a running model should find it: the sample, with nothing attached."""
    for name, _ in type(module).named_parameters(module, *args, **kwargs):
        path, _, role = name.rpartition(".")
        if not is_attached(role):
            yield name, getattr(module.get_submodule(path), role)


def computed_tensors(value: Any, depth: int = _DEEPEST_OUTPUT) -> Iterator[Tensor]:
    """The tensors with a `grad_fn` in any container or object.

    A view's base stands for it, since a change in place would take the view's hooks off the graph.
    """
    if isinstance(value, Tensor):
        base = compat.view_base(value)
        base = value if base is None else base
        if base.grad_fn is not None:
            yield base
    elif depth and not isinstance(value, nn.Module):
        if not isinstance(value, tuple | list):
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            value = fields.values()
        for item in value:
            yield from computed_tensors(item, depth - 1)


def nodes_between(ends: Iterable[Any], starts: Iterable[Any]) -> Iterator[Any]:
    """Autograd's nodes from `ends` back to the leaves, short of `starts` and of any sample."""
    pending, seen = list(ends), {None, *starts}
    while pending:
        node = pending.pop()
        if node not in seen and not hasattr(node, "sample_gradients"):
            seen.add(node)
            yield node
            pending += [parent for parent, _ in node.next_functions]
