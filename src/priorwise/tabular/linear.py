"""Linear models, solved exactly for each member. The results are as `Task.solve_linear` says."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor

from priorwise.tabular.folds import Rows

_GROSS = 6.0  # median residuals, or four standard deviations of a Gaussian
_REWEIGHTINGS = 4
_RIDGES = np.logspace(-10, 3, 105)  # for each row; the least keeps repeated columns solvable
_STRENGTHS = 10.0 ** np.arange(3, -4.1, -0.5)
_NEGLIGIBLE = 1e-4  # nats a row


def ridge(x: np.ndarray, y: np.ndarray, rows: Rows, robust: bool) -> tuple[float, np.ndarray]:
    """Ridge regression, with the strength that has the most evidence.

    On few rows that is steadier than cross-validation. If `robust`, gross errors count for little.
    """
    residuals, trust = y, np.ones(len(y))
    for _ in range(_REWEIGHTINGS if robust else 1):
        limit = _GROSS * np.median(abs(residuals))
        if robust and limit and len(y) > 3 * x.shape[1]:  # or small residuals mean nothing
            trust = (limit / abs(residuals).clip(min=limit)) ** 2
        strength, residuals = _by_evidence(x, y, rows.weight * trust)
    members = (Ridge(strength).fit(x, y, weight * trust) for weight in rows.member_weights())
    return strength, np.array([[[*member.coef_, member.intercept_]] for member in members])


def _by_evidence(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[float, np.ndarray]:
    """The ridge with the most evidence, at the best noise for each, and its residuals.

    The intercept uses up one row. Scikit-learn's BayesianRidge counts that row as fitted exactly,
    so with more columns than rows it always concludes that there is no noise.
    """
    x, y = (values - np.average(values, 0, weight) for values in (x, y))
    root, strengths = np.sqrt(weight), _RIDGES * weight.sum()
    left, singular, right = np.linalg.svd(root[:, None] * x, full_matrices=False)
    along = left.T @ (root * y)
    widening = 1 + singular**2 / strengths[:, None]
    misfit = np.sum((root * y - left @ along) ** 2) + (along**2 / widening).sum(1)
    # Where every row can be fitted exactly, its copies say nothing of the noise.
    spare = (weight.sum() if len(y) > x.shape[1] + 1 else len(y)) - 1
    costs = spare * np.log(misfit + np.finfo(float).tiny) + np.log(widening).sum(1)
    strength = float(strengths[costs.argmin()])
    return strength, y - x @ (right.T @ (along * singular / (singular**2 + strength)))


def logistic(
    x: np.ndarray, rows: Rows, classes: int, score: Callable[[Tensor], float]
) -> tuple[float, np.ndarray]:
    """Logistic regression, whose prior weakens for as long as the held-out `score` gains by it."""
    # A faint average row of each class keeps every class in every fold.
    inputs = np.vstack([x, np.tile(x.mean(0), (classes, 1))])
    labels = np.append(rows.target, np.arange(classes))
    weights = np.pad(rows.member_weights(), [(0, 0), (0, classes)], constant_values=0.01)
    members = [LogisticRegression(warm_start=True) for _ in weights]
    path: list[tuple[float, float, np.ndarray]] = []
    for strength in _STRENGTHS:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            for member, weight in zip(members, weights, strict=True):
                member.set_params(C=1 / strength).fit(inputs, labels, weight)
        solutions = np.stack([np.column_stack([m.coef_, m.intercept_]) for m in members])
        solutions = solutions if classes > 2 else np.hstack([-solutions, solutions]) / 2
        logits = np.empty((len(x), classes))
        for fold, solution in enumerate(solutions):
            logits[rows.fold == fold] = x[rows.fold == fold] @ solution[:, :-1].T + solution[:, -1]
        path.append((score(torch.from_numpy(logits)), strength, solutions))
        if strength < 1 and path[-1][0] > path[-2][0] - _NEGLIGIBLE:
            break
    return min(path, key=lambda point: point[0])[1:]
