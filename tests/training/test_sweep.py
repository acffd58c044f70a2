"""Sweeps, against separate fits and exact posteriors."""

import dataclasses
import importlib

import pytest
import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from torch import nn
from torch.distributions import Laplace, MultivariateNormal, Normal, StudentT

import priorwise as pw
from priorwise.engine.prior_scaling import Stretched
from priorwise.engine.step import Step
from priorwise.errors import DataError, DivergenceError, ObjectiveError
from priorwise.objective.block import Site
from priorwise.objective.families import Gaussian


def sweep(*arguments, **options):
    defaults = {"validation": blobs(seed=1), "epochs": 30, "seed": 0, "progress": False}
    return pw.sweep(*arguments, **defaults | options)


def count_steps(monkeypatch):
    calls, original = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda *both: calls.append(1) or original(*both))
    return calls


def test_members_train_together_as_they_would_alone(monkeypatch):
    model, options = mlp(4, 8, 3).double(), {"family": "dirac", "batch_size": 32}
    calls = count_steps(monkeypatch)
    swept = sweep(model, blobs(), [0.01, 1, 30], [1, 3], penalty=pw.KL(pw.FanIn()), **options)
    assert len(calls) == 30 * 3
    for row, own in zip(swept.table.itertuples(), swept.posteriors, strict=True):
        alone = fit(
            model,
            blobs(),
            penalty=pw.KL(pw.FanIn(row.prior_scale)),
            factor=row.factor,
            validation=blobs(seed=1),
            epochs=30,
            **options,
        )
        torch.testing.assert_close(flat(own.mean), flat(alone.mean))
        assert (own.factor, row.best_epoch) == (row.factor, alone.record.best_epoch)
        assert [e.loss for e in own.history] == pytest.approx([e.loss for e in alone.history])
        assert row.validation == pytest.approx(alone.evaluate(blobs(seed=1))["nll"])
    assert swept.best is swept.posteriors[swept.table.validation.argmin()]


def test_each_member_keeps_its_own_best_epoch_and_noise():
    x = torch.randn(120, 2)
    y = x[:, 0].sin() + 0.3 * torch.randn(120)
    options = {"validation": (x[20:], y[20:]), "epochs": 600}
    weak, strong = sweep(mlp(2, 32, 1), (x[:20], y[:20]), [1e-4, 10], **options).posteriors
    assert weak.record.best_epoch < 300
    assert weak.history[-1].validation > strong.history[-1].validation
    assert weak.learned["log_noise"] < strong.learned["log_noise"] - 0.3


def test_a_plain_model_gets_each_exact_posterior():
    problem = LinearProblem(rows=30)
    data = problem.x, problem.y
    objective = {"loss": pw.losses.Gaussian(noise=0.5), "penalty": pw.KL(Normal(0.0, 1.0))}
    swept = sweep(problem.model, data, [1], [0.05, 2], validation=data, epochs=1000, **objective)
    wide = swept.posteriors[1]
    assert problem.mean_error(wide) < 0.1
    assert problem.sd_error(wide) < 0.05
    narrow = dataclasses.replace(problem, prior_sd=0.05)
    assert narrow.sd_error(swept.posteriors[0]) < 0.3
    assert swept.best is wide
    assert wide.elbo == pytest.approx(problem.log_evidence, abs=1.5)


@pytest.mark.parametrize(
    ("prior", "wider"),
    [
        (Normal(0.5, 1.0), Normal(0.5, 3.0)),
        (Laplace(0.5, 1.0), Laplace(0.5, 3.0)),
        (StudentT(4.0, 0.5, 1.0), StudentT(4.0, 0.5, 3.0)),
        ("-theta**4", "-(theta/3)**4"),
        (pw.priors.LogDensity(lambda t: -(t**4)), "-(theta/3)**4"),
    ],
    ids=["normal", "laplace", "t", "formula", "function"],
)
def test_a_prior_scale_widens_the_prior_about_its_centre(prior, wider):
    mu, sigma = torch.linspace(-2, 2, 5).double(), torch.linspace(0.1, 1, 5).double()
    stretched = pw.KL(Stretched(pw.KL(prior).prior, 3.0))
    torch.testing.assert_close(stretched(mu, sigma), pw.KL(wider)(mu, sigma), atol=1e-5, rtol=0)
    assert (stretched.form(Gaussian(), Site("w", (5,))) is None) == isinstance(
        prior, pw.priors.LogDensity
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"penalty": pw.Renyi(pw.FanIn(), 2)},
        {"penalty": pw.KL(StudentT(4.0, 0.0, 0.5))},
        {"family": pw.families.LowRank(2)},
        {"family": pw.Particles(3)},
    ],
    ids=["default", "renyi", "t", "low rank", "particles"],
)
def test_a_wider_prior_lets_the_weights_grow(options):
    swept = sweep(mlp(4, 8, 3), blobs(), [1], [0.1, 0.3, 3], epochs=30, batch_size=48, **options)
    assert swept.table.validation.is_monotonic_decreasing


@pytest.mark.parametrize(
    "loss",
    [None, pw.losses.FromDistribution(lambda out: torch.distributions.Categorical(logits=out))],
    ids=["categorical", "distribution"],
)
@pytest.mark.parametrize("norm", [nn.Identity(), nn.BatchNorm1d(8)], ids=["batched", "looped"])
def test_a_member_that_diverges_is_marked_and_harms_no_other(monkeypatch, loss, norm):
    model = nn.Sequential(*mlp(4, 8), norm, nn.Tanh(), nn.Linear(8, 3))
    model = model[:1] + model[2:] if isinstance(norm, nn.Identity) else model
    clean, original = sweep(model, blobs(), [0.01, 0.1, 1], loss=loss), Step.__call__

    def poisoned(step, batch):
        if step.count == 10:
            step.states[0].buffers.gradients[step.factors == 0.1] = torch.inf
        return original(step, batch)

    monkeypatch.setattr(Step, "__call__", poisoned)
    swept = sweep(model, blobs(), [0.01, 0.1, 1], loss=loss)
    assert list(swept.table.ending) == ["completed", "diverged", "completed"]
    assert list(swept.table.validation.isna()) == [False, True, False]
    assert flat(swept.posteriors[1].mean).isfinite().all()
    for index in (0, 2):
        own, unharmed = (flat(each.posteriors[index].mean) for each in (swept, clean))
        # A loss that raises makes them train apart, with other noise.
        torch.testing.assert_close(own, unharmed, rtol=0, atol=0.2 if loss else 0)


def test_it_is_an_error_only_if_all_diverge():
    with pytest.raises(DivergenceError, match="Every member"):
        sweep(mlp(4, 8, 3), blobs(), [0.1, 1], lr=1e30)


@pytest.mark.parametrize("place", ["training.sweep.Loop", "engine.hooks.evidence._expected_loss"])
def test_ctrl_c_between_members_keeps_those_that_are_done(monkeypatch, place):
    module, name = f"priorwise.{place}".rsplit(".", 1)
    original, calls = getattr(importlib.import_module(module), name), []

    def interrupted(*arguments, **options):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(importlib.import_module(module), name, interrupted)
    with pytest.warns(UserWarning, match="only the members that began"):
        swept = sweep(mlp(4, 3), blobs(), [0.1, 1, 10], epochs=2)
    assert list(swept.table.factor) == [0.1, 1][: 1 + ("evidence" in place)]


def test_the_plot_marks_the_heuristic():
    swept = sweep(mlp(4, 8, 3), blobs(), [0.1, 1], epochs=2)
    (axes,) = swept.plot(blobs(seed=2)).axes
    assert swept.heuristic == 0.5
    assert axes.get_ylabel() == "test NLL"
    drawn = [list(line.get_ydata()) for line in axes.lines]
    assert swept.scores(blobs(seed=2)) in drawn
    assert [0.5, 0.5] in [list(line.get_xdata()) for line in axes.lines]
    assert "prior_scale" in repr(swept)
    gelu = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 3))
    assert sweep(gelu, blobs(), [1], epochs=1).heuristic is None


def test_a_finished_sweep_resumes_without_training(tmp_path, monkeypatch):
    options = {"checkpoint": tmp_path / "sweep", "resume": True, "seed": None}
    first = sweep(mlp(4, 8, 3), blobs(), [0.1, 1], **options)
    calls = count_steps(monkeypatch)
    again = sweep(mlp(4, 8, 3, seed=1), blobs(), [0.1, 1], **options)
    assert not calls
    assert again.table.equals(first.table)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"factors": []}, ObjectiveError, "at least one number"),
        ({"factors": 0.1}, ObjectiveError, "at least one number"),
        ({"factors": [1, -1]}, ObjectiveError, "above 0"),
        ({"factors": range(1, 10**12)}, ObjectiveError, "at most 4,096"),
        ({"validation": None}, DataError, "Pass validation"),
        ({"factor": 1}, ObjectiveError, "Pass `factors`"),
        ({"epoch": 1}, TypeError, "epoch"),
        ({"prior_scales": [2], "penalty": "mu**2 + sigma**2 - log(sigma)"}, ObjectiveError, "KL"),
        (
            {
                "prior_scales": [2],
                "penalty": {"0.bias": pw.KL(MultivariateNormal(torch.zeros(8), torch.eye(8) + 1))},
            },
            ObjectiveError,
            "correlates",
        ),
    ],
)
def test_bad_sweeps_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        sweep(mlp(4, 8, 3), blobs(), **options)
