"""The automatic factor."""

import warnings

import pytest
import torch
from problems import blobs, fit, flat, job_of, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.engine.hooks.calibration import calibration
from priorwise.engine.objective import without_prefix
from priorwise.engine.step import Step


def noisy_labels(rows, seed):
    x, y = blobs(rows, seed)
    generator = torch.Generator().manual_seed(seed)
    x = torch.cat([x, torch.randn(rows, 16, generator=generator)], 1)
    wrong = torch.rand(rows, generator=generator) < 0.3
    return x, torch.where(wrong, torch.randint(3, (rows,), generator=generator), y)


def noisy_quantities(rows, seed):
    x, y = noisy_labels(rows, seed)
    return x, y - 1.0


def rule(model, data, **options):
    return fit(model, data, epochs=0, **options).factor


@pytest.mark.parametrize(("rows", "outputs"), [(noisy_labels, 3), (noisy_quantities, 1)])
def test_it_rises_where_the_rule_would_overfit(rows, outputs):
    model, data, test = mlp(20, 64, 64, outputs), rows(250, 0), rows(2000, 1)
    start = rule(model, data)
    chosen, fixed = (fit(model, data, factor=factor, epochs=800) for factor in (None, start))
    assert chosen.factor > 2 * start
    assert chosen.evaluate(test)["nll"] < min(1.25, fixed.evaluate(test)["nll"] - 0.2)
    assert f"factor   {chosen.factor:g}" in chosen.summary()


def test_it_falls_where_the_rule_is_underconfident():
    x = torch.randn(1500, 2)
    data, model = (x, (x[:, 0] * x[:, 1] > 0).long()), mlp(2, 32, 2)
    assert fit(model, data, epochs=60).factor < rule(model, data) / 2


def test_copies_of_a_row_are_held_out_together():
    x, y = noisy_labels(150, 0)
    model, data = mlp(20, 64, 64, 3), (x.repeat(4, 1), y.repeat(4))
    assert fit(model, data, epochs=300).factor > 3 * rule(model, data)


def test_the_training_loss_is_that_of_the_rows_that_count():
    history = fit(mlp(20, 4, 3), noisy_labels(1000, 0), epochs=100).history
    assert history[55].loss == pytest.approx(history[65].loss, rel=0.08)


def test_stopping_before_all_rows_count_is_told():
    model, data, stop = mlp(20, 8, 3), noisy_labels(250, 0), lambda state: True
    with pytest.warns(UserWarning, match="before it had trained on the 50 rows"):
        fit(model, data, callbacks=stop)
    with warnings.catch_warnings(action="error"):
        fit(model, data, callbacks=stop, validation=noisy_labels(30, 1))


def test_held_out_rows_count_in_the_end():
    """Each row has an embedding of its own, which only that row can teach."""
    model = nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    nn.init.normal_(model[0].weight, std=0.01)
    x, y = torch.arange(200), torch.randint(2, (200,))
    fitted = []
    posterior = fit(
        model, (x, y), family="dirac", epochs=500, callbacks=lambda state: fitted.append(state)
    )
    assert fitted[50].posterior.evaluate((x, y))["accuracy"] < 0.95
    assert posterior.evaluate((x, y))["accuracy"] > 0.99


def test_a_loader_is_steered_by_validation_or_else_keeps_the_rule():
    model, data = mlp(20, 64, 3), noisy_labels(256, 0)
    loader, held_out = (DataLoader(TensorDataset(*d), 128) for d in (data, noisy_labels(200, 1)))
    factors = []
    options = {"epochs": 200, "callbacks": lambda state: factors.append(state.factor)}
    fit(model, loader, validation=held_out, **options)
    assert factors[-1] > 2 * rule(model, data)
    assert fit(model, loader, epochs=200).factor == rule(model, data)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": pw.losses.Gaussian(noise=0.01)},
        {"loss": pw.losses.GammaRobust(pw.losses.Gaussian(), 1.2)},
        {"sample_weight": torch.arange(250.0)},
    ],
    ids=["fixed noise", "robust", "weighted"],
)
def test_where_calibration_says_nothing_it_is_the_rule(options):
    model, data = mlp(20, 16, 1), noisy_quantities(250, 0)
    start = rule(model, data, **options)
    chosen, fixed = (fit(model, data, factor=f, epochs=200, **options) for f in ("auto", start))
    assert torch.equal(flat(chosen.mean), flat(fixed.mean))


def test_it_tunes_a_given_penalty_only_if_asked():
    model, data, penalty = mlp(20, 16, 3), noisy_labels(250, 0), pw.KL("-10*abs(theta)")
    assert rule(model, data, penalty=penalty) == 1
    assert rule(model, data, penalty=penalty, factor="auto") == rule(model, data) < 1


@pytest.mark.parametrize(
    ("loss", "shape", "targets"),
    [
        (pw.losses.Categorical(), (3,), lambda: torch.randint(3, (50,))),
        (pw.losses.Categorical(dim=1, ignore_index=2), (2, 4), lambda: torch.randint(3, (50, 4))),
        (pw.losses.Bernoulli(), (2,), lambda: torch.randint(2, (50, 2))),
        (pw.losses.Gaussian(), (2,), lambda: torch.randn(50, 2)),
        (pw.losses.Laplace(noise="input"), (4,), lambda: torch.randn(50, 2)),
    ],
    ids=["classes", "padded", "binary", "gaussian", "laplace"],
)
def test_the_calibration_gap_agrees_with_torchs_distributions(loss, shape, targets):
    model = nn.Sequential(*mlp(4, 8, torch.Size(shape).numel()), nn.Unflatten(1, shape))
    x, y = torch.randn(50, 4), targets()
    job = job_of(model, (x, y), loss=loss, family="dirac", factor=1)
    found = calibration(Step(job), list(job.data.training.batches(20)))
    law = loss.distribution(model(x), **without_prefix(job.objective.loss_params))
    if loss.predicts_labels:
        counted = (y != 2) | (len(shape) == 1)
        met = -law.log_prob(y.where(counted, 0).float())[counted]
        expected = law.entropy()[counted].sum()
    else:
        met, expected = (y - law.mean) ** 2 / law.variance / 2, y.numel() / 2
    assert found[:2] == pytest.approx((met.clamp(max=12.5).sum().item(), float(expected)), rel=1e-4)
