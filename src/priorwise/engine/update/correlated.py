"""A correlated Gaussian under a KL, trained without autograd.

The penalty is then a formula on each marginal, plus a multiple of the family's `dependence`. A
kernel differentiates the first, the family takes that and the loss's gradients back to its own
parameters, and two more kernels apply the optimiser's rules.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from priorwise.engine.update.autograd import AutogradMember, AutogradState
from priorwise.engine.update.gradients import (
    CONSTANT,
    WeightFormulas,
    WeightSample,
    cached_formulas,
)
from priorwise.engine.update.optimiser import (
    ADAM_STATE,
    adam_step,
    clamp_log_sigma,
    extra_step,
    rmsprop_step,
)
from priorwise.engine.update.state import GroupBuffers
from priorwise.formulas import Operations
from priorwise.kernels import WIDTH, KernelSpec, choose_kernel, padded
from priorwise.kernels.kernel import Elementwise
from priorwise.objective.block import per_weight
from priorwise.objective.families import Gaussian
from priorwise.objective.families.correlated import Correlated
from priorwise.objective.penalties import KL, Penalty

if TYPE_CHECKING:
    from priorwise.engine.groups import ParameterGroup

_OF_MEANS = ("location", "log_sigma", "unit", *ADAM_STATE)


def has_closed_gradients(group: ParameterGroup) -> bool:
    """Whether the family knows its gradients, and the penalty is one closed form on each marginal
    plus the dependence."""
    family, penalty, forms = group.family, group.penalty, group.forms
    if not (isinstance(family, Correlated) and family.has_gradients) or forms is None:
        return False
    terms = [term for site in group.sites for _, term in penalty.at_site(site).terms]
    return (
        all(type(term).value in (KL.value, Penalty.value) for term in terms)
        and all(form.closed == forms[0].closed and form.remainder == 0 for form in forms)
        and not (penalty.has_barrier or any(site.positive for site in group.sites))
    )


class CorrelatedState(AutogradState):
    """A state that takes the reference's steps, and has its checkpoints."""

    def _member(
        self, group: ParameterGroup, start: dict[str, Tensor], index: int
    ) -> AutogradMember:
        return _CorrelatedMember(group, start, self.buffers, index)


class _CorrelatedMember(AutogradMember):
    """A member whose `tensors` are views of its kernels' operands, and so change in place."""

    def __init__(
        self, group: ParameterGroup, start: dict[str, Tensor], buffers: GroupBuffers, index: int
    ) -> None:
        super().__init__(group, start, buffers, index)
        layout = buffers.layout
        self._places = layout.read(torch.arange(layout.size, device=self._weights.device))
        self._factor = buffers.factors[index]
        self._entropy_weight = group.penalty.at_site(group.sites[0]).entropy_weight
        self._bind()

    def _bind(self) -> None:
        """Moves the state into new kernels. It must follow whatever replaces a tensor."""
        forms, sites, tensors = self._group.forms, self._group.sites, self.tensors
        assert forms is not None
        like, numbers = tensors["location"], {**self._buffers.rates, "factor": self._factor}
        formulas = cached_formulas(Gaussian(), False, forms[0].closed, forms[0].remainder, 0)
        constants = {
            CONSTANT + name: per_weight([form.values[name] for form in forms], sites, like)
            for name in forms[0].values
        }
        of_means = {name: tensors[name] for name in _OF_MEANS} | constants
        self._means = _Rule(_cached_means(formulas), of_means, numbers, formulas.jittable)
        of_scales = {"log_sigma_second_moment": tensors["log_sigma_second_moment"]}
        self._scales = _Rule(_scales_step, of_scales, numbers)
        self._of_extras = [_Rule(_extras_step, x, numbers) for x in self._extras_adam.values()]
        self.tensors |= {name: self._means.state[name] for name in _OF_MEANS} | self._scales.state
        for name, rule in zip(self._extras, self._of_extras, strict=True):
            self._extras_adam[name] = rule.state

    def place(self, location: Tensor) -> None:
        super().place(location)
        self._bind()

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._bind()

    def _write(self, weights: Tensor) -> None:
        self._weights.index_copy_(1, self._places, weights)

    def _update(self, noise: Tensor) -> None:
        buffers, family, q = self._buffers, self._group.family, self.block()
        assert isinstance(family, Correlated)
        scale = buffers.rates["loss_scale"].item() / len(noise)
        grad_weights = self._grad_weights.index_select(1, self._places).mul_(scale)
        grad_marginals = self._means(grad_weights.sum(0))
        entropy_weight = self._factor.item() * self._entropy_weight
        grad_log_sigma, *grad_extras = family.gradients(
            q, noise, grad_weights, grad_marginals, entropy_weight, buffers.antithetic
        )
        extras = zip(self._extras, self._of_extras, grad_extras, strict=True)
        steps = {name: rule(grad) for name, rule, grad in extras}
        q = family.moved(q, self._scales(grad_log_sigma), steps)
        self.tensors["log_sigma"].copy_(clamp_log_sigma(self._ops, self.tensors, q.sigma.log()))
        self._extras = dict(q.extras)


class _Rule:
    """An elementwise function that maps "grad" to a result of that name, and updates its `state`.

    The state starts as copies of the given tensors, which have one shape. `numbers` are read in
    place at each call.
    """

    def __init__(
        self,
        function: Elementwise,
        state: Mapping[str, Tensor],
        numbers: Mapping[str, Tensor],
        jittable: bool = True,
    ) -> None:
        like = next(iter(state.values()))
        size, grids, self.state = like.numel(), {}, {}
        for name, tensor in {"grad": like, **state}.items():
            flat = like.new_ones(padded(size))  # whatever the padding becomes, nothing reads it
            grids[name] = flat.view(1, -1, WIDTH)
            self.state[name] = flat[:size].view(like.shape).copy_(tensor)
        self._grad = self.state.pop("grad")
        grids |= {name: number.view(1, 1, 1) for name, number in numbers.items()}
        spec = KernelSpec(function, tuple(grids))
        self._kernel = choose_kernel("jit", like, jittable)(spec, [*grids.values()])

    def __call__(self, grad: Tensor) -> Tensor:
        """The result, which is valid until the next call."""
        self._grad.copy_(grad)
        self._kernel(0)
        return self._grad


def _means_step(
    formulas: WeightFormulas, ops: Operations, _: Any, values: Mapping[str, Any]
) -> dict[str, Any]:
    """Moves the location, given the loss's gradient in it. The result is the gradient of the
    marginal's penalty in log(sigma)."""
    sigma, at_mean = ops.exp(values["log_sigma"]), WeightSample(0.0, 0.0, values["grad"])
    grad_location, grad_log_sigma = formulas.gradients(ops, values, sigma, [at_mean])
    return adam_step(ops, values, grad_location, sigma) | {"grad": grad_log_sigma}


@functools.lru_cache(maxsize=128)  # so that fits with the same formulas share their machine code
def _cached_means(formulas: WeightFormulas) -> Elementwise:
    return functools.partial(_means_step, formulas)


def _scales_step(ops: Operations, _: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    step, second_moment = rmsprop_step(ops, values, values["grad"])
    return {"grad": step, "log_sigma_second_moment": second_moment}


def _extras_step(ops: Operations, _: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    step, state = extra_step(ops, values, values["grad"])
    return state | {"grad": step}
