"""One model's members, each fitted without one fold, and what they predict."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from priorwise.models.replica import replicate
from priorwise.results import Posterior
from priorwise.tabular.features import Features
from priorwise.tabular.networks import Design


@dataclass(frozen=True)
class Ensemble:
    design: Design
    posterior: Posterior

    @property
    def epoch(self) -> int:
        """Where training was stopped."""
        return self.posterior.record.best_epoch

    def __str__(self) -> str:
        stop = f", from epoch {self.epoch} of {self.posterior.record.epochs}"
        return f"{self.design}, factor {self.posterior.factor:.2g}{stop * bool(self.epoch)}"

    def widened(self) -> "Ensemble":
        """In float64, a row's prediction does not depend on the rows that come with it."""
        contents = self.posterior.contents
        wide = dataclasses.replace(
            contents,
            model=replicate(contents.model, {}).double(),
            blocks=[block.to(torch.float64) for block in contents.blocks],
            learned={name: value.double() for name, value in contents.learned.items()},
        )
        return dataclasses.replace(self, posterior=Posterior(wide))

    def outputs(self, features: Features, matrix: np.ndarray) -> Tensor:
        """As (draw, row, output). The draws meet different guesses at a row's unknown cells, so
        they disagree as much as those cells matter."""
        unsure = np.isnan(matrix).any(1)
        outputs = self.posterior.predict(np.nan_to_num(matrix)).outputs
        if unsure.any():
            guessed = features.guessed(matrix[unsure])
            for turn, guess in enumerate(guessed[: len(outputs)]):
                draws = slice(turn, None, len(guessed))
                found = self.posterior.predict(guess).outputs
                outputs[draws, torch.from_numpy(unsure)] = found[draws]
        return outputs
