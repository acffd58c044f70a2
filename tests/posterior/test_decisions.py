"""What optimisation needs of a posterior: gradients in the inputs, and a BoTorch model."""

import functools

import pytest
import torch
from torch import nn

import priorwise as pw
from priorwise.errors import DataError
from priorwise.posterior.joint import JointModel

KINDS = {
    "default": {},
    "mean-field": {"family": "gaussian"},
    "heavy tails": {"family": "laplace"},
    "correlated": {"family": "low-rank"},
    "particles": {"family": pw.Particles(8)},
    "kronecker": {"family": pw.families.Linearised("kronecker")},
    "linearised members": {"family": "linearised", "members": 2},
}


def rows(count, dtype=torch.float64):
    return 20 + 10 * torch.rand(
        count, 2, dtype=dtype, generator=torch.Generator().manual_seed(count)
    )


@functools.cache
def fitted(kind, outputs=1, dtype=torch.float64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, outputs)).to(dtype)
    x = rows(24, dtype)
    y = 100 + torch.stack([-(x - 25).square().sum(1), 30 * x[:, 0]], 1)[:, :outputs]
    return pw.fit(model, (x, y), epochs=100, seed=0, progress=False, **KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
def test_means_and_sds_have_the_gradients_of_finite_differences(kind):
    posterior, x = fitted(kind), rows(3).requires_grad_()
    assert posterior.units

    def summaries(at):
        found = posterior.predict(at, 8)
        return torch.stack([found.mean, found.model_std, found.std]).flatten(1)

    direction, found = torch.tensor([0.6, -0.8]) * 1e-5, summaries(x)
    slopes = [torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in found]
    expected = (summaries(x.detach() + direction) - summaries(x.detach() - direction)) / 2
    assert torch.allclose((torch.stack(slopes) * direction).sum(2), expected, rtol=1e-3, atol=1e-10)


@pytest.mark.parametrize("kind", ["default", "kronecker", "linearised members", "mean-field"])
def test_the_joint_covariance_is_that_of_many_draws(kind):
    posterior, x = fitted(kind, outputs=2), rows(3)
    mean, covariance = JointModel(posterior, 1000)(torch.stack([x, x.flip(0)]))
    draws = posterior.predict(x, 1000, seed=1).outputs.flatten(1)
    sds = draws.std(0)
    assert ((mean[0].flatten() - draws.mean(0)) / sds).abs().max() < 0.2
    assert ((covariance[0] - draws.T.cov()) / sds.outer(sds)).abs().max() < 0.25
    assert torch.allclose(mean[1], mean[0].flip(0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("default", torch.float64), ("default", torch.float32), ("particles", torch.float64)],
)
def test_botorch_optimises_its_own_acquisition_functions(kind, dtype):
    acquisition = pytest.importorskip("botorch.acquisition")
    from botorch.optim import optimize_acqf

    model, bounds = fitted(kind, dtype=dtype).to_botorch(), torch.tensor([[20.0] * 2, [30.0] * 2])
    torch.manual_seed(0)
    for q, function in [
        (1, acquisition.LogExpectedImprovement(model, best_f=95.0)),
        (1, acquisition.UpperConfidenceBound(model, beta=2.0)),
        (2, acquisition.qLogExpectedImprovement(model, best_f=95.0)),
        (2, acquisition.qLogNoisyExpectedImprovement(model, rows(24))),
    ]:
        options = {"num_restarts": 2, "raw_samples": 16, "options": {"maxiter": 15}}
        best, value = optimize_acqf(function, bounds.double(), q, **options)
        assert best.shape == (q, 2)
        assert value >= function(rows(20 * q).view(20, q, 2)).quantile(0.8)


@pytest.mark.filterwarnings("ignore")
def test_botorch_gets_several_outputs_and_their_noise():
    pytest.importorskip("botorch")
    posterior, x = fitted("default", outputs=2), rows(24)
    model, expected, sets = posterior.to_botorch(), posterior.predict(x), x.view(2, 4, 3, 2)
    found = model.posterior(sets)
    assert model.num_outputs == 2
    assert found.rsample(torch.Size([5])).shape == (5, 2, 4, 3, 2)
    assert torch.allclose(found.mean.view(24, 2), expected.mean)
    assert torch.allclose(found.variance.reshape(24, 2), expected.model_std**2, rtol=1e-4)
    noisy = model.posterior(sets, output_indices=[1], observation_noise=True)
    assert torch.allclose(noisy.variance.flatten(), expected.std[:, 1] ** 2, rtol=1e-4)
    assert model.posterior(sets.float()).mean.dtype == torch.float32
    with pytest.raises(DataError, match="q, 2"):
        model.posterior(torch.zeros(4, 3))
