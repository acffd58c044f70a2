"""`fit` from an earlier posterior."""

import copy
import pickle

import pytest
import torch
from problems import mlp
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Normal

import priorwise as pw
from priorwise.errors import ObjectiveError

QUIET = {"seed": 0, "progress": False}
KINDS = {
    "default": {},
    "mean-field": {"family": "gaussian"},
    "linearised": {"family": "linearised"},
    "correlated": {"family": "low-rank"},
    "members": {"family": "gaussian", "members": 2},
    "particles": {"family": pw.Particles(3)},
    "last layer": {"family": "gaussian", "random": "last"},
}


def network(inputs=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, 1))


def rows(count, seed=0, inputs=2, noise=0.1):
    """Data that are far from standard, so that a fit has units."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, inputs, generator=generator)
    y = x[:, 0].sin() + noise * torch.randn(count, generator=generator)
    return 50 + 10 * x, 200 + 30 * y


@pytest.mark.parametrize("kind", KINDS)
def test_it_starts_at_the_earlier_posterior_and_leaves_it_alone(kind, tmp_path):
    x, y = rows(60)
    earlier = pw.fit(network(), (x[:30], y[:30]), epochs=60, **KINDS[kind], **QUIET)
    before = copy.deepcopy(earlier.blocks)
    earlier.save(tmp_path / "earlier")
    expected = earlier.predict(x, mean_weights=True).mean
    for start in (earlier, pw.load(tmp_path / "earlier", network())):
        later = pw.fit(start, (x, y), epochs=1, lr=1e-9, **QUIET)
        assert [q.family for q in later.blocks] == [q.family for q in earlier.blocks]
        assert (later.members, later.record.rows) == (earlier.members, 60)
        assert not any(site.pretrained for q in later.blocks for site in q.sites)
        tolerance = 3.0 if kind == "particles" else 0.01  # those move at their temperature
        assert (later.predict(x, mean_weights=True).mean - expected).abs().max() < tolerance
    assert all(torch.equal(a.mu, b.mu) for a, b in zip(before, earlier.blocks, strict=True))


def test_it_takes_fewer_steps_to_the_same_optimum():
    x, y = rows(100)
    cold = pw.fit(network(), (x, y), family="gaussian", **QUIET)
    warm = pw.fit(pw.fit(network(), (x[:90], y[:90]), family="gaussian", **QUIET), (x, y), **QUIET)
    assert warm.record.epochs <= cold.record.epochs / 3
    test = rows(500, seed=1)
    assert warm.evaluate(test)["nll"] < cold.evaluate(test)["nll"] + 0.1


def test_the_prior_stays_the_prior():
    """Refitting the same rows must not count them twice."""
    x = torch.linspace(-1, 1, 20)[:, None]
    options = {"loss": pw.losses.Gaussian(1.0), "penalty": pw.KL(Normal(0.0, 0.3))}
    earlier = pw.fit(nn.Linear(1, 1, bias=False), (x, 2 * x), epochs=600, **options, **QUIET)
    later = pw.fit(earlier, (x, 2 * x), epochs=300, **QUIET)
    precision = float(x.square().sum()) + 1 / 0.3**2
    assert float(later.std["weight"]) == pytest.approx(precision**-0.5, rel=0.05)
    assert float(later.mean["weight"]) == pytest.approx(2 * (1 - 1 / 0.3**2 / precision), rel=0.03)
    with pytest.raises(ObjectiveError, match="Pass that `penalty` again"):
        pw.fit(pickle.loads(pickle.dumps(earlier)), (x, 2 * x))


def test_a_solved_model_is_solved_again():
    x, y = rows(40)
    earlier = pickle.loads(pickle.dumps(pw.fit(nn.Linear(2, 1), (x[:10], y[:10]), **QUIET)))
    warm, cold = (pw.fit(start, (x, y), **QUIET) for start in (earlier, nn.Linear(2, 1)))
    assert torch.allclose(warm.mean["weight"], cold.mean["weight"], atol=0.02)
    assert torch.allclose(warm.std["weight"], cold.std["weight"], rtol=0.1)


def test_other_choices_replace_the_earlier_ones():
    x, y = rows(40)
    earlier = pw.fit(network(), (x, y), family="gaussian", members=2, epochs=60, **QUIET)
    options = {"family": "dirac", "penalty": "mu**2", "loss": pw.losses.Gaussian(3.0)}
    later = pw.fit(earlier, (x, y), epochs=0, **options, **QUIET)
    assert (later.members, later.loss, bool(later.units)) == (None, options["loss"], False)
    expected = earlier.member(0).predict(x, mean_weights=True).mean
    assert torch.allclose(later.predict(x).mean, expected, atol=0.01)


def test_refits_do_not_hold_out_rows_that_the_weights_have_seen():
    """With many inputs and much noise, a network can memorise its rows."""
    x, y = rows(44, inputs=10, noise=0.7)
    posterior = pw.fit(network(10), (x[:40], y[:40]), epochs=1000, **QUIET)
    for count in range(41, 45):
        posterior = pw.fit(
            posterior, (x[:count], y[:count]), epochs=200, seed=count, progress=False
        )
    assert 0.8 < posterior.evaluate(rows(1000, 1, inputs=10, noise=0.7))["coverage"] < 0.99


def test_a_default_classifier_goes_on_as_well_as_it_would_start_afresh():
    x, y = (torch.tensor(each) for each in load_digits(return_X_y=True))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y, model = x[order].float(), y[order], mlp(64, 50, 10)
    options = {"seed": 0, "progress": False}
    first = pw.fit(model, (x[:300], y[:300]), **options)
    again = pw.fit(first, (x[:320], y[:320]), **options)
    test = x[800:], y[800:]
    assert again.evaluate(test)["nll"] < first.evaluate(test)["nll"] + 0.05
