"""A mean-field part: one fused pass draws it and prices it, and one more gives all its slopes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from priorwise.network.precision import widened
from priorwise.objective.penalties import Form
from priorwise.training.parts import Part
from priorwise.training.remainder import feature_places
from priorwise.training.variational import shards
from priorwise.training.variational.group import Group, Node, Settings, flattened
from priorwise.training.variational.lanes import Item, Task, run_on_lanes
from priorwise.training.variational.passes import passes
from priorwise.training.variational.slots import Slot
from priorwise.training.variational.tensors import run_on_tensors

_BUNDLE = 2**22  # weights; the gradients in one bundle's draw are freed before the next's pass


def fresh_key() -> int:
    """From torch's global generator, which a checkpoint puts back before it recomputes."""
    return int(torch.randint(2**62, (), device="cpu"))


class Independent(Group):
    def __init__(self, part: Part, settings: Sequence[Settings], *others: Any) -> None:
        forms = part.forms or [Form(sympy.S.Zero)] * len(part.sites)
        places = feature_places(forms)
        settings = [
            {**own, **{f"value {name}": value for name, value in form.values.items()}}
            | {f"feature {index}": by_site[row] for index, by_site in enumerate(places)}
            for row, (own, form) in enumerate(zip(settings, forms, strict=True))
        ]
        super().__init__(part, settings, *others)
        self._form = Form(forms[0].closed, forms[0].remainder)
        self._features = len(places)
        if part.forms:  # all of it is now in the settings, which follow `to` and `state_dict`
            self.penalty = None

    def draw(
        self, slots: Sequence[Slot], key: int, priced: bool
    ) -> tuple[dict[Slot, Tensor], Tensor | None]:
        priced = priced and self.penalty is None
        weights: dict[Slot, Tensor] = {}
        values = []
        for bundle in _bundles(slots):
            tensors = [{n: shards.whole(t) for n, t in slot.tensors().items()} for slot in bundle]
            *drawn, value = self._node(bundle, tensors, key, priced)
            weights.update(zip(bundle, drawn, strict=True))
            values.append(value)
        return weights, functools.reduce(torch.add, values) if priced else None

    def value(self) -> Tensor:
        if self.penalty is not None:
            return super().value()
        like = self.slots[0].tensors()["location"]
        tensors = {s: {n: shards.local(t) for n, t in s.tensors().items()} for s in self.slots}
        if torch.is_grad_enabled():
            key = 0 if self._form.remainder == 0 else shards.agreed(fresh_key(), like)
            values = [
                self._node(bundle, [tensors[slot] for slot in bundle], key, priced=True)[-1]
                for bundle in _bundles(self.slots)
            ]
        else:
            values = [self._exact(self.now(slot, own)) for slot, own in tensors.items()]
        return shards.summed(functools.reduce(torch.add, values), like)

    def _exact(self, now: Mapping[str, Tensor]) -> Tensor:
        values = {name[6:]: value for name, value in now.items() if name.startswith("value ")}
        mu = now["location"].exp() if self.sites[0].positive else now["location"]
        form = Form(self._form.closed, self._form.remainder, values)
        return form(mu, self.sigma(now), self.family).sum() if mu.numel() else mu.sum()

    def _node(
        self, slots: Sequence[Slot], tensors: Sequence[dict[str, Tensor]], key: int, priced: bool
    ) -> tuple[Tensor, ...]:
        """Each slot's weights, and last the penalty on them all."""

        def forward() -> list[Tensor]:
            function = "weight_and_penalty" if priced else "weight"
            weights, value = self._run(function, ("weight",), slots, tensors, key)
            for slot, own, weight in zip(slots, tensors, weights, strict=True):
                for row in _padding_rows(slot, weight):
                    weight[row] = own["location"][row]
            return [*weights, value]

        def backward(gradients: list[Tensor | None]) -> list[Tensor | None]:
            self.spent = True
            *pulls, factor = gradients
            reached = [i for i, pull in enumerate(pulls) if pull is not None or factor is not None]
            found = iter(self._slopes(reached, slots, tensors, pulls, key, factor))
            return [
                next(found) if index in reached else None
                for index in range(len(slots))
                for _ in self.learned
            ]

        return Node.apply(forward, backward, *flattened(tensors, self.learned))

    def _slopes(
        self,
        reached: Sequence[int],
        slots: Sequence[Slot],
        tensors: Sequence[dict[str, Tensor]],
        pulls: Sequence[Tensor | None],
        key: int,
        factor: Tensor | None,
    ) -> list[Tensor]:
        if not reached:
            return []
        slots, inputs = [slots[index] for index in reached], []
        for index in reached:
            own, pull = tensors[index], pulls[index]
            inputs.append(
                own | {"gradient": torch.zeros_like(own["location"]) if pull is None else pull}
            )
        wanted = tuple(f"along {name}" for name in self.learned)
        slopes, _ = self._run("slopes", wanted, slots, inputs, key, factor)
        for index, slope in enumerate(slopes):
            for row in _padding_rows(slots[index // len(wanted)], slope):
                slope[row] = 0
        return slopes

    def _run(
        self,
        function: str,
        outputs: tuple[str, ...],
        slots: Sequence[Slot],
        tensors: Sequence[Mapping[str, Tensor]],
        key: int,
        factor: Tensor | None = None,
    ) -> tuple[list[Tensor], Tensor]:
        form, like = self._form, tensors[0]["location"]
        own = passes(
            self.family, self.sites[0].positive, form.closed, form.remainder, self._features
        )
        items = [
            Item([*map(widened, inputs.values())], slot.row, slot.stream)
            for slot, inputs in zip(slots, tensors, strict=True)
        ]
        task = Task(own, function, self.columns, tuple(tensors[0]), outputs)
        run = run_on_lanes if like.is_cpu and own.runs_on_lanes else run_on_tensors
        results, value = run(task, items, self.table, key, 0.0 if factor is None else factor)
        return [r if r.dtype == like.dtype else r.to(like.dtype) for r in results], value


def _bundles(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """Runs of slots that one kernel can take together."""
    bundle: list[Slot] = []
    size, kind = 0, None
    for slot in slots:
        location = slot.tensors()["location"]
        own = slot.companions, location.dtype, location.device
        if bundle and (own != kind or size >= _BUNDLE):
            yield bundle
            bundle, size = [], 0
        bundle.append(slot)
        size, kind = size + location.numel(), own
    if bundle:
        yield bundle


def _padding_rows(slot: Slot, tensor: Tensor) -> list[int]:
    """A shard has none to restore: it gives only the penalty, and is never run."""
    rows = slot.padding_rows()
    return rows if rows and tensor.shape == slot.site.shape else []
