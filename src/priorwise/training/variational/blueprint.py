"""The user's model without its weights, from which plain copies are made, and what ensures that
the working copy stays true to it.

The working copy will not do: it holds the scales, and FSDP and checkpoint wrappers change it.
"""

import copy
import itertools
import re
from collections.abc import Mapping, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from priorwise.errors import ModelError
from priorwise.models.inspection.trial import refuse_borrowed
from priorwise.models.replica import replicate, trainable
from priorwise.training.variational import shards
from priorwise.training.variational.graph import nodes_between, results
from priorwise.training.variational.slots import is_companion
from priorwise.training.variational.survey import TOO_LATE

_FOR_TRAINING = re.compile("^training$|checkpoint|fsdp")


class Blueprint:
    def __init__(self, original: nn.Module, working: nn.Module) -> None:
        self._empty, self._layers = replicate(original, {}), _layers(working)
        for layer in _layers(self._empty):
            layer._modules.update(dict.fromkeys(_scripted(layer)))
        self._empty.to("meta")
        self._originals: MutableMapping[str, Tensor] = WeakValueDictionary(trainable(original))
        self._checked = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_originals": {}}

    def check_first_pass(self, inputs: Any, output: Any, drawn: bool) -> None:
        """Refuses a working copy that reaches the original's weights, or its own means."""
        if self._checked or not drawn or not (computed := list(results(output))):
            return
        refuse_borrowed(dict(self._originals), computed)
        nodes = nodes_between((y.grad_fn for y in computed), (x.grad_fn for x in results(inputs)))
        reached = {id(getattr(node, "variable", None)) for node in nodes}
        for name, parameter in self._layers[0].named_parameters():
            if id(parameter) in reached:
                raise ModelError(
                    f"The model reaches {name!r} through a plain list, dict or closure, where a "
                    "draw cannot replace it. Read it from its layer in forward, or use pw.fit. "
                    "Call other methods that feed forward inside `with bnn.one_draw():`."
                )
        self._checked = True

    def filled(self, present: nn.Module) -> nn.Module:
        """It shares the parameters of the `present` working copy, and has its own buffers."""
        if gone := set(self._layers) - set(present.modules()):
            raise ModelError(f"A {type(gone.pop()).__name__} has left the model. {TOO_LATE}")
        model = copy.deepcopy(self._empty)
        made: dict[int, Tensor] = {}  # so that ties survive
        for empty, working in zip(_layers(model), self._layers, strict=True):
            roles = [role for role, held in empty._parameters.items() if held is not None]
            tensors = itertools.chain(
                ((role, working._parameters[role]) for role in roles), working._buffers.items()
            )
            for role, tensor in tensors:
                if tensor is not None and id(tensor) not in made:
                    own = shards.whole(tensor).detach()
                    made[id(tensor)] = nn.Parameter(own, False) if role in roles else own.clone()
                setattr(empty, role, made.get(id(tensor)))
            empty._modules.update(_scripted(working))
            vars(empty).update(_settings(working))
        return model


def _layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not isinstance(module, ScriptModule)]


def _scripted(layer: nn.Module) -> dict[str, ScriptModule]:
    """Its frozen TorchScript children, which cannot be emptied, and so are taken whole."""
    return {name: own for name, own in layer._modules.items() if isinstance(own, ScriptModule)}


def _settings(module: nn.Module) -> dict[str, Any]:
    """Plain attributes, such as a temperature, which the user's loop may have changed. The
    switches of training itself stay behind, as does the machinery that they turn on."""
    return {
        name: value.detach().clone() if isinstance(value, Tensor) else value
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | Tensor)
        and name not in module._parameters
        and not _FOR_TRAINING.search(name)
    }


def stop_sharing(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Before a state is loaded, frozen parameters that it changes leave the original's memory."""
    for name, held in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        new = state.get(name)
        shared = not (held.requires_grad or is_companion(name) or shards.is_sharded(held))
        if shared and isinstance(new, Tensor) and not torch.equal(new.to(held.device), held):
            held.data = held.data.clone()
