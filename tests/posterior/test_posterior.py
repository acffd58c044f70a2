"""Draws and predictions against the closed forms of a linear model."""

import pytest
import torch
from problems import LinearProblem, blobs, fit, mlp
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise.errors import DataError, ObjectiveError


@pytest.fixture(scope="module")
def problem():
    return LinearProblem(rows=20)


@pytest.fixture(scope="module")
def posterior(problem):
    return problem.fit(family="full", epochs=500)


def test_predictions_separate_model_from_observation_uncertainty(problem, posterior):
    model_sd = ((problem.design @ problem.covariance) * problem.design).sum(1).sqrt()
    exact = Normal(problem.design @ problem.mean, (model_sd**2 + problem.noise**2).sqrt())
    prediction = posterior.predict(problem.x, samples=8000)
    assert prediction.mean == pytest.approx(exact.mean, abs=0.01)
    assert prediction.model_std == pytest.approx(model_sd, rel=0.05)
    assert prediction.noise_std == pytest.approx([problem.noise] * 20)
    assert prediction.interval(0.9)[1] == pytest.approx(exact.icdf(torch.tensor(0.95)), abs=0.03)
    assert prediction.log_prob(problem.y) == pytest.approx(exact.log_prob(problem.y), abs=0.03)


def test_mean_weights_leave_only_the_noise(problem, posterior):
    prediction = posterior.predict(problem.x, mean_weights=True)
    assert not prediction.model_std.any()
    assert torch.equal(prediction.mean, posterior.mean_model()(problem.x)[:, 0])


@pytest.mark.parametrize("samples", [1, 7, 600])
def test_rows_meet_the_same_draws_however_they_are_batched(problem, posterior, samples):
    whole = posterior.predict(problem.x, samples).outputs
    assert whole.shape == (samples, 20, 1)
    loader = DataLoader(TensorDataset(problem.x, problem.y), 3)
    torch.testing.assert_close(posterior.predict(loader, samples).outputs, whole)
    torch.testing.assert_close(posterior.predict(problem.x[5:6], samples).outputs, whole[:, 5:6])
    metrics = posterior.predict(problem.x, samples).metrics(problem.y)
    assert posterior.evaluate(loader, samples) == pytest.approx(metrics, rel=1e-5)


def test_bad_inputs_are_refused(problem, posterior):
    with pytest.raises(DataError, match="NaN in row 0"):
        posterior.predict(problem.x * torch.nan)
    with pytest.raises(DataError, match=r"shape \(20, 2\)"):
        posterior.predict(problem.x[:, :2])
    with pytest.raises(ObjectiveError, match="named twice"):
        posterior.covariance("bias", "bias")


@pytest.mark.parametrize("outputs", [3, 4])
def test_an_example_without_its_row_axis_is_refused(outputs):
    x, y = blobs()
    with pytest.raises(DataError, match=r"x\[None\]"):
        fit(mlp(4, outputs), (x, y), epochs=0).predict(x[0])


def test_a_language_model_may_flatten_its_positions():
    model = torch.nn.Sequential(torch.nn.Embedding(9, 9), torch.nn.Flatten(0, 1))
    posterior = pw.Variational(model).posterior(pw.losses.Categorical())
    tokens = torch.arange(8).view(2, 4)
    probs = posterior.predict(tokens, mean_weights=True).probs
    torch.testing.assert_close(probs, model(tokens).softmax(1))


def test_a_seed_may_be_of_any_size(problem, posterior):
    p = posterior.predict(problem.x, seed=2**70)
    assert torch.equal(p.sample(seed=2**70), p.sample(seed=2**70))
    assert torch.equal(*(posterior.sample(seed=2**70)["bias"] for _ in range(2)))


def test_the_summary_says_what_was_fitted(posterior):
    for fact in (
        "5 weights",
        "Gaussian(noise=0.5)",
        "FullCovariance",
        "factor   1",
        "weight[0, 3]",
    ):
        assert fact in posterior.summary()


def test_a_repeated_prediction_draws_nothing_and_checks_again(problem, posterior, monkeypatch):
    first = posterior.predict(problem.x, seed=3).outputs
    monkeypatch.delattr("priorwise.posterior.sampler.draw_weights")
    assert torch.equal(posterior.predict(problem.x, seed=3).outputs, first)
    with pytest.raises(DataError, match="shape"):
        posterior.predict(problem.x[:, :2], seed=3)
