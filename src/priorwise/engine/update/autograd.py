"""A group that is trained by plain autograd, one member at a time.

This serves any family and any penalty, and is the reference that the fused update must match.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from priorwise._util.trees import to_device
from priorwise.engine.update.optimiser import (
    ADAM_STATE,
    LANGEVIN_STATE,
    adam_step,
    clamp_log_sigma,
    extra_step,
    langevin_step,
    rmsprop_step,
)
from priorwise.engine.update.state import CHECKPOINT_KEYS, GroupBuffers, GroupState, Variant
from priorwise.errors import ObjectiveError
from priorwise.formulas import TensorOperations
from priorwise.objective.block import Block, map_positive, per_weight
from priorwise.objective.penalties import Penalty

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup

NARROWING = 4.0  # how far log(sigma) may fall back from a start where the penalty is infinite
MOST_HALVINGS = 30
_NAMES_BY_KEY = {key: name for name, key in CHECKPOINT_KEYS.items()}


def scalar_value(penalty: Penalty, q: Block) -> Tensor:
    """The penalty's value, which a user's penalty may have forgotten to sum."""
    value = penalty.value(q)
    if value.numel() > 1:
        raise ObjectiveError(
            f"The value of {penalty!r} has shape {tuple(value.shape)}. Return its sum."
        )
    return value


class AutogradState(GroupState):
    """A state that is a list of `members`, each with its parameters in unpadded tensors.

    It runs no kernel, so it ignores `backend`.
    """

    def __init__(self, variants: Sequence[Variant], buffers: GroupBuffers, backend: str) -> None:
        super().__init__(variants, buffers)
        settings = [_per_weight_settings(variant, buffers.weights) for variant in variants]
        locations = [start.location for start in variants[0].starts]
        joined = torch.cat([location.reshape(len(location), -1) for location in locations], 1)
        self.members = []
        for index, location in enumerate(joined.expand(len(buffers.factors), -1)):
            which = index % len(variants)
            start = settings[which] | {"location": location}
            self.members.append(self._member(variants[which].group, start, index))

    def _member(
        self, group: ParameterGroup, start: dict[str, Tensor], index: int
    ) -> AutogradMember:
        return AutogradMember(group, start, self.buffers, index)

    def advance(self, key: int) -> None:
        for member in self.members:
            member.advance()
        self.buffers.gradients.zero_()

    def place(self, location: Tensor) -> None:
        for member in self.members:
            member.place(location)

    def pool_second_moments(self, mean: Callable[[Tensor], Tensor]) -> None:
        pooled = mean(torch.stack([member.tensors["second_moment"] for member in self.members]))
        for member in self.members:
            member.tensors["second_moment"] = pooled

    def state(self) -> list[dict[str, Any]]:
        return [member.state() for member in self.members]

    def restore(self, state: Sequence[Mapping[str, Any]]) -> None:
        for member, saved in zip(self.members, state, strict=True):
            member.restore(to_device(saved, self.buffers.weights.device))

    def parameters(self) -> list[Tensor]:
        return [parameter for member in self.members for parameter in member.parameters()]

    def block(self) -> Block:
        each = [member.block() for member in self.members]
        mu, sigma = torch.stack([q.mu for q in each]), torch.stack([q.sigma for q in each])
        extras = {name: torch.stack([q.extras[name] for q in each]) for name in each[0].extras}
        return Block(self.group.family, self.group.sites, mu, sigma, extras)


class AutogradMember:
    """One member's parameters, its optimiser's state, and the noise that it drew last.

    `tensors` has what the optimiser's rules read, by name. The family's *extras*, such as a
    covariance factor, each have an Adam state too.
    """

    def __init__(
        self, group: ParameterGroup, start: dict[str, Tensor], buffers: GroupBuffers, index: int
    ) -> None:
        self._group, self._buffers, self._index = group, buffers, index
        self._weights, self._grad_weights = buffers.weights[index], buffers.gradients[index]
        location, log_sigma = start["location"].clone(), start["log_sigma"].clone()
        self._ops = TensorOperations(location.dtype, location.device)
        self.tensors = start | _new_adam_state(location)
        self.tensors |= {"location": location, "log_sigma": log_sigma}
        self.tensors |= dict.fromkeys(("log_sigma_second_moment", *LANGEVIN_STATE), location * 0)
        self._extras = group.family.start_extras(location)
        self._extras_adam = {name: _new_adam_state(x) for name, x in self._extras.items()}
        self._noise: Tensor | None = None

        narrow = torch.maximum(log_sigma - NARROWING, start["lowest"])
        self._stay_finite([location, narrow, *self._extras.values()])
        if not (value := scalar_value(group.penalty, self.block())).isfinite():
            raise ObjectiveError(
                f"{group.penalty!r} is {float(value)} at the starting weights of "
                f"{group.sites[0].name!r}, with {group.family!r}. Choose a prior that covers the "
                "family's draws, or another family."
            )

    def parameters(self) -> list[Tensor]:
        return [self.tensors["location"], self.tensors["log_sigma"], *self._extras.values()]

    def place(self, location: Tensor) -> None:
        self.tensors |= {"location": location.clone(), **_new_adam_state(location)}

    def block(self, location: Tensor | None = None) -> Block:
        """The member's posterior, or the same at another `location`."""
        family, sites = self._group.family, self._group.sites
        location = self.tensors["location"] if location is None else location
        log_sigma = self.tensors["log_sigma"]
        sigma = log_sigma.exp() if family.marginal.has_scale else torch.zeros_like(log_sigma)
        return Block(family, sites, map_positive(torch.exp, location, sites), sigma, self._extras)

    def advance(self) -> None:
        if self._noise is not None:
            self._update(self._noise)
        self.draw()

    def draw(self, noise: Tensor | None = None) -> None:
        """Writes the weights for this noise, or for new noise, into the buffer."""
        q = self.block()
        if noise is None:
            noise = q.family.noise(q, len(self._weights), None, self._buffers.antithetic)
        self._noise = noise
        self._write(q.family.draw(q, noise))

    def _write(self, weights: Tensor) -> None:
        self._buffers.layout.write(self._weights, weights)

    def _update(self, noise: Tensor) -> None:
        """One step of the optimiser, from the loss's gradients at the weights of this noise."""
        before = self.parameters()
        self._step(*self._gradients(noise))
        self._stay_finite(before)

    @torch.enable_grad()
    def _gradients(self, noise: Tensor) -> list[Tensor]:
        """The objective's gradients in the location, and in the steps that `Family.moved` takes."""
        buffers, family = self._buffers, self._group.family
        location, *others = self.parameters()
        leaves = [x.requires_grad_() for x in (location.detach(), *map(torch.zeros_like, others))]
        extra_steps = dict(zip(self._extras, leaves[2:], strict=True))
        q = family.moved(self.block(leaves[0]), leaves[1], extra_steps)

        grad_weights = buffers.layout.read(self._grad_weights)
        surrogate = (family.draw(q, noise) * grad_weights).sum(1).mean()  # has the loss's gradient
        of_loss = _grad(buffers.rates["loss_scale"] * surrogate, leaves)
        of_penalty = _grad(buffers.factors[self._index] * self._group.penalty.value(q), leaves)
        if buffers.antithetic:  # without pairs, the batch's noise would swamp the control variate
            of_penalty[1:] = family.steadied(of_penalty[1:], noise)
        at_cusp = (q.mu == 0) & ~of_penalty[0].isfinite()
        of_penalty[0] = torch.where(at_cusp, 0.0, of_penalty[0])
        return [a + b for a, b in zip(of_loss, of_penalty, strict=True)]

    def _step(self, grad_location: Tensor, grad_log_sigma: Tensor, *grad_extras: Tensor) -> None:
        ops, q, values = self._ops, self.block(), {**self._buffers.rates, **self.tensors}
        if self._group.temperature:
            temperature = self._buffers.factors[self._index] * self._group.temperature
            if q.sites[0].positive:  # the log-Jacobian of weight = exp(location)
                grad_location = grad_location - temperature
            noise = torch.randn_like(q.mu)
            self.tensors |= langevin_step(ops, values, grad_location, temperature, noise)
        elif not q.family.marginal.has_scale:
            self.tensors |= adam_step(ops, values, grad_location, 0.0)
        else:
            self.tensors |= adam_step(ops, values, grad_location, q.sigma)
            step, second_moment = rmsprop_step(ops, values, grad_log_sigma)
            q = q.family.moved(q, step, self._steps_in_extras(values, grad_extras))
            self.tensors["log_sigma_second_moment"] = second_moment
            self.tensors["log_sigma"] = clamp_log_sigma(ops, values, q.sigma.log())
            self._extras = dict(q.extras)

    def _steps_in_extras(
        self, values: Mapping[str, Any], grads: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        steps = {}
        for (name, adam), grad in zip(self._extras_adam.items(), grads, strict=True):
            steps[name], self._extras_adam[name] = extra_step(self._ops, {**values, **adam}, grad)
        return steps

    def _stay_finite(self, safe: Sequence[Tensor]) -> None:
        """Moves the parameters halfway to their `safe` values until the penalty is finite."""
        penalty = self._group.penalty
        for _ in range(MOST_HALVINGS if penalty.has_barrier else 0):
            if scalar_value(penalty, self.block()).isfinite():
                return
            for parameter, target in zip(self.parameters(), safe, strict=True):
                parameter.copy_((parameter + target) / 2)

    def state(self) -> dict[str, Any]:
        return {
            "state": _to_checkpoint(self.tensors),
            "_extras": self._extras,
            "_extra_averages": {n: _to_checkpoint(adam) for n, adam in self._extras_adam.items()},
            "_noise": self._noise,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.tensors |= _from_checkpoint(state["state"])
        self._extras, self._noise = state["_extras"], state["_noise"]
        saved = state["_extra_averages"]
        self._extras_adam = {name: _from_checkpoint(adam) for name, adam in saved.items()}


def _per_weight_settings(variant: Variant, like: Tensor) -> dict[str, Tensor]:
    """All that a variant's starts hold besides the location, with one number for each weight."""
    return {
        name: per_weight([getattr(s, name) for s in variant.starts], variant.group.sites, like)
        for name in ("log_sigma", "lowest", "highest", "unit")
    }


def _new_adam_state(like: Tensor) -> dict[str, Tensor]:
    return dict.fromkeys(ADAM_STATE, torch.zeros_like(like))


def _grad(term: Tensor, leaves: list[Tensor]) -> list[Tensor]:
    """The gradient in each leaf, which is 0 where the term does not depend on it."""
    if not term.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return list(torch.autograd.grad(term, leaves, retain_graph=True, materialize_grads=True))


def _to_checkpoint(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {CHECKPOINT_KEYS[name]: tensor for name, tensor in tensors.items()}


def _from_checkpoint(saved: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    return {_NAMES_BY_KEY[key]: tensor for key, tensor in saved.items() if tensor is not None}
