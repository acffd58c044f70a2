"""Fits the linear models and the networks, each in one `fit` with a member for each fold."""

import math
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch.distributions import Normal

from priorwise._util.patterns import assign
from priorwise.engine.callbacks import State
from priorwise.models.replica import aliases
from priorwise.objective.penalties import KL
from priorwise.objective.priors import FanIn
from priorwise.results import Posterior
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.linear import SPARSE_SCALE, sparse
from priorwise.tabular.networks import GATE_UNIT, Design, Network
from priorwise.tabular.problem import Problem
from priorwise.training.fit import fit

_MOST_LINEAR_CELLS = 2**22  # a linear model is solved on as many rows as fill them
_FEWEST_WIDE, _WIDE_ROWS = 16, 20  # inputs, and rows for each
_MOST_SPARSE_CELLS = 2**24
_FACTOR = 0.1
_DEEP, _DEEP_FACTOR, _DEEP_STEPS = (32, 32, 32, 32), 0.03, 4
_NEAR_THE_END = 0.7  # of the epochs
_STEP_WORK = 2**21  # weights times rows, up to which the members run as one batch
_GATE_SD = 0.2 / GATE_UNIT
_SCORE_SPACING = 1.5  # the ratio of one scored epoch to the one before
_CLEARLY_WORSE = 0.03  # nats a row


class NetworkFits:
    """The ensembles that are posteriors, for one problem."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._task = problem, problem.task
        self._rows, self._settings = problem.rows, problem.settings

    def networks(self) -> list[Ensemble]:
        """The smooth and the detailed networks, unless the user asked for no hidden layer."""
        return [*map(self._early_stopped, self._designs())]

    def again(self, ensemble: Ensemble) -> Ensemble:
        """An ensemble of the same design on this problem's rows, stopped at the same epoch."""
        design = ensemble.design
        if not design.hidden:
            return self.sparse()[0] if design.kind == "sparse" else self.linear()
        stop = [lambda state: state.epoch >= ensemble.epoch]
        return self._fit(design, self._network_factor(design), self._epochs(design), callbacks=stop)

    def _designs(self) -> list[Design]:
        settings, outputs = self._settings, self._task.objective(linear=False)[1]
        hidden = (64, 64) if settings.hidden is None else settings.hidden
        kinds = ("smooth", "detailed") if hidden else ()
        return [Design(kind, hidden, outputs, gated=settings.penalty is None) for kind in kinds]

    def linear(self) -> Ensemble:
        """The linear model, which is solved and then trained only if its objective is another."""
        design = Design("linear", (), self._task.objective(linear=True)[1], gated=False)
        expansion = self._model(design).expansion
        rows = self._rows.head(max(_MOST_LINEAR_CELLS // expansion.width, 2_000))
        x = expansion(torch.from_numpy(self._problem.matrix[: len(rows)])).double().numpy()
        strength, solutions = self._task.solve_linear(x, rows)
        start = {"layers.0.weight": solutions[..., :-1], "layers.0.bias": solutions[..., -1]}
        # The fan-in prior's precision is the width.
        factor = strength / expansion.width if self._settings.exact else self._factor(1.0)
        epochs = 0 if self._settings.exact else self._epochs(design)
        return self._fit(design, factor, epochs, start=start)

    def sparse(self) -> list[Ensemble]:
        """A linear model that chooses among its inputs, if there are few rows for each."""
        design = Design("sparse", (), self._task.objective(linear=True)[1], gated=False)
        rows, width = len(self._rows), self._model(design).expansion.width
        is_wide = self._problem.is_open and width >= max(_FEWEST_WIDE, rows / _WIDE_ROWS)
        if not is_wide or rows * width * design.outputs > _MOST_SPARSE_CELLS:
            return []
        x = self._model(design).expansion(torch.from_numpy(self._problem.matrix))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._settings.seed)
            factor, solutions = sparse(x, self._rows, self._task.responses(len(x)))
        start = {"layers.0.weight": solutions[..., :-1], "layers.0.bias": solutions[..., -1]}
        return [self._fit(design, factor, 0, start=start)]

    def deeper(self, networks: list[Ensemble]) -> list[Ensemble]:
        """If the best network was still gaining at its end, one that can fit finer detail."""
        if not self._problem.is_open or self._settings.epochs:
            return []
        best = min(networks, key=lambda network: self._task.score(self._problem.held_out(network)))
        if best.epoch < _NEAR_THE_END * best.posterior.record.epochs:
            return []
        return [self._early_stopped(replace(best.design, hidden=_DEEP))]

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
            score = self._task.score(self._problem.held_out(latest))
            if best is None or score < best_score:
                best, best_score = latest, score
            if state.epoch < max(2 * best.epoch, epochs / 5) or score < best_score + _CLEARLY_WORSE:
                return False
            # If the rows that it learns from have not gained, the cause is not overfitting but
            # the jitter of long steps, which the end of the schedule will remove.
            now, then = (self._task.score(self._problem.seen(each)) for each in (latest, best))
            return now < then - _CLEARLY_WORSE

        self._fit(design, self._network_factor(design), epochs, callbacks=[watch])
        return best

    def _for_design(self, choice: Any, design: Design) -> Any:
        """A penalty or family for this design.

        Name patterns are for the networks, and the linear model has only their first layer.
        """
        if design.hidden or not (isinstance(choice, dict) and self._designs()):
            return choice
        chosen = assign(choice, aliases(self._model(self._designs()[0])))
        return {name: each for name, each in chosen.items() if name.startswith("layers.0.")}

    def _factor(self, default: float) -> float:
        if self._settings.factor is not None:
            return self._settings.factor
        return default if self._settings.penalty is None else 1.0

    def _network_factor(self, design: Design) -> float:
        return self._factor(_DEEP_FACTOR if self._is_deep(design) else _FACTOR)

    def _is_deep(self, design: Design) -> bool:
        return self._settings.hidden is None and design.hidden == _DEEP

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
            return Network(self._problem.features, design)

    def _fit(self, design: Design, factor: float, epochs: int, **more: Any) -> Ensemble:
        settings = self._settings
        penalty = {"gates": KL(Normal(0.0, _GATE_SD))} if design.gated else settings.penalty
        penalty = f"log(1 + abs(mu) / {SPARSE_SCALE})" if design.kind == "sparse" else penalty
        penalty = KL(FanIn()) if penalty is None else penalty  # the table is scaled already
        posterior = fit(
            self._model(design),
            (self._problem.matrix, self._task.target),
            loss=self._task.objective(linear=not design.hidden)[0],
            penalty=self._for_design(penalty, design),
            family=self._for_design(settings.family, design),
            factor=factor,
            members=None if settings.particles else self._rows.folds,
            sample_weight=self._problem.weights,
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
