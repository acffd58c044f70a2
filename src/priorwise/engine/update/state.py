"""What the training step asks of a parameter group's variational parameters and their optimiser."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from priorwise.kernels import Layout
from priorwise.objective.block import Block

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup, Start

# The key under which a checkpoint holds each tensor of a state. The keys must never change.
CHECKPOINT_KEYS = {
    "location": "location",
    "log_sigma": "log_sigma",
    "momentum": "momentum",
    "second_moment": "square",
    "log_sigma_second_moment": "log_sigma_square",
    "step": "step",
    "last_noise": "last_noise",
    "lowest": "lowest",
    "highest": "highest",
    "unit": "unit",
}


@dataclass(frozen=True)
class GroupBuffers:
    """The tensors through which the training step and a group's state talk to each other.

    Attributes:
        layout: where each parameter lies in the last axis of the next two.
        weights: the sampled weights, which the state writes, as (members, draws, layout.size).
        gradients: the loss's gradients in them, which the step writes.
        factors: each member's factor on the penalty.
        rates: the present value of each field of `Rates`.
        antithetic: whether draws 2k and 2k + 1 have opposite noise.
    """

    layout: Layout
    weights: Tensor
    gradients: Tensor
    factors: Tensor
    rates: Mapping[str, Tensor]
    antithetic: bool


class Variant(NamedTuple):
    """A parameter group with the prior that some members have, and where each parameter starts."""

    group: ParameterGroup
    starts: Sequence[Start]


class GroupState(ABC):
    """The variational parameters of one group and their optimiser's state, for all members.

    The members share one variant, or have one each. Variants differ only in their prior's numbers.
    """

    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers) -> None:
        self.group, self.buffers = variants[0].group, buffers

    @abstractmethod
    def advance(self, key: int) -> None:
        """Takes an optimiser step, zeroes the gradients, and samples the next weights."""

    @abstractmethod
    def place(self, location: Tensor) -> None:
        """Moves every member to `location`, and resets Adam's averages."""

    @abstractmethod
    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        """Gives every member the `mean` over members of Adam's second moments."""

    @abstractmethod
    def parameters(self) -> list[Tensor]:
        """The live tensors that determine the posterior."""

    @abstractmethod
    def state(self) -> Any:
        """For a checkpoint: all that changes besides the buffers, in plain dicts and lists."""

    @abstractmethod
    def restore(self, state: Any) -> None:
        """Loads what `state` gave. A "unit" of None leaves the present one."""

    @abstractmethod
    def block(self) -> Block:
        """A copy of the posterior, with a first axis for the members."""
