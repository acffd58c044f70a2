"""A plain statistical model: a few named parameters and a function of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from priorwise._util.pickling import reduced
from priorwise.errors import ModelError
from priorwise.migrations.posterior import upgrade_pickled_model


class Positive(NamedTuple):
    """Marks the starting value of a parameter that must stay above 0."""

    start: Any


Positive.__module__ = "priorwise"  # so that a pickle holds its public name


class Model(nn.Module):
    """A module that computes `function(x, **parameters)`, from the parameters' starting values.

    If the function returns a tuple, such as a mean and a scale, its parts are broadcast to the
    rows and stacked along a last axis.

    >>> line = Model(lambda x, a, b, sd: (a + b * x, sd), a=0.0, b=1.0, sd=Positive(2.0))
    >>> line(torch.tensor([3.0])).tolist()
    [[3.0, 2.0]]
    """

    def __init__(self, function: Callable[..., Any], /, **parameters: Any) -> None:
        super().__init__()
        self._function = function
        self._positive = [name for name, start in parameters.items() if isinstance(start, Positive)]
        starts = (s.start if isinstance(s, Positive) else s for s in parameters.values())
        double = any(isinstance(s, Tensor) and s.dtype == torch.float64 for s in starts)
        dtype = torch.float64 if double else torch.get_default_dtype()
        for name, start in parameters.items():
            try:
                value = torch.as_tensor(start.start if name in self._positive else start)
                value = value.detach().to(dtype, copy=True)
                self.register_parameter(name, nn.Parameter(value))
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise ModelError(
                    f"The parameter {name!r} cannot be made ({error}). Give it a number or an "
                    "array to start from, and a name that nn.Module does not use."
                ) from None

    def forward(self, /, *inputs: Tensor, **named: Tensor) -> Tensor:
        output = self._function(*inputs, **named, **dict(self.named_parameters(recurse=False)))
        if isinstance(output, torch.distributions.Distribution):
            raise ModelError(
                "The function returns a distribution. Return its parameters as a tuple, and "
                "build it from their columns in pw.losses.FromDistribution."
            )
        parts = output if isinstance(output, tuple) else (output,)
        like = next(self.parameters())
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
        state = {
            "version": 1,
            "function": self._function,
            "positive": module.pop("_positive"),
            "module": module,
        }
        return reduced(self, "priorwise", state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_pickled_model(state)
        super().__setstate__(state["module"])
        self._function, self._positive = state["function"], state["positive"]


def positive_parameters(model: nn.Module) -> set[str]:
    """The names of the parameters, anywhere in the model, that were marked `Positive`."""
    return {
        f"{prefix}.{name}" if prefix else name
        for prefix, module in model.named_modules()
        if isinstance(module, Model)
        for name in module._positive
    }
