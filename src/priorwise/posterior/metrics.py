"""From each draw's losses to a row's score, and from the rows' to the figures for a data set."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from priorwise.errors import DataError
from priorwise.objective.losses import Loss

_CALIBRATION_BINS = 15


def validation_scores(losses: Tensor, loss: Loss) -> Tensor:
    """Each row's predictive NLL, or else its expected loss, from losses as (..., draw, row)."""
    if loss.is_log_loss:
        return math.log(losses.shape[-2]) - (-losses).logsumexp(-2)
    return losses.mean(-2)


def summarise(batches: Iterable[dict[str, Tensor]]) -> dict[str, float]:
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
