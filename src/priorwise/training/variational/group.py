"""The posterior of one part, as parameters that any optimiser can move."""

import itertools
import math
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from priorwise.engine.groups import ParameterGroup
from priorwise.engine.update.rule import within_bounds
from priorwise.errors import ObjectiveError
from priorwise.formulas import TensorOperations
from priorwise.formulas.tensors import widest_dtype
from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.objective.block import Block, map_positive
from priorwise.objective.penalties import Penalty
from priorwise.training.variational import shards
from priorwise.training.variational.passes import log_sigma
from priorwise.training.variational.slots import Slot

Settings = Mapping[str, Tensor | float]
_MOST_HALVINGS = 30
_NARROWER = 4.0  # in log(sigma)


class Source(Protocol):
    """Slots that are drawn together."""

    slots: list[Slot]

    def draw(self, key: int, factor: float | None) -> Sequence[Tensor]:
        """The slots' weights for `key`, and then `factor` times their penalty if it comes free."""


class Group(nn.Module, ABC):
    """A slot's settings are its starting log(sigma), its bounds and the prior's constants. One
    that is a single number lies in `table`, and one that varies by weight is a frozen companion.
    """

    table: Tensor

    def __init__(
        self, part: ParameterGroup, settings: Sequence[Settings], slots: Sequence[Slot]
    ) -> None:
        super().__init__()
        self.family, self.sites, self.columns = part.family, part.sites, tuple(settings[0])
        self.penalty: Penalty | None = part.penalty
        low, high = part.family.sigma_bounds
        learns_scale = part.family.marginal.has_scale and not (low and low == high)
        limited = any(form.sigma_limit != math.inf for form in part.forms or ())
        self.learned = ("location", "widening") if learns_scale else ("location",)
        self._bounded = learns_scale and bool(low or high or limited)
        self._safe: list[Tensor] = []
        # A fused optimiser leaves no mark on the parameters, but it follows a backward pass.
        self.passes_made = types.SimpleNamespace(backward=0)  # a module's own are slow to set
        self.slots: list[Slot] = []
        table = []
        for row, (slot, own) in enumerate(zip(slots, settings, strict=True)):
            like = slot.tensors()["location"].detach()
            # Scales that start unequal do so through their widenings, which saves a companion.
            starts = torch.as_tensor(own["start"])
            own = {**own, "start": starts.median()}
            companions = {}
            if learns_scale:
                widening = torch.empty_like(like).copy_((starts - own["start"]) / own["gain"])
                companions["widening"] = nn.Parameter(widening)
            for name, value in own.items():
                if isinstance(value, Tensor) and value.numel() > 1:
                    each = torch.empty_like(like).copy_(value.detach())
                    companions[name] = nn.Parameter(each, requires_grad=False)
            table.append([0.0 if name in companions else float(own[name]) for name in self.columns])
            self.slots.append(slot.with_companions(row, companions))
        self.register_buffer("table", like.new_tensor(table, dtype=widest_dtype(like)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to(torch.bfloat16)` must not round the objective's constants."""
        table, self._safe = self.table, []
        super()._apply(fn, recurse)
        if self.table.dtype != table.dtype:
            self.table = table.to(self.table.device, widest_dtype(self.table))
        return self

    @abstractmethod
    def sources(self, slots: Sequence[Slot]) -> Iterable[Source]: ...

    def mean(self, slot: Slot) -> Tensor:
        location = shards.whole(slot.tensors()["location"])
        if not slot.site.positive:
            return location
        q = self._marginals([slot], [slot.tensors()])
        return q.family.at(slot.site).mean(q).view_as(location).to(location.dtype)

    def gain(self, slot: Slot) -> float:
        return float(self.table[slot.row, self.columns.index("gain")])

    def now(self, slot: Slot, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """These tensors of a slot, in 32 bits or more, with its other settings."""
        wide = {name: at_least_float32(tensor) for name, tensor in tensors.items()}
        row = self.table[slot.row].to(wide["location"], copy=True)
        return dict(zip(self.columns, row, strict=True)) | wide

    def sigma(self, now: Mapping[str, Tensor]) -> Tensor:
        location = now["location"]
        if not self.family.marginal.has_scale:
            return torch.zeros_like(location)
        free = log_sigma(now)
        held = within_bounds(TensorOperations(free.dtype, free.device), now, free.detach())
        # As in the fused pass, a scale at its bound still feels the way back.
        return (held + (free - free.detach())).exp().expand_as(location)

    def _marginals(self, slots: Sequence[Slot], tensors: Sequence[Mapping[str, Tensor]]) -> Block:
        each = [
            self.now(slot, {name: shards.whole(tensor) for name, tensor in own.items()})
            for slot, own in zip(slots, tensors, strict=True)
        ]
        sites = tuple(slot.site for slot in slots)
        location = torch.cat([now["location"].flatten() for now in each])
        sigma = torch.cat([self.sigma(now).flatten() for now in each])
        return Block(self.family, sites, map_positive(torch.exp, location, sites), sigma)

    def block(self) -> Block:
        """The whole posterior, differentiable in the parameters."""
        return self._marginals(self.slots, [slot.tensors() for slot in self.slots])

    def value(self) -> Tensor:
        """The penalty, by plain autograd."""
        assert self.penalty is not None
        with no_autocast(self.table.device):
            q = self.block()
            if q.mu.requires_grad:  # norm(mu) has the slope 0/0 at 0, where biases often start
                zero = q.mu == 0
                q.mu.register_hook(lambda slope: slope.masked_fill(zero & ~slope.isfinite(), 0.0))
            return self.penalty.value(q)

    def confine(self) -> None:
        """Brings back what the optimiser took past a bound, or to an infinite penalty."""
        for slot in self.slots if self._bounded else ():
            own = {name: shards.local(t).data for name, t in slot.tensors().items()}
            now = self.now(slot, own)
            ends = ((now[end] - now["start"]) / now["gain"] for end in ("lowest", "highest"))
            own["widening"].clamp_(*(end.to(own["widening"]) for end in ends))
        if self.penalty is not None and self.penalty.has_barrier:
            self.stay_finite(self.penalty)

    @torch.no_grad()
    def stay_finite(self, penalty: Penalty) -> None:
        """Halves the way from the last finite state, or at first from narrower scales, until
        the penalty is finite."""
        moving = list(itertools.product(self.slots, self.learned))
        tensors = [*(slot.tensors()[name] for slot, name in moving), *self.parameters()]
        present = [shards.local(tensor).data for tensor in tensors]
        safe = self._safe
        if [t.shape for t in safe] != [t.shape for t in present]:
            safe = [tensor.clone() for tensor in present]
            for (slot, name), own in zip(moving, safe, strict=False):
                if name == "widening":
                    own -= _NARROWER / self.gain(slot)
        for _ in range(_MOST_HALVINGS):
            if (value := penalty.value(self.block())).isfinite():
                self._safe = [tensor.clone() for tensor in present]
                return
            for tensor, old in zip(present, safe, strict=True):
                tensor.lerp_(old, 0.5)
        raise ObjectiveError(
            f"{penalty!r} is {float(value)} at the weights of {self.sites[0].name!r}, with "
            f"{self.family!r}. Choose a prior that covers the family's draws, or another family."
        )
