"""The interface between the search and a kind of target, and what its implementations share."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional

from priorwise.objective.losses import Loss
from priorwise.posterior.prediction import Prediction
from priorwise.results import Posterior
from priorwise.tabular.folds import Rows

_LARGEST_LOGARITHM = 20


class Blend(Protocol):
    """A calibrated rule that turns the ensembles' outputs into one prediction."""

    name: ClassVar[str]  # in a saved model

    @property
    def shares(self) -> list[float]:
        """How much each ensemble counts. They sum to 1."""

    def predict(
        self, outputs: Tensor, distance: Tensor, widening: Tensor, posterior: Posterior
    ) -> Prediction:
        """Predicts from `outputs` as (ensemble, draw, row, output).

        `distance` is from `Features.distance`, `widening` is from `Novelty` or `Drift`, and
        `posterior` is the one with the largest share.
        """

    def to_state(self) -> dict[str, Any]:
        """The blend as JSON data."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """The inverse of `to_state`."""


class Task(Protocol):
    """How models are trained, scored and blended for one kind of target.

    Every `outputs` is as (row, output), for the first rows, from the members that left them out.
    """

    target: np.ndarray  # as the models see it
    is_calibrated: ClassVar[bool]

    def objective(self, linear: bool) -> tuple[Loss, int]:
        """The loss that a model trains with, and how many outputs it needs."""

    def responses(self, count: int) -> Tensor:
        """The first rows' targets in the form that `responses` describes."""

    def solve_linear(self, x: np.ndarray, rows: Rows) -> tuple[float, np.ndarray]:
        """Chooses the precision of a Gaussian prior, and fits each member under it.

        The weights are as (member, output, input), with the bias as a last input.
        """

    def score(self, outputs: Tensor) -> float:
        """The loss in nats a row, leaving out the faults that calibration will mend."""

    def costs(self, outputs: Tensor, rows: np.ndarray) -> Tensor:
        """The loss of each of these rows, which need not be the first."""

    def shares(self, outputs: list[Tensor]) -> Tensor:
        """How much each ensemble should count. The linear one is first."""

    def calibrate(
        self, outputs: list[Tensor], seen: list[Tensor], shares: Tensor, widening: Tensor
    ) -> Blend:
        """Fits the blend. `seen` are like `outputs`, but from members that learned those rows.

        `widening` is what `Blend.predict` would be given for each row.
        """


def minimise(cost: Callable[[Tensor], Tensor], size: int) -> tuple[Tensor, float]:
    """The minimiser and the minimum of a function of a few logarithms, by L-BFGS from 0."""

    def with_gradient(values: np.ndarray) -> tuple[float, np.ndarray]:
        point = torch.tensor(values, requires_grad=True)
        value = cost(point)
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    with threadpool_limits(1, user_api="blas"):  # or its threads spin on the cores that torch needs
        found = scipy.optimize.minimize(
            with_gradient,
            np.zeros(size),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_LARGEST_LOGARITHM, _LARGEST_LOGARITHM)] * size,
            options={"maxiter": 60, "ftol": 1e-7},
        )
    return torch.from_numpy(found.x), float(found.fun)


def best_alone(scores: list[float]) -> Tensor:
    """Shares that give everything to the ensemble with the lowest score."""
    return torch.eye(len(scores), dtype=torch.float64)[np.nan_to_num(scores, nan=math.inf).argmin()]


def stack_outputs(outputs: list[Tensor]) -> Tensor:
    """The ensembles' outputs along a new first axis, with zeros for those that a model lacks."""
    width = max(each.shape[-1] for each in outputs)
    return torch.stack([functional.pad(each, (0, width - each.shape[-1])) for each in outputs])
