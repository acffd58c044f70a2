"""Fits the boosted trees: chooses their inputs, and stops them by the held-out rows."""

import math

import numpy as np
import torch
from torch import Tensor

from priorwise.tabular.boosting import Boosting
from priorwise.tabular.ensembles import Ensemble
from priorwise.tabular.level_means import acts_as_category
from priorwise.tabular.problem import LEAST_SHARE, MOST_SCORED_ROWS, Problem
from priorwise.tabular.responses import expected, mean_loss
from priorwise.tabular.trees import Trees

_MOST_TREES, _TRIAL_TREES, _TREES_BETWEEN_SCORES = 600, 100, 5
_MOST_OUTPUTS = 32  # each leaf holds them all
_NEGLIGIBLE = 5e-4  # nats a row


def fit_trees(problem: Problem, linear: Ensemble, others: list[Tensor]) -> Trees | None:
    """As many trees as score best, unless they are of no use beside the `others`' outputs."""
    if not problem.is_open or linear.design.outputs > _MOST_OUTPUTS:
        return None
    task, rows = problem.task, problem.rows.head(MOST_SCORED_ROWS)
    responses, weight = task.responses(len(rows)), torch.from_numpy(rows.weight).float()
    errors = (responses - expected(min(others, key=task.score).T[: len(responses)])).T.numpy()
    numbers = problem.matrix[: len(rows), : len(problem.features.numbers)]
    places = [place for place, each in enumerate(numbers.T) if acts_as_category(each, errors)]
    boosting = _boosting(problem, linear, places)
    most = min(problem.settings.epochs or _MOST_TREES, _MOST_TREES)
    best, best_score = 0, math.inf
    for count in range(1, most + 1):
        boosting.grow()
        if count % _TREES_BETWEEN_SCORES:
            continue
        outputs = boosting.outputs[:, rows.fold, np.arange(len(rows))]
        if (score := mean_loss(outputs, responses, weight)) < best_score - _NEGLIGIBLE:
            best, best_score = count, score
        elif count > 1.15 * best + 15:  # the members' average gains for longer than each does
            break
        if count == _TRIAL_TREES and task.shares([*others, outputs.T.double()])[-1] < LEAST_SHARE:
            return None
    return boosting.trees()


def fit_trees_again(problem: Problem, linear: Ensemble, trees: Trees) -> Trees:
    """As many trees of the same inputs, on this problem's rows."""
    places = [each.place for each in trees.means if each.place < len(problem.features.numbers)]
    boosting = _boosting(problem, linear, places)
    for _ in range(trees.count):
        boosting.grow()
    return boosting.trees()


def _boosting(problem: Problem, linear: Ensemble, places: list[int]) -> Boosting:
    """No trees yet. The numbers at `places` get the means of the linear model's residuals."""
    x = problem.matrix[:MOST_SCORED_ROWS]
    responses, residuals = problem.task.responses(len(x)), {}
    if places:
        outputs = linear.outputs(x).permute(2, 0, 1).float()
        residuals = dict.fromkeys(places, responses[:, None] - expected(outputs))
    weights, seed = torch.from_numpy(problem.weights[:, : len(x)]), problem.settings.seed
    return Boosting(problem.features, torch.from_numpy(x), responses, weights, residuals, seed)
