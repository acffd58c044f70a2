"""The draws of a large Gaussian block, against the normal distribution."""

import pytest
import torch
from problems import fit, mlp
from scipy import stats
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from priorwise.posterior import sampler

X = torch.randn(8, 131, generator=torch.Generator().manual_seed(0))


def large(dtype=torch.float32, **options):
    model, x = mlp(131, 127, 1).to(dtype), X.to(dtype)
    sigma = {"0.weight": torch.linspace(0.01, 0.1, 131)[None], "0.bias": 0.2, "2": 0.05}
    posterior = fit(model, (x, x[:, 0]), factor=1.0, epochs=0, init_sigma=sigma, **options)
    assert sampler.is_large_gaussian(posterior.blocks[0])
    return posterior


def standardised(models, posterior):
    weights = torch.stack([parameters_to_vector(model.parameters()) for model in models]).detach()
    mean, sd = (parameters_to_vector(each.values()) for each in (posterior.mean, posterior.std))
    return ((weights - mean) / sd).double()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_draws_are_independent_normal_pairs(dtype, monkeypatch):
    monkeypatch.setitem(sampler._MOST_NOISE_AT_ONCE, True, 5001)
    monkeypatch.setattr(sampler, "_MOST_HELD_DRAWS", 8)
    posterior = large(dtype)
    z = standardised(posterior.sample_models(15), posterior)
    assert_close(z[1::2], -z[:-1:2], rtol=0, atol=1e-4)
    z = torch.cat([z[::2], standardised(posterior.sample_models(2, seed=1)[:1], posterior)])
    assert stats.kstest(z.flatten(), "norm").pvalue > 0.001
    assert (z.abs() > 3).double().mean() == pytest.approx(2 * stats.norm.sf(3), rel=0.2)
    assert_close(z.corrcoef(), torch.eye(9).double(), rtol=0, atol=0.035)
    # No stretch of weights repeats another's noise, at any distance.
    lagged = torch.fft.irfft(torch.fft.rfft(z.flatten()).abs().square()) / z.numel()
    assert lagged[1:].abs().max() < 0.02


def test_each_member_is_drawn_in_its_turn(monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_HELD_DRAWS", 4)
    posterior = large(members=3)
    models = posterior.sample_models(12)
    for index in range(3):
        z = standardised(models[index::3], posterior.member(index))
        assert z.square().mean(1) == pytest.approx([1] * 4, abs=0.05)


def test_a_seed_fixes_the_draws_whatever_the_rows():
    posterior = large()
    whole = posterior.predict(X, 7, seed=2).outputs
    assert not torch.allclose(posterior.predict(X, 7, seed=3).outputs, whole)
    assert_close(posterior.predict(X[3:4], 7, seed=2).outputs, whole[:, 3:4])
    assert_close(posterior.ensemble_model(7, seed=2)(X), whole)


@pytest.mark.parametrize("width", [3, 127], ids=["by the family", "from the table"])
def test_members_can_share_antithetic_noise(width):
    (q,) = fit(mlp(131, width, 1), (X, X[:, 0]), epochs=0, members=3, init_sigma=0.1).blocks
    draws = sampler.common_draws(q, torch.Generator().manual_seed(0))
    z = torch.stack([(next(draws) - q.mu) / q.sigma for _ in range(4)])
    assert_close(z[1::2], -z[::2], rtol=0, atol=1e-4)
    assert_close(z, z[:, :1].expand_as(z), rtol=0, atol=1e-4)
    assert (z[0] - z[2]).std() > 1
