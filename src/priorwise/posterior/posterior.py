"""The result of a fit."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from priorwise.errors import DataError
from priorwise.network.batches import Batch
from priorwise.network.replica import replicate
from priorwise.network.sources import Source, as_source
from priorwise.objective.block import Block
from priorwise.objective.checks import count, number
from priorwise.objective.losses import Loss
from priorwise.objective.losses.base import single_tensor
from priorwise.objective.priors import Prior
from priorwise.objective.priors.fitted import FittedPrior
from priorwise.posterior import files
from priorwise.posterior.covariance import joint_covariance
from priorwise.posterior.draws import Draws, draw_weights
from priorwise.posterior.metrics import summarise
from priorwise.posterior.prediction import Prediction, prediction
from priorwise.posterior.record import Epoch, Record
from priorwise.posterior.summary import summary

_BATCH_SIZE = 1024


class Posterior:
    """A distribution over a model's weights. `fit` and `load` make one.

    `learned` holds the loss's own parameters, such as a Gaussian's `log_noise`.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Block],
        loss: Loss,
        learned: Mapping[str, Tensor],
        record: Record,
    ) -> None:
        self.blocks, self.loss, self.learned, self.record = tuple(blocks), loss, learned, record
        self._names = [name for name, _ in model.named_parameters()]
        self._model = replicate(model, self.mean).eval()

    def _by_name(self, moment: str) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for q in self.blocks:
            found |= q.split(getattr(q.family, moment)(q))
        return {name: found[name] for name in self._names if name in found}

    @property
    def mean(self) -> dict[str, Tensor]:
        """Each trained parameter's mean, by the model's own names."""
        return self._by_name("mean")

    @property
    def std(self) -> dict[str, Tensor]:
        return self._by_name("std")

    @property
    def factor(self) -> float:
        return self.record.factor

    @property
    def history(self) -> tuple[Epoch, ...]:
        return self.record.history

    @property
    def elbo(self) -> float | None:
        """A Monte Carlo estimate of the lower bound on the log evidence, in nats.

        It is None unless the loss was a log-likelihood, every weight is random, and every
        penalty was a KL to a proper prior: only then is there such a bound.
        """
        return self.record.elbo

    def as_prior(self) -> Prior:
        """This posterior as a prior for more data: `penalty=pw.KL(posterior.as_prior())`."""
        return FittedPrior(self.blocks)

    def covariance(self, *names: str) -> Tensor:
        """The covariance matrix of these parameters, by default all, flattened in that order.

        A log-normal parameter takes part through its logarithm.
        """
        return joint_covariance(self.blocks, names or tuple(self.mean))

    def sample(self, samples: int = 1, *, seed: int | None = None) -> dict[str, Tensor]:
        """Independent draws of each parameter, along a new first axis."""
        seed = int(torch.randint(2**62, ())) if seed is None else count("seed", seed, least=0)
        generator = torch.Generator(self.blocks[0].mu.device).manual_seed(seed)
        return draw_weights(self.blocks, count("samples", samples), generator)

    def mean_model(self) -> nn.Module:
        """A plain copy of the model at the mean weights, in eval mode."""
        return replicate(self._model, {name: mean.clone() for name, mean in self.mean.items()})

    def predict(
        self,
        x: Any,
        samples: int = 32,
        *,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
    ) -> Prediction:
        """Predicts from `samples` draws of the weights, or from their means alone.

        `x` is an array, a tuple or dict of arrays, a Dataset or a DataLoader. The same `seed`
        gives the same draws, whichever rows are predicted together.
        """
        source = as_source(x, self.blocks[0].mu, "the inputs", labelled=False)
        draws = self._draws(samples, mean_weights, seed)
        outputs = [draws(b, self._output) for b in source.batches(count("batch_size", batch_size))]
        if len({output.shape[2:] for output in outputs}) > 1:
            raise DataError(
                "The batches give outputs of different shapes, which cannot be joined. "
                "Pad them to one length, or predict each batch on its own."
            )
        return self._prediction(outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1))

    def evaluate(
        self,
        data: Any,
        samples: int = 32,
        *,
        level: float = 0.9,
        mean_weights: bool = False,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
    ) -> dict[str, float]:
        """`Prediction.metrics` on labelled data, which are read one batch at a time."""
        source = as_source(data, self.blocks[0].mu, "the data")
        draws, level = (
            self._draws(samples, mean_weights, seed),
            number("level", level, above=0, below=1),
        )
        return summarise(
            self._prediction(draws(batch, self._output)).scores(batch.target, level)
            for batch in source.batches(count("batch_size", batch_size))
        )

    def score(self, source: Source, samples: int) -> float:
        """What validation minimises: the predictive NLL, or else the expected loss."""
        draws = self._draws(samples, mean_weights=False, seed=0)

        def row_scores(batch: Batch) -> Tensor:
            losses = draws(batch, lambda output, _: self.loss(output, batch.target, **self.learned))
            if self.loss.is_log_loss:
                return math.log(len(losses)) - (-losses).logsumexp(0)
            return losses.mean(0)

        return float(torch.cat([*map(row_scores, source.batches(_BATCH_SIZE))]).mean())

    def _draws(self, samples: int, mean_weights: bool, seed: int) -> Draws:
        samples, seed = count("samples", samples), count("seed", seed, least=0)
        random = any(q.family.marginal.has_scale for q in self.blocks) and not mean_weights
        return Draws(self._model, self.blocks, samples if random else None, seed)

    def _output(self, output: Any, others: dict[str, Tensor]) -> Tensor:
        return single_tensor(output, self.loss)

    def _prediction(self, outputs: Tensor) -> Prediction:
        return prediction(outputs, self.loss, self.learned, self.record.target_axes)

    def save(self, path: str | os.PathLike) -> None:
        """Writes one safetensors file. An earlier file stays whole until the new one is."""
        files.write(
            path, files.Saved(self._model, self.blocks, self.loss, self.learned, self.record)
        )

    def summary(self) -> str:
        return summary(self.blocks, self.mean, self.std, self.loss, self.learned, self.record)

    __repr__ = summary


def load(
    path: str | os.PathLike, model: nn.Module, *, loss: Any = None, family: Any = None
) -> Posterior:
    """Opens a saved posterior for a model of the same architecture, on that model's device.

    The file holds no code, so a `loss` or `family` of your own must be passed again.
    """
    return Posterior(*files.read(path, model, loss, family))
