"""An ensemble of networks or linear models, which is one posterior with a member for each fold."""

import dataclasses
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from priorwise.models.replica import replicate
from priorwise.models.runners.dense import output_at
from priorwise.posterior.sampler import draw_weights
from priorwise.results import Posterior
from priorwise.tabular.networks import Design, Network

_ROWS_AT_ONCE = 1_024
_DRAWS = 4  # of each member that has a spread


@dataclass(frozen=True)
class Ensemble:
    """One architecture's members, each fitted without one fold."""

    design: Design
    posterior: Posterior

    @property
    def epoch(self) -> int:
        """Where training was stopped."""
        return self.posterior.record.best_epoch

    def __str__(self) -> str:
        stop = f", from epoch {self.epoch} of {self.posterior.record.epochs}"
        return f"{self.design}, factor {self.posterior.factor:.2g}{stop * bool(self.epoch)}"

    def in_float64(self) -> "Ensemble":
        """A copy in which a row's prediction does not depend on the rows that come with it."""
        contents = self.posterior.contents
        wide = dataclasses.replace(
            contents,
            model=replicate(contents.model, {}).double(),
            blocks=[block.to(torch.float64) for block in contents.blocks],
            learned={name: value.double() for name, value in contents.learned.items()},
        )
        return dataclasses.replace(self, posterior=Posterior(wide))

    def first_layers(self) -> tuple[Tensor, Tensor]:
        """The weights, gates included, and the biases of all the members' first hidden units."""
        contents, members = self.posterior.contents, torch.arange(self.posterior.members or 1)
        drawn = draw_weights(contents.blocks, members, torch.Generator().manual_seed(0))
        scale = cast(Network, contents.model).scale(drawn.get("gates"))
        return (drawn["layers.0.weight"] * scale).flatten(0, 1), drawn["layers.0.bias"].flatten()

    def outputs(self, matrix: np.ndarray) -> Tensor:
        """Every member's outputs, as (draw, row, output)."""
        return self.posterior.predict(matrix).outputs

    def outputs_of(self, members: np.ndarray, matrix: np.ndarray) -> Tensor:
        """The mean outputs of one given member for each row."""
        contents, x, owners = self.posterior.contents, *map(torch.from_numpy, (matrix, members))
        network, draws = cast(Network, contents.model), _DRAWS if contents.has_spread else 1
        turns, generator = owners.unique().repeat(draws), torch.Generator().manual_seed(0)
        drawn = draw_weights(contents.blocks, turns, generator, antithetic=True)
        outputs = torch.zeros(len(x), self.design.outputs, dtype=torch.float64)
        for draw, owner in enumerate(turns):
            weights = {name: each[draw] for name, each in drawn.items()}
            for rows in (owners == owner).nonzero()[:, 0].split(_ROWS_AT_ONCE):
                outputs[rows] += output_at(network, weights, x[rows])
        return outputs / draws
