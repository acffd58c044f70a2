"""Scores for rows, from the losses at each draw, and metrics for a data set, from its rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from priorwise.errors import DataError
from priorwise.objective.losses import Loss

_CALIBRATION_BINS = 15


def validation_scores(losses: Tensor, loss: Loss) -> Tensor:
    """What validation minimises, for each row, from losses as (..., draw, row).

    For a log-loss it is the predictive NLL, and otherwise the loss that was trained.
    """
    return mixture_loss(losses) if loss.is_log_loss or loss.mixes_draws else losses.mean(-2)


def mixture_loss(losses: Tensor) -> Tensor:
    """The log-loss of the even mixture over draws, -log mean(exp(-loss)), for each row."""
    return math.log(losses.shape[-2]) - (-losses).logsumexp(-2)


def summarise(batches: Iterable[dict[str, Tensor]]) -> dict[str, float]:
    """The metrics of a data set, from `Prediction.scores` of each of its batches."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))
    counts: Counter[str] = Counter()
    for batch in batches:
        scores = {key: values.cpu().double() for key, values in batch.items()}
        for key, values in scores.items():
            sums[key] += (values.square() if key == "error" else values).sum()
            counts[key] += values.numel()
        if "correct" in scores:
            sums["gaps"] = sums["gaps"] + _calibration_gaps(scores["confidence"], scores["correct"])
    if not all(counts.values()):
        raise DataError("Every target is padding, so there is nothing to score. Check the labels.")
    means = {key: sums[key] / count for key, count in counts.items()}
    metrics = {}
    if "loss" in means:
        metrics["loss"] = means["loss"]
    if "log_prob" in means:
        metrics["nll"] = -means["log_prob"]
    if "correct" in means:
        metrics["accuracy"] = means["correct"]
        metrics["calibration_error"] = sums["gaps"].abs().sum() / counts["correct"]
    if "error" in means:
        metrics["rmse"] = means["error"].sqrt()
    if "covered" in means:
        metrics["coverage"] = means["covered"]
    return {name: float(value) for name, value in metrics.items()}


def _calibration_gaps(confidence: Tensor, correct: Tensor) -> Tensor:
    """The summed gap between confidence and accuracy, in each of equal bins of confidence."""
    bins = (confidence.nan_to_num() * _CALIBRATION_BINS).ceil().clamp(1, _CALIBRATION_BINS) - 1
    return torch.bincount(bins.long(), confidence - correct, _CALIBRATION_BINS)
