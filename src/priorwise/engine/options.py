"""The keyword arguments of `fit`, checked once and passed on as one object."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from priorwise._util.checks import count, number
from priorwise.engine.callbacks import Callback, as_callbacks
from priorwise.errors import ObjectiveError

_SCHEDULES = ("cosine", "constant")
_LEAST_COUNTS = {
    "epochs": 0,
    "batch_size": 1,
    "draws": 1,
    "members": 1,
    "seed": 0,
    "checkpoint_every": 1,
}


@dataclass(frozen=True)
class Options:
    """What the user asked for, as `fit` describes it. None leaves the choice to a later stage."""

    loss: Any = None
    penalty: Any = None
    family: Any = None
    factor: Any = None
    pretrained: Any = None
    random: Any = None
    members: int | None = None
    start: Any = None
    validation: Any = None
    sample_weight: Any = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    schedule: str = "cosine"
    init_sigma: Any = None
    draws: int | None = None
    antithetic: bool = True
    autocast: torch.dtype | None = None
    cuda_graphs: bool = True
    callbacks: Sequence[Callback] = ()
    checkpoint: str | os.PathLike | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    distributed: str | bool | None = None
    seed: int | None = None
    progress: bool = True

    @property
    def leaves_random_open(self) -> bool:
        """Whether no penalty or family was given, either of which is meant for all weights."""
        return self.penalty is None and self.family is None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """The options among a call's arguments."""
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        self._set("callbacks", as_callbacks(self.callbacks))
        wants_checkpoints = self.resume or self.checkpoint_every is not None
        if not isinstance(self.resume, bool) or (wants_checkpoints and self.checkpoint is None):
            raise ObjectiveError(
                "To write or resume checkpoints, pass checkpoint=path, resume=True."
            )
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise ObjectiveError(f"checkpoint must be the path of a file, not {self.checkpoint!r}.")
        for name, least in _LEAST_COUNTS.items():
            if (value := getattr(self, name)) is not None:
                self._set(name, count(name, value, least=least))
        if self.lr is not None:
            self._set("lr", number("lr", self.lr, above=0))
        if self.init_sigma is not None and not isinstance(self.init_sigma, Mapping):
            self._set("init_sigma", number("init_sigma", self.init_sigma, above=0))
        if self.schedule not in _SCHEDULES:
            raise ObjectiveError(f"schedule must be one of {_SCHEDULES}, not {self.schedule!r}.")
        if self.autocast not in (None, torch.bfloat16):
            raise ObjectiveError(
                f"autocast must be torch.bfloat16 or None, not {self.autocast!r}. Gradients "
                "would underflow in float16."
            )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
