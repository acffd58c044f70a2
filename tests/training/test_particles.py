"""Particles against distributions that are known exactly, and ensembles of members."""

import numpy as np
import pytest
import torch
from problems import LinearProblem, blobs, fit, flat, mlp
from scipy import stats
from torch import nn
from torch.distributions import Gamma, Laplace, Normal

import priorwise as pw
from priorwise.errors import ObjectiveError
from priorwise.models.runners import choice
from priorwise.objective.block import Site
from priorwise.objective.divergences.mmd import Repulsion

STANDARD = Normal(0.0, 1.0)


def two_wells(t, unused=None):
    return 1.5 * (t**4 / 4 + t**3 / 3 - t**2)


def on_two_wells(start, **choices):
    model, one_row = pw.Model(lambda x, t: t, t=0.0), (torch.zeros(1), torch.zeros(1))
    family = pw.Particles(len(start))
    return fit(model, one_row, loss=two_wells, family=family, start={"t": start}, **choices)


def exact_cdf(repulsion, temperature=1.0):
    """The minimiser on a grid, as the fixed point of its own first-order condition."""
    t = np.linspace(-6, 6, 601)
    kernel, prior = np.exp(-((t[:, None] - t) ** 2) / 2), stats.norm.pdf(t) * (t[1] - t[0])
    q = prior
    for _ in range(200):
        new = prior * np.exp(-(two_wells(t) + repulsion * kernel @ (q - prior)) / temperature)
        q = 0.8 * q + 0.2 * new / new.sum()
    return lambda x: np.interp(x, t, q.cumsum() - q / 2)


@pytest.mark.parametrize("centre", [-2.0, 2.0])
@pytest.mark.parametrize(("repulsion", "factor"), [(0, 1.0), (0, 3.0), (4, 1.0)])
def test_regularised_particles_reach_the_minimiser_from_any_start(centre, repulsion, factor):
    penalty = pw.KL(STANDARD) + repulsion * pw.MMD(STANDARD) if repulsion else pw.KL(STANDARD)
    posterior = on_two_wells(
        torch.full((500,), centre), penalty=penalty, factor=factor, epochs=2500
    )
    exact = exact_cdf(repulsion * factor, factor)
    assert stats.kstest(posterior.particles["t"], exact).pvalue > 1e-3


def test_an_ensemble_falls_into_the_nearest_well():
    posterior = on_two_wells(torch.tensor([-3.0, -0.4, 0.4, 2.0]), factor=0, epochs=500)
    assert posterior.particles["t"] == pytest.approx([-2, -2, 1, 1], abs=1e-3)
    assert posterior.diagnostics is None


@pytest.mark.parametrize(("batch_size", "epochs"), [(None, 1500), (30, 1200)])
def test_langevin_particles_find_a_correlated_posterior(batch_size, epochs):
    problem = LinearProblem(correlation=0.7, size=10.0, prior_sd=20.0)
    start = {"bias": torch.zeros(600, 1)}  # without one they would be exact draws
    options = {"batch_size": batch_size, "epochs": epochs, "start": start}
    posterior = problem.fit(family=pw.Particles(600), **options)
    sd = problem.covariance.diagonal().sqrt()
    assert ((flat(posterior.mean) - problem.mean) / sd).abs().max() < 0.15
    assert (posterior.covariance() - problem.covariance).norm() < 0.2 * problem.covariance.norm()
    assert posterior.diagnostics.mixed
    prediction = posterior.predict(problem.x)
    assert len(prediction.outputs) == 600
    exact = ((problem.design @ problem.covariance) * problem.design).sum(1).sqrt()
    assert prediction.model_std == pytest.approx(exact, rel=0.15)


def test_a_positive_parameter_follows_its_own_density():
    counts = torch.tensor([1.0, 0, 2])
    posterior = fit(
        pw.Model(lambda rows, rate: rate.log(), rate=pw.Positive(5.0)),
        (torch.arange(3), counts),
        loss=pw.losses.Poisson(),
        penalty=pw.KL(Gamma(1.0, 1.0)),
        family=pw.Particles(2000),
        epochs=800,
    )
    assert stats.kstest(posterior.particles["rate"], stats.gamma(4, scale=1 / 4).cdf).pvalue > 1e-3


def test_a_penalty_trained_by_autograd_samples_too():
    penalty = pw.KL(STANDARD) + pw.Penalty(lambda mu, sigma: 1.5 * mu**2)
    model = pw.Model(lambda x, t: 0 * t.sum(), t=torch.zeros(400))
    data, loss = (torch.zeros(1), torch.zeros(1)), lambda output, y: output
    posterior = fit(
        model, data, loss=loss, penalty=penalty, family=pw.Particles(2), epochs=800, progress=False
    )
    assert stats.kstest(posterior.particles["t"].flatten(), stats.norm(0, 0.5).cdf).pvalue > 1e-3


def test_particles_that_have_not_mixed_say_so():
    with pytest.warns(UserWarning, match="not mixed"):
        posterior = on_two_wells(torch.linspace(-2, 2, 50), factor=0.02, epochs=500)
    assert posterior.diagnostics.worst[1] > 2
    assert "not mixed" in str(posterior)


@pytest.mark.parametrize(
    "prior", [Normal(0.5, 2.0), Laplace(0.5, 2**0.5)], ids=["exact", "sampled"]
)
@pytest.mark.parametrize("size", [1, 300])
def test_the_repulsion_is_the_gradient_of_the_mmd(prior, size):
    torch.manual_seed(0)
    particles = (1.5 + torch.randn(20, size)).requires_grad_()

    def mean_kernel(a, b):
        return (-(torch.cdist(a, b) ** 2) / (2 * 4 * size)).exp().mean()

    half_mmd = mean_kernel(particles, particles) / 2 - mean_kernel(
        particles, prior.sample((50_000, size))
    )
    exact = 20 * torch.autograd.grad(half_mmd, particles)[0]
    force = Repulsion(pw.MMD(prior), [Site("w", (size,))], particles.detach())(particles.detach())
    assert (force - exact).norm() < 0.03 * exact.norm()


def test_chunks_and_loops_give_the_same_particles(monkeypatch):
    def particles():
        return flat(fit(mlp(4, 5, 3), blobs(), family=pw.Particles(7), epochs=4).particles)

    together = particles()
    monkeypatch.setitem(choice._CHUNK_WORK, True, 1)
    torch.testing.assert_close(particles(), together, rtol=0, atol=1e-4)
    monkeypatch.setattr(choice, "_passes", lambda *arguments: False)
    torch.testing.assert_close(particles(), together, rtol=0, atol=1e-4)


def test_new_networks_start_apart_and_trained_ones_close():
    def spread(model):
        start = fit(model, blobs(), family=pw.Particles(20), epochs=0)
        return start.std["0.weight"].mean() / model[0].weight.detach().std()

    model = mlp(4, 64, 3)
    assert spread(model) == pytest.approx(1, abs=0.1)
    assert spread(fit(model, blobs(), epochs=10).mean_model()) < 0.12
    table = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 3))
    start = fit(table, (torch.arange(50), torch.arange(50) % 3), members=3, epochs=0)
    assert (start.mean["0.weight"] - table[0].weight).abs().max() < 0.3


def test_members_predict_as_a_mixture():
    model, one_row = pw.Model(lambda x, t: t, t=0.0), (torch.zeros(1), torch.zeros(1))
    starts = {"t": torch.tensor([-2.0, 1.0])}
    posterior = fit(
        model,
        one_row,
        loss=two_wells,
        penalty=pw.KL(STANDARD),
        factor=0.1,
        members=2,
        start=starts,
        epochs=500,
    )
    mu, sigma = posterior.blocks[0].mu.flatten(), posterior.blocks[0].sigma.flatten()
    assert mu == pytest.approx([-2, 1], abs=0.1)
    variance = float(mu.var(correction=0) + sigma.square().mean())
    assert posterior.std["t"].item() ** 2 == pytest.approx(variance)
    assert posterior.covariance().item() == pytest.approx(variance)
    for draws in (posterior.predict(one_row[0], 2000).outputs, posterior.sample(2000, seed=0)["t"]):
        assert (
            stats.kstest(
                draws.flatten(), lambda x: stats.norm(mu, sigma).cdf(x[:, None]).mean(1)
            ).pvalue
            > 1e-3
        )
    assert torch.equal(posterior.predict(one_row[0], mean_weights=True).outputs.flatten(), mu)


@pytest.mark.parametrize(
    "choices",
    [{"family": pw.Particles(3)}, {"members": 3}, {"members": 2, "family": {"2": "full"}}],
    ids=str,
)
def test_an_ensemble_keeps_each_members_statistics_through_a_file(choices, tmp_path):
    def network():
        return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))

    x = blobs()[0] + 5
    y = x[:, 0] - x[:, 1] + 0.3 * torch.randn(len(x))
    posterior = fit(network(), (x, y), epochs=120, batch_size=24, **choices)
    assert posterior.evaluate((x, y))["rmse"] < 0.6
    posterior.save(tmp_path / "ensemble")
    loaded = pw.load(tmp_path / "ensemble", network())
    assert torch.equal(loaded.predict(x).log_prob(y), posterior.predict(x).log_prob(y))
    assert str(loaded) == str(posterior)


def test_export_to_arviz():
    arviz = pytest.importorskip("arviz")
    start = {"bias": torch.zeros(20, 1)}
    posterior = LinearProblem().fit(family=pw.Particles(20), epochs=1500, start=start)
    data = posterior.to_arviz()
    assert data.posterior["weight"].shape == (20, 50, 1, 4)
    own = posterior.diagnostics.rhat["weight"].numpy()
    assert arviz.rhat(data)["weight"].to_numpy() == pytest.approx(own, abs=0.01)
    assert LinearProblem().fit(epochs=1).to_arviz(30).posterior["bias"].shape == (1, 30, 1)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"penalty": "mu**2 - log(sigma)"}, "formula in sigma"),
        ({"penalty": pw.Renyi(STANDARD, 2)}, "no gradient flow"),
        ({"penalty": pw.KL(STANDARD) + pw.Wasserstein(STANDARD)}, "no gradient flow"),
        ({"members": 2}, "no `members`"),
        ({"family": {"0": pw.Particles(3)}}, "no other family"),
        ({"start": {"0.bias": torch.zeros(2, 5)}}, r"shape \(3, 5\)"),
        ({"start": {"bias": torch.zeros(3, 5)}}, "trainable parameters"),
    ],
)
def test_what_has_no_meaning_on_particles_is_refused(choices, message):
    with pytest.raises(ObjectiveError, match=message):
        fit(mlp(4, 5, 3), blobs(), **{"family": pw.Particles(3)} | choices)
