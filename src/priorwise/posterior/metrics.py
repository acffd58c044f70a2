"""From each row's scores to the figures for a data set."""

from collections.abc import Iterable

import torch
from torch import Tensor

from priorwise.errors import DataError

_CALIBRATION_BINS = 15


def summarise(batches: Iterable[dict[str, Tensor]]) -> dict[str, float]:
    collected = list(batches)
    scores = {key: torch.cat([b[key].cpu().double() for b in collected]) for key in collected[0]}
    if not all(map(len, scores.values())):
        raise DataError("Every target is padding, so there is nothing to score. Check the labels.")
    metrics = {}
    if "loss" in scores:
        metrics["loss"] = scores["loss"].mean()
    if "log_prob" in scores:
        metrics["nll"] = -scores["log_prob"].mean()
    if "correct" in scores:
        metrics["accuracy"] = scores["correct"].mean()
        metrics["calibration_error"] = _calibration_error(scores["confidence"], scores["correct"])
    if "error" in scores:
        metrics["rmse"] = scores["error"].square().mean().sqrt()
    if "covered" in scores:
        metrics["coverage"] = scores["covered"].mean()
    return {name: float(value) for name, value in metrics.items()}


def _calibration_error(confidence: Tensor, correct: Tensor) -> Tensor:
    """The mean gap between confidence and accuracy, over equal bins of confidence."""
    bins = ((confidence * _CALIBRATION_BINS).ceil() - 1).clamp(min=0).long()
    return torch.bincount(bins, confidence - correct).abs().sum() / len(confidence)
