"""A prior given as a torch distribution."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from priorwise.errors import ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.priors.base import OPAQUE, Density, Prior
from priorwise.objective.priors.catalogue import as_formula
from priorwise.objective.priors.log_density import LogDensity


class DistributionPrior(Prior):
    """A formula where the catalogue has one, and otherwise the distribution's own `log_prob`."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        self._single = elementwise(distribution)
        if self._single.event_shape:
            raise ObjectiveError(
                f"{self!r} couples several weights. Give a distribution of one number or a "
                "MultivariateNormal, or write its log-density in theta[i] and use "
                "pw.Grouped(pw.KL(formula), size)."
            )
        if support_of(self._single).is_discrete:
            raise ObjectiveError(
                f"{self!r} is discrete, so the KL to it is infinite. Use a mixture of narrow "
                "densities, such as pw.priors.SpikeAndSlab() or pw.priors.Periodic(step)."
            )

    @functools.cached_property
    def _density(self) -> Density:
        single = self._single
        if isinstance(single, LogDensity):
            return single.density
        return as_formula(single) or _by_log_prob(single)

    def at(self, site: Site | None) -> Density:
        return self._density

    @property
    def given_distribution(self) -> Distribution:
        return self.distribution

    def __repr__(self) -> str:
        return describe(self.distribution)


def describe(distribution: Distribution) -> str:
    """Its call, such as Normal(0, 1), where every parameter is one number."""
    kind = type(distribution)
    if isinstance(distribution, LogDensity):
        return repr(distribution)
    try:
        numbers = [getattr(distribution, name).item() for name in distribution.arg_constraints]
    except (AttributeError, NotImplementedError, RuntimeError):
        numbers = []
    return f"{kind.__name__}({', '.join(f'{x:.6g}' for x in numbers) or '...'})"


def _by_log_prob(distribution: Distribution) -> Density:
    low, high = (
        torch.as_tensor(getattr(support_of(distribution), name, default))
        for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    )
    support = float(low.max()), float(high.min())
    _check_support(distribution, *support)
    values: dict[str, Tensor] = {}
    template = _map_tensors(distribution, lambda tensor: tensor.detach().clone())
    if shape := distribution.batch_shape:
        # Quadrature takes the weights in its own order, so each brings its own parameters.
        def collect(tensor: Tensor) -> Any:
            if tensor.ndim == 0:
                return tensor
            if tensor.shape != shape[-tensor.ndim :]:
                raise ObjectiveError(
                    f"{describe(distribution)} has parameters that are not one per weight. Give "
                    "it a batch shape of (), and each parameter its own with penalty={name: ...}."
                )
            values[f"parameter_{len(values)}"] = tensor
            return _Slot(f"parameter_{len(values) - 1}")

        template = _map_tensors(template, collect)
    function = functools.partial(_log_prob, template)
    vars(function)["never_changes"] = True  # so quadrature looks for its features only once
    return Density(OPAQUE, values, True, support, function)


def _check_support(distribution: Distribution, low: float, high: float) -> None:
    """A transformed distribution can declare more than its base covers."""
    for point in (side * size for size in (0.01, 0.3, 2.0, 10.0) for side in (1, -1)):
        try:
            if low < point < high:
                distribution.log_prob(torch.tensor(point))
        except (ValueError, NotImplementedError) as error:
            raise ObjectiveError(
                f"{describe(distribution)} has no log_prob at {point:g}, inside the support that "
                "it declares. Give its log-density as a formula in theta."
            ) from error


class _Slot(str):
    """Where a parameter that differs from weight to weight belongs."""


def _log_prob(template: Distribution, theta: Tensor, **values: Tensor) -> Tensor:
    def fill(held: Any) -> Tensor:
        tensor = values[held] if isinstance(held, _Slot) else held
        return tensor.to(theta if tensor.is_floating_point() else theta.device)

    return _map_tensors(template, fill).log_prob(theta)


def _map_tensors(root: Distribution, change: Callable[[Any], Any]) -> Distribution:
    """A copy of a distribution, unvalidated, with `change` applied to each tensor in it."""
    copies: dict[int, Any] = {}  # a transform and its inverse refer to each other

    def visit(node: Any) -> Any:
        if isinstance(node, Tensor | _Slot):
            return change(node)
        if isinstance(node, weakref.ref):  # a cached inverse, which has the old tensors
            return None
        if type(node) in (list, tuple):
            return type(node)(map(visit, node))
        if not isinstance(node, Distribution | distributions.Transform):
            return node
        if id(node) not in copies:
            fields = vars(copies.setdefault(id(node), object.__new__(type(node))))
            fields.update({name: visit(part) for name, part in vars(node).items()})
            fields["_validate_args"] = False
        return copies[id(node)]

    return visit(root)
