"""The user's model without its weights, from which plain copies are made.

The working copy will not do: it holds the scales, and FSDP and checkpoint wrappers change it.
"""

import copy
import itertools
from collections.abc import MutableMapping
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from priorwise.network.probe import refuse_borrowed
from priorwise.network.replica import replicate, trainable
from priorwise.training.variational import shards
from priorwise.training.variational.stage import results


class Blueprint:
    def __init__(self, original: nn.Module, working: nn.Module) -> None:
        self._empty = replicate(original, {}).to("meta")
        self.modules = list(working.modules())
        self._originals: MutableMapping[str, Tensor] = WeakValueDictionary(trainable(original))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_originals": {}}

    def check_first_output(self, output: Any) -> None:
        """Refuses a working copy that still reaches the original's weights."""
        if self._originals and (computed := list(results(output))):
            refuse_borrowed(dict(self._originals), computed)
            self._originals = {}

    def filled(self) -> nn.Module:
        """It shares the working copy's parameters, and has its own buffers."""
        model = copy.deepcopy(self._empty)
        made: dict[int, Tensor] = {}  # so that ties survive
        for empty, working in zip(model.modules(), self.modules, strict=True):
            roles = [role for role, held in empty._parameters.items() if held is not None]
            tensors = itertools.chain(
                ((role, working._parameters[role]) for role in roles), working._buffers.items()
            )
            for role, tensor in tensors:
                if tensor is not None and id(tensor) not in made:
                    own = shards.whole(tensor).detach()
                    made[id(tensor)] = nn.Parameter(own, False) if role in roles else own.clone()
                setattr(empty, role, made.get(id(tensor)))
        return model
