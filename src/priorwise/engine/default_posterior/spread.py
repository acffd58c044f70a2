"""Scales a linearised Gaussian's covariance until it covers the errors on held-out rows.

Under the training prior, the covariance is too narrow away from the data: weight decay has removed
the units that could have bent the function there. Held-out rows cannot show that, since they lie
among the others. So for numbers this takes, of all the priors and scales that predict them about
equally well, the one that is widest far away. For labels it scores a few made-up rows beside them,
which are far away and have labels that cannot be known.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from priorwise.curvature import GaussianPrior, Jacobians, linearise, output_moments
from priorwise.data.batches import Batch
from priorwise.data.folds import HeldOut
from priorwise.data.sources import DataSource
from priorwise.engine.default_posterior.relevance import Kernel, is_affordable, relevances
from priorwise.engine.default_posterior.steering import LEAST_NOISE, fitted_loss_params, repetition
from priorwise.engine.hooks.baseline import Gain, gain_of
from priorwise.errors import DataError
from priorwise.models.units import Units
from priorwise.objective.block import Site, per_weight
from priorwise.objective.distributions import SharedStudentT
from priorwise.objective.losses import Loss
from priorwise.objective.spectral import SpectralCovariance
from priorwise.posterior.linearised import Marginals
from priorwise.posterior.prediction.marginal import TAIL_DF, MarginalOutputs, marginal_prediction


class _Grid(NamedTuple):
    """The `Spread`s to try. `widest` bounds the product: the variance far from the data."""

    widths: tuple[float, ...]
    scales: tuple[float, ...]
    widest: float


_SCALES = tuple(10 ** (third / 3) for third in range(-12, 4))
_FOR_LOGITS = _Grid((1e1, 1e3, 1e5), _SCALES, math.inf)
_FOR_LOCATIONS = _Grid(
    (3.0, 30.0, 300.0), tuple(2 ** (third / 3) for third in range(-24, 10)), 64.0
)
_FOR_OTHERS = _Grid((3.0,), _SCALES[6:], 30.0)  # a log rate or a scale must not run away
_CONCENTRATIONS = tuple(2.0**power for power in range(-3, 17))
# An interpolant's prior variance over its targets' variance, and its noise's over that. With more,
# the variance would lie nearly all at the edges, and a search for an optimum would look only there.
_AMPLITUDES = tuple(2 ** (third / 3) for third in range(11))
_NUGGETS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_MORE_NOISE = tuple(2 ** (half / 2) for half in range(9))  # factors on its variance
_TAIL_DFS = (4.0, 6.0, 10.0, 30.0, 1_000.0)  # the last stands for none
_TAIL_NATS = 2.0  # heavier tails are taken unless the rows speak against them by more
# Few rows are the ones that miss the rare, costly mistakes, so these two fall for many rows: the
# nats that a wider spread may cost each row, and the share of unfamiliar rows to expect.
_TOLERATED_NATS, _UNFAMILIAR_SHARE, _MANY_ROWS = 0.045, 0.03, 600
_WORST_NLL = 12.5  # of one label, so that no one row decides
_TRAINING_ROWS = 512  # that a noise is measured on
_ENOUGH_ROWS = 200  # once so many are measured, the other folds are not linearised


@dataclass(frozen=True)
class Spread:
    """The covariance  scale * (GGN / repetition + prior precision / width)^-1,  and its noise.

    `loss_params` hold the noise, at which the GGN is taken.
    `tail_df` makes predictions Student-t, with the same variance.
    `relevances` multiply each parameter's prior sd, if there are any.
    `log_concentration` makes predicted counts negative binomial.
    """

    width: float = 1.0
    scale: float = 1.0
    repetition: float = 1.0
    loss_params: Mapping[str, Tensor] = field(default_factory=dict)
    tail_df: float | None = None
    beats_constant: bool | None = None  # on the held-out rows, if they are enough to tell
    relevances: Sequence[float] = ()
    log_concentration: Tensor | None = None

    def prior(self, given: GaussianPrior, sites: Sequence[Site]) -> GaussianPrior:
        """The prior to linearise under, given the one of training."""
        if not self.relevances:
            return given
        return GaussianPrior(given.scale * per_weight(self.relevances, sites, given.scale))

    def of(self, covariance: SpectralCovariance) -> SpectralCovariance:
        """Rescales the covariance of that prior and the plain GGN."""
        curvature = 1 / (self.scale * self.repetition)
        return covariance.rescaled(math.sqrt(self.width * self.scale), curvature)

    def inflated(self, covariance: float, noise: float) -> "Spread":
        """The spread with the covariance, and the noise's variance, so many times as large."""
        log_noise = self.loss_params["log_noise"] + math.log(noise) / 2
        return dataclasses.replace(
            self,
            width=self.width * covariance,
            repetition=self.repetition * covariance / noise,
            loss_params={**self.loss_params, "log_noise": log_noise},
        )

    def learned(self) -> dict[str, Tensor]:
        """The loss's parameters, as the posterior holds them."""
        learned = dict(self.loss_params)
        if self.tail_df:
            learned[TAIL_DF] = learned["log_noise"].new_tensor(self.tail_df).log()
        if self.log_concentration is not None:
            learned["log_concentration"] = self.log_concentration
        return learned

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds, which are the constructor's arguments."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}


class Copy(NamedTuple):
    """A trained copy's parameters and buffers, and the data with its fold at no weight."""

    weights: Mapping[str, Tensor]
    data: DataSource
    member: int


class Copies(NamedTuple):
    """A copy for each fold, and the loss's parameters that the first was trained with."""

    each: Sequence[Copy]
    loss_params: Mapping[str, Tensor]


def curvature_loss(loss: Loss) -> Loss:
    """The loss whose curvature shapes the covariance."""
    return _Undecided(loss) if loss.predicts_labels else loss


class _Undecided(Loss):
    """A classification loss with the curvature that it has between equally likely classes.

    At a label that is predicted with confidence the real loss is flat. It would let the logit vary
    so widely that its sign changed, which the loss in fact forbids.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __call__(self, output: Tensor, target: Tensor, /, **learned: Tensor) -> Tensor:
        return self._loss(output, target, **learned)

    def curvature_root(
        self, output: Tensor, target: Tensor, vectors: Tensor, /, **learned: Tensor
    ) -> Tensor:
        possible = output.where(output.isinf(), 0.0)  # -inf is a masked class
        return self._loss.curvature_root(possible, target, vectors, **learned)


class Calibrator:
    """Chooses the `Spread` of one model, loss and prior, from copies and their held-out rows."""

    def __init__(self, jacobians: Jacobians, loss: Loss, prior: GaussianPrior, rows: int) -> None:
        self._jacobians, self._loss, self._prior = jacobians, loss, prior
        self._caution = min(1.0, _MANY_ROWS / rows)
        assert loss.likelihood is not None
        self._has_tails = (
            loss.learns_noise and loss.is_log_loss and loss.likelihood.has_normal_noise
        )
        self._has_dispersion = loss.is_log_loss and loss.likelihood.takes_concentration
        self.suits_interpolants = (
            self._has_tails and not prior.earlier and is_affordable(jacobians, rows)
        )

    @torch.no_grad()
    def spread(self, trained: Copies, held_out: HeldOut) -> tuple[Spread, Tensor]:
        """The spread, and the least NLL of each measured row, times its weight."""
        copies, loss_params = trained
        loss, output = self._loss, self._outputs(copies, held_out)
        if loss.learns_noise:
            loss_params = self._with_noise(copies, output, held_out)
        grid = _FOR_LOCATIONS if loss.output_in_target_units else _FOR_OTHERS
        grid = _FOR_LOGITS if loss.predicts_labels else grid
        if loss.likelihood is not loss:  # a robust loss, whose outliers must not widen anything
            grid = _Grid(_FOR_OTHERS.widths, (1.0,), math.inf)
        repeated = repetition(loss, loss_params, output, held_out)
        gain = gain_of(output[None], held_out.batches, loss, loss_params)
        verdict = gain and gain.is_clear
        spreads = [
            Spread(width, 1.0, repeated, loss_params, beats_constant=verdict)
            for width in grid.widths
        ]
        rows, tolerance = held_out.first_folds(_ENOUGH_ROWS), self._caution * _TOLERATED_NATS
        if loss.predicts_labels:
            rows, tolerance = self._with_unfamiliar(rows), 0.0
        pairs = zip(spreads, self._marginals(copies, rows, spreads), strict=True)
        tried: list[tuple[Spread, Tensor]] = []
        for spread, marginals in pairs:
            scales = [scale for scale in grid.scales if scale * spread.width <= grid.widest]
            scored = _with_tails if self._has_tails else self._scored
            scored = self._with_dispersion if self._has_dispersion else scored
            tried += scored(spread, scales, marginals, rows)
        tolerated, least = _tolerated([nlls for _, nlls in tried], rows, tolerance)
        return max((tried[index][0] for index in tolerated), key=lambda s: s.width * s.scale), least

    @torch.no_grad()
    def interpolant_spread(
        self, trained: Copies, held_out: HeldOut
    ) -> tuple[Spread, Tensor] | None:
        """The same for copies that pass through their rows, which `suits_interpolants` must allow.

        It is for rows that lie far apart, so that those held out are as unfamiliar as new ones. The
        spread is then that of a Gaussian process with the copies' kernel.
        """
        jacobians, loss, copies = self._jacobians, self._loss, trained.each
        kernels = []
        for weights, data, member in copies:
            jacobians.load(weights)
            kernels.append(Kernel.of(jacobians, self._prior.scale, _rows_seen(data, member)))
        if not (gains := relevances(kernels)):
            return None
        output = self._outputs(copies, held_out)
        unit = {"log_noise": torch.zeros_like(loss.start(output, held_out.target)["log_noise"])}
        repeated = repetition(loss, unit, output, held_out)
        spreads = [Spread(1 / share, 1.0, repeated, unit, relevances=gains) for share in _NUGGETS]
        size = float(held_out.target.to(output).var(0, correction=0).mean()) or 1.0
        tried, scores = [], list[Tensor]()
        for spread, found in zip(spreads, self._marginals(copies, held_out, spreads), strict=True):
            noises = [size * amplitude / spread.width for amplitude in _AMPLITUDES]
            errors, variances = _errors_and_variances(found, held_out)
            scaled = torch.stack([noise * (variances + 1) for noise in noises])
            nlls = _best_tails(errors, scaled, held_out, repeated)[1]
            tried += [(spread.inflated(each, each), each * variances, each) for each in noises]
            scores += nlls
        (index, *_), least = _tolerated(scores, held_out, 0.0)
        # So few rows may have missed the worst errors. The noise takes what margin they allow.
        best, variances, noise = tried[index]
        scaled = torch.stack([variances + more * noise for more in _MORE_NOISE])
        tail_df, nlls = _best_tails(errors, scaled, held_out, repeated)
        more = _MORE_NOISE[_tolerated([*nlls], held_out, _TOLERATED_NATS / 2)[0][-1]]
        return dataclasses.replace(best.inflated(1.0, more), tail_df=tail_df), least

    def gain(self, trained: Copies, held_out: HeldOut) -> Gain | None:
        """What the copies' means gain over a constant on the held-out rows, however few."""
        output = self._outputs(trained.each, held_out)
        return gain_of(output[None], held_out.batches, self._loss, {}, fewest_rows=2)

    def _with_noise(
        self, copies: Sequence[Copy], output: Tensor, held_out: HeldOut
    ) -> dict[str, Tensor]:
        """The loss's parameters, with a noise between the held-out and the training errors.

        A linear smoother of leverage h has squared errors of 1 / (1 - h) and of 1 - h times the
        noise's variance on those, so their geometric mean is the noise.
        """
        loss, (weights, data, member) = self._loss, copies[0]
        outside = fitted_loss_params(loss, output, held_out.target, held_out.weight)
        self._jacobians.load(weights)
        inside = self.training_log_noise(data, member, outside["log_noise"])
        log_ratio = (inside - outside["log_noise"]).clamp(math.log(LEAST_NOISE), 0.0)
        return outside | {"log_noise": outside["log_noise"] + log_ratio / 2}

    @torch.no_grad()
    def training_log_noise(self, data: DataSource, member: int, otherwise: Tensor) -> Tensor:
        """The noise that suits the present weights' errors on some of the rows that they saw."""
        if not (batches := _rows_seen(data, member)):
            return otherwise
        output = torch.cat([*map(self._jacobians.output, batches)])
        target = torch.cat([batch.target for batch in batches])
        weight = torch.cat([batch.weight for batch in batches])  # type: ignore[misc]
        return fitted_loss_params(self._loss, output, target, weight)["log_noise"]

    def _with_unfamiliar(self, rows: HeldOut) -> HeldOut:
        more = rows.with_unfamiliar(self._caution * _UNFAMILIAR_SHARE)
        try:
            self._jacobians.output(more.batches[-1])
        except DataError:  # the model takes no such inputs
            return rows
        return more

    def _outputs(self, copies: Sequence[Copy], held_out: HeldOut) -> Tensor:
        """Each row's output under the copy that was not trained on it."""
        outputs: list[Tensor] = []
        for fold, batches in held_out.by_fold():
            self._jacobians.load(copies[fold].weights)
            outputs += map(self._jacobians.output, batches)
        return torch.cat(outputs)

    def _marginals(
        self, copies: Sequence[Copy], held_out: HeldOut, spreads: Sequence[Spread]
    ) -> list[Marginals]:
        """The same with its covariance, under each of `spreads`."""
        jacobians, loss = self._jacobians, curvature_loss(self._loss)
        found: list[list[tuple[Tensor, Tensor]]] = [[] for _ in spreads]
        for fold, batches in held_out.by_fold():
            weights, data, member = copies[fold]
            jacobians.load(weights)
            prior = spreads[0].prior(self._prior, jacobians.sites)
            given = jacobians.sites, loss, spreads[0].loss_params, data, prior
            covariance = SpectralCovariance.of(linearise(jacobians, *given, member=member))
            for (moments, spread), batch in itertools.product(
                zip(found, spreads, strict=True), batches
            ):
                moments.append(output_moments(jacobians, spread.of(covariance), batch.unlabelled()))
        return [
            Marginals(*(torch.cat(part)[None] for part in zip(*each, strict=True)))
            for each in found
        ]

    def _with_dispersion(
        self, spread: Spread, scales: Sequence[float], marginals: Marginals, rows: HeldOut
    ) -> Iterator[tuple[Spread, Tensor]]:
        """Like `_scored` for counts, with a concentration from these rows if they call for one."""
        output = marginals.means[0]

        def at_the_means(each: Spread) -> float:
            nlls = self._loss(output, rows.target, **each.learned())
            return float((nlls @ rows.weight).nan_to_num(math.inf))

        def at_best(each: Spread, *tried: float) -> float:
            scored = self._scored(each, tried, marginals, rows)
            return min(float(nlls @ rows.weight) for _, nlls in scored)

        logs = output.new_tensor(_CONCENTRATIONS).log()
        others = [dataclasses.replace(spread, log_concentration=each) for each in logs]
        place = min(range(len(others)), key=lambda index: at_the_means(others[index]))
        if at_the_means(others[place]) < at_the_means(spread) - _TAIL_NATS:
            # Some of the errors are the model's, which a larger concentration leaves to it.
            totals = [(at_best(each, 1.0), each) for each in others[place : place + 3 : 2]]
            totals.append((at_best(spread, 1.0, max(scales)) - _TAIL_NATS, spread))
            spread = min(totals, key=operator.itemgetter(0))[1]
        return self._scored(spread, scales, marginals, rows)

    def _scored(
        self, spread: Spread, scales: Sequence[float], marginals: Marginals, rows: HeldOut
    ) -> Iterator[tuple[Spread, Tensor]]:
        """The spread at each scale, with the rows' NLLs."""
        loss, target = self._loss, rows.target
        worst = _WORST_NLL * target[0].numel() if loss.predicts_labels else math.inf
        unscaled = MarginalOutputs(marginals, loss, Units(), draws=0, draw=NotImplemented)
        for scale in scales:
            outputs = unscaled.scaled(scale)
            prediction = marginal_prediction(outputs, loss, spread.learned(), target.ndim)
            nlls = prediction.log_prob(target).neg().nan_to_num(worst).clamp(max=worst)
            yield dataclasses.replace(spread, scale=scale), nlls


def _rows_seen(data: DataSource, member: int) -> list[Batch]:
    """Some of the rows that have weight for this member, with that weight."""
    found = []
    for batch in data.sample(_TRAINING_ROWS, _TRAINING_ROWS):
        weight = data.like.new_ones(batch.rows) if batch.weight is None else batch.weight
        weight = weight if weight.ndim == 1 else weight[:, member]
        if (kept := weight > 0).any():
            found.append(batch._replace(weight=weight).map(operator.itemgetter(kept)))
    return found


def _tolerated(nlls: Sequence[Tensor], rows: HeldOut, tolerance: float) -> tuple[list[int], Tensor]:
    """Which of these sets of NLLs are within so many nats a row of the best, and that, weighted."""
    weight = rows.weight / rows.weight.mean()
    means = (torch.stack([*nlls]) @ weight / rows.rows).nan_to_num(math.inf)
    tolerated = (means <= means.min() + tolerance).nonzero().flatten().tolist()
    return tolerated, weight * nlls[int(means.argmin())]


def _errors_and_variances(marginals: Marginals, rows: HeldOut) -> tuple[Tensor, Tensor]:
    mean = marginals.means[0]
    variances = marginals.covariances[0].diagonal(dim1=-2, dim2=-1).reshape(mean.shape)
    return rows.target.reshape(mean.shape) - mean, variances


def _with_tails(
    spread: Spread, scales: Sequence[float], marginals: Marginals, rows: HeldOut
) -> Iterator[tuple[Spread, Tensor]]:
    """Like `_scored` for a normal noise, with the tails that suit the errors."""
    errors, model = _errors_and_variances(marginals, rows)
    noise = spread.loss_params["log_noise"].mul(2).exp()
    variances = torch.stack([scale * model + noise for scale in scales])
    tail_df, nlls = _best_tails(errors, variances, rows, spread.repetition)
    for scale, each in zip(scales, nlls, strict=True):
        yield dataclasses.replace(spread, scale=scale, tail_df=tail_df), each


def _best_tails(
    errors: Tensor, variances: Tensor, rows: HeldOut, repeated: float
) -> tuple[float | None, Tensor]:
    """The degrees of freedom, and under them the rows' NLLs at each of several sets of variances.

    A network's errors are far larger in some places than in others that look alike, and a scale
    from few rows is itself uncertain. Both give the errors heavier tails than a Gaussian's.
    """
    errors, groups = errors.expand_as(variances), len(rows.groups.unique())
    most = math.inf if groups > _TAIL_DFS[-2] else max(_TAIL_DFS[0], groups - 1)
    nlls = {}
    for df in (df for df in _TAIL_DFS if df <= most):
        law = SharedStudentT(errors.new_tensor(df), errors, (variances * (1 - 2 / df)).sqrt())
        nlls[df] = (
            -law.log_prob(torch.zeros_like(errors)).reshape(len(errors), rows.rows, -1).sum(2)
        )
    totals = {df: float((each @ rows.weight).min()) / repeated for df, each in nlls.items()}
    df = min((df for df in totals if totals[df] <= min(totals.values()) + _TAIL_NATS), default=4.0)
    return df if df < _TAIL_DFS[-1] else None, nlls[df]
