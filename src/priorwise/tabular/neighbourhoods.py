"""Where the groups of near copies lie, so that a new row can be told to be of one of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

_REACH = 1.5  # times the distance from its centre that all but a twentieth of the rows are within
_MOST_MISTAKEN = 0.05  # of new groups, that would be taken for seen ones


@dataclass(frozen=True)
class Neighbourhoods:
    """Each group's centre among the scaled numbers, and the radius within which its rows lie."""

    centres: Tensor
    radius: float

    @classmethod
    def learn(cls, numbers: np.ndarray, group: np.ndarray) -> "Neighbourhoods | None":
        """None if the groups are so crowded that a new one would often lie within another."""
        by_group = pd.DataFrame(numbers).groupby(group)
        distances = np.linalg.norm(numbers - by_group.transform("mean"), axis=1)
        radius = _REACH * float(np.quantile(distances, 0.95))
        centres = by_group.mean().to_numpy()
        nearest = NearestNeighbors(n_neighbors=1).fit(centres).kneighbors()[0]
        if (nearest <= radius).mean() > _MOST_MISTAKEN:
            return None
        return cls(torch.tensor(centres).contiguous(), radius)

    def are_new(self, matrix: np.ndarray) -> np.ndarray:
        """Whether each row lies in no group. One with an unknown number may."""
        numbers = matrix[:, : self.centres.shape[1]]
        search = NearestNeighbors(n_neighbors=1).fit(self.centres.numpy())
        nearest = search.kneighbors(np.nan_to_num(numbers))[0][:, 0]
        return (nearest > self.radius) | np.isnan(numbers).any(1)

    def to_state(self) -> dict[str, Any]:
        return {"centres": self.centres, "radius": self.radius}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Neighbourhoods":
        return cls(state["centres"], state["radius"])
