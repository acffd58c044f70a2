"""What one walk over a `Variational` finds, so that a step need not walk it again."""

import itertools
import operator
from collections.abc import Collection

from torch import nn

from priorwise.errors import ModelError
from priorwise.training.variational import shards
from priorwise.training.variational.slots import is_companion

TOO_LATE = "Unfreeze, add, replace or convert layers first, and then call pw.Variational."
_KIND = operator.attrgetter("requires_grad", "dtype", "device")


class Survey:
    """`placed` has each module and name under which `root.model` has a posterior."""

    def __init__(self, root: nn.Module, placed: Collection[tuple[nn.Module, str]]) -> None:
        self.units = shards.units_among(root.modules())
        self._parameters = list(root.parameters())
        self.sharded = bool(self.units) or any(map(shards.is_sharded, self._parameters))
        self._new = [
            f"{role!r} of a {type(module).__name__}"
            for module in root.get_submodule("model").modules()
            for role, held in module._parameters.items()
            if held is not None and held.requires_grad
            if (module, role) not in placed and not is_companion(role)
        ]
        # These views follow their dicts.
        self._views = [own.values() for m in root.modules() for own in (m._modules, m._parameters)]
        self._members = list(itertools.chain(*self._views))  # so that no id is used again
        self._found = self._look()

    def _look(self) -> list[object]:
        return [*map(id, itertools.chain(*self._views)), *map(_KIND, self._parameters)]

    def is_current(self) -> bool:
        """Whether no layer or parameter has been added, replaced, moved, frozen or unfrozen."""
        return self._look() == self._found

    def versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters if parameter.requires_grad]

    def refuse_new_weights(self) -> None:
        """They would train with no prior, and one that was frozen is the original's own."""
        if self._new:
            raise ModelError(
                f"The {self._new[0]} was not trainable when the model was wrapped, so it has no "
                f"posterior. {TOO_LATE}"
            )
