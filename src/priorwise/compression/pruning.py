"""Removes the weights or neurons that the posterior can least tell from 0."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise.compression.draft import Draft, Weights, require_spread
from priorwise.compression.neurons import hidden_layers, incoming, remove_units, unit_scores
from priorwise.compression.report import Compressed, Reporter
from priorwise.compression.retraining import Retraining
from priorwise.compression.structure import Layer
from priorwise.errors import ObjectiveError
from priorwise.posterior import BasePosterior

_STAGES = (1, 1, 1, 1, 1, 1, 4)  # their shares of the epochs
_SCORES = {"snr": "signal-to-noise ratio", "magnitude": "magnitude"}


@torch.inference_mode(False)
def prune(
    posterior: BasePosterior,
    keep: float | None = None,
    data: Any = None,
    *,
    threshold: float | None = None,
    unit: str = "weights",
    by: str = "snr",
    names: str | Sequence[str] | None = None,
    validation: Any = None,
    **retraining: Any,
) -> Compressed:
    """A plain model with only the best of the posterior's mean weights, and a report.

    Args:
        keep: the share to keep: of all the weights together, or of each layer's neurons.
        data: training data. With them, it prunes in stages and retrains after each.
        threshold: instead of `keep`, keeps as many as now score above this.
        unit: "weights", or "neurons" for dense units and convolution channels.
        by: the score: "snr" for |mean| / sd, or "magnitude" for |mean|.
        names: patterns for the parameters to prune. By default, all weight matrices and kernels.
        validation: data for the report's metrics. No weight is fitted or ranked by them.
        retraining: `epochs` in all, `penalty`, `factor` and `seed`, by default the posterior's;
            and `sample_weight`, `batch_size`, `lr`, `draws`, `pretrained`, `autocast`, `progress`.
    """
    if unit not in ("weights", "neurons"):
        raise ObjectiveError(f"unit must be 'weights' or 'neurons', not {unit!r}.")
    if by not in tuple(_SCORES):
        raise ObjectiveError(f"by must be 'snr' or 'magnitude', not {by!r}.")
    if (keep is None) == (threshold is None):
        raise ObjectiveError("Give either keep, a share such as 0.1, or a threshold on the score.")
    keep = None if keep is None else share(keep)
    least = 0.0 if threshold is None else number("threshold", threshold, above=0)

    def wanted(scores: Tensor) -> int:
        return round(keep * len(scores)) if keep else int((scores > least).sum())

    draft = Draft(posterior)
    training = Retraining(draft, data, retraining)
    examples = validation if data is None else data
    layers = hidden_layers(draft, names, examples) if unit == "neurons" else []
    chosen = {f"{own.name}.weight": incoming(draft, own) for own in layers} or draft.choose(names)
    if by == "snr":
        require_spread(chosen.values(), "Use by='magnitude'")
    reporter = Reporter(draft, data, validation)
    if layers:
        _prune_neurons(draft, layers, wanted, by, training)
    else:
        prune_weights(chosen, wanted, by, training)
    training.finish()
    return reporter.result(f"Pruned {unit} by {_SCORES[by]}", chosen, training.spent)


def share(keep: Any) -> float:
    value = number("keep", keep)
    if not 0 < value <= 1:
        raise ObjectiveError(f"keep is a share above 0 and at most 1, not {keep!r}. 5% is 0.05.")
    return value


def prune_weights(
    chosen: Mapping[str, Weights], wanted: Callable[[Tensor], int], by: str, training: Retraining
) -> None:
    """The layers compete for one budget, which `wanted` sets from their first scores."""
    sizes = [own.mean.numel() for own in chosen.values()]

    def scores() -> Tensor:
        return torch.cat([_weight_scores(own, by).flatten() for own in chosen.values()])

    first = scores()
    final = max(wanted(first), int(first.isinf().sum()))
    for progress, epochs in _schedule(training):
        gone = torch.ones_like(first, dtype=torch.bool)
        gone[scores().topk(_on_the_way(len(first), final, progress), sorted=False).indices] = False
        for own, which in zip(chosen.values(), gone.split(sizes), strict=True):
            own.remove(which.view_as(own.mean))
        training.run(epochs, chosen)


def _weight_scores(weights: Weights, by: str) -> Tensor:
    scores = weights.signal_to_noise if by == "snr" else weights.mean.abs()
    scores = scores.masked_fill(weights.removed, -1.0)
    return scores.masked_fill(weights.vital(scores), torch.inf)


def _prune_neurons(
    draft: Draft,
    layers: list[Layer],
    wanted: Callable[[Tensor], int],
    by: str,
    training: Retraining,
) -> None:
    first = [unit_scores(draft, layer, by) for layer in layers]
    counts = [(len(scores), max(1, wanted(scores))) for scores in first]
    for progress, epochs in _schedule(training):
        ranked = [unit_scores(draft, layer, by) for layer in layers]
        for layer, scores, (start, final) in zip(layers, ranked, counts, strict=True):
            best = scores.topk(_on_the_way(start, final, progress))
            remove_units(draft, layer, best.indices.sort().values)
        training.run(epochs, [f"{layer.name}.weight" for layer in layers if not layer.readers])


def _schedule(training: Retraining) -> list[tuple[float, int]]:
    """How far each stage prunes, from 0 to 1, and its epochs."""
    stages = training.stages(_STAGES)
    return [((index + 1) / len(stages), epochs) for index, (_, epochs) in enumerate(stages)]


def _on_the_way(start: int, final: int, progress: float) -> int:
    """Each stage takes the same share of what is left, so the last and dearest go slowest."""
    return round(start * (final / start) ** progress)
