"""The bounded loss that a certificate is about, and its Monte Carlo estimate under a posterior."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from priorwise._util.checks import number
from priorwise.certification.bounds import mean_bound
from priorwise.data.batches import Batch
from priorwise.data.sources import DataSource
from priorwise.errors import ModelError, ObjectiveError
from priorwise.models.replica import call, replicate
from priorwise.models.runners import choose_runner
from priorwise.objective.losses import Likelihood, Loss, as_loss
from priorwise.objective.losses.implied import implied_likelihood
from priorwise.posterior.contents import Contents

_ROWS_PER_DRAW = 32
_MOST_HELD_WEIGHTS = 2**20
_BATCH_SIZE = 1024


class Risk(ABC):
    """A bounded loss, rescaled to give each row a value from 0 to 1."""

    name: str
    limits = (0.0, 1.0)  # what 0 and 1 stand for
    is_binary = False  # whether no value between them can occur

    @abstractmethod
    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        """Each row's risk."""

    @abstractmethod
    def surrogate(self, output: Any, target: Tensor) -> Loss | None:
        """A loss like it that has gradients, if one is known. The arguments are an example."""

    def in_units(self, value: float) -> float:
        """A value from 0 to 1, in the user's units."""
        low, high = self.limits
        return low + (high - low) * value


class ErrorRate(Risk):
    """The share of a row's labels that are not the most probable ones. Padding does not count."""

    name = "error rate"

    def __init__(self, likelihood: Likelihood, target: Tensor) -> None:
        self._likelihood, self.is_binary = likelihood, target[0].numel() == 1

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        probs, labels, shares = self._read(output, target, learned)
        wrong = (probs.argmax(-1) != labels) | probs.isnan().any(-1)
        return (wrong * shares).reshape(len(target), -1).sum(1).clamp(max=1)

    def surrogate(self, output: Any, target: Tensor) -> Loss:
        return _SmoothErrorRate(self)

    def smooth(self, output: Any, target: Tensor, learned: dict[str, Tensor]) -> Tensor:
        """The chance of a wrong label, under probabilities that are sharpened by squaring."""
        probs, labels, shares = self._read(output, target, learned)
        squares = probs.square()
        right = squares.gather(-1, labels[..., None])[..., 0] / squares.sum(-1)
        return ((1 - right) * shares).reshape(len(target), -1).sum(1)

    def _read(
        self, output: Any, target: Tensor, learned: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities, the labels, and each label's share of its row."""
        distribution, observed = self._likelihood.read(output, target, **learned)
        probs, counted = (
            self._likelihood.class_probs(distribution),
            self._likelihood.counted(observed),
        )
        counted = torch.ones_like(observed, dtype=torch.bool) if counted is None else counted
        by_row = counted.reshape(len(target), -1).to(probs.dtype)
        shares = by_row / by_row.sum(1, keepdim=True).clamp(min=1)
        return probs, observed.long().where(counted, 0), shares.view(counted.shape)


class _SmoothErrorRate(Loss):
    def __init__(self, rate: ErrorRate) -> None:
        self._rate = rate

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return self._rate.smooth(output, target, learned)


class FunctionRisk(Risk):
    """A user's function of (output, target), with one value for each row, within `limits`."""

    def __init__(self, function: Callable[[Any, Tensor], Tensor], limits: Any) -> None:
        if not callable(function):
            raise ObjectiveError(f"risk must be a function of (output, target), not {function!r}.")
        if not isinstance(limits, tuple | list) or len(limits) != 2:
            raise ObjectiveError(f"risk_range must be (lowest, highest), not {limits!r}.")
        low = number("The lower end of risk_range", limits[0])
        self.limits = low, number("The upper end of risk_range", limits[1], above=low)
        self._function = function
        name = getattr(function, "__name__", "")
        self.name = f"mean of {name}" if name.isidentifier() else "risk"

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        values, (low, high) = self._function(output, target), self.limits
        if not isinstance(values, Tensor) or values.shape not in {(len(target),), (len(target), 1)}:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
            raise ObjectiveError(
                f"risk must give a tensor with one value per row, but for {len(target)} rows it "
                f"gave {found}. Do not average over rows, and see that the output and the target "
                "have one shape, for instance with output.squeeze(-1)."
            )
        values = values.reshape(-1) if values.is_floating_point() else values.reshape(-1).float()
        return (values - low) / (high - low)

    def surrogate(self, output: Any, target: Tensor) -> Loss | None:
        if not isinstance(output, Tensor):
            return None
        leaf = output.detach().requires_grad_()
        try:
            (gradient,) = torch.autograd.grad(self(leaf.clone(), target).sum(), leaf)
        except RuntimeError:  # it has no graph, or leaves torch
            return None
        return as_loss(self) if gradient.any() and gradient.isfinite().all() else None


def choose_risk(
    given: Any, limits: Any, loss: Loss, output: Any, target: Tensor, learned: Mapping[str, Tensor]
) -> Risk:
    """The user's risk, or else the error rate of a loss for labels. The rest is an example."""
    if given is not None:
        return FunctionRisk(given, limits)
    likelihood = loss.likelihood
    if likelihood is None and isinstance(output, Tensor) and (target % 1 == 0).all():
        likelihood = implied_likelihood(loss, learned, output, target.ndim)
    if likelihood is None or not likelihood.predicts_labels:
        raise ObjectiveError(
            f"A certificate needs a bounded loss, and {loss!r} predicts no labels. "
            "Give one with values from 0 to 1, such as "
            "risk=lambda output, y: (output.squeeze(-1) - y).abs().clamp(max=1)."
        )
    return ErrorRate(likelihood, target)


class AsPredicted(Loss):
    """A loss or risk of a posterior's raw output, in the user's units and with its noise."""

    def __init__(self, function: Loss | Risk, posterior: Contents) -> None:
        self._function, self._units, self._learned = function, posterior.units, posterior.learned

    def __call__(self, output: Any, target: Tensor, /, **learned: Tensor) -> Tensor:
        return self._function(self._units.outputs(output), target, **self._learned)


def checked(values: Tensor, risk: Risk) -> Tensor:
    """Risks in float64 on the CPU, which are refused unless they lie from 0 to 1."""
    values = values.detach().cpu().double()
    outside = values[~((values >= -1e-6) & (values <= 1 + 1e-6))]
    if len(outside):
        raise ObjectiveError(
            f"The risk of a row is {risk.in_units(float(outside[0])):g}, outside risk_range="
            f"{risk.limits}. Clamp it, or give the range that it can never leave."
        )
    return values.clamp(0, 1)


@torch.no_grad()
def risk_at_means(posterior: Contents, risk: Risk, source: DataSource) -> float:
    """The mean risk of the posterior's own model, which is at its mean weights."""
    risks = AsPredicted(risk, posterior)
    found = (risks(call(posterior.model, b), b.target) for b in source.batches(_BATCH_SIZE))
    return float(torch.cat([checked(each, risk) for each in found]).mean())


@torch.no_grad()
def refuse_mixed_rows(model: nn.Module, batch: Batch) -> None:
    """Refuses a model in eval mode whose output for one row depends on the others."""
    if batch.rows < 3:
        return

    def first_rows(rows: slice) -> Any:
        output = call(replicate(model, {}), batch.select(rows).map(Tensor.clone))
        return output[:2] if isinstance(output, Tensor) else batch.target.new_zeros(1)

    among_all, again, alone = map(first_rows, (slice(None), slice(None), slice(2)))
    size = float(among_all.abs().max())
    if torch.equal(among_all, again) and (among_all - alone).abs().max() > 0.05 * size:
        raise ModelError(
            "In eval mode the model's output for a row depends on the other rows of its batch, so "
            "the rows' risks are not independent. Have batch norms track their statistics, and "
            "standardise with fixed numbers."
        )


class Estimate(NamedTuple):
    """A posterior's mean risk on some rows: that of independent `values`, times `scale`."""

    values: np.ndarray
    scale: float

    @property
    def mean(self) -> float:
        return float(self.values.mean()) * self.scale

    def upper(self, delta: float) -> float:
        """A bound on the exact mean, which holds with probability 1 - delta over the draws."""
        return min(1.0, mean_bound(self.values, delta) * self.scale)


@torch.no_grad()
def estimate_risk(posterior: Contents, risk: Risk, source: DataSource, draws: int) -> Estimate:
    """The risk of a draw from a posterior, averaged over all the rows, from at least `draws` draws.

    The rows are cut into small batches, and every batch meets equally many draws of its own. Each
    gives one value: the batch's summed risk over the size of the largest batch. Given the rows, the
    values are independent and lie from 0 to 1, and their expectations average to the wanted mean
    over `scale`. That is all that `mean_bound` asks, so no draw needs to meet every row. The draws
    come straight from the family, since antithetic pairs would not be independent.
    """
    blocks = [q for q in posterior.blocks if q.family.marginal.has_scale]
    risks = AsPredicted(risk, posterior)
    wanted_size = max(_ROWS_PER_DRAW, math.ceil(source.rows / draws))
    batches = source.epoch(wanted_size)[0]
    per_batch, largest = math.ceil(draws / batches), math.ceil(source.rows / batches)
    rounds = math.ceil(per_batch / max(1, _MOST_HELD_WEIGHTS // sum(q.size for q in blocks)))
    held = math.ceil(per_batch / rounds)

    def draw() -> dict[str, Tensor]:
        flats = (q.family.draw(q, q.family.noise(q, held, None, False)) for q in blocks)
        return {
            n: w for q, flat in zip(blocks, flats, strict=True) for n, w in q.split(flat).items()
        }

    def risks_of(batch: Batch) -> Callable[..., Tensor]:
        return lambda output, _: risks(output, batch.target)

    weights = {name: values.contiguous() for name, values in draw().items()}
    example = next(source.batches(wanted_size))
    runner = choose_runner(posterior.model, weights, None, example, risks_of(example))
    values = []
    for batch in source.batches(wanted_size):
        for _ in range(rounds):
            for name, drawn in draw().items():
                weights[name].copy_(drawn)
            found = runner.outputs(batch.map(Tensor.clone), risks_of(batch))
            values.append(checked(found, risk).sum(1) / largest)
    return Estimate(torch.cat(values).numpy(), batches * largest / source.rows)
