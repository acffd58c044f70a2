"""Makes the model read one draw of its weights: in its forward pass, and again in the backward
pass, when a checkpoint inside it recomputes.

A draw only shadows the parameters, as attributes of their modules. So optimisers, `state_dict`
and FSDP never see noise.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.training.variational.graph import nodes_between, results
from priorwise.training.variational.slots import Slot, is_companion

Weights = list[tuple[Slot, Tensor]]
Make = Callable[[], Weights]
Shadow = tuple[nn.Module, str, Any]  # an attribute that hides what the module has by that name


class Scene:
    """The weights of one pass, or of one sharded `unit` within the `outer` scene's pass.

    It lets go of them when it can, lest a kept loss keep them too, and makes the same ones again
    if they are needed. It is `live` while its pass runs, forward or backward.
    """

    def __init__(
        self, key: int | None, make: Make, outer: "Scene | None", unit: nn.Module | None
    ) -> None:
        self.key, self._make, self.outer, self.unit = key, make, outer, unit
        self.live = True
        self._weights: Weights | None = make()

    def weights(self) -> Weights:
        if self._weights is None:
            with torch.enable_grad():
                self._weights = self._make()
        return self._weights

    def release(self) -> None:
        self._weights = None


def _chain(scene: Scene | None) -> list[Scene]:
    """The scenes that are shown with it, from the outermost in."""
    if scene is None:
        return []
    return [scene] if scene.unit is None else [*_chain(scene.outer), scene]


class Stage:
    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._shadows: list[Shadow] = []
        self.scene: Scene | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_listings"}

    @functools.cached_property
    def _listings(self) -> list[Shadow]:
        """Bound methods, as torch.compile requires, though these cannot be pickled."""
        return [(m, "named_parameters", types.MethodType(_named_weights, m)) for m in self._modules]

    def _show(self, scene: Scene | None) -> None:
        shadows = [] if scene is None else self._listings[:]
        for own in _chain(scene):
            for slot, weight in own.weights():
                for module, role in slot.owners:
                    shadows.append((module, role, weight))
        for module, name, _ in self._shadows:
            module.__dict__.pop(name, None)
        for module, name, value in shadows:
            module.__dict__[name] = value
        self.scene, self._shadows = scene, shadows

    def enter(self, key: int | None, make: Make, unit: nn.Module | None = None) -> Scene:
        scene = Scene(key, make, self.scene, unit)
        self._show(scene)
        return scene

    def exit(self, scene: Scene) -> None:
        scene.live = False
        self._show(scene.outer)

    def return_in_backward(self, scene: Scene, inputs: Any, output: Any) -> None:
        """Autograd takes later operations first. So from the moment that it reaches a pass's
        output until it reaches an earlier pass's, any recomputation belongs to that pass."""
        given = {tensor.grad_fn for tensor in results(inputs)}
        for tensor in results(output):
            if tensor.grad_fn not in given:
                tensor.register_hook(functools.partial(self._reach, scene, given))

    def _reach(self, scene: Scene, given: set[Any], gradient: Tensor) -> None:
        self._resume(scene, gradient)
        if torch.is_grad_enabled():
            # A second derivative, such as a gradient penalty's, enters the pass at any node.
            # A hook that kept its own node would never be freed, so it asks torch for it.
            for node in nodes_between([torch._C._current_autograd_node()], given):
                if node.next_functions and id(scene) not in node.metadata:
                    node.metadata[id(scene)] = True
                    node.register_prehook(functools.partial(self._resume, scene))

    def _resume(self, scene: Scene, gradient: Any) -> None:
        if scene not in _chain(self.scene):
            scene.live = True
            self._switch(scene)
            # As DDP and FSDP do: torch has no other way to learn that a backward pass has ended.
            torch.autograd.Variable._execution_engine.queue_callback(_Exit(self, scene))

    def leave(self, scene: Scene) -> None:
        """Ends a scene's backward pass."""
        scene.live = False
        if scene in _chain(self.scene):
            outer = scene.outer
            while outer is not None and not outer.live:
                outer = outer.outer
            self._switch(outer)

    def _switch(self, scene: Scene | None) -> None:
        staying = _chain(scene)
        for old in _chain(self.scene):
            if old not in staying:
                old.release()
        self._show(scene)


def _named_weights(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """`named_parameters` as a running model should find it: the draw, without the companions."""
    for name, _ in type(module).named_parameters(module, *args, **kwargs):
        path, _, role = name.rpartition(".")
        if not is_companion(role):
            yield name, getattr(module.get_submodule(path), role)


class _Exit:
    """Leaves a scene once. Autograd drops its callbacks uncalled when a backward pass fails."""

    def __init__(self, stage: Stage, scene: Scene) -> None:
        self._pending = [(stage, scene)]

    def __call__(self) -> None:
        while self._pending:
            Stage.leave(*self._pending.pop())

    __del__ = __call__
