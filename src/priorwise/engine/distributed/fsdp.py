"""The step with its weights sharded by FSDP2.

Each rank holds, draws and moves its own rows of every parameter, so the fused pass needs no
communication. FSDP2 gathers the drawn weights layer by layer, and scatters their gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from priorwise._util.compat import view_base
from priorwise._util.trees import map_tensors, tensors_in, to_device
from priorwise.data.batches import Batch
from priorwise.engine.distributed.processes import Processes
from priorwise.engine.distributed.steps import DistributedStep
from priorwise.engine.groups import ParameterGroup, Start
from priorwise.engine.job import Job
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Measure, Step
from priorwise.engine.update import Variant, can_fuse
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.precision import Precision
from priorwise.models.reach import Reach, is_a
from priorwise.models.replica import forward, has_gradient_hooks, replicate
from priorwise.models.runners import LossFn, OutputFn, RowLoss, Runner, ValueAndGrad
from priorwise.models.runners.base import Weights, count_samples
from priorwise.objective.block import Block, Site


class Shard:
    """One rank's rows of a parameter, as FSDP2 cuts them, padded to one length."""

    def __init__(self, site: Site, processes: Processes) -> None:
        self._shape, self._processes = site.shape or (1,), processes
        self._length = math.ceil(self._shape[0] / processes.size)
        self.site = dataclasses.replace(site, shape=(self._length, *self._shape[1:]))

    def of(self, value: Any, members: int = 0) -> Any:
        """For a value that broadcasts to the parameter, after this many axes for the members."""
        if not isinstance(value, Tensor):
            return value
        if value.ndim - members == len(self._shape) and value.shape[members] > 1:
            rows = (
                torch.arange(self._length, device=value.device)
                + self._processes.rank * self._length
            )
            value = value.index_select(members, rows.clamp(max=self._shape[0] - 1))
        return value.to(self._processes.device)

    def whole(self, local: Tensor) -> Tensor:
        """All ranks' shards, flattened and without the padding."""
        return self._processes.stacked(local).flatten()[: math.prod(self._shape)]


class ShardedStep(DistributedStep):
    """Every rank holds its rows of each parameter, and sees its rows of each batch."""

    is_replicated = False

    def __init__(self, job: Job) -> None:
        groups, processes = job.objective.all_groups, job.run.processes
        if len(job.member_factors) > 1 or not all(map(can_fuse, groups)):
            raise ObjectiveError(
                "distributed='fsdp' needs one posterior, a mean-field family and penalties that "
                "are formulas in single weights. Use 'ddp' or 'members' for this objective."
            )
        self._shards = {s.name: Shard(s, processes) for group in groups for s in group.sites}
        self._home = next(iter(job.info.weights.values())).device
        self.scoring_seed = processes.rank
        super().__init__(job)
        self._loss_is_at_home = holds_tensors(job.objective.loss)
        if self._loss_is_at_home:
            self._loss = functools.partial(computed_on, self._home, self._loss)

    def _like(self) -> Tensor:
        return super()._like().new_empty(0, device=self.processes.device)

    def _variant(self, group: ParameterGroup) -> Variant:
        shards = [self._shards[site.name] for site in group.sites]
        starts = [
            Start(**{n: shard.of(value, int(n == "location")) for n, value in vars(start).items()})
            for shard, start in zip(shards, self.initialiser.starts(group), strict=True)
        ]
        forms = tuple(
            dataclasses.replace(form, values={n: shard.of(v) for n, v in form.values.items()})
            for shard, form in zip(shards, group.forms or (), strict=True)
        )
        sites = tuple(shard.site for shard in shards)
        return Variant(dataclasses.replace(group, sites=sites, forms=forms), starts)

    def _choose_runner(self) -> Runner:
        return ShardedRunner(self, self.weights_by_name, self.gradients_by_name)

    def _restore_padding(self) -> None:
        pass  # the rows lie on one rank, so the runner does it

    def _loss_sums(self, batch: Batch) -> Tensor:
        sums = super()._loss_sums(self._on_device(batch))
        self._average_buffers()
        return self.processes.sum(sums)

    def measure(self, batch: Batch, measure: Measure) -> Tensor:
        if self._loss_is_at_home:
            measure = functools.partial(computed_on, self._home, measure)
        return super().measure(self._on_device(batch), measure)

    def _on_device(self, batch: Batch) -> Batch:
        return batch.map(lambda tensor: tensor.to(self.processes.device))

    def trained_model(self) -> nn.Module:
        return self.model

    def snapshot(self) -> Snapshot:
        local = super().snapshot()
        blocks = map(self._whole, local.blocks, self.job.objective.all_groups)
        return Snapshot([*blocks], to_device(local.buffers, self._home))

    def _whole(self, q: Block, group: ParameterGroup) -> Block:
        def gathered(flat: Tensor) -> Tensor:
            pieces = q.split(flat[0]).items()
            return torch.cat([self._shards[n].whole(p).to(self._home) for n, p in pieces])[None]

        return Block(q.family, group.sites, gathered(q.mu), gathered(q.sigma))


class ShardedRunner(Runner):
    """Runs one FSDP2 copy of the step's model, at each sample of this rank's `weights` in turn."""

    def __init__(self, step: Step, weights: Weights, gradients: Weights) -> None:
        job, processes, whole = step.job, step.job.run.processes, step.initialiser.weights
        self._weights, self._gradients, self._processes = weights, gradients, processes
        self._hosts = processes.host_group()
        self._precision = dataclasses.replace(
            Precision.of(step.model, job.run.options.autocast), device=processes.device.type
        )
        if any(map(has_gradient_hooks, step.model.parameters())):
            raise ModelError(
                "A parameter has a hook on its gradient, which FSDP2 would not call. Remove the "
                "hook, or use distributed='ddp'."
            )
        self.model = replicate(step.model, whole)
        if len({parameter.dtype for parameter in self.model.parameters()}) > 1:
            self.model.float()  # FSDP2 takes one dtype, and autocast is on for such a model
        scalars = {p for p in self.model.parameters() if not p.ndim}  # FSDP2 has no rows to cut
        for scalar in scalars:
            scalar.data = scalar.data.to(processes.device, copy=True)
        options: Any = {"mesh": init_device_mesh(processes.device.type, (processes.size,))}
        for index, unit in enumerate(_units(self.model), 1):
            unit.register_forward_hook(_without_view)
            fully_shard(unit, ignored_params=scalars, **options)
            unit.register_forward_pre_hook(
                functools.partial(self._keep_in_step, index), prepend=True
            )
        # Before torch had this, every rank had to use the same parameters.
        getattr(self.model, "set_reduce_scatter_unused_params", bool)(True)
        local = dict(self.model.named_parameters())
        self._loss_params = {
            name: nn.Parameter(whole[name].to(processes.device, copy=True))
            for name in weights.keys() - local.keys()
        }
        self._leaves = {name: (local | self._loss_params)[name] for name in weights}
        self._padding = [
            (name, index, row.to(processes.device)) for name, index, row in job.info.padding.rows
        ]

    def _keep_in_step(self, block: int, *_: Any) -> None:
        """Ranks in different blocks of one size would gather each other's weights, unnoticed."""
        highest, lowest = self._processes.largest(block, -block, group=self._hosts)
        if highest != -lowest:
            raise ModelError(
                "The ranks ran different blocks of the model, as with experts or dropped layers, "
                "and FSDP2 needs them all in the same one. Run every block on every rank, even on "
                "no rows, or use distributed='ddp'."
            )

    def _load(self, sample: int) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or a pass without backward would leave its weights in use
        for name, parameter in self._leaves.items():
            drawn = self._weights[name][sample]
            for _, index, value in (row for row in self._padding if row[0] == name):
                if 0 <= (local := index - self._processes.rank * len(drawn)) < len(drawn):
                    drawn[local] = value
            if hasattr(parameter, "to_local"):
                shard = parameter.to_local()
                shard.copy_(drawn[: len(shard)])
            else:
                whole = self._processes.stacked(drawn).flatten()[: parameter.numel()]
                parameter.copy_(whole.view_as(parameter))

    def _collect(self, sample: int) -> None:
        processes = self._processes
        for name, parameter in self._leaves.items():
            local, gradient = self._gradients[name][sample], parameter.grad
            if hasattr(parameter, "to_local"):
                if gradient is not None:  # FSDP2 takes the mean over the ranks
                    shard = gradient.to_local()  # type: ignore[attr-defined]
                    local[: len(shard)].add_(shard, alpha=processes.size)
            else:
                whole = processes.sum(torch.zeros_like(parameter) if gradient is None else gradient)
                shard = whole.flatten()[processes.rank * local.numel() :][: local.numel()]
                local.view(-1)[: len(shard)] += shard
            parameter.grad = None

    def _run(self, batch: Batch, output_fn: OutputFn) -> Iterator[Tensor]:
        for sample in range(count_samples(self._weights)):
            with torch.no_grad():
                self._load(sample)
            output = forward(self.model, batch.map(Tensor.clone), self._precision)
            self._keep_in_step(0)
            yield output_fn(output, dict(self._loss_params))

    def outputs(self, batch: Batch, output_fn: OutputFn) -> Tensor:
        return torch.stack([*self._run(batch, output_fn)])

    def backward(
        self, batch: Batch, loss: LossFn, value_and_grad: ValueAndGrad | None = None
    ) -> Tensor:
        sums = []
        for sample, total in enumerate(self._run(batch, RowLoss(loss, batch))):
            total.backward()
            self._collect(sample)
            sums.append(total.detach())
        return torch.stack(sums)

    def replica(self, sample: int) -> nn.Module:
        return self.model

    def replicas(self) -> list[nn.Module]:
        return [self.model]


def holds_tensors(loss: Any) -> bool:
    """Whether the user's code in a loss reaches tensors, which stay where the trial ran it."""
    reach = Reach(loss)
    return reach.has_user_code and any(is_a(each, Tensor) and each.ndim for each in reach.values)


def computed_on(device: torch.device, loss: Measure, *args: Any, **kwargs: Any) -> Tensor:
    """The loss, computed on another device than its arguments', and brought back."""
    origin = tensors_in(args)[0].device
    args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return loss(*args, **kwargs).to(origin)


def _without_view(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place layer after a view would drop the hook that FSDP2 puts on it."""
    is_view = isinstance(output, Tensor) and view_base(output) is not None
    return output.clone() if is_view else output


def _units(model: nn.Module) -> list[nn.Module]:
    """The blocks of the outermost lists of layers, then the model, which takes the rest.

    A block that shares a parameter with another, or is used twice, is left to the model.
    """
    uses: dict[int, int] = {}
    for _, parameter in model.named_parameters(remove_duplicate=False):
        uses[id(parameter)] = uses.get(id(parameter), 0) + 1

    def blocks(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            listed = isinstance(module, nn.ModuleList | nn.Sequential)
            local = [uses[id(parameter)] for parameter in child.parameters()]
            callable_block = type(child).forward is not nn.Module.forward
            if listed and callable_block and set(local) == {1}:
                yield child
            else:
                yield from blocks(child)

    return [*blocks(model), model]
