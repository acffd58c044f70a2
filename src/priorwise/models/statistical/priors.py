"""The priors that a `Model` gives its own parameters, which may depend on each other."""

import graphlib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints

from priorwise._util.devices import widest_dtype
from priorwise._util.runtime import unvalidated_distributions
from priorwise.errors import ModelError, PriorwiseError
from priorwise.models.widening import Widening
from priorwise.objective.distributions import elementwise, support_of
from priorwise.objective.priors.flat import Flat
from priorwise.objective.priors.from_torch import unvalidated

_FURTHEST_START = 7.0  # from 0, in the unconstrained coordinate of a bounded parameter


@dataclass(frozen=True)
class OwnPrior:
    """One parameter's prior: a distribution, or a function of its `parents` that returns one."""

    given: Distribution | Callable[..., Distribution]
    parents: tuple[str, ...] = ()

    def __call__(self, values: Mapping[str, Tensor]) -> Distribution:
        given = self.given
        if not isinstance(given, Distribution):
            given = given(**{name: values[name] for name in self.parents})
        if not isinstance(given, Distribution):
            raise TypeError(f"its function returns a {type(given).__name__}, not a distribution")
        return unvalidated(given)

    @property
    def elementwise(self) -> Distribution | None:
        """The distribution, if it is fixed, proper, and on real or positive numbers one by one."""
        given = self.given
        if not isinstance(given, Distribution) or isinstance(given, Flat):
            return None
        single = elementwise(given)
        is_plain = is_positive(single) or support_of(single) is constraints.real
        return given if is_plain and not single.event_shape else None


def own_priors(parameters: Mapping[str, Any]) -> dict[str, OwnPrior]:
    """Those among a `Model`'s arguments, each after its parents."""
    found = {
        name: OwnPrior(given, () if isinstance(given, Distribution) else _parents(name, parameters))
        for name, given in parameters.items()
        if isinstance(given, Distribution) or callable(given)
    }
    try:
        order = [
            *graphlib.TopologicalSorter({n: p.parents for n, p in found.items()}).static_order()
        ]
    except graphlib.CycleError as error:
        raise ModelError(
            f"These priors depend on each other in a circle: {', '.join(error.args[1])}. "
            "Give one of them a prior that depends on none of the others."
        ) from None
    return {name: found[name] for name in order if name in found}


def _parents(name: str, parameters: Mapping[str, Any]) -> tuple[str, ...]:
    if isinstance(parameters[name], type):
        raise ModelError(f"The prior of {name!r} is a class. Make one, such as Normal(0, 1).")
    arguments = inspect.signature(parameters[name]).parameters.values()
    if unknown := [a.name for a in arguments if a.name not in parameters and a.default is a.empty]:
        raise ModelError(
            f"The prior of {name!r} takes {unknown[0]!r}, which is no parameter. Its arguments "
            f"must be among {', '.join(parameters)}. Reach data through a closure."
        )
    return tuple(argument.name for argument in arguments if argument.name in parameters)


def bijection(prior: Distribution) -> Transform:
    """The map from unconstrained numbers onto the prior's support."""
    support = support_of(prior)
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        support = support.base_constraint
    return biject_to(support)


def starting_values(
    priors: Mapping[str, OwnPrior], given: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A central value of each prior, in the widest dtype. `given` has the other parameters'."""
    values = dict(given)
    for name, prior in priors.items():
        try:
            with unvalidated_distributions(), Widening(widest_dtype(torch.empty(0, device="cpu"))):
                values[name] = _centre(name, prior(values)).detach()
        except PriorwiseError:
            raise
        except (TypeError, ValueError, RuntimeError, IndexError) as error:
            raise ModelError(
                f"The prior of {name!r} cannot be made: {error}. Give a torch distribution, or a "
                "function of other parameters that returns one."
            ) from error
    return values


def _centre(name: str, prior: Distribution) -> Tensor:
    if support_of(prior).is_discrete:
        raise ModelError(
            f"{name!r} has a discrete prior, which has no gradient. Sum it out of the likelihood, "
            "as MixtureSameFamily does."
        )
    try:
        transform = bijection(prior)
    except NotImplementedError:
        raise ModelError(
            f"The support of {name!r}, {support_of(prior)}, cannot be mapped to free numbers. For "
            "a covariance, give LKJCholesky for the correlations, and a prior for the scales."
        ) from None
    shape = prior.batch_shape + prior.event_shape
    free = torch.zeros(transform.inverse_shape(shape), device="cpu")
    try:
        central = transform.inv(getattr(prior, "loc", None) if _is_real(prior) else prior.mean)
        free = central.nan_to_num(0.0, 0.0, 0.0).expand_as(free)
    except (NotImplementedError, TypeError, AttributeError):
        pass
    value = transform(free if _is_real(prior) else free.clamp(-_FURTHEST_START, _FURTHEST_START))
    if prior.log_prob(value).isnan().any() or prior.log_prob(value).isneginf().any():
        raise ModelError(
            f"The prior of {name!r} has no density at its own centre. Check that its scales are "
            "positive, and that a covariance is positive definite."
        )
    return value


def _is_real(prior: Distribution) -> bool:
    return support_of(prior) in (constraints.real, constraints.real_vector)


def is_positive(prior: Distribution) -> bool:
    """Whether each element may be any number above 0."""
    support = support_of(elementwise(prior))
    low = torch.as_tensor(getattr(support, "lower_bound", -1.0))
    return not hasattr(support, "upper_bound") and not low.any()


def parents_of(priors: Mapping[str, OwnPrior]) -> Collection[str]:
    """The parameters that some prior depends on."""
    return {parent for prior in priors.values() for parent in prior.parents}
