"""Which weights each pass of the model runs at, and the penalty that comes with them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.training.variational.group import Group, Source
from priorwise.training.variational.independent import Independent, fresh_key
from priorwise.training.variational.slots import Slot
from priorwise.training.variational.stage import Scene, Stage, Weights
from priorwise.training.variational.survey import Survey

Share = list[tuple[Group, list[Slot]]]


class Draws:
    """Under FSDP a layer's parameters are whole only while it runs, so each sharded *unit* draws
    its own share then, from the pass's key."""

    def __init__(self, groups: Sequence[Group], model: nn.Module) -> None:
        self._groups, self._stage = groups, Stage(model)
        self._placed = {owner for group in groups for slot in group.slots for owner in slot.owners}
        self._root: Share = [(group, group.slots) for group in groups]
        self._units: dict[nn.Module, Share] = {}
        self._held: list[int | None] = []
        self._survey: Survey | None = None
        self._sources: list[Source] = []  # kept from pass to pass, unless they must be gathered
        self._prices: list[Tensor] = []  # the penalties that came with the last draw
        self._priced_at: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_survey": None, "_sources": [], "_prices": []}

    def follow(self, root: nn.Module) -> Survey:
        """Catches up with whatever was done to the module since the last call."""
        if self._survey is None or not self._survey.is_current():
            self._survey = survey = Survey(root, self._placed)
            if not self._units.keys() >= set(survey.units):
                self._divide(survey.units)
            self._sources, self._prices = [] if survey.sharded else _sources(self._root), []
        return self._survey

    def _weights(self, share: Share, key: int | None, factor: float | None = None) -> Weights:
        """With no key, the means. With a factor, the draw is priced too."""
        if key is None:
            return [(slot, group.mean(slot)) for group, slots in share for slot in slots]
        weights: Weights = []
        prices: list[Tensor] = []
        for source in self._sources or _sources(share):
            drawn = source.draw(key, factor)
            weights += zip(source.slots, drawn, strict=False)
            prices += drawn[len(source.slots) :]
        if prices:
            self._prices, self._priced_at = prices, self._state(factor)
        return weights

    def _state(self, factor: float | None) -> object:
        """All that a penalty depends on."""
        passes = [group.passes_made.backward for group in self._groups]
        return factor, passes, self._survey and self._survey.versions()

    @contextlib.contextmanager
    def holding(self, root: nn.Module, key: int | None) -> Iterator[None]:
        """Fixes the key of every pass, and shows its weights between them."""
        make = functools.partial(self._weights, [] if self.follow(root).units else self._root, key)
        scene = self._stage.enter(key, make)
        self._held.append(key)
        try:
            yield
        finally:
            self._held.pop()
            self._stage.exit(scene)
            scene.release()

    def begin(self, root: nn.Module, factor: float) -> Scene:
        survey, training = self.follow(root), torch.is_grad_enabled()
        if training:
            survey.refuse_new_weights()
        key = self._held[-1] if self._held else fresh_key()
        priced = factor if training and not survey.sharded else None
        return self._stage.enter(key, functools.partial(self._weights, self._root, key, priced))

    def end(self, scene: Scene, inputs: Any, output: Any) -> None:
        self._stage.exit(scene)
        if torch.is_grad_enabled():
            self._stage.return_in_backward(scene, inputs, output)

    def penalty(self, factor: float) -> Tensor:
        """The last draw's node takes the penalty's gradient in its own pass, if it is current."""
        prices: list[Tensor] = []
        if torch.is_grad_enabled() and self._priced_at == self._state(factor):
            prices, self._prices = self._prices, []  # the caller may change them in place
        others = []
        for group in self._groups:
            group.confine()
            if not prices or group.penalty is not None:
                others.append(factor * group.value())
        return functools.reduce(torch.add, prices + others)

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
        if (outer := self._stage.scene) is not None:
            make = functools.partial(self._weights, self._units[unit], outer.key)
            self._stage.enter(outer.key, make, unit)

    @torch.compiler.disable
    def _end_unit(self, unit: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        if (scene := self._stage.scene) is not None and scene.unit is unit:
            self.end(scene, (*args, *kwargs.values()), output)
            scene.release()


def _sources(share: Share) -> list[Source]:
    return [source for group, slots in share for source in group.sources(slots)]
