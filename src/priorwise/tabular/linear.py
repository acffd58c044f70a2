"""Linear models, solved exactly for each member. The results are as `Task.solve_linear` says."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import BayesianRidge, LogisticRegression, Ridge
from torch import Tensor

from priorwise.tabular.rows import Rows

_GROSS = 6.0  # median residuals, or four standard deviations of a Gaussian
_REWEIGHTINGS = 4
_WEAKEST = 1e-10  # keeps the equations solvable where columns repeat
_STRENGTHS = 10.0 ** np.arange(3, -4.1, -0.5)
_NEGLIGIBLE = 1e-4  # nats a row


def ridge(x: np.ndarray, y: np.ndarray, rows: Rows, robust: bool) -> tuple[float, np.ndarray]:
    """The evidence chooses the prior, which on few rows is steadier than cross-validation.

    If `robust`, gross errors count for little.
    """
    residuals, trust = y, np.ones(len(y))
    for _ in range(_REWEIGHTINGS if robust else 1):
        limit = _GROSS * np.median(abs(residuals))
        if robust and limit and len(y) > 3 * x.shape[1]:  # or small residuals mean nothing
            trust = (limit / abs(residuals).clip(min=limit)) ** 2
        whole = BayesianRidge().fit(x, y, rows.weight * trust)
        residuals = y - whole.predict(x)
    strength = max(whole.lambda_ / whole.alpha_, _WEAKEST * rows.weight.sum())
    members = (Ridge(strength).fit(x, y, weight * trust) for weight in rows.member_weights())
    return strength, np.array([[[*member.coef_, member.intercept_]] for member in members])


def logistic(
    x: np.ndarray, rows: Rows, classes: int, score: Callable[[Tensor], float]
) -> tuple[float, np.ndarray]:
    """Weakens the prior for as long as the held-out rows' `score` gains by it."""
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
