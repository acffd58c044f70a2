"""A fitted ensemble of boosted trees, each of which asks one question at each depth."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.tabular.features import Features
from priorwise.tabular.level_means import LevelMeans

FEW_LEVELS = 8  # up to which each level is also an input of its own
_GAP = -1e9  # below every scaled number
_CELLS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Trees:
    """Each member's oblivious trees, whose inputs are `plain_inputs` and then those of `means`.

    Attributes:
        inputs, thresholds: as (member, depth, tree). A leaf's number has a bit for each depth,
            highest first, which is set if the input exceeds the threshold.
        leaves: as (member, tree, leaf, output). The outputs are their sums over the trees.
    """

    features: Features
    means: list[LevelMeans]
    inputs: Tensor
    thresholds: Tensor
    leaves: Tensor

    @property
    def count(self) -> int:
        """How many trees each member has."""
        return self.leaves.shape[1]

    def __str__(self) -> str:
        return f"{self.count} boosted trees of depth {self.inputs.shape[1]}"

    def outputs(self, matrix: np.ndarray) -> Tensor:
        """Every member's outputs, as (member, row, output)."""
        x = torch.from_numpy(matrix).float()
        plain = plain_inputs(self.features, x)
        return torch.stack([self._summed(plain, x, member) for member in range(len(self.leaves))])

    def outputs_of(self, members: np.ndarray, matrix: np.ndarray) -> Tensor:
        """The outputs of one given member for each row."""
        x = torch.from_numpy(matrix).float()
        outputs = torch.zeros(len(x), self.leaves.shape[-1], dtype=torch.float64)
        for member in np.unique(members):
            rows = torch.from_numpy(members == member)
            outputs[rows] = self._summed(plain_inputs(self.features, x[rows]), x[rows], member)
        return outputs

    def _summed(self, plain: Tensor, x: Tensor, member: int) -> Tensor:
        # NumPy compares and shifts bytes several times as fast as torch does.
        columns = torch.cat([plain, *(each.at(x, member) for each in self.means)]).numpy()
        inputs, thresholds = self.inputs[member].numpy(), self.thresholds[member].numpy()
        first_leaves = torch.arange(self.count, dtype=torch.int32) * self.leaves.shape[2]
        values, sums = self.leaves[member].flatten(0, 1), []
        for rows in np.array_split(columns, 1 + len(x) * self.count // _CELLS_AT_ONCE, axis=1):
            leaf = np.zeros((self.count, rows.shape[1]), np.uint8)
            for asked, threshold in zip(inputs, thresholds, strict=True):
                leaf += leaf + (rows[asked] > threshold[:, None])
            places = torch.from_numpy(leaf.T.copy()) + first_leaves
            sums.append(functional.embedding_bag(places, values, mode="sum"))
        return torch.cat(sums).double()

    def to_state(self) -> dict[str, Any]:
        return {
            "means": [each.to_state() for each in self.means],
            "inputs": self.inputs,
            "thresholds": self.thresholds,
            "leaves": self.leaves,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], features: Features) -> "Trees":
        means = [LevelMeans.from_state(each) for each in state["means"]]
        return cls(features, means, state["inputs"], state["thresholds"], state["leaves"])


def plain_inputs(features: Features, x: Tensor) -> Tensor:
    """As (input, row): the numbers, with gaps below them all, and indicators of a few levels."""
    count = len(features.numbers)
    numbers, flags, codes = x.T.tensor_split([count, count + features.flags])
    has_gaps = [place for place, number in enumerate(features.numbers) if number.has_gaps]
    numbers = numbers.clone()
    numbers[has_gaps] = numbers[has_gaps].masked_fill(flags > 0, _GAP)
    indicators = [
        codes[place] == x.new_tensor(category.codes[len(category.codes) == 2 :])[:, None]
        for place, category in enumerate(features.categories)
        if len(category.codes) <= FEW_LEVELS
    ]
    return torch.cat([numbers, *indicators])
