"""Samples mean-field weights and their penalty in one kernel launch, with one more for gradients.

The formulas are those of `fit`'s fused update. Here the user's optimiser takes the step.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol

import sympy
import torch
from torch import Tensor

from priorwise.calculus import SIGMA, U, Z
from priorwise.engine.update.gradients import (
    WeightFormulas,
    WeightSample,
    penalty_constants,
    sample_noise,
)
from priorwise.engine.update.optimiser import clamp_log_sigma
from priorwise.formulas import Operations, Program, stabilise
from priorwise.kernels import KernelSpec, ListKernel, Segments, can_jit, list_kernel
from priorwise.objective.block import Block
from priorwise.objective.families import Gaussian
from priorwise.objective.families.mean_field import V
from priorwise.training.variational.parameters import OFFSET, VariationalParameter, log_sigma
from priorwise.training.variational.substitution import SampleNode

_FULL_BUCKET = 2**22  # weights; one bucket's gradients are freed before the next's backward pass
_MOST_KEPT_NOISE = 2**20  # up to here, reading the noise back is faster than making it again
_FEWEST_KEPT_NOISE = 2**11  # per tensor; for less, the JIT makes it faster than torch allocates it
_LOG_SIGMA = sympy.Symbol("log sigma", real=True)
_SECOND_UNIFORMS = {u: sympy.Symbol(f"other {u}", **u.assumptions0) for u in (U, V)}

Members = Mapping[VariationalParameter, Mapping[str, Tensor]]


class WeightFunctions:
    """The elementwise functions of a parameter's tensors, settings and noise, for the kernels.

    Where the penalty has no closed form, its value and gradients are estimates from the sample.
    """

    def __init__(self, formulas: WeightFormulas) -> None:
        self._formulas, family = formulas, formulas.family
        self.family = family
        # log(sigma) is at hand, so it need not be computed.
        closed = stabilise(formulas.closed).xreplace({sympy.log(SIGMA): _LOG_SIGMA})
        self._penalty = Program(closed, stabilise(formulas.remainder))
        noise = family.noise_formulas[0]
        if noise == Gaussian().noise_formulas[0]:
            # Box and Muller's sine is independent of their cosine, and comes almost free.
            self._noise_pair = Program(noise, noise.replace(sympy.cos, sympy.sin))
        else:
            self._noise_pair = Program(noise, noise.xreplace(_SECOND_UNIFORMS))
        self.jittable = self._formulas.jittable and can_jit(self._penalty, self._noise_pair)

    def noise_pair(self, ops: Operations, uniform: Callable[[], Any]) -> list[Any]:
        return sample_noise(self._noise_pair, ops, uniform)

    def noise_like(self, like: Tensor, generator: torch.Generator) -> Tensor:
        q = Block(self.family, (), like.flatten(), like.flatten())
        return self.family.noise(q, 1, generator, antithetic=False).reshape(like.shape)

    def _symbols(self, ops: Operations, values: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each symbol of the penalty's formulas. The sampled weight is "theta"."""
        formulas, symbols, sigma = self._formulas, penalty_constants(values), 0.0
        if formulas.has_scale:
            symbols[_LOG_SIGMA.name] = clamp_log_sigma(ops, values, log_sigma(values))
            sigma = ops.exp(symbols[_LOG_SIGMA.name])
        mu, noise = formulas.mu(ops, values["location"]), values["noise"]
        theta = formulas.weight(ops, mu, sigma, noise)
        return symbols | {"mu": mu, "sigma": sigma, Z.name: noise, "theta": theta}

    def sample(self, ops: Operations, _: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"weight": self._symbols(ops, values)["theta"], "noise": values["noise"]}

    def sample_and_penalty(
        self, ops: Operations, _: Any, values: Mapping[str, Any]
    ) -> dict[str, Any]:
        symbols = self._symbols(ops, values)
        closed, remainder = self._penalty(ops, symbols)
        if not isinstance(remainder, float):  # among billions of samples, a few hit a pole
            remainder = ops.where(ops.abs(remainder) == math.inf, 0.0, remainder)
        penalty = values["factor"] * (closed + remainder)
        return {"weight": symbols["theta"], "noise": values["noise"], "penalty": penalty}

    def gradients(self, ops: Operations, _: Any, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the loss, whose gradient in the weight is "grad", plus `factor * penalty`."""
        symbols = self._symbols(ops, values)
        sample = WeightSample(symbols["theta"], values["noise"], values["grad"])
        in_location, in_log_sigma = self._formulas.gradients(
            ops, values, symbols["sigma"], [sample]
        )
        return {"grad location": in_location, f"grad {OFFSET}": in_log_sigma * values["gain"]}


# Modules with the same formulas share the functions, and so their machine code.
cached_functions = functools.lru_cache(maxsize=128)(WeightFunctions)


class _Group(Protocol):
    """What a bucket reads of the group that its parameters belong to."""

    columns: tuple[str, ...]
    learned: tuple[str, ...]
    table: Tensor
    penalty: Any
    passes: Any


class Bucket:
    """Parameters that share a kernel launch.

    Forward samples their weights and sums their penalty, and backward gives the gradients. Lists of
    tensors are in a kernel's order: every parameter's location, then every offset, and so on.
    """

    def __init__(self, group: _Group, functions: WeightFunctions, members: Members) -> None:
        self._group, self._functions = group, functions
        self.members, self.variables = members, list(members)
        self._names = tuple(members[self.variables[0]])
        self._inputs = [tensors[name] for name in self._names for tensors in members.values()]
        self._learned = self._inputs[: len(group.learned) * len(members)]
        self._grad_names = tuple(f"grad {name}" for name in group.learned)
        locations = self._inputs[: len(members)]
        streams, rows = [v.stream for v in members], [v.row for v in members]
        self._segments = Segments(streams, rows, locations[0].dtype)
        self._kernels: dict[tuple, ListKernel] = {}
        self._can_jit = locations[0].is_cpu and functions.jittable
        size = sum(map(torch.numel, locations))
        fewest = _FEWEST_KEPT_NOISE * len(members) if self._can_jit else 0
        has_noise = functions.family.marginal.has_scale
        self._keeps_noise = has_noise and fewest <= size <= _MOST_KEPT_NOISE
        # A shard has no padding to restore: it gives only the penalty, and is never run.
        self._padding = [
            (index, row)
            for index, variable in enumerate(members)
            for row in variable.padding_rows
            if locations[index].shape == variable.site.shape
        ]

    def sample(self, key: int, factor: float | None) -> Sequence[Tensor]:
        """The weights for `key`. With a `factor`, the penalty follows them if it is a formula."""
        factor = factor if self._group.penalty is None else None
        noise: list[Tensor] = []
        keep = self._keeps_noise and torch.is_grad_enabled()
        forward = functools.partial(self._forward, key, factor, noise if keep else None)
        backward = functools.partial(self._backward, key, factor, noise)
        return SampleNode.apply(forward, backward, *self._learned)

    def _forward(self, key: int, factor: float | None, noise: list[Tensor] | None) -> list[Tensor]:
        """If `noise` is a list, the noise is kept in it."""
        outputs, count = ("weight",) if noise is None else ("weight", "noise"), len(self.variables)
        if factor is None:
            results = self._launch(self._functions.sample, {}, outputs, key)
        else:
            function = self._functions.sample_and_penalty
            results = self._launch(function, {}, outputs, key, factor, summed="penalty")
        if noise is not None:
            noise += results[count : 2 * count]
            del results[count : 2 * count]
        if results[0].dtype != (dtype := self._inputs[0].dtype):
            results[:count] = [weight.to(dtype) for weight in results[:count]]
        for index, row in self._padding:
            results[index][row] = self._inputs[index][row]
        return results

    def _backward(
        self, key: int, factor: float | None, kept_noise: list[Tensor], grads: list[Any]
    ) -> Sequence[Tensor | None]:
        """`grads` are the gradients in what `_forward` gave, or None where nothing used it."""
        self._group.passes.backward += 1
        noise, kept_noise[:] = kept_noise[:], []
        if torch.is_grad_enabled() and not noise:  # the back end that records has other noise
            with torch.no_grad():
                noise = self._launch(self._functions.sample, {}, ("noise",), key)
        if factor is None or (grad_penalty := grads.pop()) is None:
            return self._gradients_of_loss(key, noise, grads)
        for index, grad in enumerate(grads):
            if grad is None:
                grads[index] = torch.zeros_like(self._inputs[index])
        if self._can_jit and not grad_penalty.requires_grad:
            grad_penalty = grad_penalty.item()
        return self._gradients(key, noise, grads, factor * grad_penalty)

    def _gradients_of_loss(
        self, key: int, noise: list[Tensor], grads: list[Any]
    ) -> list[Tensor | None]:
        """Only for the weights that were used. Each reentrant checkpoint reaches just a few."""
        used = [grad is not None for grad in grads]
        if not any(used):
            return [None] * len(self._learned)
        members = dict(compress(self.members.items(), used))
        bucket = self if all(used) else Bucket(self._group, self._functions, members)
        noise, grads = [*compress(noise, used)], [*compress(grads, used)]
        found = iter(bucket._gradients(key, noise, grads, 0.0))
        return [next(found) if is_used else None for is_used in used * len(self._grad_names)]

    def _gradients(
        self, key: int, noise: list[Tensor], grads: list[Tensor], factor: Tensor | float
    ) -> list[Tensor]:
        given = {"grad": grads, "noise": noise} if noise else {"grad": grads}
        results = self._launch(self._functions.gradients, given, self._grad_names, key, factor)
        for index, row in self._padding:
            # The row is a point with no prior, which a tied output layer may still move.
            grad_location, *others = results[index :: len(grads)]
            grad_location[row] = grads[index][row]
            for grad in others:
                grad[row] = 0
        return results

    def _launch(
        self,
        function: Callable[..., Mapping[str, Any]],
        given: Mapping[str, list[Tensor]],
        outputs: tuple[str, ...],
        key: int,
        factor: Tensor | float = 0.0,
        summed: str | None = None,
    ) -> list[Tensor]:
        """Runs a kernel on the parameters' tensors and the `given` ones."""
        jit = self._can_jit and not torch.is_grad_enabled()
        kernel = self._kernels.get(kind := (function, outputs, jit, *given))
        if kernel is None:
            inputs, settings = (*self._names, *given), self._group.columns
            spec = KernelSpec(function, inputs, outputs, settings, self._functions, summed)
            kernel = self._kernels[kind] = list_kernel(spec, self._segments, jit)
        return kernel(sum(given.values(), self._inputs), self._group.table, factor, key)


def split_into_buckets(
    group: _Group, functions: WeightFunctions, members: Members
) -> Iterator[Bucket]:
    """Buckets of consecutive members that have the same tensors, dtype and device."""
    bucket: dict[VariationalParameter, Mapping[str, Tensor]] = {}
    size, last_kind = 0, None
    for variable, tensors in members.items():
        location = tensors["location"]
        kind = variable.attached, location.dtype, location.device
        if bucket and (kind != last_kind or size >= _FULL_BUCKET):
            yield Bucket(group, functions, bucket)
            bucket, size = {}, 0
        bucket[variable] = tensors
        size, last_kind = size + location.numel(), kind
    yield Bucket(group, functions, bucket)
