"""The search for a model: fits each kind on the folds, then blends and calibrates the best."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from priorwise.tables import Schema
from priorwise.tabular.drift import Drift, origins
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.importance import permutation_importances
from priorwise.tabular.model import TableModel
from priorwise.tabular.network_fits import NetworkFits
from priorwise.tabular.novelty import Novelty
from priorwise.tabular.problem import LEAST_SHARE, Problem
from priorwise.tabular.regression import Regression
from priorwise.tabular.task import Blend, stack_outputs
from priorwise.tabular.tree_fits import fit_trees, fit_trees_again
from priorwise.tabular.trees import Trees

_MOST_FORWARD_ROWS = 8_000


def search(problem: Problem, schema: Schema, time_column: str | None) -> TableModel:
    """The blend of the ensembles that earn a share on their held-out rows."""
    task, rows, fits = problem.task, problem.rows, NetworkFits(problem)
    networks = fits.networks()
    parts: list[Any] = [fits.linear(), *networks, *fits.deeper(networks), *fits.sparse()]
    unseen, posteriors = [*map(problem.held_out, parts)], len(parts)
    if trees := fit_trees(problem, parts[0], unseen):
        parts, unseen = [*parts, trees], [*unseen, problem.held_out(trees)]
    shares = task.shares(unseen)
    # The best posterior is kept in any case, and the trees come last.
    best, *others = shares[:posteriors].argsort(descending=True).tolist()
    kept = [
        best,
        *(i for i in (*others, *range(posteriors, len(parts))) if shares[i] >= LEAST_SHARE),
    ]
    parts, unseen = [parts[i] for i in kept], [unseen[i] for i in kept]
    shares = shares[kept] / shares[kept].sum()

    seen = [  # trees fit their own rows far more closely than they differ on new ones
        outputs if isinstance(part, Trees) or _is_linear(part) else problem.seen(part)
        for part, outputs in zip(parts, unseen, strict=True)
    ]
    novelty, widening = None, torch.ones(len(unseen[0]), dtype=torch.float64)
    # Where most targets are equal, the errors are the rare others, however familiar the row.
    if isinstance(task, Regression) and not task.is_spiked and not all(map(_is_linear, parts)):
        novelty, widening = _novelty(problem, networks, _blended(shares, unseen))
    blend = task.calibrate(unseen, seen, shares, widening)
    groups = 0 if rows.group is None else len(np.unique(rows.group))
    drift = _drift(problem, parts, blend, next(iter(schema.number_places(time_column)), None))
    importances = _importances(problem, parts, shares, schema)
    trees = parts.pop() if isinstance(parts[-1], Trees) else None
    wide = [ensemble.in_float64() for ensemble in parts]
    return TableModel(problem.features, wide, trees, blend, importances, groups, drift, novelty)


def _novelty(problem: Problem, networks: list[Ensemble], outputs: Tensor) -> tuple[Novelty, Tensor]:
    squares = problem.task.costs(outputs, np.arange(len(outputs)))
    noise = float(squares.clamp(max=squares.quantile(0.98)).mean())
    x = problem.matrix[: len(outputs)]
    return Novelty.learn(problem.features, networks, x, problem.rows, noise)


def _importances(
    problem: Problem, parts: list[Ensemble | Trees], shares: Tensor, schema: Schema
) -> list[list[float]]:
    rows = problem.rows

    def costs(x: np.ndarray, at: np.ndarray) -> np.ndarray:
        outputs = _blended(shares, [part.outputs_of(rows.fold[at], x) for part in parts])
        return problem.task.costs(outputs, at).numpy()

    owners = problem.features.owners(*schema.owners())
    return permutation_importances(
        costs, problem.matrix, rows.weight, owners, len(schema.columns), rows.independent_share
    )


def _drift(problem: Problem, parts: list[Any], blend: Blend, place: int | None) -> Drift | None:
    """Forward validation: the ensembles are fitted again, each member up to its own time."""
    rows, time = problem.rows, problem.rows.time
    if time is None or not problem.task.is_calibrated:
        return None
    ends = origins(time, rows.folds)
    past = replace(problem, rows=replace(rows, origins=ends))
    fits = NetworkFits(past)
    refitted = [
        fit_trees_again(past, fits.linear(), part) if isinstance(part, Trees) else fits.again(part)
        for part in parts
    ]
    later = [np.flatnonzero(time > end)[: _MOST_FORWARD_ROWS // len(ends)] for end in ends]
    member, scored = np.arange(rows.folds).repeat([*map(len, later)]), np.concatenate(later)
    outputs = stack_outputs([each.outputs_of(member, problem.matrix[scored]) for each in refitted])
    draws = outputs[:, None].expand(-1, rows.folds, -1, -1)  # for the widening to set apart
    target, weight = (torch.from_numpy(each[scored]) for each in (rows.target, rows.weight))

    def cost(widening: Tensor) -> Tensor:
        found = blend.predict(draws, 0 * weight, widening, parts[0].posterior)
        return -weight @ found.log_prob(target) / weight.sum()

    return Drift.fit(cost, time[scored] - ends[member], place, float(np.nanmax(time)))


def _blended(shares: Tensor, outputs: list[Tensor]) -> Tensor:
    return torch.tensordot(shares, stack_outputs(outputs), 1)


def _is_linear(part: Ensemble | Trees) -> bool:
    return isinstance(part, Ensemble) and not part.design.hidden
