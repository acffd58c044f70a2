"""The change of units between the user's data and the standardised data that a model trained on.

    user's value = shift + scale * standardised value

Where it can, the change folds into the first and last layers, which gives weights of the user's own
model on the user's own data. Any other part is `attached` to the modules that a posterior returns.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from priorwise._util.devices import as_float64, widest_dtype
from priorwise.data.batches import Batch
from priorwise.errors import DataError
from priorwise.models.replica import logits_of

_USUAL_RATIO = 3.0  # data within this ratio of standard train as well as standardised ones


def _float64(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def _to_state(part: Any) -> dict[str, Any]:
    values = {each.name: getattr(part, each.name) for each in dataclasses.fields(part)}
    return {name: v.tolist() if isinstance(v, Tensor) else v for name, v in values.items()}


@dataclass(frozen=True, eq=False)
class Affine:
    """The units of one input or of the targets. `shift` and `scale` broadcast from the last axis.

    `wide` marks values whose offset is so large that only float64 can tell them apart.
    """

    shift: Tensor
    scale: Tensor
    attached: bool = False
    wide: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "shift", _float64(self.shift))
        object.__setattr__(self, "scale", _float64(self.scale))

    @classmethod
    def identity(cls) -> "Affine":
        """The units that change nothing."""
        return cls(torch.zeros((), device="cpu"), torch.ones((), device="cpu"))

    @property
    def is_mild(self) -> bool:
        """Whether the offset is within the usual ratio of the spread."""
        return bool((self.shift.abs() <= _USUAL_RATIO * self.scale).all())

    @property
    def is_usual(self) -> bool:
        """Whether the data are near enough to standard to be left as they are."""
        ratio = torch.maximum(self.scale, 1 / self.scale)
        return bool((torch.maximum(ratio, self.shift.abs()) <= _USUAL_RATIO).all())

    def standardised(self, values: Tensor, dtype: torch.dtype, name: str = "x") -> Tensor:
        """The user's values in standard units. They are rounded to `dtype` only afterwards."""
        pairs = zip(reversed(self.scale.shape), reversed(values.shape), strict=False)
        if values.ndim < self.scale.ndim or any(n not in (1, given) for n, given in pairs):
            raise DataError(
                f"The fit's data had {self.scale.numel()} columns or channels, and {name} of shape "
                f"{tuple(values.shape)} has not. Give data of the same shape."
            )
        values = values if values.layout == torch.strided else values.to_dense()
        values = values.to(torch.promote_types(values.dtype, dtype))
        return (values - self.shift.to(values)).div_(self.scale.to(values)).to(dtype)


@dataclass(frozen=True, eq=False)
class Fold:
    """How one layer's parameters change, so that it takes or gives values in the user's units.

        W' = scale * W        b' = bias_scale * b + bias_shift - sum(centre * W', over the inputs)

    `scale` has as many axes as the weight.
    """

    weight: str
    bias: str | None
    scale: Any
    centre: Any = 0.0
    bias_scale: Any = 1.0
    bias_shift: Any = 0.0

    def __post_init__(self) -> None:
        for name in ("scale", "centre", "bias_scale", "bias_shift"):
            object.__setattr__(self, name, _float64(getattr(self, name)))

    def applied(self, values: Mapping[str, Tensor], power: int, shifts: bool) -> dict[str, Tensor]:
        """The layer's new parameters, or with `power` 2 the variances of independent ones."""
        weight = values[self.weight]
        weight = weight * self.scale.to(weight) ** power
        if self.bias is None:
            return {self.weight: weight}
        bias = values[self.bias] * self.bias_scale.to(weight) ** power
        if self.centre.any():
            bias = bias + self._per_unit(weight * (-self.centre.to(weight)) ** power)
        return {self.weight: weight, self.bias: bias + shifts * self.bias_shift.to(weight)}

    def undone(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The parameters to which `applied` would give these values."""
        weight = values[self.weight]
        undone = {self.weight: weight / self.scale.to(weight)}
        if self.bias is not None:
            bias = values[self.bias] - self.bias_shift.to(weight)
            if self.centre.any():
                bias = bias + self._per_unit(weight * self.centre.to(weight))
            undone[self.bias] = bias / self.bias_scale.to(weight)
        return undone

    def _per_unit(self, terms: Tensor) -> Tensor:
        return terms.flatten(1 - self.scale.ndim).sum(-1)


@dataclass(frozen=True, eq=False)
class Units:
    """The units of a fit's data. With none, it is false, and changes nothing.

    Attributes:
        inputs: by position, or by keyword for an input that has no position.
        target: that of the targets, and of the locations among the outputs.
        folds: what carries every `Affine` that is not attached into the weights, in order.
        positions: the names of the model's positional inputs.
        has_scales: whether the second half of the output holds scales before a softplus.
    """

    inputs: Mapping[int | str, Affine] = field(default_factory=dict)
    target: Affine | None = None
    folds: tuple[Fold, ...] = ()
    positions: tuple[str, ...] = ()
    has_scales: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs or self.target)

    @property
    def affines(self) -> list[Affine]:
        """Those of the inputs, and that of the targets."""
        return [*self.inputs.values(), *filter(None, [self.target])]

    @property
    def names(self) -> list[str]:
        """The parameters that the folds change."""
        return [*dict.fromkeys(n for fold in self.folds for n in (fold.weight, fold.bias) if n)]

    def key(self, name: int | str) -> int | str:
        """An input's key in `inputs`, whether it came by position or by name."""
        if isinstance(name, int):
            return name
        own, dot, path = name.partition(".")
        if own not in self.positions:
            return name
        return f"{self.positions.index(own)}.{path}" if dot else self.positions.index(own)

    # Data and outputs.

    def for_training(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """A batch of the user's values, standardised and in the model's `dtype`."""
        target = batch.target
        if self.target and target is not None:
            target = self.target.standardised(target, dtype, "y")
        return self.with_inputs(batch._replace(target=target), dtype).cast(dtype)

    def for_prediction(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """The same, but the targets stay in the user's units, as `outputs` will be."""
        converted = self.with_inputs(batch, dtype).cast(dtype)
        is_wide = self.target and self.target.wide
        return converted._replace(target=batch.target) if is_wide else converted

    def with_inputs(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """The batch with its inputs standardised, and all else as it is."""

        def converted(name: int | str, values: Any) -> Any:
            affine = self.inputs.get(self.key(name))
            return affine.standardised(values, dtype) if affine else values

        named = {name: converted(name, values) for name, values in batch.kwargs.items()}
        args = tuple([converted(*pair) for pair in enumerate(batch.args)])
        batch = batch._replace(args=args, kwargs=named)
        return self._with_inner_inputs(batch, dtype) if self._inner_keys else batch

    @functools.cached_property
    def _inner_keys(self) -> list[str]:
        """Those of the tensors within an input, such as a graph's."""
        return [key for key in self.inputs if isinstance(key, str) and "." in key]

    def _with_inner_inputs(self, batch: Batch, dtype: torch.dtype) -> Batch:
        names = {self.key(name): name for name in batch.inputs()}
        for key in self._inner_keys:
            if key not in names:
                raise DataError(
                    f"The fit's inputs held a tensor at {key!r}, and these do not. "
                    "Collate them as they were for the fit."
                )
            convert = functools.partial(self.inputs[key].standardised, dtype=dtype)
            batch = batch.map_input(names[key], convert)
        return batch

    def outputs(self, outputs: Any) -> Any:
        """A model's outputs on standardised inputs, in the user's units."""
        if not self.target:
            return outputs
        outputs = outputs.to(widest_dtype(outputs)) if self.target.wide else outputs
        shift, scale = self.target.shift.to(outputs), self.target.scale.to(outputs)
        if not self.has_scales:
            return shift + scale * outputs
        locations, raw = outputs.chunk(2, -1)
        scales = (scale * functional.softplus(raw)).clamp(min=torch.finfo(raw.dtype).tiny)
        return torch.cat([shift + scale * locations, scales + (-(-scales).expm1()).log()], -1)

    def learned(self, learned: Mapping[str, Tensor], inverse: bool = False) -> dict[str, Tensor]:
        """A loss's parameters, with its noise in the user's units, or back in standard ones."""
        if not (self.target and "log_noise" in learned):
            return dict(learned)
        log_noise, change = learned["log_noise"], self.target.scale.log()
        return {**learned, "log_noise": log_noise + (-change if inverse else change).to(log_noise)}

    # Weights. They may have leading axes, for draws or members.

    def weights(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Trained weights, as those of the user's model on the user's data."""
        return self._folded(trained, 1, shifts=True)

    def deviations(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for differences between weights, in which the offsets cancel."""
        return self._folded(trained, 1, shifts=False)

    def variances(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for the variances of independent weights."""
        return self._folded(trained, 2, shifts=False)

    def paths(self, traced: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The same for only some parameters. A bias is dropped if it needs a missing weight."""
        missing = {
            name: fold.scale.new_zeros(fold.scale.shape if name == fold.weight else ())
            for fold in self.folds
            for name in (fold.weight, fold.bias)
            if name and name not in traced
        }
        found = {name: each.cpu().double() for name, each in traced.items()} | missing
        lost = {f.bias for f in self.folds if f.weight in missing and f.centre.any()}
        found = self.weights(found)
        return {name: found[name].to(each) for name, each in traced.items() if name not in lost}

    def _folded(self, values: Mapping[str, Tensor], power: int, shifts: bool) -> dict[str, Tensor]:
        wide = {name: as_float64(values[name]) for name in self.names}
        for fold in self.folds:
            wide |= fold.applied(wide, power, shifts)
        return {**values, **{name: each.to(values[name]) for name, each in wide.items()}}

    def unfolded(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The inverse of `weights`, for the parameters that it changes."""
        wide = {name: as_float64(weights[name].detach()) for name in self.names}
        for fold in reversed(self.folds):
            wide |= fold.undone(wide)
        return {name: each.to(weights[name]) for name, each in wide.items()}

    # Modules.

    def without_folds(self) -> Self:
        """The same units, with every part attached."""
        inputs = {key: dataclasses.replace(a, attached=True) for key, a in self.inputs.items()}
        target = self.target and dataclasses.replace(self.target, attached=True)
        return dataclasses.replace(self, inputs=inputs, target=target, folds=())

    def attached_to(self, model: nn.Module) -> nn.Module:
        """A model at folded weights, inside whatever else it needs to work in the user's units."""
        inputs = {key: affine for key, affine in self.inputs.items() if affine.attached}
        target = self.target if self.target and self.target.attached else None
        rest = dataclasses.replace(self, inputs=inputs, target=target, folds=())
        return Rescaled(model, rest).eval() if rest else model

    # Files.

    def to_state(self) -> dict[str, Any] | None:
        """The units as JSON data, or None if there are none."""
        if not self:
            return None
        return {
            "inputs": [[key, _to_state(affine)] for key, affine in self.inputs.items()],
            "target": self.target and _to_state(self.target),
            "folds": [*map(_to_state, self.folds)],
            "positions": list(self.positions),
            "has_scales": self.has_scales,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any] | None) -> Self:
        """The inverse of `to_state`."""
        if state is None:
            return cls()
        return cls(
            inputs={key: Affine(**affine) for key, affine in state["inputs"]},
            target=state["target"] and Affine(**state["target"]),
            folds=tuple(Fold(**fold) for fold in state["folds"]),
            positions=tuple(state["positions"]),
            has_scales=state["has_scales"],
        )


class Rescaled(nn.Module):
    """A module that runs `model`, which was trained on standardised data, in the user's units."""

    def __init__(self, model: nn.Module, units: Units) -> None:
        super().__init__()
        self.model, self.units = model, units

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        like = next(p for p in self.model.parameters() if p.is_floating_point())
        batch = self.units.with_inputs(Batch(args, kwargs), like.dtype)
        output = self.model(*batch.args, **batch.kwargs)
        return self.units.outputs(logits_of(output)) if self.units.target else output

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"units": self.units.to_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"units": Units.from_state(state["units"])})
