"""A group whose whole update is one kernel: gradients, optimiser step and the next sample."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from priorwise.engine.update.gradients import (
    CONSTANT,
    FEATURE,
    WeightFormulas,
    WeightSample,
    cached_formulas,
    feature_places,
    sample_noise,
)
from priorwise.engine.update.optimiser import (
    ADAM_STATE,
    LANGEVIN_STATE,
    adam_step,
    clamp_log_sigma,
    langevin_step,
    rmsprop_step,
)
from priorwise.engine.update.state import CHECKPOINT_KEYS, GroupBuffers, GroupState, Variant
from priorwise.formulas import Operations, Program
from priorwise.kernels import WIDTH, KernelSpec, can_jit, choose_kernel
from priorwise.objective.block import Block, map_positive
from priorwise.objective.families import Gaussian

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup

_MOST_UNROLLED_DRAWS = 32
_STANDARD_NORMAL = Program(Gaussian().noise_formulas[0])


def can_fuse(group: ParameterGroup) -> bool:
    """Whether both the group's family and its penalty are formulas of one weight."""
    return group.family.is_mean_field and group.forms is not None


class FusedUpdate:
    """The elementwise function of a `FusedState`: from its tensors to their next values."""

    def __init__(
        self, formulas: WeightFormulas, draws: int, antithetic: bool, temperature: float
    ) -> None:
        self._formulas, family = formulas, formulas.family
        self._draws, self._antithetic, self._temperature = draws, antithetic, temperature
        self._noise_variance = family.noise_variance if antithetic else None
        self._noise = Program(*family.noise_formulas)
        self.jittable = (
            self._formulas.jittable and can_jit(self._noise) and draws <= _MOST_UNROLLED_DRAWS
        )

    def __call__(
        self, ops: Operations, uniform: Callable[[], Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        new = self._step(ops, uniform, values)
        return new | self._sample(ops, uniform, new)

    def _step(
        self, ops: Operations, uniform: Callable[[], Any], values: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The parameters and the optimiser's state after one step."""
        formulas = self._formulas
        sigma = ops.exp(values["log_sigma"]) if formulas.has_scale else 0.0
        samples = [
            WeightSample(values[f"weight {k}"], values.get(f"noise {k}", 0.0), values[f"grad {k}"])
            for k in range(self._draws)
        ]
        grad_location, grad_log_sigma = formulas.gradients(
            ops, values, sigma, samples, values["loss_scale"], self._noise_variance
        )
        if self._temperature:
            temperature = values["factor"] * self._temperature
            grad_log_jacobian = 1.0 if formulas.positive else 0.0  # of weight = exp(location)
            grad_location = grad_location - temperature * grad_log_jacobian
            (noise,) = sample_noise(_STANDARD_NORMAL, ops, uniform)
            new = langevin_step(ops, values, grad_location, temperature, noise)
        else:
            new = adam_step(ops, values, grad_location, sigma)
        if formulas.has_scale:
            step, new["log_sigma_second_moment"] = rmsprop_step(ops, values, grad_log_sigma)
            new["log_sigma"] = clamp_log_sigma(ops, values, values["log_sigma"] + step)
        return new

    def _sample(
        self, ops: Operations, uniform: Callable[[], Any], parameters: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Each draw's new weight and noise, and its zeroed gradient."""
        formulas = self._formulas
        sigma = ops.exp(parameters["log_sigma"]) if formulas.has_scale else 0.0
        mu = formulas.mu(ops, parameters["location"])
        new = {}
        for k in range(self._draws):
            side = k % 2 if self._antithetic else 0
            if side == 0:
                antithetic_pair = sample_noise(self._noise, ops, uniform)
            noise = antithetic_pair[side]
            new[f"weight {k}"] = formulas.weight(ops, mu, sigma, noise)
            new[f"grad {k}"] = 0.0
            if formulas.has_scale:
                new[f"noise {k}"] = noise
        return new


# Fits with the same formulas share one function, and so its machine code.
cached_update = functools.lru_cache(maxsize=128)(FusedUpdate)


class FusedState(GroupState):
    """A state whose `tensors` form one flat buffer, which one `kernel` updates in place.

    `backend` is one of `choose_kernel`'s.
    """

    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> None:
        super().__init__(variants, buffers)
        trained, noise = self._trained_tensors(variants), self._noise_tensors()
        self._checkpoint_keys = {name: CHECKPOINT_KEYS[name] for name in trained}
        self._checkpoint_keys |= {name: name for name in noise}
        self.tensors = trained | noise | self._views_of_buffers() | self._constants(variants)
        update = self._update_function()
        kernel_type = choose_kernel(backend, buffers.weights, update.jittable)
        spec = KernelSpec(update, inputs=tuple(self.tensors))
        self.kernel = kernel_type(spec, list(self.tensors.values()))

    @property
    def _grid_shape(self) -> tuple[int, int, int]:
        return len(self.buffers.weights), self.buffers.layout.size // WIDTH, WIDTH

    def _trained_tensors(self, variants: Sequence[Variant]) -> dict[str, Tensor]:
        """The parameters at their starts, and the optimiser's state."""
        layout, members = self.buffers.layout, len(self.buffers.weights)
        location = layout.pack_members([start.location for start in variants[0].starts], members)
        tensors = {"location": location}
        zeros = [*ADAM_STATE, *LANGEVIN_STATE] if self.group.temperature else [*ADAM_STATE]
        if self.group.family.marginal.has_scale:
            starts = [layout.pack([start.log_sigma for start in v.starts]) for v in variants]
            tensors["log_sigma"] = _by_member(starts).expand(self._grid_shape).clone()
            zeros.append("log_sigma_second_moment")
        return tensors | {name: torch.zeros_like(location) for name in zeros}

    def _noise_tensors(self) -> dict[str, Tensor]:
        """The noise of each draw, which the next step's gradients need."""
        weights = self.buffers.weights
        draws = weights.shape[1] if self.group.family.marginal.has_scale else 0
        return {f"noise {k}": weights.new_zeros(self._grid_shape) for k in range(draws)}

    def _views_of_buffers(self) -> dict[str, Tensor]:
        buffers, views = self.buffers, {}
        for k in range(buffers.weights.shape[1]):
            views[f"weight {k}"] = buffers.weights[:, k].view(self._grid_shape)
            views[f"grad {k}"] = buffers.gradients[:, k].view(self._grid_shape)
        views |= {name: rate.view(1, 1, 1) for name, rate in buffers.rates.items()}
        return views | {"factor": buffers.factors.view(-1, 1, 1)}

    def _constants(self, variants: Sequence[Variant]) -> dict[str, Tensor]:
        each = [self._constants_of(variant) for variant in variants]
        return {name: _by_member([constants[name] for constants in each]) for name in each[0]}

    def _constants_of(self, variant: Variant) -> dict[str, Tensor]:
        """The bounds on log(sigma), the learning rates and the penalty's numbers."""
        pack, like = self.buffers.layout.pack, self.buffers.weights
        forms, starts = variant.group.forms or (), variant.starts
        # A unit for each row even if all are alike, so that those of any checkpoint fit.
        units = pack([start.unit for start in starts]).expand(1, self._grid_shape[1], 1)
        constants = {
            "lowest": pack([start.lowest for start in starts]),
            "highest": pack([start.highest for start in starts]),
            "unit": units.clone(),
        }
        for name in forms[0].values:
            by_site = [torch.as_tensor(form.values[name], dtype=like.dtype) for form in forms]
            constants[CONSTANT + name] = pack([value.to(like.device) for value in by_site])
        for name, places in feature_places(forms).items():
            constants[name] = pack(like.new_tensor(places).unbind())
        return constants

    def _update_function(self) -> FusedUpdate:
        group, buffers = self.group, self.buffers
        assert group.forms is not None
        form, features = group.forms[0], sum(name.startswith(FEATURE) for name in self.tensors)
        formulas = cached_formulas(
            group.family, group.sites[0].positive, form.closed, form.remainder, features
        )
        draws = buffers.weights.shape[1]
        return cached_update(formulas, draws, buffers.antithetic, group.temperature)

    def advance(self, key: int) -> None:
        self.kernel(key)

    def place(self, location: Tensor) -> None:
        self.buffers.layout.write(self.tensors["location"].flatten(1), location)
        for name in ADAM_STATE:
            self.tensors[name].zero_()

    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        second_moment = self.tensors["second_moment"]
        second_moment.copy_(mean(second_moment))

    def state(self) -> dict[str, Tensor]:
        # The units follow the starting weights, which a resumed fit lacks.
        changing = {key: self.tensors[name] for name, key in self._checkpoint_keys.items()}
        return changing | {"unit": self.tensors["unit"]}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, key in self._checkpoint_keys.items():
            self.tensors[name].copy_(state[key])
        if (unit := state.get("unit")) is not None:
            self.tensors["unit"].copy_(unit)

    def parameters(self) -> list[Tensor]:
        return [self.tensors[name] for name in ("location", "log_sigma") if name in self.tensors]

    def block(self) -> Block:
        read, sites = self.buffers.layout.read, self.group.sites
        mu = map_positive(torch.exp, read(self.tensors["location"].flatten(1)), sites)
        if "log_sigma" in self.tensors:
            sigma = read(self.tensors["log_sigma"].flatten(1)).exp_()
        else:
            sigma = torch.zeros_like(mu)
        return Block(self.group.family, sites, mu, sigma)


def _by_member(grids: Sequence[Tensor]) -> Tensor:
    """The variants' grids as one. If they are equal, its first axis has length 1."""
    if all(torch.equal(grid, grids[0]) for grid in grids[1:]):
        return grids[0]
    return torch.cat(torch.broadcast_tensors(*grids))
