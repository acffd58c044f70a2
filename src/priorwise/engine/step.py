"""One training step, for all members and draws: run the model, then move the posterior.

The drawn weights and their gradients live in flat buffers of shape (member, sample, weight), one
pair for each parameter group. The runner reads the first and adds to the second. Each group's
state then consumes the gradients, and writes the next draw.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.devices import can_copy_ahead
from priorwise.data.batches import Batch
from priorwise.data.indexed import IndexedBatches
from priorwise.engine.compiled_steps import CompiledSteps, are_compiled
from priorwise.engine.gradient_terms import GradientTerm, repulsion_terms
from priorwise.engine.graphs import RECORDERS, Replayed
from priorwise.engine.groups import ParameterGroup
from priorwise.engine.initialisation import Initialiser
from priorwise.engine.job import Job
from priorwise.engine.mixture import Mixture
from priorwise.engine.objective import without_prefix
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.update import (
    FusedState,
    GroupBuffers,
    GroupState,
    Layout,
    Rates,
    Variant,
    make_state,
)
from priorwise.kernels import CompilationError
from priorwise.models.replica import copy_gradient_hooks
from priorwise.models.runners import CompiledRunner, RowLoss, Runner, choose_runner
from priorwise.models.settings import Settings
from priorwise.models.state import SavedState, forget_last_draw
from priorwise.objective.block import Block

FEWEST_COMPILED_STEPS = 30_000  # compiling takes seconds, and saves under a millisecond a step
_FEWEST_COMPILED_UPDATES = 5e10  # or this many steps times weights
# A dense pass takes a tenth of a second to compile, once in a process. It saves a step's calls from
# Python, and as much again for each so many multiplications.
_FEWEST_JIT_STEPS, _WORK_OF_A_STEP = 200, 2**23

# Called as a loss is, and gives a flat tensor with the same number of values for each row.
Measure = Callable[..., Tensor]


class Step:
    """Draws weights, runs the model forward and backward, and moves the posterior.

    Its subclasses in `distributed` spread the batch, the members or the weights over processes.
    `backend` forces one of those that `update.make_state` takes.

    Attributes:
        count: the number of steps taken.
        factors: each member's factor, which is read in place at each step.
        states: each parameter group's variational parameters and optimiser.
        weights, gradients: each group's buffers. After a member's draws come the schedule's
            `reference_samples`, which the optimiser neither reads nor writes.
        weights_by_name, gradients_by_name: views of those, as (member and sample, ...).
        gradient_terms: what is added to the loss's gradients. Hooks may append to it.
    """

    can_replay = True  # as a CUDA graph, or as machine code
    is_replicated = True  # whether all processes hold the same state
    scoring_seed = 0

    def __init__(self, job: Job, backend: str | None = None) -> None:
        self.job, self.count = job, 0
        objective, schedule = job.objective, job.schedule
        self.model = job.info.training_copy()
        copy_gradient_hooks(job.run.given, self.model)
        warm_start = job.run.warm_start if job.info.is_warm else None
        self.initialiser = Initialiser(job.info, objective, schedule, job.run.options, warm_start)
        self.factors = self._like().new_tensor(self._local(job.member_factors))
        self._seed = self._local_seed(job.run.seed)
        self._draws = schedule.budget.draws
        self._samples = self._draws + schedule.reference_samples
        self._is_sweep, self._on_cpu, self._far = job.is_sweep, self.factors.is_cpu, 1.0
        self._pools = schedule.langevin is not None and schedule.langevin.pools_second_moments
        self._loss = functools.partial(_with_loss_params, objective.loss)
        self._value_and_grad = objective.loss.value_and_grad
        mixes = objective.loss.mixes_draws
        self._mixture = (
            Mixture(job, self._loss, self._of_all_members, self._local) if mixes else None
        )

        self._rates = self.factors.new_zeros(len(Rates._fields))
        self._rates_on_host = self._rates.cpu()  # the same tensor, on a CPU
        self._rates_to_set = self._rates_on_host.numpy()

        self.states: list[GroupState] = []
        self.weights: list[Tensor] = []
        self.gradients: list[Tensor] = []
        self.weights_by_name: dict[str, Tensor] = {}
        self.gradients_by_name: dict[str, Tensor] = {}
        backend = backend or self._default_backend()
        for variants in zip(*(each.all_groups for each in job.distinct_priors), strict=True):
            self._add_group(variants, backend)
        self._shared_gradients = [s.buffers.gradients for s in self.states if s.group.shared]
        self.gradient_terms: list[GradientTerm] = repulsion_terms(
            objective.groups,
            objective.factor / schedule.budget.loss_scale,
            self.weights_by_name,
            self.gradients_by_name,
            self._of_all_members,
        )
        self._draw_afresh()
        work = job.info.size * schedule.budget.batch_size * len(self.factors) * self._samples
        saved_steps = schedule.budget.steps * (1 + work / _WORK_OF_A_STEP)
        self._compiles = backend == "jit" and saved_steps >= _FEWEST_JIT_STEPS
        self.runner = self._choose_runner()
        self._replayed, self._compiled = self._cuda_graphs(), self._compiled_steps()
        # A graph would freeze the loss's variables as well.
        self._settings = Settings(job.run.given, self._replayed and objective.loss)
        self._before_measuring: list[SavedState] = []

    def __call__(self, batch: Batch) -> Tensor | float:
        """Takes a step, and returns the batch's loss, summed over rows, draws and members.

        In a sweep each member has its own sum. On an accelerator the result is a tensor, valid
        until the next call, so that nothing waits.
        """
        self.count += 1
        if self._settings.has_changed():
            self._follow_settings()
        self._set_rates(self._rates_at(self.count))
        run = self._backward_and_advance
        return self._replayed(run, batch) if self._replayed else run(batch)

    @property
    def is_compiled(self) -> bool:
        """Whether `run_ahead` may take any steps."""
        return self._compiled is not None and not self.gradient_terms

    def run_ahead(self, batches: IndexedBatches, most: float) -> list[Tensor | float]:
        """Takes up to so many steps in machine code, or none if they need Python between them.

        Returns what a call would have returned for each.
        """
        if self._settings.has_changed():
            self._follow_settings()
        compiled = self._compiled
        if not (self.is_compiled and compiled and compiled.runner.suits(batches.rows)):
            return []
        try:
            sums = compiled.take(batches, most, self.count + 1, self._rates_at)
        except CompilationError:
            self._compiled = None
            return []
        self.count += len(sums)
        by_member = sums.reshape(len(sums), -1, self._samples).sum(2, float)
        return [*torch.from_numpy(by_member)] if self._is_sweep else by_member.sum(1).tolist()

    def _rates_at(self, count: int) -> Rates:
        rates = self.job.schedule.rates(count)
        return rates if self._far else rates._replace(far=0.0)

    def _follow_settings(self) -> None:
        """From here on the model's own code runs at every step, since a shortcut would be stale."""
        self.runner, self._replayed, self._compiled = self.runner.without_shortcuts(), None, None
        self._settings.pass_on([self.model, *self.runner.replicas()])

    def after_callbacks(self) -> None:
        """Notices any change to what the model or the loss reads, which a graph would miss."""
        if self._replayed:
            self._replayed.check_state()

    def drop_graphs(self) -> bool:
        """Frees the memory of any CUDA graphs for good, and says whether they were in use."""
        replayed, self._replayed = self._replayed, None
        return replayed is not None

    def _backward_and_advance(self, batch: Batch) -> Tensor | float:
        total = self.backward(batch)
        # Stopping short keeps the weights that caused a divergence for the message about it.
        if not isinstance(total, float) or math.isfinite(total):
            for term in self.gradient_terms:
                term.add()
            for gradients in self._shared_gradients:
                gradients.copy_(self._mean_of_members(gradients))
            self._advance()
        return total

    def backward(self, batch: Batch) -> Tensor | float:
        """Adds the gradients of the batch's loss at the drawn weights, and returns that loss."""
        self._restore_padding()
        sums = self._loss_sums(batch)
        if sums.numel() > 1:  # reference samples do not count
            sums = sums.view(-1, self._samples)[:, : self._draws]
            sums = sums.sum(1) if self._is_sweep else sums.sum()
        if self._is_sweep:
            return sums
        return sums.item() if self._on_cpu else sums.sum()

    def _advance(self) -> None:
        for index, state in enumerate(self.states):
            state.advance(self._key(self.count, index))
            if self._pools:
                state.pool_second_moments(self._mean_of_members)

    def _key(self, count: int, index: int) -> int:
        """That of a state's noise at a step. The kernel hashes it, so keys need only differ."""
        return (self._seed * 0x9E3779B97F4A7C15 + count * len(self.states) + index) % 2**64

    def clear_gradients(self) -> None:
        """Discards what `backward` has added."""
        for gradients in self.gradients:
            gradients.zero_()

    def restart(self, locations: Sequence[Tensor], arrived: bool) -> None:
        """Goes on from these locations of each group. If they have `arrived`, only to settle."""
        for state, location in zip(self.states, locations, strict=True):
            state.place(location)
        self._far = float(not arrived)
        self._draw_afresh()
        for term in self.gradient_terms:
            term.restart()

    def _draw_afresh(self) -> None:
        self._set_rates(Rates())  # with all rates at 0, advancing only draws
        self.clear_gradients()
        self._advance()
        for weights in self.weights if self._samples > self._draws else ():
            weights[:, self._draws :] = weights[:, : self._draws].mean(1, keepdim=True)

    def _set_rates(self, rates: Rates) -> None:
        self._rates_to_set[:] = rates
        if not self._on_cpu:
            ahead = can_copy_ahead(self._rates_on_host, self._rates.device)
            self._rates.copy_(self._rates_on_host, non_blocking=ahead)

    # Setting up.

    def _add_group(self, groups: Sequence[ParameterGroup], backend: str) -> None:
        variants = [*map(self._variant, groups)]
        layout, draws = Layout(variants[0][0].sites), self._draws
        shape = len(self.factors), self._samples, layout.size
        weights, gradients = self.factors.new_zeros(shape), self.factors.new_zeros(shape)
        rates = dict(zip(Rates._fields, self._rates, strict=True))
        antithetic = self.job.schedule.budget.antithetic
        buffers = GroupBuffers(
            layout, weights[:, :draws], gradients[:, :draws], self.factors, rates, antithetic
        )
        self.states.append(make_state(variants, buffers, backend))
        self.weights.append(weights)
        self.gradients.append(gradients)
        self.weights_by_name |= layout.views(weights.flatten(0, 1))
        self.gradients_by_name |= layout.views(gradients.flatten(0, 1))

    def _default_backend(self) -> str:
        if self._on_cpu:
            return "jit"
        steps = self.job.schedule.budget.steps
        updates = steps * sum(map(Tensor.numel, self.initialiser.weights.values()))
        is_long = steps >= FEWEST_COMPILED_STEPS or updates >= _FEWEST_COMPILED_UPDATES
        return "compiled" if self.factors.is_cuda and is_long else "tensors"

    def _cuda_graphs(self) -> Replayed | None:
        device = self.factors.device
        is_fused = all(isinstance(state, FusedState) for state in self.states)
        is_wanted = self.can_replay and self.job.run.options.cuda_graphs
        if self._mixture or not (is_fused and is_wanted and device.type in RECORDERS):
            return None
        return Replayed(RECORDERS[device.type](device), [self.runner, self.job.objective.loss])

    def _compiled_steps(self) -> CompiledSteps | None:
        needs_python = self._mixture or self._pools or self._samples > self._draws
        if needs_python or not (self.can_replay and isinstance(self.runner, CompiledRunner)):
            return None
        if not are_compiled(self.states):
            return None
        return CompiledSteps(self.runner, self.states, self._rates, self._key, not self._is_sweep)

    # Reading the posterior.

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lets the weights be overwritten and `measure` be called, leaving training as it was."""
        if self._settings.has_changed():
            self._follow_settings()
        replicas = self.runner.replicas()
        modes = [(layer, layer.training) for replica in replicas for layer in replica.modules()]
        kept = [weights.clone() for weights in self.weights]
        try:
            for replica in replicas:
                replica.eval()
            if self.runner.runs_user_code:
                forgetful = (forget_last_draw(replica, self.model) for replica in replicas)
                self._before_measuring = [*map(SavedState, forgetful)]
            with torch.no_grad():
                yield
        finally:
            self._before_measuring = []
            for layer, mode in modes:
                layer.training = mode
            for weights, before in zip(self.weights, kept, strict=True):
                weights.copy_(before)

    def measure(self, batch: Batch, measure: Measure) -> Tensor:
        """`measure` of the outputs at the present weights, as (member, draw, value)."""
        try:
            return self._measure(batch, measure)
        except torch.OutOfMemoryError:
            if not self.drop_graphs():
                raise
        return self._measure(batch, measure)  # outside the handler, which holds the first's tensors

    def _measure(self, batch: Batch, measure: Measure) -> Tensor:
        self._restore_padding()
        function = functools.partial(_with_loss_params, measure)
        try:
            values = self.runner.outputs(batch, RowLoss(function, batch, summed=False))
        finally:
            for state in self._before_measuring:  # what a layer caches must not reach the next draw
                state.restore()
        return values.reshape(len(self.factors), self._samples, -1)[:, : self._draws]

    def blocks(self) -> list[Block]:
        """A copy of each group's posterior, with a first axis for this process's members."""
        return [state.block() for state in self.states]

    def snapshot(self) -> Snapshot:
        """A copy of the whole posterior of every member."""
        replicas = self.runner.replicas()[:: self._samples]
        # One with a graph is only a result of the last draw.
        buffers = [
            {n: b.clone() for n, b in each.named_buffers() if b.is_leaf} for each in replicas
        ]
        return Snapshot(self.blocks(), buffers)

    def trained_model(self) -> nn.Module:
        """A copy of the model with whatever attributes training has set on it."""
        return forget_last_draw(self.runner.replica(0), self.model)

    def state(self) -> dict[str, Any]:
        """All that the next step depends on, but for torch's generator. The tensors are live."""
        return {
            "count": self.count,
            "far": self._far,
            "factors": self.factors,
            "weights": self.weights,
            "groups": [state.state() for state in self.states],
            "buffers": [dict(replica.named_buffers()) for replica in self.runner.replicas()],
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `state`."""
        self.count, self._far = saved["count"], saved["far"]
        self.factors.copy_(saved["factors"])
        for weights, values in zip(self.weights, saved["weights"], strict=True):
            weights.copy_(values)
        for state, values in zip(self.states, saved["groups"], strict=True):
            state.restore(values)
        # A runner with one copy may have given way to one with several, or the reverse.
        for replica, buffers in zip(self.runner.replicas(), itertools.cycle(saved["buffers"])):
            for name, buffer in buffers.items():
                owner, _, role = name.rpartition(".")  # a cache may have grown, so no copy_
                setattr(replica.get_submodule(owner), role, buffer.to(self.factors.device))

    # What the distributed steps override.

    def _like(self) -> Tensor:
        return next(iter(self.initialiser.weights.values()))

    def _local(self, by_member: Any) -> Any:
        return by_member

    def _local_seed(self, seed: int) -> int:
        return seed

    def _variant(self, group: ParameterGroup) -> Variant:
        return Variant(group, self.initialiser.starts(group, self._local))

    def _choose_runner(self) -> Runner:
        batch = self.job.info.batch
        return choose_runner(
            self.model,
            self.weights_by_name,
            self.gradients_by_name,
            batch,
            RowLoss(self._loss, batch, summed=False),
            self.job.run.options.autocast,
            self._value_and_grad if self._compiles else None,
        )

    def _restore_padding(self) -> None:
        self.job.info.padding.restore(self.weights_by_name)

    def _loss_sums(self, batch: Batch) -> Tensor:
        if self._mixture:
            return self._mixture.backward(self.runner, batch)
        return self.runner.backward(batch, self._loss, self._value_and_grad)

    def _mean_of_members(self, values: Tensor) -> Tensor:
        return values.mean(0)

    def _of_all_members(self, values: Tensor) -> Tensor:
        return values

    def of_all_processes(self, measured: Tensor) -> Tensor:
        """Joins what `measure` gave in each process."""
        return measured


def _with_loss_params(
    measure: Measure, output: Any, target: Tensor, loss_params: Mapping[str, Tensor]
) -> Tensor:
    return measure(output, target, **without_prefix(loss_params))
