"""A posterior as a BoTorch model. Only `to_botorch` imports this, since BoTorch is optional."""

import functools
from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from priorwise.data.sketch import made_up_batch
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.replica import call, replicate
from priorwise.posterior.base import BasePosterior
from priorwise.posterior.joint import JointModel

# Rows that coincide, or outnumber the draws, make a covariance singular.
_JITTER = {torch.float64: 1e-8, torch.float32: 1e-5}


class BotorchModel(Model):
    """A surrogate for BoTorch's acquisition functions, whose outputs are jointly Gaussian.

    Like a Gaussian process's, they are the latent function: for labels, the logits.
    """

    def __init__(self, fitted: BasePosterior, samples: int) -> None:
        super().__init__()
        sketch = fitted.record.input_sketch
        self._example = sketch and made_up_batch(sketch, fitted.blocks[0].mu)
        inputs = [*self._example.args, *self._example.kwargs.values()] if self._example else []
        if fitted.record.inputs != 1 or any(
            t.ndim > 2 or not t.is_floating_point() for t in inputs
        ):
            raise ObjectiveError(
                "BoTorch searches over rows of real numbers, so the model must take one tensor "
                "of shape (rows, columns). Have its forward split or reshape that."
            )
        self._fitted, self._joint = fitted, JointModel(fitted, samples)
        self._row_shape = inputs[0].shape[1:] if inputs else None

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    @functools.cached_property
    def num_outputs(self) -> int:
        if not self._example:  # a file from a release that kept no sketch of the inputs
            return self._fitted.learned.get("log_noise", torch.zeros(())).numel()
        with torch.no_grad():
            output = call(replicate(self._fitted.contents.model, {}), self._example)
        return self._joint.locations(output.reshape(len(output), -1)).shape[1]

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """The joint distribution over each set of q rows in `X`, which is (*batch, q, d)."""
        columns = X.shape[-1:].numel() if self._row_shape is None else self._row_shape.numel()
        if X.ndim < 2 or X.shape[-1] != columns:
            raise DataError(f"X must have the shape (..., q, {columns}), not {tuple(X.shape)}.")
        row_shape = (columns,) if self._row_shape is None else self._row_shape
        x = X.reshape(-1, X.shape[-2], *row_shape)
        mean, covariance = self._joint(x)
        extra = _JITTER.get(X.dtype, 0.0) * covariance.diagonal(dim1=1, dim2=2).view_as(mean)
        extra = extra + torch.finfo(torch.float32).tiny ** 0.5
        if observation_noise is True:
            extra = extra + self._noise_std(x).to(mean).reshape(mean.shape).square()
        covariance = covariance + extra.flatten(1).diag_embed()
        if output_indices is not None:
            places = torch.arange(mean[0].numel(), device=mean.device).view_as(mean[0])
            kept = places[:, output_indices].flatten()
            mean, covariance = mean[..., output_indices], covariance[:, kept][:, :, kept]
        mean = mean.to(X).reshape(*X.shape[:-1], -1)
        covariance = covariance.to(X).reshape(*X.shape[:-2], *covariance.shape[1:])
        if isinstance(observation_noise, Tensor):
            covariance = (
                covariance + observation_noise.to(X).expand_as(mean).flatten(-2).diag_embed()
            )
        found = GPyTorchPosterior(_normal(mean, covariance))
        return found if posterior_transform is None else posterior_transform(found)

    def _noise_std(self, x: Tensor) -> Tensor:
        if not self._fitted.loss.is_location_scale:
            raise ObjectiveError(
                f"Under {self._fitted.loss!r} an observation is not the output plus noise. Leave "
                "out observation_noise."
            )
        return self._fitted.predict(x.flatten(0, 1)).noise_std


def _normal(mean: Tensor, covariance: Tensor) -> MultivariateNormal:
    if mean.shape[-1] == 1:
        return MultivariateNormal(mean[..., 0], to_linear_operator(covariance))
    return MultitaskMultivariateNormal(mean, to_linear_operator(covariance))
