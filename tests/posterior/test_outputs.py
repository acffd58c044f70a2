"""Another way to evaluate the model needs one new runner, and no other change."""

import pytest
import torch
from problems import fit, mlp
from torch.func import functional_call, jacrev, jvp, vmap
from torch.testing import assert_close

from priorwise import losses
from priorwise.models.runners import ForwardRunner
from priorwise.posterior import outputs, sampler


class LinearisedRunner(ForwardRunner):
    """f(mean) + J (w - mean)."""

    def __init__(self, model, weights):
        self.model, self.weights = model, weights
        self.mean = {name: model.get_parameter(name).detach() for name in weights}

    def outputs(self, batch, output_fn):
        def network(weights):
            return functional_call(self.model, weights, batch.args, batch.kwargs)

        def linearised(weights):
            step = {name: weights[name] - mean for name, mean in self.mean.items()}
            at_mean, change = jvp(network, (self.mean,), (step,))
            return output_fn(at_mean + change, {})

        return vmap(linearised)(self.weights)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")  # from torch's jvp
@pytest.mark.parametrize("large", [False, True], ids=["held", "recomputed"])
def test_a_linearised_network_is_one_new_runner(large, monkeypatch):
    x, loss = torch.randn(11, 3), losses.Gaussian(0.5)
    posterior = fit(mlp(3, 4, 1), (x, x[:, 0]), loss=loss, epochs=0, factor=1.0, init_sigma=0.5)
    monkeypatch.setattr(
        outputs, "prediction_runner", lambda q, draws: LinearisedRunner(q.model, draws.weights)
    )
    monkeypatch.setattr(sampler, "_MOST_HELD_DRAWS", 600)  # seven rounds, and the last is short
    if large:
        monkeypatch.setattr(outputs, "MOST_HELD_OUTPUTS", 20_000)
    p = posterior.predict(x, 4000, batch_size=4)

    model = posterior.mean_model()
    jacobians = jacrev(lambda weights: functional_call(model, weights, x)[:, 0])(posterior.mean)
    variance = sum((j * posterior.std[n]).square().flatten(1).sum(1) for n, j in jacobians.items())
    assert_close(p.mean, model(x)[:, 0], rtol=0, atol=1e-4)  # antithetic pairs cancel exactly
    assert_close(p.model_std, variance.sqrt(), rtol=0.08, atol=0)
    assert_close(p.interval(0.9)[1], p.mean + 1.645 * p.std, rtol=0, atol=0.15)
    assert p.outputs.shape == (4000, 11, 1)
    assert posterior.evaluate((x, x[:, 0]), 4000) == pytest.approx(p.metrics(x[:, 0]), 1e-4)
