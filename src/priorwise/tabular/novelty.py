"""How unlike the training rows a row is, as the variance of a linear model on learned features.

The features are the networks' first hidden units. Many of them bend inside a gap, or at a new
combination of values, where no training row pins down their weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.expansion import Expansion
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows

_UNITS = 384
_PRIOR_VARIANCE = 30.0  # of the function, in units of the target's
_MOST_DOUBT, _DOUBT_PER_LEVERAGE = 0.9, 3.0
_ROWS_AT_ONCE = 4_096


@dataclass(frozen=True)
class Novelty:
    """The variance |root @ (1, units)|^2, which is 1 on average for a held-out row.

    Each of `layers` is a kind of network, with some of its members' first weights and biases.
    `doubt` is the share of a usual error's variance that follows it, which shrinks with the rows.
    """

    features: Features
    layers: dict[str, list[Tensor]]
    root: Tensor
    doubt: float

    @classmethod
    def learn(
        cls, features: Features, networks: list[Ensemble], x: np.ndarray, rows: Rows, noise: float
    ) -> tuple["Novelty", Tensor]:
        """The novelty, and the `widening` of each of the first rows `x` by the other folds' rows.

        `noise` is the variance of a usual held-out error.
        """
        layers = {}
        for network in networks:
            weight, bias = network.first_layers()
            step = math.ceil(len(bias) * len(networks) / _UNITS)
            layers[network.design.kind] = [weight[::step].clone(), bias[::step].clone()]
        found = cls(features, layers, torch.empty(0), 0.0)
        folds = [np.flatnonzero(rows.fold[: len(x)] == fold) for fold in range(rows.folds)]
        grams = torch.stack([units.T @ units for units in (found._units(x[at]) for at in folds)])
        total = grams.sum(0)
        spread = float(total.trace() / len(x) - (total[0] / len(x)).square().sum())
        precision = max(noise * spread / _PRIOR_VARIANCE, 1e-10 * float(total.trace()))
        identity = torch.eye(len(total), dtype=torch.float64)

        variances, covariance = torch.empty(len(x), dtype=torch.float64), 0 * identity
        for at, gram in zip(folds, grams, strict=True):
            factor = torch.linalg.cholesky(total - gram + precision * identity)
            root = torch.linalg.solve_triangular(factor, identity, upper=False)
            variances[at] = replace(found, root=root)._variances(x[at])
            covariance += root.T @ root / len(folds)
        # A few wild rows must not set what is usual.
        usual = variances.clamp(max=variances.quantile(0.9)).mean()
        root = torch.linalg.cholesky(covariance / usual).T.float().contiguous()
        found = replace(
            found, root=root, doubt=min(_DOUBT_PER_LEVERAGE * float(usual), _MOST_DOUBT)
        )
        return found, (1 + found.doubt * (variances / usual - 1)).sqrt()

    def widening(self, matrix: np.ndarray) -> Tensor:
        """What multiplies each row's sd. An unknown cell has a likely value in its place."""
        excess = self._variances(self.features.filled(matrix)) - 1
        # In a gap the model is biased as well as unsure, so an excess counts twice.
        return (1 + self.doubt * (excess + excess.clamp(min=0))).sqrt()

    def _variances(self, matrix: np.ndarray) -> Tensor:
        parts = np.array_split(matrix, 1 + len(matrix) // _ROWS_AT_ONCE)
        return torch.cat([(self._units(x) @ self.root.double().T).square().sum(1) for x in parts])

    def _units(self, matrix: np.ndarray) -> Tensor:
        x = torch.from_numpy(matrix).double()
        units = [
            functional.linear(Expansion(self.features, kind)(x), weight.double(), bias.double())
            for kind, (weight, bias) in self.layers.items()
        ]
        return functional.pad(torch.cat(units, 1).relu_(), (1, 0), value=1.0)

    def to_state(self) -> dict[str, Any]:
        return {"layers": self.layers, "root": self.root, "doubt": self.doubt}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], features: Features) -> "Novelty":
        return cls(features, state["layers"], state["root"], state["doubt"])
