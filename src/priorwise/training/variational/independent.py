"""A mean-field part: one fused pass draws it and prices it, and one more gives all its slopes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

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
_MOST_KEPT_NOISE = 2**20  # up to here, reading the noise back is faster than making it again
Bundle = dict[Slot, dict[str, Tensor]]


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
        for bundle in _bundles(slots, shards.whole):
            *drawn, value = _Draw(self, bundle, key, priced).node()
            weights.update(zip(bundle, drawn, strict=True))
            values.append(value)
        return weights, functools.reduce(torch.add, values) if priced else None

    def value(self) -> Tensor:
        if self.penalty is not None:
            return super().value()
        like, bundles = self.slots[0].tensors()["location"], _bundles(self.slots, shards.local)
        if torch.is_grad_enabled():
            key = 0 if self._form.remainder == 0 else shards.agreed(fresh_key(), like)
            values = [_Draw(self, bundle, key, priced=True).node()[-1] for bundle in bundles]
        else:
            values = [self._exact(self.now(*item)) for bundle in bundles for item in bundle.items()]
        return shards.summed(functools.reduce(torch.add, values), like)

    def _exact(self, now: Mapping[str, Tensor]) -> Tensor:
        values = {name[6:]: value for name, value in now.items() if name.startswith("value ")}
        mu = now["location"].exp() if self.sites[0].positive else now["location"]
        form = Form(self._form.closed, self._form.remainder, values)
        return form(mu, self.sigma(now), self.family).sum() if mu.numel() else mu.sum()

    def run(
        self, function: str, outputs: tuple[str, ...], bundle: Bundle, key: int, factor: Any = 0.0
    ) -> tuple[list[Tensor], Tensor]:
        """One of the passes: each slot's `outputs` in turn, in 32 bits or more, and their sum."""
        form, first = self._form, next(iter(bundle.values()))
        own = passes(
            self.family, self.sites[0].positive, form.closed, form.remainder, self._features
        )
        items = [Item([*inputs.values()], slot.row, slot.stream) for slot, inputs in bundle.items()]
        fused = first["location"].is_cpu and own.runs_on_lanes and not torch.is_grad_enabled()
        run = run_on_lanes if fused else run_on_tensors
        task = Task(own, function, self.columns, tuple(first), outputs)
        return run(task, items, self.table, key, factor)


class _Draw:
    """A bundle's weights at one key, and the way back from their gradients."""

    def __init__(self, group: Independent, bundle: Bundle, key: int, priced: bool) -> None:
        self._group, self._bundle, self._key, self._priced = group, bundle, key, priced
        self._dtype = next(iter(bundle.values()))["location"].dtype
        small = sum([own["location"].numel() for own in bundle.values()]) <= _MOST_KEPT_NOISE
        self._keeps_noise = small and torch.is_grad_enabled() and group.family.marginal.has_scale
        self._noise: dict[Slot, Tensor] = {}

    def node(self) -> tuple[Tensor, ...]:
        """Each slot's weights, and last the penalty on them all."""
        parameters = flattened(self._bundle.values(), self._group.learned)
        return Node.apply(self._forward, self._backward, *parameters)

    def _forward(self) -> list[Tensor]:
        function = "weight_and_penalty" if self._priced else "weight"
        outputs = ("weight", "noise") if self._keeps_noise else ("weight",)
        weights, value = self._group.run(function, outputs, self._bundle, self._key)
        if self._keeps_noise:
            weights, self._noise = weights[::2], dict(zip(self._bundle, weights[1::2], strict=True))
        if weights[0].dtype != self._dtype:
            weights = [weight.to(self._dtype) for weight in weights]
        for (slot, own), weight in zip(self._bundle.items(), weights, strict=True):
            for row in _padding_rows(slot, weight):
                weight[row] = own["location"][row]
        return [*weights, value]

    def _backward(self, gradients: list[Tensor | None]) -> list[Tensor | None]:
        group, (*pulls, factor) = self._group, gradients
        group.spent, noise, self._noise = True, self._noise, {}
        if torch.is_grad_enabled() and not noise:  # the back end that records has other noise
            with torch.no_grad():
                again, _ = group.run("weight", ("noise",), self._bundle, self._key)
            noise = dict(zip(self._bundle, again, strict=True))
        reached: Bundle = {}
        for (slot, own), pull in zip(self._bundle.items(), pulls, strict=True):
            if pull is not None or factor is not None:
                pull = torch.zeros_like(own["location"]) if pull is None else pull
                reached[slot] = own | {"gradient": pull} | ({"noise": noise[slot]} if noise else {})
        wanted = tuple([f"along {name}" for name in group.learned])
        found: list[Tensor] = []
        if reached:
            found, _ = group.run(
                "slopes", wanted, reached, self._key, 0 if factor is None else factor
            )
        each = iter(found)
        slopes: list[Tensor | None] = []
        for slot, name in itertools.product(self._bundle, group.learned):
            slopes.append(slope := next(each) if slot in reached else None)
            for row in () if slope is None else _padding_rows(slot, slope):
                # The row is a point with no prior, which a tied output layer may still move.
                pull = reached[slot]["gradient"][row]
                slope[row] = pull if name == "location" else 0  # type: ignore[index]
        return slopes


def _bundles(slots: Sequence[Slot], take: Callable[[Tensor], Tensor]) -> Iterator[Bundle]:
    """Runs of slots that one kernel can work on together, with what to `take` of their tensors."""
    bundle: Bundle = {}
    size, kind = 0, None
    for slot in slots:
        tensors = slot.tensors()
        if any(map(shards.is_sharded, tensors.values())):
            tensors = {name: take(tensor) for name, tensor in tensors.items()}
        location = tensors["location"]
        own = slot.companions, location.dtype, location.device
        if bundle and (own != kind or size >= _BUNDLE):
            yield bundle
            bundle, size = {}, 0
        bundle[slot] = tensors
        size, kind = size + location.numel(), own
    if bundle:
        yield bundle


def _padding_rows(slot: Slot, tensor: Tensor) -> Sequence[int]:
    """A shard has none to restore: it gives only the penalty, and is never run."""
    return slot.padding_rows if slot.padding_rows and tensor.shape == slot.site.shape else ()
