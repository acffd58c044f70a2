"""Fits each kind of model on the folds, and lets the held-out rows say when to stop."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Normal

from priorwise.objective.families import Particles
from priorwise.objective.penalties import KL
from priorwise.posterior import Posterior
from priorwise.tabular.ensemble import Ensemble, held_out
from priorwise.tabular.features import Features
from priorwise.tabular.networks import GATE_UNIT, Design, Network
from priorwise.tabular.rows import Rows
from priorwise.tabular.task import Task
from priorwise.training.fit import fit

_MOST_SCORED_ROWS = 50_000
_MOST_LINEAR_CELLS = 2**23  # a linear model is solved on as many rows as fill them
_STRENGTHS = 10.0 ** np.arange(3, -7, -0.5)  # of a linear model's prior
_FACTOR, _FIRMER = 0.1, 5.0
_GATE_SD = 0.2 / GATE_UNIT
_LOOK_SPACING = 1.3  # the ratio of one scored epoch to the one before
_CLEARLY_WORSE = 0.03  # nats a row


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters. With `exact`, the linear model's objective has a solver."""

    penalty: Any
    family: Any
    factor: float | None
    hidden: tuple[int, ...] | None
    epochs: int | None
    progress: bool
    seed: int
    exact: bool


class Search:
    def __init__(self, task: Task, rows: Rows, features: Features, settings: Settings) -> None:
        self._task, self._rows, self._features, self._settings = task, rows, features, settings
        self._matrix = features.matrix(rows.inputs).astype(np.float32)
        self._weights = rows.member_weights()
        self._batch_size = int(np.clip(len(rows) // 256, 128, 1024))

    def ensembles(self) -> Iterator[Ensemble]:
        yield self._linear()
        settings = self._settings
        hidden = (64, 64) if settings.hidden is None else settings.hidden
        for kind in ("smooth", "detailed") if hidden else ():
            outputs = self._task.objective(linear=False)[1]
            design = Design(kind, hidden, outputs, gated=settings.penalty is None)
            epochs = self._epochs()
            first = self._trained(design, self._factor(_FACTOR), epochs)
            yield first
            if first.epoch < epochs / 3 and settings.factor is None and settings.penalty is None:
                yield self._trained(design, _FACTOR * _FIRMER, math.ceil(epochs / 2))

    def held_out(self, posterior: Posterior) -> Tensor:
        scored = slice(_MOST_SCORED_ROWS)
        return held_out(posterior, self._matrix[scored], self._rows.fold[scored])

    def _factor(self, default: float) -> float:
        if self._settings.factor is not None:
            return self._settings.factor
        return default if self._settings.penalty is None else 1.0

    def _epochs(self) -> int:
        rows = len(self._rows)
        steps = min(10 * rows, 1_200 * max(1, rows / 1_000) ** 0.6, 6_000)
        batches = math.ceil(rows / self._batch_size)
        return self._settings.epochs or max(5, math.ceil(steps / batches))

    def _model(self, design: Design) -> Network:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self._settings.seed)
            return Network(self._features, design)

    def _linear(self) -> Ensemble:
        design = Design("linear", (), self._task.objective(linear=True)[1], gated=False)
        expansion = self._model(design).expansion
        kept = slice(max(_MOST_LINEAR_CELLS // expansion.width, 2_000))
        x = expansion(torch.from_numpy(self._matrix[kept])).double().numpy()
        strength, solutions = self._solve(x, self._weights[:, kept], self._rows.fold[kept])
        start = {"layers.0.weight": solutions[..., :-1], "layers.0.bias": solutions[..., -1]}
        if not self._settings.exact:
            return self._trained(design, self._factor(1.0), self._epochs(), start)
        # The fan-in prior's precision is the width.
        return Ensemble(design, self._fit(design, strength / expansion.width, 0, start))

    def _solve(self, x: np.ndarray, weights: np.ndarray, fold: np.ndarray) -> tuple[float, Any]:
        """Weakens the prior for as long as the held-out rows gain by it."""
        solvers: Any = [None] * len(weights)
        scored = slice(_MOST_SCORED_ROWS)
        path: list[tuple[float, float, np.ndarray]] = []
        for strength in _STRENGTHS:
            found = (
                self._task.solve_linear(solver, x, weight, strength)
                for solver, weight in zip(solvers, weights, strict=True)
            )
            solvers, each = zip(*found, strict=True)
            solutions = np.stack(each)
            outputs = x[scored] @ solutions[..., :-1].swapaxes(1, 2) + solutions[:, None, :, -1]
            own = outputs[fold[scored], np.arange(outputs.shape[1])]
            path.append((self._task.score(torch.from_numpy(own)), strength, solutions))
            if strength < 1 and path[-1][0] > path[-2][0] - 1e-4:
                break
        return min(path, key=lambda point: point[0])[1:]

    def _trained(self, design: Design, factor: float, epochs: int, start: Any = None) -> Ensemble:
        best: Any = None
        best_score, next_look = math.inf, epochs / 50

        def watch(state: Any) -> bool:
            nonlocal best, best_score, next_look
            if state.epoch < min(next_look, epochs):
                return False
            next_look, posterior = state.epoch * _LOOK_SPACING, state.posterior
            score = self._task.score(self.held_out(posterior))
            if best is None or score < best_score:
                best, best_score = Ensemble(design, posterior), score
            patient = state.epoch < max(2 * best.epoch, epochs / 5)
            return not patient and score > best_score + _CLEARLY_WORSE

        self._fit(design, factor, epochs, start, callbacks=[watch])
        return best

    def _fit(
        self, design: Design, factor: float, epochs: int, start: Any, **more: Any
    ) -> Posterior:
        settings = self._settings
        penalty = {"gates": KL(Normal(0.0, _GATE_SD))} if design.gated else settings.penalty
        posterior = fit(
            self._model(design),
            (self._matrix, self._task.target),
            loss=self._task.objective(linear=not design.hidden)[0],
            penalty=penalty,
            family=settings.family,
            factor=factor,
            members=None if isinstance(settings.family, Particles) else self._rows.folds,
            start=start,
            sample_weight=self._weights,
            epochs=epochs,
            batch_size=self._batch_size,
            seed=settings.seed,
            progress=settings.progress,
            distributed=False,
            **more,
        )
        if posterior.record.ending == "interrupted":  # or the next model would start
            raise KeyboardInterrupt
        return posterior
