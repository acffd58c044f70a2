"""A fitted table model: ensembles on shared features, and the blend of their outputs."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise._util.runtime import seeded_alone
from priorwise.models.replica import replicate
from priorwise.objective.losses import Categorical
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.results import Posterior
from priorwise.tables import Encoded
from priorwise.tables.schema import NEW_GROUP
from priorwise.tabular.classification import ClassBlend
from priorwise.tabular.drift import Drift
from priorwise.tabular.features import Features
from priorwise.tabular.networks import Design, Network
from priorwise.tabular.regression import BoundedPrediction, LikelihoodBlend, NoiseBlend
from priorwise.tabular.task import Blend, stack_outputs

_BLENDS: tuple[type[Blend], ...] = (ClassBlend, LikelihoodBlend, NoiseBlend)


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

    def outputs(self, features: Features, matrix: np.ndarray) -> Tensor:
        """The members' outputs, as (draw, row, output).

        The draws meet different guesses at a row's unknown cells, so they disagree as much as
        those cells matter.
        """
        unsure = np.isnan(matrix).any(1)
        outputs = self.posterior.predict(np.nan_to_num(matrix)).outputs
        if unsure.any():
            guessed = features.guessed(matrix[unsure])
            for turn, guess in enumerate(guessed[: len(outputs)]):
                draws = slice(turn, None, len(guessed))
                found = self.posterior.predict(guess).outputs
                outputs[draws, torch.from_numpy(unsure)] = found[draws]
        return outputs


@dataclass(frozen=True)
class TableModel:
    """All that turns encoded rows into a prediction. The ensembles are in order of their shares.

    Attributes:
        importances: each column's, and their standard errors, unless an earlier release fitted it.
        groups: how many groups the folds kept whole, or 0.
        drift: what happens after the last time, if the rows had times.
        newcomers: where a column names the groups, the model for rows of unseen ones.
    """

    features: Features
    ensembles: list[Ensemble]
    blend: Blend
    importances: list[list[float]] | None
    groups: int = 0
    drift: Drift | None = None
    newcomers: "TableModel | None" = None

    def predict(self, inputs: Encoded) -> Prediction:
        is_new = (inputs.categories == NEW_GROUP).any(1)
        if self.newcomers is None or not is_new.any():
            return self._predict(inputs)
        hidden = np.where((inputs.categories == NEW_GROUP).any(0), NEW_GROUP, inputs.categories)
        other = self.newcomers._predict(inputs._replace(categories=hidden))
        return other if is_new.all() else _either(self._predict(inputs), other, is_new)

    def _predict(self, inputs: Encoded) -> Prediction:
        matrix = self.features.matrix(inputs)
        outputs = [ensemble.outputs(self.features, matrix) for ensemble in self.ensembles]
        distance = torch.from_numpy(self.features.distance(inputs))
        widening = self.drift.widening(inputs.numbers) if self.drift else torch.ones_like(distance)
        posterior = self.ensembles[0].posterior
        return self.blend.predict(stack_outputs(outputs), distance, widening, posterior)

    def __str__(self) -> str:
        lines = [f"Ensembles of {self.ensembles[0].posterior.members} members, with {self.blend}:"]
        for share, ensemble in zip(self.blend.shares, self.ensembles, strict=True):
            lines.append(f"{share:5.0%} {ensemble}")
        if self.groups:
            lines.append(f"Calibrated for new groups, by leaving out each of {self.groups:,}.")
        if self.drift:
            lines.append(str(self.drift))
        if self.newcomers:
            lines += ["For rows of unseen groups:", str(self.newcomers)]
        return "\n".join(lines)

    def to_state(self, store: Callable[[Posterior], Any]) -> dict[str, Any]:
        """The model as JSON data, but for "posteriors", which holds what `store` makes of each."""
        newcomers = self.newcomers.to_state(store) if self.newcomers else None
        later = newcomers.pop("posteriors") if newcomers else []
        return {
            "features": self.features.to_state(),
            "ensembles": [ensemble.design.to_state() for ensemble in self.ensembles],
            "blend": self.blend.name,
            "calibration": self.blend.to_state(),
            "importances": self.importances,
            "groups": self.groups,
            "drift": self.drift and self.drift.to_state(),
            "newcomers": newcomers,
            "posteriors": [store(ensemble.posterior) for ensemble in self.ensembles] + later,
        }

    @classmethod
    def from_state(
        cls, state: Mapping[str, Any], restore: Callable[[Any, Network], Posterior]
    ) -> "TableModel":
        """The inverse of `to_state`. `restore` gets each stored posterior, and its network."""
        features = Features.from_state(state["features"])
        kind = {kind.name: kind for kind in _BLENDS}[state["blend"]]
        blend, ensembles = kind.from_state(state["calibration"]), []
        count = len(state["ensembles"])
        for saved, stored in zip(state["ensembles"], state["posteriors"][:count], strict=True):
            design = Design.from_state(saved)
            with seeded_alone(), torch.random.fork_rng([]):
                network = Network(features, design).double()
            ensembles.append(Ensemble(design, restore(stored, network)))
        drift = Drift.from_state(state["drift"]) if state.get("drift") else None
        if newcomers := state.get("newcomers"):
            later = {"posteriors": state["posteriors"][count:]}
            newcomers = cls.from_state(newcomers | later, restore)
        importances, groups = state.get("importances"), state.get("groups", 0)
        return cls(features, ensembles, blend, importances, groups, drift, newcomers)


def _either(first: Prediction, second: Prediction, is_second: np.ndarray) -> Prediction:
    """One prediction that takes each row from the first or from the second."""
    draws, mask = math.lcm(len(first.outputs), len(second.outputs)), torch.from_numpy(is_second)
    one, other = (p.outputs.repeat(draws // len(p.outputs), 1, 1) for p in (first, second))
    outputs = other.where(mask[:, None], one)
    if isinstance(first, BoundedPrediction):
        return BoundedPrediction.either(outputs, (first, second), mask)
    return prediction(outputs, Categorical(), {}, 1)
