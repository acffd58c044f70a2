"""Pruning: removes the weights or neurons that the posterior can least tell from 0."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.checks import number
from priorwise._util.randomness import forked_rng
from priorwise.compression.outside_use import without_unsafe_shrinking
from priorwise.compression.report import Compressed, Reporter
from priorwise.compression.retraining import Retraining
from priorwise.compression.structure import (
    BATCH_NORMS,
    INPUTS,
    WIDTH_ATTRIBUTES,
    Consumer,
    HiddenLayer,
    find_layers,
)
from priorwise.compression.working_copy import ParameterState, WorkingCopy, require_scale
from priorwise.errors import ModelError, ObjectiveError
from priorwise.objective.block import Site
from priorwise.posterior import BasePosterior

CountKept = Callable[[Tensor], int]  # how many to keep in the end, given the first scores

_STAGE_SHARES = (1, 1, 1, 1, 1, 1, 4)  # of the epochs
_SCORE_NAMES = {"snr": "signal-to-noise ratio", "magnitude": "magnitude"}
_PRUNED_SCORE = -1.0  # below any other
_TRIAL_ROWS = 4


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
    """Returns an ordinary model with only the best of the posterior's mean weights, and a report.

    Args:
        keep: the share to keep: of all the weights together, or of each layer's neurons.
        data: training data. With them, it prunes in stages and retrains after each.
        threshold: instead of `keep`, keeps as many as score above this at the start.
        unit: "weights", or "neurons" for dense units and convolution channels.
        by: the score: "snr" for |mean| / sd, or "magnitude" for |mean|.
        names: patterns for the parameters to prune. By default, all weight matrices and kernels.
        validation: data for the report's metrics. No weight is fitted or ranked by them.
        retraining: `epochs` in all, `penalty`, `factor` and `seed`, by default the posterior's;
            and `sample_weight`, `batch_size`, `lr`, `draws`, `pretrained`, `autocast`, `progress`.

    >>> import priorwise as pw
    >>> posterior = pw.fit(nn.Linear(8, 1), (torch.randn(20, 8), torch.randn(20, 1)), epochs=1)
    >>> model, report = prune(posterior, keep=0.25)
    >>> int(model.weight.count_nonzero()), report.kept
    (2, 0.25)
    """
    if unit not in ("weights", "neurons"):
        raise ObjectiveError(f"unit must be 'weights' or 'neurons', not {unit!r}.")
    if by not in tuple(_SCORE_NAMES):
        raise ObjectiveError(f"by must be 'snr' or 'magnitude', not {by!r}.")
    if (keep is None) == (threshold is None):
        raise ObjectiveError("Give either keep, a share such as 0.1, or a threshold on the score.")
    count_kept = keep_above(threshold) if keep is None else keep_share(keep)

    work = WorkingCopy(
        posterior,
        own_weights=retraining.get("penalty") is not None or (by == "magnitude" and keep is None),
    )
    training = Retraining(work, data, retraining)
    if unit == "neurons":
        layers = _hidden_layers(work, names, validation if data is None else data)
        chosen = {layer.weight_name: work.states[layer.weight_name] for layer in layers}
    else:
        chosen = work.choose(names)
    if by == "snr":
        require_scale(chosen.values(), "Use by='magnitude'")
    reporter = Reporter(work, data, validation)
    if unit == "neurons":
        _prune_neurons(work, layers, count_kept, by, training)
    else:
        prune_weights(chosen, count_kept, by, training)
    training.finish()
    return reporter.result(f"Pruned {unit} by {_SCORE_NAMES[by]}", chosen, training.epochs_run)


def keep_share(keep: Any) -> CountKept:
    """The rule that keeps this share of the weights or neurons."""
    share = number("keep", keep)
    if not 0 < share <= 1:
        raise ObjectiveError(f"keep is a share above 0 and at most 1, not {keep!r}. 5% is 0.05.")
    return lambda scores: round(share * len(scores))


def keep_above(threshold: Any) -> CountKept:
    """The rule that keeps as many as score above this."""
    least = number("threshold", threshold, above=0)
    return lambda scores: int((scores > least).sum())


def _schedule(training: Retraining) -> list[tuple[float, int]]:
    """Each stage's progress towards the final count, from 0 to 1, and its epochs."""
    stages = training.stages(_STAGE_SHARES)
    return [((index + 1) / len(stages), epochs) for index, (_, epochs) in enumerate(stages)]


def _count_at(progress: float, start: int, final: int) -> int:
    """How many are left. The decay is geometric, so the last and most useful go slowest."""
    return round(start * (final / start) ** progress)


def _scores(state: ParameterState, by: str) -> Tensor:
    return state.signal_to_noise if by == "snr" else state.mean.abs()


# Single weights


def prune_weights(
    chosen: Mapping[str, ParameterState], count_kept: CountKept, by: str, training: Retraining
) -> None:
    """Prunes single weights in stages. All the chosen parameters compete for one budget."""
    states = list(chosen.values())
    sizes = [state.mean.numel() for state in states]
    first = _weight_scores(states, by)
    final = max(count_kept(first), int(first.isinf().sum()))
    for progress, epochs in _schedule(training):
        best = _weight_scores(states, by).topk(_count_at(progress, len(first), final), sorted=False)
        pruned = torch.ones_like(first, dtype=torch.bool)
        pruned[best.indices] = False
        for state, mask in zip(states, pruned.split(sizes), strict=True):
            state.prune(mask.view_as(state.mean))
        training.run(epochs, chosen)


def _weight_scores(states: list[ParameterState], by: str) -> Tensor:
    """All the weights' scores in one vector. An essential weight's is infinite."""
    parts = []
    for state in states:
        scores = _scores(state, by).masked_fill(state.pruned, _PRUNED_SCORE)
        parts.append(scores.masked_fill(state.essential(scores), torch.inf).flatten())
    return torch.cat(parts)


# Whole neurons: the rows of a dense layer, or the channels of a convolution


def _hidden_layers(
    work: WorkingCopy, names: str | Sequence[str] | None, data: Any
) -> list[HiddenLayer]:
    """The layers to prune. One that the graph does not show to be hidden must be named.

    The `data`, if any, serve to watch what the model does with its layers.
    """
    found = find_layers(work.template)
    found = [layer for layer in found if not work.states[layer.weight_name].site.positive]
    if names is None:
        layers = [layer for layer in found if layer.known_hidden]
    else:
        named = set().union(*work.matches(names))
        layers = [layer for layer in found if layer.weight_name in named]
    if not layers:
        raise ModelError(
            f"No hidden layer was found{'' if names is None else f' under {names!r}'}. Neurons "
            "belong to a trained, untied nn.Linear or nn.Conv layer that does not give the "
            "output. If forward cannot be traced, list those layers in names=[...]; otherwise "
            "use unit='weights'."
        )
    with forked_rng(0, work.like.device):
        batch = None if data is None else next(iter(work.source(data).batches(_TRIAL_ROWS)))
        return without_unsafe_shrinking(work.template, layers, batch)


def _prune_neurons(
    work: WorkingCopy,
    layers: list[HiddenLayer],
    count_kept: CountKept,
    by: str,
    training: Retraining,
) -> None:
    """Prunes neurons in stages. Each layer has a separate budget, of at least one."""
    first = [_neuron_scores(work.states[layer.weight_name], by) for layer in layers]
    counts = [(len(scores), max(1, count_kept(scores))) for scores in first]
    # A layer that cannot shrink keeps its pruned rows, which retraining must hold at 0.
    masked = [layer.weight_name for layer in layers if not layer.consumers]
    for progress, epochs in _schedule(training):
        current = [_neuron_scores(work.states[layer.weight_name], by) for layer in layers]
        for layer, scores, (start, final) in zip(layers, current, counts, strict=True):
            best = scores.topk(_count_at(progress, start, final))
            _remove_neurons(work, layer, kept=best.indices.sort().values)
        training.run(epochs, masked)


def _neuron_scores(state: ParameterState, by: str) -> Tensor:
    """The root mean square of the scores of each neuron's incoming weights."""
    scores = _scores(state, by).flatten(1).square().mean(1).sqrt()
    return scores.masked_fill(state.pruned.flatten(1).all(1), _PRUNED_SCORE)


@torch.no_grad()
def _remove_neurons(work: WorkingCopy, layer: HiddenLayer, kept: Tensor) -> None:
    """Zeroes the incoming weights of all but the `kept` neurons, so that each gives a constant.

    If the layer can shrink, its consumers absorb those constants and the neurons are cut out.
    """
    state = work.states[layer.weight_name]
    width = len(state.mean)
    removed = torch.ones(width, dtype=torch.bool, device=kept.device)
    removed[kept] = False
    state.prune(removed.view(-1, *[1] * (state.mean.ndim - 1)).expand_as(state.mean))
    if _module(work, layer.name).bias is None:
        constants = state.mean.new_zeros(width)
    else:
        constants = work.states[f"{layer.name}.bias"].mean.to(state.mean)
    if layer.norm:  # so that the neuron stays at the centre that the norm gave it
        centres = _module(work, layer.norm).running_mean
        centres.copy_(constants.where(removed, centres))
    for consumer in layer.consumers:
        inputs = _propagate(work, consumer, constants)
        _fold_into_bias(work, consumer, inputs.where(removed, 0.0))
    for name, axis in layer.resized(work.template):
        # After a flatten, a consumer has several columns for each neuron.
        size = work.states[f"{name}.weight"].mean.shape[1] if axis == INPUTS else width
        indices = torch.arange(size, device=kept.device).view(width, -1)
        _narrow_module(work, name, axis, indices[kept].flatten())


def _module(work: WorkingCopy, name: str) -> Any:
    return work.template.get_submodule(name)


def _propagate(work: WorkingCopy, consumer: Consumer, constants: Tensor) -> Tensor:
    """What the consumer receives from neurons with these constant outputs."""
    values = constants.clone()[None]
    for step in consumer.path:
        op: Any = _module(work, step) if isinstance(step, str) else step
        if type(op) in BATCH_NORMS:  # whose forward would insist on spatial axes
            values = (values - op.running_mean) / (op.running_var + op.eps).sqrt()
            if op.affine:
                values = values * op.weight + op.bias
        elif isinstance(op, nn.PReLU):
            values = values.where(values > 0, values * op.weight)
        else:
            values = op(values)
    return values[0].to(constants)


def _fold_into_bias(work: WorkingCopy, consumer: Consumer, constants: Tensor) -> None:
    """Adds the effect of constant inputs to the consumer's bias, or to the norm after it.

    It is exact, but for the border of a convolution that pads with zeros.
    """
    state, module = work.states[f"{consumer.name}.weight"], _module(work, consumer.name)
    shift = state.mean.reshape(len(state.mean), len(constants), -1).sum(2) @ constants
    name = f"{consumer.name}.bias"
    if module.bias is not None:
        bias = work.states[name]
        bias.mean = bias.mean + shift
        bias.initial_mean = bias.initial_mean + shift
        module.bias.data = bias.mean.to(module.bias)
    elif consumer.norm:
        _module(work, consumer.norm).running_mean -= shift
    elif shift.any():
        module.bias = nn.Parameter(shift.to(module.weight))
        site, sigma = Site(name, tuple(shift.shape)), state.sigma.flatten(1).amin(1)
        work.states[name] = ParameterState.uncompressed(site, state.family, shift, sigma)


def _narrow_module(work: WorkingCopy, name: str, axis: int, kept: Tensor) -> None:
    """Keeps only these outputs or inputs of a module: in its parameters, buffers and widths."""
    module = _module(work, name)
    for role, parameter in list(module.named_parameters()):
        if parameter.ndim > axis:
            state = work.states[f"{name}.{role}"]
            state.narrow(axis, kept)
            setattr(module, role, nn.Parameter(state.mean.to(parameter)))
    for role, buffer in list(module.named_buffers()):
        if buffer.ndim > axis:
            setattr(module, role, buffer.index_select(axis, kept))
    for attribute in WIDTH_ATTRIBUTES[axis]:
        if hasattr(module, attribute):
            setattr(module, attribute, len(kept))
