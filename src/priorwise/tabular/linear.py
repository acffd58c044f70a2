"""Linear models, solved for each member. The results are as `Task.solve_linear` says."""

import math

import numpy as np
import torch
from sklearn.linear_model import Ridge
from torch import Tensor
from torch.nn import functional

from priorwise.engine.lbfgs import lbfgs
from priorwise.tabular.folds import Rows
from priorwise.tabular.responses import constant_outputs, expected, mean_loss

SPARSE_SCALE = 0.2  # the weight at which the sparse penalty's slope has halved
_GROSS = 6.0  # median residuals, or four standard deviations of a Gaussian
_REWEIGHTINGS = 4
_RIDGES = np.logspace(-10, 3, 105)  # for each row; the least keeps repeated columns solvable
_STRENGTHS = 10.0 ** np.arange(3, -4.1, -0.5)
_NEGLIGIBLE, _CLEAR = 1e-4, 3e-3  # nats a row
_BIAS_PRECISION = 1e-2  # which keeps a class possible for the member that saw none of it
_PATH_WORK = 2**25  # rows times classes times inputs
_MOST_STEPS = 40
_SPARSE_FACTORS, _SPARSE_DECAY, _SPARSE_STEPS, _PATIENCE = 24, 0.7, 25, 3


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


def logistic(x: np.ndarray, rows: Rows, responses: Tensor) -> tuple[float, np.ndarray]:
    """Logistic regression, whose prior weakens for as long as the held-out rows gain by it."""
    weights, centre = torch.from_numpy(rows.member_weights()), np.average(x, 0, rows.weight)
    # Along the principal axes the curvature is nearly diagonal, so that few steps are needed.
    _, singular, axes = np.linalg.svd(np.sqrt(rows.weight)[:, None] * (x - centre), False)
    inputs = torch.from_numpy(np.column_stack([(x - centre) @ axes.T, np.ones(len(x))])).float()
    squares = torch.from_numpy(np.append(singular**2, rows.weight.sum())).float()

    def solve(start: Tensor, strength: float) -> Tensor:
        return _logistic_mode(
            inputs, squares, responses, weights[: start.shape[1]], start, strength
        )

    start = functional.pad(constant_outputs(responses, weights)[..., None], (len(singular), 0))
    # On a large problem a few members are enough to choose the strength.
    scouts = int(np.clip(_PATH_WORK // (responses.numel() * (32 + len(squares))), 1, rows.folds))
    scored = torch.from_numpy(rows.fold < scouts)
    own = torch.from_numpy(rows.fold)[scored], scored.nonzero()[:, 0]
    weight = torch.from_numpy(rows.weight).float()[scored]
    path: list[tuple[float, float, Tensor]] = []
    for strength in _STRENGTHS:
        found = solve(path[-1][2] if path else start[:, :scouts], strength)
        score = mean_loss((found @ inputs.T)[:, own[0], own[1]], responses[:, scored], weight)
        gain = path[-1][0] - score if path else math.inf
        path.append((score, strength, found))
        if gain < (_NEGLIGIBLE if strength < 1 else -_CLEAR):
            break
    _, strength, found = min(path, key=lambda point: point[0])
    if scouts < rows.folds:
        start[:, :scouts] = found
        found = solve(start, strength)
    slopes = found[..., :-1].transpose(0, 1).double().numpy() @ axes
    return strength, np.dstack([slopes, found[..., -1].T.numpy() - slopes @ centre])


def _logistic_mode(
    inputs: Tensor,
    squares: Tensor,
    responses: Tensor,
    weights: Tensor,
    start: Tensor,
    strength: float,
) -> Tensor:
    """The weights as (class, member, input). The last input is 1, and `squares` are their sums."""
    precision = torch.full_like(squares, strength)
    precision[-1] = _BIAS_PRECISION
    shares = responses.mean(1)[:, None, None]
    unit = (squares * shares * (1 - shares) / 2 + precision).rsqrt()
    labels, pull = (
        responses.argmax(0).expand(1, *weights.shape),
        responses[:, None] * weights @ inputs,
    )

    def moved(values: np.ndarray) -> Tensor:
        return start + unit * torch.from_numpy(values).float().view_as(start)

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = moved(values)
        log_probs = (point @ inputs.T).log_softmax(0)
        value = (precision * point.square()).sum(dtype=torch.float64) / 2
        value -= (log_probs.gather(0, labels) * weights).sum(dtype=torch.float64)
        slope = log_probs.exp_().mul_(weights) @ inputs - pull + precision * point
        return float(value), (unit * slope).double().numpy().ravel()

    return moved(lbfgs(cost, start.numel(), maxiter=_MOST_STEPS, maxcor=5, ftol=1e-5).x)


def sparse(x: Tensor, rows: Rows, responses: Tensor) -> tuple[float, np.ndarray]:
    """A linear model under the penalty factor * log(1 + |w| / `SPARSE_SCALE`), and that factor.

    The penalty sets small weights to 0, as the lasso does, but hardly shrinks large ones. The
    factor falls for as long as the held-out rows gain, and proximal gradient steps follow it.
    """
    weights, weight = torch.from_numpy(rows.member_weights()), torch.from_numpy(rows.weight).float()
    centre = weight @ x / weight.sum()
    inputs = functional.pad(x - centre, (0, 1), value=1.0)
    squares = (weight @ inputs.square()).clamp(min=1e-6)
    steepest = torch.svd_lowrank(inputs * (weight[:, None] / squares).sqrt(), 2, niter=6)[1][0] ** 2
    step = (1 if len(responses) == 1 else 2) / (1.2 * steepest * squares)

    def slope(point: Tensor) -> Tensor:
        return (expected(point @ inputs.T) - responses[:, None]).mul_(weights) @ inputs

    found = functional.pad(constant_outputs(responses, weights)[..., None], (x.shape[1], 0))
    factor, own = float(slope(found).abs().max()) * SPARSE_SCALE, (rows.fold, np.arange(len(x)))
    path: list[tuple[float, float, Tensor]] = []
    while len(path) < _SPARSE_FACTORS:
        score = mean_loss((found @ inputs.T)[:, own[0], own[1]], responses, weight)
        path.append((score, factor, found))
        if min(point[0] for point in path[-_PATIENCE:]) > min(point[0] for point in path):
            break
        factor, ahead = factor * _SPARSE_DECAY, found
        for count in range(_SPARSE_STEPS):
            limit = step * factor / (SPARSE_SCALE + found.abs())
            limit[..., -1] = 0
            moved = ahead - step * slope(ahead)
            moved -= moved.clamp(-limit, limit)
            ahead, found = moved + (moved - found) * (count / (count + 3)), moved
    _, factor, found = min(path, key=lambda point: point[0])
    found[..., -1] -= found[..., :-1] @ centre
    return factor, found.transpose(0, 1).double().numpy()
