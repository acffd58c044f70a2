"""The stage of a fit that chooses its units. All later stages see only standardised data."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise._util.devices import as_float64
from priorwise._util.randomness import Generators, forked_rng
from priorwise.data.batches import Batch, as_tensor
from priorwise.engine.checkpoints import CheckpointFile
from priorwise.engine.function_space.choices import function_term
from priorwise.engine.options import Options
from priorwise.engine.run import Run, Standardisation
from priorwise.engine.units.counts import CountUnits, count_units
from priorwise.engine.units.inputs import input_units
from priorwise.engine.units.probe import Probe
from priorwise.engine.units.targets import target_units
from priorwise.errors import PriorwiseError
from priorwise.models.inspection.caches import without_caches
from priorwise.models.inspection.pretrained import detect_pretrained
from priorwise.models.replica import call, replicate, reset_to_eval, trainable
from priorwise.models.statistical import Model
from priorwise.models.units import Affine, Units
from priorwise.objective.families import as_family
from priorwise.objective.losses import Loss, as_loss, default_loss
from priorwise.objective.penalties import Penalty
from priorwise.posterior.units import EarlierPosterior

FINGERPRINT_KEY, COUNTS_KEY = "units of the data", "level of the counts"
_MOST_ROWS, _MOST_NUMBERS, _BATCH_SIZE = 8_192, 2**21, 256  # that are measured
_TRIAL_ROWS, _MUCH_WORK = 4, 2**24  # weights times rows
_CLEAR_GAIN, _LUCKY_GAIN = 0.1, 4.0  # nats a row, or a share of any other loss; and in all
_LARGEST_UNIT_TARGET = 5.0
_LARGEST_FRESH_BIAS = 3.0


def with_units(run: Run, data: Any, checkpoint: CheckpointFile | None = None) -> Run:
    """The run, with the units in which it reads its data, and its loss and start in those units.

    A resumed fit keeps the units of its `checkpoint`, which by default is the run's own.
    """
    options, earlier = run.options, _earlier_posterior(run.options)
    is_fan_in = _is_fan_in(options.penalty)
    unstated = dataclasses.replace(options, penalty=None) if is_fan_in else options
    if earlier is None and not _leaves_weights_open(run.model, unstated):
        return run
    with forked_rng(0, run.like.device):
        sample = _sample(run, data)
        probe = _probe(run, sample)
        try:
            if earlier:
                units, loss = _adopted(probe, earlier, options)
            else:
                units, loss = _measured(probe, options, with_inputs=not is_fan_in)
        except PriorwiseError:  # the inspection says what is wrong with the model or the data
            return run
        has_counts = loss.has_log_link and options.penalty is None and not _is_stated(options)
        if not earlier and _is_stated(options) and all(each.is_usual for each in units.affines):
            return run
        if not (units or has_counts) or (is_fan_in and not _is_large(units.target)):
            return run
        is_trained = not run.warm_start and _beats_a_constant(probe, loss)
        if is_trained and not earlier:
            units = _only_folded(units)
        if run.warm_start and not (earlier or (is_fan_in and run.warm_start.earlier.units.inputs)):
            units = _carried_into(units, run.warm_start.earlier.units)
        resumed = _fingerprint(checkpoint or run.checkpoint)
        units = _as_resumed(_agreed(run, units), resumed)
        counts = _counts(run, probe, units, resumed) if has_counts else None
    if not (units or counts):
        return run
    changes: dict[str, Any] = {}
    warm_start = run.warm_start and dataclasses.replace(run.warm_start, units=units)
    if earlier:
        changes["penalty"] = options.penalty.with_prior(earlier.as_trained)
    if units.target:
        changes["loss"] = loss.rescaled(units.target.scale.squeeze().numpy())
    standardisation = _standardisation(probe, units, loss, options.sample_weight)
    return dataclasses.replace(
        run,
        model=warm_start.model() if warm_start else _started(run.model, units, counts, is_trained),
        warm_start=warm_start,
        options=dataclasses.replace(options, **changes),
        standardisation=dataclasses.replace(standardisation, counts=counts),
    )


def _leaves_weights_open(model: nn.Module, options: Options) -> bool:
    """Whether nothing that the user gave speaks of the weights' values, as a penalty does."""
    is_on_function = (term := function_term(options)) is not None and term.is_alone
    if not (options.penalty is None or is_on_function) or options.start is not None:
        return False
    given = options.family.values() if isinstance(options.family, Mapping) else [options.family]
    families = [as_family(family) for family in given if family is not None]
    if any(any(f.sigma_bounds) or f.marginal.multiplicative for f in families):
        return False
    return not any(isinstance(module, Model) for module in model.modules())


def _is_fan_in(penalty: Any) -> bool:
    """Whether it is a divergence to the fan-in prior, which grows to reach large targets."""
    prior = penalty.named_prior if isinstance(penalty, Penalty) else None
    return prior is not None and prior.depends_on_fan_in


def _is_large(target: Affine | None) -> bool:
    return bool(target and (target.shift.abs() + target.scale > _LARGEST_UNIT_TARGET).any())


def _is_stated(options: Options) -> bool:
    """Whether the fit has no prior, or starts as the user says. Usual data then need no units."""
    has_no_prior = isinstance(options.factor, int | float) and options.factor == 0
    return has_no_prior or options.init_sigma is not None or options.epochs == 0


def _earlier_posterior(options: Options) -> EarlierPosterior | None:
    """The prior, if it is a posterior that had units. Its fit goes on in those."""
    prior = options.penalty.named_prior if isinstance(options.penalty, Penalty) else None
    unstated = dataclasses.replace(options, penalty=None)
    is_open = isinstance(prior, EarlierPosterior) and _leaves_weights_open(nn.Module(), unstated)
    return prior if is_open else None  # type: ignore[return-value]


def _sample(run: Run, data: Any) -> list[Batch]:
    """A bounded part of the user's own values. Reading it leaves every generator as it was."""
    source = run.source(data, lambda batch, dtype: batch)
    if whole := source.in_memory:
        width = sum(tensor[0].numel() for _, tensor in whole.named())
        most = max(_TRIAL_ROWS, min(_MOST_ROWS, _MOST_NUMBERS // max(1, width)))
        rows = (
            torch.randperm(whole.rows, device="cpu")
            if whole.rows > most
            else torch.arange(whole.rows, device="cpu")
        )
        if whole.weight is not None:
            rows = rows[whole.weight.cpu().view(whole.rows, -1).any(1)[rows]]
        return [whole.map(lambda tensor: tensor[rows[:most].to(tensor.device)])]
    sample, rows_read, numbers = [], 0, 0
    with Generators(run.like.device, source.generators).preserved():
        for batch in source.batches(_BATCH_SIZE, shuffle=True):
            sample.append(batch.map(lambda tensor: tensor.to("cpu", copy=True)))
            rows_read += batch.rows
            numbers += sum(tensor.numel() for _, tensor in batch.named())
            if rows_read >= _MOST_ROWS or numbers >= _MOST_NUMBERS:
                break
    if isinstance(source.sampler, torch.utils.data.DistributedSampler):
        return [batch for each in run.processes.gather(sample) for batch in each]
    return sample


def _probe(run: Run, sample: list[Batch]) -> Probe:
    found = detect_pretrained(run.model, run.options.pretrained)
    fresh = {n: p.detach() for n, p in trainable(run.model).items() if n not in found.pretrained}
    batch = _few(run.model, sample[0], 32).cast(run.like.dtype)
    batch = batch.map(lambda tensor: tensor.to(run.like.device))
    return Probe(without_caches(run.model, batch), fresh, sample, batch, run.like.dtype)


def _few(model: nn.Module, batch: Batch, most: int) -> Batch:
    """The first rows of a batch, and fewer for a large model. A sparse batch cannot be cut."""
    if not all(tensor.layout == torch.strided for _, tensor in batch.named()):
        return batch
    size = sum(parameter.numel() for parameter in model.parameters())
    return batch.select(slice(max(_TRIAL_ROWS, min(most, _MUCH_WORK // size))))


def _measured(probe: Probe, options: Options, with_inputs: bool) -> tuple[Units, Loss]:
    """The units that suit this model and these data, and the loss in the user's units."""
    batch, units = probe.batch, Units(positions=_positions(probe.model))
    for name in batch.inputs() if with_inputs else ():
        if found := input_units(probe, name):
            inputs = {**units.inputs, units.key(name): found[0]}
            units = dataclasses.replace(units, inputs=inputs, folds=(*units.folds, *found[1]))
    few = probe.sample[0].select(slice(batch.rows)) if batch.rows < probe.sample[0].rows else None
    few = units.for_training(few or probe.sample[0], probe.dtype)
    probe = dataclasses.replace(probe, batch=few.map(lambda t: t.to(batch.target.device)))
    output = _output(probe.model, probe.batch)
    loss = _loss(probe, options, output)
    if not (loss.can_be_standardised and isinstance(output, Tensor)):
        return units, loss
    passes_inputs_on = any(affine.attached for affine in units.inputs.values())
    if found := target_units(probe, loss, passes_inputs_on):
        folds, has_scales = (*units.folds, *found[1]), not loss.output_in_target_units
        units = dataclasses.replace(units, target=found[0], folds=folds, has_scales=has_scales)
    return units, loss


def _adopted(probe: Probe, earlier: EarlierPosterior, options: Options) -> tuple[Units, Loss]:
    """An earlier fit's units, if this one has the same parameters and the same kind of loss."""
    loss, units = _loss(probe, options, _output(probe.model, probe.batch)), earlier.units
    sites = {site.name: site.shape for q in earlier.as_trained.blocks for site in q.sites}
    is_same = sites == {name: p.shape for name, p in trainable(probe.model).items()}
    has_same_output = loss.can_be_standardised and units.has_scales != loss.output_in_target_units
    return (units if is_same and (has_same_output or not units.target) else Units()), loss


def _positions(model: nn.Module) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):  # as for a traced module
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


@torch.no_grad()
def _output(model: nn.Module, batch: Batch) -> Any:
    return call(reset_to_eval(replicate(model, {})), batch.map(Tensor.clone))


def _loss(probe: Probe, options: Options, output: Any) -> Loss:
    if options.loss is not None:
        return as_loss(options.loss)
    return default_loss(output, probe.sample[0].target)


@torch.no_grad()
def _beats_a_constant(probe: Probe, loss: Loss) -> bool:
    """Whether the model's present weights already predict the data in the user's units."""
    batch = _few(probe.model, probe.sample[0], _BATCH_SIZE).cast(probe.dtype)
    batch = batch.map(lambda tensor: tensor.to(probe.batch.target.device))
    clear = _CLEAR_GAIN + _LUCKY_GAIN / batch.rows
    try:
        output, target = _output(probe.model, batch), batch.target
        if not isinstance(output, Tensor):
            return False
        if loss.is_location_scale:
            locations = output if loss.output_in_target_units else output.chunk(2, -1)[0]
            errors = as_float64(locations.reshape(target.shape) - target).square().mean(0)
            return bool((as_float64(target).var(0, correction=0) / errors).log().mean() > 2 * clear)
        learned = loss.start(output, target)
        loss.check_targets(output, target)
        tried = [output, output.mean(0).expand_as(output), torch.zeros_like(output)]
        if loss.has_log_link:  # far from their level, counts make any chance gain look large
            means = target.to(output).mean(0).flatten().clamp(min=1 / batch.rows)
            levels = functional.pad(means.log(), (0, output[0].numel() - len(means)))
            tried.append(levels.view_as(output[0]).expand_as(output))
        own, *constants = (float(loss(each, target, **learned).mean()) for each in tried)
    except (PriorwiseError, RuntimeError, ValueError):  # such outputs need not be possible
        return False
    return own < min(constants) - clear * (1 if loss.is_log_loss else abs(min(constants)))


def _only_folded(units: Units) -> Units:
    """The units that trained weights can be carried into."""
    inputs = {key: affine for key, affine in units.inputs.items() if not affine.attached}
    target = None if units.target and units.target.attached else units.target
    return dataclasses.replace(units, inputs=inputs, target=target)


def _carried_into(units: Units, before: Units) -> Units:
    """The units for weights that were trained in those `before`. Attached parts cannot change."""
    is_attached = any(affine.attached for affine in before.affines)
    is_same_output = (
        bool(units.target) == bool(before.target) and units.has_scales == before.has_scales
    )
    return before if is_attached and is_same_output else _only_folded(units)


def _agreed(run: Run, units: Units) -> Units:
    """The first rank's units, since a loader may augment each rank's rows differently."""
    return Units.from_state(run.processes.agree_on(units.to_state()))


def _fingerprint(checkpoint: CheckpointFile | None) -> Mapping[str, Any]:
    """That of the job which is resumed. It is empty if there is none."""
    header = checkpoint.header() if checkpoint else None
    return (header and header["fingerprint"]) or {}


def _as_resumed(units: Units, resumed: Mapping[str, Any]) -> Units:
    """The units that a checkpoint was trained in, unless it is plainly of another job."""
    if not resumed:
        return units
    saved = Units.from_state(resumed.get(FINGERPRINT_KEY))

    def shapes(each: Units) -> list:
        return [each.names, [*each.inputs], [affine.scale.shape for affine in each.affines]]

    return saved if not saved or shapes(saved) == shapes(units) else units


def _counts(run: Run, probe: Probe, units: Units, resumed: Mapping[str, Any]) -> CountUnits | None:
    """The counts' units that a checkpoint was trained in, or else the first rank's."""
    if resumed:
        found = resumed.get(COUNTS_KEY)
    else:
        measured = count_units(probe, units)
        found = run.processes.agree_on(measured and [*measured])
    return CountUnits(*found) if found and {*found[:2]} <= probe.weights.keys() else None


def _started(
    model: nn.Module, units: Units, counts: CountUnits | None, is_trained: bool
) -> nn.Module:
    """The model to start from. Fresh weights suit standardised data as they are.

    Trained ones are in the user's units, and so is a last bias that was set near the targets.
    """
    weights = {name: p.detach() for name, p in trainable(model).items()}
    if is_trained:
        return replicate(model, weights | units.unfolded(weights))
    changed = counts.started(weights) if counts else {}
    for fold in units.folds:
        if fold.bias and fold.bias_shift.any():
            bias = weights[fold.bias]
            undone = ((bias.cpu().double() - fold.bias_shift) / fold.bias_scale).to(bias)
            was_set = bias.abs() > undone.abs().clamp(min=_LARGEST_FRESH_BIAS)
            changed |= {fold.bias: undone.where(was_set, bias)} if was_set.any() else {}
    return replicate(model, weights | changed) if changed else model


def _standardisation(probe: Probe, units: Units, loss: Loss, weight: Any) -> Standardisation:
    if not units.target:
        return Standardisation(units)
    rows = sum(batch.rows for batch in probe.sample)
    targets = sum(batch.target.numel() for batch in probe.sample)
    log_scale = float(units.target.scale.log().mean()) * targets / rows
    mean_weight = 1.0 if weight is None else float(as_tensor(weight, None).cpu().double().mean())
    return Standardisation(units, loss, log_scale, mean_weight)
