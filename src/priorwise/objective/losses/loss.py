"""The base classes `Loss` and `Likelihood`, and the checks that their subclasses share."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence

from priorwise._util.checks import number
from priorwise.errors import DataError, ModelError, ObjectiveError
from priorwise.formulas.matrices import Matrices, Matrix
from priorwise.objective import distributions
from priorwise.objective.losses.curvature import hessian_root_times
from priorwise.objective.settings import PickledByArguments, short_repr

# A setting that is one number, or one for each class or output column.
Numbers = float | tuple[float, ...]
# Terms that sum to the loss, and their gradients in the output and in the loss's parameters.
LossAndGrads = tuple[Matrix, Matrix, dict[str, Matrix]]
ValueAndGrad = Callable[[Matrices, Matrix, Matrix, Mapping[str, Matrix]], LossAndGrads]
_CLOSED_FORMS = {
    "curvature_root",
    "is_elementwise",
    "has_normal_noise",
    "has_log_link",
    "takes_concentration",
    "is_softmax",
}


class Loss(PickledByArguments, ABC):
    """The cost of each example. A fit minimises the sum of their expectations under the posterior.

    A subclass defines `__call__`, and `start` if the loss has parameters to learn. For a negative
    log-density, subclass `Likelihood` instead, which also gives predictions their intervals.

    >>> class Absolute(Loss):
    ...     def __call__(self, output, target):
    ...         return (output.squeeze(-1) - target).abs()
    >>> Absolute()(Tensor([[1.0], [4.0]]), Tensor([2.0, 2.0]))
    tensor([1., 2.])

    `likelihood` is the model of the observations that predictions use, if the loss has one.
    `mixes_draws` says that a row costs -log E_q[exp(-loss)], as under `Predictive`.
    """

    likelihood: "Likelihood | None" = None
    mixes_draws: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "value_and_grad" not in vars(cls):  # its parent's is the gradient of another value
            cls.value_and_grad = vars(Loss)["value_and_grad"]  # type: ignore[method-assign]
        if vars(cls).keys() & {"__call__", "distribution"}:  # nor do its parent's formulas hold
            for name in _CLOSED_FORMS - vars(cls).keys():
                base = next(each for each in cls.__mro__ if each.__module__ == __name__)
                if hasattr(base, name):
                    setattr(cls, name, getattr(base, name))

    @abstractmethod
    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        """The loss of each row. `learned` holds the current values of what `start` returned."""

    def start(self, output: Any, target: Tensor) -> dict[str, Tensor]:
        """Checks a first batch, and returns starting values for the loss's parameters, by name.

        They are unconstrained and have no penalty, so put a scale in logarithms.
        """
        return {}

    def weak_priors(
        self, targets: Sequence[Tensor], learned: Mapping[str, Tensor]
    ) -> dict[str, Normal]:
        """Priors for the loss's parameters, where a fit integrates over them. Others are flat.

        `targets` holds those of all the batches, and `learned` is what `start` returned.
        """
        is_wrapper = self.likelihood not in (None, self)
        return self.likelihood.weak_priors(targets, learned) if is_wrapper else {}  # type: ignore[union-attr]

    def check_targets(self, output: Any, target: Tensor) -> None:
        """Refuses impossible values. `output` is from the first batch, not from these rows."""
        return

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        """R v for each of `vectors`, which are (vector, *output.shape).

        R R' is the curvature of each row's loss in that row's output: its Hessian or, for a
        likelihood, the Fisher information. A subclass may give it in closed form.
        """
        return hessian_root_times(lambda at: self(at, target, **learned), output, vectors)

    @property
    def is_log_loss(self) -> bool:
        """Whether the value is exactly the negative log-likelihood."""
        return False

    @property
    def value_and_grad(self) -> ValueAndGrad | None:
        """An optional fast path that needs no autograd. A subclass never inherits it.

        It maps (back end, output, target, loss_params) to `LossAndGrads`. The output and the target
        are matrices of (column, row), and each parameter is a column.
        """
        return None

    @property
    def predicts_labels(self) -> bool:
        """Whether predictions are class probabilities."""
        return self.likelihood is not None and self.likelihood.predicts_labels

    @property
    def has_binary_labels(self) -> bool:
        """Whether each output is the logit of one yes-or-no label."""
        return self.likelihood is not None and self.likelihood.has_binary_labels

    @property
    def has_log_link(self) -> bool:
        """Whether the outputs, or the first half of them, are the logs of counts' means."""
        return self.likelihood is not None and self.likelihood.has_log_link

    @property
    def class_axes(self) -> int:
        """How many of the output's axes run over classes, and so are not in the target."""
        return 0 if self.likelihood is None else self.likelihood.class_axes

    @property
    def is_location_scale(self) -> bool:
        """Whether the target is modelled as a predicted location plus noise."""
        return self.likelihood is not None and self.likelihood.is_location_scale

    @property
    def output_in_target_units(self) -> bool:
        """Whether the whole output is that location, with no scales beside it."""
        return self.likelihood is not None and self.likelihood.output_in_target_units

    @property
    def learns_noise(self) -> bool:
        """Whether the scale of the noise is one of the loss's parameters."""
        return self.likelihood is not None and self.likelihood.learns_noise

    @property
    def fixed_noise(self) -> Numbers | None:
        """The scale of the noise, if the user fixed it."""
        return None if self.likelihood is None else self.likelihood.fixed_noise

    @property
    def can_be_calibrated(self) -> bool:
        """Whether the right factor would calibrate predictions. Fixed noise prevents that."""
        return False

    @property
    def divergence_hint(self) -> str:
        """A sentence and a space for the error of a fit that diverges, if this loss may be why."""
        return ""

    @property
    def can_be_standardised(self) -> bool:
        """Whether it means the same when the targets and the locations change their units."""
        return False

    @property
    def resists_outliers(self) -> bool:
        """Whether it fits the bulk of real targets, however far out the rest lie."""
        return False

    def rescaled(self, scale: Any) -> "Loss":
        """The same loss for targets that were divided by `scale`: one, or one for each column."""
        return self

    def unscaled(self, value: float, log_scale: float) -> float:
        """A row's loss before its targets were divided by scales whose logs sum to `log_scale`."""
        return value + log_scale

    def __repr__(self) -> str:
        return short_repr(self) if dataclasses.is_dataclass(self) else f"{type(self).__name__}()"


class Likelihood(Loss):
    """A loss that is the negative log-density of the target, given the model's output.

    A subclass defines `distribution`, and `start` if it has parameters to learn.

    >>> from torch.distributions import Exponential
    >>> class Waiting(Likelihood):
    ...     def distribution(self, output):
    ...         return Exponential(rate=output.exp())
    >>> Waiting()(Tensor([0.0]), Tensor([2.0]))
    tensor([2.])
    """

    # `Loss` documents these, and takes its answers from here.
    predicts_labels: ClassVar[bool] = False
    has_binary_labels: ClassVar[bool] = False
    class_axes: ClassVar[int] = 0
    is_location_scale: ClassVar[bool] = False
    output_in_target_units: ClassVar[bool] = False
    learns_noise: ClassVar[bool] = False
    fixed_noise: ClassVar[Numbers | None] = None
    has_log_link: ClassVar[bool] = False
    takes_concentration: ClassVar[bool] = False  # a `log_concentration` overdisperses its counts
    targets_are_values: ClassVar[bool] = True  # else errors and coverage have no meaning
    # What lets a prediction integrate over a Gaussian output more exactly.
    is_elementwise: ClassVar[bool] = False  # each target depends on one output, its own
    has_normal_noise: ClassVar[bool] = False  # it is that output plus normal noise of a fixed sd
    is_softmax: ClassVar[bool] = False  # its classes' probabilities are the last axis's softmax

    @abstractmethod
    def distribution(self, output: Any, /, **learned: Tensor) -> Distribution:
        """The distribution of the targets, with the rows as its first axis."""

    def observed(self, distribution: Distribution, target: Tensor) -> Tensor:
        """The target, reshaped to suit the distribution. It is never broadcast."""
        return in_shape(target, distribution.batch_shape + distribution.event_shape)

    def cdf(self, distribution: Distribution, value: Tensor) -> Tensor:
        """P(target <= value), for any real value. Intervals need it."""
        return distributions.cdf(distribution, value)

    def log_power_integral(self, distribution: Distribution, c: float) -> Tensor:
        """The log of the integral of p**(1 + c), in the batch shape. Robust losses need it."""
        return distributions.log_power_integral(distribution, c)

    def class_probs(self, distribution: Any) -> Tensor:
        """Each class's probability, with the classes last. Only if it `predicts_labels`."""
        return distribution.probs

    def class_count(self, output: Tensor) -> int:
        """The number of classes that an output stands for. Only if it `predicts_labels`."""
        return output.shape[-1]

    def counted(self, observed: Tensor) -> Tensor | None:
        """A mask of the targets that are not padding, or None if there is no padding."""
        return None

    def class_weights(self, observed: Tensor, like: Tensor) -> Tensor:
        """How many times each target counts in training. It is asked only if `weighted`."""
        raise NotImplementedError

    @property
    def weighted(self) -> bool:
        """Whether the classes count unequally in training."""
        return False

    def log_densities(self, distribution: Distribution, observed: Tensor) -> Tensor:
        """Each target's log-density, unweighted, and 0 for padding."""
        counted = self.counted(observed)
        if counted is None:
            return distribution.log_prob(observed)
        return distribution.log_prob(observed.where(counted, 0)).where(counted, 0)

    def read(
        self, output: Any, target: Tensor, /, **learned: Tensor
    ) -> tuple[Distribution, Tensor]:
        """The distribution, and the target in the shape and type that it takes."""
        distribution = self.distribution(output, **learned)
        if isinstance(output, Tensor) and not self.predicts_labels:
            target = target if target.is_floating_point() else target.to(output.dtype)
        return distribution, self.observed(distribution, target)

    def _costs(self, output: Any, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        """The weighted negative log-density of each target, before a row's are summed."""
        distribution, observed = self.read(output, target, **learned)
        costs = -self.log_densities(distribution, observed)
        return costs * self.class_weights(observed, costs) if self.weighted else costs

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return per_row(self._costs(output, target, learned))

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        fitted, observed = self.read(output.detach(), target, **learned)

        def divergence(at: Tensor) -> Tensor:  # its Hessian is the Fisher information
            return kl_divergence(fitted, self.distribution(at, **learned))

        if self.is_log_loss and self.counted(observed) is None:
            with contextlib.suppress(NotImplementedError):
                return hessian_root_times(divergence, output, vectors)
        return super().curvature_root(output, target, vectors, **learned)

    @property
    def is_log_loss(self) -> bool:
        # A subclass that overrides the call, such as a focal loss, may compute anything.
        return type(self).__call__ is Likelihood.__call__ and not self.weighted

    @property
    def likelihood(self) -> "Likelihood":  # type: ignore[override]
        return self


def per_row(values: Tensor) -> Tensor:
    """Sums over every axis but the first."""
    return values if values.ndim == 1 else values.flatten(1).sum(1)


def same_when_squeezed(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes differ only by axes of length 1."""
    return [n for n in first if n != 1] == [n for n in second if n != 1]


def in_shape(target: Tensor, shape: tuple[int, ...], hint: str = "") -> Tensor:
    """`target`, with axes of length 1 added or removed to give it `shape`."""
    if target.shape == shape:
        return target
    if not same_when_squeezed(target.shape, shape):
        raise DataError(
            f"The targets of a batch have shape {tuple(target.shape)}, but the model's output "
            f"calls for {tuple(shape)}. {hint or 'Give the model one output per target.'}"
        )
    return target.reshape(shape)


def single_tensor(output: Any, loss: Loss | str) -> Tensor:
    """The model's output, which is refused unless it is one tensor with rows."""
    if not isinstance(output, Tensor) or output.ndim == 0:
        found = "a scalar" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ModelError(
            f"The model returns {found}, but {loss} needs one tensor with a row per example. "
            "Have forward return that tensor alone."
        )
    return output


def positive_numbers(name: str, given: Any, *, or_zero: bool = False) -> Numbers:
    """A setting as plain data: a number as a float, and a list, array or tensor as a tuple."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple):
        if isinstance(given, Iterable) and not isinstance(given, str):
            raise ObjectiveError(f"{name} must be numbers in a list, in order, not {given!r}.")
        return number(name, given, above=0)
    values = tuple(0.0 if or_zero and x == 0 else number(name, x, above=0) for x in given)
    if not any(values):
        raise ObjectiveError(f"{name} must hold at least one number above 0, not {given!r}.")
    return values


def check_length(name: str, values: Any, wanted: int, things: str) -> None:
    """Refuses a tuple that does not have one value for each of the model's `things`."""
    if isinstance(values, tuple) and len(values) != wanted:
        raise ObjectiveError(
            f"{name} has {len(values)} values, but the model has {wanted} {things}. "
            "Give one for each."
        )
