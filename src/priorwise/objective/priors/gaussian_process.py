"""A Gaussian process, which is a prior on the function that a model computes."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise._util.checks import number
from priorwise._util.pickling import reduced
from priorwise.errors import ObjectiveError
from priorwise.objective.losses.loss import positive_numbers

# By a name's letters and digits: the kernel, and the smoothness that the name implies.
_KERNELS: dict[str, tuple[str, float | None]] = {
    **dict.fromkeys(("smooth", "rbf", "se", "squaredexponential", "gaussian"), ("smooth", None)),
    **dict.fromkeys(("periodic", "expsinesquared", "seasonal"), ("periodic", None)),
    **dict.fromkeys(("linear", "dotproduct", "trend"), ("linear", None)),
    **dict.fromkeys(("matern12", "exponential", "rough"), ("matern", 0.5)),
    "matern": ("matern", None),
    "matern32": ("matern", 1.5),
    "matern52": ("matern", 2.5),
}
# What other libraries call each setting, and the power of their value that gives ours.
_SYNONYMS = {
    **dict.fromkeys(("lengthscale", "lengthscales", "length_scales"), ("length_scale", 1.0)),
    **dict.fromkeys(("variance", "outputscale"), ("amplitude", 0.5)),
    **dict.fromkeys(("sd", "std"), ("amplitude", 1.0)),
    **dict.fromkeys(("periodicity", "period_length"), ("period", 1.0)),
    "nu": ("smoothness", 1.0),
}
_MATERN_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1.0, 1.0, 1 / 3)}


@dataclass(frozen=True)
class Kernel:
    """One factor of a covariance: a name or a function, and its settings.

    `origin` is where a linear kernel's lines pivot.
    """

    kind: str | Callable[[Tensor, Tensor], Tensor]
    length_scale: Any = None
    amplitude: Any = None
    period: Any = None
    smoothness: float | None = None
    columns: tuple[int, ...] | None = None
    origin: Any = dataclasses.field(default=0.0, compare=False)

    def inputs(self, x: Tensor) -> Tensor:
        """The columns of `x` that it looks at."""
        if self.columns and not all(-x.shape[1] <= at < x.shape[1] for at in self.columns):
            raise ObjectiveError(
                f"{self!r} names a column that the inputs lack. They are 0 to {x.shape[1] - 1}."
            )
        x = x[:, list(self.columns)] if self.columns else x
        for name in ("length_scale", "period"):
            if isinstance(given := getattr(self, name), tuple) and len(given) != x.shape[1]:
                raise ObjectiveError(
                    f"{name} has {len(given)} values, but the kernel sees {x.shape[1]} columns. "
                    "Give one number, or one for each."
                )
        return x

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        variance = 1.0 if self.amplitude is None else self.amplitude**2
        return variance * self._unit(self.inputs(a), self.inputs(b))

    def _unit(self, a: Tensor, b: Tensor) -> Tensor:
        if callable(self.kind):
            matrix = torch.as_tensor(self.kind(a, b)).to(a)
            if matrix.shape != (len(a), len(b)) or not matrix.isfinite().all():
                raise ObjectiveError(
                    f"For inputs of shapes {tuple(a.shape)} and {tuple(b.shape)} a kernel must "
                    f"give finite numbers of shape {(len(a), len(b))}. "
                    f"It gave {tuple(matrix.shape)}."
                )
            return matrix
        length = _like(a, 1.0 if self.length_scale is None else self.length_scale)
        if self.kind == "linear":
            return 1 + ((a - self.origin) / length) @ ((b - self.origin) / length).T
        if self.kind == "periodic":  # a smooth kernel on a circle
            angles = (2 * math.pi * x / _like(a, self.period) for x in (a, b))
            a, b = (torch.cat([t.cos() / length, t.sin() / length], 1) for t in angles)
        else:
            a, b = (a - a[0]) / length, (b - a[0]) / length
        squares = (a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T).clamp(min=1e-30)
        if self.kind != "matern":
            return (-squares / 2).exp()
        smoothness = self.smoothness or 2.5
        r = (2 * smoothness * squares).sqrt()
        return (-r).exp() * sum(c * r**k for k, c in enumerate(_MATERN_POLYNOMIALS[smoothness]))

    def __repr__(self) -> str:
        def shown(value: Any) -> str:
            if not isinstance(value, tuple):
                return f"{value:.4g}"
            return f"[{', '.join(map(shown, value[:8]))}{', ...' * (len(value) > 8)}]"

        given = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)[1:-1]}
        name = (
            getattr(self.kind, "__name__", "function") if callable(self.kind) else repr(self.kind)
        )
        settings = [f"{key}={shown(value)}" for key, value in given.items() if value is not None]
        return f"GaussianProcess({', '.join([name, *settings])})"


class GaussianProcess:
    """A prior on functions, for `pw.FunctionKL`. Its settings are in the units of your data.

    A fit chooses those that are left out, by the process's evidence. Processes can be added and
    multiplied, and each output of the model has an independent copy.

    >>> GaussianProcess("periodic", period=12) * GaussianProcess("smooth", length_scale=100)
    GaussianProcess('periodic', period=12) * GaussianProcess('smooth', length_scale=100)

    Args:
        kernel: "smooth" (or "rbf"), "matern", "periodic" or "linear"; sums and products of these,
            as in "periodic + linear"; or a function from inputs of shapes (n, d) and (m, d) to
            their (n, m) covariances.
        length_scale: the distance over which the function changes, or one for each column. That
            of a periodic kernel is in radians of its cycle, as in scikit-learn.
        amplitude: the function's standard deviation about `mean`.
        period: that of a periodic kernel, which needs one.
        smoothness: a Matern kernel's: 0.5, 1.5 or, by default, 2.5.
        columns: the numbers of the columns that it looks at, by default all.
        mean: a number, or a function of the inputs. By default, the constant that fits best.
        synonyms: the same settings under other libraries' names, such as `variance` and `nu`.
    """

    def __init__(
        self,
        kernel: str | Callable[[Tensor, Tensor], Tensor] = "smooth",
        *,
        length_scale: Any = None,
        amplitude: float | None = None,
        period: Any = None,
        smoothness: float | None = None,
        columns: int | Sequence[int] | None = None,
        mean: float | Callable[[Tensor], Tensor] | None = None,
        **synonyms: Any,
    ) -> None:
        given = {"length_scale": length_scale, "amplitude": amplitude, "period": period}
        settings = _checked(given | {"smoothness": smoothness}, synonyms)
        if callable(kernel):
            kinds: list[list[tuple[Any, float | None]]] = [[(kernel, None)]]
        else:
            kinds = [[*map(_named, term.split("*"))] for term in str(kernel).split("+")]
        _check_use(settings, [kind for term in kinds for kind, _ in term])
        chosen = _columns(columns)
        self.terms = tuple(tuple(_kernel(*k, settings, chosen) for k in term) for term in kinds)
        self.mean = mean if mean is None or callable(mean) else number("mean", mean)

    def with_terms(self, terms: Sequence[Sequence[Kernel]], mean: Any = None) -> "GaussianProcess":
        """The process whose covariance is this sum of products, with `mean` if it has none."""
        if not (self.mean is None or mean is None):
            raise ObjectiveError("Both processes have a `mean`. Give it to only one of them.")
        changed = GaussianProcess(mean=mean if self.mean is None else self.mean)
        changed.terms = tuple(map(tuple, terms))
        return changed

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """The covariances between the rows of `a` and of `b`. A setting left out counts as 1."""
        factors = [[kernel(a, b) for kernel in term] for term in self.terms]
        return torch.stack([functools.reduce(torch.mul, each) for each in factors]).sum(0)

    def __add__(self, other: Any) -> "GaussianProcess":
        if not isinstance(other, GaussianProcess):
            return NotImplemented
        return self.with_terms(self.terms + other.terms, other.mean)

    def __mul__(self, other: Any) -> "GaussianProcess":
        if not isinstance(other, GaussianProcess):
            return NotImplemented
        return self.with_terms([a + b for a in self.terms for b in other.terms], other.mean)

    def __reduce__(self) -> tuple[Any, ...]:
        terms = [[dict(vars(kernel)) for kernel in term] for term in self.terms]
        return reduced(self, __package__, {"version": 1, "terms": terms, "mean": self.mean})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.terms = tuple(tuple(Kernel(**kernel) for kernel in term) for term in state["terms"])
        self.mean = state["mean"]

    def __repr__(self) -> str:
        text = " + ".join(" * ".join(map(repr, term)) for term in self.terms)
        if self.mean is None:
            return text
        return f"{text[:-1]}, mean={getattr(self.mean, '__name__', self.mean)})"


def _like(tensor: Tensor, values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=tensor.dtype, device=tensor.device)


def _named(name: str) -> tuple[str, float | None]:
    key = re.sub(r"[^a-z0-9]", "", name.lower().replace("é", "e"))
    if key not in _KERNELS:
        raise ObjectiveError(
            f"{name.strip()!r} is not a kernel. Use 'smooth', 'matern', 'periodic' or 'linear', "
            "join them with + or *, or give a function of two matrices of inputs."
        )
    return _KERNELS[key]


def _checked(given: dict[str, Any], synonyms: dict[str, Any]) -> dict[str, Any]:
    """The settings that were given, under our names and as plain numbers."""
    settings = {}
    for key, value in (given | synonyms).items():
        name, power = _SYNONYMS.get(key, (key, 1.0))
        if name not in given:
            raise ObjectiveError(
                f"A GaussianProcess has no setting {key!r}. It has {', '.join(given)}, columns and "
                "mean. The noise belongs to the loss."
            )
        if value is None:
            continue
        if name in settings:
            raise ObjectiveError(f"{key} sets {name}, which is given already. Give only one.")
        is_single = name in ("amplitude", "smoothness")
        settings[name] = (
            number(key, value, above=0) ** power if is_single else positive_numbers(key, value)
        )
    if settings.get("smoothness", 2.5) not in _MATERN_POLYNOMIALS:
        raise ObjectiveError("smoothness must be 0.5, 1.5 or 2.5. For more, use kernel='smooth'.")
    return settings


def _check_use(settings: dict[str, Any], kinds: Sequence[Any]) -> None:
    if "periodic" in kinds and "period" not in settings:
        raise ObjectiveError("A periodic kernel needs its `period`, in the units of the inputs.")
    for name, owner in (("period", "periodic"), ("smoothness", "matern")):
        if name in settings and owner not in kinds:
            raise ObjectiveError(f"{name} is for kernel={owner!r}. Use that, or leave it out.")
    if "length_scale" in settings and callable(kinds[0]):
        raise ObjectiveError("A kernel function takes no length_scale. Scale the inputs within it.")
    if len(kinds) > 1 and settings.keys() & {"length_scale", "amplitude"}:
        raise ObjectiveError(
            "Each kernel has its own length_scale and amplitude. To give them, join processes: "
            "GaussianProcess('smooth', length_scale=2) + GaussianProcess('linear')."
        )


def _columns(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    given = given.tolist() if hasattr(given, "tolist") else given
    columns = tuple(given) if isinstance(given, list | tuple | range) else (given,)
    if not columns or not all(type(each) is int for each in columns):
        raise ObjectiveError(f"columns must be the numbers of input columns, not {given!r}.")
    return columns


def _kernel(
    kind: Any, smoothness: float | None, settings: dict[str, Any], columns: tuple[int, ...] | None
) -> Kernel:
    return Kernel(
        kind,
        settings.get("length_scale"),
        settings.get("amplitude", 1.0 if callable(kind) else None),  # a function is taken as it is
        settings["period"] if kind == "periodic" else None,
        settings.get("smoothness", smoothness) if kind == "matern" else None,
        columns,
    )
