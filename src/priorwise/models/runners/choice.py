"""Picks the fastest runner for a model, by trials against the loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from priorwise._util.randomness import HOST_GENERATORS, GeneratorSet
from priorwise._util.runtime import warnings_as_errors
from priorwise.data.batches import Batch
from priorwise.kernels import can_jit
from priorwise.models import fast_cpu
from priorwise.models.fast_cpu import channels_last, prefers_channels_last
from priorwise.models.noise import Noise
from priorwise.models.precision import Precision
from priorwise.models.reach import Reach
from priorwise.models.replica import forward, replicate
from priorwise.models.runners.base import (
    OutputFn,
    Runner,
    ValueAndGrad,
    Weights,
    count_samples,
    select,
)
from priorwise.models.runners.chain import MLP
from priorwise.models.runners.compiled_runner import CompiledRunner
from priorwise.models.runners.dense import DenseRunner, StackedDenseRunner
from priorwise.models.runners.loop import (
    ChannelsLastRunner,
    FastLayersRunner,
    LoopRunner,
    VmapRunner,
)
from priorwise.models.runners.mlp import as_mlp
from priorwise.models.runners.purity import is_unmodified
from priorwise.models.spectral import SpectralNorms

# Work is one sample's weights times the batch's rows.
_LARGEST_BATCHED_WORK = 2**21  # above it, a CPU gains nothing from batching the samples
_CHUNK_WORK = {True: 2**25, False: 2**32}  # bounds the activations held, on a CPU and elsewhere
_LARGEST_COMPILED = 2**18  # weights in a layer; beyond, a library's products are faster
_MOST_COMPILED_ROWS = 2**16  # of a batch, which is copied to padded memory
_LAYOUT_TRIAL_ROWS = 4
# Under vmap a tensor seems to need no gradient, and its hooks are dropped.
_AUTOGRAD_NAMES = {"register_hook", "retain_grad", "requires_grad", "grad_fn"}


def choose_runner(
    model: nn.Module,
    weights: Weights,
    gradients: Weights | None,
    batch: Batch,
    output_fn: OutputFn,
    autocast: torch.dtype | None = None,
    compiled_loss: ValueAndGrad | None = None,
) -> Runner:
    """The fastest runner that gives the loop's `output_fn` on this batch.

    The trials run on copies of the model and of the inputs. They may use torch's generator.
    Given a `compiled_loss`, a small dense network's gradients of that loss are compiled.
    """
    if batch.ragged_rows or not Precision.of(model, autocast).is_plain:
        return LoopRunner(model, weights, gradients, autocast)
    mlp = None if batch.kwargs else as_mlp(model, weights, batch.args)
    spans = _spans_to_batch(model, mlp, weights, batch.rows)
    if mlp is not None:
        runner: Runner | None = None
        if spans:
            stacked = StackedDenseRunner(model, mlp, weights, gradients, spans)
            if _passes(lambda: _stacked_agrees(stacked, model, weights, batch, output_fn)):
                runner = stacked
        runner = runner or DenseRunner(model, mlp, weights, gradients)
        if (
            compiled_loss
            and gradients
            and batch.rows <= _MOST_COMPILED_ROWS
            and _gains_from_compiling(mlp, weights)
        ):
            return CompiledRunner(runner, mlp, weights, gradients, compiled_loss, batch)
        return runner
    if spans and _passes(lambda: _leaves_no_trace(model, select(weights, 0), batch)):
        trial = VmapRunner(model, weights, None, spans[:1])
        if _passes(lambda: _vmap_agrees(trial, batch, output_fn, with_backward=bool(gradients))):
            return VmapRunner(model, weights, gradients, spans)  # the trial may have moved buffers
    if not next(iter(weights.values())).is_cpu:
        return LoopRunner(model, weights, gradients)
    if _suits_channels_last(model, select(weights, 0), batch):
        return ChannelsLastRunner(model, weights, gradients)
    return FastLayersRunner(model, weights, gradients)


def _gains_from_compiling(mlp: MLP, weights: Weights) -> bool:
    is_small = all(
        each.is_cpu and each[0].numel() <= _LARGEST_COMPILED for each in weights.values()
    )
    return is_small and mlp.head is None and fast_cpu.ENABLED and can_jit()


def _spans_to_batch(model: nn.Module, mlp: MLP | None, weights: Weights, rows: int) -> list[slice]:
    """The spans of samples to run together, or none if a loop would be as fast."""
    samples, on_cpu = count_samples(weights), next(iter(weights.values())).is_cpu
    work = rows * sum(tensor[0].numel() for tensor in weights.values())
    # A model that gives its chain itself prepares its inputs once for all the samples.
    most_work = _CHUNK_WORK[True] if mlp is model else _LARGEST_BATCHED_WORK
    fewest_samples = 3 if mlp is None else 2
    if samples < fewest_samples or (on_cpu and work > most_work):
        return []
    size = max(2, _CHUNK_WORK[on_cpu] // work)
    return [slice(start, start + size) for start in range(0, samples, size)]


def _passes(trial: Callable[[], bool]) -> bool:
    """A trial's verdict. An error or a warning fails it, since the loop can do anything."""
    try:
        with warnings_as_errors():  # vmap warns where it falls back to a slow loop
            return trial()
    except Exception:
        return False


def _stacked_agrees(
    runner: StackedDenseRunner,
    model: nn.Module,
    weights: Weights,
    batch: Batch,
    output_fn: OutputFn,
) -> bool:
    result = runner.trial_output(batch, output_fn)
    return _matches_loop(result, LoopRunner(model, weights), batch, output_fn)


def _leaves_no_trace(model: nn.Module, weights: Weights, batch: Batch) -> bool:
    """Whether one run of the model's Python can serve several samples, as it must under vmap.

    It must have no hooks, keep nothing from a pass in either mode, and draw only torch's noise.
    """
    if not all(map(is_unmodified, model.modules())) or SpectralNorms(model, weights):
        return False
    replica, device = replicate(model, weights), next(iter(weights.values())).device
    reach = Reach(replica)
    noise, host = Noise(reach, device), GeneratorSet(HOST_GENERATORS)
    if noise.own or not noise.is_watchable or reach.names & _AUTOGRAD_NAMES:
        return False
    with GeneratorSet.with_torch(HOST_GENERATORS, device).kept():
        for _ in range(2):  # as it is trained, and then as it is validated
            before, state = Reach(replica), host.state()
            forward(replica, batch.map(Tensor.clone), Precision.of(model))
            if not (before.is_same(Reach(replica)) and host.is_at(state)):
                return False
            replica.eval()
    return True


def _vmap_agrees(
    runner: VmapRunner, batch: Batch, output_fn: OutputFn, with_backward: bool
) -> bool:
    results = runner.outputs(batch.map(Tensor.clone), output_fn)
    if with_backward:
        results.sum().backward()
    if runner.replica(0).training:  # only without dropout must the two agree
        runner.replica(0).eval()
        results = runner.outputs(batch.map(Tensor.clone), output_fn)
    return runner.is_batched and _matches_loop(results[0], runner.loop, batch, output_fn)


def _matches_loop(result: Tensor, loop: LoopRunner, batch: Batch, output_fn: OutputFn) -> bool:
    expected = loop.output(0, batch, output_fn)
    tolerance = 1e-3 if expected.is_cpu else 1e-2  # a GPU's convolutions round to TF32
    return torch.allclose(result, expected, rtol=tolerance, atol=tolerance / 10)


def _suits_channels_last(model: nn.Module, weights: Weights, batch: Batch) -> bool:
    """Whether the model would gain from that layout, and does not mind it as `view` would."""
    if not prefers_channels_last(model) or batch.rows < 2:
        return False
    replica, precision = replicate(model, weights), Precision.of(model)

    def output(converted: bool) -> Tensor:
        few = batch.map(lambda tensor: tensor[:_LAYOUT_TRIAL_ROWS].clone())
        return forward(replica, channels_last(few) if converted else few, precision)

    try:
        with torch.random.fork_rng([]):
            output(converted=True).sum().backward()
            replica.eval()
            with torch.no_grad():
                found, expected = output(converted=True), output(converted=False)
                return torch.allclose(found, expected, rtol=1e-3, atol=1e-4)
    except Exception:
        return False
