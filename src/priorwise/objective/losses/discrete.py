"""The likelihoods of class labels, of yes-or-no labels and of counts."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributions
from torch.nn import functional

from priorwise._util.checks import number
from priorwise._util.devices import widest_dtype
from priorwise._util.provenance import last_operation
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.formulas import Operations
from priorwise.formulas.matrices import Formula, Matrices, Matrix, constant
from priorwise.formulas.stirling import HALF_LOG_TAU, remainder
from priorwise.objective.distributions import LogMeanNegativeBinomial, LogRatePoisson
from priorwise.objective.losses.loss import (
    Likelihood,
    Loss,
    LossAndGrads,
    ValueAndGrad,
    check_length,
    in_shape,
    positive_numbers,
    same_when_squeezed,
    single_tensor,
)

PADDING = -100  # the label that torch and Hugging Face ignore


class _LeftOut(int):
    """The default of `dim`, which can be told from the same number given."""


_LAST_AXIS = _LeftOut(-1)


def class_axes_of(output: Tensor, target: Tensor) -> list[int]:
    """The output's axes that could run over classes: without one, it has the target's shape."""
    shape = tuple(output.shape)
    axes = [axis for axis in range(1, output.ndim) if shape[axis] > 1]
    return [a for a in axes if same_when_squeezed(shape[1:a] + shape[a + 1 :], target.shape[1:])]


@dataclass(frozen=True, repr=False)
class Categorical(Likelihood):
    """Cross-entropy: -class_weight[y] * log softmax(output)[y], for labels 0 to C - 1.

    `dim` is the output's axis of classes: the last, unless another would fit the labels as well,
    and then it must be given. The other axes, such as time, are summed over.
    A label equal to `ignore_index` is padding, and counts nowhere. Where a row has several labels,
    it is -100 by default.
    `label_smoothing` is the share of each label that is spread evenly over all the classes.

    >>> Categorical()(torch.zeros(1, 2), torch.tensor([1]))
    tensor([0.6931])
    """

    dim: int = _LAST_AXIS
    class_weight: Any = None
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    predicts_labels = True
    class_axes = 1

    def __post_init__(self) -> None:
        if self.dim is _LAST_AXIS:
            vars(self).update(dim=-1, _dim_was_left_out=True)
        if type(self.dim) is not int or self.dim == 0:
            raise ObjectiveError(
                f"dim must be the output's axis of classes, such as 1 or -1, not {self.dim!r}. "
                "Weights go by name: Categorical(class_weight=...)."
            )
        if self.ignore_index is not None and type(self.ignore_index) is not int:
            raise ObjectiveError(f"ignore_index must be an int, not {self.ignore_index!r}.")
        if self.label_smoothing != 0:
            smoothing = number("label_smoothing", self.label_smoothing, above=0, below=1)
            object.__setattr__(self, "label_smoothing", smoothing)
        if self.class_weight is not None:
            weights = positive_numbers("class_weight", self.class_weight, or_zero=True)
            if not isinstance(weights, tuple):
                raise ObjectiveError(f"class_weight must be one number per class, not {weights}.")
            object.__setattr__(self, "class_weight", weights)

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Categorical:
        return distributions.Categorical(logits=output.movedim(self.dim, -1), validate_args=False)

    @property
    def is_softmax(self) -> bool:  # type: ignore[override]
        return self.dim == -1

    def observed(self, distribution: distributions.Distribution, target: Tensor) -> Tensor:
        return self._aligned(target, distribution.batch_shape)

    def counted(self, observed: Tensor) -> Tensor | None:
        if self.ignore_index is None and observed.ndim < 2:
            return None
        return observed != self._padding

    @property
    def _padding(self) -> int:
        return PADDING if self.ignore_index is None else self.ignore_index

    def _aligned(self, target: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The label that each output is scored against."""
        return _labels(target, shape)

    @property
    def weighted(self) -> bool:
        return self.class_weight is not None

    def class_weights(self, observed: Tensor, like: Tensor) -> Tensor:
        # Padding costs nothing, so any weight will do for it.
        return constant(self.class_weight, like)[observed.clamp(0, len(self.class_weight) - 1)]

    def _costs(self, output: Tensor, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        logits = output if output.ndim == 2 else output.movedim(self.dim, 1)
        labels = self._aligned(target, logits.shape[:1] + logits.shape[2:])
        return self._cross_entropy(logits, labels)

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits,
            labels,
            None if self.class_weight is None else constant(self.class_weight, logits),
            ignore_index=self._padding,
            reduction="none",
            label_smoothing=self.label_smoothing,
        )

    @property
    def is_log_loss(self) -> bool:
        return super().is_log_loss and not self.label_smoothing

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        if self.weighted or self.label_smoothing or self.ignore_index is not None:
            return None
        return _categorical_value_and_grad

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        # With s the root of the probabilities p, diag(s) - p s' times its transpose is the Hessian.
        axis = self.dim % output.ndim + 1
        roots = (output.movedim(self.dim, -1).log_softmax(-1) / 2).exp()
        scaled = roots * vectors.movedim(axis, -1)
        found = scaled - roots.square() * scaled.sum(-1, keepdim=True)
        labels = self._aligned(target, roots.shape[:-1])
        if self.weighted:
            found = found * self.class_weights(labels, found).sqrt()[..., None]
        if (counted := self.counted(labels)) is not None:
            found = found.where(counted[..., None], 0)
        return found.movedim(-1, axis)

    def class_count(self, output: Tensor) -> int:
        return output.shape[self.dim]

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if abs(self.dim) >= max(output.ndim, 2):
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, so dim={self.dim} is not "
                "an axis of classes. Name an axis after the first, which holds the rows."
            )
        if output.ndim < 2 or output.shape[self.dim] < 2:
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, but a categorical loss "
                "needs one logit for each of at least two classes. Widen the last layer, or use "
                "pw.losses.Bernoulli() for a single logit."
            )
        axes = class_axes_of(output, target)
        if len(axes) > 1 and "_dim_was_left_out" in vars(self):
            raise ModelError(
                f"The model's output has shape {tuple(output.shape)}, so its classes could lie "
                f"along axis {' or '.join(map(str, axes))}. Say which: Categorical(dim=1) for a "
                "convolution's channels, or Categorical(dim=-1) for a linear layer's outputs."
            )
        is_probability = (output >= 0).all() and (output.sum(self.dim) - 1).abs().max() < 1e-5
        if is_probability:
            raise ModelError(
                "The model returns probabilities, but a categorical loss needs logits. "
                "Remove the final softmax."
            )
        check_length("class_weight", self.class_weight, output.shape[self.dim], "classes")
        return {}

    def check_targets(self, output: Tensor, target: Tensor) -> None:
        classes = output.shape[self.dim]
        labels = target.to(widest_dtype(target) if target.is_floating_point() else torch.long)
        if self.ignore_index is not None or output.ndim > 2:
            labels = labels[labels != self._padding]
        wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is out of range: the model has {classes} "
                f"outputs, so labels must be whole numbers from 0 to {classes - 1}. "
                "Renumber the classes, or widen the last layer. If it marks padding, say so: "
                f"Categorical(ignore_index={math.floor(wrong[0])})."
            )


@dataclass(frozen=True, repr=False)
class Tokens(Categorical):
    """A language model's cross-entropy. It is `Categorical`, with metrics for each token.

    With `shift`, each output is scored against the next label, as a causal model's own loss does.
    A fit puts it in the place of `Categorical` for a language model, and finds `shift` by running
    the model.

    >>> Tokens(shift=True)(torch.zeros(1, 4, 2), torch.tensor([[0, 1, 1, -100]]))
    tensor([1.3863])
    """

    shift: bool = dataclasses.field(kw_only=True)

    def _aligned(self, target: Tensor, shape: tuple[int, ...]) -> Tensor:
        labels = _labels(target, shape)
        return (
            functional.pad(labels[..., 1:], (0, 1), value=self._padding) if self.shift else labels
        )

    def _costs(self, output: Tensor, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        # With the positions as rows, the softmax runs along contiguous memory and copies nothing.
        logits = output.movedim(self.dim, -1)
        labels = self._aligned(target, logits.shape[:-1])
        return self._cross_entropy(logits.flatten(0, -2), labels.flatten()).view(labels.shape)


def as_tokens(loss: Any, shift: bool) -> Any:
    """The loss with `Tokens` in the place of its `Categorical`, which another loss may wrap."""
    if not dataclasses.is_dataclass(type(loss)):
        return loss
    fields = {field.name: getattr(loss, field.name) for field in dataclasses.fields(loss)}
    if type(loss) is Categorical:
        return Tokens(**fields, shift=shift)
    inner = {n: as_tokens(each, shift) for n, each in fields.items() if isinstance(each, Loss)}
    return dataclasses.replace(loss, **inner) if inner else loss


def _labels(target: Tensor, shape: tuple[int, ...]) -> Tensor:
    hint = (
        "Give class numbers rather than one-hot rows. If the classes are not on the output's "
        "last axis, name theirs: Categorical(dim=1)."
    )
    return in_shape(target, shape, hint).long()


def _categorical_value_and_grad(
    ops: Matrices, output: Matrix, target: Matrix, loss_params: Mapping[str, Matrix]
) -> LossAndGrads:
    classes = ops.constant(tuple(range(output.shape[-2])))
    terms, grad = ops.map(_categorical_terms, ops.log_softmax(output), classes, target)
    return terms, grad, {}


def _categorical_terms(ops: Operations, log_prob: Any, number: Any, label: Any) -> tuple:
    is_label, prob = number == label, ops.exp(log_prob)
    return ops.where(is_label, -log_prob, 0.0), ops.where(is_label, prob - 1, prob)


@dataclass(frozen=True, repr=False)
class Bernoulli(Likelihood):
    """Binary cross-entropy from logits: -log sigmoid(output) if y is 1, and of -output if 0.

    Each output is a separate label. `pos_weight`, one number or one per label, multiplies
    the cost where y is 1.
    """

    pos_weight: Any = None
    predicts_labels = True
    has_binary_labels = True
    is_elementwise = True

    def __post_init__(self) -> None:
        if self.pos_weight is not None:
            object.__setattr__(self, "pos_weight", positive_numbers("pos_weight", self.pos_weight))

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Bernoulli:
        return distributions.Bernoulli(logits=output, validate_args=False)

    def observed(self, distribution: Any, target: Tensor) -> Tensor:
        hint = "Give the model one logit per label, or use Categorical() with one per class."
        return in_shape(target, distribution.batch_shape, hint).to(distribution.logits.dtype)

    @property
    def weighted(self) -> bool:
        return self.pos_weight is not None

    def class_weights(self, observed: Tensor, like: Tensor) -> Tensor:
        return constant(self.pos_weight, like) * observed + (1 - observed)

    @property
    def can_be_calibrated(self) -> bool:
        return self.is_log_loss

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        return None if self.weighted else functools.partial(_without_parameters, _bernoulli_terms)

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        curvature = output.sigmoid() * output.neg().sigmoid()
        if self.weighted:
            curvature = curvature * self.class_weights(self.read(output, target)[1], output)
        return curvature.sqrt() * vectors

    def class_probs(self, distribution: Any) -> Tensor:
        return torch.stack([1 - distribution.probs, distribution.probs], -1)

    def class_count(self, output: Tensor) -> int:
        return 2

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        output = single_tensor(output, self)
        if last_operation(output) in ("Sigmoid", "Softmax"):
            raise ModelError(
                "The model returns probabilities, but a Bernoulli loss needs logits. "
                "Remove the final sigmoid or softmax."
            )
        labels = output.shape[-1] if output.ndim > 1 else 1
        check_length("pos_weight", self.pos_weight, labels, "labels")
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        wrong = target[(target != 0) & (target != 1)]
        if len(wrong):
            raise DataError(
                f"The label {float(wrong[0]):g} is neither 0 nor 1, as a Bernoulli loss needs. "
                "Recode the labels. For more classes use Categorical(), and for soft labels "
                "torch.nn.BCEWithLogitsLoss(reduction='none')."
            )


def _without_parameters(
    formula: Formula, ops: Matrices, output: Matrix, target: Matrix, _: Mapping[str, Matrix]
) -> LossAndGrads:
    terms, grad = ops.map(formula, output, target)
    return terms, grad, {}


def _bernoulli_terms(ops: Operations, logit: Any, label: Any) -> tuple:
    sign = 1 - 2 * label
    return ops.logaddexp(sign * logit, 0.0), sign * ops.sigmoid(sign * logit)


@dataclass(frozen=True, repr=False)
class Poisson(Likelihood):
    """The loss for counts, exp(output) - y * output + log(y!), where the output is the log-rate."""

    is_elementwise = True
    has_log_link = takes_concentration = True

    def distribution(self, output: Tensor, /, **learned: Tensor) -> distributions.Distribution:
        if "log_concentration" in learned:  # held-out rows varied more than a Poisson's do
            return LogMeanNegativeBinomial(output, learned["log_concentration"])
        return LogRatePoisson(output)

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        return (output / 2).exp() * vectors

    @property
    def value_and_grad(self) -> ValueAndGrad:
        return functools.partial(_without_parameters, _poisson_terms)

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        if last_operation(single_tensor(output, self)) in ("Exp", "Softplus"):
            raise ModelError(
                "The model returns rates, but a Poisson loss needs their logs. "
                "Remove the final exp or softplus."
            )
        return {}

    def check_targets(self, output: Any, target: Tensor) -> None:
        counts = target if target.is_floating_point() else target.long()
        wrong = counts[(counts < 0) | (counts % 1 != 0)]
        if len(wrong):
            raise DataError(
                f"The target {float(wrong[0]):g} is not a count, and a Poisson loss needs whole "
                "numbers from 0 up. Give the raw counts, unscaled, or use a loss for real numbers."
            )


def _poisson_terms(ops: Operations, log_rate: Any, count: Any) -> tuple:
    some = ops.maximum(count, 1.0)
    log_count, rate = ops.log(some), ops.exp(log_rate)
    excess = log_rate - log_count
    term = some * (ops.expm1(excess) - excess) + (log_count / 2 + HALF_LOG_TAU)
    return ops.where(count > 0, term + remainder(ops, some)[0], rate), rate - count
