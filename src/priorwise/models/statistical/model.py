"""A plain statistical model: a few named parameters and a function of them."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from priorwise._util.pickling import reduced
from priorwise._util.trees import tensors_in
from priorwise.data.batches import Batch
from priorwise.errors import ModelError
from priorwise.migrations.posterior import upgrade_pickled_model
from priorwise.models.statistical.priors import (
    OwnPrior,
    is_positive,
    own_priors,
    parents_of,
    starting_values,
)
from priorwise.objective.losses.returned import Returned, by_row, laid_out


class Positive(NamedTuple):
    """Marks the starting value of a parameter that must stay above 0."""

    start: Any


Positive.__module__ = "priorwise"  # so that a pickle holds its public name


class Model(nn.Module):
    """A module that computes `function(x, **parameters)`.

    Each parameter is given as one of:

    - a torch distribution, which is its prior and gives it a shape and a support;
    - a function of other parameters, by name, that returns such a distribution;
    - a starting value, perhaps marked `Positive`. Its prior is then `fit`'s `penalty`, and by
      default a weak one that is as wide as the data need.

    The function need not take a parameter that only other priors use. If it returns a distribution,
    that is the likelihood. If it returns a tuple, such as a mean and a scale, its parts are
    broadcast to the rows and stacked along a last axis, as a distribution's parameters are.

    >>> line = Model(lambda x, a, b, sd: (a + b * x, sd), a=0.0, b=1.0, sd=Positive(2.0))
    >>> line(torch.tensor([3.0])).tolist()
    [[3.0, 2.0]]
    """

    def __init__(self, function: Callable[..., Any], /, **parameters: Any) -> None:
        super().__init__()
        self._function, self._priors = function, own_priors(parameters)
        self._positive = [name for name, start in parameters.items() if isinstance(start, Positive)]
        given = {n: s.start if isinstance(s, Positive) else s for n, s in parameters.items()}
        held = [vars(each) if isinstance(each, Distribution) else each for each in given.values()]
        double = any(tensor.dtype == torch.float64 for tensor in tensors_in(held))
        dtype = torch.float64 if double else torch.get_default_dtype()
        starts = {}
        for name in (name for name in given if name not in self._priors):
            with _making(name):
                starts[name] = torch.as_tensor(given[name]).detach().to(dtype)
        starts = starting_values(self._priors, starts)
        for name in parameters:
            with _making(name):
                self.register_parameter(name, nn.Parameter(starts[name].to(dtype, copy=True)))
        for name, prior in self._priors.items():
            if not prior.parents and is_positive(prior(starts)):
                self._positive.append(name)
        self._unread = _unread(function, parents_of(self._priors))

    def evaluate(
        self, values: Mapping[str, Tensor], inputs: Sequence[Tensor], named: Mapping[str, Tensor]
    ) -> Any:
        """What the function returns, with `values` in place of the parameters that they name."""
        own = self.named_parameters(recurse=False)
        parameters = {name: values.get(name, p) for name, p in own if name not in self._unread}
        output = self._function(*inputs, **named, **parameters)
        if isinstance(output, Distribution):
            return by_row(output, len([*inputs, *named.values()][0]))
        return output

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Tensor:
        output, like = self.evaluate({}, inputs, named), next(self.parameters())
        if isinstance(output, Distribution):
            return torch.cat([column.to(like) for column in laid_out(output)[1]], -1)
        parts = output if isinstance(output, tuple) else (output,)
        parts = torch.broadcast_tensors(
            *(part if isinstance(part, Tensor) else like.new_full((), part) for part in parts)
        )
        output = torch.stack(parts, -1) if isinstance(output, tuple) else parts[0]
        # What does not depend on x is the same for every row.
        if parts[0].ndim:
            return output
        return output.expand(len([*inputs, *named.values()][0]), *output.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        module = self.__getstate__()
        module.pop("_function", None)  # one that is itself a module is among the submodules
        del module["_unread"]
        state = {
            "version": 1,
            "function": self._function,
            "positive": module.pop("_positive"),
            "priors": {name: prior.given for name, prior in module.pop("_priors").items()},
            "module": module,
        }
        return reduced(self, "priorwise", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_pickled_model(state)
        super().__setstate__(state["module"])
        self._function, self._positive = state["function"], state["positive"]
        names = dict.fromkeys(name for name, _ in self.named_parameters(recurse=False))
        self._priors = own_priors(names | state.get("priors", {}))
        self._unread = _unread(self._function, parents_of(self._priors))


@contextlib.contextmanager
def _making(name: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(
            f"The parameter {name!r} cannot be made ({error}). Give it a distribution, or a number "
            "or an array to start from, and a name that nn.Module does not use."
        ) from None


def _unread(function: Callable[..., Any], parents: Collection[str]) -> set[str]:
    """The parameters of other priors that the function does not take."""
    if not parents:
        return set()
    taken = inspect.signature(getattr(function, "forward", function)).parameters
    takes_all = any(each.kind == each.VAR_KEYWORD for each in taken.values())
    return set() if takes_all else set(parents) - set(taken)


def priors_of(model: nn.Module) -> Mapping[str, OwnPrior]:
    """The priors that the model gives its own parameters, each after its parents."""
    for name, module in model.named_modules():
        if name and isinstance(module, Model) and module._priors:
            raise ModelError(
                f"{name!r} is a pw.Model with priors, inside another module. Fit it by itself, or "
                "give it starting values, and its priors as fit's `penalty`."
            )
    return model._priors if isinstance(model, Model) else {}


@torch.no_grad()
def returned_likelihood(model: nn.Module, batch: Batch) -> Returned | None:
    """The loss for a `Model` whose function returns a distribution."""
    if not isinstance(model, Model):
        return None
    batch = batch.map(Tensor.clone)
    with torch.random.fork_rng([]):
        output = model.evaluate({}, batch.args, batch.kwargs)
    return Returned(laid_out(output)[0]) if isinstance(output, Distribution) else None


def positive_parameters(model: nn.Module) -> set[str]:
    """The names of the parameters, anywhere in the model, that were marked `Positive`."""
    return {
        f"{prefix}.{name}" if prefix else name
        for prefix, module in model.named_modules()
        if isinstance(module, Model)
        for name in module._positive
    }
