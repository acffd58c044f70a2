"""Which weights each pass of the model runs at."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise.training.variational.group import Group
from priorwise.training.variational.independent import Independent, fresh_key
from priorwise.training.variational.slots import Slot
from priorwise.training.variational.stage import Scene, Stage

Share = list[tuple[Group, list[Slot]]]


class _Prices(NamedTuple):
    """The penalties that came with the last draw, and the parameters' versions then."""

    values: dict[Group, Tensor]
    versions: list[tuple]


class Draws:
    """Under FSDP a layer's parameters are whole only while it runs, so each sharded *unit* draws
    its own then, from the pass's key."""

    def __init__(self, groups: Sequence[Group], modules: Sequence[nn.Module]) -> None:
        self._groups, self.stage = groups, Stage(modules)
        self._root: Share = [(group, group.slots) for group in groups]
        self._units: dict[nn.Module, Share] = {}
        self._prices: _Prices | None = None
        self._held: list[int | None] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prices": None}

    def weights(self, share: Share, key: int | None, priced: bool = False) -> dict[Slot, Tensor]:
        """With no key, the means."""
        weights: dict[Slot, Tensor] = {}
        values = {}
        for group, slots in share:
            own, value = (
                (group.means(slots), None) if key is None else group.draw(slots, key, priced)
            )
            weights |= own
            if value is not None:
                values[group], group.spent = value, False
        if values:
            self._prices = _Prices(values, self._versions())
        return weights

    def _versions(self) -> list[tuple]:
        slots = (slot for group in self._groups for slot in group.slots)
        return [(id(t), t._version, t.requires_grad) for s in slots for t in s.tensors().values()]

    @contextlib.contextmanager
    def holding(self, key: int | None, sharded: bool) -> Iterator[None]:
        """Fixes the key of every pass, and shows its weights between them."""
        make = functools.partial(self.weights, [] if sharded else self._root, key)
        scene = self.stage.enter(key, make, make())
        self._held.append(key)
        try:
            yield
        finally:
            self._held.pop()
            self.stage.exit(scene)
            scene.release()

    def begin(self, units: Sequence[nn.Module]) -> Scene:
        key = self._held[-1] if self._held else fresh_key()
        if not self._units.keys() >= set(units):
            self._divide(units)
        make = functools.partial(self.weights, self._root, key)
        return self.stage.enter(key, make, make(torch.is_grad_enabled() and not units))

    def end(self, scene: Scene, inputs: Any, output: Any) -> None:
        self.stage.exit(scene)
        if torch.is_grad_enabled():
            self.stage.return_in_backward(scene, inputs, output)

    def penalty(self) -> Tensor:
        """The last draw's node takes the penalty's gradient in its own pass, if it is current."""
        prices = self._prices
        known = {}
        if prices and torch.is_grad_enabled() and prices.versions == self._versions():
            known = prices.values
        values = []
        for group in self._groups:
            group.confine()
            values.append(known[group] if group in known and not group.spent else group.value())
        return functools.reduce(torch.add, values)

    def _divide(self, units: Sequence[nn.Module]) -> None:
        """Gives each slot to the innermost units that hold it. A joint draw stays at the root."""
        homes = {module: unit for unit in units for module in unit.modules()}
        inner = [unit for unit in units if self._groups[0] not in set(unit.modules())]
        for unit in inner:
            if unit not in self._units:
                unit.register_forward_pre_hook(self._begin_unit)
                unit.register_forward_hook(self._end_unit, with_kwargs=True, always_call=True)
        self._root, self._units = [], {unit: [] for unit in units}
        for group in self._groups:
            slots: dict[Any, list[Slot]] = {}
            for slot in group.slots:
                own = {homes.get(module) for module, _ in slot.owners}
                divisible = isinstance(group, Independent) and own <= set(inner)
                for home in own if divisible else [None]:
                    slots.setdefault(home, []).append(slot)
            for unit, share in slots.items():
                self._units.get(unit, self._root).append((group, share))

    @torch.compiler.disable
    def _begin_unit(self, unit: nn.Module, args: tuple) -> None:
        if (outer := self.stage.scene) is not None:
            make = functools.partial(self.weights, self._units[unit], outer.key)
            self.stage.enter(outer.key, make, make(), unit)

    @torch.compiler.disable
    def _end_unit(self, unit: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if (scene := self.stage.scene) is not None and scene.unit is unit:
            self.end(scene, (args, kwargs), output)
            scene.release()
