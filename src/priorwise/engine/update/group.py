"""What the step asks of the state of one part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from priorwise.kernels.layout import Layout
from priorwise.objective.block import Block

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup, Start


@dataclass(frozen=True)
class GroupBuffers:
    """A part's connection to the step.

    `weights` and `gradients` are (members, draws, layout.size). `factors` has one entry per
    member, and `rates` holds the schedule's current values.
    """

    layout: Layout
    weights: Tensor
    gradients: Tensor
    factors: Tensor
    rates: Mapping[str, Tensor]
    antithetic: bool


class Variant(NamedTuple):
    part: ParameterGroup
    starts: Sequence[Start]


class GroupState(ABC):
    """The variational parameters of one part, for all members.

    They share one variant, or have one each. Variants differ only in their prior's numbers.
    """

    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> None:
        self.part, self.buffers = variants[0].part, buffers
        self.group = self.part

    @abstractmethod
    def advance(self, key: int) -> None:
        """Consumes the gradients, moves the parameters and writes the next draw's weights."""

    @abstractmethod
    def place(self, location: Tensor) -> None:
        """Moves every member there, forgetting the gradients on the way."""

    @abstractmethod
    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        """Gives every member the `mean` of their average squared gradients."""

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The tensors that determine the posterior."""

    @abstractmethod
    def state(self) -> Any:
        """Nested dicts and lists of all that changes, but for the wiring's buffers."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Takes up what `state` gave."""

    @abstractmethod
    def block(self) -> Block:
        """A copy of the posterior, with a first axis for the members."""
