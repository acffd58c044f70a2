"""A network's steps and starting noise suit the size of its inputs."""

import pytest
import torch
from problems import blobs, fit, flat, mlp
from sklearn.datasets import load_breast_cancer, load_wine
from torch import nn
from torch.testing import assert_close

from priorwise.models.inspection.trial import watching_inputs


@pytest.mark.parametrize("shift", [0.0, 0.5, 300.0])
def test_sizes_match_the_singular_values(shift):
    torch.manual_seed(0)
    x, model = torch.randn(100, 30) + 2 * torch.randn(100, 1) + shift, mlp(30, 8, 2)
    with watching_inputs(model) as sizes:
        model(x)
    largest = torch.linalg.matrix_norm(x, 2).item() / 10
    assert sizes["0.weight"] == pytest.approx((x.square().mean().item() ** 0.5, largest), rel=1e-3)
    assert sizes["2.weight"].typical == pytest.approx(model[:2](x).square().mean().item() ** 0.5)
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_a_layer_called_by_keyword_or_on_zeros_is_no_obstacle():
    layer = nn.Linear(3, 2)
    with watching_inputs(layer) as sizes:
        layer(input=torch.ones(2, 3))
        assert not sizes
        layer(torch.zeros(2, 3))
    assert sizes["weight"].typical == 0


def test_a_layer_may_take_a_single_number():
    class Gain(nn.Linear):
        def forward(self, x):
            return self.weight * x

    with watching_inputs(layer := Gain(1, 1)):
        assert layer(torch.tensor(2.0)) == 2 * layer.weight


def test_a_compiled_model_gets_the_same_steps():
    data, model = (10 * blobs()[0], blobs()[1]), mlp(4, 8, 3)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(*(flat(fit(own, data, epochs=2).mean).float() for own in (compiled, model)))


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_raw_measurements_do_not_switch_every_unit_off(load):
    x, y = map(torch.tensor, load(return_X_y=True))
    model = mlp(x.shape[1], 64, 64, int(y.max()) + 1)
    posterior = fit(model, (x[::2], y[::2]), epochs=1_000)
    assert (posterior.predict(x[1::2]).probs.argmax(1) == y[1::2]).float().mean() > 0.85
