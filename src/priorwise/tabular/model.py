"""A fitted table model: ensembles on shared features, and the blend of their outputs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise._util.runtime import seeded_alone
from priorwise.objective.losses import Categorical
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.results import Posterior
from priorwise.tables import Encoded
from priorwise.tables.schema import NEW_GROUP
from priorwise.tabular.classification import ClassBlend
from priorwise.tabular.drift import Drift
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.features import Features
from priorwise.tabular.neighbourhoods import Neighbourhoods
from priorwise.tabular.networks import Design, Network
from priorwise.tabular.novelty import Novelty
from priorwise.tabular.regression import BoundedPrediction, LikelihoodBlend, NoiseBlend
from priorwise.tabular.task import Blend, stack_outputs
from priorwise.tabular.trees import Trees

_TREND_REACH = 3.0  # standard deviations outside the data, where half of a trend is kept
_BLENDS: tuple[type[Blend], ...] = (ClassBlend, LikelihoodBlend, NoiseBlend)


@dataclass(frozen=True)
class TableModel:
    """All that turns encoded rows into a prediction. The ensembles are in order of their shares.

    Attributes:
        trees: boosted trees, whose share comes last, if they earned one.
        importances: each column's, and their standard errors, unless an earlier release fitted it.
        groups: how many groups the folds kept whole, or 0.
        drift: what happens after the last time, if the rows had times.
        novelty: how a quantity's sd depends on the training rows nearby, if networks were tried.
        newcomers: where a column names the groups, the model for rows of unseen ones.
        neighbourhoods: what tells of an unseen group if no column does.
    """

    features: Features
    ensembles: list[Ensemble]
    trees: Trees | None
    blend: Blend
    importances: list[list[float]] | None
    groups: int = 0
    drift: Drift | None = None
    novelty: Novelty | None = None
    newcomers: "TableModel | None" = None
    neighbourhoods: Neighbourhoods | None = None

    @property
    def parts(self) -> list[Ensemble | Trees]:
        """What the blend's shares are of."""
        return [*self.ensembles, self.trees] if self.trees else [*self.ensembles]

    def predict(self, inputs: Encoded) -> Prediction:
        is_new = (inputs.categories == NEW_GROUP).any(1)
        if self.newcomers and self.neighbourhoods:
            is_new = self.neighbourhoods.are_new(self.newcomers.features.matrix(inputs))
        if self.newcomers is None or not is_new.any():
            return self._predict(inputs)
        hidden = np.where((inputs.categories == NEW_GROUP).any(0), NEW_GROUP, inputs.categories)
        other = self.newcomers._predict(inputs._replace(categories=hidden))
        return other if is_new.all() else _either(self._predict(inputs), other, is_new)

    def _predict(self, inputs: Encoded) -> Prediction:
        matrix = self.features.matrix(inputs)
        outputs = [self._outputs(part, matrix) for part in self.parts]
        distance = torch.from_numpy(self.features.distance(inputs))
        if self.trees:
            # No held-out row vouched for a trend far outside the data, and trees do not follow one.
            flat, caution = outputs[-1], 1 - 1 / (1 + (distance[:, None] / _TREND_REACH) ** 4)
            for each in outputs[:-1]:
                each[..., : flat.shape[-1]].lerp_(flat, caution)
        widening = self.novelty.widening(matrix) if self.novelty else torch.ones_like(distance)
        widening = self.drift.widening(inputs.numbers, widening) if self.drift else widening
        posterior = self.ensembles[0].posterior
        return self.blend.predict(stack_outputs(outputs), distance, widening, posterior)

    def _outputs(self, part: Ensemble | Trees, matrix: np.ndarray) -> Tensor:
        """The members' outputs, as (draw, row, output).

        The draws meet different guesses at a row's unknown cells, so they disagree as much as
        those cells matter.
        """
        unsure, outputs = np.isnan(matrix).any(1), part.outputs(np.nan_to_num(matrix))
        if unsure.any():
            guessed = self.features.guessed(matrix[unsure])
            for turn, guess in enumerate(guessed[: len(outputs)]):
                draws = slice(turn, None, len(guessed))
                outputs[draws, torch.from_numpy(unsure)] = part.outputs(guess)[draws]
        return outputs

    def __str__(self) -> str:
        lines = [f"Ensembles of {self.ensembles[0].posterior.members} members, with {self.blend}:"]
        for share, part in zip(self.blend.shares, self.parts, strict=True):
            lines.append(f"{share:5.0%} {part}")
        if self.groups:
            lines.append(f"Calibrated for new groups, by leaving out each of {self.groups:,}.")
        if self.drift:
            lines.append(str(self.drift))
        if self.newcomers:
            lines += ["For rows of unseen groups:", str(self.newcomers)]
        return "\n".join(lines)

    def to_state(self, store: Callable[[Posterior], Any]) -> dict[str, Any]:
        """The model as JSON data and tensors. "posteriors" holds what `store` makes of each."""
        newcomers = self.newcomers.to_state(store) if self.newcomers else None
        later = newcomers.pop("posteriors") if newcomers else []
        return {
            "features": self.features.to_state(),
            "ensembles": [ensemble.design.to_state() for ensemble in self.ensembles],
            "trees": self.trees and self.trees.to_state(),
            "blend": self.blend.name,
            "calibration": self.blend.to_state(),
            "importances": self.importances,
            "groups": self.groups,
            "drift": self.drift and self.drift.to_state(),
            "novelty": self.novelty and self.novelty.to_state(),
            "newcomers": newcomers,
            "neighbourhoods": self.neighbourhoods and self.neighbourhoods.to_state(),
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
        if newcomers := state.get("newcomers"):
            later = {"posteriors": state["posteriors"][count:]}
            newcomers = cls.from_state(newcomers | later, restore)

        def optional(key: str, kind: Any, *more: Any) -> Any:
            return kind.from_state(state[key], *more) if state.get(key) else None

        return cls(
            features,
            ensembles,
            optional("trees", Trees, features),
            blend,
            state.get("importances"),
            state.get("groups", 0),
            optional("drift", Drift),
            optional("novelty", Novelty, features),
            newcomers,
            optional("neighbourhoods", Neighbourhoods),
        )


def _either(first: Prediction, second: Prediction, is_second: np.ndarray) -> Prediction:
    """One prediction that takes each row from the first or from the second."""
    draws, mask = math.lcm(len(first.outputs), len(second.outputs)), torch.from_numpy(is_second)
    one, other = stack_outputs(
        [p.outputs.repeat(draws // len(p.outputs), 1, 1) for p in (first, second)]
    )
    outputs = other.where(mask[:, None], one)
    if isinstance(first, BoundedPrediction):
        return BoundedPrediction.either(outputs, (first, second), mask)
    return prediction(outputs, Categorical(), {}, 1)
