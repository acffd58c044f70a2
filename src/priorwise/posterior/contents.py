"""Everything that a posterior consists of, as plain data: what training hands over."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.distributions import LogNormal

from priorwise.data.batches import Batch
from priorwise.data.sketch import Sketch
from priorwise.models.units import Units
from priorwise.objective.block import Block
from priorwise.objective.losses import Loss
from priorwise.objective.penalties import KL
from priorwise.objective.priors import FanIn, Pretrained
from priorwise.posterior.conformal import Calibration

LOSS_PREFIX = "loss:"  # marks the loss's parameters among the model's


class Epoch(NamedTuple):
    """One epoch's mean training loss, and its validation score if there were validation data."""

    epoch: int
    loss: float
    validation: float | None


class Choices(NamedTuple):
    """The arguments that set a fit's objective, as the user gave them. They may hold code."""

    penalty: Any = None
    family: Any = None
    factor: Any = None
    random: Any = None
    members: int | None = None


@dataclass(frozen=True)
class Record:
    """What a fit was asked to do, and how it went.

    `ending` is "completed", "stopped" by a callback, "interrupted", "diverged", "failed" or
    "own loop". `beats_constant` is None if the fit was not compared with a constant prediction.
    Files and pickles do not keep `choices`.
    """

    penalty: str
    factor: float
    rows: int
    epochs: int
    seed: int
    target_axes: int  # predictions take the shape that the targets had
    inputs: int = 1  # how many the model takes by position
    batching: str = "rows"  # as `Batch.batching`
    columns: tuple[str, ...] = ()  # of a data frame
    best_epoch: int = 0
    history: tuple[Epoch, ...] = ()
    ending: str = "completed"
    elbo: float | None = None
    method: str = ""  # how it was solved, if it was not trained
    divergent: float | None = None  # the share of a sampler's transitions
    beats_constant: bool | None = None
    input_sketch: Sketch | None = field(default=None, repr=False, hash=False)
    choices: Choices | None = field(default=None, repr=False, compare=False)

    @property
    def had_default_penalty(self) -> bool:
        """Whether the penalty was a default. It is kept as text, so no other can be made again."""
        defaults = {repr(KL(prior)) for prior in (FanIn(), Pretrained({}), LogNormal(0.0, 1.0))}
        parts = self.penalty.split(" and ")
        if len(parts) > 1:  # only defaults are listed so, and some of them have a gain
            parts = [re.sub(r"gain=[\d.]+", "", part) for part in parts]
        return defaults.issuperset(parts)

    def to_state(self) -> dict[str, Any]:
        """The record as JSON data, under the keys that files and pickles have."""
        return {
            "penalty": self.penalty,
            "factor": self.factor,
            "rows": self.rows,
            "epochs": self.epochs,
            "seed": self.seed,
            "target_axes": self.target_axes,
            "inputs": self.inputs,
            "batching": self.batching,
            "columns": list(self.columns),
            "best_epoch": self.best_epoch,
            "history": [[each.epoch, each.loss, each.validation] for each in self.history],
            "ending": self.ending,
            "elbo": self.elbo,
            "method": self.method,
            "divergent": self.divergent,
            "beats_constant": self.beats_constant,
            "input_sketch": self.input_sketch,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The inverse of `to_state`."""
        return cls(
            penalty=state["penalty"],
            factor=state["factor"],
            rows=state["rows"],
            epochs=state["epochs"],
            seed=state["seed"],
            target_axes=state["target_axes"],
            inputs=state["inputs"],
            batching=state.get("batching", "rows"),
            columns=tuple(state["columns"]),
            best_epoch=state["best_epoch"],
            history=tuple(Epoch(*each) for each in state["history"]),
            ending=state["ending"],
            elbo=state["elbo"],
            method=state.get("method", ""),
            divergent=state.get("divergent"),
            beats_constant=state.get("beats_constant"),
            input_sketch=state.get("input_sketch"),
        )


@dataclass(frozen=True)
class Contents:
    """The data of a posterior: the distribution of the weights, and what it takes to predict.

    `model` gives the architecture, the frozen parameters and the buffers, and `learned` holds the
    loss's parameters. In an ensemble, `member_buffers` holds the buffers that differ between
    members, and `trace` some parameters' paths as (member, record, ...).

    With `units`, the model and the blocks are those of standardised data. All else is in the user's
    units. A `calibration` holds only for these very weights, so whatever changes them drops it.
    """

    model: nn.Module
    blocks: Sequence[Block]
    loss: Loss
    learned: Mapping[str, Tensor]
    record: Record
    member_buffers: Mapping[str, Tensor] = field(default_factory=dict)
    trace: Mapping[str, Tensor] = field(default_factory=dict)
    units: Units = field(default_factory=Units)
    calibration: Calibration | None = None
    # A small solved model's data, as predictions take them, for ArviZ. They are never saved.
    data: Sequence[Batch] = field(default=(), repr=False)

    @property
    def members(self) -> int | None:
        """How many members or particles it mixes, or None if it is no ensemble."""
        return self.blocks[0].members

    @property
    def has_spread(self) -> bool:
        """Whether any weight is random within a member, rather than a point."""
        return any(q.family.marginal.has_scale for q in self.blocks)

    @property
    def is_linearised(self) -> bool:
        """Whether it predicts through the network's linearisation. All else is then points."""
        return any(q.family.is_linearised for q in self.blocks)

    def to_state(self) -> dict[str, Any]:
        """What a pickle holds. The model, the blocks and the loss pickle themselves."""
        return {
            "model": self.model,
            "blocks": list(self.blocks),
            "loss": self.loss,
            "learned": dict(self.learned),
            "record": self.record.to_state(),
            "member_buffers": dict(self.member_buffers),
            "trace": dict(self.trace),
            "units": self.units.to_state(),
            "calibration": self.calibration and self.calibration.to_state(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The inverse of `to_state`."""
        return cls(
            model=state["model"],
            blocks=state["blocks"],
            loss=state["loss"],
            learned=state["learned"],
            record=Record.from_state(state["record"]),
            member_buffers=state["member_buffers"],
            trace=state["trace"],
            units=Units.from_state(state.get("units")),
            calibration=(saved := state.get("calibration")) and Calibration.from_state(saved),
        )
