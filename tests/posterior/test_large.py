"""A prediction too large to hold its outputs answers as one that holds them."""

import pickle

import pytest
import torch
from problems import fit, mlp
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import priorwise as pw
from priorwise import losses
from priorwise.errors import DataError, ObjectiveError
from priorwise.models.runners import replay
from priorwise.posterior import outputs, sampler
from priorwise.posterior.prediction import prediction
from priorwise.posterior.prediction.averages import RunningStd
from priorwise.posterior.prediction.inversion import by_bisection

ROWS, DRAWS = 11, 14
CASES = {
    "gaussian": (losses.Gaussian(), lambda: torch.randn(ROWS, 2)),
    "heavy tails": (losses.StudentT(df=2), lambda: torch.randn(ROWS, 2)),
    "counts": (losses.Poisson(), lambda: torch.randint(4, (ROWS, 2))),
    "classes": (losses.Categorical(ignore_index=2), lambda: torch.arange(ROWS) % 3),
    "binary": (losses.Bernoulli(), lambda: torch.randint(2, (ROWS, 2))),
    "no mean": (
        losses.FromDistribution(lambda output: torch.distributions.Cauchy(output, 1.0)),
        lambda: torch.randn(ROWS, 2),
    ),
    "function": (lambda output, y: (output - y).abs().sum(1), lambda: torch.randn(ROWS, 2)),
}
SUMMARIES = ["mean", "model_std", "noise_std", "std", "probs", "labels", "model_entropy"]


def problem(name):
    loss, targets = CASES[name]
    x, y = torch.randn(ROWS, 3), targets()
    return fit(mlp(3, 4, 2), (x, y), loss=loss, epochs=0, factor=1.0, init_sigma=0.3), x, y


def shrink(monkeypatch):
    monkeypatch.setattr(outputs, "MOST_HELD_OUTPUTS", 50)
    monkeypatch.setitem(replay._MOST_STACKED_NUMBERS, True, 24)


def answer(ask, p):
    try:
        return ask(p)
    except ObjectiveError as error:
        return {str(error): 0}


@pytest.mark.parametrize("name", CASES)
def test_every_answer_is_the_same(name, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_HELD_DRAWS", 4)
    posterior, x, y = problem(name)
    held = posterior.predict(x, DRAWS)
    shrink(monkeypatch)
    large = posterior.predict(x, DRAWS, batch_size=4)
    asks = [lambda p, member=member: getattr(p, member) for member in SUMMARIES]
    asks += [lambda p: p.log_prob(y), lambda p: p.interval(0.8), lambda p: p.metrics(y)]
    for ask in asks:
        assert_close(answer(ask, large), answer(ask, held), rtol=1e-4, atol=1e-5)
    assert posterior.evaluate((x, y), DRAWS, batch_size=6) == pytest.approx(held.metrics(y), 1e-4)
    assert "outputs" not in vars(large)
    assert_close(large.outputs, held.outputs)
    assert repr(large) == repr(held)


def test_the_rows_of_a_sample_share_their_draw(monkeypatch):
    shrink(monkeypatch)
    x, loss = torch.randn(ROWS, 3), losses.Gaussian(1e-5)
    posterior = fit(mlp(3, 4, 1), (x, x[:, 0]), loss=loss, epochs=0, factor=1.0, init_sigma=1.0)
    large = posterior.predict(x, DRAWS, batch_size=4)
    samples = large.sample(200, seed=1)
    assert torch.equal(large.sample(200, seed=1), samples)
    gaps, chosen = (samples[:, None] - large.outputs[..., 0]).abs().amax(2).min(1)
    assert gaps.max() < 1e-3
    assert len(chosen.unique()) == DRAWS


def test_inputs_that_change_are_kept_or_refused(monkeypatch):
    posterior, x, y = problem("gaussian")
    expected = posterior.predict(x, DRAWS).log_prob(y)
    shrink(monkeypatch)
    kept = posterior.predict(x, DRAWS, batch_size=4)
    monkeypatch.setattr(outputs, "MOST_KEPT_INPUTS", 20)
    reread = posterior.predict(x, DRAWS, batch_size=4)
    assert_close(pickle.loads(pickle.dumps(reread)).log_prob(y), expected)
    shuffled = posterior.predict(DataLoader(TensorDataset(x), 4, shuffle=True), DRAWS)
    x[-1] += 1
    assert_close(kept.log_prob(y), expected)
    for p in reread, shuffled:
        assert p.std.shape == y.shape
        with pytest.raises(DataError, match="have changed"):
            p.log_prob(y)


def test_a_loaders_views_are_kept_as_they_were(monkeypatch):
    posterior, x, y = problem("gaussian")
    expected = posterior.predict(x, DRAWS).log_prob(y)
    shrink(monkeypatch)
    large = posterior.predict(DataLoader(x.split(4), batch_size=None), DRAWS)
    x += 1
    assert_close(large.log_prob(y), expected)


def test_a_seed_gives_the_same_draws_whatever_came_before():
    posterior, x, _ = problem("gaussian")
    seeds = [1, 2, 2, 1]
    predictions = [posterior.predict(x, DRAWS, seed=seed) for seed in seeds]
    for seed, p in zip(seeds, predictions, strict=True):
        assert_close(p.outputs, posterior.ensemble_model(DRAWS, seed=seed)(x))


def test_batches_meet_the_same_draws():
    posterior, x, _ = problem("classes")
    each = [p.outputs for p in posterior.predict_batches(x, DRAWS, batch_size=4, seed=2)]
    assert len(each) == 3
    assert_close(torch.cat(each, 1), posterior.predict(x, DRAWS, seed=2).outputs)


@pytest.mark.parametrize("family", ["gaussian", "laplace", pw.families.LowRank(2)], ids=str)
def test_weights_drawn_in_pieces_follow_the_posterior(family, monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_DRAWN_AT_ONCE", 500)
    x = torch.randn(ROWS, 5)
    sigma = {"0.weight": torch.linspace(0.1, 0.5, 5)[None], "0.bias": 0.2}
    posterior = fit(mlp(5, 1), (x, x[:, 0]), family=family, epochs=0, init_sigma=sigma)
    p = posterior.predict(torch.eye(5), 4001)
    mean, sd = posterior.mean, posterior.std
    assert_close(p.mean, mean["0.weight"][0] + mean["0.bias"], rtol=0, atol=1e-3)
    assert_close(p.model_std, sd["0.weight"][0].hypot(sd["0.bias"]), rtol=0.08, atol=0)


@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (1e4, 1), (0, 1e-30), (0, 1e30), (0.1, 0)])
def test_a_spread_in_pieces_is_accurate_at_any_scale(centre, scale):
    values, spread = centre + scale * torch.randn(40, 3), RunningStd()
    for piece in values.split([1, 7, 30, 2]):
        spread.add(piece)
    assert_close(spread.result(), values.double().std(0, correction=0).float(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("gap", [0.0, 3.0, 1e3])
@pytest.mark.parametrize("probability", [1e-4, 0.05, 0.5, 0.9])
def test_quick_quantiles_are_those_of_bisection(probability, gap):
    centres = torch.randn(6, 50) + gap * (torch.arange(6) % 2)[:, None]
    found = prediction(centres, losses.Laplace(0.5), {}, 1).quantile(probability)
    each = torch.distributions.Laplace(centres, 0.5, validate_args=False)
    exact = by_bisection(lambda values: each.cdf(values).mean(0), probability, found)
    assert_close(found, exact, rtol=0, atol=1e-3 + 1e-5 * gap)
