"""The networks' manual gradients, against autograd."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from priorwise import losses
from priorwise.data.batches import Batch
from priorwise.models.runners import CompiledRunner, RowLoss, choose_runner
from priorwise.models.runners.dense import output_at
from priorwise.tables import Encoded
from priorwise.tabular.features import Features
from priorwise.tabular.networks import Design, Network

DESIGNS = [
    Design("linear", (), 2, gated=False),
    Design("smooth", (5,), 2, gated=True),
    Design("detailed", (5, 4), 2, gated=True),
    Design("detailed", (5,), 2, gated=False),
]


@pytest.mark.parametrize(("members", "compiled"), [(1, False), (3, False), (3, True)])
@pytest.mark.parametrize("design", DESIGNS, ids=repr)
def test_the_manual_backward_pass_has_autograds_gradients(design, members, compiled):
    generator = np.random.default_rng(0)
    inputs = Encoded(generator.normal(size=(20, 2)), generator.integers(3, size=(20, 1)))
    features = Features.learn(inputs, generator)
    network, loss = Network(features, design).double(), losses.StudentT(4.0, noise="input")

    def normal(*shape):
        return torch.from_numpy(generator.normal(size=shape))

    x, y = torch.from_numpy(features.matrix(inputs)), normal(20)
    batch, manual = Batch((x,), {}, y, normal(20, members).abs()), loss.value_and_grad
    weights = {name: normal(members, *p.shape) / 3 for name, p in network.named_parameters()}
    gradients = {name: torch.ones_like(each) for name, each in weights.items()}  # they are added to
    rows = RowLoss(lambda output, target, _: loss(output, target), batch, summed=False)
    runner = choose_runner(network, weights, gradients, batch, rows, None, compiled and manual)
    assert not runner.runs_user_code and isinstance(runner, CompiledRunner) == compiled
    for _ in range(2):
        sums = runner.backward(batch, None, manual)

    leaves = {name: each[-1].clone().requires_grad_() for name, each in weights.items()}
    output = torch.func.functional_call(network, leaves, x)
    assert_close(output_at(network, {name: each[-1] for name, each in weights.items()}, x), output)
    expected = loss(output, y) @ batch.weight[:, -1]
    expected.backward()
    assert_close(sums[-1], expected)
    for name, leaf in leaves.items():
        assert_close(gradients[name][-1], 1 + 2 * leaf.grad)
