"""Scores for rows, from the losses at each draw, and metrics for a data set, from its rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from priorwise.errors import DataError
from priorwise.objective.losses import Loss

_CALIBRATION_BINS = 15
_PLAIN_MEANS = ("brier", "nll_per_token", "set_size", "width", "crps")


def validation_scores(losses: Tensor, loss: Loss) -> Tensor:
    """What validation minimises, for each row, from losses as (..., draw, row).

    For a log-loss it is the predictive NLL, and otherwise the loss that was trained.
    """
    return mixture_loss(losses) if loss.is_log_loss or loss.mixes_draws else losses.mean(-2)


def mixture_loss(losses: Tensor) -> Tensor:
    """The log-loss of the even mixture over draws, -log mean(exp(-loss)), for each row."""
    return math.log(losses.shape[-2]) - (-losses).logsumexp(-2)


def summarise(batches: Iterable[dict[str, Tensor]], full: bool = False) -> dict[str, float]:
    """The metrics of a data set, from `Prediction.scores` of each of its batches."""
    sums: dict[str, Tensor] = defaultdict(
        lambda: torch.zeros((), dtype=torch.float64, device="cpu")
    )
    counts: Counter[str] = Counter()
    ranked = []  # each label's confidence, and whether it is right
    for batch in batches:
        scores = {key: values.cpu().double() for key, values in batch.items()}
        for key, values in scores.items():
            sums[key] += (values.square() if key == "error" else values).sum()
            counts[key] += values.numel()
        if "correct" in scores and full:
            ranked.append(torch.stack([scores["confidence"], scores["correct"]]).float())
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
    if ranked:
        confidence, correct = torch.cat(ranked, 1)
        metrics["aurc"] = risk_coverage(-confidence, 1 - correct)[1].mean()
    if "error" in means:
        metrics["rmse"] = means["error"].sqrt()
    if "covered" in means:
        metrics["coverage"] = means["covered"]
    metrics |= {name: means[name] for name in _PLAIN_MEANS if name in means}
    if "nll_per_token" in means:
        metrics["perplexity"] = means["nll_per_token"].exp()
    return {name: float(value) for name, value in metrics.items()}


def risk_coverage(uncertainty: Tensor, risks: Tensor) -> tuple[Tensor, Tensor]:
    """Each share k / n, and the mean risk of the k most certain. Ties share their risk."""
    uncertainty, order = uncertainty.detach().cpu().sort()
    _, ties, sizes = uncertainty.unique_consecutive(return_inverse=True, return_counts=True)
    shared = torch.bincount(ties, risks.detach().cpu().double()[order]) / sizes
    kept = torch.arange(1, len(uncertainty) + 1, dtype=torch.float64, device="cpu")
    return kept / len(uncertainty), shared[ties].cumsum(0) / kept


def roc_curve(familiar: Tensor, unfamiliar: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of both kinds of row that are flagged, as an uncertainty threshold falls."""
    kinds = [each.detach().cpu().double().sort().values for each in (familiar, unfamiliar)]
    thresholds = torch.cat(kinds).unique().flip(0)
    flagged = [len(each) - torch.searchsorted(each, thresholds) for each in kinds]
    false, true = (torch.cat([each.new_zeros(1), each]).double() / each[-1] for each in flagged)
    return false, true


def _calibration_gaps(confidence: Tensor, correct: Tensor) -> Tensor:
    """The summed gap between confidence and accuracy, in each of equal bins of confidence."""
    bins = (confidence.nan_to_num() * _CALIBRATION_BINS).ceil().clamp(1, _CALIBRATION_BINS) - 1
    return torch.bincount(bins.long(), confidence - correct, _CALIBRATION_BINS)
