"""`laplace`: a linearised Gaussian around a model that was trained elsewhere."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from priorwise.curvature import GaussianPrior, linearise
from priorwise.curvature.evidence import Evidence
from priorwise.curvature.rows import weighted_sample
from priorwise.data.batches import Batch
from priorwise.data.sketch import sketch
from priorwise.engine.default_posterior.steering import fitted_loss_params
from priorwise.engine.objective import bind, without_prefix
from priorwise.engine.options import Options
from priorwise.engine.run import Data, Run
from priorwise.errors import ObjectiveError
from priorwise.models.inspection.info import ModelInfo
from priorwise.models.language import with_few_logits
from priorwise.models.replica import call, replicate, reset_to_eval
from priorwise.objective.block import Block, Site, per_weight
from priorwise.objective.families import Dirac, Linearised, as_family
from priorwise.objective.losses import Loss
from priorwise.objective.spectral import Exact, SpectralCovariance
from priorwise.posterior.contents import Contents, Record
from priorwise.posterior.outputs import SampledModel
from priorwise.posterior.predictor import predict
from priorwise.results import Posterior

_RESIDUAL_ROWS, _VALIDATION_ROWS, _VALIDATION_DRAWS = 4_096, 2_048, 32
_FEWEST_UNITS = 8  # with fewer, a column's size says little about its input's units
_USUAL_RATIO = 3.0  # between the sizes of a matrix's columns, if their inputs have like units
_LOG_GAINS = torch.arange(-60.0, 20.0, 0.1, dtype=torch.float64, device="cpu")
_LOG_NOISES = torch.arange(-2.0, 18.0, 0.05, dtype=torch.float64, device="cpu")
_LOG_SCALE_SD = 2.0  # the sd of a log-scale around its best earlier guess
_NARROWING = 4.0  # of that sd around the evidence's choice, since validation rows may be few
_NOISE_POWERS = {"log_noise": 1, "log_concentration": -2}  # of the noise's sd, in each parameter
_SEARCH_STEPS, _MOST_MOVES = (0.7, 0.35, 0.12), 12


def laplace(
    trained: nn.Module,
    data: Any,
    validation: Any = None,
    random: Any = None,
    *,
    loss: Any = None,
    family: Any = None,
    sample_weight: Any = None,
    seed: int = 0,
) -> Posterior:
    """A posterior for a trained model, whose mean is the model's weights exactly as they are.

    It is the linearised Gaussian, `pw.families.Linearised`. Each layer's prior is centred on 0 and
    scaled by the evidence, so the units of the data and of the weights do not matter.

    >>> x = torch.linspace(-1, 1, 40)[:, None]
    >>> line = nn.Linear(1, 1)
    >>> line.weight.data, line.bias.data = torch.tensor([[2.0]]), torch.tensor([1.0])
    >>> p = laplace(line, (x, 2 * x + 1 + 0.1 * (99 * x).sin())).predict([[0.0], [9.0]])
    >>> p.mean.flatten().tolist(), bool(p.model_std[1] > 5 * p.model_std[0])
    ([1.0, 19.0], True)

    Args:
        data: what the model was trained on, in any form that `fit` takes.
        validation: other data, on which the prior's scale and a learned noise are then tuned.
        random: name patterns, or "last" for the last layer. By default, every parameter that
            requires a gradient, or all if none does. The rest stay fixed.
        loss: the likelihood, as in `fit`. A noise that is not given is estimated.
        family: a `pw.families.Linearised`, to set its structure, rank or rows.
        sample_weight: how many times each example counted.
        seed: fixes a loader's shuffling and augmentation.
    """
    chosen = as_family("linearised" if family is None else family)
    if not isinstance(chosen, Linearised):
        raise ObjectiveError(f"laplace gives a linearised Gaussian. For {chosen!r}, use pw.fit.")
    given = {"validation": validation, "random": random, "sample_weight": sample_weight}
    options = Options(
        loss=loss, factor=1.0, pretrained=False, distributed=False, seed=seed, **given
    )
    run = Run.begin(_unfrozen(trained), options)
    with run.isolated():
        rows = run.read(data)
        info = run.inspect(rows)
        objective = bind(info, options, rows)
        points = _at_the_weights(info, objective.loss, run, rows)
        points = dataclasses.replace(points, learned=without_prefix(objective.loss_params))
        return Posterior(_fitted(points, info, rows, chosen))


def _unfrozen(model: nn.Module) -> nn.Module:
    """The model, or a trainable copy of one that was frozen whole for inference."""
    if not isinstance(model, nn.Module) or any(p.requires_grad for p in model.parameters()):
        return model
    with torch.inference_mode(False):
        found = {
            n: p.detach().clone() for n, p in model.named_parameters() if p.is_floating_point()
        }
        return replicate(model, found)


def _at_the_weights(info: ModelInfo, loss: Loss, run: Run, rows: Data) -> Contents:
    """The trained weights as points: a block of those that will be random, and one of the rest."""
    blocks = []
    for is_random in (True, False):
        named = info.weights if info.random is None else info.random
        if sites := tuple(site for site in info.sites if (site.name in named) == is_random):
            mu = torch.cat([info.weights[site.name].flatten() for site in sites])
            blocks.append(Block(Dirac(), sites, mu, torch.zeros_like(mu)))
    batch, judge = info.batch, "the evidence" if rows.validation is None else "validation"
    record = Record(
        penalty=f"a KL to a normal prior, scaled by {judge}",
        factor=1.0,
        rows=rows.training.rows,
        epochs=0,
        seed=run.seed,
        target_axes=batch.target.ndim,
        inputs=len(batch.args),
        batching=batch.batching,
        columns=rows.columns,
        ending="own loop",
        input_sketch=sketch(batch),
    )
    return Contents(reset_to_eval(replicate(info.model, {})), blocks, loss, {}, record)


class _Residuals(NamedTuple):
    """The model's outputs on some weighted rows, which stand for all the training data."""

    outputs: list[Tensor]
    batches: list[Batch]

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, batches: list[Batch]) -> "_Residuals":
        return cls([call(model, batch.map(Tensor.clone)) for batch in batches], batches)

    def joined(self) -> "_Residuals":
        """The same as one batch, if the batches' shapes allow it."""
        if len({output.shape[1:] for output in self.outputs}) > 1:
            return self
        parts = zip(*((batch.target, batch.weight) for batch in self.batches), strict=True)
        target, weight = map(torch.cat, parts)
        return _Residuals([torch.cat(self.outputs)], [Batch((), {}, target, weight)])

    def total(self, per_row: Callable[[Tensor, Tensor], Tensor]) -> float:
        """The weighted sum over the rows of a function of the output and the target."""
        pairs = zip(self.outputs, self.batches, strict=True)
        terms = (per_row(output, b.target) * cast(Tensor, b.weight) for output, b in pairs)
        return math.fsum(float(term.sum()) for term in terms)


def _fitted(points: Contents, info: ModelInfo, rows: Data, family: Linearised) -> Contents:
    loss, q, residuals = points.loss, points.blocks[0], None
    if points.learned:
        sample = weighted_sample(rows.training, _RESIDUAL_ROWS)
        residuals = _Residuals.of(points.model, sample).joined()
        first = residuals.batches[0]
        counted = first.weight > 0  # type: ignore[operator]
        seen = [each[counted] for each in (residuals.outputs[0], first.target, first.weight)]  # type: ignore[index]
        learned = fitted_loss_params(loss, *seen) if loss.likelihood else loss.start(*seen[:2])
        points = dataclasses.replace(points, learned=learned)
    offsets = q.location - per_weight([site.centre for site in q.sites], q.sites, q.mu)
    scales = [
        _prior_sds(site, offset)
        for site, offset in zip(q.sites, q.split(offsets).values(), strict=True)
    ]
    prior = GaussianPrior(per_weight(scales, q.sites, q.mu))
    block = linearise(
        info.model, q.sites, loss, points.learned, rows.training, prior, family=family
    )
    covariance = SpectralCovariance.of(block)
    covariance, log_noise = _by_evidence(covariance, offsets, points, residuals)

    def candidate(log_scale: float = 0.0, log_growth: float = 0.0) -> Contents:
        """The posterior with a wider prior, and then with both it and the noise grown."""
        scaled = covariance.rescaled(math.exp(log_scale + log_growth), math.exp(-2 * log_growth))
        learned = _noisier(points, log_noise + log_growth)
        blocks = [family.block(q.mu, scaled), *points.blocks[1:]]
        return dataclasses.replace(points, blocks=blocks, learned=learned)

    moves = () if rows.validation is None else _by_validation(candidate, points, info, rows)
    return _with_prior_in_sites(candidate(*moves))


def _prior_sds(site: Site, offset: Tensor) -> Tensor | float:
    """The trained weights' own size, which has their units. Outlying columns have their own."""
    if site.positive:
        return offset.abs().clamp(min=1.0)
    if not offset.any():
        return site.spread
    ratios = offset.new_ones(())
    if offset.ndim == 2 and len(offset) >= _FEWEST_UNITS:
        logs = offset.norm(dim=0).log()
        logs = (logs - logs[logs.isfinite()].mean()).nan_to_num(0.0, 0.0, 0.0)
        ratios = nn.functional.softshrink(logs, math.log(_USUAL_RATIO)).exp()
    return ratios * (offset / ratios).norm() / math.sqrt(site.size)


def _noisier(contents: Contents, log_growth: float) -> dict[str, Tensor]:
    """The loss's parameters, with a learned noise so much larger."""
    return {n: v + _NOISE_POWERS.get(n, 0) * log_growth for n, v in contents.learned.items()}


def _learns_noise(contents: Contents) -> bool:
    return contents.loss.learns_noise or "log_concentration" in contents.learned


def _by_evidence(
    covariance: SpectralCovariance, offsets: Tensor, points: Contents, residuals: _Residuals | None
) -> tuple[SpectralCovariance, float]:
    """The covariance with the most evidence, and the log of how much the noise has to grow.

    One scale for all the layers is found first, with the noise, and then each layer's near it.
    """
    parts, loss = Evidence.of_parts(covariance, offsets), points.loss
    # Labels that are fitted with confidence have no curvature, so the evidence cannot see that
    # they rule out a prior narrower than the weights themselves.
    log_gains = _LOG_GAINS[_LOG_GAINS > -1e-6] if loss.predicts_labels else _LOG_GAINS
    whole, gains = Evidence.joined(parts), log_gains.exp()
    log_noises = fit = _LOG_NOISES.new_zeros(1)
    shares, targets = torch.ones_like(gains), 0.0
    if residuals and _learns_noise(points):
        log_noises = _LOG_NOISES
        losses = (functools.partial(loss, **_noisier(points, n)) for n in log_noises.tolist())
        fit = -log_noises.new_tensor([*map(residuals.total, losses)])
        targets = residuals.total(lambda output, _: output.new_tensor(output[0].numel()))
        if not isinstance(covariance.parts[0], Exact):
            shares = whole.sampled_share(gains, targets)
    log_scales = log_gains / 2 + log_noises[:, None]
    scores = whole.log(gains * shares, shares * (-2 * log_noises).exp()[:, None]) + fit[:, None]
    scores += targets * (shares.log() + 1 - shares) / 2 + _log_hyperprior(log_scales)
    row, column = divmod(int(scores.nan_to_num(-math.inf).argmax()), len(gains))
    log_noise, log_scales, share = float(log_noises[row]), log_scales[row], float(shares[column])
    curvature, near = (
        share * math.exp(-2 * log_noise),
        _log_hyperprior(log_scales - log_scales[column]),
    )
    best = [int((part.log(share * gains, curvature) + near).argmax()) for part in parts]
    if targets:  # the mean stays where it is, so what it has memorised is an error beside the noise
        memorised = sum(
            part.memorised(share * gains[at]) for part, at in zip(parts, best, strict=True)
        )
        log_noise = math.log(math.exp(2 * log_noise) + share**2 * memorised / targets) / 2
    return covariance.rescaled(log_scales[best].exp().tolist(), curvature), log_noise


def _log_hyperprior(log_ratio: Any) -> Any:
    """The log-density of a scale's ratio to a guess, which decides where the data cannot."""
    return -((log_ratio / _LOG_SCALE_SD) ** 2) / 2


def _by_validation(
    candidate: Callable[..., Contents], points: Contents, info: ModelInfo, rows: Data
) -> Sequence[float]:
    """The arguments of the `candidate` that predicts the validation rows best."""
    loss, source = points.loss, rows.validation
    assert source is not None
    if loss.likelihood is None:
        raise ObjectiveError(
            f"{loss!r} is not a likelihood, so it cannot score error bars. Leave `validation` out, "
            "or give a loss such as pw.losses.Gaussian() or pw.losses.Categorical()."
        )
    source.check_targets(lambda target: loss.check_targets(info.output, target))
    batches = [*with_few_logits(weighted_sample(source, _VALIDATION_ROWS), points.model, loss)]

    @functools.cache
    def score(at: tuple[float, ...]) -> float:
        model = SampledModel(candidate(*at), _VALIDATION_DRAWS, 0)
        total = sum(float(predict(model, [b]).log_prob(b.target).sum()) for b in batches)
        return (
            -math.inf
            if math.isnan(total)
            else total + sum(_log_hyperprior(_NARROWING * move) for move in (sum(at), at[1]))
        )

    # A compass search. The noise's own axis is the difference of the two arguments' axes.
    axes = [(1, 0), (0, 1), (-1, 1)] if _learns_noise(points) else [(1, 0)]
    best: tuple[float, ...] = (0.0, 0.0)
    for step in _SEARCH_STEPS if _learns_noise(points) else _SEARCH_STEPS[:-1]:
        for _ in range(_MOST_MOVES):
            around = [
                tuple(round(b + sign * step * a, 6) for b, a in zip(best, axis, strict=True))
                for axis in axes
                for sign in (1, -1)
            ]
            if (better := max([best, *around], key=score)) == best:
                break
            best = better
    return best


def _with_prior_in_sites(contents: Contents) -> Contents:
    """The same, with the chosen prior's sd as each site's `spread`, which plots draw."""
    q, *rest = contents.blocks
    sds = q.split(q.extras["scale"])
    sites = tuple(
        dataclasses.replace(
            site, spread=float(sds[site.name].square().mean().sqrt()) or site.spread
        )
        for site in q.sites
    )
    return dataclasses.replace(contents, blocks=[dataclasses.replace(q, sites=sites), *rest])
