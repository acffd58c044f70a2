"""Plain modules from a posterior, and one member of an ensemble."""

import io
import pickle

import pytest
import torch
from problems import blobs, fit
from torch import nn
from torch.testing import assert_close

import priorwise as pw
from priorwise.errors import ObjectiveError


def network():
    layers = nn.LeakyReLU(inplace=True), nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Linear(5, 3))
    model[1].requires_grad_(False)
    return model


def round_trip(module, x):
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    program = torch.export.export(module, (x,), dynamic_shapes=shapes)
    assert all("priorwise" not in str(node.target) for node in program.graph.nodes)
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("choices", [{}, {"family": pw.Particles(3)}], ids=["draws", "particles"])
def test_exported_draws_are_those_of_predict(choices):
    x, y = blobs(24)
    posterior = fit(network(), (x, y), epochs=2, factor=1.0, **choices)
    exported = round_trip(posterior.ensemble_model(3, seed=5), x[:4].clone())
    for rows in x, x[:1]:
        assert_close(exported(rows.clone()), posterior.predict(rows, 3, seed=5).outputs)


def test_the_mean_network_is_exported():
    x, y = blobs(24)
    posterior = fit(network(), (x, y), epochs=2, factor=1.0)
    exported = round_trip(posterior.mean_model(), x[:4].clone())
    assert_close(exported(x.clone()), posterior.predict(x, mean_weights=True).outputs[0])


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None])[0][0]


def test_plain_models_hold_nothing_of_priorwise():
    x, y = blobs(24)
    posterior = fit(Recurrent(4, 3), (x, y), epochs=1, factor=1.0)
    before = posterior.predict(x, 2).outputs
    for model in posterior.mean_model(), *posterior.sample_models(2):
        assert type(model) is Recurrent
        assert not any("priorwise" in getattr(v, "__module__", "") for v in vars(model).values())
        for parameter in model.parameters():
            parameter.data.zero_()
    assert torch.equal(pickle.loads(pickle.dumps(posterior)).predict(x, 2).outputs, before)
    assert torch.equal(posterior.predict(x, 2).outputs, before)


def test_a_member_has_its_own_weights_and_buffers():
    x, y = blobs(24)
    model = network().requires_grad_(True)
    posterior = fit(model, (x, y), members=3, epochs=2, factor=1.0)
    each = posterior.predict(x, mean_weights=True).outputs
    for index in range(3):
        member = posterior.member(index)
        assert member.members is None
        assert_close(member.mean_model()(x.clone()), each[index])
    with pytest.raises(ObjectiveError, match="0 to 2"):
        posterior.member(3)
    with pytest.raises(ObjectiveError, match="no ensemble"):
        member.member(0)
