"""The working copy of the user's model, which holds the posterior, and plain copies of it.

The working copy cannot itself be copied into a plain model: it holds the scales, and FSDP and
checkpoint wrappers change it. So a template with no weights is kept beside it.
"""

import copy
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from priorwise._util import compat
from priorwise.errors import ModelError
from priorwise.models.fast_cpu import FastForward, use_fast_layers
from priorwise.models.inspection.trial import refuse_borrowed
from priorwise.models.replica import replicate, trainable
from priorwise.training.variational import shards
from priorwise.training.variational.parameters import is_attached
from priorwise.training.variational.substitution import computed_tensors, nodes_between

WRAP_LAST = "Unfreeze, add, replace or convert layers first, and then call pw.Variational."
_FOR_TRAINING = re.compile("^training$|checkpoint|fsdp")


def refuse_unwrappable(model: nn.Module) -> None:
    """Raises if a sample could not take the place of the model's trainable parameters."""
    trainable(model)
    if any(is_attached(name) for name, _ in model.named_parameters()):
        raise ModelError("The model is already variational. Wrap the plain model, once.")
    for module in model.modules():
        if isinstance(module, ScriptModule) and any(p.requires_grad for p in module.parameters()):
            raise ModelError(
                "A TorchScript module keeps its weights where a draw cannot replace them. Wrap the "
                "Python module, freeze the scripted one, or use pw.fit."
            )


def make_working_copy(original: nn.Module, locations: Mapping[str, Tensor]) -> nn.Module:
    """A copy in training mode, with these parameters. It shares the original's frozen ones."""
    model = replicate(original, locations)
    model = model if original.training else model.train()
    speed_up(model)
    model.register_load_state_dict_pre_hook(copy_on_load)
    return model


def copy_on_load(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, which gives frozen parameters their own memory before it
    changes them. They would otherwise change in the original model too."""
    for name, held in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        new = state.get(name)
        is_shared = not (held.requires_grad or is_attached(name) or shards.is_sharded(held))
        if is_shared and isinstance(new, Tensor) and not torch.equal(new.to(held.device), held):
            held.data = held.data.clone()


class _TransientForward(FastForward):
    """A fast `forward` that is pickled as the layer's ordinary one, which is torch's."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (type(self.layer).forward, self.layer)


def speed_up(model: nn.Module) -> None:
    """Gives layers their fast `forward`, in a new working copy or in an unpickled one."""
    layers = _layers(model)
    for layer in layers:
        forward = vars(layer).get("forward")
        is_ordinary = isinstance(forward, functools.partial) and forward.func is type(layer).forward
        if is_ordinary and forward.args == (layer,) and not forward.keywords:  # type: ignore[union-attr]
            del layer.forward
    use_fast_layers(model)
    for layer in layers:
        if isinstance(vars(layer).get("forward"), FastForward):
            layer.forward = _TransientForward(layer)


@dataclass(eq=False)
class MetaTemplate:
    """The user's model on the meta device, from which plain copies are made.

    Attributes:
        empty: the model without its weights.
        layers: the working copy's modules, in the order of those of `empty`.
        is_checked: whether a pass has shown that the working copy reads its samples.
        originals: the user's own parameters, for that check.
    """

    empty: nn.Module
    layers: list[nn.Module]
    is_checked: bool = False
    originals: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, original: nn.Module, working: nn.Module) -> Self:
        empty = replicate(original, {})
        for layer in _layers(empty):
            compat.own_children(layer).update(dict.fromkeys(_scripted_children(layer)))
        originals = WeakValueDictionary(trainable(original))
        return cls(empty.to("meta"), _layers(working), originals=originals)

    def to_state(self) -> dict[str, Any]:
        """The constructor's arguments. A copy has no tie to the original's parameters."""
        return {"empty": self.empty, "layers": self.layers, "is_checked": self.is_checked}

    def check_first_pass(self, inputs: Any, output: Any) -> None:
        """Refuses a working copy that reaches the original's weights, or its own means."""
        if self.is_checked or not (outputs := list(computed_tensors(output))):
            return
        refuse_borrowed(dict(self.originals), outputs)
        input_nodes = (x.grad_fn for x in computed_tensors(inputs))
        nodes = nodes_between((y.grad_fn for y in outputs), input_nodes)
        reached = {id(getattr(node, "variable", None)) for node in nodes}
        for name, parameter in self.layers[0].named_parameters():
            if id(parameter) in reached:
                raise ModelError(
                    f"The model reaches {name!r} through a plain list, dict or closure, where a "
                    "draw cannot replace it. Read it from its layer in forward, or use pw.fit. "
                    "Call other methods that feed forward inside `with bnn.one_draw():`."
                )
        self.is_checked = True

    def plain_copy(self, working: nn.Module) -> nn.Module:
        """A model that shares the working copy's parameters, and has copies of its buffers."""
        if gone := set(self.layers) - set(working.modules()):
            raise ModelError(f"A {type(gone.pop()).__name__} has left the model. {WRAP_LAST}")
        model = copy.deepcopy(self.empty)
        copies: dict[int, Tensor] = {}  # so that ties survive
        for target, source in zip(_layers(model), self.layers, strict=True):
            roles = [role for role, p in compat.own_parameters(target).items() if p is not None]
            parameters = {role: compat.own_parameters(source)[role] for role in roles}
            for role, tensor in (parameters | compat.own_buffers(source)).items():
                if tensor is not None and id(tensor) not in copies:
                    whole = shards.whole(tensor).detach()
                    is_parameter = role in parameters
                    copies[id(tensor)] = (
                        nn.Parameter(whole, False) if is_parameter else whole.clone()
                    )
                setattr(target, role, copies.get(id(tensor)))
            compat.own_children(target).update(_scripted_children(source))
            vars(target).update(_plain_attributes(source))
        return model


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not isinstance(module, ScriptModule)]


def _scripted_children(layer: nn.Module) -> dict[str, ScriptModule]:
    """Its frozen TorchScript children, which cannot be emptied, and so are taken whole."""
    children = compat.own_children(layer)
    return {name: child for name, child in children.items() if isinstance(child, ScriptModule)}


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Attributes, such as a temperature, which the user's loop may have changed. The switches of
    training itself stay behind, as does the machinery that they turn on."""
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | Tensor)
        and name not in compat.own_parameters(module)
        and not _FOR_TRAINING.search(name)
    }
