"""The inputs at which a network is compared with a process, and the process at them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from priorwise.data.batches import Batch, as_tensor
from priorwise.engine.function_space.evidence import OutputProcess
from priorwise.errors import ObjectiveError
from priorwise.models.units import Affine

_LEAST_NUGGET, _LOOSEST_GUIDE = 1e-4, 1e-2  # shares of the prior's variance
_MOST_GIVEN_POINTS, _NEIGHBOURS = 4_096, 6


class Inputs:
    """Converts between the model's one input and flat rows in the user's units, on the host."""

    def __init__(self, batch: Batch, units: Affine | None) -> None:
        tensors = [*batch.args, *batch.kwargs.values()]
        is_one = not batch.ragged_rows and len(tensors) == 1 and tensors[0].layout == torch.strided
        if not (is_one and tensors[0].is_floating_point()):
            raise ObjectiveError(
                "FunctionKL measures distances between inputs, so the model must take one dense "
                "tensor of real numbers. Join or embed the inputs first, or use pw.KL."
            )
        self._batch, self._like = batch.unlabelled(), tensors[0]
        self._units = units or Affine.identity()

    def flat(self, batch: Batch) -> Tensor:
        (x,) = (*batch.args, *batch.kwargs.values())
        return (self._units.shift + self._units.scale * x.cpu().double()).reshape(len(x), -1)

    def batch(self, flat: Tensor) -> Batch:
        x = self._units.standardised(flat.view(-1, *self._like.shape[1:]), self._like.dtype)
        return self._batch.map(lambda _: x.to(self._like.device))


def sampler(given: Any, x: Tensor) -> Callable[[int], Tensor]:
    """What gives about so many context inputs, for the user's `context` and training inputs `x`."""
    columns = x.shape[1]
    if callable(given):
        return lambda count: _points(given(count), columns)
    if given is None:
        low, high = x.aminmax(dim=0)
        margin = (high - low) / (2 * columns)  # so the volume grows two or three times
        low, high = low - margin, high + margin
    elif isinstance(given, tuple) or (isinstance(given, list) and len(given) == 2):
        low, high = _bounds(given, columns)
    else:
        points = _points(given, columns)
        return lambda count: points
    if columns > SobolEngine.MAXDIM:
        return lambda count: low.lerp(high, torch.rand(count, columns, device="cpu").double())
    engine = SobolEngine(columns, scramble=True, seed=int(torch.randint(2**31, (), device="cpu")))
    return lambda count: low.lerp(high, engine.draw(count, dtype=torch.float64).cpu())


def between(points: Tensor, count: int) -> Tensor:
    """Inputs like new rows: each lies part of the way from one of `points` to a near one."""
    starts = points[torch.randint(len(points), (count,), device="cpu")]
    sds = points.std(0, correction=0)
    sds = sds.where(sds > 0, 1.0)
    distances = torch.cdist((starts - points[0]) / sds, (points - points[0]) / sds)
    near = distances.topk(min(_NEIGHBOURS, len(points)), largest=False).indices
    return starts.lerp(points[near[:, -1]], torch.rand_like(starts[:, :1]))


def _numbers(given: Any) -> Tensor:
    try:
        values = as_tensor(given, torch.float64).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        values = torch.tensor(torch.nan)
    if not (values.numel() and values.isfinite().all()):
        raise ObjectiveError(
            "context must hold finite numbers: an array of inputs, a tuple (low, high), or a "
            "function from a number of rows to such an array."
        )
    return values


def _bounds(given: Any, columns: int) -> tuple[Tensor, Tensor]:
    ends = [_numbers(each).flatten() for each in given]
    fits = len(ends) == 2 and all(len(each) in (1, columns) for each in ends)
    if not (fits and (ends[0] <= ends[1]).all()):
        raise ObjectiveError(
            f"As bounds, context must be (low, high) with low <= high, each a number or one for "
            f"each of the {columns} columns. Give single inputs as an array."
        )
    return ends[0].expand(columns), ends[1].expand(columns)


def _points(given: Any, columns: int) -> Tensor:
    points = torch.atleast_1d(_numbers(given))
    if points[0].numel() != columns or len(points) > _MOST_GIVEN_POINTS:
        raise ObjectiveError(
            f"context has shape {tuple(points.shape)}. Give at most {_MOST_GIVEN_POINTS:,} rows "
            f"of {columns} numbers each, like the inputs, or bounds as a tuple (low, high)."
        )
    return points.reshape(len(points), columns)


class Quadratic(NamedTuple):
    """The cost  |whitening (f - centre) / sds|**2 / 2  of the model's outputs f on `batch`."""

    batch: Batch
    centre: Tensor
    sds: Tensor
    whitening: Tensor | None

    def cost(self, output: Tensor) -> Tensor:
        errors = (output.reshape(self.centre.shape) - self.centre) / self.sds
        return self._whitened(errors).square().sum() / 2

    def root(self, jacobian: Tensor) -> Tensor:
        """Rows whose outer products sum to its curvature, for a (row, output, weight) array."""
        return self._whitened((jacobian / self.sds[:, None].to(jacobian.device)).flatten(1)).view(
            -1, jacobian.shape[-1]
        )

    def _whitened(self, values: Tensor) -> Tensor:
        return (
            values
            if self.whitening is None
            else self.whitening.to(values.device).to(values) @ values
        )


class Context:
    """A process at the inputs `x`, which as the model takes them are `batch`.

    It includes white noise, of variance `nugget` at each. Without that the divergence would be
    infinite, since no network lies exactly in the process's span (Cinquin and Bamler, 2025).
    """

    def __init__(
        self,
        prior: OutputProcess,
        x: Tensor,
        batch: Batch,
        like: Tensor,
        nugget: Tensor | None = None,
    ) -> None:
        self._prior, self.x, self.batch, self._like = prior, x, batch, like
        matrix = prior.process.covariance(x, x)
        self._variance = float(matrix.diagonal().mean())
        least, identity = _LEAST_NUGGET * self._variance, torch.diag(x.new_ones(len(x)))
        nugget = x.new_tensor(least) if nugget is None else nugget.clamp(min=least)
        lower, failed = torch.linalg.cholesky_ex(matrix + nugget * identity)
        if failed:
            raise ObjectiveError(
                f"The covariances of {prior.process!r} are not positive definite, so it is no "
                "Gaussian process. Check the kernel: it gives similarities, not distances."
            )
        self._whitening = torch.linalg.solve_triangular(lower, identity, upper=False)

    def with_nugget(self, nugget: Tensor | None) -> "Context":
        return Context(self._prior, self.x, self.batch, self._like, nugget)

    def misfit(self, output: Tensor, guide: "Quadratic") -> Tensor:
        """The squared distance of each input's outputs from the guide's, as a nugget."""
        errors = (output.reshape(guide.centre.shape) - guide.centre).cpu().double()
        return (errors / self._prior.gains).square().mean(1)

    def norm(self, weight: float) -> "Quadratic":
        """`weight` times half the outputs' squared norm in the process's Hilbert space."""
        parts = self._prior.mean(self.x), self._prior.gains / weight**0.5, self._whitening
        return Quadratic(self.batch, *(each.to(self._like) for each in parts))

    def guide(self, values: Tensor, variances: Tensor) -> "Quadratic":
        """A pull of each output towards its value, as strong as a row's with such a noise."""
        prior = self._variance * self._prior.gains**2
        sds = variances.minimum(_LOOSEST_GUIDE * prior).sqrt()
        return Quadratic(self.batch, values.to(self._like), sds.to(self._like), None)

    def conditional(self, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The process at `x` given the `output` at the context.

        Returns its means, its variances, and the weights of the context's outputs in those means.
        """
        prior = self._prior
        along = prior.process.covariance(x, self.x) @ self._whitening.T
        left = prior.process.covariance(x, x).diagonal() - along.square().sum(1)
        weights, centre = along @ self._whitening, prior.mean(self.x)
        means = prior.mean(x) + weights @ (output.to(x).reshape(centre.shape) - centre)
        return means, left.clamp(min=0)[:, None] * prior.gains**2, weights
