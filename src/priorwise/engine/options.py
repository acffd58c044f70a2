"""The arguments of a fit that say what to minimise and how, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from priorwise._util.checks import count, number
from priorwise.errors import ObjectiveError

SCHEDULES = ("cosine", "constant")


@dataclass(frozen=True)
class Options:
    """None stands for a default that depends on the job. `fit` describes each."""

    loss: Any = None
    penalty: Any = None
    family: Any = None
    factor: Any = None
    pretrained: Any = None
    random: Any = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    schedule: str = "cosine"
    init_sigma: Any = None
    draws: int | None = None
    antithetic: bool = True
    autocast: torch.dtype | None = None
    seed: int = 0
    members: int | None = None
    start: Any = None
    columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        least = {"epochs": 0, "batch_size": 1, "draws": 1, "members": 1, "seed": 0}
        for name in least:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, count(name, value, least=least[name]))
        if self.lr is not None:
            object.__setattr__(self, "lr", number("lr", self.lr, above=0))
        if self.init_sigma is not None and not isinstance(self.init_sigma, Mapping):
            object.__setattr__(self, "init_sigma", number("init_sigma", self.init_sigma, above=0))
        if self.schedule not in SCHEDULES:
            raise ObjectiveError(f"schedule must be one of {SCHEDULES}, not {self.schedule!r}.")
        if self.autocast not in (None, torch.bfloat16):
            raise ObjectiveError(
                f"autocast must be torch.bfloat16 or None, not {self.autocast!r}. Gradients "
                "would underflow in float16."
            )
