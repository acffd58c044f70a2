"""The posterior of each parameter group, as tensors that any optimiser can move.

A group is always built from plain state: that of `new_group` at first, and of `to_state` later.
"""

import dataclasses
import functools
import itertools
import math
import statistics
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import sympy
import torch
from torch import Tensor, nn

from priorwise._util.devices import widest_dtype
from priorwise.calculus import MU, SIGMA
from priorwise.engine.groups import ParameterGroup, Start
from priorwise.engine.update.autograd import MOST_HALVINGS, NARROWING, scalar_value
from priorwise.engine.update.gradients import (
    CONSTANT,
    cached_formulas,
    feature_places,
    penalty_constants,
)
from priorwise.engine.update.optimiser import clamp_log_sigma
from priorwise.errors import ObjectiveError
from priorwise.formulas import Program, TensorOperations, evaluate
from priorwise.kernels import can_jit, seeded_generator
from priorwise.models.precision import at_least_float32, no_autocast
from priorwise.objective.block import Block, Site, map_positive
from priorwise.objective.penalties import Form, Penalty
from priorwise.training.variational import shards
from priorwise.training.variational.buckets import Bucket, cached_functions, split_into_buckets
from priorwise.training.variational.parameters import OFFSET, VariationalParameter, log_sigma
from priorwise.training.variational.substitution import SampleNode

Tensors = Mapping[str, Tensor]
Settings = dict[str, Tensor | float]


def new_key() -> int:
    """A key for noise, from torch's global generator, which a checkpoint rewinds to recompute."""
    return int(torch.randint(2**62, (), device="cpu"))


class Source(Protocol):
    """Parameters whose weights are sampled together."""

    variables: list[VariationalParameter]

    def sample(self, key: int, factor: float | None) -> Sequence[Tensor]:
        """Their weights for `key`, and then `factor` times their penalty if it comes free."""


class Group(nn.Module, ABC):
    """The posterior of the parameters that share a family and a penalty.

    A parameter's *settings* are its starting log(sigma), its gain and bounds, and the prior's
    constants. One that varies by weight is a frozen tensor, attached to the parameter.

    Attributes:
        variables: the parameters.
        table: the settings that are single numbers, by parameter and by name in `columns`.
        learned: the names of each parameter's tensors that the optimiser moves.
        penalty: None if the penalty is a formula, which the kernels compute from the settings.
        passes: counts backward passes. A fused optimiser changes the parameters without leaving a
            mark on them, but it follows such a pass.
    """

    table: Tensor
    is_divisible: ClassVar[bool]  # whether some parameters can be sampled without the rest

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__()
        self.variables = [VariationalParameter(**fields) for fields in state["variables"]]
        self.family, self.sites = state["family"], tuple(v.site for v in self.variables)
        self.penalty: Penalty | None = state["penalty"]
        self.columns: tuple[str, ...] = state["columns"]
        self.learned: tuple[str, ...] = state["learned"]
        self._is_bounded: bool = state["bounded"]
        self._last_finite: list[Tensor] = state["last_finite"]
        self.passes = types.SimpleNamespace(backward=0)  # a module's attributes are slow to set
        self.register_buffer("table", state["table"])

    def to_state(self) -> dict[str, Any]:
        """What `group_from_state` needs. Tensors and layers are the live ones."""
        return {
            "variables": [dict(vars(variable)) for variable in self.variables],
            "family": self.family,
            "penalty": self.penalty,
            "columns": self.columns,
            "learned": self.learned,
            "bounded": self._is_bounded,
            "last_finite": self._last_finite,
            "table": self.table,
        }

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The table follows to any device, in the widest dtype that is to be had there."""
        table, self._last_finite = self.table, []
        self.table = table.float()  # which every device has
        super()._apply(fn, recurse)
        if not table.is_meta:
            self.table = table.to("cpu").to(widest_dtype(self.table)).to(self.table.device)
        return self

    @abstractmethod
    def sources(self, variables: Sequence[VariationalParameter]) -> Iterable[Source]:
        """What samples these parameters."""

    def mean(self, variable: VariationalParameter) -> Tensor:
        location = shards.whole(variable.tensors()["location"])
        if not variable.site.positive:
            return location
        q = self._marginals([variable], [variable.tensors()])
        return q.family.at(variable.site).mean(q).view_as(location).to(location.dtype)

    def gain(self, variable: VariationalParameter) -> float:
        """The change in log(sigma) for each unit of the parameter's offset."""
        return float(self.table[variable.row, self.columns.index("gain")])

    def _values(self, variable: VariationalParameter, tensors: Tensors) -> dict[str, Tensor]:
        """These tensors of a parameter, in 32 bits or more, with its other settings."""
        wide = {name: at_least_float32(tensor) for name, tensor in tensors.items()}
        row = self.table[variable.row].to(wide["location"], copy=True)
        return dict(zip(self.columns, row, strict=True)) | wide

    def _sigma(self, values: Tensors) -> Tensor:
        location = values["location"]
        if not self.family.marginal.has_scale:
            return torch.zeros_like(location)
        free = log_sigma(values)
        clamped = clamp_log_sigma(TensorOperations(free.dtype, free.device), values, free.detach())
        # As in the kernels, a scale at its bound still has a gradient, which can bring it back.
        return (clamped + (free - free.detach())).exp().expand_as(location)

    def _marginals(
        self, variables: Sequence[VariationalParameter], tensors: Sequence[Tensors]
    ) -> Block:
        pairs = zip(variables, tensors, strict=True)
        each = [self._values(variable, _mapped(shards.whole, local)) for variable, local in pairs]
        sites = tuple(variable.site for variable in variables)
        location = torch.cat([values["location"].flatten() for values in each])
        sigma = torch.cat([self._sigma(values).flatten() for values in each])
        return Block(self.family, sites, map_positive(torch.exp, location, sites), sigma)

    def block(self) -> Block:
        """The whole posterior, differentiable in the parameters."""
        return self._marginals(self.variables, [variable.tensors() for variable in self.variables])

    def penalty_value(self) -> Tensor:
        """The penalty, without the factor."""
        assert self.penalty is not None
        with no_autocast(self.table.device):
            q = self.block()
            if q.mu.requires_grad:  # norm(mu) has the gradient 0/0 at 0, where biases often start
                zero = q.mu == 0
                q.mu.register_hook(lambda grad: grad.masked_fill(zero & ~grad.isfinite(), 0.0))
            return self.penalty.value(q)

    def project(self) -> None:
        """Brings back what the optimiser took past a bound, or to an infinite penalty."""
        for variable in self.variables if self._is_bounded else ():
            tensors = {name: shards.local(t).data for name, t in variable.tensors().items()}
            values, offset = self._values(variable, tensors), tensors[OFFSET]
            lowest, highest = (values[end] - values["start"] for end in ("lowest", "highest"))
            gain = values["gain"]
            offset.clamp_((lowest / gain).to(offset), (highest / gain).to(offset))
        if self.penalty is not None and self.penalty.has_barrier:
            self.backtrack(self.penalty)

    @torch.no_grad()
    def backtrack(self, penalty: Penalty) -> None:
        """Halves the way from the last finite state, or at first from narrower scales, until
        the penalty is finite."""
        learned = list(itertools.product(self.variables, self.learned))
        tensors = [*(variable.tensors()[name] for variable, name in learned), *self.parameters()]
        present = [shards.local(tensor).data for tensor in tensors]
        safe = self._last_finite
        if [t.shape for t in safe] != [t.shape for t in present]:
            safe = [tensor.clone() for tensor in present]
            for (variable, name), tensor in zip(learned, safe, strict=False):
                if name == OFFSET:
                    tensor -= NARROWING / self.gain(variable)
        for _ in range(MOST_HALVINGS):
            if (value := scalar_value(penalty, self.block())).isfinite():
                self._last_finite = [tensor.clone() for tensor in present]
                return
            for tensor, target in zip(present, safe, strict=True):
                tensor.lerp_(target, 0.5)
        raise ObjectiveError(
            f"{penalty!r} is {float(value)} at the weights of {self.sites[0].name!r}, with "
            f"{self.family!r}. Choose a prior that covers the family's draws, or another family."
        )


class MeanFieldGroup(Group):
    """A group whose weights are sampled one by one from the family's formulas, in buckets."""

    is_divisible = True

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self._closed, self._remainder = state["closed"], state["remainder"]
        self._features = state["features"]

    def to_state(self) -> dict[str, Any]:
        formulas = {"closed": self._closed, "remainder": self._remainder}
        return super().to_state() | formulas | {"features": self._features}

    def sources(
        self,
        variables: Sequence[VariationalParameter],
        take: Callable[[Tensor], Tensor] = shards.whole,
    ) -> Iterator[Bucket]:
        """`take` gives the part of each tensor that the kernels work on."""
        formulas = cached_formulas(
            self.family, self.sites[0].positive, self._closed, self._remainder, self._features
        )
        members = {variable: _mapped(take, variable.tensors()) for variable in variables}
        return split_into_buckets(self, cached_functions(formulas), members)

    def penalty_value(self) -> Tensor:
        if self.penalty is not None:
            return super().penalty_value()
        like = self.variables[0].tensors()["location"]
        buckets = self.sources(self.variables, shards.local)
        if torch.is_grad_enabled():
            key = 0 if self._remainder == 0 else shards.agreed(new_key(), like)
            terms = [bucket.sample(key, 1.0)[-1] for bucket in buckets]
        else:
            terms = [self._exact(*member) for b in buckets for member in b.members.items()]
        return shards.summed(functools.reduce(torch.add, terms), like)

    def _exact(self, variable: VariationalParameter, tensors: Tensors) -> Tensor:
        """One parameter's penalty, with quadrature in place of the Monte Carlo term."""
        values = self._values(variable, tensors)
        mu = values["location"].exp() if variable.site.positive else values["location"]
        form = Form(self._closed, self._remainder, penalty_constants(values))
        return form(mu, self._sigma(values), self.family).sum() if mu.numel() else mu.sum()


class JointGroup(Group):
    """A group of any other family, such as a correlated one, whose own code samples it.

    The family's extra parameters, such as a covariance factor, are their `starts` after the
    optimiser's `moves`.
    """

    is_divisible = False

    def __init__(self, state: Mapping[str, Any]) -> None:
        super().__init__(state)
        self.starts, self.moves = nn.Module(), nn.ParameterDict()
        for name, start in state["starts"].items():
            self.starts.register_buffer(name, start)
            self.moves[name] = state["moves"][name]

    def to_state(self) -> dict[str, Any]:
        starts = dict(self.starts.named_buffers(remove_duplicate=False))
        return super().to_state() | {"starts": starts, "moves": dict(self.moves)}

    @torch.no_grad()
    def start_extras(self) -> None:
        """Registers the family's extra parameters, at their starting values."""
        dtype = at_least_float32(self.variables[0].tensors()["location"]).dtype
        for name, start in self.family.start_extras(super().block().mu).items():
            self.starts.register_buffer(name, start.to(dtype))
            self.moves[name] = nn.Parameter(torch.zeros_like(start, dtype=dtype))

    def _block(self, tensors: Sequence[Tensors], moves: Tensors) -> Block:
        q = self._marginals(self.variables, tensors)
        starts = {name: at_least_float32(start) for name, start in self.starts.named_buffers()}
        moves = {name: at_least_float32(shards.whole(move)) for name, move in moves.items()}
        q = dataclasses.replace(q, extras=starts)
        return self.family.moved(q, torch.zeros_like(q.sigma), moves)

    def block(self) -> Block:
        return self._block([variable.tensors() for variable in self.variables], dict(self.moves))

    def sources(self, variables: Sequence[VariationalParameter]) -> Iterable[Source]:
        return [self]

    def sample(self, key: int, factor: float | None) -> Sequence[Tensor]:
        tensors = [_mapped(shards.whole, variable.tensors()) for variable in self.variables]
        moves = _mapped(shards.whole, dict(self.moves))
        forward = functools.partial(self._weights, tensors, moves, key)
        backward = functools.partial(self._gradients, tensors, moves, key)
        return SampleNode.apply(forward, backward, *self._learned_among(tensors, moves))

    def _learned_among(self, tensors: Sequence[Tensors], moves: Tensors) -> list[Tensor]:
        return [*(each[name] for each in tensors for name in self.learned), *moves.values()]

    def _weights(self, tensors: Sequence[Tensors], moves: Tensors, key: int) -> list[Tensor]:
        with no_autocast(self.table.device):
            q = self._block(tensors, moves)
            generator = seeded_generator(key, self.variables[0].stream, q.mu.device)
            sampled = q.split(self.family.draw(q, self.family.noise(q, 1, generator, False))[0])
        weights = []
        for variable, each in zip(self.variables, tensors, strict=True):
            weights.append(sampled[variable.site.name].to(each["location"].dtype, copy=True))
            for row in variable.padding_rows:
                weights[-1][row] = each["location"][row]
        return weights

    def _gradients(
        self, tensors: Sequence[Tensors], moves: Tensors, key: int, grads: list[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """Samples the same weights again, and lets autograd take their `grads` back."""
        tensors, moves = [_mapped(_stand_in, each) for each in tensors], _mapped(_stand_in, moves)
        with torch.enable_grad():
            pairs = zip(self._weights(tensors, moves, key), grads, strict=True)
            terms = [(weight * grad).sum() for weight, grad in pairs if grad is not None]
        leaves = self._learned_among(tensors, moves)
        if not terms:
            return [None] * len(leaves)
        is_recorded = torch.is_grad_enabled()
        return torch.autograd.grad(terms, leaves, allow_unused=True, create_graph=is_recorded)


def group_from_state(state: Mapping[str, Any]) -> Group:
    """The inverse of `Group.to_state`."""
    return MeanFieldGroup(state) if state["family"].is_mean_field else JointGroup(state)


@torch.no_grad()
def new_group(
    planned: ParameterGroup,
    starts: Sequence[Start],
    gains: Mapping[str, float],
    variables: Sequence[VariationalParameter],
) -> Group:
    """The group at its `starts`. This attaches its tensors to the `variables`."""
    settings: list[Settings] = [
        {"start": s.log_sigma, "gain": gains[site.name], "lowest": s.lowest, "highest": s.highest}
        for site, s in zip(planned.sites, starts, strict=True)
    ]
    group: Group
    if planned.family.is_mean_field:
        forms = planned.forms or [Form(sympy.S.Zero)] * len(planned.sites)
        features = feature_places(forms)
        for row, form in enumerate(forms):
            settings[row] |= {CONSTANT + name: value for name, value in form.values.items()}
            settings[row] |= {name: places[row] for name, places in features.items()}
        formulas = {
            "closed": _jittable_closed_form(forms, planned.sites),
            "remainder": forms[0].remainder,
            "features": len(features),
            # A formula is all in the settings, which follow `to` and `state_dict`.
            "penalty": None if planned.forms else planned.penalty,
        }
        group = MeanFieldGroup(_initial_state(planned, settings, variables) | formulas)
    else:
        group = JointGroup(_initial_state(planned, settings, variables) | {"starts": {}})
        group.start_extras()
    if group.penalty is not None:
        group.backtrack(group.penalty)
    return group


def _initial_state(
    planned: ParameterGroup, settings: Sequence[Settings], variables: Sequence[VariationalParameter]
) -> dict[str, Any]:
    """The state that every kind of group has."""
    low, high = planned.family.sigma_bounds
    learns_scale = planned.family.marginal.has_scale and not (low and low == high)
    is_limited = any(form.sigma_limit != math.inf for form in planned.forms or ())
    table, fields = [], []
    for row, (variable, values) in enumerate(zip(variables, settings, strict=True)):
        like = at_least_float32(variable.tensors()["location"].detach())
        numbers, tensors = _split_settings(values, like, learns_scale)
        table.append(numbers)
        fields.append(vars(variable.attach(row, tensors)))
    return {
        "variables": fields,
        "family": planned.family,
        "penalty": planned.penalty,
        "columns": tuple(settings[0]),
        "learned": ("location", OFFSET) if learns_scale else ("location",),
        "bounded": learns_scale and bool(low or high or is_limited),
        "last_finite": [],
        "table": like.new_tensor(table, dtype=widest_dtype(like)),
    }


def _split_settings(
    settings: Settings, like: Tensor, learns_scale: bool
) -> tuple[list[float], dict[str, nn.Parameter]]:
    """A parameter's row of the table, and the tensors to attach to it."""
    # Scales that start unequal do so through their offsets, which saves a tensor.
    starts = torch.as_tensor(settings["start"])
    settings = settings | {"start": starts.median()}
    tensors = {}
    if learns_scale:
        offset = (starts - settings["start"]) / settings["gain"]
        tensors[OFFSET] = nn.Parameter(torch.empty_like(like).copy_(offset))
    for name, value in settings.items():
        if isinstance(value, Tensor) and value.numel() > 1:
            per_weight = torch.empty_like(like).copy_(value.detach())
            tensors[name] = nn.Parameter(per_weight, requires_grad=False)
    return [0.0 if name in tensors else float(value) for name, value in settings.items()], tensors


def _jittable_closed_form(forms: Sequence[Form], sites: Sequence[Site]) -> sympy.Expr:
    """The penalty's closed form. A normaliser that the JIT cannot compute, such as Student's,
    becomes its mean over the weights, which leaves the sum as it is."""
    constant, rest = forms[0].closed.as_independent(MU, SIGMA, as_Add=True)
    if can_jit(Program(constant)):
        return forms[0].closed
    like = torch.zeros((), dtype=torch.float64, device="cpu")
    means = [float(evaluate(constant, form.values, like).mean()) for form in forms]
    return rest + statistics.fmean(means, [site.size for site in sites])


def _mapped(function: Callable[[Tensor], Tensor], tensors: Tensors) -> dict[str, Tensor]:
    return {name: function(tensor) for name, tensor in tensors.items()}


def _stand_in(parameter: Tensor) -> Tensor:
    """Keeps the parameter's hooks, DDP's among them, out of an inner backward pass."""
    if torch.is_grad_enabled() and parameter.requires_grad:
        return parameter.view_as(parameter)
    return parameter.detach().requires_grad_()
