"""Chooses the weights for each pass of the model, and keeps the penalty that comes with them."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util import compat
from priorwise.errors import ModelError
from priorwise.training.variational import shards
from priorwise.training.variational.groups import Group, Source, new_key
from priorwise.training.variational.parameters import VariationalParameter, is_attached
from priorwise.training.variational.substitution import Scope, Substitution, Weights
from priorwise.training.variational.working_copy import WRAP_LAST

# Some parameters of each of some groups.
Selection = list[tuple[Group, list[VariationalParameter]]]
_KIND = operator.attrgetter("requires_grad", "dtype", "device")


class ModuleIndex:
    """What one walk over a `Variational` finds, so that a step need not walk it again.

    `known` has each module and name under which `root.model` has a posterior.
    """

    def __init__(self, root: nn.Module, known: Collection[tuple[nn.Module, str]]) -> None:
        self.units = shards.units_among(root.modules())
        self._tensors = list(root.parameters())
        self._trainable = [tensor for tensor in self._tensors if tensor.requires_grad]
        self.is_sharded = bool(self.units) or any(map(shards.is_sharded, self._tensors))
        self._new_weights = [
            f"{role!r} of a {type(module).__name__}"
            for module in root.get_submodule("model").modules()
            for role, parameter in compat.own_parameters(module).items()
            if parameter is not None and parameter.requires_grad
            if (module, role) not in known and not is_attached(role)
        ]
        self._live_views = [
            registry(module).values()
            for module in root.modules()
            for registry in (compat.own_children, compat.own_parameters)
        ]
        self._keep_alive = list(itertools.chain(*self._live_views))  # so that no id is used again
        self._indexed = self._fingerprint()

    def _fingerprint(self) -> list[object]:
        return [*map(id, itertools.chain(*self._live_views)), *map(_KIND, self._tensors)]

    def is_current(self) -> bool:
        """Whether no layer or parameter has been added, replaced, moved, frozen or unfrozen."""
        return self._fingerprint() == self._indexed

    def versions(self) -> list[int]:
        """How often each trainable tensor has been changed in place."""
        return [*map(compat.version, self._trainable)]

    def refuse_new_weights(self) -> None:
        """They would train with no prior, and one that was frozen is the original's own."""
        if self._new_weights:
            raise ModelError(
                f"The {self._new_weights[0]} was not trainable when the model was wrapped, so it "
                f"has no posterior. {WRAP_LAST}"
            )


class Sampler:
    """Samples the groups' weights for each pass, and substitutes them into the model.

    Under FSDP a layer's parameters are whole only while it runs. So each sharded *unit* samples its
    own weights then, from the pass's key, and the root samples the rest.
    """

    def __init__(self, groups: Sequence[Group], model: nn.Module) -> None:
        self._groups, self._substitution = groups, Substitution(model)
        self._known = {owner for g in groups for v in g.variables for owner in v.owners}
        self._at_root: Selection = [(group, group.variables) for group in groups]
        self._by_unit: dict[nn.Module, Selection] = {}
        self._held_keys: list[int | None] = []
        self._index: ModuleIndex | None = None
        self._sources: list[Source] = []  # kept from pass to pass, unless they must be gathered
        self._penalties: list[Tensor] = []  # those that came with the last sample
        self._penalties_depend_on: object = None

    def index(self, root: nn.Module) -> ModuleIndex:
        """The module's index, after catching up with all that was done to it since last time."""
        if self._index is None or not self._index.is_current():
            self._index = index = ModuleIndex(root, self._known)
            if not self._by_unit.keys() >= set(index.units):
                self._divide_among(index.units)
            self._sources = [] if index.is_sharded else _sources(self._at_root)
            self._penalties = []
        return self._index

    def _weights(
        self, selection: Selection, key: int | None, factor: float | None = None
    ) -> Weights:
        """A sample, or with no key the means. With a factor, the penalty is computed too."""
        if key is None:
            return [(v, group.mean(v)) for group, variables in selection for v in variables]
        weights: Weights = []
        penalties: list[Tensor] = []
        for source in self._sources or _sources(selection):
            results = source.sample(key, factor)
            weights += zip(source.variables, results, strict=False)
            penalties += results[len(source.variables) :]
        if penalties:
            self._penalties, self._penalties_depend_on = penalties, self._dependencies(factor)
        return weights

    def _dependencies(self, factor: float | None) -> object:
        """A value that changes whenever the penalty may have."""
        passes = [group.passes.backward for group in self._groups]
        return factor, passes, self._index and self._index.versions()

    @contextlib.contextmanager
    def holding(self, root: nn.Module, key: int | None) -> Iterator[None]:
        """Fixes the key of every pass, and leaves its weights in place between them."""
        selection = [] if self.index(root).units else self._at_root
        scope = self._substitution.enter(key, functools.partial(self._weights, selection, key))
        self._held_keys.append(key)
        try:
            yield
        finally:
            self._held_keys.pop()
            self._substitution.exit(scope)
            scope.release()

    def begin(self, root: nn.Module, factor: float) -> Scope:
        """Puts the weights for a forward pass in place."""
        index, is_training = self.index(root), torch.is_grad_enabled()
        if is_training:
            index.refuse_new_weights()
        key = self._held_keys[-1] if self._held_keys else new_key()
        with_penalty = is_training and not index.is_sharded
        make = functools.partial(
            self._weights, self._at_root, key, factor if with_penalty else None
        )
        return self._substitution.enter(key, make)

    def end(self, scope: Scope, inputs: Any, output: Any) -> None:
        """Takes a pass's weights away until its backward pass."""
        self._substitution.exit(scope)
        if torch.is_grad_enabled():
            self._substitution.resume_in_backward(scope, inputs, output)

    def penalty(self, factor: float) -> Tensor:
        """`factor` times the penalty.

        If the last sample's is still current it is used, so that one backward kernel gives the
        gradients of both the loss and the penalty.
        """
        fused: list[Tensor] = []
        if torch.is_grad_enabled() and self._penalties_depend_on == self._dependencies(factor):
            fused, self._penalties = self._penalties, []  # the caller may change them in place
        others = []
        for group in self._groups:
            group.project()
            if not fused or group.penalty is not None:
                others.append(factor * group.penalty_value())
        return functools.reduce(torch.add, fused + others)

    def _divide_among(self, units: Sequence[nn.Module]) -> None:
        """Gives each parameter to the innermost units that hold it, if its group is divisible."""
        unit_of = {module: unit for unit in units for module in unit.modules()}
        inner = [unit for unit in units if self._groups[0] not in set(unit.modules())]
        for unit in inner:
            if unit not in self._by_unit:
                unit.register_forward_pre_hook(self._begin_unit)
                unit.register_forward_hook(self._end_unit, with_kwargs=True, always_call=True)
        self._at_root, self._by_unit = [], {unit: [] for unit in units}
        for group in self._groups:
            assigned: dict[Any, list[VariationalParameter]] = {}
            for variable in group.variables:
                holders = {unit_of.get(module) for module, _ in variable.owners}
                for holder in holders if group.is_divisible and holders <= set(inner) else [None]:
                    assigned.setdefault(holder, []).append(variable)
            for unit, variables in assigned.items():
                self._by_unit.get(unit, self._at_root).append((group, variables))

    @torch.compiler.disable
    def _begin_unit(self, unit: nn.Module, args: tuple) -> None:
        if (outer := self._substitution.scope) is not None:
            make = functools.partial(self._weights, self._by_unit[unit], outer.key)
            self._substitution.enter(outer.key, make, unit)

    @torch.compiler.disable
    def _end_unit(self, unit: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if (scope := self._substitution.scope) is not None and scope.unit is unit:
            self.end(scope, (*args, *kwargs.values()), output)
            scope.release()


def _sources(selection: Selection) -> list[Source]:
    return [source for group, variables in selection for source in group.sources(variables)]
