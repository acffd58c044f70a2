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
from priorwise.objective.penalties import KL
from priorwise.objective.priors import FanIn
from priorwise.results import Posterior
from priorwise.tables import Schema
from priorwise.tabular.boosting import Boosting
from priorwise.tabular.drift import Drift, origins
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.features import Features
from priorwise.tabular.folds import Rows
from priorwise.tabular.importance import permutation_importances
from priorwise.tabular.level_means import acts_as_category
from priorwise.tabular.linear import SPARSE_SCALE, sparse
from priorwise.tabular.model import TableModel
from priorwise.tabular.networks import GATE_UNIT, Design, Network
from priorwise.tabular.novelty import Novelty
from priorwise.tabular.regression import Regression
from priorwise.tabular.responses import expected, mean_loss
from priorwise.tabular.task import Blend, Task, stack_outputs
from priorwise.tabular.trees import Trees
from priorwise.training.fit import fit

_MOST_SCORED_ROWS = 50_000
_MOST_FORWARD_ROWS = 8_000
_MOST_LINEAR_CELLS = 2**22  # a linear model is solved on as many rows as fill them
_FEWEST_WIDE, _WIDE_ROWS = 16, 20  # inputs, and rows for each
_MOST_SPARSE_CELLS = 2**24
_FACTOR = 0.1
_DEEP, _DEEP_FACTOR, _DEEP_STEPS = (32, 32, 32, 32), 0.03, 4
_NEAR_THE_END = 0.7  # of the epochs
_STEP_WORK = 2**21  # weights times rows, up to which the members run as one batch
_GATE_SD = 0.2 / GATE_UNIT
_SCORE_SPACING = 1.5  # the ratio of one scored epoch to the one before
_LEAST_SHARE = 0.03  # below it, an ensemble is not worth its cost in prediction
_CLEARLY_WORSE = 0.03  # nats a row
_MOST_TREES, _TRIAL_TREES, _TREES_BETWEEN_SCORES = 600, 100, 5
_MOST_TREE_OUTPUTS = 32  # each leaf holds them all
_NEGLIGIBLE = 5e-4  # nats a row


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
        # Other kinds of model have objectives of their own, so the user must have chosen none.
        has_inputs = bool(features.numbers or features.categories)
        self._is_free = settings.exact and settings.hidden is None and has_inputs

    def run(self, schema: Schema, time_column: str | None) -> TableModel:
        """The blend of the ensembles that earn a share on their held-out rows."""
        networks = [*map(self._early_stopped, self._networks())]
        parts: list[Any] = [self._linear(), *networks, *self._deeper(networks)]
        if self._is_free and self._is_wide():
            parts.append(self._sparse())
        unseen = [*map(self._held_out, parts)]
        if trees := self._boosted(parts[0], unseen):
            parts, unseen = [*parts, trees], [*unseen, self._held_out(trees)]
        shares = self._task.shares(unseen)
        order = shares[: len(parts) - bool(trees)].argsort(descending=True).tolist()
        order += [len(parts) - 1] * bool(trees)
        kept = [i for i in order if shares[i] >= _LEAST_SHARE or i == order[0]]
        parts, unseen = [parts[i] for i in kept], [unseen[i] for i in kept]
        seen = [  # trees fit their own rows far more closely than they differ on new ones
            outputs if isinstance(part, Trees) or _is_linear(part) else self._seen(part)
            for part, outputs in zip(parts, unseen, strict=True)
        ]
        shares = shares[kept] / shares[kept].sum()
        novelty, widening = self._novelty(networks, parts, unseen, shares)
        blend = self._task.calibrate(unseen, seen, shares, widening)
        groups = 0 if self._rows.group is None else len(np.unique(self._rows.group))
        drift = self._drift(parts, blend, next(iter(schema.number_places(time_column)), None))
        importances = self._importances(parts, blend, schema)
        trees = parts.pop() if isinstance(parts[-1], Trees) else None
        wide = [ensemble.in_float64() for ensemble in parts]
        return TableModel(self._features, wide, trees, blend, importances, groups, drift, novelty)

    def _novelty(
        self, networks: list[Ensemble], parts: list[Any], unseen: list[Tensor], shares: Tensor
    ) -> tuple[Novelty | None, Tensor]:
        """For a quantity that is not plainly linear: the novelty, and the rows' own widenings."""
        x = self._matrix[:_MOST_SCORED_ROWS]
        if not isinstance(self._task, Regression) or all(map(_is_linear, parts)):
            return None, torch.ones(len(x), dtype=torch.float64)
        outputs = torch.tensordot(shares, stack_outputs(unseen), 1)
        squares = self._task.costs(outputs, np.arange(len(x)))
        noise = float(squares.clamp(max=squares.quantile(0.98)).mean())
        return Novelty.learn(self._features, networks, x, self._rows, noise)

    def _importances(self, parts: list[Any], blend: Blend, schema: Schema) -> list[list[float]]:
        rows, shares = self._rows, torch.tensor(blend.shares, dtype=torch.float64)

        def costs(x: np.ndarray, at: np.ndarray) -> np.ndarray:
            outputs = [part.outputs_of(rows.fold[at], x) for part in parts]
            return self._task.costs(torch.tensordot(shares, stack_outputs(outputs), 1), at).numpy()

        owners = self._features.owners(*schema.owners())
        return permutation_importances(
            costs, self._matrix, rows.weight, owners, len(schema.columns), rows.independent_share
        )

    def _drift(self, parts: list[Any], blend: Blend, place: int | None) -> Drift | None:
        """Forward validation: the ensembles are fitted again, each member up to its own time."""
        rows, time = self._rows, self._rows.time
        if time is None or not self._task.is_calibrated:
            return None
        ends = origins(time, rows.folds)
        past = Search(self._task, replace(rows, origins=ends), self._features, self._settings)
        later = [np.flatnonzero(time > end)[: _MOST_FORWARD_ROWS // len(ends)] for end in ends]
        member, scored = np.arange(rows.folds).repeat([*map(len, later)]), np.concatenate(later)
        x = self._matrix[scored]
        refitted: list[Any] = [*map(past._again, parts)]
        outputs = stack_outputs([each.outputs_of(member, x) for each in refitted])
        outputs = outputs[:, None].expand(
            -1, rows.folds, -1, -1
        )  # draws for the doubt to set apart
        target, weight = (torch.from_numpy(each[scored]) for each in (rows.target, rows.weight))

        def cost(widening: Tensor) -> Tensor:
            found = blend.predict(outputs, 0 * weight, widening, refitted[0].posterior)
            return -weight @ found.log_prob(target) / weight.sum()

        return Drift.fit(cost, time[scored] - ends[member], place, float(np.nanmax(time)))

    def _again(self, part: Ensemble | Trees) -> Ensemble | Trees:
        """The same kind of ensemble on this search's rows, stopped at the same point."""
        if isinstance(part, Trees):
            places = [each.place for each in part.means if each.place < len(self._features.numbers)]
            boosting = self._boosting(self._linear() if places else None, places)
            for _ in range(part.count):
                boosting.grow()
            return boosting.trees()
        design = part.design
        if not design.hidden:
            return self._sparse() if design.kind == "sparse" else self._linear()
        stop = [lambda state: state.epoch >= part.epoch]
        return self._fit(design, self._network_factor(design), self._epochs(design), callbacks=stop)

    def _boosted(self, linear: Ensemble, others: list[Tensor]) -> Trees | None:
        """As many trees as score best, unless they are of no use beside the `others`' outputs."""
        settings, rows = self._settings, self._rows.head(_MOST_SCORED_ROWS)
        if not self._is_free or linear.design.outputs > _MOST_TREE_OUTPUTS:
            return None
        responses, weight = self._task.responses(len(rows)), torch.from_numpy(rows.weight).float()
        best_other = min(others, key=self._task.score).T[: len(responses)]
        errors = (responses - expected(best_other)).T.numpy()
        numbers = self._matrix[: len(rows), : len(self._features.numbers)]
        places = [place for place, each in enumerate(numbers.T) if acts_as_category(each, errors)]
        boosting, own = self._boosting(linear, places), (rows.fold, np.arange(len(rows)))
        most = min(settings.epochs or _MOST_TREES, _MOST_TREES)
        best, best_score = 0, math.inf
        for count in range(1, most + 1):
            boosting.grow()
            if count % _TREES_BETWEEN_SCORES and count < most:
                continue
            outputs = boosting.outputs[:, own[0], own[1]]
            if (score := mean_loss(outputs, responses, weight)) < best_score - _NEGLIGIBLE:
                best, best_score = count, score
            elif count > 1.15 * best + 15:  # the members' average gains for longer than each does
                break
            if (
                count == _TRIAL_TREES
                and self._task.shares([*others, outputs.T.double()])[-1] < _LEAST_SHARE
            ):
                return None
        return boosting.trees()

    def _boosting(self, linear: Ensemble | None, places: list[int]) -> Boosting:
        """No trees yet. The numbers at `places` get the means of the linear model's residuals."""
        x = self._matrix[:_MOST_SCORED_ROWS]
        responses, residuals = self._task.responses(len(x)), {}
        if linear and places:
            outputs = linear.outputs(x).permute(2, 0, 1).float()
            residuals = dict.fromkeys(places, responses[:, None] - expected(outputs))
        weights = torch.from_numpy(self._weights[:, : len(x)])
        seed = self._settings.seed
        return Boosting(self._features, torch.from_numpy(x), responses, weights, residuals, seed)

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

    def _held_out(self, part: Ensemble | Trees) -> Tensor:
        """Each of the first rows' outputs from the member that left it out."""
        first = slice(_MOST_SCORED_ROWS)
        return part.outputs_of(self._rows.fold[first], self._matrix[first])

    def _seen(self, part: Ensemble | Trees) -> Tensor:
        """Each of the first rows' outputs from a member that learned it."""
        first = slice(_MOST_SCORED_ROWS)
        return part.outputs_of((self._rows.fold[first] + 1) % self._rows.folds, self._matrix[first])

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
        steps = min(10 * rows, 1_000 * max(1, rows / 1_000) ** 0.55)
        steps = min(steps * (_DEEP_STEPS if self._is_deep(design) else 1), 6_000)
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
        return self._fit(design, factor, epochs, start=start)

    def _is_wide(self) -> bool:
        """Whether there are few enough rows for each weight that it pays to choose among them."""
        width = self._model(Design("sparse", (), 1, gated=False)).expansion.width
        cells = len(self._rows) * width * self._task.objective(linear=True)[1]
        return (
            width >= max(_FEWEST_WIDE, len(self._rows) / _WIDE_ROWS) and cells <= _MOST_SPARSE_CELLS
        )

    def _sparse(self) -> Ensemble:
        design = Design("sparse", (), self._task.objective(linear=True)[1], gated=False)
        x = self._model(design).expansion(torch.from_numpy(self._matrix))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._settings.seed)
            factor, solutions = sparse(x, self._rows, self._task.responses(len(x)))
        start = {"layers.0.weight": solutions[..., :-1], "layers.0.bias": solutions[..., -1]}
        return self._fit(design, factor, 0, start=start)

    def _deeper(self, networks: list[Ensemble]) -> list[Ensemble]:
        """If the best network was still gaining at its end, one that can fit finer detail."""
        if not self._is_free or self._settings.epochs:
            return []
        best = min(networks, key=lambda network: self._task.score(self._held_out(network)))
        if best.epoch < _NEAR_THE_END * best.posterior.record.epochs:
            return []
        return [self._early_stopped(replace(best.design, hidden=_DEEP))]

    def _network_factor(self, design: Design) -> float:
        return self._factor(_DEEP_FACTOR if self._is_deep(design) else _FACTOR)

    def _is_deep(self, design: Design) -> bool:
        return self._settings.hidden is None and design.hidden == _DEEP

    def _early_stopped(self, design: Design) -> Ensemble:
        """The network as it was at the epoch when the held-out rows scored best."""
        epochs = self._epochs(design)
        best: Any = None
        best_score, next_scored = math.inf, epochs / 50

        def watch(state: State) -> bool:
            nonlocal best, best_score, next_scored
            if state.epoch < min(next_scored, epochs):
                return False
            next_scored = state.epoch * _SCORE_SPACING
            latest = Ensemble(design, cast(Posterior, state.posterior))
            score = self._task.score(self._held_out(latest))
            if best is None or score < best_score:
                best, best_score = latest, score
            if state.epoch < max(2 * best.epoch, epochs / 5) or score < best_score + _CLEARLY_WORSE:
                return False
            # If the rows that it learns from have not gained, the cause is not overfitting but
            # the jitter of long steps, which the end of the schedule will remove.
            now, then = (self._task.score(self._seen(each)) for each in (latest, best))
            return now < then - _CLEARLY_WORSE

        self._fit(design, self._network_factor(design), epochs, callbacks=[watch])
        return best

    def _fit(self, design: Design, factor: float, epochs: int, **more: Any) -> Ensemble:
        settings = self._settings
        penalty = {"gates": KL(Normal(0.0, _GATE_SD))} if design.gated else settings.penalty
        penalty = f"log(1 + abs(mu) / {SPARSE_SCALE})" if design.kind == "sparse" else penalty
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
        return Ensemble(design, posterior)


def _is_linear(part: Ensemble | Trees) -> bool:
    return isinstance(part, Ensemble) and not part.design.hidden
