"""Slots that one fused pass draws and prices together, and one more gives the slopes of."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from priorwise.training.variational.graph import Draw
from priorwise.training.variational.group import Group
from priorwise.training.variational.lanes import run_on_lanes
from priorwise.training.variational.passes import Passes, Task
from priorwise.training.variational.slots import Slot
from priorwise.training.variational.tensors import run_on_tensors

_LARGEST = 2**22  # weights; the gradients in one bundle's draw are freed before the next's pass
_MOST_KEPT_NOISE = 2**20  # up to here, reading the noise back is faster than making it again


class Bundle:
    """Its lists of tensors go name by name, and within a name slot by slot."""

    def __init__(
        self, group: Group, passes: Passes, members: Mapping[Slot, Mapping[str, Tensor]]
    ) -> None:
        self._group, self.members, self.slots = group, members, list(members)
        self._passes, self._names = passes, tuple(members[self.slots[0]])
        self._inputs = [own[name] for name in self._names for own in members.values()]
        self._learned = self._inputs[: len(group.learned) * len(members)]
        self._along = tuple(f"along {name}" for name in group.learned)
        self._places = [slot.row for slot in members] + [slot.stream for slot in members]
        locations = self._inputs[: len(members)]
        small = sum(map(torch.numel, locations)) <= _MOST_KEPT_NOISE
        self._keeps_noise = small and group.family.marginal.has_scale
        self._fused = locations[0].is_cpu and passes.runs_on_lanes
        # A shard has no padding to restore: it gives only the penalty, and is never run.
        self._padding = [
            (index, row)
            for index, slot in enumerate(members)
            for row in slot.padding_rows
            if locations[index].shape == slot.site.shape
        ]

    def draw(self, key: int, factor: float | None) -> Sequence[Tensor]:
        factor = factor if self._group.penalty is None else None
        noise: list[Tensor] = []
        keep = self._keeps_noise and torch.is_grad_enabled()
        weights = functools.partial(self._weights, key, factor, noise if keep else None)
        slopes = functools.partial(self._slopes, key, factor, noise)
        return Draw.apply(weights, slopes, *self._learned)

    def _weights(self, key: int, factor: float | None, noise: list[Tensor] | None) -> list[Tensor]:
        function = "weight" if factor is None else "weight_and_penalty"
        outputs = ("weight",) if noise is None else ("weight", "noise")
        drawn, count = self._run(function, outputs, {}, key, factor or 0.0), len(self.slots)
        if noise is not None:
            noise += drawn[count : 2 * count]
            del drawn[count : 2 * count]
        if drawn[0].dtype != (dtype := self._inputs[0].dtype):
            drawn[:count] = [weight.to(dtype) for weight in drawn[:count]]
        for index, row in self._padding:
            drawn[index][row] = self._inputs[index][row]
        return drawn

    def _slopes(
        self, key: int, factor: float | None, kept: list[Tensor], pulls: list[Any]
    ) -> Sequence[Tensor | None]:
        """`pulls` are the gradients in what was drawn, or None where nothing used it."""
        self._group.passes_made.backward += 1
        noise, kept[:] = kept[:], []
        if torch.is_grad_enabled() and not noise:  # the back end that records has other noise
            with torch.no_grad():
                noise = self._run("weight", ("noise",), {}, key, 0.0)
        if factor is None or (share := pulls.pop()) is None:
            return self._unpenalised_slopes(key, noise, pulls)
        for index, pull in enumerate(pulls):
            if pull is None:
                pulls[index] = torch.zeros_like(self._inputs[index])
        share = share.item() if self._fused and not share.requires_grad else share
        return self._all_slopes(key, noise, pulls, factor * share)

    def _unpenalised_slopes(
        self, key: int, noise: list[Tensor], pulls: list[Any]
    ) -> list[Tensor | None]:
        """Only for the slots that were used. Each reentrant checkpoint reaches just a few."""
        used = [pull is not None for pull in pulls]
        if not any(used):
            return [None] * len(self._learned)
        members = dict(compress(self.members.items(), used))
        part = self if all(used) else Bundle(self._group, self._passes, members)
        found = iter(part._all_slopes(key, [*compress(noise, used)], [*compress(pulls, used)], 0.0))
        return [next(found) if own else None for own in used * len(self._along)]

    def _all_slopes(
        self, key: int, noise: list[Tensor], pulls: list[Tensor], factor: Tensor | float
    ) -> list[Tensor]:
        given = {"gradient": pulls, "noise": noise} if noise else {"gradient": pulls}
        slopes = self._run("slopes", self._along, given, key, factor)
        for index, row in self._padding:
            # The row is a point with no prior, which a tied output layer may still move.
            for slope in slopes[index :: len(pulls)]:
                slope[row] = pulls[index][row] if slope is slopes[index] else 0
        return slopes

    def _run(
        self,
        function: str,
        outputs: tuple[str, ...],
        given: Mapping[str, list[Tensor]],
        key: int,
        factor: Any,
    ) -> list[Tensor]:
        task = Task(self._passes, function, self._group.columns, (*self._names, *given), outputs)
        run = run_on_lanes if self._fused and not torch.is_grad_enabled() else run_on_tensors
        inputs = sum(given.values(), self._inputs)
        return run(task, inputs, self._places, self._group.table, key, factor)


def bundles(
    group: Group, passes: Passes, slots: Sequence[Slot], take: Callable[[Tensor], Tensor]
) -> Iterator[Bundle]:
    """Runs of slots that one kernel can work on together, with what to `take` of their tensors."""
    members: dict[Slot, dict[str, Tensor]] = {}
    size, kind = 0, None
    for slot in slots:
        tensors = {name: take(tensor) for name, tensor in slot.tensors().items()}
        location = tensors["location"]
        own = slot.companions, location.dtype, location.device
        if members and (own != kind or size >= _LARGEST):
            yield Bundle(group, passes, members)
            members, size = {}, 0
        members[slot] = tensors
        size, kind = size + location.numel(), own
    yield Bundle(group, passes, members)
