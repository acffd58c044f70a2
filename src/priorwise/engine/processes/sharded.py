"""The step with its weights sharded by FSDP2.

Each rank holds, draws and moves its own rows of every parameter, so the fused pass needs no
communication. FSDP2 gathers the drawn weights layer by layer, and scatters their gradients.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from priorwise._util.randomness import derive_seed
from priorwise._util.trees import to_device
from priorwise.data.batches import Batch
from priorwise.engine.groups import ParameterGroup, Start
from priorwise.engine.processes.steps import TeamStep
from priorwise.engine.processes.team import Team
from priorwise.engine.snapshot import Snapshot
from priorwise.engine.step import Setup
from priorwise.engine.update.fused import can_fuse
from priorwise.engine.update.group import Variant
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.precision import Precision
from priorwise.models.replica import forward, replicate
from priorwise.models.runners import OutputFn, RowLoss
from priorwise.objective.block import Block, Site


class Shard:
    """One rank's rows of a parameter, as FSDP2 cuts them, padded to one length."""

    def __init__(self, site: Site, team: Team) -> None:
        self._shape, self._team = site.shape or (1,), team
        self._length = math.ceil(self._shape[0] / team.size)
        self.site = dataclasses.replace(site, shape=(self._length, *self._shape[1:]))

    def of(self, value: Any, members: int = 0) -> Any:
        """For a value that broadcasts to the parameter, after this many axes for the members."""
        if not isinstance(value, Tensor):
            return value
        if value.ndim - members == len(self._shape) and value.shape[members] > 1:
            rows = torch.arange(self._length, device=value.device) + self._team.rank * self._length
            value = value.index_select(members, rows.clamp(max=self._shape[0] - 1))
        return value.to(self._team.device)

    def whole(self, own: Tensor) -> Tensor:
        """All ranks' shards, flattened and without the padding."""
        return self._team.stacked(own).flatten()[: math.prod(self._shape)]


class ShardedStep(TeamStep):
    is_replicated = False

    def __init__(self, setup: Setup, team: Team, backend: str | None = None) -> None:
        if len(setup.factors) > 1 or not all(map(can_fuse, setup.parts[0])):
            raise ObjectiveError(
                "distributed='fsdp' needs one posterior, a mean-field family and penalties that "
                "are formulas in single weights. Use 'ddp' or 'members' for this objective."
            )
        self._shards = {s.name: Shard(s, team) for part in setup.parts[0] for s in part.sites}
        self._home = next(iter(setup.weights.values())).device
        self.scoring_seed = team.rank
        super().__init__(
            dataclasses.replace(setup, seed=derive_seed(setup.seed, team.rank)), team, backend
        )

    def _like(self) -> Tensor:
        return super()._like().new_empty(0, device=self.team.device)

    def _variant(self, part: ParameterGroup) -> Variant:
        shards = [self._shards[site.name] for site in part.sites]
        starts = [
            Start(**{n: shard.of(value, int(n == "location")) for n, value in vars(start).items()})
            for shard, start in zip(shards, super()._variant(part).starts, strict=True)
        ]
        forms = tuple(
            dataclasses.replace(form, values={n: shard.of(v) for n, v in form.values.items()})
            for shard, form in zip(shards, part.forms or (), strict=True)
        )
        sites = tuple(shard.site for shard in shards)
        return Variant(dataclasses.replace(part, sites=sites, forms=forms), starts)

    def _members(self) -> "ShardedModel":
        return ShardedModel(self.setup, self._drawn, self._pulls, self.team)

    def prepare(self, batch: Batch) -> None:
        pass

    def _restore_padding(self) -> None:
        pass  # the rows lie on one rank, so the model does it once they are gathered

    def _sums(self, batch: Batch) -> Tensor:
        sums = super()._sums(batch)
        self._average_buffers()
        return self.team.sum(sums)

    def _unsummed(self, batch: Batch, function: Callable[..., Tensor]) -> Tensor:
        return self.members.losses(batch, function)

    def _advance(self) -> None:
        with self._own_randomness(2):
            super()._advance()

    def _replicas(self) -> list[nn.Module]:
        return [self.members.model]

    def replica(self, member: int) -> nn.Module:
        return self.setup.model

    def snapshot(self) -> Snapshot:
        own = super().snapshot()
        pairs = zip(own.blocks, self.setup.parts[0], strict=True)
        return Snapshot([self._whole(*pair) for pair in pairs], to_device(own.buffers, self._home))

    def _whole(self, q: Block, part: ParameterGroup) -> Block:
        def gathered(flat: Tensor) -> Tensor:
            pieces = q.split(flat[0]).items()
            return torch.cat([self._shards[n].whole(own).to(self._home) for n, own in pieces])[None]

        return Block(q.family, part.sites, gathered(q.mu), gathered(q.sigma))


class ShardedModel:
    """What `Members` is to one process: runs the model at each row of the local `weights`."""

    batched = by_hand = False

    def __init__(
        self,
        setup: Setup,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        team: Team,
    ) -> None:
        self._weights, self._gradients, self._team = weights, gradients, team
        self._precision = dataclasses.replace(
            Precision.of(setup.model, setup.autocast), device=team.device.type
        )
        self.model = replicate(setup.model, setup.weights)
        if len({parameter.dtype for parameter in self.model.parameters()}) > 1:
            self.model.float()  # FSDP2 takes one dtype, and autocast is on for such a model
        scalars = {p for p in self.model.parameters() if not p.ndim}  # FSDP2 has no rows to cut
        for scalar in scalars:
            scalar.data = scalar.data.to(team.device, copy=True)
        options: Any = {"mesh": init_device_mesh(team.device.type, (team.size,))}
        for index, unit in enumerate(_units(self.model), 1):
            unit.register_forward_hook(_without_view)
            fully_shard(unit, ignored_params=scalars, **options)
            unit.register_forward_pre_hook(
                functools.partial(self._keep_in_step, index), prepend=True
            )
        # Before torch had this, every rank had to use the same parameters.
        getattr(self.model, "set_reduce_scatter_unused_params", bool)(True)
        own = dict(self.model.named_parameters())
        self._others = {
            name: nn.Parameter(setup.weights[name].to(team.device, copy=True))
            for name in weights.keys() - own.keys()
        }
        self._parameters = {name: (own | self._others)[name] for name in weights}
        self._padding = [
            (name, index, row.to(team.device)) for name, index, row in setup.padding.rows
        ]

    def _keep_in_step(self, block: int, *_: Any) -> None:
        """Ranks in different blocks of one size would gather each other's weights, unnoticed."""
        highest, lowest = self._team.largest(block, -block)
        if highest != -lowest:
            raise ModelError(
                "The ranks ran different blocks of the model, as with experts or dropped layers, "
                "and FSDP2 needs them all in the same one. Run every block on every rank, even on "
                "no rows, or use distributed='ddp'."
            )

    def _load(self, row: int) -> None:
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or a pass without backward would leave its weights in use
        for name, parameter in self._parameters.items():
            drawn = self._weights[name][row]
            for _, index, value in (own for own in self._padding if own[0] == name):
                if 0 <= (local := index - self._team.rank * len(drawn)) < len(drawn):
                    drawn[local] = value
            if hasattr(parameter, "to_local"):
                shard = parameter.to_local()
                shard.copy_(drawn[: len(shard)])
            else:
                whole = self._team.stacked(drawn).flatten()[: parameter.numel()]
                parameter.copy_(whole.view_as(parameter))

    def _collect(self, row: int) -> None:
        team = self._team
        for name, parameter in self._parameters.items():
            own, gradient = self._gradients[name][row], parameter.grad
            if hasattr(parameter, "to_local"):
                if gradient is not None:  # FSDP2 takes the mean over the ranks
                    shard = gradient.to_local()  # type: ignore[attr-defined]
                    own[: len(shard)].add_(shard, alpha=team.size)
            else:
                whole = team.sum(torch.zeros_like(parameter) if gradient is None else gradient)
                shard = whole.flatten()[team.rank * own.numel() :][: own.numel()]
                own.view(-1)[: len(shard)] += shard
            parameter.grad = None

    def _run(self, batch: Batch, finish: Callable[[Batch], OutputFn]) -> Iterator[Tensor]:
        for row in range(len(next(iter(self._weights.values())))):
            with torch.no_grad():
                self._load(row)
            own = batch.map(lambda tensor: tensor.to(self._team.device, copy=True))
            output = forward(self.model, own, self._precision)
            self._keep_in_step(0)
            yield finish(own)(output, dict(self._others))

    def backward(self, batch: Batch, loss: Callable[..., Tensor], slopes: Any) -> Tensor:
        sums = []
        for row, total in enumerate(self._run(batch, lambda own: RowLoss(loss, own))):
            total.backward()
            self._collect(row)
            sums.append(total.detach())
        return torch.stack(sums)

    def losses(self, batch: Batch, loss: Callable[..., Tensor]) -> Tensor:
        return torch.stack([*self._run(batch, lambda own: RowLoss(loss, own, summed=False))])


def _without_view(module: nn.Module, inputs: Any, output: Any) -> Any:
    """An in-place layer after a view would drop the hook that FSDP2 puts on it."""
    return output.clone() if isinstance(output, Tensor) and output._base is not None else output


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
            own = [uses[id(parameter)] for parameter in child.parameters()]
            callable_block = type(child).forward is not nn.Module.forward
            if listed and callable_block and set(own) == {1}:
                yield child
            else:
                yield from blocks(child)

    return [*blocks(model), model]
