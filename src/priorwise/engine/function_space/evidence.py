"""Chooses a process's free settings, and the loss's noise, by the evidence of some rows.

Around a function, any loss is nearly a normal one, with a *working* target and noise for each
output. For other losses the function and the settings are updated in turn, as in iteratively
reweighted least squares.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from priorwise.curvature.jacobians import each_output
from priorwise.errors import ObjectiveError
from priorwise.models.units import Affine
from priorwise.objective.losses import Loss
from priorwise.objective.priors.gaussian_process import GaussianProcess, Kernel

_STARTING_LENGTHS = (1.0, 0.2, 0.04)  # times the typical ones, since the evidence has several peaks
_MOST_SEPARATE_LENGTHS, _ROWS_PER_LENGTH = 32, 3
_LOG_SPREAD = 1.5  # of a weak prior on each setting, for when the rows are very few
_LOG_RANGE, _LEAST_NOISE = 7.0, 1e-3
_ITERATIONS, _ROUNDS, _NEWTON_STEPS = 25, 4, 16
_LONGEST_STEP, _LEAST_CURVATURE = 4.0, 1e-4


@dataclass(frozen=True)
class OutputProcess:
    """The prior on the model's outputs in training: `mean` plus `gains` times draws of `process`.

    It takes inputs in the user's units. `target` holds the units of the outputs, and `constant`
    serves if the process has no mean.
    """

    process: GaussianProcess
    gains: Tensor
    constant: Tensor
    target: Affine

    def mean(self, x: Tensor) -> Tensor:
        """The mean, as (row, output)."""
        given, shape = self.process.mean, (len(x), len(self.gains))
        if given is None:
            return self.constant.expand(shape)
        values = torch.as_tensor(given(x) if callable(given) else given).to(x)
        values = values.reshape(len(x), -1) if values.ndim and len(values) == len(x) else values
        if values.shape not in ((), (len(x), 1), shape):
            raise ObjectiveError(
                f"For {len(x)} rows the process's mean has shape {tuple(values.shape)}. Have it "
                f"return shape {shape}."
            )
        return (values.expand(shape) - self.target.shift.flatten()) / self.target.scale.flatten()


class Evidence:
    """The evidence of some rows, which are on the host and in float64.

    `x` is in the user's units, and flat. `output` shows the shape of the model's.
    """

    def __init__(
        self,
        loss: Loss,
        x: Tensor,
        target: Tensor,
        weight: Tensor,
        output: Tensor,
        units: Affine | None,
    ) -> None:
        self._loss, self._x, self._target, self._weight = loss, x, target, weight[:, None]
        self._shape, self._units = (len(x), *output.shape[1:]), units or Affine.identity()
        self._is_location = loss.output_in_target_units
        zero = x.new_zeros(len(x), output[0].numel())
        self._constant, self._sizes = zero[0], torch.ones_like(zero[0])
        if self._is_location:
            sds, self._constant = torch.std_mean(target.reshape(zero.shape).to(x), 0, correction=0)
            self._sizes = sds.where(sds > 0, 1.0)
        self._learned = loss.start((self._constant + zero).view(self._shape), target)
        for _ in range(0 if self._is_location else _NEWTON_STEPS):
            working, noise = self._working(self._constant + zero)
            self._constant = (self._constant + (working / noise).sum(0) / (1 / noise).sum(0)) / 2

    def best(self, given: GaussianProcess) -> tuple[OutputProcess, dict[str, Tensor]]:
        """The prior with all its settings, and the loss's parameters if they are a noise."""
        sizes = self._sizes * self._units.scale.flatten()
        size = float(sizes.log().mean().exp())
        has_amplitude = any(k.amplitude is not None for term in given.terms for k in term)
        gains = 1 / self._units.scale.flatten().expand_as(sizes)
        gains = gains if has_amplitude else gains * sizes / size
        settings = _Settings(given, self._x, size, len(sizes) * self._loss.learns_noise)
        prior = OutputProcess(given, gains, self._constant, self._units)
        mean = function = prior.mean(self._x)
        starts = [*settings.starts()]
        for _ in range(1 if self._is_location else _ROUNDS):
            if not self._is_location:
                function = self._mode(settings.process(starts[0]), gains, mean, function)
            working, noise = self._working(function)
            found = [self._climb(settings, each, gains, working - mean, noise) for each in starts]
            starts = [min(found, key=lambda pair: pair[0])[1]]
        prior = dataclasses.replace(prior, process=settings.process(starts[0], is_final=True))
        if not self._loss.learns_noise:
            return prior, {}
        log_noise, change = self._learned["log_noise"], settings.log_noise(starts[0])
        change = change.view_as(log_noise) if log_noise.numel() > 1 else change.mean()
        return prior, {"log_noise": log_noise + change}

    def optimum(
        self, prior: OutputProcess, learned: Mapping[str, Tensor], x: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The best of all functions for these rows, at inputs `x`, and a row's noise variance."""
        self._learned |= learned
        mean = prior.mean(self._x)
        function = mean if self._is_location else self._mode(prior.process, prior.gains, mean, mean)
        working, noise = self._working(function)
        variances = prior.gains[:, None, None] ** 2
        matrix = variances * prior.process.covariance(self._x, self._x) + noise.T.diag_embed()
        weights = torch.linalg.solve(matrix, (working - mean).T)
        changes = prior.process.covariance(x, self._x) @ weights.T * prior.gains**2
        return prior.mean(x) + changes, 1 / (1 / noise).mean(0)

    def _working(self, function: Tensor) -> tuple[Tensor, Tensor]:
        """The targets and noise variances of the normal loss that is like the real one here."""
        output = function.reshape(self._shape).detach().requires_grad_()
        roots = self._loss.curvature_root(
            output.detach(), self._target, each_output(output), **self._learned
        )
        curvature = roots.square().sum(0).view_as(function)
        if self._is_location:
            curvature = curvature.mean(0).clamp(min=1e-30)
            return self._target.reshape(function.shape).to(function), 1 / (curvature * self._weight)
        costs = self._loss(output, self._target, **self._learned)
        curvature = curvature.clamp(min=_LEAST_CURVATURE)
        step = torch.autograd.grad(costs.sum(), output)[0].view_as(function) / curvature
        # A long step is shortened by a higher curvature, which keeps the gradient.
        excess = (step.abs() / _LONGEST_STEP).clamp(min=1)
        return function - step / excess, 1 / (curvature * excess * self._weight)

    def _mode(
        self, process: GaussianProcess, gains: Tensor, mean: Tensor, function: Tensor
    ) -> Tensor:
        prior = gains[:, None, None] ** 2 * process.covariance(self._x, self._x)
        for _ in range(_NEWTON_STEPS // 2):  # half steps, since a softmax's outputs move together
            working, noise = self._working(function)
            weights = torch.linalg.solve(prior + noise.T.diag_embed(), (working - mean).T)
            function = (function + mean + (prior @ weights[..., None])[..., 0].T) / 2
        return function

    def _climb(
        self, settings: "_Settings", start: Tensor, gains: Tensor, errors: Tensor, noise: Tensor
    ) -> tuple[float, Tensor]:
        """The least negative log evidence near `start`, and where it is."""

        def cost(values: Any) -> tuple[float, Any]:
            at = torch.tensor(values, requires_grad=True, device="cpu")
            prior = gains[:, None, None] ** 2 * settings.process(at).covariance(self._x, self._x)
            total = prior + (noise * (2 * settings.log_noise(at)).exp()).T.diag_embed()
            with torch.no_grad():
                lower, failed = torch.linalg.cholesky_ex(total)
                if failed.any():
                    return 1e30, 0 * values
                inverse = torch.cholesky_inverse(lower)
                weights = inverse @ errors.T[..., None]
                value = (weights[..., 0] * errors.T).sum() / 2
                value += lower.diagonal(dim1=1, dim2=2).log().sum()
            weak = settings.weak_prior(at)
            (weak + ((inverse - weights * weights.mT) * total).sum() / 2).backward()
            return float(value + weak.detach()), at.grad.numpy()  # type: ignore[union-attr]

        if not len(start):
            return 0.0, start
        from scipy.optimize import minimize  # slow to import

        options = {"maxiter": _ITERATIONS, "ftol": 1e-5}
        found = minimize(cost, start.numpy(), jac=True, bounds=settings.bounds, options=options)
        return found.fun, torch.from_numpy(found.x)


class _Settings:
    """A process's free settings as one vector: the logarithms of their ratios to typical values.

    It ends in one such number for each of so many `noises`.
    """

    def __init__(self, given: GaussianProcess, x: Tensor, size: float, noises: int) -> None:
        self._given, self._x, self._noises = given, x, noises
        self._typical: dict[tuple[int, int, str], tuple[slice, Tensor]] = {}
        self._count = 0
        for at, term in enumerate(given.terms):
            if all(kernel.amplitude is None for kernel in term):
                self._add((at, 0, "amplitude"), x.new_tensor([size]), 1)
            for place, kernel in enumerate(term):
                if kernel.length_scale is None and not callable(kernel.kind):
                    lengths = _typical_lengths(kernel, x)
                    is_few = len(lengths) <= min(_MOST_SEPARATE_LENGTHS, len(x) / _ROWS_PER_LENGTH)
                    self._add((at, place, "length_scale"), lengths, len(lengths) if is_few else 1)
        self.bounds = [(-_LOG_RANGE, _LOG_RANGE)] * self._count
        self.bounds += [(math.log(_LEAST_NOISE), 1.0)] * noises

    def _add(self, key: tuple[int, int, str], typical: Tensor, count: int) -> None:
        self._typical[key] = slice(self._count, self._count + count), typical
        self._count += count

    def starts(self) -> Iterator[Tensor]:
        spans = [span for key, (span, _) in self._typical.items() if key[2] == "length_scale"]
        for share in _STARTING_LENGTHS if spans else (1.0,):
            start = self._x.new_zeros(self._count + self._noises)
            start[self._count :] = math.log(0.3)
            for span in spans:
                start[span] = math.log(share)
            yield start

    def weak_prior(self, at: Tensor) -> Tensor:
        return (at[: self._count] / _LOG_SPREAD).square().sum() / 2

    def log_noise(self, at: Tensor) -> Tensor:
        return at[self._count :] if self._noises else at.new_zeros(1)

    def process(self, at: Tensor, is_final: bool = False) -> GaussianProcess:
        """The process at these values, which if `is_final` become plain numbers."""
        chosen: dict[tuple[int, int], dict[str, Any]] = {}
        for (term, place, name), (span, typical) in self._typical.items():
            value: Any = typical * at[span].exp()
            if is_final:
                value = tuple(value.tolist()) if len(value) > 1 else value.item()
            chosen.setdefault((term, place), {})[name] = value

        def changed(kernel: Kernel, settings: Mapping[str, Any]) -> Kernel:
            return dataclasses.replace(kernel, origin=kernel.inputs(self._x).mean(0), **settings)

        return self._given.with_terms(
            [
                [
                    changed(kernel, chosen.get((term, place), {}))
                    for place, kernel in enumerate(each)
                ]
                for term, each in enumerate(self._given.terms)
            ]
        )


def _typical_lengths(kernel: Kernel, x: Tensor) -> Tensor:
    """Length scales at which two typical rows are moderately correlated."""
    sds = kernel.inputs(x).std(0, correction=0)
    sds = torch.ones_like(sds) if kernel.kind == "periodic" else sds.where(sds > 0, 1.0)
    return sds * math.sqrt(len(sds))
