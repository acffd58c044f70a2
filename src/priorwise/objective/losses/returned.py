"""The likelihood that a `pw.Model`'s function returns.

Everything after a model works on tensors with a row for each example. So the model lays the
distribution's parameters out as columns, and the loss builds it again from a `layout`:

    (class, (argument, event shape), (argument, nested layout), (argument, "constant", value), ...)
"""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from priorwise.errors import ModelError, ObjectiveError
from priorwise.objective.distributions import elementwise
from priorwise.objective.losses.custom import check_support
from priorwise.objective.losses.loss import Likelihood

_ATTRIBUTES = {"base_distribution": "base_dist"}  # of the arguments that are kept by another name


@dataclass(frozen=True, repr=False)
class Returned(Likelihood):
    """The distribution that a `pw.Model`'s function returns, which is then the default loss.

    Name it only to make it robust: `BetaRobust(Returned(), 1.5)`. `fit` fills in its `layout`.
    """

    layout: Any = None

    def distribution(self, output: Tensor, /, **learned: Tensor) -> Distribution:
        if self.layout is None:
            raise ObjectiveError(
                "Returned() is the loss of a pw.Model whose function returns a distribution. For "
                "any other model, use pw.losses.FromDistribution."
            )
        shapes = [*_shapes(self.layout)]
        pieces = output.split([math.prod(shape) for shape in shapes], -1)
        pairs = zip(pieces, shapes, strict=True)
        return _built(self.layout, (p.reshape(len(output), *shape) for p, shape in pairs))

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        observed = super().observed(distribution, target)
        return observed.long() if isinstance(distribution, distributions.Categorical) else observed

    def check_targets(self, output: Any, target: Tensor) -> None:
        check_support(self.distribution(output), target)

    def __repr__(self) -> str:
        kind = self.layout[0] if self.layout else "distribution"
        return f"the model's {getattr(kind, '__name__', kind)}"


def by_row(distribution: Distribution, rows: int) -> Distribution:
    """The distribution with the rows as its first axis. What has none is the same for each."""
    distribution = elementwise(distribution)
    shape = distribution.batch_shape
    if shape[:1] == (rows,):
        return distribution
    if not shape and distribution.event_shape == (rows,) and rows > 1:
        raise ModelError(
            f"The function returns one {type(distribution).__name__} over all {rows} rows, so "
            "they are a single example. Pass them as one, (x[None], y[None]), and read x[0]."
        )
    return distribution.expand(torch.Size([rows, *(shape[1:] if shape[:1] == (1,) else shape)]))


def laid_out(distribution: Distribution) -> tuple[tuple, list[Tensor]]:
    """The layout of a distribution whose first axis is the rows, and its parameters' columns."""
    kind, entries, columns = type(distribution), list[tuple](), []
    for name, value in _arguments(distribution):
        if isinstance(value, Distribution):
            if value.batch_shape[:1] != distribution.batch_shape[:1]:  # a mixture's shared weights
                value = value.expand(distribution.batch_shape)
            nested, more = laid_out(value)
            entries.append((name, "distribution", nested))
            columns += more
        elif isinstance(value, Tensor):
            axes = getattr(distribution.arg_constraints.get(name), "event_dim", 0)
            value = value.expand(distribution.batch_shape + value.shape[value.ndim - axes :])
            entries.append((name, "tensor", tuple(value.shape[1:])))
            columns.append(value.reshape(len(value), -1))
        else:
            entries.append((name, "constant", value))
    is_torchs = getattr(distributions, kind.__name__, None) is kind
    return (kind.__name__ if is_torchs else kind, *entries), columns


def _arguments(distribution: Distribution) -> Iterator[tuple[str, Any]]:
    """Those that would make it again. Of alternatives, such as probs and logits, the given one."""
    declared = dict(inspect.signature(type(distribution)).parameters)
    declared.pop("validate_args", None)
    optional = [name for name, each in declared.items() if each.default is None]
    inner = vars(distribution).get("_categorical", distribution)
    given = [name for name in vars(inner) if name in optional]
    if set(optional) == {"probs", "logits"} and len(given) > 1:
        given = ["logits"]  # one was derived from the other, and logits lose less
    for name in (name for name in declared if name not in optional or name in given[:1]):
        value = getattr(distribution, _ATTRIBUTES.get(name, name), None)
        if value is None:
            raise ModelError(
                f"{type(distribution).__name__} does not keep its argument {name!r} as an "
                "attribute, so it cannot be made again for predictions. Keep it, or return the "
                "parameters as a tuple and build it in pw.losses.FromDistribution."
            )
        yield name, value


def _shapes(layout: Any) -> Iterator[tuple[int, ...]]:
    for _, role, content in layout[1:]:
        if role != "constant":
            yield from _shapes(content) if role == "distribution" else [tuple(content)]


def _built(layout: Any, tensors: Iterator[Tensor]) -> Distribution:
    kind = getattr(distributions, layout[0], None) if isinstance(layout[0], str) else layout[0]
    if not (isinstance(kind, type) and issubclass(kind, Distribution)):
        raise ObjectiveError(f"{layout[0]!r} is none of torch's distributions. Upgrade torch.")
    arguments: dict[str, Any] = {}
    for name, role, content in layout[1:]:
        if role == "distribution":
            arguments[name] = _built(content, tensors)
        else:
            arguments[name] = next(tensors) if role == "tensor" else content
    if "validate_args" in inspect.signature(kind).parameters:
        arguments["validate_args"] = False
    return kind(**arguments)
