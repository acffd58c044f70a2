"""`certify`: trains a prior on some rows, and a posterior that minimises a bound on the rest."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from priorwise._util.checks import count, number
from priorwise._util.randomness import derive_seed
from priorwise.certification.bounds import held_out_bound, pac_bayes_bound
from priorwise.certification.certificate import Certificate
from priorwise.certification.risk import (
    checked,
    choose_risk,
    estimate_risk,
    refuse_mixed_rows,
    risk_at_means,
)
from priorwise.certification.rows import all_rows, as_data, augmented, split
from priorwise.certification.training import gaussian_kl, minimise_bound
from priorwise.data.batches import Batch, column_names
from priorwise.engine.options import Options
from priorwise.engine.run import Run
from priorwise.errors import ObjectiveError, warn
from priorwise.models.inspection.info import BATCH_SIZE
from priorwise.models.inspection.pretrained import detect_pretrained, is_freshly_initialised
from priorwise.models.replica import call, replicate
from priorwise.objective.losses import as_loss, default_loss
from priorwise.posterior.contents import Contents
from priorwise.results import Posterior
from priorwise.training.fit import fit

_PRIOR_SCALES = (1.0, 0.3, 0.03)  # times the sds of the first fit
_MONTE_CARLO_SHARE = 0.2  # of delta
_DRAWS_PER_ROOT_ROW = 64  # the Monte Carlo error then shrinks as the sample's does
_CHOOSING_SHARE = 1 / 16  # of the draws, for each candidate
_TRIAL_ROWS = 256


def certify(
    model: nn.Module,
    data: Any,
    *,
    delta: float = 0.05,
    seed: int = 0,
    risk: Callable[[Any, Tensor], Tensor] | None = None,
    risk_range: tuple[float, float] = (0.0, 1.0),
    prior_share: float = 0.7,
    copies: str | None = None,
    draws: int | None = None,
    augment: Callable[[Any], Any] | None = None,
    loss: Any = None,
    pretrained: Any = None,
    random: Any = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    progress: bool = True,
) -> Certificate:
    """Trains a posterior, and bounds its risk on new data with probability 1 - `delta`.

    A Gaussian fit to some of the rows becomes the prior. On the rest, a posterior minimises the
    PAC-Bayes-kl bound (Perez-Ortiz et al., 2021). The bound is for one draw of the weights. It
    assumes independent rows, of which `model` and any preprocessing know nothing yet.

    Args:
        data: as for `fit`. It is read into memory, and a loader must not augment or resample.
        delta: the chance that the bound is wrong. It covers the sample, the Monte Carlo estimate
            and the choice among priors.
        seed: fixes the split and the result. Trying several spends a `delta` on each.
        risk: a function of (output, target) with one value per row. By default, the error rate.
        risk_range: the values that `risk` can never leave.
        prior_share: the share of the rows that train the prior.
        copies: "drop" if rows were repeated, or "keep" if independent rows may be alike. By
            default a few rows with copies are charged the largest risk, and many are refused.
        draws: of the weights, for the Monte Carlo estimate. More make the bound a little tighter.
        augment: a function of a batch's inputs, for the training of the prior alone.
        loss, pretrained, random, epochs, batch_size, lr, progress: as for `fit`, which trains the
            prior. Give `pretrained` for a model that was trained before, on other rows.
    """
    delta = number("delta", delta, above=0, below=1)
    prior_share = number("prior_share", prior_share, above=0, below=1)
    if augment is not None and not callable(augment):
        raise ObjectiveError(f"augment must be a function of a batch's inputs, not {augment!r}.")
    draws = None if draws is None else count("draws", draws)
    # Made-up data may come from the very stream that this seed starts, and the split must not.
    seed = derive_seed(count("seed", seed, least=0))
    options = Options(batch_size=batch_size, seed=seed, distributed=False)
    run = Run.begin(model, options)
    with run.isolated():
        parts = split(all_rows(run.source(data, lambda batch, _: batch)), prior_share, copies)
        example = next(run.read(as_data(parts.prior)).training.batches(_TRIAL_ROWS))
        output = _output(model, example)
        loss = default_loss(output, parts.prior.target) if loss is None else as_loss(loss)
        learned = loss.start(output, example.target)
        measure = choose_risk(risk, risk_range, loss, output, example.target, learned)
        risk_at_start = functools.partial(measure, output, **learned)
        for part in (parts.prior, parts.bound):
            loss.check_targets(output, part.target)
        checked(risk_at_start(example.target), measure)
        if pretrained is None and _looks_trained(model, risk_at_start, example.target):
            warn(
                "The model looks trained already. If it has seen any of these rows, the "
                "certificate is void: give a fresh model. If not, say so with pretrained=True."
            )

        # All that the prior learns from is in `parts.prior`, its standardisation included.
        for_prior: Any = as_data(parts.prior)
        if augment is not None:
            for_prior = augmented(parts.prior, augment, batch_size or BATCH_SIZE)
        fitted = fit(
            model,
            for_prior,
            loss=loss,
            family="gaussian",
            pretrained=pretrained,
            random=random,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            distributed=False,
            progress=progress,
        )
        first, source = fitted.contents, fitted.source(as_data(parts.bound))
        example = next(fitted.source(as_data(example)).batches(_TRIAL_ROWS))
        refuse_mixed_rows(first.model, example)
        record = dataclasses.replace(first.record, columns=column_names(data), elbo=None)
        priors = {s: _narrowed(dataclasses.replace(first, record=record), s) for s in _PRIOR_SCALES}

        def bound(risk: float, kl: float) -> float:
            share = (1 - _MONTE_CARLO_SHARE) / len(priors)
            return pac_bayes_bound(parts.charged(risk), kl, source.rows, share * delta)

        draws = draws or math.ceil(_DRAWS_PER_ROOT_ROW * math.sqrt(source.rows))

        def guessed_bound(candidate: tuple[float, Contents]) -> float:
            scale, q = candidate
            estimate = estimate_risk(q, measure, source, math.ceil(_CHOOSING_SHARE * draws))
            return bound(estimate.mean, gaussian_kl(q.blocks, priors[scale].blocks))

        # The bound holds for all posteriors at once, so any choice among them is free.
        output = first.units.outputs(_output(first.model, example))
        surrogate, rows = measure.surrogate(output, example.target) or loss, all_rows(source)
        candidates = [
            (scale, minimise_bound(prior, rows, measure, surrogate, bound, batch_size))
            for scale, prior in priors.items()
        ]
        scale, chosen = min([*candidates, *priors.items()], key=guessed_bound)

        # These draws are new, so the choice knows nothing of their luck.
        estimate = estimate_risk(chosen, measure, source, draws)
        upper = estimate.upper(_MONTE_CARLO_SHARE * delta)
        kl = gaussian_kl(chosen.blocks, priors[scale].blocks)
        held_out_risk = parts.charged(risk_at_means(first, measure, source))
    return Certificate(
        bound=measure.in_units(bound(upper, kl)),
        delta=delta,
        risk=measure.name,
        posterior=Posterior(chosen),
        prior=Posterior(priors[scale]),
        prior_rows=parts.prior.rows,
        prior_scale=scale,
        rows=source.rows,
        copied_rows=parts.copied,
        empirical_risk=measure.in_units(parts.charged(estimate.mean)),
        empirical_bound=measure.in_units(parts.charged(upper)),
        draws=len(estimate.values),
        kl=kl,
        choices=len(priors),
        held_out_risk=measure.in_units(held_out_risk),
        held_out_bound=measure.in_units(
            held_out_bound(held_out_risk, source.rows, delta, is_binary=measure.is_binary)
        ),
    )


@torch.no_grad()
def _output(model: nn.Module, batch: Batch) -> Any:
    return call(replicate(model, {}).eval(), batch.map(torch.clone))


def _looks_trained(model: nn.Module, risk: Callable[[Tensor], Tensor], target: Tensor) -> bool:
    """Whether the weights show training, or they are not fresh and far beat chance."""
    if detect_pretrained(model).pretrained:
        return True
    if all(is_freshly_initialised(p.detach()) for p in model.parameters() if p.ndim > 1):
        return False
    shuffled = target[torch.randperm(len(target), device=target.device)]
    found, chance = (float(risk(each).mean()) for each in (target, shuffled))
    return found < chance / 2 and chance - found > 2 * math.sqrt(chance / len(target))


def _narrowed(prior: Contents, scale: float) -> Contents:
    blocks = [dataclasses.replace(q, sigma=q.sigma * scale) for q in prior.blocks]
    return dataclasses.replace(prior, blocks=blocks)
