"""The networks' manual gradients, against autograd."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from priorwise import losses
from priorwise.models.runners.dense import BatchedDenseStack, DenseStack
from priorwise.tables import Encoded
from priorwise.tabular.features import Features
from priorwise.tabular.networks import Design, Network

DESIGNS = [
    Design("linear", (), 2, gated=False),
    Design("smooth", (5,), 2, gated=True),
    Design("detailed", (5, 4), 2, gated=True),
    Design("detailed", (5,), 2, gated=False),
]


@pytest.mark.parametrize("together", [False, True], ids=["one member", "all members"])
@pytest.mark.parametrize("design", DESIGNS, ids=repr)
def test_the_manual_backward_pass_has_autograds_gradients(design, together):
    generator = np.random.default_rng(0)
    inputs = Encoded(generator.normal(size=(20, 2)), generator.integers(3, size=(20, 1)))
    features = Features.learn(inputs, generator)
    network, loss = Network(features, design).double(), losses.StudentT(4.0, noise="input")

    def normal(*shape):
        return torch.from_numpy(generator.normal(size=shape))

    x, y, row_weights = torch.from_numpy(features.matrix(inputs)), normal(20), normal(3, 20).abs()
    weights = {name: normal(3, *p.shape) / 3 for name, p in network.named_parameters()}
    gradients = {name: torch.ones_like(each) for name, each in weights.items()}  # they are added to
    rows = slice(None) if together else 1
    chosen = ({name: each[rows] for name, each in some.items()} for some in (weights, gradients))
    stack = network.stack(BatchedDenseStack if together else DenseStack, *chosen)
    for _ in range(2):
        output, activations = stack.forward(x)
        sums, grad, _ = loss.value_and_grad(output, y, {}, row_weights[rows])
        stack.backward(grad, activations)

    leaves = {name: each[1].clone().requires_grad_() for name, each in weights.items()}
    expected = loss(torch.func.functional_call(network, leaves, x), y) @ row_weights[1]
    expected.backward()
    assert_close(sums[1] if together else sums, expected)
    for name, leaf in leaves.items():
        assert_close(gradients[name][1], 1 + 2 * leaf.grad)
