"""What every kind of ensemble is fitted to: the rows as a matrix, the task and the settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows
from priorwise.tabular.task import Task
from priorwise.tabular.trees import Trees

MOST_SCORED_ROWS = 50_000
LEAST_SHARE = 0.03  # below it, an ensemble is not worth its cost in prediction


@dataclass(frozen=True)
class Settings:
    """An estimator's parameters, once checked.

    `particles` is their number, if the family is made of them. With `exact`, the linear model's
    objective is the default one, which has a solver.
    """

    penalty: Any
    family: Any
    particles: int | None
    factor: float | None
    hidden: tuple[int, ...] | None
    epochs: int | None
    progress: bool
    seed: int
    exact: bool


@dataclass(frozen=True)
class Problem:
    """One set of rows to learn from. `matrix` is their `Features.matrix`, in float32."""

    task: Task
    rows: Rows
    features: Features
    settings: Settings
    matrix: np.ndarray

    @cached_property
    def weights(self) -> np.ndarray:
        """How much each member learns from each row."""
        return self.rows.member_weights()

    @property
    def is_open(self) -> bool:
        """Whether the user chose no objective or layers, so that any kind of model may be tried."""
        has_inputs = bool(self.features.numbers or self.features.categories)
        return self.settings.exact and self.settings.hidden is None and has_inputs

    def held_out(self, part: Ensemble | Trees) -> Tensor:
        """Each of the first rows' outputs from the member that left it out."""
        return part.outputs_of(self.rows.fold[:MOST_SCORED_ROWS], self.matrix[:MOST_SCORED_ROWS])

    def seen(self, part: Ensemble | Trees) -> Tensor:
        """Each of the first rows' outputs from a member that learned it."""
        members = (self.rows.fold[:MOST_SCORED_ROWS] + 1) % self.rows.folds
        return part.outputs_of(members, self.matrix[:MOST_SCORED_ROWS])
