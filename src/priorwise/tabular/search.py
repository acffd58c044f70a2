"""The search for a model: fits each kind on the folds, with early stopping, and blends them."""

import math
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from priorwise._util.patterns import assign
from priorwise.engine.callbacks import State
from priorwise.models.replica import aliases
from priorwise.models.runners.dense import output_at
from priorwise.objective.penalties import KL
from priorwise.objective.priors import FanIn
from priorwise.posterior.sampler import draw_weights
from priorwise.results import Posterior
from priorwise.tables import Schema
from priorwise.tabular.drift import Drift, origins
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows
from priorwise.tabular.importance import permutation_importances
from priorwise.tabular.model import Ensemble, TableModel
from priorwise.tabular.networks import GATE_UNIT, Design, Network
from priorwise.tabular.task import Blend, Task, stack_outputs
from priorwise.training.fit import fit

_MOST_SCORED_ROWS = 50_000
_MOST_FORWARD_ROWS = 8_000
_SCORED_AT_ONCE = 1_024
_SCORED_DRAWS = 4  # of each member that has a spread
_MOST_LINEAR_CELLS = 2**22  # a linear model is solved on as many rows as fill them
_FACTOR = 0.1
_STEP_WORK = 2**21  # weights times rows, up to which the members run as one batch
_GATE_SD = 0.2 / GATE_UNIT
_SCORE_SPACING = 1.5  # the ratio of one scored epoch to the one before
_LEAST_SHARE = 0.03  # below it, an ensemble is not worth its cost in prediction
_CLEARLY_WORSE = 0.03  # nats a row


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


class Search:
    """One search, on one set of rows. `run` carries it out."""

    def __init__(self, task: Task, rows: Rows, features: Features, settings: Settings) -> None:
        self._task, self._rows, self._features, self._settings = task, rows, features, settings
        self._matrix = features.matrix(rows.inputs).astype(np.float32)
        self._weights = rows.member_weights()

    def run(self, schema: Schema, time_column: str | None) -> TableModel:
        """The blend of the ensembles that earn a share on their held-out rows."""
        ensembles = [self._linear(), *map(self._early_stopped, self._networks())]
        unseen = [self._held_out(ensemble.posterior) for ensemble in ensembles]
        shares = self._task.shares(unseen)
        kept = [int(i) for i in shares.argsort(descending=True) if shares[i] >= _LEAST_SHARE]
        ensembles, unseen = [ensembles[i] for i in kept], [unseen[i] for i in kept]
        seen = [
            self._seen(ensemble.posterior) if ensemble.design.hidden else outputs
            for ensemble, outputs in zip(ensembles, unseen, strict=True)
        ]
        blend = self._task.calibrate(unseen, seen, shares[kept] / shares[kept].sum())
        groups = 0 if self._rows.group is None else len(np.unique(self._rows.group))
        drift = self._drift(ensembles, blend, next(iter(schema.number_places(time_column)), None))
        importances = self._importances(ensembles, blend, schema)
        wide = [ensemble.in_float64() for ensemble in ensembles]
        return TableModel(self._features, wide, blend, importances, groups, drift)

    def _importances(
        self, ensembles: list[Ensemble], blend: Blend, schema: Schema
    ) -> list[list[float]]:
        rows, shares = self._rows, torch.tensor(blend.shares, dtype=torch.float64)

        def costs(x: np.ndarray, at: np.ndarray) -> np.ndarray:
            outputs = [self._outputs(each.posterior, rows.fold[at], x) for each in ensembles]
            return self._task.costs(torch.tensordot(shares, stack_outputs(outputs), 1), at).numpy()

        owners = self._features.owners(*schema.owners())
        return permutation_importances(
            costs, self._matrix, rows.weight, owners, len(schema.columns), rows.independent_share
        )

    def _drift(self, ensembles: list[Ensemble], blend: Blend, place: int | None) -> Drift | None:
        """Forward validation: the ensembles are fitted again, each member up to its own time."""
        rows, time = self._rows, self._rows.time
        if time is None or not self._task.is_calibrated:
            return None
        ends = origins(time, rows.folds)
        past = Search(self._task, replace(rows, origins=ends), self._features, self._settings)
        later = [np.flatnonzero(time > end)[: _MOST_FORWARD_ROWS // len(ends)] for end in ends]
        member, scored = np.arange(rows.folds).repeat([*map(len, later)]), np.concatenate(later)
        x = self._matrix[scored]
        refitted = [past._again(ensemble) for ensemble in ensembles]
        outputs = stack_outputs([self._outputs(each, member, x) for each in refitted])[:, None]
        target, weight = (torch.from_numpy(each[scored]) for each in (rows.target, rows.weight))

        def cost(widening: Tensor) -> Tensor:
            found = blend.predict(outputs, 0 * weight, widening, refitted[0])
            return -weight @ found.log_prob(target) / weight.sum()

        return Drift.fit(cost, time[scored] - ends[member], place, float(np.nanmax(time)))

    def _again(self, ensemble: Ensemble) -> Posterior:
        """An ensemble of the same design on this search's rows, stopped at the same epoch."""
        design = ensemble.design
        if not design.hidden:
            return self._linear().posterior
        stop = [lambda state: state.epoch >= ensemble.epoch]
        return self._fit(design, self._factor(_FACTOR), self._epochs(design), callbacks=stop)

    def _networks(self) -> list[Design]:
        settings, outputs = self._settings, self._task.objective(linear=False)[1]
        hidden = (64, 64) if settings.hidden is None else settings.hidden
        kinds = ("smooth", "detailed") if hidden else ()
        return [Design(kind, hidden, outputs, gated=settings.penalty is None) for kind in kinds]

    def _for_design(self, choice: Any, design: Design) -> Any:
        """A penalty or family for this design.

        Name patterns are for the networks, and the linear model has only their first layer.
        """
        if design.hidden or not (isinstance(choice, dict) and self._networks()):
            return choice
        chosen = assign(choice, aliases(self._model(self._networks()[0])))
        return {name: each for name, each in chosen.items() if name.startswith("layers.0.")}

    def _held_out(self, posterior: Posterior) -> Tensor:
        """Each row's outputs from the member that left it out."""
        return self._outputs(posterior, self._rows.fold)

    def _seen(self, posterior: Posterior) -> Tensor:
        """Each row's outputs from a member that learned it."""
        return self._outputs(posterior, (self._rows.fold + 1) % self._rows.folds)

    def _outputs(self, posterior: Posterior, member: np.ndarray, x: Any = None) -> Tensor:
        """The mean output of one given member for each of the first rows, or of `x`."""
        x = self._matrix if x is None else x
        x, owners = (torch.from_numpy(a[:_MOST_SCORED_ROWS]) for a in (x, member))
        network, blocks = cast(Network, posterior.contents.model), posterior.blocks
        draws = _SCORED_DRAWS if posterior.contents.has_spread else 1
        turns = torch.arange(self._rows.folds).repeat(draws)
        drawn = draw_weights(blocks, turns, torch.Generator().manual_seed(0), antithetic=True)
        outputs = torch.zeros(len(x), network.design.outputs, dtype=torch.float64)
        for draw, owner in enumerate(turns):
            weights = {name: each[draw] for name, each in drawn.items()}
            for rows in (owners == owner).nonzero()[:, 0].split(_SCORED_AT_ONCE):
                outputs[rows] += output_at(network, weights, x[rows])
        return outputs / draws

    def _factor(self, default: float) -> float:
        if self._settings.factor is not None:
            return self._settings.factor
        return default if self._settings.penalty is None else 1.0

    def _batch_size(self, design: Design) -> int:
        weights = sum(weight.numel() for weight in self._model(design).parameters())
        fewest = np.clip(_STEP_WORK // weights, 32, 128)
        return int(np.clip(len(self._rows) // 256, fewest, 1024))

    def _epochs(self, design: Design) -> int:
        rows = len(self._rows)
        steps = min(10 * rows, 1_000 * max(1, rows / 1_000) ** 0.55, 6_000)
        batches = math.ceil(rows / self._batch_size(design))
        return self._settings.epochs or max(5, math.ceil(steps / batches))

    def _model(self, design: Design) -> Network:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._settings.seed)
            return Network(self._features, design)

    def _linear(self) -> Ensemble:
        """The linear model, which is solved and then trained only if its objective is another."""
        design = Design("linear", (), self._task.objective(linear=True)[1], gated=False)
        expansion = self._model(design).expansion
        rows = self._rows.head(max(_MOST_LINEAR_CELLS // expansion.width, 2_000))
        x = expansion(torch.from_numpy(self._matrix[: len(rows)])).double().numpy()
        strength, solutions = self._task.solve_linear(x, rows)
        start = {"layers.0.weight": solutions[..., :-1], "layers.0.bias": solutions[..., -1]}
        # The fan-in prior's precision is the width.
        factor = strength / expansion.width if self._settings.exact else self._factor(1.0)
        epochs = 0 if self._settings.exact else self._epochs(design)
        return Ensemble(design, self._fit(design, factor, epochs, start=start))

    def _early_stopped(self, design: Design) -> Ensemble:
        """The network as it was at the epoch when the held-out rows scored best."""
        epochs = self._epochs(design)
        best: Any = None
        best_score, next_scored = math.inf, epochs / 50

        def watch(state: State) -> bool:
            nonlocal best, best_score, next_scored
            if state.epoch < min(next_scored, epochs):
                return False
            next_scored, posterior = state.epoch * _SCORE_SPACING, cast(Posterior, state.posterior)
            score = self._task.score(self._held_out(posterior))
            if best is None or score < best_score:
                best, best_score = Ensemble(design, posterior), score
            if state.epoch < max(2 * best.epoch, epochs / 5) or score < best_score + _CLEARLY_WORSE:
                return False
            # If the rows that it learns from have not gained, the cause is not overfitting but
            # the jitter of long steps, which the end of the schedule will remove.
            now, then = (self._task.score(self._seen(each)) for each in (posterior, best.posterior))
            return now < then - _CLEARLY_WORSE

        self._fit(design, self._factor(_FACTOR), epochs, callbacks=[watch])
        return best

    def _fit(self, design: Design, factor: float, epochs: int, **more: Any) -> Posterior:
        settings = self._settings
        penalty = {"gates": KL(Normal(0.0, _GATE_SD))} if design.gated else settings.penalty
        penalty = KL(FanIn()) if penalty is None else penalty  # the table is scaled already
        posterior = fit(
            self._model(design),
            (self._matrix, self._task.target),
            loss=self._task.objective(linear=not design.hidden)[0],
            penalty=self._for_design(penalty, design),
            family=self._for_design(settings.family, design),
            factor=factor,
            members=None if settings.particles else self._rows.folds,
            sample_weight=self._weights,
            epochs=epochs,
            batch_size=self._batch_size(design),
            seed=settings.seed,
            progress=settings.progress,
            distributed=False,
            **more,
        )
        if posterior.record.ending == "interrupted":  # or the next model would start
            raise KeyboardInterrupt
        return posterior
