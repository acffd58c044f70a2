"""Follows the settings that change during a fit, as when a callback anneals a temperature."""

from collections.abc import Iterable

from torch import nn

from priorwise._util import compat
from priorwise.models.reach import SCALARS, Binding, Reach, Watch


class Settings:
    """The variables that the user's model reads, its layers' plain attributes, and global hooks.

    The variables that `other` reads are watched too.
    """

    def __init__(self, model: nn.Module, other: object = None) -> None:
        self._attributes = [
            (path, vars(layer), name)
            for path, layer in model.named_modules()
            for name, value in vars(layer).items()
            if type(value) in SCALARS and name != "training" and not name.startswith("_")
        ]
        self._values = [attributes[name] for _, attributes, name in self._attributes]
        own = [Binding(attributes.get, name) for _, attributes, name in self._attributes]
        hooks = Binding(lambda _: compat.has_global_hooks(), "")
        self.has_changed = Watch([hooks, *own, *Reach([model, other]).bindings()]).has_changed

    def pass_on(self, replicas: Iterable[nn.Module]) -> None:
        """Gives the copies each number, flag or string that has been set on the user's layers."""
        replicas = list(replicas)
        for index, (path, attributes, name) in enumerate(self._attributes):
            value = attributes.get(name)
            if value is not self._values[index] and type(value) in SCALARS:
                self._values[index] = value
                for replica in replicas:
                    setattr(replica.get_submodule(path), name, value)
